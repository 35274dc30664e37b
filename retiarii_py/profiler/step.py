"""Take a model through one step on meta tensors."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .._util.checks import nearest_name
from .._util.devices import device_errors_as_unsupported
from .._util.state import collector_paused, python_draws
from .._util.torch_compat import no_torch_function
from .cuda.gpus import Gpu
from .cuda.replay import Loop
from .recording.log import RANDOM, MemoryKind, Phase
from .recording.recorder import Recorder
from .result import Profile
from .settings import Loss, Optimizer, Settings, call_model, check_inputs, check_model, without_data
from .support import compatibility
from .updates import record_update


@compatibility(is_backward_compatible=False)
def profile(
    model: nn.Module,
    inputs: object,
    *,
    loss: Loss | None = None,
    optimizer: Optimizer = 'adam',
    precision: str = 'fp32',
    gpu: str | Gpu | None = None,
    training: bool = True,
) -> Profile:
    """Predict the GPU memory, time, parameters and FLOPs of a step, with no GPU and no data.

    Args:
        model: A real or meta module. It is left as it was.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, real or meta.
            Floating-point values are read only from small real tensors other than the first, such as boxes.
        loss: From the model's output to a scalar. By default the output's own `loss`, else the mean of its tensors.
        optimizer: 'sgd' (momentum 0.9), 'adam', 'adamw', or a function from parameters to an optimizer.
        precision: 'fp32', or 'fp16' or 'bf16' for autocast.
        gpu: A name such as 'A100' or a capability such as 'sm_80'. By default the local GPU, else an L40S.
        training: False profiles a forward pass in eval mode without gradients.

    Raises:
        UnsupportedOperation: The model reads a value that only real data would give, or uses an operator that has
            no meta kernel. The model's own errors, such as shapes that do not fit, pass through unchanged.

    Example:
        >>> result = profile(nn.Linear(1000, 1000), torch.empty(32, 1000), gpu='A100')
        >>> result.params, result.flops, result.fits('1GiB')
        (1001000, 64000000, True)
    """
    settings = Settings(loss, optimizer, precision, gpu, training)
    check_model(model)
    check_inputs(inputs)
    with collector_paused(), device_errors_as_unsupported():
        with Recorder(gpu, precision) as recorder, recorder.borrow(model, training):
            recorder.guesses = True
            loop, counts = _record(recorder, model, inputs, settings)
        return Profile(loop, counts, _title(model, settings, recorder.gpu.name), recorder.notes, recorder.gpu)


def _title(model: nn.Module, settings: Settings, gpu: str) -> str:
    details = [gpu, settings.precision]
    if settings.training and isinstance(settings.optimizer, str):
        details.append(settings.optimizer)
    step = 'Training step' if settings.training else 'Inference'
    return f'{step} of {type(model).__name__} ({", ".join(details)})'


def _record(recorder: Recorder, model: nn.Module, inputs: object, settings: Settings) -> tuple[Loop, dict[str, int]]:
    """Log a step. Returns it with the number of parameters that each module owns."""
    loop = Loop(recorder.log)
    batch = recorder.adopt(inputs)
    recorder.phase = Phase.FORWARD
    draws = python_draws()
    with torch.set_grad_enabled(settings.training), recorder.autocast():
        output = call_model(model, batch)
        recorder.phase = Phase.LOSS
        loss = settings.compute_loss(output) if settings.training or settings.loss else None
        del output
    if python_draws() != draws:
        recorder.note(RANDOM)
    if loss is not None and loss.requires_grad:
        for storage in recorder.log.storages:  # only what backward needs counts as an activation
            if storage.kind is MemoryKind.ACTIVATIONS and not storage.alive:
                storage.kind = MemoryKind.TEMPORARIES
        recorder.phase = Phase.BACKWARD
        recorder.backward([loss], [torch.ones_like(loss)])
    elif settings.training:
        recorder.note('the loss depends on no trainable weight, so the step has no backward pass')

    with no_torch_function():
        parameters, counts = _label_parameters(recorder, model)
        learns = any(parameter.grad is not None for parameter in parameters)
    if learns:
        loop.skipped = record_update(recorder, settings, parameters)
    with no_torch_function():
        for parameter in parameters:
            parameter.grad = None
    del loss, batch
    recorder.tracker.release(MemoryKind.INPUTS)
    recorder.tracker.close()
    return loop, counts


def _label_parameters(recorder: Recorder, model: nn.Module) -> tuple[list[nn.Parameter], dict[str, int]]:
    """Mark the storages of weights and gradients, now that lazy layers have theirs."""
    parameters = []
    counts = Counter[str]()
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):  # its layer was never called
            continue
        module = name.rpartition('.')[0]
        counts[module] += parameter.numel()
        parameters.append(parameter)
        for tensor, kind in ((parameter, MemoryKind.WEIGHTS), (parameter.grad, MemoryKind.GRADIENTS)):
            entry = None if tensor is None else recorder.tracker.entry(tensor)
            if entry is not None:
                entry.storage.kind = kind
                entry.storage.module = module
    return parameters, counts


class MemoryProfiler:
    """The settings of `profile`, to be applied to every candidate of a search: `profiler(model)`.

    Args:
        inputs: As for `profile`, or a function from a sample to inputs, for a space that chooses its batch size or
            resolution. Large floating-point inputs are kept as meta tensors, so that it is small to send and store.
        **keywords: `loss`, `optimizer`, `precision`, `gpu` and `training`, as for `profile`.

    Example:
        >>> profiler = MemoryProfiler(torch.empty(32, 1000), optimizer='sgd', precision='bf16')
        >>> profiler(nn.Linear(1000, 10)).params
        10010
    """

    def __init__(self, inputs: Any, **keywords: Any) -> None:
        known = [field.name for field in dataclasses.fields(Settings)]
        for name in keywords.keys() - known:
            nearest = nearest_name(name, known)
            hint = f'did you mean {nearest!r}?' if nearest else f'it takes {", ".join(known)}'
            raise TypeError(f'MemoryProfiler got an unexpected keyword {name!r}: {hint}')
        Settings(**keywords)  # checks their values
        if not callable(inputs):
            check_inputs(inputs)
        self.inputs = inputs if callable(inputs) else without_data(inputs)
        self.keywords = keywords

    def __call__(self, model: nn.Module) -> Profile:
        """What `profile` returns for `model`."""
        if callable(self.inputs):
            raise TypeError('these inputs depend on a sample: call profiler.for_sample(sample)(model)')
        return profile(model, self.inputs, **self.keywords)

    def for_sample(self, sample: Mapping[str, object]) -> MemoryProfiler:
        """The profiler with the inputs of `sample`, a choice for each label; itself if they do not depend on one."""
        if not callable(self.inputs):
            return self
        return type(self)(self.inputs(dict(sample)), **self.keywords)

    def __repr__(self) -> str:
        keywords = ''.join(f', {name}={value!r}' for name, value in self.keywords.items())
        return f'MemoryProfiler({self.inputs!r}{keywords})'
