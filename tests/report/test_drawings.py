import dataclasses
import logging
import os
import signal
import time

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import FunctionalEvaluator, ModuleMutator, RetiariiExperiment, model_wrapper, mutators, strategy
from retiarii_py.experiment.drawing import schedule, store_drawings
from retiarii_py.profiler import MemoryProfiler
from retiarii_py.store.store import Store
from retiarii_py.trial import COST_FIELDS, best_trials, pareto_front
from tests.report import runs
from tests.report.runs import drawings_of, frame_of

NAME, SETTINGS, PATH, SHAPES, KEPT, FLOPS, PARAMS, INPUTS = 1, 2, 3, 5, 6, 7, 8, 9


def test_the_best_the_front_and_their_ancestors_are_drawn_and_no_others(evolved):
    trials = evolved.trials
    wanted = set()
    for trial in best_trials(trials, 'maximize')[:3] + pareto_front(trials, 'maximize'):
        wanted |= {trial.id} | {mutation.trial_id for mutation in trial.history}
    stored = drawings_of(evolved)['trials']
    assert set(map(int, stored)) == wanted < {trial.id for trial in trials}
    for trial_id in wanted:
        assert stored[str(trial_id)]['timeline']['peak']['allocated'] == trials[trial_id - 1].cost.peak_allocated


def test_every_step_is_the_network_that_replay_builds(evolved):
    best, stored = best_trials(evolved.trials, 'maximize')[0], drawings_of(evolved)
    assert best.parent_id
    for count, model in enumerate(mutators.replay(evolved.space, best.history), start=1):
        frame = frame_of(stored, evolved.trials[best.history[count - 1].trial_id - 1], count)
        profile = runs.profiler()(network := model.build())
        assert frame['cost'] == [getattr(profile, name) for name in COST_FIELDS]
        layers = [name for name, module in network.named_modules() if not list(module.children())]
        assert [node[PATH] for node in frame['nodes'] if node[0] == 'layer'] == layers
        assert sum(node[PARAMS] for node in frame['nodes']) == profile.params
        assert sum(node[FLOPS] for node in frame['nodes']) == profile.flops


def test_nodes_have_shapes_memory_and_wiring(evolved):
    first = next(trial for trial in evolved.trials if str(trial.id) in drawings_of(evolved)['trials'])
    nodes = frame_of(drawings_of(evolved), first, 0)['nodes']
    assert [(node[NAME], node[SHAPES], node[KEPT], node[INPUTS]) for node in nodes] == [
        ('x', [[512, 8]], 512 * 8 * 4, []),
        ('Linear', [[512, 16]], 512 * 16 * 4, [1]),
        ('Linear', [[512, 16]], 0, [1]),
        ('add', [[512, 16]], 512 * 16 * 4, [2, 1]),
        ('Linear', [[512, 2]], 0, [1]),
        ('output', [[512, 2]], 0, [1]),
    ]


def test_any_trial_is_drawn_on_request(tmp_path):
    experiment = runs.search(tmp_path, chooser=strategy.Random(seed=0), max_trial_number=8, profiler=runs.profiler())
    other = next(trial for trial in experiment.trials if str(trial.id) not in drawings_of(experiment)['trials'])
    experiment.report(trials=[other.id])
    assert frame_of(drawings_of(experiment), other)['cost'][2] == other.cost.params
    with pytest.raises(ValueError, match='no trial 99. Its trials are 1 to 8'):
        experiment.report(trials=[99])


def test_a_longer_search_has_time_to_draw_every_trial(evolved, copied, make_config, monkeypatch):
    monkeypatch.setattr(schedule, '_OTHERS_SECONDS', (1, 200))
    with Store.take(copied.directory) as store:
        store.put(dataclasses.replace(evolved.trials[0], started=evolved.trials[0].started - 4000))
        store.commit()
        store_drawings(store, evolved.space, make_config(profiler=runs.profiler()))
    stored = drawings_of(copied)
    assert all(frame_of(stored, trial)['cost'][2] == trial.cost.params for trial in evolved.trials)


def test_a_resumed_experiment_adds_a_picture_as_the_page_advises(copied):
    other = next(trial for trial in copied.trials if str(trial.id) not in drawings_of(copied)['trials'])
    experiment = RetiariiExperiment(runs.Net(), FunctionalEvaluator(runs.score), strategy=strategy.Random())
    experiment.resume(copied.directory)
    experiment.report(trials=[other.id])
    assert frame_of(drawings_of(copied), other)['nodes']


def test_a_transformer_with_a_mask_is_drawn_whole_with_its_settings(tmp_path):
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
            self.act = torch.nn.ReLU()

        def forward(self, x):
            mask = torch.full((5, 5), -torch.inf, device=x.device).triu(1)
            return self.act(self.stack(x, mask, is_causal=True))

    fields = {'profiler': MemoryProfiler(torch.empty(2, 5, 8)), 'max_trial_number': 1}
    experiment = runs.search(tmp_path, Masked(), lambda _: 1, strategy.GridSearch(), [Activation('act')], **fields)
    nodes = frame_of(drawings_of(experiment), experiment.trials[0])['nodes']
    (settings,) = (node[SETTINGS] for node in nodes if node[PATH] == 'stack')
    assert 'num_heads=2' in settings and 'out_features=16' in settings


def test_without_inputs_nothing_is_drawn(tmp_path):
    experiment = runs.search(tmp_path, max_trial_number=2)
    with pytest.warns(UserWarning, match='set config.profiler'):
        assert experiment.report(trials=[1]).is_file()
    assert drawings_of(experiment) is None


@model_wrapper
class ReadsValues(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, nn.ValueChoice([4, 8], label='width'))

    def forward(self, tokens):
        return self.embed(tokens) if tokens.sum() > 0 else self.embed(tokens) * 2


def test_a_model_that_fx_cannot_trace_keeps_its_cost_and_timeline(tmp_path):
    profiler = MemoryProfiler({'tokens': torch.ones(2, 3, dtype=torch.long)})
    experiment = runs.search(tmp_path, ReadsValues(), lambda model_cls: 1, profiler=profiler, max_trial_number=1)
    stored, (trial,) = drawings_of(experiment), experiment.trials
    frame = frame_of(stored, trial)
    assert frame['nodes'] is None and 'TraceError' in frame['problem'] and frame['cost'][2] == trial.cost.params
    assert stored['trials']['1']['timeline']['kinds']['weights']


@model_wrapper
class Treacherous(nn.Module):
    """Its first candidate, where every replay starts, misbehaves. The search itself never builds that one."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.size = fault, nn.ValueChoice([1, 2], label='size')
        self.layer = nn.Linear(8, 2)

    def forward(self, x):
        if self.size == 1:
            if self.fault == 'raise':
                raise LookupError('no such size')
            if self.fault == 'interrupt':
                signal.raise_signal(signal.SIGINT)
            os._exit(3) if self.fault == 'exit' else time.sleep(600)
        return self.layer(x)


def treacherous_search(fault):
    evaluator = FunctionalEvaluator(lambda model_cls: 1)
    experiment = RetiariiExperiment(Treacherous(fault), evaluator, strategy=strategy.Random())
    experiment.enqueue({'size': 2})
    return experiment


@pytest.mark.parametrize(('platform', 'fault'), [('inline', 'hang'), ('local', 'hang'), ('local', 'exit')])
def test_code_that_hangs_or_crashes_while_drawn_costs_only_pictures(platform, fault, make_config, monkeypatch):
    draw = schedule._draw

    def impatient_after_the_trials(store, space, config, scorers, rounds):
        trials, steps = rounds
        draw(store, space, config, scorers, [trials])
        monkeypatch.setattr(schedule, '_PICTURE_SECONDS', (1, 1))
        draw(store, space, config, scorers, [steps])

    monkeypatch.setattr(schedule, '_draw', impatient_after_the_trials)
    experiment = treacherous_search(fault)
    experiment.run(make_config(platform, max_trial_number=1, profiler=runs.profiler()))
    stored = drawings_of(experiment)
    assert list(stored['trials']['1']['frames']) == ['1']
    assert [node[NAME] for node in frame_of(stored, experiment.trials[0])['nodes']] == ['x', 'Linear', 'output']


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_an_error_while_drawing_is_logged_with_its_traceback(platform, make_config, caplog):
    caplog.set_level(logging.DEBUG, 'retiarii_py')
    experiment = treacherous_search('raise')
    experiment.run(make_config(platform, max_trial_number=1, profiler=runs.profiler()))
    assert 'in forward' in caplog.text and 'LookupError: no such size' in caplog.text
    assert 'no such size' in frame_of(drawings_of(experiment), experiment.trials[0], 0)['problem']


def test_a_fault_of_the_drawing_itself_is_logged_and_costs_no_result(make_config, caplog, monkeypatch):
    monkeypatch.setattr(schedule, '_PICTURE_SECONDS', None)
    experiment = treacherous_search('raise')
    experiment.run(make_config(max_trial_number=1, profiler=runs.profiler()))
    assert 'could not be drawn' in caplog.text and 'in _draw' in caplog.text
    assert experiment.export_top_models() == [{'size': 2}]


def test_ctrl_c_while_drawing_gets_through_and_the_results_are_kept(make_config, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    experiment = treacherous_search('interrupt')
    with pytest.raises(KeyboardInterrupt):
        experiment.run(make_config(max_trial_number=1, profiler=runs.profiler()))
    assert RetiariiExperiment.load(experiment.directory).export_top_models() == [{'size': 2}]
    assert list(drawings_of(experiment)['trials']['1']['frames']) == ['1']
    assert RetiariiExperiment.load(experiment.directory).report().is_file()  # the experiment itself would draw on


def test_a_worker_of_its_own_draws_the_same(evolved, copied, make_config):
    best = best_trials(evolved.trials, 'maximize')[0]
    with Store.take(copied.directory) as store:
        store.attach('drawings', None)
        store.commit()
        store_drawings(store, evolved.space, make_config('local', profiler=runs.profiler()), [best.id])
    assert frame_of(drawings_of(copied), best) == frame_of(drawings_of(evolved), best)


def test_when_time_is_short_the_steps_between_trials_give_way(evolved, copied, make_config, monkeypatch):
    monkeypatch.setattr(schedule, '_STEPS_SECONDS', (-1, -1))
    with Store.take(copied.directory) as store:
        store.attach('drawings', None)
        store.commit()
        store_drawings(store, evolved.space, make_config(profiler=runs.profiler()))
    stored = drawings_of(copied)['trials']
    assert stored.keys() == drawings_of(evolved)['trials'].keys()
    assert all(len(entry['frames']) == 1 for entry in stored.values())


class Activation(ModuleMutator):
    def mutate_module(self, name, module):
        return self.choice({'same': module, 'tanh': torch.nn.Tanh()})


def test_a_checkpointed_trial_of_a_mutated_network_shows_its_planned_step(tmp_path):
    layers = [layer for _ in range(12) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
    network, profiler = torch.nn.Sequential(*layers), MemoryProfiler(torch.empty(65536, 64), gpu='L40S')
    limit = int(0.75 * profiler(network).peak_reserved)
    fields = {'profiler': profiler, 'memory_limit': limit, 'over_memory': 'checkpoint'}
    experiment = runs.search(tmp_path, network, lambda model_cls: 1, strategy.GridSearch(), [Activation('1')], **fields)
    trial, stored = experiment.trials[1], drawings_of(experiment)
    assert 'checkpoint_plan' in trial.details
    assert stored['trials']['2']['timeline']['peak']['allocated'] == trial.cost.peak_allocated < limit
    assert frame_of(stored, trial)['nodes'][2][NAME] == 'Tanh'


def test_a_lightning_module_gives_the_inputs(make_config):
    pl = pytest.importorskip('retiarii_py.evaluator.lightning')

    class Step(pl.LightningModule):
        def training_step(self, batch, index):
            return self.model(batch[0] * 2).square().mean()

        def validation_step(self, batch, index):
            self.log('val_loss', self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = pl.DataLoader(torch.utils.data.TensorDataset(torch.ones(4, 8)), batch_size=4)
    evaluator = pl.Lightning(Step(), pl.Trainer(max_epochs=1), train_dataloaders=data, val_dataloaders=data)
    experiment = RetiariiExperiment(runs.Net(), evaluator, strategy=strategy.GridSearch())
    experiment.run(make_config(max_trial_number=1))
    nodes = frame_of(drawings_of(experiment), experiment.trials[0])['nodes']
    assert (nodes[0][SHAPES], nodes[-2][PATH]) == ([[4, 8]], 'head')
