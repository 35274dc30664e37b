"""Cut loops short: data loaders, ranges and lists of batches."""

from __future__ import annotations

import contextlib
import copy
import dis
import itertools
import sys
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..._util.calls import Args, Function, Kwargs
from ..._util.frames import is_installed, line_of
from ..._util.state import patched
from ..._util.tensors import tensors_in
from ...units import format_bytes
from ..cuda.allocator import MiB
from .device import calling_frame
from .exits import has_threshold, may_end_before_training, may_end_early
from .recorder import RunRecorder
from .scope import constructor_for
from .turns import LastingLists, Turns

_LOOK_AHEAD = 32  # batches among which the largest is sought, if they differ in shape
_FEWEST_LATE_TURNS = 4  # of a loop in which learning may start late
_MOST_LATE_TURNS = 32
_FEWEST_TIME_STEPS = 50  # a shorter list of numbers may hold settings, such as batch sizes
_RANGE_ITERATOR = type(reversed(range(0)))
_of_followed_run: ContextVar[Loops | None] = ContextVar('retiarii_py.loops', default=None)


def _instruction(frame: FrameType) -> str:
    """The name of the instruction that `frame` is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_looped_over(frame: FrameType) -> bool:
    """Whether a `for` takes the result of the call that `frame` is making."""
    code = frame.f_code.co_code
    following = (dis.opname[code[offset]] for offset in range(frame.f_lasti + 2, len(code), 2))
    return next((name for name in following if name != 'CACHE'), '') == 'GET_ITER'


def steps_in(iterable: Any) -> Sequence[Any] | None:
    """What a loop counts through: a range, also in reverse, or many batches or time steps of a sampler."""
    if type(iterable) is range:
        return iterable
    if type(iterable) is _RANGE_ITERATOR:
        state: Any = iterable.__reduce__()  # the only way to read it without using it up
        _, (numbers,), position = state
        return numbers[position:]
    if type(iterable) in (list, tuple) and len(iterable) >= _FEWEST_TIME_STEPS:
        return iterable if all(type(step) is int for step in iterable) or _are_alike(iterable[:-1]) else None
    is_schedule = type(iterable) is Tensor and iterable.dim() == 1 and len(iterable) >= _FEWEST_TIME_STEPS
    return iterable if is_schedule else None


def _are_alike(batches: Sequence[object]) -> bool:
    """Whether all hold tensors of the same shapes. The last batch of a loop may differ, since it is never left out."""
    shapes = ([tensor.shape for tensor in tensors_in(batch, objects=False)] for batch in batches)
    first = next(shapes)
    return bool(first) and all(each == first for each in shapes)


def _shapes(batch: object) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(batch)]


def _elements(batch: object) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


class _Batches:
    """The iterator of a data loader, which ends early."""

    def __init__(self, loops: Loops, batches: Iterator[object], length: int | None) -> None:
        self._loops = loops
        self._recorder = loops.recorder
        self._batches = batches
        self._length = length
        self._turns = Turns(loops.recorder, loops.cuts_training)
        self._given = 0
        self._first_shapes: list[tuple[int, ...]] | None = None
        self._waiting: list[object] = []
        self._has_looked_ahead = False
        self._is_last = False

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError('this data loader has no length')
        return self._length

    def __next__(self) -> object:
        caller = sys._getframe(1)
        expects_end = is_installed(caller.f_code.co_filename) or _instruction(caller) == 'FOR_ITER'
        self._turns.begin_turn()
        if self._is_last and expects_end:
            self._turns.ended_early()
            raise StopIteration
        if self._turns.trains:
            self._loops.latest_training = weakref.ref(self)
        is_ours_to_cut = self._loops.cuts_training or not self._turns.trains
        if expects_end and is_ours_to_cut and self._turns.has_shown_all() and not self._turns.awaits_periodic_work:
            remaining = None if self._length is None else self._length - self._given - 1
            self._is_last = True
            if remaining is not None and remaining < 0:
                raise StopIteration
            if not self._turns.skip(remaining):
                self._turns.ended_early()
                raise StopIteration
        self._given += 1
        return self._fetch()

    def account_for_rest(self) -> bool:
        """If memory grows from batch to batch, wait until that is measured, and add it. Returns whether it is done."""
        if self._turns.may_grow and not self._turns.has_shown_all():
            return False
        self._turns.skip(None if self._length is None else self._length - self._given)
        return True

    def _fetch(self) -> object:
        if self._waiting:
            return self._waiting.pop(0)
        batch = next(self._batches)
        shapes = _shapes(batch)
        if self._first_shapes is None:
            self._first_shapes = shapes
        if shapes == self._first_shapes or self._has_looked_ahead or self._given == self._length:
            return batch
        self._has_looked_ahead = True
        self._loops.has_looked_ahead = True
        self._waiting = sorted([batch, *itertools.islice(self._batches, _LOOK_AHEAD)], key=_elements, reverse=True)
        seen = self._given - 1 + len(self._waiting)
        if seen != self._length:
            self._recorder.note(
                f'batches differ in shape, and the largest of the first {seen} was taken for the largest'
            )
        return self._waiting.pop(0)


class Loops:
    """The replacements that shorten loops.

    Attributes:
        cuts_training: False under a trainer that counts its batches, and is told through its own switches instead.
        has_looked_ahead: Whether a data loader has been searched for its largest batch.
    """

    def __init__(self, recorder: RunRecorder, undo: contextlib.ExitStack) -> None:
        self.recorder = recorder
        self.cuts_training = True
        self.has_looked_ahead = False
        self.latest_training: weakref.ref[_Batches] | None = None
        self._undo = undo
        undo.callback(_of_followed_run.reset, _of_followed_run.set(self))

        def new_range(cls: type, *args: Any) -> object:
            numbers = range(*args)
            return self.shortened(numbers) if _is_looped_over(sys._getframe(1)) else numbers

        def new_enumerate(cls: type, iterable: Any, start: int = 0) -> object:
            if not _is_looped_over(sys._getframe(1)):
                return enumerate(iterable, start)
            steps = steps_in(iterable)
            if steps is None and recorder.counters.are_due:
                return enumerate(iterable, start)
            if steps is None:
                return zip(recorder.counters.positions(start), iterable, strict=False)
            positions = self.shortened(range(start, start + len(steps)))
            return ((position, steps[position - start]) for position in positions)

        def new_reversed(cls: type, sequence: Any) -> object:
            is_countdown = type(sequence) is range and _is_looped_over(sys._getframe(1))
            return self.shortened(sequence[::-1]) if is_countdown else reversed(sequence)

        # TorchScript has the other two built in. It calls `reversed` in Python, and only on a tensor.
        new_reversed.__annotations__ = {'sequence': Tensor, 'return': Tensor}
        self._builtins = {
            'range': constructor_for(range, new_range),
            'enumerate': constructor_for(enumerate, new_enumerate),
            'reversed': torch.jit.ignore(constructor_for(reversed, new_reversed)),
        }
        splits = (Tensor.split, Tensor.chunk, torch.split, torch.chunk)
        recorder.device_mode.handlers.update(dict.fromkeys(splits, self._split))

    def _split(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """The pieces of a tensor, or fewer if they are the batches of a `for` of the user's."""
        pieces = func(*args, **kwargs)
        caller = calling_frame()
        is_cut = not is_installed(caller.f_code.co_filename) and _is_looped_over(caller) and steps_in(pieces)
        return self.shortened(pieces) if is_cut else pieces

    def finish_training(self) -> bool:
        """For a trainer that would end its epoch here: whether the batches left out can be accounted for."""
        batches = self.latest_training() if self.latest_training else None
        return batches is None or batches.account_for_rest()

    def watch_globals(self, namespace: dict[str, Any]) -> None:
        """Give a module of the user's the short `range`, and the replacements of what it has imported by name."""
        if 'range' in namespace or is_installed(namespace.get('__file__') or ''):
            return
        for name, value in list(namespace.items()):
            if replacement := self.recorder.scope.replacement_for(value):
                namespace[name] = replacement
                self._undo.callback(namespace.update, {name: value})
        for name in self._builtins.keys() - namespace.keys():
            namespace[name] = self._builtins[name]
            self._undo.callback(namespace.pop, name, None)

    def shortened(self, numbers: Sequence[Any]) -> Iterator[Any]:
        """The first of `numbers` and the last, at which a loop often validates, if the loop trains or evaluates."""
        if not self.recorder.scope.records() or not self.recorder.is_in_loop:
            return iter(numbers)
        return self._first_and_last(numbers)

    def _first_and_last(self, numbers: Sequence[Any], is_late: bool = False, uncounted: int = 0) -> Iterator[Any]:
        """With `is_late`, `numbers` are the end of a loop. `uncounted` turns before them may have kept tensors too."""
        turns = Turns(self.recorder)
        is_on_gpu = bool(self.recorder.log.storages)  # until then, loops prepare data
        may_be_epochs = type(numbers) is range and is_on_gpu and not self.recorder.progress.has_validated
        lists = LastingLists(self.recorder) if may_be_epochs else None
        for position, number in enumerate(numbers):
            turns.begin_turn()
            if turns.trains and not self.has_looked_ahead and turns.inputs_differ():
                self.recorder.progress.sample_batches()
            remaining = len(numbers) - position - 1
            if remaining and lists and turns.was_an_epoch:
                is_over = yield from self._later_epochs(numbers[position:], turns, lists.added_bytes())
                if is_over:
                    return
            is_ending = self._may_jump(turns, remaining) if remaining else is_late
            if is_ending:
                if not is_late and self._may_start_late(turns):
                    yield from self._late_turns(numbers, position, turns)
                else:
                    turns.skip(uncounted + remaining)
                    yield from self._last_turn(numbers[-1], turns)
                turns.ended_early()
                return
            yield self._due(number) if is_late and not position else number

    def _due(self, number: Any) -> Any:
        return self.recorder.counters.due(number) if type(number) is int else number

    def _may_start_late(self, turns: Turns) -> bool:
        """Whether more weights may learn after a warm-up. Their peak comes in their second step, so one is too few."""
        progress = self.recorder.progress
        if turns.trains and progress.has_idle_weights:
            return True
        if not turns.trains and progress.has_updated_twice:
            return False
        frame = self._user_frame()
        return frame is not None and has_threshold(frame)

    def _user_frame(self) -> FrameType | None:
        return next(self.recorder.user_frames(sys._getframe()), None)

    def _late_turns(self, numbers: Sequence[Any], position: int, turns: Turns) -> Iterator[Any]:
        """Jump from `position` to near the end, and follow the loop anew from there."""
        count = min(max(len(numbers) // 8, _FEWEST_LATE_TURNS), _MOST_LATE_TURNS)
        start = max(position, len(numbers) - count)
        left_out = start - position
        is_counted = turns.skip(left_out)
        return self._first_and_last(numbers[start:], is_late=True, uncounted=0 if is_counted else left_out)

    def _last_turn(self, last: Any, turns: Turns) -> Iterator[Any]:
        progress = self.recorder.progress
        had_just_begun = progress.has_just_begun
        yield self._due(last) if turns.trains else last
        if progress.has_just_begun and not had_just_begun:
            self.recorder.note('weights began to learn in the last turn of a loop. A second step would need more')

    def _later_epochs(self, numbers: Sequence[int], turns: Turns, kept: int) -> Generator[int, None, bool]:
        """What to follow after a first epoch that `kept` so many bytes. Returns False if the second is still to come.

        An epoch in which the loop may break is avoided, since the code after the loop would then run.
        """
        recorder = self.recorder
        frame = self._user_frame()
        if kept * (len(numbers) - 1) >= MiB:
            line = line_of(frame, frame.f_lineno) if frame else None
            if frame is None or not may_end_early(frame):
                yield from self._gathering_epochs(numbers, turns, line)
                return True
            recorder.note(
                f'each turn of the loop at {line} keeps {format_bytes(kept)} more. '
                'It may end early, so only its first turns are counted'
            )
        if frame is not None and may_end_before_training(frame, recorder.followed_lines):
            return False
        return (yield from self._last_epoch(numbers[-1], second=numbers[0]))

    def _last_epoch(self, number: int, second: int) -> Generator[int, None, bool]:
        """A schedule of sizes or of thawing has come furthest in this epoch. Returns whether it trained."""
        progress = self.recorder.progress
        passes = progress.passes
        self.recorder.has_improvised = True
        progress.last_epoch_begins()
        yield self.recorder.counters.last_epoch(number, second)
        progress.last_epoch_ended()
        return progress.passes > passes

    def _gathering_epochs(self, numbers: Sequence[int], turns: Turns, line: str | None) -> Iterator[int]:
        """Whole epochs until it is known how much each keeps, and then the last, which ends with all of it."""
        progress = self.recorder.progress
        with patched([(progress, 'may_leave', False)]):
            for position, number in enumerate(numbers[:-1]):
                if turns.has_shown_all():
                    turns.skip(len(numbers) - position - 1, line)
                    break
                yield number
                turns.begin_turn()
            yield numbers[-1]
        progress.leave()

    def _may_jump(self, turns: Turns, remaining: int) -> bool:
        if not turns.has_shown_all():
            return False
        if not turns.trains:
            return not turns.repeats_cheaply_or_not_at_all(remaining)
        progress = self.recorder.progress
        has_updated = turns.updates and self.recorder.counters.are_due
        return (has_updated or progress.updates_by_hand) and not progress.is_sampling

    def iterate_loader(self, original: Function, loader: DataLoader[Any]) -> Iterator[object]:
        """In place of `DataLoader.__iter__`: no workers, no pinning, and its own generator is left where it was."""
        local = copy.copy(loader)
        vars(local).update(num_workers=0, timeout=0, pin_memory=False, persistent_workers=False)
        for generator in (loader.generator, getattr(loader.sampler, 'generator', None)):
            if generator is not None:
                self._undo.callback(generator.set_state, generator.get_state())
        if not self.recorder.scope.records():
            return original(local)
        return _Batches(self, original(local), _length_of(loader))


def as_followed(steps: Iterable[Any]) -> Iterable[Any]:
    """For a loop of this package's own: a range is cut short in a followed run, as the user's `for` would have it."""
    loops = _of_followed_run.get()
    return loops.shortened(steps) if loops and type(steps) is range else steps


def _length_of(loader: Sized) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
