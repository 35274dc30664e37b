"""The time that a trial costs beyond its training: NNI 2.10.1, NNI 3.0's local service, and this package.

Each runs `nni_search.py`, whose trials build a small network, call it once and note the time. The figure is the mean
time from one trial's end to the next one's; the time to the first trial is shown apart. NNI's server listens on every
interface, so everything runs in a network namespace with loopback alone.

    python benchmarks/nni_overhead.py [--trials 3] [--long 1000] [--nni2 PYTHON]
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from nni_environment import add_nni2_argument, confine, nni2_python

_SECONDS_PER_TRIAL = 300


def measure(program: list[str], form: str, trials: int) -> tuple[float, float]:
    """Seconds to the end of the first trial, and from one trial to the next."""
    with tempfile.TemporaryDirectory() as home:
        script = shutil.copy(Path(__file__).with_name('nni_search.py'), home)
        stamps, log = Path(home, 'stamps'), Path(home, 'log')
        stamps.touch()
        started = time.time()
        with log.open('w') as output:
            command = [*program, script, form, str(trials), str(stamps)]
            search = psutil.Popen(command, cwd=home, env={**os.environ, 'HOME': home}, stdout=output, stderr=output)
        try:
            # NNI takes many more seconds to notice that it has finished, which is not counted or waited for.
            while len(times := stamps.read_text().split()) < trials:
                if search.poll() is not None and len(stamps.read_text().split()) < trials:
                    sys.exit(f'{" ".join(command)} ended early:\n{log.read_text()}')
                if time.time() - float(times[-1] if times else started) > _SECONDS_PER_TRIAL:
                    sys.exit(f'{" ".join(command)} stalled:\n{log.read_text()}')
                with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    search.wait(0.5)
        finally:
            end_with_children(search)
    first, last = float(times[0]), float(times[trials - 1])
    return first - started, (last - first) / (trials - 1)


def end_with_children(process: psutil.Popen) -> None:
    family = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--trials', type=int, default=3, help='at least 2')
    parser.add_argument('--long', type=int, default=1000, help='trials of the long searches, which only we run')
    add_nni2_argument(parser)
    args = parser.parse_args()
    if min(args.trials, args.long) < 2:
        parser.error('--trials and --long must be at least 2')
    nni2 = nni2_python(args.nni2)  # while pip can still reach its index
    confine(['--trials', str(args.trials), '--long', str(args.long), '--nni2', nni2])

    python, retiarii_run = [sys.executable], [sys.executable, '-m', 'retiarii_py', 'run']
    searches = [
        ('NNI 2.10.1', [nni2], 'nni2', args.trials),
        ('NNI 3.0', python, 'nni3', args.trials),
        ('retiarii run', retiarii_run, 'nni2', args.trials),
        ('retiarii run', retiarii_run, 'nni2', args.long),
        ('NNI 3.0 with our engine', python, 'nni3-ours', args.long),
    ]
    print(f'{"":24}{"trials":>7}{"first trial":>13}{"each further":>15}{"vs 2.10.1":>12}{"vs 3.0":>10}')
    figures = []
    for name, program, form, trials in searches:
        first, each = measure(program, form, trials)
        figures.append(each)
        ratios = f'{figures[0] / each:>11,.0f}x{figures[1] / each:>9,.0f}x' if len(figures) > 2 else ''
        print(f'{name:24}{trials:>7}{first:>11.1f} s{each * 1000:>12,.1f} ms{ratios}', flush=True)


if __name__ == '__main__':
    main()
