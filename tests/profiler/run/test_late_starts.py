"""Learning that waits for a count, in a loop that is cut short. It is counted in full, or gets a note."""

import pytest
import torch
from torch.utils.data import DataLoader

from retiarii_py.profiler import profile_run
from tests.profiler.run.test_loops_against_cpu import X, accuracy, adam, net, update

STEPS = 100_000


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


def by_thawing(start):
    model = net(2048).cuda()
    model[:4].requires_grad_(False)
    optimizer = adam(model)
    for step in range(STEPS):
        if step > start:
            model.requires_grad_(True)
        update(optimizer, model(X.repeat(8, 1).cuda()).sum())
    accuracy(model, 'cuda', 64)


@pytest.mark.parametrize('train', [after_acting, every_fourth_step_after_acting, by_a_second_optimizer, by_thawing])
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


def test_a_step_that_a_jump_passes_over_is_named():
    def train():
        model = net().cuda()
        model[:4].requires_grad_(False)
        optimizer = adam(model)
        for step in range(STEPS):
            if step == 5000:
                model.requires_grad_(True)
            update(optimizer, model(X.cuda()).sum())
        accuracy(model, 'cuda', 64)

    (note,) = profile_run(train).notes
    assert '(`model.requires_grad_(True)`) waits for a step' in note


def test_a_loop_with_a_new_optimizer_in_each_turn_goes_back_only_once():
    turns = []

    def train():
        model = net().cuda()
        for step in range(STEPS):
            turns.append(step)
            update(adam(model), model(X.cuda()).sum())

    profile_run(train)
    assert 0 < len(turns) < 100
