"""A trial that is paused or killed ends as one that ran through."""

import itertools
import os
import random
import signal

import numpy
import pytest
import torch

from retiarii_py import current_trial, report_intermediate_result, resumable, save_weights, strategy
from retiarii_py.evaluator.loop_objects import LoopObjects
from retiarii_py.strategy.scheduler import Resume, Scheduler
from retiarii_py.strategy.stopping import StoppingRule
from tests.experiment.parts import Sized, search, statuses, wait_for

EPOCHS = 4


def train(model_cls, dies_at=None, of=signal.SIGINT):
    model = torch.nn.Sequential(model_cls(), torch.nn.Dropout(0.3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    generator = torch.Generator().manual_seed(0)
    kept = {'total': 0.0}
    for epoch in resumable(range(EPOCHS), model, optimizer, schedule, generator, kept):
        with (current_trial().directory / 'epochs').open('a') as file:
            file.write(str(epoch))
        x = torch.randn(8, 2, generator=generator) + random.random() + numpy.random.rand()
        loss = model(x).square().mean()
        loss.backward()
        if epoch % 2:  # gradients accumulate over two steps
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        kept['total'] += loss.item()
        report_intermediate_result(loss)
        if epoch == dies_at and not (marker := current_trial().directory / 'died').exists():
            marker.touch()
            os.kill(os.getpid(), of)
    save_weights(model[0])
    return kept['total'] + loss.item()


class TakesTurns(Scheduler):
    """Pauses every trial after every step."""

    def reset(self):
        self.waiting = []

    def ask(self):
        sample = self.space.walk(lambda decision: 0)
        fresh = next((each for size in (1, 2) if self.is_new(each := {**sample, 'size': size})), None)
        if fresh and self.trials_left:
            return fresh
        return Resume(self.waiting.pop(0)) if self.waiting else None

    def should_pause(self, trial):
        return True

    def paused(self, trial):
        self.waiting.append(trial.id)


def results(experiment):
    models = experiment.export_top_models(2, formatter='instance')
    weights = [model.layer.weight.tolist() for model in models]
    return [(trial.metric, trial.intermediate_metrics) for trial in experiment.trials], weights


def epochs_run(experiment):
    return [(trial.directory / 'epochs').read_text() for trial in experiment.trials]


@pytest.fixture
def straight(make_config):
    (experiment := search(train, Sized([1, 2]))).run(make_config(seed=0))
    return results(experiment)


@pytest.mark.parametrize(('platform', 'workers'), [('inline', 1), ('local', 2)])
def test_paused_trials_end_like_those_that_ran_through(make_config, straight, platform, workers):
    experiment = search(train, Sized([1, 2]), TakesTurns())
    experiment.run(make_config(platform, seed=0, trial_concurrency=workers, max_trial_number=2))
    assert results(experiment) == straight and epochs_run(experiment) == ['0123'] * 2
    assert not list(experiment.directory.glob('trials/*/resumable'))


def test_an_interrupted_trial_goes_on_from_its_last_saved_step(make_config, straight, monkeypatch):
    monkeypatch.setattr('retiarii_py.evaluator.resuming._QUICK_SECONDS', 60)
    (experiment := search(train, Sized([1, 2]), dies_at=2)).run(make_config(seed=0))
    experiment.resume(experiment.directory)
    for state in experiment.directory.glob('trials/2/resumable/*'):
        state.write_bytes(b'')
    experiment.resume(experiment.directory)
    assert results(experiment) == straight and epochs_run(experiment) == ['01223', '0120123']


def test_a_trial_whose_worker_is_killed_goes_on_in_another(make_config, straight):
    (experiment := search(train, Sized([1, 2]), dies_at=2, of=signal.SIGKILL)).run(make_config('local', seed=0))
    assert results(experiment) == straight


def test_the_answer_to_a_killed_worker_does_not_reach_the_next(make_config, tmp_path):
    pids = tmp_path / 'pids'

    def loop(model_cls):
        with pids.open('a') as file:
            print(os.getpid(), file=file)
        for step in resumable(range(5)):
            report_intermediate_result(step)
        return 1

    class KillsWhileItThinks(StoppingRule):
        def should_stop(self, trial_id, step, score):
            if step == 1 and len(pids.read_text().split()) == 1:
                os.kill(int(pids.read_text()), signal.SIGKILL)
                wait_for(lambda: len(pids.read_text().split()) == 2)
            return step == 2

    config = make_config('local', early_stopping=KillsWhileItThinks(), max_total_steps=4)
    (experiment := search(loop, Sized([1, 2]))).run(config)
    assert [trial.intermediate_metrics for trial in experiment.trials] == [[0, 1, 2], [0]]


@pytest.mark.parametrize('afterwards', [TakesTurns, strategy.GridSearch])
def test_paused_trials_wait_for_a_larger_budget(make_config, straight, afterwards):
    (first := search(train, Sized([1, 2]), TakesTurns())).run(make_config(seed=0, max_total_steps=3))
    assert [(trial.status, len(trial.intermediate_metrics)) for trial in first.trials] == [('paused', 2), ('paused', 1)]
    (second := search(train, Sized([1, 2]), afterwards())).resume(first.directory, make_config(max_total_steps=8))
    assert results(second) == straight


def plain_loop(model_cls):
    for epoch in range(EPOCHS):
        report_intermediate_result(epoch)
    return 1


@pytest.mark.parametrize(('budget', 'expected'), [(8, ['succeeded'] * 2), (9, ['succeeded', 'succeeded', 'pruned'])])
def test_the_budget_in_steps_holds_for_any_strategy(make_config, budget, expected):
    (experiment := search(plain_loop)).run(make_config(max_total_steps=budget))
    assert statuses(experiment) == expected
    assert sum(len(trial.intermediate_metrics) for trial in experiment.trials) == budget
    experiment.resume(experiment.directory, make_config(max_total_steps=12))
    assert statuses(experiment) == ['succeeded'] * 3


def test_the_console_counts_steps_if_they_are_the_only_budget(make_config, capsys):
    (experiment := search(plain_loop)).run(make_config(max_total_steps=4, max_trial_number=None))
    experiment.resume(experiment.directory, make_config(max_total_steps=9, max_trial_number=None))
    output = capsys.readouterr().out
    assert '[4/4 steps] trial 1 succeeded' in output and '[8/9 steps] trial 2 succeeded' in output


def test_an_evaluator_that_saves_nothing_is_only_stopped(make_config, capsys):
    (experiment := search(plain_loop, searcher=TakesTurns())).run(make_config())
    assert statuses(experiment) == ['pruned'] * 2
    assert capsys.readouterr().err.count('can only stop trials') == 1


def test_loops_in_a_row_and_inside_each_other(make_config):
    def staged(model_cls):
        done = []
        for stage in 'ab':
            for epoch in resumable(range(3), done):
                done += [f'{stage}{epoch}{batch}' for batch in resumable('xy')]
                report_intermediate_result(len(done))
        return {'default': 1, 'done': ' '.join(done)}

    (paused := search(staged, Sized([1, 2]), TakesTurns())).run(make_config())
    (straight := search(staged, Sized([1]))).run(make_config())
    assert paused.trials[0].metrics == straight.trials[0].metrics
    assert paused.trials[0].intermediate_metrics == [2, 4, 6, 8, 10, 12]


def over_batches(model_cls):
    model = torch.nn.Sequential(model_cls(), torch.nn.Dropout(0.3))
    scale = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), scale], 0.1)
    shuffled = torch.utils.data.DataLoader(torch.randn(8, 2), 4, shuffle=True)
    seeded = torch.utils.data.DataLoader(torch.randn(8, 2), 4, shuffle=True, generator=torch.Generator())
    generators = numpy.random.default_rng(0), numpy.random.RandomState(0), random.Random(0)
    held = {'model': model, 'others': [optimizer, scale], 'total': 0.0}
    batches = itertools.chain(shuffled, shuffled, shuffled)
    for step, x in resumable(enumerate(batches), held, seeded, generators, None):
        if step == 1:
            model[0].layer.bias.requires_grad = False
        loss = model(scale * x + next(iter(seeded)) + sum(each.random() for each in generators)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        held['total'] += loss.item()
        report_intermediate_result(loss)
    assert held['model'] is model
    return held['total']


def test_a_loop_over_shuffled_batches_with_its_objects_in_a_dict(make_config):
    (paused := search(over_batches, Sized([1, 2]), TakesTurns())).run(make_config(seed=0))
    (straight := search(over_batches, Sized([1, 2]))).run(make_config(seed=0))
    assert statuses(paused) == ['succeeded'] * 2
    assert [trial.metric for trial in paused.trials] == [trial.metric for trial in straight.trials]


def test_an_optimizer_from_inside_the_loop_does_not_come_back_without_its_model(make_config):
    def loop(model_cls):
        model = model_cls()
        held = {}
        for step in resumable(range(3), model, held):
            held.setdefault('optimizer', torch.optim.SGD(model.parameters(), 0.1))
            report_intermediate_result(step)
        return 1

    (experiment := search(loop, Sized([1, 2]), TakesTurns())).run(make_config())
    assert 'an optimizer that was made inside its loop' in experiment.trials[0].error


def test_what_cannot_be_restored_is_refused_at_once():
    with pytest.raises(TypeError, match='cannot restore a float'):
        resumable(range(3), 0.5)


def forgets_things(model_cls):
    model, average = model_cls(), model_cls()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    best, waited, history = 1e9, 0, []
    for position, _ in enumerate(resumable(range(2), model)):
        loss = model(torch.ones(8, 2)).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        average.load_state_dict(model.state_dict())
        history.append(loss.item())
        if history[-1] < best:
            best = history[-1]
        else:
            waited += position
        report_intermediate_result(loss)
    return best


def forgets_nothing(model_cls):
    model, teacher = model_cls(), model_cls()
    layer = model.layer
    optimizer = torch.optim.Adam(model.parameters())
    schedulers = torch.optim.lr_scheduler
    warm_up = schedulers.LinearLR(optimizer)
    schedule = schedulers.SequentialLR(optimizer, [warm_up, schedulers.StepLR(optimizer, 1)], [5])
    history, losses, loss, x = [], [], 0.0, torch.ones(8, 2)
    batches = 0
    for _ in resumable(range(2), model, optimizer, schedule, {'history': history}):
        total, losses = 0.0, []
        x = x.to('cpu')
        learning = filter(lambda weight: weight.requires_grad, model.parameters())
        for weight in learning:
            weight.grad = None
        for _ in range(2):
            loss = (layer(x) - teacher(x)).square().mean()
            loss.backward()
            optimizer.step()
            total += loss.item()
            losses.append(loss.item())
            batches += 1
        schedule.step()
        history.append(sum(each for each in losses))
        report_intermediate_result(total / batches)
        batches = 0
    return loss


@pytest.mark.parametrize('platform', ['inline', 'local'])
def test_what_would_start_over_is_named_once(platform, make_config, capsys):
    (experiment := search(forgets_things, Sized([1, 2]))).run(make_config(platform))
    lost = ['average', 'best', 'history', 'optimizer', 'position', 'schedule', 'waited']
    assert [trial.details['unsaved'] for trial in experiment.trials] == [lost] * 2
    assert capsys.readouterr().err.count(f'changes {", ".join(lost)}, which') == 1


def test_a_loop_that_saves_all_gets_no_warning(make_config, capsys):
    (experiment := search(forgets_nothing, Sized([1]))).run(make_config())
    assert statuses(experiment) == ['succeeded'] and 'resumable' not in capsys.readouterr().err


def test_added_groups_of_named_parameters_and_states_without_groups_are_restored():
    model = torch.nn.Linear(2, 2)
    grown, fresh = (torch.optim.Adam([('bias', model.bias)]) for _ in range(2))
    grown.add_param_group({'params': [('weight', model.weight)]})
    state = LoopObjects([model, grown]).state({})
    LoopObjects([model, fresh]).restore(state)
    assert [group['param_names'] for group in fresh.param_groups] == [['bias'], ['weight']]
    del state['groups']
    LoopObjects([model, fresh]).restore(state)


def test_a_group_that_the_loop_added_to_its_optimizer_is_restored(make_config):
    def thaws(model_cls):
        model = model_cls()
        optimizer = torch.optim.Adam([model.layer.bias], 0.1)
        for epoch in resumable(range(EPOCHS), model, optimizer):
            if epoch == 1:
                optimizer.add_param_group({'params': [model.layer.weight], 'lr': 0.01})
            model.zero_grad()
            loss = model(torch.randn(8, 2)).square().mean()
            loss.backward()
            optimizer.step()
            report_intermediate_result(loss)
        save_weights(model)
        return loss

    (through := search(thaws, Sized([1, 2]))).run(make_config(seed=0))
    (paused := search(thaws, Sized([1, 2]), TakesTurns())).run(make_config(seed=0))
    assert len(paused.trials[0].details['pauses']) == EPOCHS - 1
    assert results(paused) == results(through)
