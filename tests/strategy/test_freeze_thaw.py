import math

import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExperiment, current_trial, report_intermediate_result, resumable
from retiarii_py.strategy import FreezeThaw, pause_clock
from tests.strategy.problems import Flat

STEPS = 12


def accuracy(sample, step):
    """A larger size starts slower and ends higher. The highest rate diverges."""
    if sample['rate'] == 3 and step > 2:
        return math.nan
    size = sample['size']
    return (0.6 + 0.05 * size - 0.1 * abs(sample['rate'] - 1)) * (1 - math.exp(-step / (1 + size / 2)))


def train(model_cls, loop):
    for step in loop(range(1, STEPS + 1)):
        report_intermediate_result(result := accuracy(current_trial().sample, step))
    return result


def search(loop=resumable, seed=0):
    strategy = FreezeThaw(STEPS, startup_trials=5, seed=seed)
    return RetiariiExperiment(Flat(size=range(6), rate=range(4)), FunctionalEvaluator(train, loop=loop), None, strategy)


@pytest.fixture(autouse=True)
def free_pauses(monkeypatch):
    """So that a busy machine does not change what is decided."""
    monkeypatch.setattr(pause_clock, '_FREE_SECONDS', math.inf)


def steps(experiment):
    return sum(len(trial.intermediate_metrics) for trial in experiment.trials)


@pytest.mark.parametrize(('platform', 'workers'), [('inline', 1), ('local', 2)])
def test_it_finishes_a_slow_starter_within_the_budget(make_config, platform, workers):
    (experiment := search()).run(make_config(platform, max_total_steps=80, trial_concurrency=workers))
    assert steps(experiment) <= 80 < STEPS * len(experiment.trials)
    best = max((trial for trial in experiment.trials if trial.metric is not None), key=lambda trial: trial.metric)
    assert best.status == 'succeeded' and best.metric > max(
        accuracy({'size': size, 'rate': 1}, STEPS) for size in (0, 1)
    )
    for trial in experiment.trials:
        assert (
            trial.intermediate_metrics[:2]
            == [accuracy(trial.sample, 1), accuracy(trial.sample, 2)][: len(trial.intermediate_metrics)]
        )
        assert (trial.directory / 'resumable').exists() == (trial.status == 'paused')


def test_a_larger_budget_goes_on_with_the_stored_trials(make_config):
    (first := search()).run(make_config(max_total_steps=30))
    before = first.trials
    assert {'paused', 'succeeded'} <= {trial.status for trial in before}
    (second := search()).resume(first.directory, make_config(max_total_steps=90))
    assert 60 < steps(second) <= 90
    for old, new in zip(before, second.trials, strict=False):
        assert str(new.intermediate_metrics[: len(old.intermediate_metrics)]) == str(old.intermediate_metrics)


@pytest.mark.parametrize('budget', [{}, {'max_trial_number': 4}])
def test_without_a_budget_in_steps_it_ends_with_a_finished_trial(make_config, budget):
    (experiment := search()).run(make_config(**budget))
    assert len(experiment.trials) == budget.get('max_trial_number', 24) and experiment.export_top_models()
    assert steps(experiment) < STEPS * len(experiment.trials)


def test_with_a_plain_loop_it_only_stops_trials(make_config, capsys):
    (experiment := search(loop=iter)).run(make_config(max_total_steps=120))
    assert {trial.status for trial in experiment.trials} - {'failed'} == {'succeeded', 'pruned'}
    assert capsys.readouterr().err.count('can only stop trials') == 1


def test_a_pause_must_take_less_than_the_training_around_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pause_clock, '_FREE_SECONDS', 0.5)
    monkeypatch.setattr(pause_clock, 'time', type('Time', (), {'monotonic': staticmethod(lambda: now[0])}))
    clock = pause_clock.PauseClock()
    clock.pausing(1)
    now[0] += 5  # so a pause is taken to cost 10 s
    clock.left_worker(1)
    worth = []
    for _ in range(4):
        clock.reported(2)
        worth.append(clock.is_worth_pausing(2, steps_to_go=9))
        now[0] += 4
    assert worth == [False, False, True, True] and not clock.is_worth_pausing(2, steps_to_go=2)


def test_it_starts_from_the_best_of_a_related_run(make_config):
    (earlier := search()).run(make_config(max_trial_number=4))
    (experiment := search(seed=1)).learn_from(earlier.directory, related=True)
    experiment.run(make_config(max_trial_number=1))
    assert [trial.sample for trial in experiment.trials] == earlier.export_top_models()
