import json
import pickle
import random
import shutil
import statistics
from pathlib import Path

import pytest

from benchmarks.report_size import make_run
from retiarii_py.cli import main
from retiarii_py.report import content, write_report
from retiarii_py.report.importance import importances
from retiarii_py.store.store import Store
from retiarii_py.trial import Trial, best_trials
from tests.report import runs


def test_the_result_is_a_path_that_shows_in_a_notebook(copied, tmp_path):
    report = copied.report()
    assert isinstance(report, Path) and report == copied.directory / 'report.html'
    assert pickle.loads(pickle.dumps(report)) == report
    assert report._repr_html_().startswith('<iframe') and report.parent._repr_html_() is None
    assert copied.report(tmp_path / 'new' / 'a.html').read_bytes() == report.read_bytes()
    assert copied.report(tmp_path / 'new') == tmp_path / 'new' / 'report.html'


def test_the_command_needs_neither_torch_nor_a_pickle(copied, scripts):
    (copied.directory / 'config.pickle').write_text('not a pickle')
    source = """
        import sys
        from retiarii_py.cli import main
        assert main(['report', sys.argv[1]]) == main(['replay', sys.argv[1]]) == 0
        assert not {'torch', 'plotly', 'netron'} & set(sys.modules)
    """
    assert scripts.run(source, copied.directory).startswith(str(copied.directory / 'report.html'))


def test_bad_places_are_named(copied, tmp_path, capsys):
    for command in ('report', 'view', 'replay'):
        assert main([command, str(tmp_path / 'nowhere')]) == 1
        assert 'There is no run at' in capsys.readouterr().err
    assert main(['report', str(copied.directory), '-o', str(copied.directory / 'run.db')]) == 1
    assert "would replace a run's store" in capsys.readouterr().err
    assert main(['report', str(copied.directory), '-o', str(copied.directory / 'run.db' / 'a.html')]) == 1
    assert '--output' in capsys.readouterr().err
    assert copied.trials


def test_long_curves_and_tracebacks_are_cut_to_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(content, '_CURVE_POINTS', 1000)
    monkeypatch.setattr(content, '_ERROR_CHARACTERS', 1000)
    run = make_run(tmp_path / 'run', 100, 3, 40)
    shown = json.loads(content.content_of(run))
    with Store(run) as store:
        ranked = best_trials(store.trials(), 'maximize')
    best, worst = (shown['trials'][trial.id - 1] for trial in (ranked[0], ranked[-1]))
    assert len(best['curve']) == worst['reports'] == 40 > len(worst['curve'])
    curve = ranked[-1].intermediate_metrics
    assert [worst['curve'][0], worst['curve'][-1]] == pytest.approx([curve[0], curve[-1]], rel=1e-4)
    traceback = next(error for error in shown['errors'] if error.startswith('Traceback'))
    assert len(traceback) < 600 and "trial's log" in traceback and traceback[-1].isdigit()


def test_importance_finds_the_planted_order_and_sees_through_company():
    rng = random.Random(0)
    samples, metrics = [], []
    for _ in range(300):
        strong, weak, idle = (rng.randrange(3) for _ in range(3))
        follower = strong if rng.random() < 0.8 else rng.randrange(3)
        samples.append([0, strong, 1, weak, 2, idle, 3, follower])
        metrics.append(3 * strong + weak + rng.gauss(0, 0.3))
    metrics[0] = -1e12  # a run that diverged
    strong, weak, idle, follower, unused = importances(samples, metrics, 5)
    assert 0.7 < strong < 1 and 0.05 < weak < 0.15 and max(idle, follower) < 0.01 and unused is None
    assert importances(samples, [1.0] * 300, 5) == importances(samples[:7], metrics[:7], 5) == []


@pytest.mark.parametrize('trials', [12, 40, 400])
def test_importance_of_a_noise_free_sum_is_its_share_of_the_variance(trials):
    effects = [[0, 1, 2, 3], [0, 0.5, 1], [0, 0.4], [0, 0, 0]]
    variances = list(map(statistics.pvariance, effects))
    rng = random.Random(0)
    picks = [[rng.randrange(len(each)) for each in effects] for _ in range(trials)]
    samples = [[number for pair in enumerate(pick) for number in pair] for pick in picks]
    metrics = [sum(each[option] for each, option in zip(effects, pick, strict=True)) for pick in picks]
    assert importances(samples, metrics, 4) == pytest.approx([each / sum(variances) for each in variances], abs=0.01)


def test_importance_of_a_range_does_not_depend_on_where_the_strategy_stayed(tmp_path):
    bounds = {'low': 1e-5, 'high': 0.1, 'log': True, 'step': None}
    space = {'lr': {'kind': 'value', 'candidates': [1e-5, 0.1], 'range': bounds}}
    rng = random.Random(0)
    exponents = [-5 + step / 3 for step in range(13)] + [rng.gauss(-3, 0.1) for _ in range(37)]
    with Store.create(tmp_path / 'run', {'optimize_mode': 'maximize', 'space': space}) as store:
        for number, exponent in enumerate(exponents, start=1):
            sample = {'lr': 10**exponent, 'width': rng.randrange(2), 'idle': rng.random()}
            store.put(Trial(number, 'succeeded', sample, metric=sample['width'] - (exponent + 3) ** 2))
    of_lr = 64 / 45  # the variance of a square, from -2 to 2
    shares = [of_lr / (of_lr + 0.25), 0.25 / (of_lr + 0.25), 0]
    assert json.loads(content.content_of(tmp_path / 'run'))['importance'] == pytest.approx(shares, abs=0.02)


def test_importance_finds_little_in_noise():
    rng = random.Random(0)
    samples = [[number for label in range(5) for number in (label, rng.randrange(3))] for _ in range(60)]
    assert sum(importances(samples, [rng.random() for _ in samples], 5)) < 0.15


def test_replay_prints_each_mutation_through_the_ancestors(evolved, capsys):
    best = best_trials(evolved.trials, 'maximize')[0]
    parent = evolved.trials[best.parent_id - 1]
    assert main(['replay', str(evolved.directory), str(best.id)]) == 0
    output = capsys.readouterr().out
    steps = [line.split(maxsplit=1)[1] for line in output.splitlines() if line[:5].strip(' .').isdigit()]
    assert [step.partition(':')[0] for step in steps] == [mutation.label for mutation in best.history]
    changed = best.history[len(parent.history)].label
    assert steps[len(parent.history)].startswith(f'{changed}: {parent.sample[changed]} -> {best.sample[changed]}  (')
    assert f'Trial {best.id}, from trial {parent.id}' in output
    assert f'metric {best.metric:.6g} ({best.metric - parent.metric:+.4g}), {best.cost}' in output
    assert main(['replay', str(evolved.directory)]) == 0 and capsys.readouterr().out == output
    assert main(['replay', str(evolved.directory), '999']) == 1 and 'no trial 999' in capsys.readouterr().err


def test_replay_of_a_failure_keeps_control_characters_from_the_terminal(tmp_path, capsys):
    def fail(model_cls):
        raise ValueError('\x1b[2Jgone')

    directory = runs.search(tmp_path, evaluate=fail, max_trial_number=1).directory
    capsys.readouterr()
    assert main(['replay', str(directory)]) == 1 and 'no trial has succeeded' in capsys.readouterr().err
    assert main(['replay', str(directory), '1']) == 0 and 'failed: ValueError: \\x1b[2Jgone' in capsys.readouterr().out


def test_a_moved_run_gives_the_same_page(evolved, tmp_path):
    moved = shutil.copytree(evolved.directory, tmp_path / evolved.directory.name)
    assert write_report(moved).read_bytes() == write_report(evolved.directory, tmp_path / 'here.html').read_bytes()
