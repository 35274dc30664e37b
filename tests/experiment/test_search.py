"""The loop, through the inline engine."""

import math
import random
import sqlite3
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    InvalidMutation,
    RetiariiExperiment,
    SampleError,
    current_trial,
    model_wrapper,
    report_final_result,
    report_intermediate_result,
    save_weights,
    strategy,
)
from retiarii_py.mutators import replay
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.store.store import Store
from tests.experiment.parts import Sized, search, size_of, statuses
from tests.space.spaces import Net, build, shapes, space_of


def test_a_run_is_one_folder_that_loads_as_it_ran(make_config, tmp_path, capsys):
    def train(model_cls):
        print('training', size_of(model_cls))
        report_intermediate_result(0.5)
        report_intermediate_result(torch.tensor(1.5))
        report_final_result({'default': np.float32(size_of(model_cls)), 'note': 'text'})

    (experiment := search(train)).run(make_config(max_trial_number=3))
    assert list((tmp_path / 'runs').iterdir()) == [experiment.directory]
    trial = experiment.trials[1]
    assert (trial.id, trial.status, trial.sample, trial.metric, trial.cost) == (2, 'succeeded', {'size': 2}, 2, None)
    assert (trial.intermediate_metrics, trial.metrics) == ([0.5, 1.5], {'default': 2, 'note': 'text'})
    assert (trial.directory / 'trial.log').read_text() == 'training 2\n'
    loaded = RetiariiExperiment.load(experiment.directory)
    assert loaded.trials == experiment.trials
    assert loaded.export_top_models(2) == [{'size': 3}, {'size': 2}]
    output = capsys.readouterr().out
    assert '[3/3] trial 3 succeeded: 3' in output and 'Best trials' in output and '\x1b' not in output


def test_a_space_smaller_than_the_budget_ends_and_says_so(make_config, capsys):
    (experiment := search(searcher=strategy.Random())).run(make_config(max_trial_number=50))
    assert sorted(trial.metric for trial in experiment.trials) == [1, 2, 3, 4, 5, 6]
    assert 'exhausted' in capsys.readouterr().out


@pytest.mark.parametrize('searcher', [strategy.Random, strategy.GridSearch])
def test_a_space_of_ten_to_the_thirty_starts_at_once(make_config, searcher):
    @model_wrapper
    class Huge(nn.Module):
        def __init__(self):
            super().__init__()
            self.digits = [nn.ValueChoice(range(10)) for _ in range(30)]

    experiment = search(lambda model_cls: sum(model_cls().digits), Huge(), searcher())
    experiment.run(make_config(max_trial_number=3))
    assert [trial.metric for trial in experiment.trials] == [sum(trial.sample.values()) for trial in experiment.trials]
    assert len(experiment.trials) == 3


def test_one_seed_gives_one_run_and_leaves_the_caller_s_generators(make_config):
    def noisy(model_cls):
        return model_cls().layer.weight.sum().item() + random.random() + np.random.rand()

    def results(seed):
        (experiment := search(noisy, searcher=strategy.Random(seed=seed))).run(make_config(max_trial_number=4))
        return [(trial.sample, trial.metric) for trial in experiment.trials]

    state = random.getstate()
    assert results(1) == results(1) != results(2)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ('result', 'cause'),
    [(None, 'reported no result'), (math.nan, 'NaN'), ('0.9', "not '0.9'"), ({'loss': 1}, "'default' key")],
)
def test_a_useless_result_fails_its_trial_alone(make_config, capsys, result, cause):
    experiment = search(lambda model_cls: result if size_of(model_cls) == 1 else 1.0)
    experiment.run(make_config(max_trial_number=2))
    assert statuses(experiment) == ['failed', 'succeeded']
    assert cause in experiment.trials[0].error and cause in capsys.readouterr().err


def test_a_run_whose_first_trials_all_fail_stops_and_shows_the_error(make_config, capsys):
    (experiment := search(lambda model_cls: {}['missing'], Sized(range(1, 99)))).run(make_config(max_trial_number=50))
    assert statuses(experiment) == ['failed'] * 10
    assert "{}['missing']" in capsys.readouterr().err.partition('all failed')[2]
    with pytest.warns(UserWarning, match='No trial'):
        assert experiment.export_top_models() == []


def test_invalid_and_filtered_candidates_cost_no_budget(make_config):
    def train(model_cls):
        if size_of(model_cls) == 2:
            raise InvalidMutation('two is no size')
        return 1

    searcher = strategy.GridSearch(model_filter=lambda model: model.sample['size'] != 1)
    (experiment := search(train, searcher=searcher)).run(make_config(max_trial_number=2))
    assert statuses(experiment) == ['rejected', 'rejected', 'succeeded', 'succeeded']


def test_the_direction_is_set_once(make_config):
    (experiment := search(searcher=strategy.GridSearch(optimize_mode='minimize'))).run(make_config())
    assert RetiariiExperiment.load(experiment.directory).export_top_models() == [{'size': 1}]
    assert experiment.export_top_models(optimize_mode='maximize') == [{'size': 6}]


def test_a_child_s_history_runs_through_its_ancestors(make_config):
    def parameters(model_cls):
        return sum(each.numel() for each in model_cls().parameters())

    experiment = search(parameters, Net(), strategy.RegularizedEvolution(population_size=3, sample_size=2, seed=0))
    experiment.run(make_config(max_trial_number=15))
    trials = {trial.id: trial for trial in RetiariiExperiment.load(experiment.directory).trials}
    children = [trial for trial in trials.values() if trial.parent_id]
    assert any(trials[child.parent_id].parent_id for child in children)
    for child in children:
        inherited = trials[child.parent_id].history
        assert child.history[: len(inherited)] == inherited and len(child.history) > len(inherited)
        *_, last = replay(Net(), child.history)
        assert last.sample == child.sample and shapes(last.build()) == shapes(build(Net, child.sample))


def test_enqueued_samples_come_first_and_once(make_config):
    experiment = search()
    for _ in range(2):
        experiment.enqueue({'size': 2, 'unused': 0})
    with pytest.raises(SampleError, match="7 is not a candidate of 'size'"):
        experiment.enqueue({'size': 7})
    experiment.run(make_config(max_trial_number=3))
    assert [trial.sample for trial in experiment.trials] == [{'size': 2}, {'size': 1}, {'size': 3}]


def test_a_rule_prunes_with_the_last_intermediate_result(make_config):
    def train(model_cls):
        for _ in range(3):
            report_intermediate_result(-size_of(model_cls))
        return -size_of(model_cls)

    config = make_config(max_trial_number=3, early_stopping=strategy.MedianStop(startup_trials=2))
    (experiment := search(train)).run(config)
    assert statuses(experiment) == ['succeeded', 'succeeded', 'pruned']
    assert (experiment.trials[2].metric, experiment.trials[2].intermediate_metrics) == (-3, [-3])


def test_only_the_best_weights_are_kept_and_come_back_as_modules(make_config):
    def train(model_cls):
        torch.nn.init.constant_((model := model_cls()).layer.bias, 7)
        save_weights(model)
        return -abs(size_of(model_cls) - 3.4)

    (experiment := search(train)).run(make_config(keep_weights=2))
    assert sorted(file.parent.name for file in experiment.directory.rglob('*.pt')) == ['3', '4']
    models = experiment.export_top_models(2, formatter='instance')
    assert [model.layer.bias.tolist() for model in models] == [[7] * 3, [7] * 4]
    with pytest.raises(FileNotFoundError, match='keep_weights'):
        experiment.export_top_models(3, formatter='instance')


def test_retraining_sees_through_a_lucky_seed(make_config):
    def train(model_cls):
        lucky = current_trial().id == 1 and 'retrain' not in current_trial().directory.parts
        return size_of(model_cls) + 10 * lucky + random.random() / 10

    (experiment := search(train)).run(make_config())
    before = experiment.trials
    best, lucky = experiment.retrain(top_k=2, seeds=3)
    assert (best.sample, lucky.sample, len(set(best.metrics))) == ({'size': 6}, {'size': 1}, 3)
    assert (best.mean, best.std) == pytest.approx((np.mean(best.metrics), np.std(best.metrics, ddof=1)))
    assert experiment.trials == before


def test_retraining_tells_equal_values_of_different_types_apart(make_config):
    space = space_of(lambda: nn.Identity(nn.ValueChoice([1, 1.0], label='keep')))()
    (experiment := search(lambda model_cls: len(repr(current_trial().sample['keep'])), space)).run(make_config())
    assert [each.metrics for each in experiment.retrain(seeds=2)] == [[3, 3], [1, 1]]


def test_a_run_can_be_read_and_stopped_while_it_runs(make_config):
    seen = []

    def train(model_cls):
        report_intermediate_result(1)
        trials = RetiariiExperiment.load(current_trial().directory.parent.parent).trials
        seen.append([(trial.status, trial.intermediate_metrics) for trial in trials])
        if len(seen) == 2:
            (thread := threading.Thread(target=experiment.stop)).start()
            thread.join()
        return 1

    (experiment := search(train)).run(make_config())
    assert seen == [[('running', [1])], [('succeeded', [1]), ('running', [1])]]
    assert statuses(experiment) == ['succeeded'] * 2


def test_the_report_of_a_stopped_run_gets_its_graphs(make_config, capsys):
    def train(model_cls):
        experiment.stop()
        return 1

    (experiment := search(train)).run(make_config(profiler=MemoryProfiler(torch.empty(4, 2))), port=0)
    assert 'Follow it at http://' in capsys.readouterr().out

    def stored(name):
        with closing(sqlite3.connect(experiment.directory / 'run.db')) as db:
            return db.execute('SELECT count(*) FROM attachments WHERE name = ?', [name]).fetchone()[0]

    assert (stored('picture'), stored('steps')) == (1, 0)
    experiment.report()
    assert (stored('picture'), stored('steps')) == (1, 1)


def test_the_store_records_the_seed_the_versions_and_the_commit(make_config, tmp_path, monkeypatch):
    git = ['git', '-c', 'user.name=test', '-c', 'user.email=test@example.invalid']
    monkeypatch.chdir(tmp_path)
    subprocess.run([*git, 'init', '-q'], check=True)
    subprocess.run([*git, 'commit', '-q', '--allow-empty', '-m', 'Start'], check=True)
    (experiment := search()).run(make_config(seed=5))
    with Store(experiment.directory) as store:
        assert (store.get('seed'), store.get('versions')['torch']) == (5, torch.__version__)
        assert store.get('git')['commit'] == subprocess.check_output([*git, 'rev-parse', 'HEAD'], text=True).strip()


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ((size_of,), 'FunctionalEvaluator'),
        ((FunctionalEvaluator(size_of), strategy.Random()), 'strategy='),
        ((FunctionalEvaluator(size_of), [], strategy.Random), 'instance of a Strategy'),
    ],
)
def test_misplaced_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        RetiariiExperiment(Sized(), *arguments)
