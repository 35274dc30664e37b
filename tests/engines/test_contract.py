"""What every engine must do. One search per engine has a trial for each behaviour, and is stopped and resumed."""

import ctypes
import errno
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExeConfig,
    RetiariiExperiment,
    StoreError,
    current_trial,
    fixed_arch,
    report_final_result,
    report_intermediate_result,
    resumable,
    save_weights,
    strategy,
)
from tests.engines.parts import Net, is_gone, wait_until

IN_ANY_PROCESS = ['learn', 'raise', 'silent', 'meddle', 'inspect', 'import', 'plateau', 'checkpoint', 'hang']


def act(model_cls, behaviour, shared, outside):
    trial = current_trial()
    match behaviour:
        case 'learn':
            print('on standard output')
            print('on standard error', file=sys.stderr)
            for value in (1, 2, 3):
                report_intermediate_result(value)
            (trial.directory / 'plots').mkdir()
            (trial.directory / 'plots' / 'curve.txt').write_text(os.environ['NNI_OUTPUT_DIR'])
            torch.nn.init.constant_((model := model_cls()).layers[0].weight, 7)
            save_weights(model)
            report_final_result({'default': 100, 'loss': 0.5, 'classes': model_cls.CLASSES})
        case 'raise':
            raise ValueError('the data is missing')
        case 'meddle' | 'inspect':
            clean = torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled() and not shared
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
            shared.append(1)
            return {'default': clean, 'pid': os.getpid(), 'random': torch.rand(1).item()}
        case 'import':
            return importlib.import_module('sibling.values').ANSWER
        case 'plateau':
            for value in (-1, -2, -3):
                report_intermediate_result(value)
            return 0
        case 'checkpoint' if (trial.directory / 'epoch').exists():
            report_intermediate_result(5)
            return float((trial.directory / 'epoch').read_text())
        case 'checkpoint':
            (trial.directory / 'epoch').write_text('4')
            report_intermediate_result(4)
            (outside / 'stop now').touch()
            while True:
                report_intermediate_result(4)
                time.sleep(0.05)
        case 'hang':
            time.sleep(1000)
        case 'crash':
            child = subprocess.Popen(['sleep', '1000'], start_new_session=True)
            (outside / 'child').write_text(str(child.pid))
            print('about to crash')
            ctypes.string_at(0)


class StopBelow(strategy.StoppingRule):
    def should_stop(self, trial_id, step, value):
        return value < -1


@pytest.fixture(scope='module', params=['inline', 'local', 'ray'])
def search(request, tmp_path_factory):
    platform, outside = request.param, tmp_path_factory.mktemp('search')
    (outside / 'code' / 'sibling').mkdir(parents=True)
    (outside / 'code' / 'sibling' / 'values.py').write_text('ANSWER = 42')
    behaviours = IN_ANY_PROCESS + ['crash'] * (platform != 'inline')
    config = RetiariiExeConfig(platform, experiment_working_directory=outside, early_stopping=StopBelow())

    def experiment():
        choice = nn.ValueChoice(behaviours, label='behaviour')
        evaluator = FunctionalEvaluator(act, behaviour=choice, shared=[], outside=outside)
        return RetiariiExperiment(Net(), evaluator, strategy=strategy.GridSearch())

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(outside / 'code')
        if platform == 'ray':
            for _ in range(2):
                request.getfixturevalue('cluster').add_node(num_cpus=1)
            patch.setattr(
                'retiarii_py.engines.ray.engine.TOKEN_FILE', 'unseen'
            )  # as if the nodes had disks of their own
        first, second = experiment(), experiment()
        for behaviour in behaviours:
            first.enqueue({'width': 2, 'behaviour': behaviour})

        def interrupt():
            wait_until((outside / 'stop now').exists)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        first.run(config)
        before = first.trials
        config.trial_concurrency, config.max_trial_duration = 2, 5
        second.resume(first.directory, config)
    trials = {trial.sample['behaviour']: trial for trial in second.trials}
    assert len(second.trials) == len(behaviours)
    return SimpleNamespace(platform=platform, experiment=second, trials=trials, before=before, outside=outside)


def test_results_and_curves_are_stored(search):
    trial = search.trials['learn']
    assert (trial.status, trial.metric, trial.metrics['loss']) == ('succeeded', 100, 0.5)
    assert trial.intermediate_metrics == [1, 2, 3]


def test_model_cls_has_the_attributes_of_the_users_class(search):
    assert search.trials['learn'].metrics['classes'] == 3


def test_logs_files_and_weights_end_up_in_the_trials_folder(search):
    directory = search.trials['learn'].directory
    assert (directory / 'trial.log').read_text() == 'on standard output\non standard error\n'
    written_in = (directory / 'plots' / 'curve.txt').read_text()
    assert (written_in == str(directory)) == (search.platform != 'ray')
    [best] = search.experiment.export_top_models(formatter='instance')
    assert best.layers[0].weight.eq(7).all()


def test_a_failure_has_its_cause(search):
    raised, silent = search.trials['raise'], search.trials['silent']
    assert raised.status == silent.status == 'failed'
    assert "raise ValueError('the data is missing')" in raised.error and 'reported no result' in silent.error


def test_no_trial_passes_state_on(search):
    first, second = search.trials['meddle'], search.trials['inspect']
    assert (first.metrics['pid'] == second.metrics['pid']) == (search.platform == 'inline')
    assert first.metrics['random'] != second.metrics['random']
    assert first.metric == second.metric == 1


def test_a_module_that_only_the_trial_imports_is_found(search):
    assert search.trials['import'].metric == 42


def test_a_rule_stops_a_trial_at_once(search):
    trial = search.trials['plateau']
    assert (trial.status, trial.intermediate_metrics) == ('pruned', [-1, -2])


def test_an_interrupted_trial_finds_its_files_again(search):
    trial = search.trials['checkpoint']
    assert search.before[trial.id - 1].status == 'running'
    assert (trial.metric, trial.intermediate_metrics) == (4, [5])
    assert search.before[: trial.id - 1] == search.experiment.trials[: trial.id - 1]


def test_a_hung_trial_is_ended(search):
    assert 'ran past max_trial_duration (5 s)' in search.trials['hang'].error


def test_a_crash_fails_one_trial_and_leaves_no_child(search):
    if search.platform == 'inline':
        pytest.skip('an inline trial shares the process of its search')
    error = search.trials['crash'].error
    assert 'about to crash' in error and 'killed by SIGSEGV' in error
    assert is_gone(int((search.outside / 'child').read_text()))


@pytest.mark.parametrize('platform', ['inline', 'local', 'ray'])
def test_a_full_disk_ends_the_run_and_spares_the_trial(platform, make_config, request, tmp_path):
    def train(model_cls):
        if not (tmp_path / 'room').exists():
            raise RuntimeError('the checkpoint failed') from OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return 1

    if platform == 'ray':
        request.getfixturevalue('cluster').add_node(num_cpus=1)
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(train), strategy=strategy.GridSearch())
    with pytest.raises(StoreError, match='Trial 1 could not write its files.*quota'):
        experiment.run(make_config(platform))
    (tmp_path / 'room').touch()
    experiment.resume(experiment.directory, make_config('inline'))
    assert [trial.status for trial in experiment.trials] == ['succeeded']


def test_a_keyboard_interrupt_ends_an_inline_search_and_spares_its_trial(make_config):
    def interrupted(model_cls):
        raise KeyboardInterrupt

    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(interrupted), strategy=strategy.GridSearch())
    with pytest.raises(KeyboardInterrupt):
        experiment.run(make_config('inline'))
    assert [trial.status for trial in experiment.trials] == ['running']


def walk(model_cls, rate):
    """A seeded random walk of the weights, whose results grow with `rate`."""
    torch.manual_seed(0)
    model = model_cls()
    for step in resumable(range(1, 5), model):
        model.layers[0].weight.data += torch.rand(1)
        report_intermediate_result(rate * step)
    return {'default': rate * step, 'weight': model.layers[0].weight[0, 0].item()}


def test_a_paused_trial_ends_as_one_that_ran_through(search, make_config, monkeypatch):
    monkeypatch.setattr('retiarii_py.strategy.pause_clock._FREE_SECONDS', 1e9)
    if search.platform == 'ray':
        monkeypatch.setattr('retiarii_py.engines.ray.engine.TOKEN_FILE', 'unseen')
    evaluator = FunctionalEvaluator(walk, rate=nn.ValueChoice([1, 2, 3], label='rate'))
    experiment = RetiariiExperiment(Net(), evaluator, strategy=strategy.FreezeThaw(max_steps=4))
    for rate in (2, 1, 3):  # the second lags, and so shows that trials can be paused
        experiment.enqueue({'width': 2, 'rate': rate})
    experiment.run(make_config(search.platform, max_trial_number=4))
    resumed = [trial for trial in experiment.trials if trial.status == 'succeeded' and 'pauses' in trial.details]
    assert resumed
    for trial in resumed:
        rate = trial.sample['rate']
        assert trial.intermediate_metrics == [rate, 2 * rate, 3 * rate, 4 * rate]
        with fixed_arch(trial.sample):
            assert trial.metrics['weight'] == walk(Net, rate)['weight']
