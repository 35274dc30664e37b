"""How long a strategy takes to hear one result and propose the next candidate, beside Optuna's samplers.

python benchmarks/proposal_time.py
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import optuna
from nas_bench_201 import Choices

from retiarii_py import Trial, strategy
from retiarii_py.mutators import SearchSpace

OPERATIONS = ('a', 'b', 'c', 'd', 'e')
STRATEGIES = ('RegularizedEvolution', 'PolicyBasedRL', 'NSGA2', 'TPE', 'Bayesian')
CASES = ((6, 100), (6, 5000), (40, 100), (40, 5000))  # labels, and results known
STEPS = 15  # enough to include Bayesian's periodic search for hyperparameters at 100 results


def metric(sample: dict[str, Any]) -> float:
    return sum(random.Random(f'{label}={value}').random() for label, value in sample.items())


def known_samples(labels: list[str], count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [{label: rng.choice(OPERATIONS) for label in labels} for _ in range(count)]


def strategy_step(name: str, labels: list[str], known: int) -> Callable[[], None]:
    """Makes the calls of the experiment loop, without the store and the engine."""
    searcher, ids = getattr(strategy, name)(seed=0), iter(range(1, known + STEPS + 2))
    if name == 'PolicyBasedRL':
        searcher.max_collect = known
    searcher._begin(SearchSpace(Choices(dict.fromkeys(labels, OPERATIONS))), 0, {})

    def tell(sample: dict[str, Any]) -> None:
        searcher._ended(Trial(next(ids), 'succeeded', sample, metric=metric(sample)))

    def step() -> None:
        asked = searcher.ask()
        tell(asked.sample if isinstance(asked, strategy.Proposal) else asked)

    for sample in known_samples(labels, known):
        tell(sample)
    return step


def peer_step(name: str, labels: list[str], known: int) -> Callable[[], None]:
    study = optuna.create_study(direction='maximize', sampler=getattr(optuna.samplers, name)(seed=0))
    kinds = dict.fromkeys(labels, optuna.distributions.CategoricalDistribution(OPERATIONS))
    for sample in known_samples(labels, known):
        study.add_trial(optuna.trial.create_trial(params=sample, distributions=kinds, value=metric(sample)))

    def step() -> None:
        asked = study.ask(kinds)
        study.tell(asked, metric(asked.params))

    return step


def cell(step: Callable[[], None], clock: Callable[[], float], steps: int = STEPS) -> str:
    step()  # imports, and catching up with the known results
    times = []
    for _ in range(steps):
        start = clock()
        step()
        times.append(1000 * (clock() - start))
    return f'{statistics.median(times):.1f} ({max(times):.1f})'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--cpu-time', action='store_true', help='for a machine that has other work')
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    headings = ' | '.join(f'{count} labels, {known:,} results' for count, known in CASES)
    print(f'| Median (slowest) ms | {headings} |\n|{"---|" * (len(CASES) + 1)}')
    cases = [([f'label{index}' for index in range(count)], known) for count, known in CASES]
    for name in STRATEGIES:
        print(f'| `{name}` | {" | ".join(cell(strategy_step(name, *case), clock) for case in cases)} |', flush=True)
    # GPSampler's time grows with the cube of the results.
    cells = [cell(peer_step('GPSampler', *case), clock, steps=3) if case[1] <= 100 else 'not run' for case in cases]
    print(f"| Optuna's `GPSampler` | {' | '.join(cells)} |")


if __name__ == '__main__':
    main()
