"""NNI's experiment, on our engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from nni.nas import experiment
from nni.nas.execution import ExecutionEngine
from nni.nas.experiment.config import ExecutionEngineConfig, NasExperimentConfig
from nni.nas.oneshot.pytorch.strategy import OneShotStrategy

from ...experiment import RetiariiExeConfig, RetiariiExperiment
from ...experiment.config import copy_of
from .engine import RetiariiEngine

_FIELDS = (
    'experiment_name',
    'max_trial_number',
    'max_experiment_duration',
    'max_trial_duration',
    'trial_gpu_number',
    'trial_concurrency',
)
_SERVICE_FIELDS = ('use_active_gpu', 'max_trial_number_per_gpu', 'gpu_indices')


class NasExperiment(experiment.NasExperiment):
    """`nni.nas.experiment.NasExperiment` with `RetiariiEngine` in place of the training service. It starts no server.

    The budget, concurrency and GPUs come from `config`, as before. `retiarii_config` holds what NNI has no field
    for, such as `profiler` and `memory_limit`; what is set there wins.

    Args:
        args: Those of NNI's class: `model_space`, `evaluator`, `strategy`, and optionally `config` and `id`.
        kwargs: The same, by name.
    """

    _engine: ExecutionEngine | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.retiarii_config = RetiariiExeConfig()

    @property
    def retiarii(self) -> RetiariiExperiment:
        """The run, for its `trials`, `directory` and `report()`."""
        if not isinstance(self._engine, RetiariiEngine):
            raise RuntimeError('This experiment has not run on RetiariiEngine.')
        return self._engine.experiment

    def execution_engine_factory(self, config: ExecutionEngineConfig) -> ExecutionEngine:
        """NNI calls this to make the engine that its strategy submits to."""
        if isinstance(self.strategy, OneShotStrategy):  # it trains by itself, and submits nothing
            return super().execution_engine_factory(config)
        settings = self.config.canonical_copy()
        return RetiariiEngine(self.executable_model_factory(settings.model_format), self._merged(settings))

    def _merged(self, settings: NasExperimentConfig) -> RetiariiExeConfig:
        """`retiarii_config`, with NNI's settings for the fields that it leaves unset."""
        config = copy_of(self.retiarii_config)
        service = settings.training_service
        platform = 'hybrid' if isinstance(service, list) else service.platform
        if platform != 'local':
            config.training_service.platform = platform  # raises the error that names the replacement
        values = {name: getattr(settings, name) for name in _FIELDS}
        values['max_trial_number'] = getattr(settings.execution_engine, 'max_model_count', settings.max_trial_number)
        values['experiment_working_directory'] = Path(settings.experiment_working_directory, self.id)
        _fill_unset(config, values)
        _fill_unset(config.training_service, {name: getattr(service, name) for name in _SERVICE_FIELDS})
        return config

    def load_checkpoint(self) -> None:
        """Restore the strategy and the engine of the experiment with this `id`."""
        file = self._checkpoint_directory / 'state.ckpt.torch'
        if self._engine is None or not file.exists():
            return super().load_checkpoint()
        # NNI would read this pickle of its own with `torch.load`'s defaults, which now refuse a strategy's state.
        # Without an engine it only checks the config, and does not save over the file if this fails.
        engine = self._engine
        self._engine = None
        super().load_checkpoint()
        state = torch.load(file, weights_only=False)
        self.strategy.load_state_dict(state['strategy'])
        engine.load_state_dict(state['engine'])
        self._engine = engine

    def _nni_manager_required(self) -> bool:
        return False

    def _wait_completion(self) -> bool:
        completed = super()._wait_completion()
        if isinstance(self._engine, RetiariiEngine):
            self._engine.shutdown()
        return completed


def _fill_unset(settings: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        if name not in vars(settings) and value is not None:
            setattr(settings, name, value)
