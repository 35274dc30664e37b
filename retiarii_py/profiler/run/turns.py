"""What the turns of a loop have shown so far, and what those that are left out would have kept."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._util.frames import variables_of
from ..._util.tensors import tensors_in
from ...units import format_bytes
from ..cuda.allocator import GRAIN, MiB, round_up
from ..recording.log import MemoryKind, Storage
from .counters import tables_of
from .recorder import RunRecorder
from .unreached import awaited_stage

_MOST_TURNS_GROWING = 6  # after which a loop is cut although its memory has found no pattern
_CHEAP_OPERATORS = 5000  # a range that only evaluates is followed to its end if that takes no more
_MADE_ONCE = (MemoryKind.WORKSPACES, MemoryKind.STATE)


class _Turn(NamedTuple):
    """The counts at the start of one turn of a loop."""

    passes: int
    updates: int
    calls: int
    validations: int
    operators: int
    storages: int
    live_bytes: int
    inputs: int
    hurries: bool
    """Whether the run's counters were due."""


class Turns:
    """Watches the turns of one loop, and says when the rest would show nothing new."""

    def __init__(self, recorder: RunRecorder, will_be_cut: bool = True) -> None:
        self._recorder = recorder
        self._progress = recorder.progress
        self._turns: list[_Turn] = []
        if will_be_cut:
            self._progress.open_loops[self] = self._progress.passes

    def begin_turn(self) -> None:
        """The previous turn, if any, is over."""
        log = self._recorder.log
        progress = self._progress
        if self._turns and self._turns[-1].operators == len(log.operators):
            self._turns.pop()  # it did nothing on the GPU
        if self._turns and self._turns[-1].passes == progress.passes and self._turns[-1].calls < progress.calls:
            progress.stopped_evaluating()
        live = sum(entry.storage.nbytes for entry in self._recorder.tracker.entries.values())
        live += sum(storage.nbytes for storage in log.companions.values())
        turn = _Turn(
            passes=progress.passes,
            updates=progress.updates,
            calls=progress.calls,
            validations=progress.validations,
            operators=len(log.operators),
            storages=len(log.storages),
            live_bytes=live,
            inputs=len(progress.input_sizes),
            hurries=self._recorder.counters.are_due,
        )
        self._turns.append(turn)

    @property
    def trains(self) -> bool:
        """Whether there has been a backward pass in this loop."""
        return self._turns[-1].passes > self._turns[0].passes

    @property
    def updates(self) -> bool:
        """Whether there has been an update in this loop."""
        return self._turns[-1].updates > self._turns[0].updates

    @property
    def was_an_epoch(self) -> bool:
        """Whether the first turn has just ended, and both trained for some steps and validated."""
        if len(self._turns) != 2:
            return False
        first, second = self._turns
        return second.updates - first.updates >= 2 and second.validations > first.validations

    def _growth(self) -> list[int]:
        """By turn, after the first and after that of the run's first update: those make what later ones replace."""
        turns = [turn for turn in self._turns[1:] if turn.updates or not self._turns[-1].updates]
        return [after.live_bytes - before.live_bytes for before, after in itertools.pairwise(turns)]

    @property
    def may_grow(self) -> bool:
        """Whether no turn has yet shown that memory stays level."""
        return not self._fetches_ahead and all(growth > 0 for growth in self._growth()[-1:])

    @property
    def _fetches_ahead(self) -> bool:
        """Whether the loop takes several batches before it trains on them, so that memory only seems to grow."""
        return self.trains and any(start.calls == end.calls for start, end in itertools.pairwise(self._turns[-3:]))

    def has_shown_all(self) -> bool:
        """Whether the turns repeat themselves, so that the rest can be left out."""
        if self._turns[-1].calls == self._turns[0].calls:
            return False
        if self.trains and (not self._progress.is_settled or self._progress.awaits_training):
            return False
        growth = self._growth()
        if not growth:
            return False
        return growth[-1] <= 0 or growth[-2:] == [growth[-1]] * 2 or len(growth) >= _MOST_TURNS_GROWING

    @property
    def awaits_periodic_work(self) -> bool:
        """Whether the loop updates, and has yet to take a turn in which its counters are due."""
        counters = self._recorder.counters
        return self.updates and (not counters.are_due or (counters.exist and not self._turns[-2].hurries))

    def inputs_differ(self) -> bool:
        """Whether the largest input of a model that trains differs in size from turn to turn."""
        sizes = self._progress.input_sizes
        largest = {max(sizes[start.inputs : end.inputs], default=0) for start, end in itertools.pairwise(self._turns)}
        return len(largest - {0}) > 1

    def repeats_cheaply_or_not_at_all(self, remaining: int) -> bool:
        """Whether a loop that does not train must be followed: it is short, or its turns differ, as in decoding."""
        before, last, now = self._turns[-3:]
        storages = self._recorder.log.storages
        sizes = [storage.nbytes for storage in storages[last.storages : now.storages]]
        earlier = [storage.nbytes for storage in storages[before.storages : last.storages]]
        return (now.operators - last.operators) * remaining <= _CHEAP_OPERATORS or sizes != earlier

    def skip(self, remaining: int | None, line: str | None = None) -> bool:
        """Leave out `remaining` turns, but allocate what they would have kept. Returns whether there was any.

        A note names the loop by `line`, or else by the line that last used the GPU.
        """
        recorder = self._recorder
        recorder.has_improvised = True
        self._progress.has_skipped_training |= self.trains
        growth = self._growth()
        if len(growth) < 2 or min(growth[-2:]) <= 0 or self._fetches_ahead:
            return False
        where = f'each turn of the loop at {line or recorder.log.lines[-1][1]} keeps {format_bytes(growth[-1])} more'
        if remaining is None:
            recorder.note(f'{where}. Its length is unknown, so only its first turns are counted')
            return False
        kept = self._survivors(-3)
        for storage in kept:
            self._multiply(storage, round_up(storage.nbytes, GRAIN) * remaining)
        if 2 * sum(round_up(storage.nbytes, GRAIN) for storage in kept) >= min(growth[-2:]):
            caveat = ', but a later copy of it all, as by torch.cat, is not'
        elif joined := max(self._survivors(-2), key=lambda storage: storage.nbytes, default=None):
            # Each turn replaces all that was gathered by a longer copy, and for a moment both exist.
            self._multiply(joined, growth[-1] * remaining)
            recorder.log.free(
                recorder.log.allocate(
                    joined.nbytes + growth[-1] * (remaining + 1), MemoryKind.TEMPORARIES, joined.module
                )
            )
            caveat = ''
        else:
            return False
        if growth[-1] * remaining >= MiB:
            recorder.note(f'{where}. That is counted for the {remaining} turns left out{caveat}')
        return True

    def ended_early(self) -> None:
        """The loop is over, without the turns that were left out. If it trains, something may have waited for one."""
        if not self.trains:
            return
        recorder = self._recorder
        for frame in recorder.user_frames(sys._getframe()):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # which only hands on the batches
                recorder.awaited_lines[frame.f_code, frame.f_lineno] = awaited_stage(frame, recorder.followed_lines)
                return

    def _survivors(self, turn: int) -> list[Storage]:
        made = self._recorder.log.storages[self._turns[turn].storages : self._turns[turn + 1].storages]
        return [storage for storage in made if storage.alive and storage.kind not in _MADE_ONCE]

    def _multiply(self, storage: Storage, nbytes: int) -> None:
        """Allocate `nbytes` more for as long as `storage` lives."""
        log = self._recorder.log
        if storage not in log.companions:
            log.companions[storage] = log.allocate(nbytes, storage.kind, storage.module)


class LastingLists:
    """The user's lists from before a loop. What an epoch adds to one of them, the next is likely to add again."""

    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder = recorder
        self._lengths = {id(each): len(each) for each in self._lists()}
        self._first_storage = len(recorder.log.storages)

    def _lists(self) -> Iterator[list[Any]]:
        for frame in self._recorder.user_frames(sys._getframe()):
            with variables_of(frame) as variables:
                tables = [table for _, table in tables_of(variables, frame.f_globals)]
                found = [value for table in tables for value in table.values() if type(value) is list]
            yield from found

    def added_bytes(self) -> int:
        """The GPU memory that their new items hold, other than what was there before, such as the model's weights."""
        lasting = [each for each in self._lists() if id(each) in self._lengths]
        items = [item for each in lasting for item in each[self._lengths[id(each)] :]]
        tensors = tensors_in([list(item.parameters()) if isinstance(item, nn.Module) else item for item in items])
        storages = {self._recorder.storage(tensor) for tensor in tensors if tensor.layout is torch.strided}
        log = self._recorder.log
        added = [each for each in log.storages[self._first_storage :] if each in storages]
        added += [log.companions[each] for each in added if each in log.companions]
        return sum(each.nbytes for each in added)
