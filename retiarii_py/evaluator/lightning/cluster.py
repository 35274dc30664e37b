"""Keeping a trial's trainer apart from the Slurm, LSF or MPI job that the search runs in.

Lightning would take the job's tasks for its own ranks, give every trial the port that it derives from the job's id, and
answer Slurm's signals by requeueing the whole job.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from lightning_fabric.plugins.environments.lightning import find_free_network_port

_DETECTED = frozenset({'SLURMEnvironment', 'LSFEnvironment', 'MPIEnvironment', 'TorchElasticEnvironment'})


class OnThisMachine:
    """Makes a `LightningEnvironment` ignore the address, port and node number that a job script exports."""

    @property
    def main_address(self) -> str:
        return '127.0.0.1'

    @functools.cached_property
    def main_port(self) -> int:
        return find_free_network_port()

    def node_rank(self) -> int:
        return 0


def _environments(package: ModuleType) -> ModuleType:
    return importlib.import_module(f'{package.__name__}.plugins.environments')


@functools.cache
def _environment_class(package: ModuleType) -> type:
    return type(OnThisMachine.__name__, (OnThisMachine, _environments(package).LightningEnvironment), {})


def _is_of_the_job(environment: object) -> bool:
    return type(environment).__name__ in {*_DETECTED, 'LightningEnvironment'}


def plugins_for_trial(given: Any, strategy: object, package: ModuleType) -> list[Any]:
    """A trainer's `plugins`, with an environment of the trial's own unless the user has written one."""
    plugins = list(given) if isinstance(given, (list, tuple)) else [given]
    plugins = [plugin for plugin in plugins if plugin is not None and not _is_of_the_job(plugin)]
    has_own = any(isinstance(plugin, _environments(package).ClusterEnvironment) for plugin in plugins)
    if has_own or getattr(strategy, 'cluster_environment', None) is not None:
        return plugins
    return [*plugins, _environment_class(package)()]


def leave_the_job(trainer: Any, package: ModuleType) -> None:
    """Undo what Lightning took from the job, on import or when the user made a trainer of its own class."""
    if trainer.num_nodes > 1:
        raise ValueError(f'A trial runs on one machine, so its trainer cannot have num_nodes={trainer.num_nodes}.')
    connector = trainer._accelerator_connector
    if _is_of_the_job(connector.cluster_environment):
        connector.cluster_environment = _environment_class(package)()
        if hasattr(trainer.strategy, 'cluster_environment'):
            trainer.strategy.cluster_environment = connector.cluster_environment
    package.utilities.rank_zero_only.rank = 0  # it is SLURM_PROCID at first, and only rank 0 writes logs
