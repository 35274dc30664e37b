"""How a candidate is trained."""

from __future__ import annotations

import copy
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..space.fixing import fixed_arch
from ..space.tracing import remember_call
from .reporting import RunningTrial, current_trial, running
from .tensorboard_logs import new_writers_tagged

if TYPE_CHECKING:
    import torch

    from ..mutators import SearchSpace
    from ..profiler import MemoryProfiler
    from ..space.decision import Sample
    from ..trial import OptimizeMode


class Goal(NamedTuple):
    """What a search optimizes, and which way. Either is `None` if the evaluator cannot tell."""

    metric_name: str | None
    optimize_mode: OptimizeMode | None


class GoalQuery(NamedTuple):
    """What an evaluator gets to work out its `Goal` with."""

    model_cls: Callable[[], torch.nn.Module]
    """Builds the candidate of `sample`."""
    sample: Sample
    metric_name: str | None
    """The logged value that the strategy optimizes, if it names one itself."""
    validation_only: bool
    """Whether only a validation can give the metric, as with shared weights."""


def goal_of(space: SearchSpace, metric_name: str | None = None, validation_only: bool = False) -> Goal:
    """The goal of the space's evaluator, for a search whose user gave no direction. It may run a candidate briefly."""
    given: Evaluator = space.evaluator
    is_declared = metric_name is None and given.optimize_mode is not None
    if is_declared or type(given)._find_goal is Evaluator._find_goal:
        return Goal(given.metric_name, given.optimize_mode)
    sample = space.walk(lambda decision: decision.default)
    evaluator: Evaluator = space.evaluator_for(sample)
    query = GoalQuery(lambda: space.build(sample), space.revived(sample), metric_name, validation_only)
    return evaluator._find_goal(query)


class Evaluator:
    """Trains one candidate and reports its metric.

    The constructor's arguments are kept in `trace_kwargs`. If there are `ValueChoice`s among them, each trial calls
    the constructor again with the chosen values, so a constructor should only store what it is given.
    """

    trace_kwargs: dict[str, Any]
    optimize_mode: OptimizeMode | None = None
    """The direction of its metric, if it knows. A strategy that was given none takes this one."""
    metric_name: str | None = None
    """What its metric is called, such as `'val_acc'`, if it knows."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Scripts for NNI 2 override `_execute`. That stands for `evaluate`, unless the user has written that too."""
        super().__init_subclass__(**kwargs)
        inherited: Any = super(cls, cls)
        if '_execute' in vars(cls) and 'evaluate' not in vars(cls) and inherited.evaluate is inherited._execute:
            cls.evaluate = cls._execute  # type: ignore[method-assign]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        evaluator = super().__new__(cls)
        remember_call(evaluator, cls, cls.__init__, args, kwargs)
        return evaluator

    def evaluate(self, model_cls: Callable[[], torch.nn.Module]) -> Any:
        """Train one candidate. Report the result with `report_final_result`, or return it.

        Args:
            model_cls: Builds the candidate when it is called without arguments.
        """
        raise NotImplementedError(f'{type(self).__name__} must implement evaluate(model_cls).')

    _execute = evaluate

    def profile_target(self, model: torch.nn.Module) -> tuple[torch.nn.Module, MemoryProfiler]:
        """The module and the profiler that stand for one training step of `model` under this evaluator.

        An evaluator that implements this needs no `config.profiler`. The module must share `model`'s parameters.

        Args:
            model: A candidate, which may be without weights.
        """
        raise NotImplementedError

    def _check_usable(self) -> None:
        """Raise if every trial would fail."""

    def _find_goal(self, query: GoalQuery) -> Goal:
        """For an evaluator that picks its metric itself."""
        return Goal(self.metric_name, self.optimize_mode)

    @contextmanager
    def _rehearsal(self, sample: Sample) -> Iterator[Evaluator]:
        """A copy of this evaluator to be profiled, inside a trial of `sample` that reports to nobody."""
        with tempfile.TemporaryDirectory() as folder:
            trial = RunningTrial(0, sample, Path(folder), 0, 'profiling', lambda value: False, profiling=True)
            with running(trial), fixed_arch(sample, verbose=False):
                yield self._disposable_copy()

    def _disposable_copy(self) -> Evaluator:
        """A copy that can be run without changing what the trials get. It shares the data."""
        return copy.copy(self)

    @property
    def _is_followed(self) -> bool:
        """Whether a search without a `config.profiler` takes a `RunProfiler`, and not `profile_target`."""
        return False

    @property
    def knows_its_step(self) -> bool:
        """Whether `profile_target` is implemented."""
        return type(self).profile_target is not Evaluator.profile_target


class FunctionalEvaluator(Evaluator):
    """Trains each candidate with a plain function.

    Args:
        function: Called as `function(model_cls, **kwargs)`, where `model_cls()` builds the candidate. It returns the
            metric, or calls `report_final_result`.
        **kwargs: Its further arguments. Any may be a `ValueChoice`.

    Example:
        >>> import torch
        >>> def count_weights(model_cls, scale):
        ...     return scale * model_cls().weight.numel()
        >>> FunctionalEvaluator(count_weights, scale=2).evaluate(lambda: torch.nn.Linear(3, 4))
        24
    """

    def __init__(self, function: Callable[..., Any], **kwargs: Any) -> None:
        if not callable(function):
            raise TypeError(f'FunctionalEvaluator takes a function of the model class, not {function!r}.')
        self.function = function
        self.arguments = kwargs

    def _check_usable(self) -> None:
        try:
            inspect.signature(self.function, follow_wrapped=False).bind(None, **self.arguments)
        except TypeError as error:
            name = getattr(self.function, '__name__', self.function)
            call = ', '.join(['model_cls', *(f'{keyword}=...' for keyword in self.arguments)])
            raise TypeError(f'The evaluator cannot be called as {name}({call}): {error}.') from None
        except ValueError:  # a built-in without a signature
            pass

    def evaluate(self, model_cls: Callable[[], torch.nn.Module]) -> Any:
        with new_writers_tagged(current_trial()):
            return self.function(model_cls, **self.arguments)

    _execute = evaluate
