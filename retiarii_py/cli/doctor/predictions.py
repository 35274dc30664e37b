"""The doctor's comparisons of what is predicted with what is measured.

To compare another quantity, write a function from a `Step` to its `Finding`, and list it in `COMPARISONS`.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...checkpoint import Plan, apply_plan, find_plan
from ...engines.gpu.cards import Card
from ...profiler import Measurement, Profile, measure, profile
from ...trial import Cost
from ...units import format_bytes, format_seconds
from .findings import Finding, Severity
from .models import CONVOLUTIONAL, SPECIMENS

# Errors of the reserved memory. Too low a prediction is the harmful kind, since packed trials then run out of memory.
_WARNING_ERROR = 0.15
_PROBLEM_SHORTFALL = 0.3
_NEGLIGIBLE_BYTES = 64 * 1024**2

_PLANNED_PART = 0.75  # of the memory that the model takes without a plan
_GRADIENT_TOLERANCE = 1e-2  # cuDNN sums in any order, and in TF32


class Step(NamedTuple):
    """One step of one model, predicted and measured."""

    subject: str
    predicted: Profile
    measured: Measurement


def compare_memory(subject: str, predicted: Profile | Cost | Plan, allocated: int, reserved: int) -> Finding:
    """Predicted peaks beside the measured ones."""
    error = predicted.peak_reserved / reserved - 1
    severity: Severity = 'ok'
    if abs(predicted.peak_reserved - reserved) > _NEGLIGIBLE_BYTES and abs(error) > _WARNING_ERROR:
        severity = 'problem' if error < -_PROBLEM_SHORTFALL else 'warning'
    text = (
        f'{subject:29} {format_bytes(predicted.peak_reserved):>10} predicted, {format_bytes(reserved):>10} measured '
        f'({error:+.0%})'
    )
    facts: dict[str, object] = {
        'subject': subject,
        'peak_allocated': {'predicted': predicted.peak_allocated, 'measured': allocated},
        'peak_reserved': {'predicted': predicted.peak_reserved, 'measured': reserved},
    }
    return Finding(severity, text, facts)


def _memory(step: Step) -> Finding:
    return compare_memory(step.subject, step.predicted, step.measured.peak_allocated, step.measured.peak_reserved)


def _time(step: Step) -> Finding:
    """A time outside the predicted range is a warning. It makes no trial fail."""
    predicted = step.predicted.step_time
    measured = step.measured.step_time
    assert measured is not None
    low, high = step.predicted.step_time_range
    text = (
        f'{"":29} {format_seconds(predicted):>10} predicted, {format_seconds(measured):>10} measured '
        f'({predicted / measured - 1:+.0%})'
    )
    facts: dict[str, object] = {'subject': step.subject, 'step_time': {'predicted': predicted, 'measured': measured}}
    return Finding('ok' if low <= measured <= high else 'warning', text, facts)


COMPARISONS: tuple[Callable[[Step], Finding], ...] = (_memory, _time)


def check_predictions(card: Card) -> Iterator[Finding]:
    """Compare for each model, in full and in half precision, in training and in inference."""
    half = 'fp16' if card.capability and card.capability < (8, 0) else 'bf16'  # older GPUs only emulate bf16
    for specimen, precision, training in itertools.product(SPECIMENS, ('fp32', half), (True, False)):
        subject = f'{specimen.name} {precision} {"training" if training else "inference"}'
        model = specimen.build()
        inputs = torch.empty(specimen.shape, device='meta')
        keywords: dict[str, Any] = {'precision': precision, 'training': training}
        try:
            predicted = profile(model, inputs, gpu=card.kind, **keywords)
            step = Step(subject, predicted, measure(model, inputs, **keywords))
            for compare in COMPARISONS:
                yield compare(step)
        except Exception as error:  # the other models may still work
            yield Finding.of_error(subject, error)


def check_plan(device: str) -> Iterator[Finding]:
    """Find a plan, and see that it leaves the gradients alone and, on a GPU, takes the memory that it promises."""
    model = CONVOLUTIONAL.build()
    inputs = torch.empty(CONVOLUTIONAL.shape, device='meta')
    unplanned = profile(model, inputs).peak_reserved
    plan = find_plan(model, inputs, int(_PLANNED_PART * unplanned))
    saving = f'{format_bytes(unplanned)} down to {format_bytes(plan.peak_reserved)}'
    yield Finding('ok', f'A plan brings {saving}, for {plan.extra_flops:.1%} more FLOPs.')

    images = torch.randn(4, 3, 16, 16, device=device)
    expected = _gradient(copy.deepcopy(model).to(device), images)
    found = _gradient(apply_plan(copy.deepcopy(model).to(device), plan), images)
    difference = ((found - expected).norm() / expected.norm()).item()
    severity: Severity = 'ok' if difference <= _GRADIENT_TOLERANCE else 'problem'
    yield Finding(severity, f'On {device} it changes the gradients by {difference:.2%}.', {'difference': difference})

    if device == 'cuda':
        measured = measure(apply_plan(model, plan), inputs)
        yield compare_memory('With the plan', plan, measured.peak_allocated, measured.peak_reserved)


def _gradient(model: nn.Module, images: Tensor) -> Tensor:
    gradients = torch.autograd.grad(model(images).square().mean(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])
