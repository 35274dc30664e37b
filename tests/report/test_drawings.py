import dataclasses
import logging
import os
import signal
import time

import pytest
import torch

import retiarii_py.nn as nn
from retiarii_py import (
    FunctionalEvaluator,
    ModuleMutator,
    RetiariiExeConfig,
    RetiariiExperiment,
    current_trial,
    model_wrapper,
    mutators,
    strategy,
)
from retiarii_py.experiment.drawing import schedule, store_drawings
from retiarii_py.profiler import MemoryProfiler, RunProfiler
from retiarii_py.store.store import Store
from retiarii_py.trial import COST_FIELDS, Trial, best_trials
from tests.report import runs
from tests.report.runs import gallery_of, picture_of


def check_sums(picture, cost):
    assert sum(node.params for node in picture.nodes) == cost.params
    assert sum(node.flops for node in picture.nodes) == cost.flops


def wiring(picture):
    return [(node.path or node.name, node.inputs) for node in picture.nodes]


def only_picture(folder, build, profiler, evaluate=lambda _: 1):
    """That of the one trial of a space that is a function, with the trial's cost."""

    @model_wrapper
    def space():
        nn.ModelParameterChoice([1], label='unused')
        return build()

    experiment = runs.search(folder, space, evaluate, strategy.GridSearch(), profiler=profiler)
    (trial,) = experiment.trials
    return picture_of(experiment, trial), trial.cost


def test_every_trial_has_its_picture_and_each_block_is_stored_once(evolved):
    assert {trial.status for trial in evolved.trials} == {'succeeded', 'rejected'}
    for trial in evolved.trials:
        picture = picture_of(evolved, trial)
        check_sums(picture, trial.cost)
        assert picture.timeline['peak']['allocated'] == trial.cost.peak_allocated
    blocks = [repr(block) for block in gallery_of(evolved).blocks if isinstance(block, list)]
    assert len(set(blocks)) == len(blocks)


def test_a_picture_is_stored_before_its_trial_trains_and_a_resume_shares_the_blocks(tmp_path):
    def count_operations(model_cls):
        experiment = RetiariiExperiment.load(next(tmp_path.iterdir()))
        return len(picture_of(experiment, experiment.trials[-1]).nodes)

    fields = {'profiler': runs.profiler(), 'max_trial_number': 1}
    experiment = runs.search(tmp_path, evaluate=count_operations, chooser=strategy.GridSearch(), **fields)
    experiment.resume(experiment.directory, RetiariiExeConfig('inline', **{**fields, 'max_trial_number': 2}))
    first, second = experiment.trials
    assert first.metric == 6
    check_sums(picture_of(experiment, second), second.cost)
    blocks = [repr(block) for block in gallery_of(experiment).blocks if isinstance(block, list)]
    assert len(set(blocks)) == len(blocks)


def test_every_step_is_the_network_that_replay_builds(evolved):
    best = best_trials(evolved.trials, 'maximize')[0]
    assert best.parent_id
    for count, model in enumerate(mutators.replay(evolved.space, best.history), start=1):
        owner = evolved.trials[best.history[count - 1].trial_id - 1]
        picture = picture_of(evolved, owner, count)
        profile = runs.profiler()(network := model.build())
        cost = gallery_of(evolved).cost(owner, count) or owner.cost
        assert all(cost[name] == getattr(profile, name) for name in COST_FIELDS)
        layers = [name for name, module in network.named_modules() if not list(module.children())]
        assert [node.path for node in picture.nodes if node.kind == 'layer'] == layers
        check_sums(picture, profile)


def test_nodes_have_shapes_memory_and_wiring(evolved):
    nodes = picture_of(evolved, evolved.trials[0]).nodes
    assert [(node.name, node.shapes, node.kept_bytes, node.inputs) for node in nodes] == [
        ('x', [[512, 8]], 0, []),
        ('Linear', [[512, 16]], 512 * 16 * 4, [1]),
        ('Linear', [[512, 16]], 0, [1]),
        ('add', [[512, 16]], 512 * 16 * 4, [2, 1]),
        ('Linear', [[512, 2]], 0, [1]),
        ('output', [[512, 2]], 0, [1]),
    ]


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.weight

    def extra_repr(self):
        raise AttributeError('nobody has ever printed it')


class Awkward(torch.nn.Module):
    """It reads a value, ties weights, writes in place and through views, and makes a layer as it runs."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(4, 8)
        self.same = torch.nn.Identity()
        self.scale = Scale()
        self.lazy = torch.nn.LazyLinear(8)
        self.act = torch.nn.ReLU(inplace=True)
        self.head = torch.nn.Linear(8, 4, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) if tokens.sum() > 0 else None
        both = torch.zeros(2, *x.shape, device=x.device)
        both[0] = self.scale(self.same(x))
        both[1] = self.act(self.lazy(x.transpose(0, 1).contiguous())).transpose(0, 1)
        return {'logits': self.head(torch.nn.Tanh()(both))}


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
def test_any_model_that_can_be_profiled_is_drawn(tmp_path, precision):
    profiler = MemoryProfiler({'tokens': torch.ones(2, 3, dtype=torch.long)}, precision=precision)
    picture, cost = only_picture(tmp_path, Awkward, profiler)
    assert wiring(picture) == [
        ('tokens', []),
        ('embed', [1]),
        ('scale', [1]),
        ('lazy', [2]),
        ('act', [1]),
        ('copy', [3, 1]),
        ('tanh', [1]),
        ('head', [1]),
        ('output', [1]),
    ]
    assert picture.nodes[2].name == 'Scale'
    check_sums(picture, cost)
    assert cost.peak_allocated == profiler(Awkward()).peak_allocated


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.pool = torch.nn.MultiheadAttention(8, 4, batch_first=True)

    def forward(self, x):
        x = self.stack(x, torch.full((5, 5), -torch.inf, device=x.device).triu(1), is_causal=True)
        return self.pool(x, x, x)[0]


def test_attention_unfolds_also_under_a_mask(tmp_path):
    picture, cost = only_picture(tmp_path, Masked, MemoryProfiler(torch.empty(2, 5, 8)))
    fused = [node for node in picture.nodes if node.path == 'stack.layers.1.self_attn']
    assert [node.name for node in fused] == ['linear', 'attention', 'linear']
    assert all('num_heads=2' in node.settings for node in fused)
    unfused = [node.name for node in picture.nodes if node.path == 'pool']
    assert unfused == ['linear', 'mul', 'matmul', 'softmax', 'matmul', 'linear']
    assert fused[-1].shapes == [[2, 5, 8]]  # what the module returns, and not its projection's 10 rows
    check_sums(picture, cost)


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))


@pytest.mark.parametrize('calls_parts', [False, True])
def test_a_followed_run_shows_the_candidate_as_it_trains(tmp_path, calls_parts):
    def train(model_cls):
        if not current_trial().profiling:
            return 1
        model = model_cls().cuda()
        teacher = two_layers().cuda()
        model(torch.ones(1, 8).cuda())  # a look at the shapes
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            x = torch.ones(32, 8).cuda()
            output = model[1](model[0](x)) if calls_parts else model(x)
            torch.nn.MSELoss()(output, teacher(x).detach()).backward()
            optimizer.step()

    picture, _ = only_picture(tmp_path, two_layers, RunProfiler(), train)
    assert wiring(picture) == [('input', []), ('0', [1]), ('1', [1]), ('output', [1])]
    assert (picture.nodes[1].shapes, picture.nodes[1].kept_bytes) == ([[32, 16]], 32 * 16 * 4)


def test_a_run_that_never_calls_the_candidate_says_so(tmp_path):
    def train(model_cls):
        if current_trial().profiling:
            model_cls().cuda()[0].weight.sum().backward()
        return 1

    picture, _ = only_picture(tmp_path, two_layers, RunProfiler(), train)
    assert picture.nodes is None and 'called no module' in picture.problem and picture.timeline


def test_the_steps_to_any_trial_are_drawn_on_request(copied):
    other = copied.trials[7]
    assert other.id not in gallery_of(copied).steps
    assert copied.report(trials=[other.id]).is_file()  # a loaded run has no code to draw with
    experiment = RetiariiExperiment(runs.Net(), FunctionalEvaluator(runs.score), strategy=strategy.Random())
    experiment.resume(copied.directory)
    experiment.report(trials=[other.id])
    assert picture_of(copied, other, len(other.history) - 1).nodes
    for each in (copied, experiment):
        with pytest.raises(ValueError, match='no trial 99. Its trials are 1 to'):
            each.report(trials=[99])


def test_a_run_without_a_profiler_gets_pictures_as_the_page_advises(tmp_path, make_config, monkeypatch):
    experiment = runs.search(tmp_path, chooser=strategy.GridSearch(), max_trial_number=6)
    with pytest.warns(UserWarning, match='set config.profiler'):
        assert experiment.report(trials=[1]).is_file()
    assert not gallery_of(experiment).pictures

    config = make_config(max_trial_number=6, profiler=runs.profiler())
    experiment.resume(experiment.directory, config)
    lacking = [trial for trial in experiment.trials if trial.id not in gallery_of(experiment).pictures]
    experiment.report(trials=[lacking[0].id])
    assert picture_of(experiment, lacking[0]).nodes and picture_of(experiment, lacking[0]).timeline

    monkeypatch.setattr(schedule, '_OTHERS_SECONDS', (1, 200))  # a longer search has time for all
    with Store.take(experiment.directory) as store:
        store.put(dataclasses.replace(experiment.trials[0], started=experiment.trials[0].started - 4000))
        store.commit()
        store_drawings(store, experiment.space, config)
    gallery = gallery_of(experiment)
    assert all(gallery.frame(trial, count) for trial in experiment.trials for count in range(len(trial.history) + 1))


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
    monkeypatch.setattr(schedule, '_PICTURE_SECONDS', (1, 1))
    experiment = treacherous_search(fault)
    experiment.run(make_config(platform, max_trial_number=1, profiler=runs.profiler()))
    assert not gallery_of(experiment).steps
    assert [node.name for node in picture_of(experiment, experiment.trials[0]).nodes] == ['x', 'Linear', 'output']


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_an_error_while_drawing_is_logged_with_its_traceback(platform, make_config, caplog):
    caplog.set_level(logging.DEBUG, 'retiarii_py')
    experiment = treacherous_search('raise')
    experiment.run(make_config(platform, max_trial_number=1, profiler=runs.profiler()))
    assert 'in forward' in caplog.text and 'LookupError: no such size' in caplog.text
    assert 'no such size' in picture_of(experiment, experiment.trials[0], 0).problem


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
    assert list(gallery_of(experiment).pictures) == [1]
    assert RetiariiExperiment.load(experiment.directory).report().is_file()  # the experiment itself would draw on


def test_a_worker_of_its_own_draws_the_steps(evolved, copied, make_config):
    other = copied.trials[7]
    with Store.take(copied.directory) as store:
        store_drawings(store, evolved.space, make_config('local', profiler=runs.profiler()), [other.id])
    *_, model, _ = mutators.replay(evolved.space, other.history)
    check_sums(picture_of(copied, other, len(other.history) - 1), runs.profiler()(model.build()))


def test_when_time_is_short_the_steps_between_trials_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, '_STEPS_SECONDS', (-1, -1))
    gallery = gallery_of(runs.search(tmp_path, profiler=runs.profiler(), max_trial_number=2))
    assert list(gallery.pictures) == [1, 2] and not gallery.steps


def test_the_front_whose_steps_come_first_is_that_of_the_objectives(tmp_path):
    facts = {'optimize_mode': 'maximize', 'objectives': [('default', 'maximize'), ('latency', 'minimize')]}
    trials = [
        Trial(number, 'succeeded', {}, metric=number, details={'measures': {'latency': latency}})
        for number, latency in enumerate([1, 9, 5], start=1)
    ]
    with Store.create(tmp_path / 'run', facts) as store:
        assert [trial.id for trial in schedule._front(trials, store)] == [1, 3]


class Activation(ModuleMutator):
    def mutate_module(self, name, module):
        return self.choice({'same': module, 'tanh': torch.nn.Tanh()})


def test_a_checkpointed_trial_of_a_mutated_network_shows_its_planned_step(tmp_path):
    layers = [layer for _ in range(12) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
    network, profiler = torch.nn.Sequential(*layers), MemoryProfiler(torch.empty(65536, 64), gpu='L40S')
    limit = int(0.75 * profiler(network).peak_reserved)
    fields = {'profiler': profiler, 'memory_limit': limit, 'over_memory': 'checkpoint'}
    experiment = runs.search(tmp_path, network, lambda model_cls: 1, strategy.GridSearch(), [Activation('1')], **fields)
    trial = experiment.trials[1]
    picture = picture_of(experiment, trial)
    assert 'checkpoint_plan' in trial.details
    assert picture.timeline['peak']['allocated'] == trial.cost.peak_allocated < limit
    assert picture.nodes[2].name == 'Tanh'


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
    nodes = picture_of(experiment, experiment.trials[0]).nodes
    assert (nodes[0].shapes, nodes[-2].path) == ([[4, 8]], 'head')
