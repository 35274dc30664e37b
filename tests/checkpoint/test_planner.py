import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from retiarii_py.checkpoint import LimitTooLow, Plan, apply_plan, find_plan, fit_to_memory
from retiarii_py.profiler import on_meta, profile
from tests.checkpoint.models import (
    LARGE,
    WIDTH,
    Looping,
    Stack,
    UNet,
    Untraceable,
    assert_same_training,
    smallest,
    step,
    tightest,
)


def test_a_model_that_fits_comes_back_unchanged():
    model = Stack()

    assert fit_to_memory(model, LARGE, '100GiB') is model
    assert fit_to_memory(fit_to_memory(model, LARGE, smallest(model)), LARGE, '100GiB') is model


@pytest.mark.parametrize(('kind', 'over'), [(Stack, 'graph'), (Untraceable, 'modules'), (Looping, 'modules')])
def test_every_limit_from_the_smallest_has_a_plan_that_the_profiler_confirms(kind, over):
    model = kind()
    whole, least = profile(model, LARGE), smallest(model)
    extra = []
    for limit in range(least, whole.peak_allocated, (whole.peak_allocated - least) // 6):
        plan = find_plan(model, LARGE, limit)
        result = profile(apply_plan(model, plan), LARGE)
        extra.append(plan.extra_flops)

        assert result.fits(limit) and plan.over == over
        assert (plan.peak_allocated, plan.peak_reserved) == (result.peak_allocated, result.peak_reserved)
        assert plan.extra_flops == pytest.approx(result.step_flops / whole.step_flops - 1)
    assert extra == sorted(extra, reverse=True) and extra[0] > extra[-1]
    assert least < whole.peak_allocated * 0.6


def test_an_impossible_limit_gives_the_smallest_possible_one():
    model = Stack()
    least = smallest(model)
    with pytest.raises(ValueError, match=f'smallest possible limit is {least} bytes') as error:
        fit_to_memory(model, LARGE, least - 1)

    assert pickle.loads(pickle.dumps(error.value)).smallest == least


def test_no_limit_below_the_smallest_has_a_plan():
    model = UNet()
    least = smallest(model)
    for share in (0.9, 0.97, 0.99):
        with pytest.raises(LimitTooLow) as error:
            find_plan(model, LARGE, least * share)
        assert error.value.smallest == least


def test_inference_cannot_be_helped():
    whole = profile(Stack(), LARGE, training=False)

    assert whole.peak_allocated <= smallest(Stack(), training=False) <= whole.peak_reserved


def test_a_real_step_repeats_the_flops_that_the_plan_says():
    model, flops = Stack(), []
    plan = tightest(model)
    for module in (model, apply_plan(model, plan)):
        with FlopCounterMode(display=False) as counter:
            step(module, torch.randn(8, WIDTH))
        flops.append(counter.get_total_flops())

    assert flops[1] / flops[0] - 1 == pytest.approx(plan.extra_flops)


@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_a_real_step_needs_less_memory(kind):
    def peak(module):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            module(x).sum().backward()
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == '[memory]']).cumsum(0).max()

    model, x = kind(), torch.randn(4096, WIDTH)

    assert peak(fit_to_memory(model, LARGE, smallest(model))) < 0.55 * peak(model)


def test_a_plan_holds_under_a_tracker_with_global_hooks():
    tracking = pytest.importorskip('torch.distributed._tools.mem_tracker')
    model, peaks = Stack(), []
    for module in (model, apply_plan(model, tightest(model))):
        with tracking.MemTracker() as tracker:
            module(torch.randn(4096, WIDTH)).sum().backward()
        peaks.append(tracker.get_tracker_snapshot('peak')[torch.device('cpu')]['Total'])

    assert peaks[1] < 0.55 * peaks[0]


def test_a_later_hook_that_hides_the_cuts_gets_a_warning():
    model = Stack()
    reference, planned = copy.deepcopy(model), apply_plan(model, tightest(model))
    planned.blocks.register_forward_hook(lambda *call: None)

    with pytest.warns(UserWarning, match="cuts inside 'blocks'"):
        assert_same_training(planned, reference)


@pytest.mark.parametrize('cost', ['flops', 'time'])
@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_planning_leaves_the_model_as_it_was(kind, cost):
    model, x = kind().eval(), torch.empty(1 << 17, WIDTH, device='meta')
    limit = profile(model, x).peak_allocated * 0.8
    reference, seed = copy.deepcopy(model), torch.get_rng_state()
    planned = fit_to_memory(model, x, limit, cost=cost)

    assert torch.equal(torch.get_rng_state(), seed)
    assert_close(model.state_dict(), reference.state_dict())
    assert not any(module.training for module in model.modules())
    assert planned is not model and profile(planned, x).fits(limit)
    assert_same_training(planned.train(), reference.train())


def test_a_residual_block_stays_whole():
    for segment in tightest(Stack()).segments:
        assert segment.first == 'stem' or segment.first.endswith('.first')
        assert segment.last == 'stem' or segment.last.endswith(':add')


def test_layers_under_long_skip_connections_are_planned():
    model = UNet()
    planned = fit_to_memory(copy.deepcopy(model), LARGE, profile(model, LARGE).peak_allocated // 2)

    assert_same_training(planned, model)


def test_a_long_chain_nests_deeply():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(130)))
    reference = copy.deepcopy(model)
    limit = profile(model, LARGE).peak_allocated // 15

    assert_same_training(fit_to_memory(model, LARGE, limit), reference, [torch.randn(4, WIDTH)])


@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_a_plan_made_on_meta_is_applied_in_another_process(kind):
    with on_meta():
        model = kind()
    plan = tightest(model)
    script = f"""
import copy, json, sys
from retiarii_py.checkpoint import Plan, apply_plan
from retiarii_py.profiler import profile
from tests.checkpoint import models
model = models.{kind.__name__}()
planned = apply_plan(copy.deepcopy(model), Plan.from_json(json.load(sys.stdin)))
models.assert_same_training(planned, model)
print(profile(planned, models.LARGE).peak_allocated)
"""
    done = subprocess.run(
        [sys.executable, '-c', script], input=json.dumps(plan.to_json()), capture_output=True, text=True, check=True
    )

    assert Plan.from_json(plan.to_json()) == plan
    assert int(done.stdout) == plan.peak_allocated


class Training(nn.Module):
    def __init__(self, model, views=1):
        super().__init__()
        self.model, self.views, self.projection = model, views, nn.Linear(2, 4 * WIDTH)

    def forward(self, batch):
        return sum(self.projection(self.model(batch['x'] + view)).softmax(1).std() for view in range(self.views))


@pytest.mark.parametrize('views', [1, 2])
@pytest.mark.parametrize('kind', [Stack, Untraceable])
def test_a_plan_for_a_submodule_fits_the_step_around_it(kind, views):
    with on_meta():
        whole = Training(kind(), views)
    candidate, inputs = whole.model, ({'x': LARGE},)
    limit = profile(whole, inputs).peak_allocated * 0.7
    plan = find_plan(whole, inputs, limit, submodule=candidate)
    result = profile(Training(apply_plan(kind(), plan), views), inputs)

    assert whole.model is candidate
    assert result.fits(limit) and result.peak_allocated == plan.peak_allocated


def test_a_submodule_that_is_never_called_saves_nothing():
    whole = Stack()
    whole.spare = Stack()

    assert smallest(whole, submodule=whole.spare) >= profile(whole, LARGE).peak_allocated


def test_bad_arguments():
    model = Stack()
    plan = tightest(model)
    with on_meta():
        weightless = Stack()
    for error, words, call in [
        (ValueError, 'positive size', lambda: find_plan(model, LARGE, 'plenty')),
        (ValueError, "'flops' or 'time'", lambda: find_plan(model, LARGE, 1, cost='money')),
        (ValueError, 'real weights', lambda: find_plan(weightless, LARGE, '1GiB', cost='time')),
        (ValueError, 'modules of Stack', lambda: find_plan(model, LARGE, 1, submodule=Stack())),
        (TypeError, 'optimiser', lambda: find_plan(model, LARGE, 1, optimiser='sgd')),
        (TypeError, 'the class Stack', lambda: fit_to_memory(Stack, LARGE, 1)),
        (TypeError, 'Plan.from_json', lambda: apply_plan(model, plan.to_json())),
        (ValueError, 'another architecture', lambda: apply_plan(nn.Linear(2, 2), plan)),
        (ValueError, 'Not a checkpointing plan', lambda: Plan.from_json({})),
        (ValueError, 'damaged', lambda: Plan.from_json({'format': 1})),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert issubclass(LimitTooLow, ValueError)
