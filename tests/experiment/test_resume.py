"""Nothing is lost: real drivers, real signals."""

import os
import shutil
import signal
import time

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    RetiariiExperiment,
    SpaceError,
    StoreError,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    strategy,
)
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.store.store import Store
from tests.experiment.parts import Sized, is_running, search, statuses, wait_for
from tests.space.spaces import space_of

# Trial 3 leaves a checkpoint, starts a child in a session of its own, and hangs. The second time it finishes.
SCRIPT = """
    import os, subprocess, sys, time
    from pathlib import Path
    from retiarii_py import *
    from tests.experiment.parts import Sized, search

    def train(model_cls):
        trial = current_trial()
        with open('started', 'a') as file:
            print(trial.id, file=file)
        report_intermediate_result(trial.id)
        if trial.id == 3 and not (checkpoint := trial.directory / 'checkpoint').exists():
            checkpoint.touch()
            child = subprocess.Popen(['sleep', '1000'], start_new_session=True) if sys.argv[1] == 'local' else None
            Path('pids.partial').write_text(f'{os.getpid()} {child.pid}' if child else '')
            os.rename('pids.partial', 'pids')
            time.sleep(1000)
        return model_cls().layer.out_features

    experiment = search(train, searcher=strategy.Random(seed=0))
    if runs := list(Path('retiarii-runs').glob('*')):
        experiment.resume(runs[0])
    else:
        experiment.run(RetiariiExeConfig(sys.argv[1], max_trial_number=5))
"""


@pytest.mark.parametrize(
    ('platform', 'number', 'code'),
    [
        ('local', signal.SIGKILL, -signal.SIGKILL),
        ('local', signal.SIGINT, 0),
        ('local', signal.SIGTERM, 128 + signal.SIGTERM),
        ('inline', signal.SIGINT, 0),
    ],
)
def test_a_signalled_driver_leaves_no_process_and_resumes(scripts, tmp_path, platform, number, code):
    driver = scripts.start(scripts.write(SCRIPT), platform)
    wait_for((tmp_path / 'pids').exists)
    (directory,) = (tmp_path / 'retiarii-runs').iterdir()
    before = wait_for(lambda: (trials := RetiariiExperiment.load(directory).trials)[2].intermediate_metrics and trials)
    with pytest.raises(StoreError, match=f'process {driver.pid} .* already running'):
        search().resume(directory)

    driver.send_signal(number)
    output, _ = driver.communicate(timeout=60)
    assert driver.returncode == code and 'Traceback' not in output
    assert number == signal.SIGKILL or f'resume({str(directory)!r})' in output
    wait_for(lambda: not any(is_running(int(pid)) for pid in (tmp_path / 'pids').read_text().split()))

    scripts.run(SCRIPT, platform)
    after = RetiariiExperiment.load(directory).trials
    assert after[:2] == before[:2] and after[2].sample == before[2].sample
    assert [(trial.status, trial.intermediate_metrics) for trial in after] == [('succeeded', [n]) for n in range(1, 6)]
    assert len({trial.metric for trial in after}) == 5
    assert (tmp_path / 'started').read_text().split() == list('123345')


def test_a_larger_budget_extends_a_finished_run(make_config):
    (first := search(searcher=strategy.Random(seed=0))).run(make_config(max_trial_number=2))
    before = first.trials
    (second := search(searcher=strategy.Random(seed=0))).resume(first.directory)
    assert second.trials == before
    second.resume(first.directory, make_config(max_trial_number=5))
    assert second.trials[:2] == before and len({trial.metric for trial in second.trials}) == 5


def test_a_resume_without_a_config_keeps_the_profiler_and_the_limits(make_config):
    def train(model_cls):
        first.stop()
        return 1

    profiler = MemoryProfiler(torch.empty(4, 2), loss=lambda output: output.sum())
    (first := search(train)).run(make_config(profiler=profiler, cost_filter=lambda cost: cost.params < 10))
    (second := search()).resume(first.directory)
    assert statuses(second) == ['succeeded'] * 3 + ['rejected'] * 3
    (first.directory / 'config.pickle').write_bytes(b'')
    with pytest.raises(StoreError, match=r'resume\(directory, config\)'):
        search().resume(first.directory)


@pytest.mark.parametrize('platform', ['local', 'inline'])
def test_the_time_limit_cuts_a_trial_short_and_a_resume_runs_it_again(make_config, platform):
    def train(model_cls):
        report_intermediate_result(0.25)
        time.sleep(1000)

    (first := search(train)).run(make_config(platform, max_experiment_duration='3s'))
    assert statuses(first) == ['pruned'] and 'max_experiment_duration' in first.trials[0].error
    (second := search()).resume(first.directory, make_config(max_trial_number=1))
    assert [(each.status, each.error, each.intermediate_metrics) for each in second.trials] == [('succeeded', None, [])]


def linear(sizes=(1, 2), label='size', activation=nn.ReLU):
    return space_of(
        lambda: nn.Sequential(
            nn.Linear(2, nn.ValueChoice(sizes, label=label)), nn.LayerChoice([activation(), nn.Tanh()], label='act')
        )
    )()


@pytest.mark.parametrize(
    ('change', 'difference'),
    [
        ({'sizes': (1, 3)}, r"'size' had the candidates \[1, 2\] and now has \[1, 3\]"),
        ({'label': 'width'}, r"(?s)'size' is gone.*'width' is new"),
        ({'activation': nn.GELU}, "'act' had the layers .*ReLU.* now has .*GELU"),
    ],
)
def test_a_different_space_is_refused_with_the_difference(make_config, change, difference):
    (first := search(lambda model_cls: 1, linear())).run(make_config(max_trial_number=1))
    before = (first.directory / 'run.db').read_bytes()
    with pytest.raises(SpaceError, match=difference):
        search(lambda model_cls: 1, linear(**change)).resume(first.directory)
    assert (first.directory / 'run.db').read_bytes() == before


def test_an_edited_layer_or_a_new_argument_is_a_different_space(make_config):
    @model_wrapper
    class Edited(Sized):
        def __init__(self, rate=0.0):
            super().__init__()
            self.op = nn.LayerChoice([nn.Dropout(rate), nn.Conv1d(1, 1, kernel)], label='op')

    kernel = 3
    (first := search(space=Edited())).run(make_config(max_trial_number=1))
    search(space=Edited(rate=0.0)).resume(first.directory)
    with pytest.raises(SpaceError, match=r'rate was 0\.0 and is now 0\.5'):
        search(space=Edited(rate=0.5)).resume(first.directory)
    kernel = 5
    with pytest.raises(SpaceError, match=r'op\.1\.weight had the shape \[1, 1, 3\] and now has \[1, 1, 5\]'):
        search(space=Edited()).resume(first.directory)


def test_a_run_has_its_config_from_the_moment_its_folder_exists(make_config, monkeypatch, tmp_path):
    def copy_as_a_kill_would_leave_it(directory):
        shutil.copytree(directory, tmp_path / 'killed')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, 'take', copy_as_a_kill_would_leave_it)
        search().run(make_config(max_trial_number=2, profiler=MemoryProfiler(torch.empty(4, 2))))
    (experiment := search()).resume(tmp_path / 'killed')
    assert [trial.cost.params for trial in experiment.trials] == [3, 6]


def test_a_resume_under_other_limits_says_that_rejections_stand(make_config, capsys):
    profiler = MemoryProfiler(torch.empty(4, 2))
    (experiment := search()).run(make_config(profiler=profiler, params_limit=3))
    experiment.resume(experiment.directory)
    assert 'stay rejected' not in capsys.readouterr().err
    experiment.resume(experiment.directory, make_config(profiler=profiler, params_limit=100))
    assert 'stay rejected' in capsys.readouterr().err


def test_a_different_direction_is_refused(make_config):
    (first := search()).run(make_config(max_trial_number=1))
    with pytest.raises(ValueError, match="optimize_mode='maximize'"):
        search(searcher=strategy.Random(optimize_mode='minimize')).resume(first.directory)


def test_a_second_driver_in_the_same_process_is_refused(make_config):
    def train(model_cls):
        search().resume(current_trial().directory.parent.parent)

    (experiment := search(train)).run(make_config(max_trial_number=1))
    assert 'already running' in experiment.trials[0].error


def test_a_store_that_cannot_grow_stops_the_run_and_keeps_its_results(scripts, tmp_path):
    output = scripts.run(
        """
        import resource, signal
        from retiarii_py import *
        from tests.experiment.parts import Sized, search

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        experiment = search(space=Sized(range(1, 400)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, -1))
        experiment.run(RetiariiExeConfig('inline'))
        """,
        returncode=1,
    )
    assert 'Is the disk full?' in output
    (directory,) = (tmp_path / 'retiarii-runs').iterdir()
    assert statuses(RetiariiExperiment.load(directory)).count('succeeded') == output.count(' succeeded: ') > 10
    (experiment := search(space=Sized(range(1, 400)))).resume(directory)
    assert [trial.metric for trial in experiment.trials] == list(range(1, 400))


def test_a_worker_that_gets_the_scheduler_s_sigterm_first_is_not_blamed(scripts, tmp_path):
    driver = scripts.start(scripts.write(SCRIPT), 'local')
    wait_for((tmp_path / 'pids').exists)
    os.kill(int((tmp_path / 'pids').read_text().split()[0]), signal.SIGTERM)
    time.sleep(0.1)
    driver.terminate()
    driver.communicate(timeout=60)
    (directory,) = (tmp_path / 'retiarii-runs').iterdir()
    assert statuses(RetiariiExperiment.load(directory)) == ['succeeded', 'succeeded', 'running']
