import math
import random
from types import SimpleNamespace

import pytest

from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    nn,
    report_intermediate_result,
    resumable,
)
from retiarii_py.mutators import SearchSpace
from retiarii_py.strategy import FreezeThaw, pause_clock
from retiarii_py.strategy.scheduler import Resume
from retiarii_py.strategy.surrogate.choices import ChoicesModel
from retiarii_py.trial import Trial
from tests.strategy.problems import Flat, Tower, tower_metric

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


def search(loop=resumable, seed=0, max_steps=STEPS, **options):
    strategy = FreezeThaw(max_steps, startup_trials=5, seed=seed, **options)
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


def best_of(trials):
    return max((trial for trial in trials if trial.metric is not None), key=lambda trial: trial.metric)


@pytest.mark.parametrize('max_steps', [STEPS // 2, STEPS * 2])
def test_a_wrong_max_steps_is_pointed_out(make_config, capsys, max_steps):
    (experiment := search(max_steps=max_steps)).run(make_config(max_total_steps=100))
    assert best_of(experiment.trials).status == 'succeeded'
    assert capsys.readouterr().err.count(f'max_steps={max_steps}, but the longest trial reported {STEPS}') == 1


def test_trials_without_a_curve_are_pointed_out(make_config, capsys):
    evaluator = FunctionalEvaluator(lambda model_cls: tower_metric(current_trial().sample))
    experiment = RetiariiExperiment(Tower(), evaluator, None, FreezeThaw(STEPS, startup_trials=2, seed=0))
    experiment.run(make_config(max_trial_number=8, max_total_steps=50))
    assert [trial.status for trial in experiment.trials] == ['succeeded'] * 8
    assert capsys.readouterr().err.count('report no intermediate results') == 1


def test_enqueued_candidates_leave_enough_to_finish_the_best(make_config):
    experiment = search()
    for size in range(6):
        experiment.enqueue({'size': size, 'rate': 1})
    experiment.run(make_config(max_total_steps=STEPS + 2))
    assert best_of(experiment.trials).status == 'succeeded'


def test_the_best_is_finished_when_only_rejections_are_left(make_config):
    experiment = search(model_filter=lambda model: model.sample['size'] == 0 and model.sample['rate'] < 3)
    for rate in range(3):
        experiment.enqueue({'size': 0, 'rate': rate})
    experiment.run(make_config(max_total_steps=200, max_rejections=3))
    assert len(experiment.trials) == 6 and best_of(experiment.trials).status == 'succeeded'


@model_wrapper
class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, nn.ValueChoice([8, 16, 512, 1024, 2048, 4096], label='width'))
        self.rate = nn.ValueRange(0.0, 1.0, label='rate')


def test_an_early_rejection_does_not_drive_a_harmless_choice_to_its_end(make_config):
    def train(model_cls):
        for step in resumable(range(6)):
            report_intermediate_result(step * current_trial().sample['rate'])
        return 1.0

    experiment = RetiariiExperiment(Sized(), FunctionalEvaluator(train), strategy=FreezeThaw(6, seed=0))
    experiment.enqueue({'width': 4096, 'rate': 0.9})
    experiment.run(make_config(max_total_steps=40, params_limit=200))
    rates = [trial.sample['rate'] for trial in experiment.trials if trial.status != 'rejected']
    assert sum(rate > 0.25 for rate in rates[:8]) >= 3


def test_a_trial_that_the_budget_left_no_step_is_not_paused(make_config):
    first = search()
    for size in range(2):
        first.enqueue({'size': size, 'rate': 1})
    first.run(make_config('local', max_total_steps=1, trial_concurrency=2))
    (second := search()).resume(first.directory, make_config(max_total_steps=30))
    assert best_of(second.trials).status == 'succeeded'


class Simulation:
    """Stands for the loop, with workers that report in a random order. A step takes a second, and saving `saves_in`."""

    def __init__(self, monkeypatch, seed, *, length=STEPS, workers=1, resumes=True, saves_in=0, **options):
        self.now = 0.0
        monkeypatch.setattr(pause_clock, 'time', SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(pause_clock, '_FREE_SECONDS', 0.5)
        self.length = length
        self.workers = workers
        self.saves_in = saves_in
        self.order = random.Random(seed)
        self.trials = []
        self.idle_pauses = 0
        self.strategy = FreezeThaw(length, **options)
        self.strategy._begin(SearchSpace(Tower(3)), seed, {})
        self.strategy.can_resume = resumes

    def value(self, sample, step):
        if sample['width'] == 64 and step > 3:
            return math.nan
        return (10 + tower_metric(sample)) * step / (step + sample['depth']) + self.order.random() / 1000

    def inherit(self, count, has_curve):
        for _ in range(count):
            trial = Trial(len(self.trials) + 1, 'succeeded', self.strategy.random_sample(), details={'origin': {}})
            curve = [self.value({**trial.sample, 'width': 8}, step + 1) for step in range(self.length)]
            trial.metric = curve[-1]
            trial.intermediate_metrics = curve if has_curve else []
            self.trials.append(trial)
            self.strategy._ended(trial)

    def run(self, steps=math.inf, seconds=math.inf, until=lambda: False):
        running = []
        last_left = None
        self.strategy.steps_left = steps
        while self.strategy.steps_left > 0 and self.now < seconds and not until():
            self.strategy.seconds_left = seconds - self.now
            while len(running) < self.workers and (asked := self.strategy.ask()) is not None:
                running.append(self.start(asked))
                self.idle_pauses += running[-1] is last_left
            if not running:
                break
            trial = self.order.choice(running)
            self.now += 1 / len(running)
            self.strategy.seconds_left = seconds - self.now
            last_left = None
            if self.leaves(trial):
                running.remove(trial)
                last_left = trial
        return self.trials

    def start(self, asked):
        if isinstance(asked, Resume):
            return self.trials[asked.trial_id - 1]
        self.strategy._proposed(asked)
        self.trials.append(Trial(len(self.trials) + 1, 'running', asked))
        return self.trials[-1]

    def leaves(self, trial):
        value = self.value(trial.sample, len(trial.intermediate_metrics) + 1)
        trial.intermediate_metrics.append(value)
        trial.metric = value if math.isfinite(value) else None
        self.strategy.steps_left -= 1
        pauses = self.strategy.should_pause(trial)
        if len(trial.intermediate_metrics) == self.length:
            self.end(trial, 'failed' if trial.metric is None else 'succeeded')
        elif pauses and not self.strategy.can_resume:
            self.end(trial, 'pruned')
        elif pauses:
            self.now += self.saves_in
            trial.status = 'paused'
            self.strategy.paused(trial)
            for trial_id in self.strategy.given_up():
                self.end(self.trials[trial_id - 1], 'pruned')
        return pauses or len(trial.intermediate_metrics) == self.length

    def end(self, trial, status):
        trial.status = status
        self.strategy._ended(trial)


@pytest.mark.parametrize('seed', range(12))
def test_the_best_trial_is_finished_whatever_the_budget_and_the_workers(monkeypatch, seed):
    rng = random.Random(seed)
    length = rng.choice([2, 3, 7, 20])
    options = {'workers': rng.choice([1, 2, 4]), 'resumes': rng.random() < 0.7, 'dedup': rng.random() < 0.7}
    trials = Simulation(monkeypatch, seed, length=length, **options).run(steps=length * rng.choice([3, 5, 15]))
    assert best_of(trials).status == 'succeeded'
    assert sum(trial.status == 'paused' for trial in trials) <= 20


def test_the_best_trial_is_finished_in_time(monkeypatch):
    for seconds in (45, 90, 150):
        assert best_of(Simulation(monkeypatch, 0, length=30).run(seconds=seconds)).status == 'succeeded'


@pytest.mark.parametrize('has_curve', [True, False])
def test_the_trials_of_an_earlier_run_do_not_use_up_the_quotas(monkeypatch, has_curve):
    simulation = Simulation(monkeypatch, 0)
    simulation.inherit(60, has_curve)
    own = simulation.run(until=lambda: len(simulation.trials) > 100)[60:]
    assert sum(len(trial.intermediate_metrics) >= STEPS // 2 for trial in own) >= len(own) // 10


def test_a_slow_save_is_not_spent_on_a_trial_that_goes_on_at_once(monkeypatch):
    simulation = Simulation(monkeypatch, 0, length=40, saves_in=4)
    simulation.run(steps=600)
    assert simulation.idle_pauses == 0


def test_trials_run_through_if_that_is_quicker_than_saving_them(monkeypatch):
    trials = Simulation(monkeypatch, 0, saves_in=100).run(steps=200)
    assert all(len(trial.intermediate_metrics) == STEPS for trial in trials[4:-2] if trial.sample['width'] < 64)


class LateSimulation(Simulation):
    """The larger a size, the later its curve takes off, and the higher it ends."""

    def __init__(self, monkeypatch, seed, **options):
        super().__init__(monkeypatch, seed, length=30, **options)
        self.strategy._begin(SearchSpace(Flat(size=range(20), rate=range(10), idle=range(10))), seed, {})

    def value(self, sample, step):
        end = 0.6 + 0.015 * sample['size'] - 0.003 * (sample['rate'] - 4) ** 2
        return end / (1 + math.exp((0.7 * sample['size'] - step) / 2)) + self.order.random() / 1000


@pytest.mark.parametrize('options', [{}, {'workers': 3}, {'resumes': False}])
def test_it_follows_the_ends_to_candidates_that_trail_for_half_of_their_training(monkeypatch, options):
    best = [best_of(LateSimulation(monkeypatch, seed, **options).run(steps=750)) for seed in range(5)]
    assert all(trial.status == 'succeeded' for trial in best)
    assert sorted(trial.sample['size'] for trial in best)[1] >= 18


def test_repeats_of_an_unjudged_candidate_count_towards_their_share(monkeypatch):
    simulation = LateSimulation(monkeypatch, 0, dedup=False)
    favourite = {'size': 19, 'rate': 4, 'idle': 0}
    monkeypatch.setattr(ChoicesModel, 'propose_by_ends', lambda model, unfinished: favourite)
    repeats = [trial for trial in simulation.run(steps=900) if trial.sample is favourite]
    assert 5 < len(repeats) <= 0.4 * 900 / 30
