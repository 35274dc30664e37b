"""Within the limits, over them, or of unknown cost; and measures as limits."""

import json
import os
import re
import time

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    strategy,
)
from retiarii_py.cost.faults import is_candidates_fault
from retiarii_py.cost.limits import Limits
from retiarii_py.profiler import Latency, MemoryProfiler
from tests.experiment.parts import Sized, search, statuses

PROFILER = MemoryProfiler(torch.empty(4, 2))


class ReadsValues(Sized):
    def forward(self, x):
        return self.layer(x) if x.sum() > 0 else x


class NeedsARealDevice(Sized):
    def forward(self, x):
        assert x.data_ptr(), 'this size has no kernel'
        return self.layer(x)


def broken_loss(output):
    return output @ torch.ones(9, 9)


UNSCORABLE = [
    (ReadsValues, PROFILER),
    (NeedsARealDevice, PROFILER),
    (Sized, MemoryProfiler(torch.empty(4, 2), loss=broken_loss)),
    (Sized, MemoryProfiler(torch.empty(4, 7))),
    (Sized, MemoryProfiler(lambda sample: sample['absent'])),
]


@pytest.mark.parametrize(('space', 'profiler'), UNSCORABLE)
@pytest.mark.parametrize('limit', [{}, {'memory_limit': '1GiB', 'unknown_cost': 'train'}])
def test_a_candidate_of_unknown_cost_trains_with_one_warning(make_config, capsys, space, profiler, limit):
    (experiment := search(space=space([1, 2]))).run(make_config(profiler=profiler, **limit))
    assert [(trial.status, trial.cost) for trial in experiment.trials] == [('succeeded', None)] * 2
    assert capsys.readouterr().err.count('trained without a cost') == 1


@pytest.mark.parametrize(('space', 'profiler'), UNSCORABLE)
def test_under_a_limit_it_is_rejected_until_a_resume_can_tell(make_config, space, profiler):
    (experiment := search(space=space([1, 2]))).run(make_config(profiler=profiler, memory_limit='1GiB'))
    assert statuses(experiment) == ['rejected'] * 2 and 'unknown_cost' in experiment.trials[0].error
    before = experiment.trials
    search(space=Sized([1, 2])).resume(experiment.directory, make_config(profiler=PROFILER, params_limit=3))
    after = experiment.trials
    assert [(each.id, each.sample, each.history) for each in after] == [(t.id, t.sample, t.history) for t in before]
    assert [(trial.status, trial.details) for trial in after] == [('succeeded', {}), ('rejected', {})]


def needs_gpus():
    assert torch.cuda.device_count() > 64


def needs_a_file():
    assert os.path.exists('absent/backbone.pt')


def reads_a_half_written_file():
    json.loads('{')


def normalizes_a_batch_of_one():
    torch.nn.BatchNorm1d(2)(torch.ones(1, 2))


@pytest.mark.parametrize('step', [needs_gpus, needs_a_file, reads_a_half_written_file, normalizes_a_batch_of_one])
def test_what_the_scorer_lacks_is_not_the_candidates_fault(step):
    class Model:
        def __init__(self):
            step()

    with pytest.raises((AssertionError, ValueError)) as raised:
        Model()
    assert not is_candidates_fault(raised.value, Model)


def test_a_constructor_that_refuses_its_choices_is_rejected_for_good(make_config):
    @model_wrapper
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(2, nn.ValueChoice([1, 3], label='heads'))

        def forward(self, x):
            return self.layer(x, x, x)[0]

    (experiment := search(lambda model_cls: 1, Attention())).run(make_config(profiler=PROFILER))
    assert statuses(experiment) == ['succeeded', 'rejected'] and experiment.trials[1].details == {}


@pytest.mark.parametrize('profiler', [None, PROFILER])
def test_a_limit_on_parameters_needs_no_forward_pass(make_config, profiler):
    (experiment := search(space=ReadsValues([1, 10**10, 2]))).run(make_config(profiler=profiler, params_limit=6))
    assert statuses(experiment) == ['succeeded', 'rejected', 'succeeded']
    assert experiment.trials[1].error == 'It has 30.00G parameters, over the params limit of 6.'


def negative_size(model):
    return -model.layer.weight.new_ones(model.layer.out_features).sum()


def test_measures_are_stored_limited_and_exported(make_config):
    config = make_config(measures={'depth': negative_size}, limits={'depth': (-4, -2)}, max_trial_number=2)
    (experiment := search()).run(config)
    experiment.resume(experiment.directory)
    config.max_trial_number = None
    experiment.resume(experiment.directory, config)
    assert statuses(experiment) == ['rejected', *['succeeded'] * 3, 'rejected', 'rejected']
    assert [trial.measures for trial in experiment.trials] == [{'depth': -size} for size in range(1, 7)]
    assert experiment.export_pareto_front('depth') == [{'size': 4}]
    with pytest.raises(ValueError, match="Did you mean 'depth'"):
        experiment.export_pareto_front('dept')


@pytest.mark.parametrize('is_objective', [False, True])
def test_what_is_approximate_about_times_is_said_once_if_they_count(make_config, capsys, is_objective):
    searcher = strategy.GridSearch(objectives={'step_time': 'minimize'} if is_objective else None)
    config = make_config(profiler=MemoryProfiler(torch.empty(4, 2), gpu='RTX 4070'))
    config.measures = {'latency': Latency(torch.empty(1, 2), gpu='T4')}
    config.limits = {'latency': '1s'}
    RetiariiExperiment(Sized([1, 2]), FunctionalEvaluator(lambda model_cls: 1), strategy=searcher).run(config)
    printed = capsys.readouterr()
    assert printed.err.count('step_time is approximate: no RTX 4070 was timed') == is_objective
    assert ('step_time=' in printed.out) == is_objective
    assert re.search(r'latency=[\d.]+ us', printed.out)


def test_a_front_over_an_entry_of_the_result(make_config):
    def train(model_cls):
        size = current_trial().sample['size']
        return {'default': size, 'latency': abs(size - 4)}

    (experiment := search(train)).run(make_config())
    assert experiment.export_pareto_front('latency') == [{'size': 4}, {'size': 5}, {'size': 6}]


def test_a_candidate_over_a_cost_limit_is_not_built_for_a_measure(make_config):
    config = make_config(profiler=PROFILER, measures={'depth': negative_size}, limits={'params': ('5', '1K')})
    (experiment := search(space=Sized([1, 2, 10**10]))).run(config)
    assert [trial.measures for trial in experiment.trials] == [{}, {'depth': -2}, {}]


@pytest.mark.parametrize(
    'measure', [lambda model: model(torch.ones(7)), lambda model: float('nan'), lambda model: None]
)
def test_a_measure_that_fails_makes_the_cost_unknown(make_config, measure):
    (experiment := search(space=Sized([1]))).run(make_config(measures={'m': measure}, limits={'m': 1}))
    assert statuses(experiment) == ['rejected'] and 'unknown_cost' in experiment.trials[0].details
    experiment.resume(experiment.directory, make_config(measures={'m': measure}, params_limit=10))
    assert statuses(experiment) == ['succeeded']


class Clock:
    """A measure that times something, and so says when it ran."""

    device = 'cpu'

    def __call__(self, model):
        return time.time()


def test_nothing_trains_while_a_measure_times_a_candidate(make_config):
    experiment = search(lambda model_cls: time.sleep(0.05 * current_trial().id) or 1)
    experiment.run(make_config('local', measures={'at': Clock()}, trial_concurrency=2))
    trials = experiment.trials
    assert statuses(experiment) == ['succeeded'] * 6
    assert not any(other.started < trial.measures['at'] < other.finished for trial in trials for other in trials)


@pytest.mark.parametrize(
    ('limits', 'message'),
    [
        ({'m': (2, 1)}, 'above its high end'),
        ({'m': (1, 2, 3)}, r'\(low, high\)'),
        ({'m': 'soon'}, "'5ms', '5MB' or '5M'"),
        ({'step_time': '5MB'}, "such as '5ms', not"),
        (5, 'dict'),
    ],
)
def test_a_bad_limit_is_refused_when_it_is_set(limits, message):
    with pytest.raises(ValueError, match=message):
        RetiariiExeConfig(limits=limits)


def test_a_limit_on_nothing_known_is_refused_before_the_run(make_config):
    config = make_config(measures={'latency': negative_size})
    config.limits['latancy'] = '5ms'
    with pytest.raises(ValueError, match="Did you mean 'latency'"):
        search().run(config)


def test_a_limit_on_a_time_in_another_unit_does_not_pass_unnoticed(make_config):
    measures = {'latency': Latency(torch.empty(1, 2), gpu='V100')}
    with pytest.raises(ValueError, match="'latency' is a time, so its limit is such as '5ms', not '5M'"):
        search().run(make_config(measures=measures, limits={'latency': (None, '5M')}))
    with pytest.warns(UserWarning, match="is in seconds. Write '5ms' or '5s'"):
        search().run(make_config(measures=measures, limits={'latency': 5}, max_trial_number=1))


@pytest.mark.filterwarnings('error:Converting a tensor')
def test_a_measure_may_be_a_tensor_with_a_gradient(make_config):
    measures = {'inputs': lambda model: (0 * model.layer.weight + 1).sum(1).mean()}
    (experiment := search()).run(make_config(measures=measures, max_trial_number=1))
    assert experiment.trials[0].measures == {'inputs': 2}


def test_a_bound_with_a_unit_may_be_zero_or_negative():
    limits = Limits.parse({'latency': ('0ms', '5ms'), 'params': ('0', '1K'), 'slack': ('-2K', '-5ms')})
    assert limits.lower == {'latency': 0, 'params': 0, 'slack': -2000}
    assert limits.upper == {'latency': 0.005, 'params': 1000, 'slack': -0.005}


def test_parameters_are_an_objective_without_a_profiler(make_config):
    searcher = strategy.GridSearch(objectives={'params': 'minimize'})
    (experiment := search(lambda model_cls: 1, Sized([2, 1]), searcher)).run(make_config())
    assert experiment.export_pareto_front() == [{'size': 1}]


def test_a_resume_under_the_same_limits_says_nothing_of_them(make_config, capsys):
    config = make_config(measures={'latency': Latency(torch.empty(4, 2), gpu='T4')}, params_limit=3)
    (experiment := search(space=Sized([1, 2]))).run(config)
    experiment.resume(experiment.directory)
    assert statuses(experiment) == ['succeeded', 'rejected'] and 'limits' not in capsys.readouterr().err


def test_a_measure_takes_no_limit_that_could_mean_two_things():
    for text, meanings in {'7B': 'billions or bytes', '300m': 'millions or minutes'}.items():
        with pytest.raises(ValueError, match=meanings):
            Limits.parse({'active': (text, None)})
    limits = Limits.parse({'params': '7B', 'active': '7G', 'export': '5min', 'size': ('0B', '5MB')})
    assert limits.upper == {'params': 7e9, 'active': 7e9, 'export': 300, 'size': 5e6}


def test_a_value_just_over_its_limit_does_not_read_as_the_limit():
    limits = Limits.parse({'params': '5M', 'ratio': 1})
    assert limits.refusal({'params': 5_000_010}) == 'It has 5,000,010 parameters, over the params limit of 5,000,000.'
    assert limits.refusal({'ratio': 1.00001}) == 'Its ratio is 1.00001, over the ratio limit of 1.'
