"""Learning that waits for a count, in a loop that is cut short. It is counted in full, or gets a note."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from retiarii_py.profiler import profile_run
from tests.profiler.run.test_loops_against_cpu import X, accuracy, adam, net, update

STEPS = 100_000


def partly_frozen(width):
    model = net(width).cuda()
    model[:4].requires_grad_(False)
    return model


def after_acting(start, every=1):
    model = net(2048).cuda()
    optimizer = adam(model)
    for step in range(STEPS):
        with torch.no_grad():
            model(X[:1].cuda()).argmax().item()
        if step > start and step % every == 0:
            update(optimizer, model(X.repeat(8, 1).cuda()).sum())


def every_fourth_step_after_acting(start):
    after_acting(start, every=4)


def by_a_second_optimizer(start, steps=range(STEPS)):
    generator, critic = net(2048).cuda(), net(2048).cuda()
    first, second = adam(generator), adam(critic)
    for step, _ in enumerate(steps):
        update(first, generator(X.repeat(8, 1).cuda()).sum())
        if step > start:
            update(second, critic(X.repeat(8, 1).cuda()).sum())
    accuracy(generator, 'cuda', 64)


def by_a_rare_and_larger_step(start):
    generator, critic = net(2048).cuda(), net(2048).cuda()
    first, second = adam(generator), adam(critic)
    for step in range(STEPS):
        update(first, generator(X.cuda()).sum())
        if step > start and step % 50 == 0:
            update(second, critic(X.repeat(32, 1).cuda()).sum())


def by_thawing(start):
    model = partly_frozen(2048)
    optimizer = adam(model)
    for step in range(STEPS):
        if step > start:
            model.requires_grad_(True)
        update(optimizer, model(X.repeat(8, 1).cuda()).sum())
    accuracy(model, 'cuda', 64)


def by_thawing_after_the_update(start):
    model = partly_frozen(2048)
    optimizer = adam(model)
    for step in range(STEPS):
        update(optimizer, model(X.cuda()).sum())
        if step > start:
            model.requires_grad_(True)
    accuracy(model, 'cuda', 64)


def keeping_outputs(start):
    model = net(2048).cuda()
    optimizer = adam(model)
    kept = []
    for step in range(STEPS):
        with torch.no_grad():
            model(X[:1].cuda())
        if step > start:
            output = model(X.cuda())
            update(optimizer, output.sum())
            kept.append(output.detach())


@pytest.mark.parametrize(
    'train',
    [after_acting, every_fourth_step_after_acting, by_a_second_optimizer, by_thawing, by_thawing_after_the_update],
)
def test_a_late_start_needs_as_much_as_an_early_one(train):
    late = profile_run(train, start=5000)
    early = profile_run(train, start=-1)
    assert late.peak_allocated == pytest.approx(early.peak_allocated, rel=0.001)
    assert late.notes == early.notes


def test_a_single_epoch_names_what_it_did_not_reach():
    loader = DataLoader(range(STEPS))
    line, optimizer = profile_run(by_a_second_optimizer, 5000, loader).notes
    assert '(`update(second, critic(X.repeat(8, 1).cuda()).sum())`) waits for a step that was left out' in line
    assert optimizer == 'one optimizer (Adam) had yet to update, so its steps are not counted'
    assert not profile_run(by_a_second_optimizer, -1, loader).notes


def test_a_rare_step_that_starts_late_is_taken_twice():
    late = profile_run(by_a_rare_and_larger_step, start=5000)
    assert late.peak_allocated == profile_run(by_a_rare_and_larger_step, start=-1).peak_allocated


def test_what_is_kept_after_a_late_start_is_counted():
    late = profile_run(keeping_outputs, start=5000)
    assert late.peak_allocated == pytest.approx(profile_run(keeping_outputs, start=-1).peak_allocated, rel=0.001)
    assert 'turns left out' in late.notes[0]


def test_a_step_that_a_jump_passes_over_is_named():
    def train(state):
        state.model = partly_frozen(64)
        optimizer = adam(state.model)
        for step in range(STEPS):
            if step == 5000:
                state.model.requires_grad_(True)
            update(optimizer, state.model(X.cuda()).sum())
        for step in range(STEPS):
            if step == 5000:
                optimizer = adam(state.model)
            update(optimizer, state.model(X.cuda()).sum())
        accuracy(state.model, 'cuda', 64)

    thawing, replacing = profile_run(train, SimpleNamespace()).notes
    assert '(`state.model.requires_grad_(True)`) waits for a step' in thawing
    assert '(`optimizer = adam(state.model)`) waits for a step' in replacing


def test_a_switch_that_is_off_and_a_warm_up_of_the_rate_get_no_note():
    def train(distills=False):
        model, teacher = net().cuda(), net().cuda()
        optimizer = adam(model)
        for step in range(STEPS):
            if step < 100:
                optimizer.param_groups[0]['lr'] = step / 1000
            loss = model(X.cuda()).sum()
            if distills and step > 5000:
                loss += teacher(X.cuda()).sum()
            update(optimizer, loss)
        accuracy(model, 'cuda', 64)

    assert not profile_run(train).notes


def thawing_at(start, steps, seen):
    model = partly_frozen(64)
    optimizer = adam(model)
    for step in range(steps):
        seen.append(int(step))
        if step >= start:
            model.requires_grad_(True)
        update(optimizer, model(X.cuda()).sum())
    accuracy(model, 'cuda', 64)


@pytest.mark.parametrize('steps', [3, 5, 20, STEPS])
def test_each_number_comes_once_and_in_order(steps):
    seen = []
    profile_run(thawing_at, steps // 2, steps, seen)
    assert seen == sorted(set(seen))
    assert seen[-1] == steps - 1
    assert len(seen) < 10


def test_a_start_just_before_the_end_is_named():
    (note,) = profile_run(thawing_at, STEPS - 5, STEPS, []).notes
    assert 'began to learn in the last turn' in note
