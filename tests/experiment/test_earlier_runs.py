"""`learn_from`, tables of trials, and deep lineages."""

import pickle
import shutil

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import current_trial, report_intermediate_result, resumable, save_weights, strategy
from retiarii_py.profiler import Latency
from retiarii_py.store.history import continued
from tests.experiment.parts import Sized, search, size_of
from tests.space.spaces import space_of


class Steered(strategy.GridSearch):
    def reset(self):
        super().reset()
        self.heard = []

    def steer(self, results, related):
        self.heard.append((results, related))


def train(model_cls):
    save_weights(model_cls())
    return size_of(model_cls)


@pytest.fixture
def earlier(make_config):
    (experiment := search(train, Sized([1, 2, 9]))).run(make_config())
    return experiment


def origins(experiment):
    return [(trial.metric, trial.details.get('origin', {}).get('trial')) for trial in experiment.trials]


def test_what_fits_counts_outside_the_budget_and_the_rest_is_reported(make_config, earlier, capsys):
    experiment = search(train, Sized([2, 1, 3, 4]))
    experiment.learn_from(earlier.directory)
    experiment.run(make_config(max_trial_number=1))
    assert origins(experiment) == [(1, 1), (2, 2), (3, None)]
    assert '1 trials of' in (warning := capsys.readouterr().err) and '9' in warning.splitlines()[1]
    copied = experiment.export_top_models(2, formatter='instance')[1]
    assert copied.layer.weight.equal(earlier.export_top_models(2, formatter='instance')[1].layer.weight)
    experiment.resume(experiment.directory, make_config(max_trial_number=2))
    assert origins(experiment)[2:] == [(3, None), (4, None)]


def test_a_new_label_takes_its_first_candidate_and_only_steers(make_config, earlier):
    def rated(model_cls, lr):
        return lr

    def widened():
        return search(rated, Sized([1, 2]), Steered(), lr=nn.ValueChoice([0.1, 0.2], label='lr'))

    (experiment := widened()).learn_from(earlier.directory)
    experiment.run(make_config(max_trial_number=1))
    shutil.rmtree(earlier.directory)
    (resumed := widened()).resume(experiment.directory)
    assert origins(resumed) == [(0.1, None)]
    assert resumed.strategy.heard == [([({'size': 1, 'lr': 0.1}, 1), ({'size': 2, 'lr': 0.1}, 2)], False)]


def test_results_of_another_task_only_steer(make_config, earlier):
    (experiment := search(train, Sized([1, 2]), Steered())).learn_from(earlier.directory, related=True)
    experiment.run(make_config())
    assert origins(experiment) == [(1, None), (2, None)]
    assert experiment.strategy.heard == [([({'size': 1}, 1), ({'size': 2}, 2)], True)]


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_earlier_trials_are_scored_for_new_limits_and_measures(make_config, earlier, platform):
    (experiment := search(train, Sized([1, 2, 9]), Steered())).learn_from(earlier.directory)
    measures = {'rows': lambda model: model.layer.out_features}
    experiment.run(make_config(platform, params_limit=6, measures=measures))
    assert origins(experiment) == [(1, 1), (2, 2), (None, None)]
    assert experiment.export_pareto_front('rows') == [{'size': 1}, {'size': 2}]
    assert experiment.strategy.heard == [([({'size': 9}, 9)], False)]


def test_a_latency_on_another_gpu_is_not_taken_for_this_one(make_config, capsys):
    def config(gpu):
        return make_config(measures={'latency': Latency(torch.empty(10**7, 2), gpu=gpu)})

    (first := search(space=Sized([1]))).run(config('T4'))
    (second := search(space=Sized([1]))).learn_from(first)
    second.run(config('H100'))
    assert origins(second) == [(1, 1)]
    assert second.trials[0].measures['latency'] < first.trials[0].measures['latency']
    first.resume(first.directory, config('H100'))
    assert 'on T4 in fp32, and is now taken with inputs (10000000, 2) on H100' in capsys.readouterr().err


def test_what_the_model_filter_refuses_is_not_exported(make_config, earlier):
    searcher = Steered(model_filter=lambda model: model.sample['size'] < 9)
    (experiment := search(train, Sized([1, 2, 9]), searcher)).learn_from(earlier.directory)
    experiment.run(make_config())
    assert experiment.export_top_models() == [{'size': 2}] and searcher.heard == [([({'size': 9}, 9)], False)]


def test_a_paused_trial_steers_as_no_better_than_the_finished(make_config):
    def stepwise(model_cls):
        for step in resumable(range(3)):
            report_intermediate_result(step + 10 * size_of(model_cls))
        return 2 + 10 * size_of(model_cls)

    (first := search(stepwise, Sized([1, 2]), strategy.FreezeThaw(3))).enqueue({'size': 1})
    first.enqueue({'size': 2})
    first.run(make_config(max_total_steps=4))
    assert [trial.status for trial in first.trials] == ['succeeded', 'paused']
    (second := search(stepwise, Sized([1, 2]), Steered())).learn_from(first.directory)
    second.run(make_config(max_total_steps=1))
    assert second.strategy.heard == [([({'size': 2}, 12)], False)]


def test_a_candidate_inserted_into_a_list_does_not_take_another_s_result(make_config):
    def space(*kernels):
        layers = [nn.Conv1d(1, 1, kernel) if kernel else nn.ReLU() for kernel in kernels]
        return space_of(lambda: nn.Sequential(nn.LayerChoice(layers, label='op')))()

    def kernel_of(model_cls):
        return sum(parameter.shape[-1] for parameter in model_cls().parameters() if parameter.dim() == 3)

    (first := search(kernel_of, space(3, 5, 0))).run(make_config())
    (second := search(kernel_of, space(7, 0, 5, 3))).learn_from(first.directory)
    second.run(make_config())
    assert [(int(trial.sample['op']), trial.metric) for trial in second.trials] == [(3, 3), (2, 5), (1, 0), (0, 7)]
    (third := search(kernel_of, space(5, 7, 0))).learn_from(first.directory)
    third.run(make_config())
    assert [(int(trial.sample['op']), trial.metric) for trial in third.trials] == [(0, 5), (2, 0), (1, 7)]


def test_values_that_print_alike_do_not_take_each_other_s_results(make_config, capsys):
    def calling(*functions):
        return search(lambda model_cls, get: get(), Sized([1]), get=nn.ValueChoice(functions, label='get'))

    (first := calling(lambda: 1, lambda: 2)).run(make_config())
    (second := calling(lambda: 9, lambda: 1, lambda: 2)).learn_from(first.directory)
    second.run(make_config())
    assert [trial.metric for trial in second.trials] == [9, 1, 2] and 'several print as' in capsys.readouterr().err


def test_the_other_direction_is_refused(earlier):
    with pytest.raises(ValueError, match='related=True'):
        search(searcher=strategy.Random(optimize_mode='minimize')).learn_from(earlier.directory)
    with pytest.raises(RuntimeError, match='has not run yet'):
        search().learn_from(search())
    with pytest.raises(ValueError, match=r'directory: .* is not a path'):
        search().learn_from([earlier.directory])


def test_a_dataframe_has_a_column_for_every_name(make_config):
    pytest.importorskip('pandas')

    def entries(model_cls):
        return {'default': current_trial().id, 'recall': 0.5, 'size': -1}

    (experiment := search(entries, Sized([1, 2]))).run(make_config(params_limit=3, measures={'one': lambda model: 1}))
    table = experiment.to_dataframe()
    assert list(table['status']) == ['succeeded', 'rejected'] and list(table['sample.size']) == [1, 2]
    assert list(table.loc[0, ['id', 'metric', 'recall', 'metrics.size', 'params', 'one']]) == [1, 1, 0.5, -1, 3, 1]


def test_a_shared_history_reads_like_the_list_that_it_stands_for():
    history, expected = [], []
    for number in range(3000):
        own = [number] * (number % 3)
        history, expected = continued(history, own), expected + own
    assert not isinstance(history, list) and history == expected == pickle.loads(pickle.dumps(history))
    for index in (0, -1, 777, slice(-5, None), slice(400, 900, 7), slice(None, None, -1), slice(9, 2)):
        assert history[index] == expected[index]


def test_a_run_that_was_ranked_by_an_entry_steers_by_it(make_config):
    by_loss = strategy.GridSearch(objectives={'loss': 'minimize'})
    (first := search(lambda model_cls: {'loss': size_of(model_cls)}, Sized([1, 2]), by_loss)).run(make_config())
    (second := search(train, Sized([1, 2]), Steered())).learn_from(first.directory, related=True)
    second.run(make_config(max_trial_number=1))
    assert second.strategy.heard == [([({'size': 1}, -1), ({'size': 2}, -2)], True)]
