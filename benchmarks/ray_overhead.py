"""What an empty trial costs on Ray, beside Ray Tune with `reuse_actors=True` on the same cluster.

    python benchmarks/ray_overhead.py [--trials 2000] [--tune-trials 120] [--directory DIR]

The cluster is local and on loopback: a head, and two nodes with one CPU each. Two trials run at a time. The figure is
wall time per trial over the later half of a run, when all actors are warm. Tune runs twice: as its guide has it, and
at its leanest, with a class for a trainable and no loggers.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from trial_overhead import LABELS, OPTIONS, Space, evaluate

from retiarii_py import FunctionalEvaluator, RetiariiExeConfig, RetiariiExperiment, strategy

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.engines.ray_cluster import LocalCluster

NODES = 2


def steady_milliseconds(ends: list[float]) -> float:
    later = sorted(ends)[len(ends) // 2 :]
    return (later[-1] - later[0]) / (len(later) - 1) * 1000


def ours(trials: int, directory: str) -> float:
    experiment = RetiariiExperiment(Space(), FunctionalEvaluator(evaluate), strategy=strategy.Random(seed=0))
    config = RetiariiExeConfig('ray', max_trial_number=trials, trial_concurrency=NODES, log_level='warning')
    config.reuse_workers = True
    config.experiment_working_directory = directory
    experiment.run(config)
    assert [trial.status for trial in experiment.trials] == ['succeeded'] * trials
    return steady_milliseconds([trial.finished or 0.0 for trial in experiment.trials])


def ours_copying(trials: int, directory: str) -> float:
    """As on nodes that do not see the run's folder, from which each trial's files must be fetched."""
    from unittest import mock

    with mock.patch('retiarii_py.engines.ray.engine.TOKEN_FILE', 'unseen'):
        return ours(trials, directory)


def of_tune(trials: int, directory: str, lean: bool) -> float:
    from ray import tune

    ends = []

    class Clock(tune.Callback):
        def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.time())

        def __reduce__(self) -> tuple[Any, ...]:  # Tune saves its callbacks with the run
            return tune.Callback, ()

    class Empty(tune.Trainable):
        def step(self) -> dict[str, Any]:
            return {'score': sum(self.config.values()), 'done': True}

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

    def empty(config: dict[str, Any]) -> dict[str, Any]:
        return {'score': sum(config.values())}

    os.environ['TUNE_DISABLE_AUTO_CALLBACK_LOGGERS'] = str(int(lean))
    results = tune.Tuner(
        Empty if lean else empty,
        param_space={label: tune.choice(OPTIONS) for label in LABELS},
        tune_config=tune.TuneConfig(num_samples=trials, max_concurrent_trials=NODES, reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=directory,
            verbose=0,
            callbacks=[Clock()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    assert len(ends) == trials and not results.errors
    return steady_milliseconds(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--trials', type=int, default=2000)
    parser.add_argument('--tune-trials', type=int, default=120)
    parser.add_argument('--directory', default=os.curdir, help='on the disk to measure')
    args = parser.parse_args()
    with closing(LocalCluster()) as cluster, tempfile.TemporaryDirectory(dir=args.directory) as name:
        directory = os.path.abspath(name)
        os.environ.update(cluster.environment)
        import ray

        for _ in range(NODES):
            cluster.add_node(num_cpus=1)
        with ray.init(cluster.address, log_to_driver=False, logging_level='ERROR'):
            figures = {
                'retiarii-py, shared file system': ours(args.trials, directory),
                'retiarii-py, files brought back': ours_copying(args.trials, directory),
            }
            peers = {
                f'Ray Tune {ray.__version__}, function': of_tune(args.tune_trials, directory, lean=False),
                f'Ray Tune {ray.__version__}, leanest': of_tune(args.tune_trials, directory, lean=True),
            }
    for label, milliseconds in (figures | peers).items():
        print(f'{label:34}{milliseconds:8.2f} ms a trial')
    ratio = max(figures.values()) / min(peers.values())
    print(f"Our slower figure is {ratio:.2f} of Tune's faster one.")


if __name__ == '__main__':
    main()
