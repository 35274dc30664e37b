"""The stored pictures that a page carries: all of them, unless that would make it too large."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

from ..store.gallery import Block, Frame, Gallery
from ..store.lineage import ancestry
from ..store.schema import dumps
from ..trial import Trial

COMPRESSION = 5

_MOST_PACKED_BYTES = 4_500_000
_MOST_BYTES = 30_000_000  # unpacked, which decides how long the page takes to open
_BEST = 10


class _Selection:
    """The blocks that the page gets, and the room that they take."""

    def __init__(self, gallery: Gallery) -> None:
        self.blocks: dict[int, Block] = {}
        self._gallery = gallery
        self._seen: set[int] = set()
        self._packer = zlib.compressobj(COMPRESSION)
        self._bytes = 0
        self._packed_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES or self._packed_bytes > _MOST_PACKED_BYTES

    def add(self, number: int | None) -> None:
        if number is None:
            return
        new = {each: self._gallery.blocks[each] for each in self._gallery.blocks_in(number, self._seen)}
        text = dumps(new).encode()
        self.blocks.update(new)
        self._bytes += len(text)
        self._packed_bytes += len(self._packer.compress(text))


def drawings_of(gallery: Gallery, trials: list[Trial], ranked: list[Trial], wanted: Iterable[int]) -> dict[str, object]:
    """Every frame, with as many of their blocks as fit. `page/run.js` tells the reader how to get the others.

    The best trials and those `wanted` come first, with their ancestors. Then come the other graphs, and last the other
    timelines, each from the best trial down.
    """
    by_id = {trial.id: trial for trial in trials}

    def frames_of(ids: Iterable[int]) -> list[Frame]:
        return [
            frame
            for trial_id in dict.fromkeys(ids)
            for frame in (gallery.pictures.get(trial_id), *gallery.steps.get(trial_id, {}).values())
            if frame
        ]

    selection = _Selection(gallery)
    first = [*(by_id[trial_id] for trial_id in wanted), *ranked[:_BEST]]
    for frame in frames_of(ancestor.id for trial in first for ancestor in ancestry(trial, by_id)):
        selection.add(frame.get('graph'))
    for frame in frames_of(trial.id for trial in first):
        selection.add(frame.get('timeline'))
    others = frames_of(trial.id for trial in (*ranked, *trials))
    for number in (*(frame.get('graph') for frame in others), *(frame.get('timeline') for frame in others)):
        if selection.is_full:
            break
        selection.add(number)
    return {'blocks': selection.blocks, 'pictures': gallery.pictures, 'steps': gallery.steps}
