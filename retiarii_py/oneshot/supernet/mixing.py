"""Weighted sums of the outputs of several candidates."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._util.torch_compat import tree_flatten, tree_leaves, tree_map_only, tree_unflatten, version_of
from .selection import Gate, cannot_mix


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def floats_in(output: object) -> list[Tensor]:
    """The parts of an output that can be mixed."""
    return list(filter(_is_float, tree_leaves(output)))


def _outline(output: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), output)


def _mismatch(labels: Sequence[str], first: object, second: object) -> Exception:
    return cannot_mix(labels, f'their outputs have the shapes {_outline(first)} and {_outline(second)}')


def blend(outputs: Iterable[object], weights: Tensor, labels: Sequence[str]) -> Any:
    """The weighted sum of tensors, or of tuples, lists or dicts of them. What is no float comes from the first."""
    total: Any = None
    for position, (output, weight) in enumerate(zip(outputs, weights.unbind(), strict=True)):
        total = _add(total, output, weight, labels) if position else _scaled(output, weight)
    return total


def _scaled(output: Any, weight: Tensor) -> Any:
    if _is_float(output):
        return output * weight
    return tree_map_only(Tensor, lambda tensor: tensor * weight if _is_float(tensor) else tensor, output)


def _add(total: Any, output: Any, weight: Tensor, labels: Sequence[str]) -> Any:
    if _is_float(total) and _is_float(output) and total.shape == output.shape:
        return torch.addcmul(total, output, weight)
    (sums, structure) = tree_flatten(total)
    (parts, other) = tree_flatten(output)
    if structure != other or _shapes(sums) != _shapes(parts):
        raise _mismatch(labels, total, output)
    pairs = zip(sums, parts, strict=True)
    return tree_unflatten([torch.addcmul(a, b, weight) if _is_float(a) else a for a, b in pairs], structure)


def _shapes(leaves: Iterable[Tensor]) -> list[torch.Size]:
    return [leaf.shape for leaf in leaves if _is_float(leaf)]


class Shield:
    """Calls candidates on inputs that others need too. One that writes in place, as ReLU can, gets a copy."""

    def __init__(self) -> None:
        self._writes: dict[Hashable, bool] = {}

    def __call__(self, key: Hashable, candidate: Callable[..., object], args: tuple, kwargs: dict) -> object:
        """Call `candidate`. Its first call under `key` gets a copy, and shows whether later ones need one."""
        unversioned = torch.is_inference_mode_enabled()  # writes cannot be seen there
        if unversioned or self._writes.get(key, True):
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        if unversioned:
            return candidate(*args, **kwargs)
        one_tensor = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs  # the usual case needs no walk
        leaves = args if one_tensor else tree_leaves((args, kwargs))
        versions = [(leaf, version_of(leaf)) for leaf in leaves if isinstance(leaf, Tensor)]
        output = candidate(*args, **kwargs)
        self._writes[key] = self._writes.get(key, False) or any(version_of(leaf) != old for leaf, old in versions)
        return output


def gated(run: Callable[[int], object], gate: Gate, label: str) -> object:
    """`run(gate.index)`. The other candidates run in the backward pass, one at a time and without a graph."""
    return through_gate(run(gate.index), run, gate, label)


def through_gate(output: object, run: Callable[[int], object], gate: Gate, label: str) -> object:
    """`gated`, where `run(gate.index)` has given `output` already."""
    if not torch.is_grad_enabled():
        return output
    leaves, structure = tree_flatten(output)
    results = iter(_Gated.apply(run, gate.index, label, gate.weights, *filter(_is_float, leaves)))
    return tree_unflatten([next(results) if _is_float(leaf) else leaf for leaf in leaves], structure)


class _Gated(torch.autograd.Function):
    """Passes the outputs through. Each weight's gradient is its candidate's output times the outputs' gradient."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[int], object], index: int, label: str, weights: Tensor, *outputs: Tensor
    ) -> tuple:
        device = 'cuda' if weights.is_meta else weights.device.type
        ctx.run = run
        ctx.index = index
        ctx.label = label
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.save_for_backward(weights, *outputs)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        weights, *chosen = ctx.saved_tensors
        weight_gradients = []
        for index in range(len(weights)):
            with torch.autocast(*ctx.autocast):
                outputs = chosen if index == ctx.index else floats_in(ctx.run(index))
            if _shapes(outputs) != _shapes(chosen):
                raise _mismatch([ctx.label], chosen, outputs)
            products = [(a * b).sum(dtype=weights.dtype) for a, b in zip(outputs, gradients, strict=True)]
            weight_gradients.append(sum(products[1:], products[0]))
        return None, None, None, torch.stack(weight_gradients), *gradients
