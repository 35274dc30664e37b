"""Cost as a constraint and as an objective, on costs that are formulas."""

import dataclasses
import itertools

import numpy as np
import pytest

from retiarii_py import strategy
from retiarii_py.trial import Trial
from tests.strategy.problems import LEARNERS, drive, trained, widths_cost, widths_metric, widths_space

SAMPLES = [
    {f'w{index}': width for index, width in enumerate(widths)}
    for widths in itertools.product([8, 16, 32, 64, 128], repeat=6)
]
METRICS = np.array([widths_metric(sample) for sample in SAMPLES])
PARAMS = np.array([widths_cost(sample).params for sample in SAMPLES])
LOW, MIDDLE, ABOVE_MIDDLE, HIGH = np.quantile(PARAMS, [0.02, 0.5, 0.52, 0.98]).astype(int).tolist()


def search(searcher, budget=30, **options):
    return drive(searcher, widths_space(), widths_metric, budget, **{'cost': widths_cost, **options})


@pytest.mark.parametrize('name', LEARNERS)
@pytest.mark.parametrize(('low', 'high'), [(0, LOW), (HIGH, np.inf), (MIDDLE, ABOVE_MIDDLE)])
def test_a_predicate_that_admits_two_percent_is_learned(name, low, high):
    trials = search(LEARNERS[name](), admits=lambda trial: low <= trial.cost.params <= high)
    assert len(trained(trials)) == 30
    assert len(trials) < 400  # drawing blindly would take 1,500


@pytest.mark.parametrize('name', ['RegularizedEvolution', 'Bayesian'])
def test_a_filter_that_has_nothing_to_do_with_cost_is_learned(name):
    trials = search(LEARNERS[name](), cost=None, admits=lambda trial: trial.sample['w0'] == trial.sample['w3'] == 16)
    assert len(trained(trials)) == 30
    assert len(trials) < 300  # drawing blindly would take 750


@pytest.mark.parametrize('limit', [LOW, MIDDLE])
def test_bayesian_finds_the_best_within_a_limit(limit):
    trials = trained(search(strategy.Bayesian(), 40, limits={'params': limit}))
    assert max(trial.metric for trial in trials) >= METRICS[limit >= PARAMS].max() - 0.5


@pytest.mark.parametrize('name', LEARNERS)
def test_a_region_that_fails_is_avoided_though_it_looks_best(name):
    def metric(sample):
        return None if sample['w5'] == 128 else widths_metric(sample)

    trials = drive(LEARNERS[name](), widths_space(), metric, 60)
    assert sum(trial.status == 'failed' for trial in trials[20:]) <= 4  # chance gives 8


def test_candidates_that_checkpointing_rescued_count_at_their_unplanned_cost():
    limit, reach = 200_000, 500_000
    searcher = strategy.RegularizedEvolution()
    searcher._begin(widths_space(), 0, {'peak_reserved': limit})
    for id, sample in enumerate(SAMPLES[::157], start=1):
        trial = Trial(id, 'rejected', sample, cost=widths_cost(sample))
        if trial.cost.peak_reserved <= reach:
            trial.status, trial.metric = 'succeeded', 1.0
            if trial.cost.peak_reserved > limit:
                trial.details['checkpoint_plan'] = {'unplanned_peak_reserved': trial.cost.peak_reserved}
                trial.cost = dataclasses.replace(trial.cost, peak_allocated=limit, peak_reserved=limit)
        searcher._ended(trial)
    needs = [widths_cost(searcher.ask().sample).peak_reserved for _ in range(40)]
    assert sum(limit < need <= reach for need in needs) >= 10
    assert sum(need > reach for need in needs) <= 4


def shortfall(trials):
    """How far the best metric within a budget is from the best possible, on average over budgets."""
    return np.mean(
        [
            METRICS[budget >= PARAMS].max() - max((t.metric for t in trials if t.cost.params <= budget), default=0)
            for budget in np.geomspace(PARAMS.min(), PARAMS.max(), 20)
        ]
    )


@pytest.mark.parametrize('name', LEARNERS)
def test_a_cost_as_second_objective_draws_the_search_to_the_front(name):
    late = search(LEARNERS[name](minimize_cost='params'), 100)[60:]
    gaps = [METRICS[trial.cost.params >= PARAMS].max() - trial.metric for trial in late]
    assert np.mean(gaps) < 5.5  # chance gives 7.4
    assert np.median([trial.cost.params for trial in late]) < HIGH  # the metric alone leads to the largest


def test_bayesian_covers_the_front():
    assert shortfall(search(strategy.Bayesian(minimize_cost='params'), 100)) < 2  # chance gives 4
