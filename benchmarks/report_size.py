"""How long the report of a large run takes to write and to open, and how large it is.

    python benchmarks/report_size.py [--trials 10000] [--labels 20] [--epochs 50] [--unshared] [--browsers 3]

The run is made up: evolution on an additive score, with learning curves, rejections and failures. Each trial has a
picture: its graph is put together from those of really profiled layers, and its timeline is a real one with noise. With
`--unshared` no two trials have an operation in common. Opening is timed in headless Chromium, from the start of
navigation.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from retiarii_py.cost.pictures import profile_with_picture
from retiarii_py.cost.targets import ProfileTarget
from retiarii_py.mutators.mutation import Mutation, MutatorRecord
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.report.content import content_of
from retiarii_py.store.gallery import GalleryWriter
from retiarii_py.store.pictures import Picture
from retiarii_py.store.store import Store
from retiarii_py.trial import Cost, Trial

OPERATIONS = ['skip', 'conv3', 'conv5', 'separable', 'attention']
LIMIT = 7 * 2**30
TRACEBACK = (
    'Traceback (most recent call last):\n'
    + '  File "train.py", line 41, in train\n    loss = step(model, batch)\n' * 12
    + 'FloatingPointError: the loss diverged at step {}'
)


class Cell(nn.Module):
    """One of `OPERATIONS` in a residual block."""

    def __init__(self, operation: str, width: int = 64) -> None:
        super().__init__()
        if operation == 'attention':
            self.op: nn.Module = nn.TransformerEncoderLayer(width, 4, 256)
        elif operation == 'skip':
            self.op = nn.Identity()
        else:
            size = 5 if operation == 'conv5' else 3
            layers = [nn.Conv1d(width, width, size, padding='same', groups=width if operation == 'separable' else 1)]
            layers += [nn.Conv1d(width, width, 1)] if operation == 'separable' else []
            self.op = nn.Sequential(*layers, nn.BatchNorm1d(width), nn.ReLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.op(x)


class Painter:
    """Pictures of chains of cells, without profiling each chain."""

    def __init__(self, rng: random.Random, unshared: bool) -> None:
        self._rng = rng
        self._unshared = unshared
        self._cells = {operation: self._picture(nn.Sequential(Cell(operation))).nodes for operation in OPERATIONS}
        self._timeline = self._picture(nn.Sequential(*map(Cell, OPERATIONS * 3))).timeline

    def _picture(self, model: nn.Module) -> Picture:
        profiler = MemoryProfiler(torch.empty(512, 64, 64), gpu='A100')
        return profile_with_picture(ProfileTarget(model, model, profiler))[1]

    def picture(self, operations: list[str]) -> Picture:
        """That of one chain."""
        first, *_, last = self._cells['skip']
        inner = [
            node._replace(path=f'{place}{node.path[1:]}')
            for place, operation in enumerate(operations)
            for node in self._cells[operation][1:-1]
        ]
        if self._unshared:
            inner = [node._replace(flops=self._rng.randrange(10**9)) for node in inner]
        timeline = dict(self._timeline)
        timeline['kinds'] = {kind: self._noisy(sizes) for kind, sizes in timeline['kinds'].items()}
        times = timeline['seconds_by_module']
        timeline['seconds_by_module'] = {name: round(time * self._rng.uniform(1, 2), 6) for name, time in times.items()}
        return Picture([first, *inner, last], timeline)

    def _noisy(self, sizes: list[int] | int) -> list[int] | int:
        if isinstance(sizes, int):
            return sizes
        levels = {size: size and size + 512 * self._rng.randrange(size // 2048 + 1) for size in set(sizes)}
        return [levels[size] for size in sizes]


def make_run(directory: Path, trials: int, labels: int, epochs: int, unshared: bool = False) -> Path:
    """Store a run of that size in the new folder `directory`."""
    rng = random.Random(0)
    gains = {f'op{at}': {op: rng.random() / (2 + at) for op in OPERATIONS} for at in range(labels)}
    space = {label: {'kind': 'layer', 'candidates': OPERATIONS, 'when': [], 'places': []} for label in gains}
    facts = {
        'name': 'large',
        'created': time.time(),
        'seed': 0,
        'optimize_mode': 'maximize',
        'strategy': 'RegularizedEvolution',
        'model': {'class': 'Net', 'arguments': {}},
        'space': space,
        'limits': {'peak_reserved': LIMIT},
        'ending': f'Reached max_trial_number ({trials}).',
    }
    population: list[Trial] = []
    with Store.create(directory, facts) as store:
        painter = Painter(random.Random(0), unshared)
        gallery = GalleryWriter(store)
        for number in range(1, trials + 1):
            parent = max(rng.sample(population[-200:], 2), key=_metric) if len(population) >= 200 else None
            changes = {label: rng.choice(OPERATIONS) for label in (rng.sample(list(gains), 1) if parent else gains)}
            sample = {**(parent.sample if parent else {}), **changes}
            size = sum(OPERATIONS.index(op) for op in sample.values()) / (2 * labels)
            memory = int(2**30 * (1 + 5 * size) * rng.uniform(0.95, 1.05))
            history = [Mutation(MutatorRecord(label, 'layer'), [op], number) for label, op in changes.items()]
            cost = Cost(int(0.9 * memory), memory, int(2e7 * size), int(4e9 * size))
            trial = Trial(number, 'succeeded', sample, history, parent and parent.id, cost=cost)
            if memory > LIMIT:
                trial.status, trial.error = 'rejected', f'It needs {memory} bytes, over the memory limit.'
            elif rng.random() < 0.03:
                trial.status, trial.error = 'failed', TRACEBACK.format(rng.randrange(10**6))
            else:
                score = sum(gains[label][op] for label, op in sample.items()) + size + rng.gauss(0, 0.03)
                trial.metric, trial.started, trial.finished = math.tanh(score / 2), number, number + 60 * size
                for epoch in range(epochs):
                    store.put_intermediate(number, epoch, trial.metric * (1 - 0.8**epoch * rng.uniform(0.7, 0.9)))
                population.append(trial)
            store.put(trial)
            gallery.put_picture(number, gallery.frame_of(painter.picture(list(sample.values()))))
    return directory


def _metric(trial: Trial) -> float:
    return trial.metric or 0.0


def start_chromium(profile: Path) -> Any:
    """A headless Chromium that talks to nothing but its driver, or `None` where there is none."""
    browser, driver = shutil.which('chromium') or shutil.which('chromium-browser'), shutil.which('chromedriver')
    if not (browser and driver):
        return None
    os.environ.update(SE_OFFLINE='true', SE_AVOID_STATS='true')
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService

    options = ChromeOptions()
    options.binary_location = browser
    switches = 'headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update'
    for switch in [*switches.split(), 'disable-sync', f'user-data-dir={profile}', 'window-size=1440,1000']:
        options.add_argument(f'--{switch}')
    if os.geteuid() == 0:
        options.add_argument('--no-sandbox')
    options.set_capability('goog:loggingPrefs', {'browser': 'ALL'})
    return Chrome(options, ChromeService(driver))


def open_report(browser: Any, url: str) -> tuple[float, float]:
    """Open a report. Returns the seconds until its first screen showed, and until every section was drawn."""
    from selenium.webdriver.support.wait import WebDriverWait

    browser.get(url)
    if errors := [entry['message'] for entry in browser.get_log('browser') if entry['source'] == 'javascript']:
        raise RuntimeError(f'The page has errors: {errors}')
    script = 'const { shownAt, drawnAt } = document.body.dataset; return drawnAt && [shownAt, drawnAt]'
    shown, drawn = WebDriverWait(browser, 200, 0.1).until(lambda _: browser.execute_script(script))
    return float(shown) / 1000, float(drawn) / 1000


def main() -> None:
    """Print the time to write the report, its size and the time to open it."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (('trials', 10_000), ('labels', 20), ('epochs', 50), ('browsers', 3)):
        parser.add_argument(f'--{name}', type=int, default=default)
    parser.add_argument('--unshared', action='store_true')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = make_run(Path(folder, 'run'), args.trials, args.labels, args.epochs, args.unshared)
        began = time.perf_counter()
        subprocess.run([sys.executable, '-m', 'retiarii_py', 'report', run], check=True, stdout=subprocess.DEVNULL)
        print(f'{args.trials} trials, {args.labels} choices, {args.epochs} intermediate results each')
        print(f'write  {time.perf_counter() - began:5.2f} s   (the whole command)')
        report = run / 'report.html'
        print(f'size   {report.stat().st_size / 1e6:5.2f} MB')
        drawings = json.loads(content_of(run))['drawings']
        for part in ('graph', 'timeline'):
            kept = sum(str(frame[part]) in drawings['blocks'] for frame in drawings['pictures'].values())
            print(f'       {kept} trials have their {part} in it')
        if not args.browsers:
            return
        seconds = []
        for attempt in range(args.browsers):
            if (browser := start_chromium(Path(folder, f'profile{attempt}'))) is None:
                sys.exit('Opening is not timed: chromium and chromedriver are not on PATH.')
            with browser:
                time.sleep(3)  # the browser's own start is not the page's time
                seconds.append(open_report(browser, report.as_uri()))
        shown, drawn = map(statistics.median, zip(*seconds, strict=True))
        print(f'open   {shown:5.2f} s   (the first screen, median of {args.browsers} new browsers)')
        print(f'       {drawn:5.2f} s   (every section)')


if __name__ == '__main__':
    main()
