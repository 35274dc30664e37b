"""Measures, dict results, ranges, pauses and other runs' trials on the page."""

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    report_intermediate_result,
    resumable,
    strategy,
)
from retiarii_py.profiler import Latency, RunProfiler
from retiarii_py.report import write_report
from retiarii_py.store.store import Store
from retiarii_py.trial import Cost, Trial, best_trials, pareto_front
from tests.report import runs


def train(model_cls, lr):
    width = current_trial().sample['width']
    for epoch in resumable(range(4)):
        report_intermediate_result((width / 256 + lr) * (epoch + 1) / 4)
    return {'default': width / 256 + lr, 'recall': 1 - lr, 'val_loss': 1 / width}


def layers(model):
    return sum(isinstance(module, torch.nn.Linear) for module in model.modules())


def experiment_with(chooser):
    evaluator = FunctionalEvaluator(train, lr=nn.ValueRange(1e-4, 0.1, log=True, label='lr'))
    return RetiariiExperiment(runs.Net(), evaluator, strategy=chooser)


def test_every_number_is_a_column_and_an_axis(page, make_config):
    experiment = experiment_with(strategy.Random(seed=0))
    config = make_config(max_trial_number=6, profiler=runs.profiler())
    config.measures = {'latency': Latency(torch.empty(1, 8), gpu='T4'), 'layers': layers}
    config.limits = {'layers': (4, 6), 'latency': '5ms'}
    experiment.run(config)
    trials = experiment.trials
    ranked = best_trials(trials, 'maximize')
    page.open(experiment.report())
    assert {'Step time', 'latency', 'layers', 'recall', 'val_loss'} <= set(page.texts('#trial-table th'))
    assert {'Its latency', 'limit 5.00 ms', 'lower limit 4 · limit 6'} <= set(page.texts('#summary dt, #summary dd'))
    (times,) = page.run("return document.querySelector('#module-times .canvas').data")
    assert sum(times['x']) in [pytest.approx(ranked[0].cost.step_time * unit, rel=1e-3) for unit in (1e3, 1e6)]

    page.select('#option-label', 'lr')
    assert page.trace('by-option', 'trial') == [(trial.sample['lr'], trial.metric) for trial in ranked]
    assert page.run("return document.querySelector('#by-option .canvas').layout.xaxis.type") == 'log'

    page.select('#pareto-cost', 'layers')
    front = pareto_front(trials, 'maximize', 'layers')
    assert page.trace('pareto', 'Pareto front') == [(trial.measures['layers'], trial.metric) for trial in front]
    assert {'lower limit 4', 'limit 6'} <= set(page.texts('#pareto text'))
    assert len(page.trace('pareto', 'rejected')) > 0

    page.select('#pareto-gain', 'recall')
    page.select('#pareto-cost', 'val_loss')
    points = [(trial.metrics['val_loss'], trial.metrics['recall']) for trial in ranked]

    def unbeaten(sign):
        return {a for a in points if not any(b != a and sign * b[0] >= sign * a[0] and b[1] >= a[1] for b in points)}

    assert set(page.trace('pareto', 'Pareto front')) == unbeaten(-1)
    page.find('#directions [data-key="val_loss"]').click()
    assert set(page.trace('pareto', 'Pareto front')) == unbeaten(1)


def test_the_best_is_the_export_when_an_objective_replaces_the_metric(page, make_config):
    experiment = experiment_with(strategy.RegularizedEvolution(objectives={'recall': 'maximize'}, seed=0))
    experiment.run(make_config(max_trial_number=5))
    best = max(experiment.trials, key=lambda trial: trial.metrics['recall'])
    assert experiment.export_top_models() == [best.sample] and best != best_trials(experiment.trials, 'maximize')[0]
    page.open(experiment.report())
    assert {'Best recall', f'trial {best.id} · higher is better'} <= set(page.texts('#summary dt, #summary dd'))
    assert page.texts('#by-trial h3') == ['recall by trial'] and page.shown_ids()[0] == best.id
    assert page.trace('by-trial', 'best so far')[-1][1] == best.metrics['recall']
    assert page.texts('#trial-table th')[2:5] == ['recall', 'val_loss', 'default metric']


def test_the_page_opens_on_the_front_that_was_searched(page, tmp_path):
    objectives = [('default', 'maximize'), ('params', 'minimize')]
    facts = {'name': 'run', 'created': 0, 'optimize_mode': 'maximize', 'objectives': objectives}
    with Store.create(tmp_path / 'run', facts) as store:
        for number, (memory, params) in enumerate([(1, 30), (9, 10), (5, 20)], start=1):
            store.put(Trial(number, 'succeeded', {'x': number}, metric=number, cost=Cost(memory, memory, params, 0)))
    page.open(write_report(tmp_path / 'run'))
    assert page.trace('pareto', 'Pareto front') == [(10, 2), (20, 3)]
    assert page.texts('.trial:has(.front) button') == ['2']


def test_badges_ties_and_names_that_clash_follow_the_run(page, tmp_path):
    objectives = [('f1', 'maximize'), ('params', 'maximize'), ('seconds', 'minimize')]
    facts = {'name': 'run', 'created': 0, 'optimize_mode': 'maximize', 'objectives': objectives}
    rows = [(0.9, 10, 5), (0.9, 20, 5), (0.5, 10, 1), (0.5, 10, 1), (0.4, 30, 9), (0.4, 10, 2)]
    with Store.create(tmp_path / 'run', facts) as store:
        for number, (f1, params, seconds) in enumerate(rows, start=1):
            metrics = {'default': number, 'f1': f1, 'seconds': seconds, 'memory': number}
            known = {'cost': Cost(0, 0, params, 0), 'started': 1, 'finished': 10 - number}
            store.put(Trial(number, 'succeeded', {'x': number}, metric=number, metrics=metrics, **known))
    page.open(write_report(tmp_path / 'run'))
    exported = [sample['x'] for sample in RetiariiExperiment.load(tmp_path / 'run').export_pareto_front()]
    assert list(map(int, page.texts('.trial:has(.front, .best) button'))) == sorted(exported) == [2, 3, 4, 5]
    assert page.shown_ids()[:2] == [2, 1]
    assert page.trace('pareto', 'Pareto front') == [(30, 0.4), (20, 0.9)]
    assert 'three objectives' in page.texts('#pareto .note')[0]
    page.find('[data-key="seconds Time"]').click()
    assert page.shown_ids() == [6, 5, 4, 3, 2, 1] and page.texts('th[aria-sort]') == ['Time']
    page.type('#filter', 'memory>4')
    assert page.shown_ids() == [6, 5]
    page.type('#filter', 'default>0.6')
    assert 'no column or choice is called default' in page.texts('#filter-problem')[0]


def test_the_best_so_far_passes_over_a_trial_without_the_ranked_entry(page, tmp_path):
    facts = {'name': 'run', 'created': 0, 'optimize_mode': 'maximize', 'objectives': [('recall', 'maximize')]}
    with Store.create(tmp_path / 'run', facts) as store:
        for number, entries in enumerate([{}, {'recall': 0.5}, {'recall': 0.7}], start=1):
            store.put(Trial(number, 'succeeded', {'x': number}, metric=1, metrics={'default': 1, **entries}))
    page.open(write_report(tmp_path / 'run'))
    assert page.trace('by-trial', 'best so far') == [(2, 0.5), (3, 0.7), (3, 0.7)]


def test_paused_trials_and_those_of_another_run_are_told_apart(page, make_config):
    first = experiment_with(strategy.Random(seed=0))
    first.run(make_config(max_trial_number=2))
    second = experiment_with(strategy.FreezeThaw(max_steps=4, startup_trials=4, seed=1))
    second.learn_from(first.directory)
    second.run(make_config(max_trial_number=None, max_total_steps=14))
    trials = second.trials
    paused = [(trial.id, trial.metric) for trial in trials if trial.status == 'paused']
    page.open(second.report())
    assert paused and page.trace('by-trial', 'paused') == paused
    tally = next(text for text in page.texts('#summary dd') if 'paused' in text).split(' · ')
    assert {f'{len(paused)}\xa0paused', '2\xa0from another run'} <= set(tally)
    assert sum(int(part.split()[0]) for part in tally) == len(trials)
    assert len(page.trace('tree', 'paused')) == len(paused)
    assert page.trace('by-trial', 'another run') == [(trial.id, trial.metric) for trial in first.trials]
    assert len(page.trace('curves', 'paused')) == sum(len(trials[each - 1].intermediate_metrics) for each, _ in paused)
    page.find('.trial [data-key="1"]').click()
    assert f'trial 1 of {first.directory}' in page.texts('.details')[0]


def test_pauses_unknown_costs_changes_and_measured_peaks(page, tmp_path):
    changes = [{'after_trial': 2, 'differences': ['epochs was 3 and is now 30', runs.MARKUP]}]
    facts = {'name': 'run', 'created': 0, 'optimize_mode': 'maximize', 'ending': 'Done.', 'changes': changes}
    with Store.create(tmp_path / 'run', facts) as store:
        for number, error in enumerate((0.1, 0.02, -0.04, 0.0), start=1):
            cost = Cost(number * 2**29, number * 2**30, 10, 10)
            measured = {'peak_allocated': cost.peak_allocated, 'peak_reserved': cost.peak_reserved / (1 + error)}
            details = {'measured': {**measured, 'gpu': 'A100'}}
            store.put(Trial(number, 'succeeded', {'a': number}, metric=number, cost=cost, details=details))
        details = {'unknown_cost': 'KeyError: 3', 'pauses': [{'step': 2, 'seconds': 30.0}]}
        store.put(Trial(5, 'succeeded', {'a': 5}, metric=5, started=1000, finished=1020, details=details))
        for step in range(4):
            store.put_intermediate(5, step, step + 2)
    page.open(write_report(tmp_path / 'run'))
    assert page.texts('#changes pre') == [f'epochs was 3 and is now 30\n{runs.MARKUP}']
    assert page.trace('curves', 'resumed') == [(2, 3)]
    assert {'Unknown', '50 s'} <= set(page.texts('#summary .value'))
    assert page.texts('#trial-table .badge.muted') == ['unknown cost']
    assert 'Not shown: 1 trial' in page.texts('#pareto .note')[0]
    assert 'could not be profiled. KeyError: 3' in page.texts('#memory .note')[0]
    assert page.trace('measured', 'reserved')[0] == (1, pytest.approx(1 / 1.1))
    assert page.texts('#measured .note') == ['The median error of the reserved peak is 3.0%.']


def test_a_choice_that_was_not_varied_is_not_called_unimportant(page, tmp_path):
    with Store.create(tmp_path / 'run', {'name': 'run', 'created': 0, 'optimize_mode': 'maximize'}) as store:
        for number in range(1, 13):
            sample = {'depth': 1, 'width': number % 3, 'idle': number % 2}
            store.put(Trial(number, 'succeeded', sample, metric=sample['width']))
    page.open(write_report(tmp_path / 'run'))
    assert [text.strip() for text in page.texts('#importance .ytick text')] == ['width', 'idle', 'depth']
    assert page.texts('#importance .bartext') == ['100%', '0.0%', 'not varied']
    assert 'With only 12 trials' in page.texts('#importance .note')[0]


def test_a_followed_run_with_a_range_in_a_layer(page, make_config):
    def step(model_cls):
        device = 'cuda' if torch.cuda.is_available() else 'cpu'
        model_cls().to(device)(torch.ones(4, 4, device=device)).sum().backward()
        return current_trial().id

    @model_wrapper
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4), nn.Dropout(nn.ValueRange(0.1, 0.5, label='p')))

    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(step))
    experiment.enqueue({'p': 1 / 3})
    experiment.run(make_config(max_trial_number=1, profiler=RunProfiler()))
    page.open(experiment.report())
    assert page.texts('#memory h3') == ['Memory over the run of trial 1']
    assert '1 · p=0.3333' in page.texts('#architecture text')
