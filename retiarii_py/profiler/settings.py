"""What a step is made of, the same for a predicted step and a measured one: inputs, loss and optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._util.tensors import map_tensors, tensors_in
from .cuda.gpus import Gpu, find_gpu
from .recording.recorder import PRECISIONS, readable_inputs

Loss = Callable[[Any], Tensor]
Optimizer = str | Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]] = {
    'sgd': lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
    'adam': lambda parameters: torch.optim.Adam(parameters),
    'adamw': lambda parameters: torch.optim.AdamW(parameters),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `profile`, checked."""

    loss: Loss | None = None
    optimizer: Optimizer = 'adam'
    precision: str = 'fp32'
    gpu: str | Gpu | None = None
    training: bool = True

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss must be a function from the model's output to a scalar, not {self.loss!r}")
        _check_optimizer(self.optimizer)
        if not isinstance(self.precision, str) or self.precision not in PRECISIONS:
            raise ValueError(f"precision must be 'fp32', 'fp16' or 'bf16', not {self.precision!r}")
        if not isinstance(self.training, bool):
            raise TypeError(f'training must be True or False, not {self.training!r}')
        if self.gpu is not None:
            find_gpu(self.gpu)

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The real optimizer of `parameters`."""
        build = OPTIMIZERS[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer
        optimizer = build(parameters)
        if not hasattr(optimizer, 'step'):
            raise TypeError(f'the optimizer function must return an optimizer, not {type(optimizer).__name__}')
        return optimizer

    def compute_loss(self, output: object) -> Tensor:
        """The scalar to differentiate, from the model's `output`."""
        loss = (self.loss or _default_loss)(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f'a tensor of shape {tuple(loss.shape)}' if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f'loss must return a scalar tensor, but returned {got}')
        return loss


def _check_optimizer(optimizer: object) -> None:
    expected = "optimizer must be 'sgd', 'adam', 'adamw' or a function from parameters to an optimizer"
    if isinstance(optimizer, str):
        if optimizer not in OPTIMIZERS:
            raise ValueError(f'{expected}, not {optimizer!r}')
    elif not callable(optimizer):
        raise TypeError(f'{expected}, not {type(optimizer).__name__}')


def _default_loss(output: object) -> Tensor:
    """The output's own `loss`, or else the sum of the means of its tensors, which gives each a full gradient."""
    own = output.get('loss') if isinstance(output, Mapping) else getattr(output, 'loss', None)
    # An object in the output, such as an attention cache, is not what the model is trained on.
    tensors = [own] if isinstance(own, Tensor) else tensors_in(output, objects=False)
    if not tensors:
        raise TypeError(f'found no tensor in the output ({type(output).__name__}): pass loss= to say what to train on')
    learning = [tensor for tensor in tensors if tensor.requires_grad]
    if not learning:
        return tensors[0].new_zeros(())
    means = [(tensor.abs() if tensor.is_complex() else tensor).mean() for tensor in learning]
    return sum(means[1:], means[0])


def check_model(model: object) -> None:
    """Refuse anything but a module."""
    if not isinstance(model, nn.Module):
        got = f'the class {model.__name__}' if isinstance(model, type) else type(model).__name__
        raise TypeError(f'model must be an instance of torch.nn.Module, not {got}')


def check_inputs(inputs: object) -> None:
    """Refuse inputs that hold no tensor, such as a bare shape."""
    empty = isinstance(inputs, tuple | Mapping) and not inputs
    if not empty and not tensors_in(inputs):
        raise TypeError(
            'inputs must be a tensor, a tuple of arguments or a dict of keyword arguments, such as '
            f'torch.empty(32, 3, 224, 224), not {inputs!r:.80}'
        )


def without_data(inputs: object) -> object:
    """`inputs` with unread floating-point tensors on meta, and the rest cut loose from any larger storage."""
    stripped: dict[int, Tensor] = {}
    readable = readable_inputs(inputs)

    def strip(tensor: Tensor) -> Tensor:
        if id(tensor) in readable:
            light = tensor.detach().to('cpu', copy=True).requires_grad_(tensor.requires_grad)
        elif tensor.is_floating_point() or tensor.is_complex():
            light = torch.empty_like(tensor, device='meta').requires_grad_(tensor.requires_grad)
        else:
            light = tensor if tensor.is_meta else tensor.to('cpu', copy=True)
        return stripped.setdefault(id(tensor), light)

    return map_tensors(strip, inputs, objects='skip')


def call_model(model: nn.Module, inputs: object) -> object:
    """Call `model` with a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if isinstance(inputs, tuple | list) and not isinstance(inputs, nn.utils.rnn.PackedSequence):
        return model(*inputs)
    return model(inputs)
