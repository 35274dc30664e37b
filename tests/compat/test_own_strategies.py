"""Strategies of NNI 2 that submit models from their own `run`."""

import dataclasses
import os
import signal
import threading
import time

import pytest

from retiarii_py import FunctionalEvaluator, RetiariiExeConfig, model_wrapper, nn, report_intermediate_result, strategy
from retiarii_py.compat import execution as nni
from retiarii_py.compat.experiment import RetiariiExperiment
from retiarii_py.compat.helpers import BaseStrategy
from retiarii_py.compat.strategy_utils import dry_run_for_search_space, get_targeted_model
from retiarii_py.engines.inline import InlineEngine
from retiarii_py.experiment import services
from retiarii_py.mutators import ModelStatus
from retiarii_py.store.store import Store


@model_wrapper
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, nn.ValueChoice([1, 2, 3, 4], label='width'))


def evaluate(model_cls):
    width = model_cls().layer.out_features
    report_intermediate_result(0.5)
    assert width != 3
    return width


class Own(BaseStrategy):
    """Its `run` calls `steps` with a function from a width to a model."""

    def __init__(self, steps):
        self.steps = steps
        self.optimize_mode = 'minimize'

    def run(self, base_model, applied_mutators):
        (draw,) = dry_run_for_search_space(base_model, applied_mutators)
        self.result = self.steps(lambda width: get_targeted_model(base_model, applied_mutators, {draw: width}))


def experiment(steps):
    return RetiariiExperiment(Net(), FunctionalEvaluator(evaluate), [], Own(steps))


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Trials run in the loop's thread, since workers take seconds to start."""
    monkeypatch.setattr(services, 'engine_class', lambda config: InlineEngine)
    monkeypatch.setattr(nni, '_PATIENCE', 0.05)
    yield RetiariiExeConfig(experiment_working_directory=tmp_path, max_trial_number=4)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith('retiarii-search')]


def test_models_get_their_results_and_a_rejected_one_uses_no_budget(config):
    def steps(model):
        assert nni.query_available_resources() == 1
        nni.submit_models(*map(model, (4, 3, 2, 1, 2)))
        nni.wait_models(*nni.list_models())
        return nni.budget_exhausted(), nni.query_available_resources()

    exp = experiment(steps)
    exp.strategy.model_filter = lambda model: model.sample['width'] != 4
    exp.run(config)
    assert exp.strategy.result == (True, 0)
    assert [trial.status for trial in exp.trials] == ['rejected', 'failed', *['succeeded'] * 3]
    assert [(model.status.name, model.metric, model.intermediate_metrics) for model in nni.list_models()] == [
        ('Failed', None, []),
        ('Failed', None, [0.5]),
        *[('Trained', width, [0.5]) for width in (2, 1, 2)],
    ]
    assert exp.export_top_models() == [{'width': 1}]


def test_what_was_submitted_is_trained_after_run_returns(config):
    exp = experiment(lambda model: nni.submit_models(model(1), model(2)))
    exp.run(config)
    assert [trial.metric for trial in exp.trials] == [1, 2]
    assert RetiariiExperiment.load(exp.directory).export_top_models() == [{'width': 1}]


def poll(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.parametrize(
    'wait',
    [
        nni.wait_models,
        lambda model: poll(lambda: nni.is_stopped_exec(model)),
        lambda model: poll(lambda: model.metric),
        lambda model: poll(nni.query_available_resources),
        lambda model: poll(lambda: nni.submit_models(model.fork())),
    ],
)
def test_a_strategy_that_ignores_the_budget_is_ended(config, wait):
    def steps(model):
        nni.submit_models(*map(model, [1] * 5))
        wait(nni.list_models()[-1])
        pytest.fail('The fifth model is beyond the budget.')

    exp = experiment(steps)
    exp.run(config)
    assert len(exp.trials) == 4


def test_a_strategy_that_sees_the_end_finishes_its_work(config):
    def steps(model):
        nni.submit_models(*map(model, [1] * 5))
        poll(nni.budget_exhausted)
        nni.wait_models(*nni.list_models())
        return [model.status for model in nni.list_models()]

    exp = experiment(steps)
    exp.run(config)
    assert exp.strategy.result == [*[ModelStatus.Trained] * 4, ModelStatus.Failed]


def test_an_error_in_run_is_raised_and_results_are_kept(config):
    def steps(model):
        nni.submit_models(model(2))
        nni.wait_models(*nni.list_models())
        raise KeyError('mine')

    exp = experiment(steps)
    with pytest.raises(KeyError, match='mine'):
        exp.run(config)
    assert exp.export_top_models() == [{'width': 2}]


def test_ctrl_c_ends_a_sleeping_strategy(config, capsys):
    def steps(model):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)

    exp = experiment(steps)
    exp.run(config)
    assert 'Interrupted by Ctrl-C' in ''.join(capsys.readouterr())


@pytest.mark.parametrize('claims_at_once', [True, False])
def test_a_resumed_strategy_gets_stored_results_and_trains_only_the_rest(config, claims_at_once):
    def steps(model):
        for width in 1, 3, 2, 1:
            if not claims_at_once:
                poll(nni.query_available_resources)
            nni.submit_models(model(width))
        nni.wait_models(*nni.list_models())
        return [model.metric for model in nni.list_models()]

    exp = experiment(steps)
    config.max_trial_number = 3
    exp.run(config)
    with Store.take(exp.directory) as store:  # as if the process had been killed during the third trial
        store.put(dataclasses.replace(store.trials()[-1], status='running', metric=None))
        store.commit()
    config.max_trial_number = 9
    exp.resume(exp.directory, config)
    assert exp.strategy.result == [trial.metric for trial in exp.trials] == [1, None, 2, 1]

    RetiariiExperiment(Net(), FunctionalEvaluator(evaluate), [], strategy.GridSearch()).resume(exp.directory)
    with pytest.raises(RuntimeError, match='of its own'):
        nni.submit_models(None)
    listed = [(model.model_id, model.decided['width'], model.status.name, model.metric) for model in nni.list_models()]
    assert listed[:3] == [(1, 1, 'Trained', 1), (2, 3, 'Failed', None), (3, 2, 'Trained', 2)]


def test_the_run_and_export_of_a_built_in_strategys_subclass_are_used(config):
    class Exporting(strategy.Random):
        def run(self, base_model, applied_mutators):
            self.labels = [mutator.label for mutator in applied_mutators]

        def export_top_models(self, top_k):
            return self.labels * top_k

    exp = RetiariiExperiment(Net(), FunctionalEvaluator(evaluate), [], Exporting())
    exp.run(config)
    assert (exp.trials, exp.export_top_models(2)) == ([], ['width', 'width'])


@pytest.mark.parametrize('arguments', [('inline',), ('local', 'oneshot')])
def test_where_run_cannot_work_it_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=r'Own\.run\(\)'):
        experiment(print).run(RetiariiExeConfig(*arguments))


def test_learning_from_another_run_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r'Own\.run\(\) .* cannot learn'):
        experiment(print).learn_from(tmp_path)
