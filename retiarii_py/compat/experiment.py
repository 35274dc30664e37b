"""`RetiariiExperiment` as scripts for NNI 2.x call it."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, runtime_checkable

from .. import experiment
from ..evaluator import Evaluator
from ..experiment import RetiariiExeConfig, debugging
from ..experiment.active_run import ActiveRun
from ..experiment.endings import Ending
from ..mutators import Mutator, SearchSpace
from ..mutators.sources import WrappedClass
from ..space.decision import Sample, following
from ..strategy import Strategy
from ..trial import OptimizeMode
from .base_engine import CallableValues, was_wrapped_late, with_wrapper
from .execution import SubmittingStrategy, list_models_of
from .queries import ServerQueries

if TYPE_CHECKING:
    from torch import nn

_CODE = """\
from retiarii_py import fixed_arch
from {module} import {name}


def _model():
    with fixed_arch({sample!r}):
        return {name}({arguments})
"""


@runtime_checkable
class _OneShotTrainer(Protocol):
    """NNI's older kind of one-shot search, which trains by itself."""

    def fit(self) -> None: ...

    def export(self) -> Sample: ...


class RetiariiExperiment(experiment.RetiariiExperiment, ServerQueries):
    """The experiment that `nni.retiarii.experiment.pytorch` gives.

    Args:
        base_model: The space. Its class may lack `@model_wrapper`, unless the constructor changes its arguments.
        evaluator: An evaluator, or a one-shot trainer such as `DartsTrainer`.
        applied_mutators: `ModuleMutator`s.
        strategy: By default `strategy.Bayesian()`. It may submit models from a `run` of its own.
        trainer: NNI's older name for `evaluator`.
    """

    spells_as_nni: ClassVar[bool] = False
    """Whether an exported layer is a string, as NNI's was on the run's engine. `retiarii run` sets it."""

    config: RetiariiExeConfig | None = None
    port: int | None = None
    _trainer: _OneShotTrainer | None = None

    def __init__(
        self,
        base_model: nn.Module,
        evaluator: Any = None,
        applied_mutators: Iterable[Mutator] | None = None,
        strategy: Strategy | None = None,
        trainer: Evaluator | _OneShotTrainer | None = None,
    ) -> None:
        if trainer is not None:
            evaluator = trainer
        if not isinstance(evaluator, Evaluator) and isinstance(evaluator, _OneShotTrainer):
            self.base_model = base_model
            self._trainer = evaluator
            self._attach(None, None)
            return
        if _submits_models_itself(strategy):
            strategy = SubmittingStrategy(strategy)
        super().__init__(with_wrapper(base_model), evaluator, applied_mutators, strategy)

    @functools.cached_property
    def id(self) -> str:
        """The name of the run's folder. Read or set before the run, it becomes the start of that name."""
        return self._directory.name if self._directory else secrets.token_hex(4)

    @property
    def applied_mutators(self) -> list[Mutator]:
        """The mutators that the experiment was given."""
        return list(self.space.mutators)

    @property
    def _submitting(self) -> SubmittingStrategy | None:
        """The strategy, if it has a `run` of its own. An experiment that was loaded or has a trainer has none."""
        strategy = vars(self).get('strategy')
        return strategy if isinstance(strategy, SubmittingStrategy) else None

    def learn_from(
        self, directory: str | os.PathLike[str] | experiment.RetiariiExperiment, related: bool = False
    ) -> None:
        """As `retiarii_py.RetiariiExperiment` does, unless the strategy has a `run` of its own."""
        if self._submitting is not None:
            raise ValueError(
                f'{self._submitting.name}.run() hears only of the models that it submits, so it cannot learn from '
                'another run. Give the strategy ask() and tell().'
            )
        super().learn_from(directory, related)

    def run(self, config: RetiariiExeConfig | None = None, port: int | None = None, debug: bool = False) -> None:
        """Search, with the arguments of `retiarii_py.RetiariiExperiment.run`. A one-shot trainer ignores them."""
        self.port = port
        if self._trainer is not None:
            self._trainer.fit()
        else:
            super().run(config, port, debug)

    def _checked(self, config: RetiariiExeConfig) -> RetiariiExeConfig:
        if self._submitting is not None and isinstance(config, RetiariiExeConfig):
            self._submitting.check(config, self.space)
        checked = super()._checked(config)
        self.config = config
        checked.experiment_name = vars(self).get('id', checked.experiment_name)
        is_for_base_engine = config.execution_engine == 'base' or was_wrapped_late(self.base_model)
        if is_for_base_engine and type(self.space.source) is WrappedClass:
            self._space = SearchSpace(CallableValues(self.base_model), self.evaluator, self.space.mutators)
        return checked

    def _loop(self, run: ActiveRun) -> Ending:
        if self._submitting is not None:
            return self._submitting.drive(run)
        list_models_of(self)
        return super()._loop(run)

    def resume(self, directory: Any = None, config: RetiariiExeConfig | None = None, port: int | None = None) -> None:
        """Continue a run, with the arguments of `retiarii_py.RetiariiExperiment.resume`."""
        if isinstance(self, (str, os.PathLike)):  # NNI's was a static method
            raise TypeError('A run is resumed from its script: `retiarii run --resume DIR script.py`.')
        super().resume(directory, config, port)

    @staticmethod
    def view(*arguments: object, **options: object) -> NoReturn:
        """Gone with NNI's server."""
        raise TypeError('There is no server to view a run with. Write its page with `retiarii report DIR`.')

    def export_top_models(
        self, top_k: int = 1, optimize_mode: OptimizeMode | None = None, formatter: str = 'dict'
    ) -> Any:
        """As `retiarii_py.RetiariiExperiment` does. Of a one-shot trainer, one sample and no list, as in NNI.

        `formatter='code'` gives the source of a function `_model`, which imports the space and builds the candidate.
        """
        if self._trainer is not None:
            return self._trainer.export()
        if self._submitting is not None:
            with suppress(NotImplementedError):
                return self._submitting.export_top_models(top_k)
        if formatter == 'code':
            return [self._code(sample) for sample in super().export_top_models(top_k, optimize_mode)]
        exported = super().export_top_models(top_k, optimize_mode, formatter)
        return list(map(self._as_exported, exported)) if formatter == 'dict' else exported

    def _as_exported(self, sample: Sample) -> Sample:
        if not self.spells_as_nni or self._space is None or not isinstance(self.space.source, WrappedClass):
            return sample
        decisions = self.space.source.blueprint_for(following(sample)).decisions
        layers = [label for label in sample if label in decisions and decisions[label].kind == 'layer']
        if self.config and self.config.execution_engine == 'base':
            return {**sample, **{label: f'layerchoice_{label}_{sample[label]}' for label in layers}}
        return {**sample, **{label: str(sample[label]) for label in layers}}

    def _code(self, sample: Sample) -> str:
        source = self.space.source
        if self.space.mutators:
            raise ValueError("No code is generated for what mutators edit: use formatter='instance'.")
        positional = map(repr, vars(self.base_model).get('trace_args', ()))  # those of a constructor with `*args`
        arguments = ', '.join([*positional, *(f'{name}={value!r}' for name, value in source.kwargs.items())])
        return _CODE.format(module=source.cls.__module__, name=source.cls.__name__, sample=sample, arguments=arguments)

    def start(self, *arguments: object, **options: object) -> NoReturn:
        """Gone with NNI's server."""
        raise TypeError('RetiariiExperiment.start is not supported by retiarii_py. Call run().')


def _submits_models_itself(strategy: object) -> bool:
    """Whether it was written for NNI's interface: it has a `run` that is nearer to its class than any `ask`."""
    for cls in type(strategy).__mro__:
        if 'ask' in vars(cls) or 'run' in vars(cls):
            return 'ask' not in vars(cls)
    return False


def debug_mutated_model(
    base_model: nn.Module,
    evaluator: Evaluator | None = None,
    applied_mutators: Iterable[Mutator] | None = None,
    trainer: Evaluator | None = None,
) -> float | None:
    """`retiarii_py.debug_mutated_model`, with the arguments of this module's `RetiariiExperiment`."""
    space = with_wrapper(base_model)
    source = CallableValues(space) if was_wrapped_late(space) else space
    return debugging.debug_mutated_model(source, evaluator if trainer is None else trainer, applied_mutators)
