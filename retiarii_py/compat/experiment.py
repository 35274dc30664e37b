"""`RetiariiExperiment` as scripts for NNI 2.x call it."""

from __future__ import annotations

import functools
import inspect
import os
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, runtime_checkable

from .. import experiment
from ..evaluator import Evaluator
from ..experiment import RetiariiExeConfig
from ..mutators import Mutator, SearchSpace
from ..mutators.sources import WrappedClass
from ..space import model_wrapper
from ..space.decision import Sample
from ..space.scan import decisions_in
from ..space.structure import is_module
from ..space.wrapper import is_space
from ..strategy import Strategy
from ..trial import OptimizeMode
from .base_engine import CallableValues

if TYPE_CHECKING:
    from torch import nn

_RESULTS = 'Read exp.trials, a list with the status, sample and metrics of each trial.'
_GONE = {
    **dict.fromkeys(('export_data', 'get_job_metrics', 'get_job_statistics', 'get_status'), _RESULTS),
    **dict.fromkeys(('get_trial_job', 'list_trial_jobs'), _RESULTS),
    'start': 'Call run().',
}


@runtime_checkable
class _OneShotTrainer(Protocol):
    """NNI's older kind of one-shot search, which trains by itself."""

    def fit(self) -> None: ...

    def export(self) -> Sample: ...


class RetiariiExperiment(experiment.RetiariiExperiment):
    """The experiment that `nni.retiarii.experiment.pytorch` gives.

    Args:
        base_model: The space. A class whose constructor takes no arguments may lack `@model_wrapper`.
        evaluator: An evaluator, or a one-shot trainer such as `DartsTrainer`.
        applied_mutators: `ModuleMutator`s.
        strategy: By default `strategy.Bayesian()`.
        trainer: NNI's older name for `evaluator`.
    """

    config: RetiariiExeConfig | None = None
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
            raise TypeError(
                f'{type(strategy).__name__}.run() submits models itself, which is not supported. Subclass '
                'retiarii_py.strategy.Strategy, and implement ask() and tell().'
            )
        super().__init__(_with_wrapper(base_model), evaluator, applied_mutators, strategy)

    @functools.cached_property
    def id(self) -> str:
        """The name of the run's folder. Read or set before the run, it becomes the start of that name."""
        return self._directory.name if self._directory else secrets.token_hex(4)

    def run(self, config: RetiariiExeConfig | None = None, port: int | None = None, debug: bool = False) -> None:
        """Search, with the arguments of `retiarii_py.RetiariiExperiment.run`. A one-shot trainer ignores them."""
        if self._trainer is not None:
            self._trainer.fit()
        else:
            super().run(config, port, debug)

    def _checked(self, config: RetiariiExeConfig) -> RetiariiExeConfig:
        checked = super()._checked(config)
        self.config = config
        checked.experiment_name = vars(self).get('id', checked.experiment_name)
        if config.execution_engine == 'base' and type(self.space.source) is WrappedClass:
            self._space = SearchSpace(CallableValues(self.base_model), self.evaluator, self.space.mutators)
        return checked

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
        """As `retiarii_py.RetiariiExperiment` does. Of a one-shot trainer, one sample and no list, as in NNI."""
        if self._trainer is not None:
            return self._trainer.export()
        return super().export_top_models(top_k, optimize_mode, formatter)

    def __getattr__(self, name: str) -> Any:
        if name in _GONE:
            raise AttributeError(f'RetiariiExperiment.{name} is not supported by retiarii_py. {_GONE[name]}')
        return super().__getattribute__(name)


def _submits_models_itself(strategy: object) -> bool:
    """Whether it was written for NNI's interface: it has `run`, and no `ask` of its own."""
    return hasattr(strategy, 'run') and getattr(type(strategy), 'ask', Strategy.ask) is Strategy.ask


def _with_wrapper(model: nn.Module) -> nn.Module:
    """NNI's code generator needed no `@model_wrapper`. It can be added late where no argument has been lost."""
    if is_space(model) or not is_module(model) or not decisions_in(model):
        return model
    if inspect.signature(type(model)).parameters:
        return model
    return model_wrapper(type(model))()
