"""The stored pictures of a run. Neighbouring networks share most of their parts, so each of those is stored once.

The parts are *blocks* in one numbered list, which only grows. A block is an operation, a module, or a timeline:

    [kind, name, settings, shapes, kept bytes, FLOPs, parameters, inputs]
    [class, [name or '', block, name or '', block, ...]]      its children and its own operations, as they ran
    {...}                                                     a `Timeline`

A `Frame` holds the numbers of one network's blocks. The report's page reads both as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from typing_extensions import TypedDict

from ..trial import Cost, Trial
from .pictures import GraphNode, Picture
from .store import Store

Block: TypeAlias = Any

# The names of attachments. One of blocks has, in place of a trial's id, the number of its first block.
_BLOCKS = 'blocks'
_PICTURE = 'picture'
_STEPS = 'steps'
_FIRST_RELEASE = 'drawings'

_MOST_REMEMBERED = 50_000  # blocks. A range of widths can make every trial's new, and the driver must stay small


class Frame(TypedDict, total=False):
    """One network, as it is stored."""

    graph: int
    timeline: int
    problem: str
    """Why it has no graph."""
    cost: list[int]
    """Of a step between trials, in the order of `COST_FIELDS`."""
    traced: bool
    """Whether the first release made the graph, with fx. Such a graph also has views, and other names."""


class _BlockNumbers:
    """Gives each distinct block a number, going on from `stored`. Those that had none gather in `new`."""

    def __init__(self, stored: list[Block]) -> None:
        self.count = len(stored)
        self.new: list[Block] = []
        first = max(0, len(stored) - _MOST_REMEMBERED)
        self._numbers = {
            _frozen(block): number
            for number, block in enumerate(stored[first:], start=first)
            if isinstance(block, list)
        }

    def frame_of(self, picture: Picture) -> Frame:
        if len(self._numbers) > _MOST_REMEMBERED:
            self._numbers.clear()
        frame = Frame()
        if picture.nodes:
            frame['graph'] = self._graph(picture.nodes)
        if picture.timeline:
            frame['timeline'] = self._append(picture.timeline)
        if picture.problem:
            frame['problem'] = picture.problem
        return frame

    def _number(self, block: Block) -> int:
        number = self._numbers.setdefault(block, self.count)
        return self._append(block) if number == self.count else number

    def _append(self, block: Block) -> int:
        self.new.append(block)
        self.count += 1
        return self.count - 1

    def _graph(self, nodes: list[GraphNode]) -> int:
        names: list[str] = []  # of the modules that the last node was in, the outermost first
        modules: list[tuple[str, list[str | int]]] = [('', [])]

        def leave_module() -> None:
            cls, parts = modules.pop()
            modules[-1][1].extend((names.pop(), self._number((cls, tuple(parts)))))

        for node in nodes:
            wanted = node.path.split('.') if node.path else []
            while names != wanted[: len(names)]:
                leave_module()
            for depth in range(len(names), len(wanted)):
                names.append(wanted[depth])
                modules.append((node.classes[depth], []))
            modules[-1][1].extend(('', self._number(node[:3] + node[5:])))  # all but its path and classes
        while names:
            leave_module()
        return self._number(('', tuple(modules[0][1])))


def _frozen(value: Any) -> Any:
    """JSON with tuples for its lists, as it was before it was stored."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _stored_blocks(store: Store) -> list[Block]:
    return [block for batch in store.attachments(_BLOCKS).values() for block in batch]


class GalleryWriter:
    """Adds pictures to a store, for its next commit. Only one may be in use at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blocks = _BlockNumbers(_stored_blocks(store))

    def frame_of(self, picture: Picture) -> Frame:
        """Write the blocks of `picture` that are new."""
        first = self._blocks.count
        frame = self._blocks.frame_of(picture)
        if self._blocks.new:
            self._store.attach(_BLOCKS, self._blocks.new, first)
            self._blocks.new = []
        return frame

    def put_picture(self, trial_id: int, frame: Frame) -> None:
        """Write a trial's own network."""
        self._store.attach(_PICTURE, frame, trial_id)

    def put_steps(self, trial_id: int, frames: dict[str, Frame]) -> None:
        """Write the networks on the way to a trial, by the number of mutations of its history that are applied."""
        self._store.attach(_STEPS, frames, trial_id)


class Gallery:
    """The pictures of `trials`, as `store` has them now.

    Attributes:
        pictures: Each trial's own network, by its id.
        steps: What `put_steps` wrote, by the trial's id.
        blocks: By their numbers.
    """

    def __init__(self, store: Store, trials: Iterable[Trial]) -> None:
        self.pictures: dict[int, Frame] = store.attachments(_PICTURE)
        self.steps: dict[int, dict[str, Frame]] = store.attachments(_STEPS)
        self.blocks = _stored_blocks(store)  # last, so that none is missing while a search adds more
        if drawings := store.attachment(_FIRST_RELEASE):
            self._take_in(drawings, trials)

    def _take_in(self, drawings: dict[str, Any], trials: Iterable[Trial]) -> None:
        """The first release stored all pictures as one value. Their blocks get numbers only here, not in the store."""
        numbers = _BlockNumbers(self.blocks)
        for trial in trials:
            drawn = drawings['trials'].get(str(trial.id), {'frames': {}})
            for mutations, position in drawn['frames'].items():
                old = drawings['frames'][position]
                nodes = [GraphNode(*_frozen(drawings['nodes'][each])) for each in old['nodes'] or ()]
                is_own = int(mutations) == len(trial.history)
                frame = numbers.frame_of(Picture(nodes, drawn.get('timeline') if is_own else None, old['problem']))
                frame['traced'] = True
                if old['cost']:
                    frame['cost'] = old['cost']
                if is_own:
                    self.pictures.setdefault(trial.id, frame)
                else:
                    self.steps.setdefault(trial.id, {}).setdefault(mutations, frame)
        self.blocks += numbers.new

    def frame(self, trial: Trial, mutations: int) -> Frame | None:
        """The network after the first `mutations` of the trial's history, if it is stored."""
        if mutations == len(trial.history):
            return self.pictures.get(trial.id)
        return self.steps.get(trial.id, {}).get(str(mutations))

    def cost(self, trial: Trial, mutations: int) -> Cost | None:
        """The cost of a step on the way to a trial, if it is stored."""
        frame = self.frame(trial, mutations)
        return Cost(*frame['cost']) if frame and 'cost' in frame else None

    def blocks_in(self, number: int, seen: set[int]) -> Iterator[int]:
        """That block and those within it, apart from any in `seen`, to which they are added."""
        if number in seen:
            return
        seen.add(number)
        yield number
        block = self.blocks[number]
        is_module = len(block) == 2
        for part in block[1][1::2] if is_module else ():
            yield from self.blocks_in(part, seen)
