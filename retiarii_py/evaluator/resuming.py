"""Training that can be paused, and that goes on where it was after a crash."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._util.files import check_archive
from .._util.ranks import is_distributed, own_rank
from .._util.state import RandomState, patched
from ..errors import StoreError
from ..trial import STATE_FOLDER
from .reporting import RunningTrial, TrialPruned, current_trial

_logger = logging.getLogger(__name__)

_Step = TypeVar('_Step')

# A state is saved after every step while that is quick, and otherwise so that saving takes this share of the time.
_QUICK_SECONDS = 0.05
_SAVING_SHARE = 0.05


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
        *objects: All that a step changes: anything with `state_dict` and `load_state_dict`, a `torch.Generator`, or a
            dict or list of your own, such as one that holds the best result so far.
    """
    for each in objects:
        _check_can_be_saved(each)
    return _remaining(steps, objects)


def _remaining(steps: Iterable[_Step], objects: Sequence[object]) -> Iterator[_Step]:
    trial = current_trial()
    if trial is None or not LoopState.can_follow(trial):
        yield from steps
        return
    loop = LoopState(trial)
    with patched([(trial, '_on_intermediate', loop)]):
        saved = loop.load()
        done = 0 if saved is None else saved['step']
        for number, step in itertools.islice(enumerate(steps), done, None):
            # Only here, with another step at hand: what follows the loop may need the last step's variables.
            if number > done:
                loop.between_steps(number, lambda: [_state_of(each, trial) for each in objects])
            elif saved is not None:
                for each, state in zip(objects, saved['state'], strict=True):
                    _restore(each, state)
                loop.go_on_from(saved)
                saved = None
            yield step
    if saved is not None:
        raise ValueError(f'This trial was saved after {done} steps, but resumable() now has no more than that.')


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


def _check_can_be_saved(value: object) -> None:
    import torch

    if not (isinstance(value, torch.Generator | dict | list) or hasattr(value, 'load_state_dict')):
        raise TypeError(
            f'resumable() cannot restore a {type(value).__name__}. Give it objects with state_dict() and '
            'load_state_dict(), torch.Generators, or a dict that holds other values.'
        )


def _state_of(value: Any, trial: RunningTrial) -> object:
    import torch

    from .unchanged import without_unchanged

    if isinstance(value, torch.nn.Module):
        return {
            'weights': without_unchanged(value.state_dict(), trial._pretrained),
            'modes': [module.training for module in value.modules()],
            'gradients': [parameter.grad for parameter in value.parameters()],  # they may accumulate over steps
        }
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if hasattr(value, 'load_state_dict') else value


def _restore(value: Any, state: Any) -> None:
    import torch

    from .unchanged import with_unchanged

    if isinstance(value, torch.nn.Module):
        value.load_state_dict(with_unchanged(state['weights'], value))
        for module, training in zip(value.modules(), state['modes'], strict=True):
            module.training = training
        for parameter, gradient in zip(value.parameters(), state['gradients'], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    elif hasattr(value, 'load_state_dict'):
        value.load_state_dict(state)
    elif isinstance(value, list):
        value[:] = state
    else:
        value.clear()
        value.update(state)


def _from_all_ranks(value: Any) -> list[Any]:
    """Each data-parallel process's `value`."""
    import torch

    if not is_distributed():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
