"""A search whose workers and driver get `kill -9` at random. No result may be lost or doubled, and no process left.

    python benchmarks/chaos.py [--seed 0] [--trials N] [--driver-kills 8] [--worker-kills 16] [--parent-kills 3] [--ray]

The seed says after how many trials each kill comes, and how much later. Every execution of a trial signs a journal
outside the store and returns a number that no other execution returns, so a result that was replaced shows.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    Trial,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    strategy,
)

CONCURRENCY = 2
GRACE_SECONDS = 20
LINEAGE = ['worker', 'guardian', 'template']  # each is the parent of the one before


@model_wrapper
class Space(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = [nn.ValueChoice(range(10), label=f'digit{place}') for place in range(6)]


def evaluate(model_cls: Callable[[], Any], journal: Path) -> dict[str, float]:
    trial = current_trial()
    assert trial is not None
    child = subprocess.Popen(['sleep', '600'], start_new_session=True).pid if trial.id % 25 == 0 else 0
    with journal.open('a') as file:
        file.write(f'{trial.id} {(stamp := time.time_ns() // 1000)} {os.getpid()} {child}\n')
    for step in range(3):
        time.sleep(0.005)
        report_intermediate_result(step)
    return {'default': sum(model_cls().digits), 'stamp': stamp}


def drive(folder: Path, trials: int, platform: str) -> None:
    evaluator = FunctionalEvaluator(evaluate, journal=folder / 'journal')
    experiment = RetiariiExperiment(Space(), evaluator, strategy=strategy.RegularizedEvolution(seed=0))
    config = RetiariiExeConfig(platform, max_trial_number=trials, trial_concurrency=CONCURRENCY)
    config.experiment_working_directory = folder / 'runs'
    if stores := list(folder.glob('runs/*/run.db')):
        experiment.resume(stores[0].parent, config)
    else:
        experiment.run(config)


class Execution(NamedTuple):
    trial_id: int
    stamp: int
    worker: int
    child: int


class Chaos:
    """Starts drivers, kills things, and remembers what must stay true."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        self.folder, self.arguments = folder, arguments
        self.kept: dict[int, tuple[Trial, int]] = {}
        """Each result as first seen in the store, and the length of the journal then."""
        self.faults: list[str] = []
        self._executions: list[Execution] = []
        (folder / 'journal').touch()

    def start(self) -> None:
        self.output = self.folder / 'output'
        self.earlier = len(self.journal())
        with self.output.open('w') as output:
            command = [sys.executable, __file__, *self.arguments, '--drive', str(self.folder)]
            self.driver = psutil.Popen(command, stdout=output, stderr=output)

    def journal(self) -> list[Execution]:
        lines = (self.folder / 'journal').read_text().split('\n')[len(self._executions) : -1]
        self._executions += [Execution(*map(int, line.split())) for line in lines]
        return self._executions

    def wait_for(self, trial_id: int) -> None:
        """Until this driver has started a trial, and the search has reached `trial_id`."""
        while self.driver.poll() is None:
            if (recent := self.journal()[self.earlier :]) and recent[-1].trial_id >= trial_id:
                return
            time.sleep(0.01)

    def family(self) -> list[psutil.Process]:
        """The driver's descendants, and the workers and children that the journal names, which Ray may have started."""
        family = []
        with suppress(psutil.Error):
            family += self.driver.children(recursive=True)
        for pid, stamp in {pid: e.stamp for e in self.journal()[self.earlier :] for pid in e[2:] if pid}.items():
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).create_time() <= stamp / 1e6 + 1:  # or the id has been reused
                    family.append(process)
        return family

    def kill_worker(self, victim: str) -> bool:
        """Kill the process of the latest trial, or one above it. If that trial is over, wait for the next."""
        while self.driver.poll() is None:
            latest = self.journal()[-1]
            with suppress(psutil.Error):
                worker = psutil.Process(latest.worker)
                if _is_alive(worker) and worker.create_time() <= latest.stamp / 1e6 + 1:
                    target = [worker, *worker.parents()][LINEAGE.index(victim)]
                    if target.cmdline() == worker.cmdline():  # all three are forks of one program
                        target.kill()
                        return True
            time.sleep(0.002)
        return False

    def end_driver(self, kill: bool) -> list[Trial]:
        """Kill the driver or wait for it, and check what it leaves."""
        family = self.family()
        if kill and self.driver.poll() is None:
            self.driver.kill()
        if self.driver.wait() not in (0, -signal.SIGKILL):
            sys.exit(f'The driver failed:\n{self.output.read_text()}')
        family += self.family()
        deadline = time.monotonic() + GRACE_SECONDS
        while (left := set(filter(_is_alive, family))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            self.faults.append(f'left: {process}')
            process.kill()
        trials = RetiariiExperiment.load(next(self.folder.glob('runs/*/run.db')).parent).trials
        self.check_results({trial.id: trial for trial in trials if trial.status != 'running'})
        return trials

    def check_results(self, ended: dict[int, Trial]) -> None:
        journal = self.journal()
        announced = map(int, re.findall(r'\] trial (\d+) (?:succeeded|failed)', self.output.read_text()))
        self.faults += [f'lost: trial {id} was printed, and is not stored' for id in announced if id not in ended]
        last = {execution.trial_id: position for position, execution in enumerate(journal)}
        for id, (trial, length) in self.kept.items():
            if ended.get(id) != trial:
                self.faults.append(f'lost: {trial} became {ended.get(id)}')
            if last.get(id, -1) >= length:
                self.faults.append(f'doubled: trial {id} ran again after it had a result')
        for id, trial in ended.items():
            self.kept.setdefault(id, (trial, len(journal)))
            if trial.status == 'succeeded':
                found = trial.metric, trial.metrics['stamp'], trial.intermediate_metrics
                if found != (sum(trial.sample.values()), journal[last[id]].stamp, [0, 1, 2]):
                    self.faults.append(f'doubled: {trial} does not hold exactly what its last execution reported')
            elif 'SIGKILL' not in str(trial.error):
                self.faults.append(f'lost: {trial}')


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def torment(args: argparse.Namespace, folder: Path) -> list[str]:
    rng, chaos = random.Random(args.seed), Chaos(folder, sys.argv[1:])
    victims = ['driver'] * args.driver_kills + ['worker'] * args.worker_kills
    victims += ['guardian', 'template'] * args.parent_kills
    killed: Counter[str] = Counter()
    chaos.start()
    for trial_id, victim in sorted((rng.randrange(int(args.trials * 0.98)), victim) for victim in victims):
        chaos.wait_for(trial_id)
        time.sleep(rng.uniform(0, 0.03))
        if victim != 'driver':
            killed[victim] += chaos.kill_worker(victim)
            continue
        chaos.end_driver(kill=True)
        chaos.start()
        if rng.random() < 0.3:  # once more, while it resumes or starts its workers
            time.sleep(rng.uniform(1, 4))
            chaos.end_driver(kill=True)
            chaos.start()
            victims.append('driver')
    trials = chaos.end_driver(kill=False)

    workers_killed = killed['worker'] + killed['guardian']
    failed = sum(trial.status == 'failed' for trial in trials)
    if [trial.id for trial in trials] != list(range(1, args.trials + 1)) or len(chaos.kept) != args.trials:
        chaos.faults.append(f'lost: {len(chaos.kept)} results in {len(trials)} trials, for a budget of {args.trials}')
    if len({tuple(sorted(trial.sample.items())) for trial in trials}) != len(trials):
        chaos.faults.append('doubled: a candidate was tried twice')
    if failed > workers_killed:
        chaos.faults.append(f'lost: {failed} trials failed, and only {workers_killed} workers were killed')
    print(f'Kills: driver {victims.count("driver")}, ' + ', '.join(f'{name} {killed[name]}' for name in LINEAGE))
    print(f'{len(trials)} trials took {len(chaos.journal())} executions. {failed} failed with their killed worker.')
    return chaos.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--trials', type=int, default=1000)
    parser.add_argument('--driver-kills', type=int, default=8)
    parser.add_argument('--worker-kills', type=int, default=16)
    parser.add_argument('--parent-kills', type=int, default=3, help='of a guardian, and as many of the template')
    parser.add_argument('--ray', action='store_true', help='on a local Ray cluster of two nodes')
    parser.add_argument('--drive', type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.drive:
        return drive(args.drive, args.trials, 'ray' if args.ray else 'local')
    with ExitStack() as resources:
        if args.ray:
            sys.path.append(str(Path(__file__).resolve().parent.parent))
            from tests.engines.ray_cluster import LocalCluster

            os.environ.update((cluster := resources.enter_context(closing(LocalCluster()))).environment)
            for _ in range(CONCURRENCY):
                cluster.add_node(num_cpus=1)
        faults = torment(args, Path(resources.enter_context(tempfile.TemporaryDirectory())))
    for kind, name in (('lost', 'Results lost'), ('doubled', 'Results doubled'), ('left', 'Processes left')):
        print(f'{name}: {sum(fault.startswith(kind) for fault in faults)}')
    sys.exit('\n'.join(faults) or None)


if __name__ == '__main__':
    main()
