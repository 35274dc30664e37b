"""Training that can be paused, and that goes on where it was after a crash."""

from __future__ import annotations

import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .._util.files import check_archive
from .._util.ranks import is_distributed, own_rank
from .._util.state import RandomState, patched, python_draws
from ..errors import StoreError
from ..trial import STATE_FOLDER
from .reporting import RunningTrial, TrialPruned, current_trial

if TYPE_CHECKING:
    from .loop_objects import LoopObjects

_logger = logging.getLogger(__name__)

_Step = TypeVar('_Step')

# A state is saved after every step while that is quick, and otherwise so that saving takes this share of the time.
_QUICK_SECONDS = 0.05
_SAVING_SHARE = 0.05
_DRAWS_KEPT = 100  # each takes 10 KB of every saved state


def resumable(steps: Iterable[_Step], *objects: object) -> Iterator[_Step]:
    """Yield what is left of `steps`, so that a trial can be paused, and survives preemption.

    Between steps it saves `objects` and the random state in the trial's folder. When the trial runs again, it restores
    them and skips the steps that were done. The last step always runs. Outside a trial it yields all.

    >>> import torch
    >>> model = torch.nn.Linear(1, 1)
    >>> [epoch for epoch in resumable(range(3), model, torch.optim.Adam(model.parameters()))]
    [0, 1, 2]

    Args:
        steps: The epochs, or whatever else the loop goes over. It must give the same items each time.
        *objects: All that a step changes: anything with `state_dict` and `load_state_dict`, a parameter, a random
            generator, a `DataLoader` with one, or a dict or list of these or of your own values, such as the best
            result so far. `None` is passed over.
    """
    from .loop_objects import LoopObjects

    return _remaining(steps, LoopObjects(objects))


def _remaining(steps: Iterable[_Step], objects: LoopObjects) -> Iterator[_Step]:
    trial = current_trial()
    if trial is None or not LoopState.can_follow(trial):
        from ..profiler.run.loops import as_followed

        yield from as_followed(steps)
        return
    from .unsaved import UnsavedWatch

    loop = LoopState(trial)
    with patched([(trial, '_on_intermediate', loop)]):
        saved = loop.load()
        done = 0 if saved is None else saved['step']
        draws = {} if saved is None else saved['state']['draws']
        for number, step in itertools.islice(_fetched(steps, draws), done, None):
            # Only here, with another step at hand: what follows the loop may need the last step's variables.
            if number > done:
                loop.between_steps(number, lambda: {'objects': objects.state(trial._pretrained), 'draws': draws})
            elif saved is not None:
                objects.restore(saved['state']['objects'])
                loop.go_on_from(saved)
                saved = None
            watch = None if number else UnsavedWatch(sys._getframe(), objects.all)
            yield step
            if watch:
                trial._unsaved += watch.names()
    if saved is not None:
        raise ValueError(f'This trial was saved after {done} steps, but resumable() now has no more than that.')


def _fetched(steps: Iterable[_Step], draws: dict[int, RandomState]) -> Iterator[tuple[int, _Step]]:
    """As `enumerate`, for steps that may be drawn at random, such as the batches of a shuffled loader.

    `draws` has the random state before each of the latest steps that used it. They are drawn from it again when they
    are skipped, though the training between them is not repeated.
    """
    iterator = iter(steps)
    if isinstance(steps, range):  # which draws nothing, and may have very short steps
        yield from enumerate(iterator)
        return
    for number in itertools.count():
        if number in draws:
            draws[number].restore()
        state = RandomState()
        before = _random_position()
        try:
            step = next(iterator)
        except StopIteration:
            return
        if _random_position() != before:
            draws[number] = state
            if len(draws) > _DRAWS_KEPT:
                del draws[min(draws)]
        yield number, step


def _random_position() -> tuple[object, ...]:
    import torch

    return python_draws(), torch.get_rng_state().numpy().tobytes()


class LoopState:
    """The saved state of one training loop of a trial.

    It stands between the loop's reports and the engine. So it knows the learning curve, and can put off a request to
    stop until the step is over and saved.
    """

    def __init__(self, trial: RunningTrial) -> None:
        trial._loops += 1
        self._file = trial.directory / STATE_FOLDER / f'loop-{trial._loops}-rank-{own_rank()}.pt'
        self._pass_on = trial._on_intermediate
        self._curve: list[float] = []
        self.told_to_stop = False
        self._next_save = 0.0

    @staticmethod
    def can_follow(trial: RunningTrial) -> bool:
        """False inside another resumable loop, which does the saving, and while the trial is only profiled."""
        return not isinstance(trial._on_intermediate, LoopState) and not trial.profiling

    def __call__(self, value: float) -> bool:
        self._curve.append(value)
        self.told_to_stop |= self._pass_on(value)
        return False

    def between_steps(self, steps_done: int, state: Callable[[], object]) -> None:
        """Save `state()` if that is due, and end the trial if it was told to stop."""
        votes = _from_all_ranks((self.told_to_stop, time.monotonic() >= self._next_save))
        should_stop = any(stop for stop, _ in votes)
        if should_stop or any(is_due for _, is_due in votes):
            self._save(steps_done, state)
        if should_stop:
            _from_all_ranks(None)  # the first rank to leave takes the others down, so all must have saved
            raise TrialPruned

    def _save(self, steps_done: int, state: Callable[[], object]) -> None:
        import torch

        from .weights import write_state

        began = time.monotonic()
        saved = {
            'step': steps_done,
            'state': state(),
            'curve': self._curve,
            'random': RandomState(),
            'cuda_random': torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }
        self._file.parent.mkdir(exist_ok=True)
        write_state(saved, self._file)
        took = time.monotonic() - began
        self._next_save = 0.0 if took < _QUICK_SECONDS else time.monotonic() + took / _SAVING_SHARE

    def load(self) -> Mapping[str, Any] | None:
        """What was last saved: the `state`, and after which `step`. `None` to start from the beginning."""
        saved = _read(self._file)
        steps = _from_all_ranks(saved and saved['step'])
        return saved if len(set(steps)) == 1 else None  # a crash between two ranks' saves leaves no common state

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        """Once the state is restored: report the saved curve again, and take up the random state."""
        import torch

        for value in saved['curve']:
            self(value)
        saved['random'].restore()
        if saved['cuda_random']:
            torch.cuda.set_rng_state_all(saved['cuda_random'][: torch.cuda.device_count()])


def _read(file: Path) -> Mapping[str, Any] | None:
    import torch

    if not file.exists():
        return None
    try:
        check_archive(file)
    except StoreError as error:
        _logger.warning('%s The trial starts from its first step.', error)
        return None
    saved: Mapping[str, Any] = torch.load(file, map_location='cpu', weights_only=False)
    return saved


def _from_all_ranks(value: Any) -> list[Any]:
    """Each data-parallel process's `value`."""
    import torch

    if not is_distributed():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
