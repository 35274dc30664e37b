"""A run is left in the middle of its epochs. A later stage gets a note, and harmless last lines get none."""

import copy
import runpy
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from retiarii_py.profiler import profile_run
from tests.profiler.run.test_loops_against_cpu import DATA, X, accuracy, adam, epoch, net, update
from tests.profiler.run.test_trainers import loader, module_of


def learn(model):
    optimizer = adam(model)
    for _ in range(100):
        epoch(model, optimizer, 'cuda')
        accuracy(model, 'cuda', 64)


def score(model, batches):
    raise AssertionError('the code after the epochs must not run')


def by_a_function_named_so():
    def evaluate_all():
        score(model, None)

    model = net().cuda()
    learn(model)
    evaluate_all()


def by_calling_the_model():
    model = net().cuda()
    learn(model)
    with torch.no_grad():
        return model(X.cuda()).argmax(1)


def by_handing_over_a_loader():
    held_out = DataLoader(DATA, 1024)
    model = net().cuda()
    learn(model)
    print(score(model, held_out))


def within_a_loop_over_seeds():
    for seed in (1, 2, 3):
        model = net().cuda()
        learn(model)
        score(model, f'test-{seed}')


class Solver:
    def __init__(self):
        self.model = net().cuda()

    def solve(self):
        learn(self.model)
        return self.model(X.cuda())


def by_an_attribute():
    Solver().solve()


def by_a_method_of_the_model():
    model = net().cuda()
    learn(model)
    model.forward(X.cuda())


def by_a_model_that_is_yet_to_be_loaded():
    held_out = DataLoader(DATA, 1024)
    learn(net().cuda())
    best = torch.load('best.pt')
    for _, (x, _) in enumerate(held_out):
        best(x.cuda())


def behind_a_switch_that_may_turn_on():
    model = net().cuda()
    has_improved = False
    learn(model)
    has_improved = True
    if has_improved:
        score(model, 'test')


def by_thawing_at_a_later_epoch():
    model = net().cuda()
    model[0].requires_grad_(False)
    optimizer = adam(model)
    for number in range(100):
        if number == 10:
            model.requires_grad_(True)
        epoch(model, optimizer, 'cuda')
        accuracy(model, 'cuda', 64)


def by_thawing_for_a_second_round():
    model = net().cuda()
    model[0].requires_grad_(False)
    learn(model)
    for weight in model.parameters():
        weight.requires_grad = True
    learn(model)


def by_a_new_size_at_a_later_epoch():
    model = net().cuda()
    optimizer = adam(model)
    batch_size = 64
    for number in range(100):
        if number in (30, 60):
            batch_size *= 2
        epoch(model, optimizer, 'cuda')
        accuracy(model, 'cuda', batch_size)


def by_a_teacher_after_a_warm_up():
    model, teacher = net().cuda(), net(4096).cuda()
    optimizer = adam(model)
    step = 0
    for _ in range(100):
        for x, _ in DataLoader(DATA, 64):
            with torch.autocast('cuda'):
                loss = model(x.cuda()).sum()
                if step > 1000 and teacher is not None:
                    loss = loss - teacher(x.cuda()).sum()
            update(optimizer, loss)
            step += 1
        accuracy(model, 'cuda', 64)


def by_an_average_that_starts_late():
    model = net().cuda()
    optimizer = adam(model)
    average = None
    for number in range(100):
        epoch(model, optimizer, 'cuda')
        if number >= 75 and average is None:
            average = AveragedModel(model)
        accuracy(model, 'cuda', 64)


def by_a_trainer():
    trainer = pl.Trainer(max_epochs=100)
    trainer.fit(module_of(pl)(), loader(8), loader(8, 50))
    trainer.test(dataloaders=loader(4096))


@pytest.mark.parametrize(
    ('train', 'line'),
    [
        (by_a_function_named_so, 'evaluate_all()'),
        (by_calling_the_model, 'return model(X.cuda()).argmax(1)'),
        (by_handing_over_a_loader, 'print(score(model, held_out))'),
        (within_a_loop_over_seeds, "score(model, f'test-{seed}')"),
        (by_an_attribute, 'return self.model(X.cuda())'),
        (by_a_method_of_the_model, 'model.forward(X.cuda())'),
        (by_a_model_that_is_yet_to_be_loaded, 'for _, (x, _) in enumerate(held_out):'),
        (behind_a_switch_that_may_turn_on, "score(model, 'test')"),
        (by_thawing_at_a_later_epoch, 'model.requires_grad_(True)'),
        (by_thawing_for_a_second_round, 'weight.requires_grad = True'),
        (by_a_new_size_at_a_later_epoch, 'batch_size *= 2'),
        (by_a_teacher_after_a_warm_up, 'loss = loss - teacher(x.cuda()).sum()'),
        (by_an_average_that_starts_late, 'average = AveragedModel(model)'),
        (by_a_trainer, 'trainer.test(dataloaders=loader(4096))'),
    ],
)
def test_a_stage_after_the_epochs_is_named_and_not_run(train, line):
    (note,) = profile_run(train).notes
    assert note.startswith('the run was left before') and f'(`{line}`)' in note


def test_a_loop_over_settings_is_named():
    def train(widths):
        for seed in (1, 2):
            torch.manual_seed(seed)
            for _, width in enumerate(widths):
                learn(net(width).cuda())

    (note,) = profile_run(train, [64, 4096]).notes
    assert note.startswith('the later turns') and '(`for _, width in enumerate(widths):`)' in note
    assert not profile_run(train, [64]).notes


def test_a_loop_around_the_epochs_is_named_unless_it_only_repeats_them():
    def tasks():
        for task in range(3):
            learn(net(64 << task).cuda())

    def folds():
        for _fold in range(5):
            learn(net().cuda())

    def ensemble():
        members = []
        for _fold in range(5):
            model = net().cuda()
            learn(model)
            members.append(model)

    assert '(`for task in range(3):`)' in profile_run(tasks).notes[0]
    assert '(`for _fold in range(5):`)' in profile_run(ensemble).notes[0]
    assert not profile_run(folds).notes


def test_what_the_last_epoch_has_done_needs_no_note():
    def train():
        model = net().cuda()
        model[:3].requires_grad_(False)
        optimizer = adam(model)
        for number in range(100):
            if number >= 10:
                model[2].requires_grad_(True)
                size = 1024
            else:
                size = 64
            for phase in ['train', 'val']:
                if phase == 'train':
                    model.train()
                    for x, _ in DataLoader(DATA, size // 4):
                        update(optimizer, model(x.cuda()).sum())
                else:
                    accuracy(model, 'cuda', size)
        raise AssertionError('the code after the epochs must not run')

    result = profile_run(train)
    assert (result.notes, result.peak_part) == ((), 'validation')


@pytest.mark.parametrize('breaks', [True, False])
def test_a_last_epoch_that_does_not_train_leads_to_no_code_after_the_loop(breaks):
    def breaking(model, optimizer):
        for number in range(1000):
            if number >= 20:
                break
            epoch(model, optimizer, 'cuda')
            accuracy(model, 'cuda', 64)

    def only_validating(model, optimizer):
        for number in range(21):
            accuracy(model, 'cuda', 64)
            if number < 20:
                epoch(model, optimizer, 'cuda')

    def train():
        model = net().cuda()
        (breaking if breaks else only_validating)(model, adam(model))
        raise AssertionError('the code after the epochs must not run')

    assert not profile_run(train).notes


@pytest.mark.parametrize('copies', [True, False])
def test_gathering_epochs_that_may_stop_early_lead_to_no_code_after_the_loop(copies):
    def train():
        model = net().cuda()
        optimizer = adam(model)
        states = []
        for _ in range(100):
            epoch(model, optimizer, 'cuda')
            accuracy(model, 'cuda', 64)
            states.append(copy.deepcopy(model.state_dict()) if copies else model.state_dict())
            if len(states) > 2:
                break
        raise AssertionError('the code after the epochs must not run')

    notes = profile_run(train).notes
    assert ['It may end early' in note for note in notes] == [True] * copies


def test_what_the_first_turn_has_done_needs_no_note():
    def train():
        model = net().cuda()
        optimizer = adam(model)
        for _ in range(100):
            for position, (x, _) in enumerate(DataLoader(DATA, 64)):
                if position == 0:
                    batch_size = len(x)
                update(optimizer, model.train()(x.cuda()).sum() / batch_size)
            accuracy(model, 'cuda', 64)

    assert not profile_run(train).notes


def test_an_optimizer_that_has_yet_to_start_is_named():
    def train(of_the_model):
        model = net().cuda()
        waiting = torch.optim.RMSprop((model if of_the_model else net().cuda()).parameters())
        learn(model)
        return waiting

    assert profile_run(train, False).notes == (
        'one optimizer (RMSprop) had yet to update, so its steps are not counted',
    )
    assert not profile_run(train, True).notes


def test_the_history_of_lbfgs_is_taken_to_be_full():
    def train(history_size):
        model = net().cuda()
        optimizer = torch.optim.LBFGS(model.parameters(), history_size=history_size)
        for _ in range(100):
            optimizer.step(lambda: (loss := model(X.cuda()).sum()).backward() or loss)

    short, long = profile_run(train, 10), profile_run(train, 100)
    vectors = (long.peak_allocated - short.peak_allocated) / (4 * long.params)
    assert vectors == pytest.approx(2 * 90, rel=0.01) and 'the history of L-BFGS is taken to be full' in long.notes


@pytest.mark.parametrize('freezes', [True, False])
def test_a_lighter_last_epoch_is_named(freezes):
    def train():
        model = net().cuda()
        optimizer = adam(model)
        for number in range(100):
            model[0].requires_grad_(not freezes or number < 90)
            model.train()
            for x, _ in DataLoader(DATA, 64 if freezes or number < 90 else 16):
                update(optimizer, model(x.cuda()).sum())
            accuracy(model, 'cuda', 64)

    (note,) = profile_run(train).notes
    assert note.startswith('the last epoch is lighter')


class Thaw(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 5:
            module.unfreeze()


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        ({'callbacks': [pl.callbacks.BackboneFinetuning(5)]}, ['BackboneFinetuning may thaw weights']),
        ({'callbacks': [Thaw()]}, ['Thaw may thaw weights']),
        ({'reload_dataloaders_every_n_epochs': 10}, ['the trainer reloads its data loaders']),
        ({}, []),
    ],
)
def test_what_a_trainer_changes_at_a_later_epoch_is_named(arguments, expected):
    def train():
        module = module_of(pl)()
        module.backbone = module.model[0].requires_grad_(False)
        pl.Trainer(max_epochs=100, **arguments).fit(module, loader(8), loader(8, 50))

    notes = profile_run(train).notes
    assert len(notes) == len(expected) and all(map(str.startswith, notes, expected))


def test_saving_and_repeating_the_validation_need_no_note(tmp_path):
    def validate(model):
        return accuracy(model, 'cuda', 64)

    def train(only_test=False):
        model = net().cuda()
        optimizer = adam(model)
        if not only_test:
            for _ in range(100):
                epoch(model, optimizer, 'cuda')
                validate(model)
                model.train()
        else:
            score(model, 'test')
        model.eval()
        torch.save(model, tmp_path / 'latest.pt')
        print(model)
        return validate(model)

    assert not profile_run(train).notes


def test_switched_off_stages_and_reports_need_no_note():
    def train(options, trainer, generate_report, ema=None):
        model = net().cuda()
        learn(model)
        if ema is not None:
            ema(X)
        if options.do_predict and len(DATA):
            score(model, 'test')
        model.requires_grad_(True)
        model.train(False)
        trainer.evaluate()
        with torch.inference_mode():
            generate_report()

    assert not profile_run(train, SimpleNamespace(do_predict=False), type('Trainer', (), {})(), print).notes


def test_a_script_gets_the_note_too(tmp_path):
    script = tmp_path / 'train.py'
    script.write_text(f'from {__name__} import learn, net\nmodel = net().cuda()\nlearn(model)\nmodel(data)\n')
    (note,) = profile_run(runpy.run_path, str(script)).notes
    assert f'{script}:4 (`model(data)`)' in note
