"""Costs, and the limits on them."""

import os
import signal
import time

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import current_trial, model_wrapper, strategy
from retiarii_py.profiler import MemoryProfiler, profile
from tests.experiment.parts import Sized, search, statuses
from tests.space.spaces import build

PROFILER = MemoryProfiler(torch.empty(4, 2))


def from_sample(model_cls):
    return current_trial().sample['size']


def test_a_candidate_over_the_memory_limit_is_never_built_for_real(make_config):
    experiment = search(from_sample, Sized([8, 10**10, 16, 32]))
    experiment.run(make_config(profiler=PROFILER, memory_limit='1GiB', max_trial_number=2))
    assert statuses(experiment) == ['succeeded', 'rejected', 'succeeded']
    small, huge, _ = experiment.trials
    assert (huge.cost.params, huge.metric, huge.directory.exists()) == (3 * 10**10, None, False)
    assert 'over the memory limit of 1.00 GiB' in huge.error
    expected = profile(build(lambda: Sized([8]), small.sample), torch.empty(4, 2))
    assert (small.cost.peak_reserved, small.cost.flops) == (expected.peak_reserved, 2 * 4 * 2 * 8)


@pytest.mark.parametrize(
    'limit', [{'params_limit': 9}, {'flops_limit': 48}, {'cost_filter': lambda cost: cost.params < 10}]
)
def test_other_limits(make_config, limit):
    (experiment := search()).run(make_config(profiler=PROFILER, **limit))
    assert statuses(experiment) == ['succeeded'] * 3 + ['rejected'] * 3


def test_shapes_that_do_not_fit_are_rejected_with_the_error(make_config):
    class Mismatched(Sized):
        def forward(self, x):
            return self.layer(x) @ torch.ones(2, 2)

    (experiment := search(space=Mismatched([2, 3]))).run(make_config(profiler=PROFILER))
    assert statuses(experiment) == ['succeeded', 'rejected']
    assert 'torch.ones(2, 2)' in experiment.trials[1].error


def test_a_search_without_a_candidate_under_the_limit_names_the_smallest(make_config, capsys):
    experiment = search(space=Sized([9, 8, 7, *range(10, 10**4)]))
    experiment.run(make_config(profiler=PROFILER, params_limit=5, max_rejections=20))
    assert statuses(experiment) == ['rejected'] * 20
    assert 'smallest rejected candidate was trial 3' in capsys.readouterr().err


def test_inputs_can_depend_on_the_sample(make_config):
    batch = nn.ValueChoice([1, 10], label='batch')
    experiment = search(lambda model_cls, batch: batch, Sized([1]), batch=batch)
    experiment.run(make_config(profiler=MemoryProfiler(lambda sample: torch.empty(sample['batch'], 2))))
    assert [(trial.metric, trial.cost.flops) for trial in experiment.trials] == [(1, 4), (10, 40)]


def test_the_pareto_front(make_config):
    metrics = {1: 0.2, 2: 0.1, 3: 0.5, 4: 0.5, 5: 0.9, 6: 0.8}
    (experiment := search(lambda model_cls: metrics[from_sample(model_cls)])).run(make_config(profiler=PROFILER))
    assert experiment.export_pareto_front('params') == [{'size': 1}, {'size': 3}, {'size': 5}]


def test_candidates_that_tie_are_all_on_the_front(make_config):
    (experiment := search(lambda model_cls: min(from_sample(model_cls), 5))).run(make_config(profiler=PROFILER))
    assert experiment.export_pareto_front('peak_reserved') == [{'size': 5}, {'size': 6}]


@model_wrapper
class Awkward(nn.Module):
    def __init__(self, behaviours):
        super().__init__()
        self.behaviour = nn.ValueChoice(behaviours, label='behaviour')
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        if self.behaviour == 'hang':
            time.sleep(1000)
        elif self.behaviour == 'crash':
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(x)


def test_a_hung_scorer_stalls_no_other_trial(make_config):
    experiment = search(lambda model_cls: 1, Awkward(['hang', 1, 2, 3]))
    config = make_config('local', profiler=PROFILER, trial_concurrency=2, max_trial_number=3)
    config.max_scoring_duration = '1h'
    experiment.run(config)
    assert [trial.sample['behaviour'] for trial in experiment.trials] == [1, 2, 3]


def test_a_candidate_that_hangs_or_crashes_its_scorer_has_no_cost(make_config):
    experiment = search(lambda model_cls: 1, Awkward(['hang', 'crash', 1]), strategy.GridSearch())
    experiment.run(make_config('local', profiler=PROFILER, max_scoring_duration='3s', memory_limit='1GiB'))
    assert statuses(experiment) == ['rejected', 'rejected', 'succeeded']
    assert 'max_scoring_duration' in experiment.trials[0].error and 'SIGKILL' in experiment.trials[1].error


def test_the_scoring_limit_holds_inline_too(make_config):
    experiment = search(lambda model_cls: 1, Awkward(['hang', 1]))
    experiment.run(make_config(profiler=PROFILER, max_scoring_duration='3s'))
    assert statuses(experiment) == ['succeeded', 'succeeded']  # without a limit, no cost is needed
    assert [trial.cost is None for trial in experiment.trials] == [True, False]
