"""How far a run has come: whether training has settled, where validation is, and when there is no more to learn."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..._util.torch_compat import no_torch_function
from .result import Part, RunLog

_IDLE_UPDATES = 12  # of one optimizer, after which another that has not moved is taken to be unused
_MOST_ACCUMULATED = 1100  # backward passes without an update
_MOST_PASSES_AGAIN = 6  # after validation, while the peak still grows
_PATIENT_PASSES = 20  # a loop that cannot be cut is followed for this many passes and operators, in case it validates
_PATIENT_OPERATORS = 20_000
_SAMPLED_PASSES = 32  # if batches differ in size, training goes on for this many passes or operators
_SAMPLED_OPERATORS = 50_000
_SAME_PEAK = 1.001


class RunLeft(BaseException):
    """Ends the user's function when nothing more would be learned from it. `except Exception` lets it through."""


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group['params']]


class RunProgress:
    """Counts backward passes and updates, marks the parts of the run in its log, and raises `RunLeft`.

    Args:
        log: The run's.
        peak: Gives the most bytes allocated so far.

    Attributes:
        passes: Backward passes so far.
        updates: Steps of any optimizer so far.
        calls: Calls of a model by the loop so far.
        validations: Of those, the stretches that were validation, also before any training.
        has_validated: Whether the run has validated after it trained.
        has_skipped_training: Whether turns of a loop that trains were left out.
        idle_optimizer: The class name of one that had never updated when the run last trained.
        may_leave: False while a loop needs whole epochs.
        input_sizes: The elements in the inputs of each call of a model with gradients.
        open_loops: For each running loop that will be cut short, the passes before it. The innermost is the last.
        end: The lengths of the log's events and operators when the run was left.
        step: Where in the log's operators the last whole training step is.
        last_pass: The same for the last backward pass, with the forward passes that led to it.
    """

    def __init__(self, log: RunLog, peak: Callable[[], int]) -> None:
        self._log = log
        self._peak = peak
        self.passes = 0
        self.updates = 0
        self.calls = 0
        self.validations = 0
        self.has_validated = False
        self.has_skipped_training = False
        self.idle_optimizer: str | None = None
        self.may_leave = True
        self.input_sizes: list[int] = []
        self._sampling_since: tuple[int, int] | None = None
        self.open_loops = weakref.WeakKeyDictionary[object, int]()
        self._first_validation: tuple[int, int] | None = None  # the passes and updates before it
        self._passes_in_step = 0
        self.end: tuple[int, int] | None = None
        self.step = slice(0, 0)
        self.last_pass = slice(0, 0)
        self._updates_of = WeakIdKeyDictionary()
        self._weights_with_state = WeakIdKeyDictionary()
        self._has_just_begun = WeakIdKeyDictionary()
        self._weights_learning = WeakIdKeyDictionary()
        self._inputs_before_last_epoch: int | None = None
        self._learning = 0  # their sum at the latest update, which outlives the optimizers
        self._learning_before_last_epoch = 0
        self._step_starts = WeakIdKeyDictionary()
        self._training_start = 0
        self._pass_start = 0
        self._passes_at_update = 0
        self._passes_at_validation = 0
        self._settled_at: tuple[int, int] | None = None
        self._last_peak = 0
        self._evaluating_since: int | None = None
        self._evaluating_since_operator = 0

    @property
    def part(self) -> Part:
        """The part that the run is in."""
        return self._log.parts[-1][1]

    @property
    def updates_by_hand(self) -> bool:
        """Whether it seems to have no optimizer. One that is older than the run shows only with its first update."""
        return not self._updates_of and self.passes >= _PATIENT_PASSES

    @property
    def is_settled(self) -> bool:
        """Whether training has gone on with the optimizers' state in place."""
        if not self._updates_of:
            return self.passes >= 3
        accumulates = self._passes_in_step >= 2 and self.passes - self._passes_at_update >= 2
        return self.has_updated_twice or (accumulates and min(self._updates_of.values()) >= 1)

    @property
    def has_updated_twice(self) -> bool:
        """Whether every optimizer has, other than those that seem unused."""
        counts = list(self._updates_of.values())
        return not counts or min(counts) >= 2 or max(counts) >= _IDLE_UPDATES

    @property
    def has_just_begun(self) -> bool:
        """Whether the latest update of some optimizer was the first of some of its weights."""
        return any(self._has_just_begun.values())

    @property
    def has_idle_weights(self) -> bool:
        """Whether some optimizer has never updated, or holds weights that were frozen when it last did."""
        return any(self._weights_learning.get(each, 0) < len(_weights_of(each)) for each in self._updates_of)

    def _find_idle_optimizer(self) -> str | None:
        """One that only wraps another is not idle if that has updated."""
        if all(self._updates_of.values()):
            return None
        updated = {id(weight) for each, count in self._updates_of.items() if count for weight in _weights_of(each)}
        idle = (each for each in self._updates_of if updated.isdisjoint(map(id, _weights_of(each))))
        return next((type(each).__name__ for each in idle), None)

    @property
    def sizes_differ(self) -> bool:
        """Whether `sample_batches` has been called."""
        return self._sampling_since is not None

    def sample_batches(self) -> None:
        """Batches differ in size, so training is to go on for a while, to meet a large one."""
        self._sampling_since = self._sampling_since or (self.passes, len(self._log.operators))

    @property
    def is_sampling(self) -> bool:
        """Whether that while lasts."""
        if self._sampling_since is None:
            return False
        passes, operators = self._sampling_since
        return self.passes - passes < _SAMPLED_PASSES and len(self._log.operators) - operators < _SAMPLED_OPERATORS

    @property
    def awaits_training(self) -> bool:
        """Whether the run has validated and not trained since it first did."""
        return self._first_validation is not None and self.passes == self._first_validation[0]

    @property
    def _may_validate_again(self) -> bool:
        """Whether it validated in the middle of the loop that trains, after which a larger validation often comes."""
        if self._first_validation is None or self.updates - self._first_validation[1] > _IDLE_UPDATES:
            return False
        starts = [start for start in self.open_loops.values() if start < self.passes]
        return bool(starts) and starts[-1] < self._passes_at_validation

    def last_epoch_begins(self) -> None:
        """A loop has jumped there from its first."""
        self.has_skipped_training = True
        self._inputs_before_last_epoch = len(self.input_sizes)
        self._learning_before_last_epoch = self._learning

    def last_epoch_ended(self) -> None:
        """Leaves the run, if it only went on for the sake of that epoch's larger inputs."""
        if self._inputs_have_grown:
            self.leave()

    @property
    def _inputs_have_grown(self) -> bool:
        """Whether the last epoch trains on larger inputs than the first, so that it may validate on such too."""
        count = self._inputs_before_last_epoch
        if count is None:
            return False
        return max(self.input_sizes[count:], default=0) > max(self.input_sizes[:count], default=0)

    @property
    def is_last_epoch_lighter(self) -> bool:
        """Whether fewer weights learn in it than in the first, or its inputs are smaller than any of the first's."""
        count = self._inputs_before_last_epoch
        if not count or not self.input_sizes[count:]:
            return False
        has_shrunk = max(self.input_sizes[count:]) < min(self.input_sizes[:count])
        return has_shrunk or self._learning < self._learning_before_last_epoch

    def _enter(self, part: Part, position: int) -> None:
        if part != self.part:
            self._log.parts.append((max(position, self._log.parts[-1][0]), part))

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Training has not settled until this one has been used too."""
        self._updates_of[optimizer] = 0

    def model_called(self, evaluates: bool, surely_validates: bool) -> None:
        """The loop calls a model. One that `evaluates` may be a teacher, so what follows has to tell."""
        self.calls += 1
        if not evaluates:
            self._start_training(len(self._log.events), len(self._log.operators))
            return
        if self._evaluating_since is None:
            self._evaluating_since = len(self._log.events)
            self._evaluating_since_operator = len(self._log.operators)
        if surely_validates:
            self.stopped_evaluating()

    def _start_training(self, event: int, operator: int) -> None:
        if self.part != 'training':
            self._enter('training', event)
            self._training_start = operator
            self._pass_start = self._training_start
            self._step_starts.clear()

    def stopped_evaluating(self) -> None:
        """No backward pass follows the calls that only evaluated, if there were any, so they were validation."""
        if self._evaluating_since is None:
            return
        self._enter('validation', self._evaluating_since)
        self._evaluating_since = None
        self.validations += 1
        self._passes_at_validation = self.passes
        self.has_validated = self.passes > 0
        if self.has_validated:
            self._first_validation = self._first_validation or (self.passes, self.updates)

    def backward_begins(self) -> None:
        """Whatever was evaluated since the last pass was part of training. A run on the CPU is left at once."""
        if not self._log.storages:
            self.leave()
        if self._evaluating_since is not None:  # a model may learn in eval mode
            self._start_training(self._evaluating_since, self._evaluating_since_operator)
        self._enter('training', len(self._log.events))
        self._evaluating_since = None

    def backward_ended(self) -> None:
        """May leave the run."""
        self.passes += 1
        self.last_pass = slice(self._pass_start, len(self._log.operators))
        self._pass_start = self.last_pass.stop
        if not self.updates:
            self.step = self.last_pass
        if self.passes - self._passes_at_update > _MOST_ACCUMULATED:
            self.leave()
        self._consider_leaving(passes_again=2)

    def updated(self, optimizer: Optimizer) -> None:
        """May leave the run."""
        self.updates += 1
        has_new_state = len(optimizer.state) > self._weights_with_state.get(optimizer, 0)
        self._weights_with_state[optimizer] = len(optimizer.state)
        self._has_just_begun[optimizer] = has_new_state or optimizer not in self._has_just_begun
        with no_torch_function():
            self._weights_learning[optimizer] = sum(weight.requires_grad for weight in _weights_of(optimizer))
        self._learning = sum(self._weights_learning.values())
        if has_new_state and self.has_validated:
            # Weights have begun to learn, and only the next step shows the peak with their state in place.
            self._updates_of.update({other: min(count, 2) for other, count in self._updates_of.items()})
            self._updates_of[optimizer] = 0
        self._updates_of[optimizer] = self._updates_of.get(optimizer, 0) + 1
        passes = self.passes - self._passes_at_update
        self._passes_at_update = self.passes
        now = len(self._log.operators)
        is_whole = optimizer in self._step_starts  # otherwise it may lack what comes before this optimizer's turn
        start = self._step_starts.get(optimizer, self._training_start)
        is_cut_short = len(self._updates_of) == 1 and passes < self._passes_in_step  # by a jump to the last turn
        if not is_cut_short and (is_whole or now - start > self.step.stop - self.step.start):
            self.step = slice(start, now)
            self._passes_in_step = passes
        self._step_starts[optimizer] = now
        self._consider_leaving(passes_again=1)

    def _consider_leaving(self, passes_again: int) -> None:
        self.idle_optimizer = self._find_idle_optimizer()
        peak = self._peak()
        has_grown = peak > self._last_peak * _SAME_PEAK
        self._last_peak = peak
        if not (self.may_leave and self.is_settled) or self.is_sampling or self._inputs_have_grown:
            return
        if self.has_validated:
            again = self.passes - self._passes_at_validation
            if again >= (_MOST_PASSES_AGAIN if has_grown else passes_again) and not self._may_validate_again:
                self.leave()
            return
        passes, operators = self._settled_at = self._settled_at or (self.passes, len(self._log.operators))
        if self.passes - passes >= _PATIENT_PASSES and len(self._log.operators) - operators >= _PATIENT_OPERATORS:
            self.leave()

    def leave(self) -> None:
        """End the user's function here."""
        self.end = self.end or (len(self._log.events), len(self._log.operators))
        raise RunLeft
