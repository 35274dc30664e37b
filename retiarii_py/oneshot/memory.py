"""What a step of a supernet will need, worked out before it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from ..evaluator.lightning.batches import rows_of
from ..nn import LayerChoice
from ..profiler import MemoryProfiler, Profile, largest_batch, profile
from ..profiler.settings import Settings
from ..units import format_bytes
from .fidelity import covering_paths
from .policies.base import Policy
from .supernet.selection import Path

_META = torch.device('meta')


@dataclass
class Need:
    """The heaviest step that was found on the batches of one loader."""

    loader: str
    profile: Profile
    _select: Callable[[], None]
    _module: nn.Module
    _profiler: MemoryProfiler

    def advice(self, limit: int, what: str) -> str | None:
        """Why the step does not fit in `limit` bytes, and what would; `None` if it fits."""
        if self.profile.fits(limit):
            return None
        self._select()
        inputs = self._profiler.inputs
        rows = rows_of(inputs)
        need = f'The supernet needs {format_bytes(self.profile.peak_reserved)} at a {self.loader} batch size of {rows}'
        try:
            fitting = largest_batch(self._module, inputs, limit, **self._profiler.keywords)
        except (ValueError, RuntimeError):  # the batch has no dimension that can be varied
            return f'{need}, and does not fit {what}.'
        advice = f'A batch size of {fitting} would fit.' if fitting else 'No batch size would fit.'
        return f'{need}, and does not fit {what}. {advice}'


def need_of(policy: Policy, loader: str, module: nn.Module, profiler: MemoryProfiler) -> Need:
    """Profile the step `module` under the heaviest settings of `policy`. `loader` names where its batch is from."""
    optimizer = Settings(**profiler.keywords).build_optimizer
    keywords = {**profiler.keywords, 'optimizer': functools.partial(_WithAllState, optimizer)}
    profiler = MemoryProfiler(profiler.inputs, **keywords)

    def select(path: Path) -> None:
        policy.mixer.apply(policy.example(path, _META))

    def measure(path: Path) -> tuple[Profile, Path]:
        select(path)
        return profile(module, profiler.inputs, **keywords), path

    widest = policy.mixer.widest()
    if policy.mixes:  # a first call copies each candidate's input, to see which of them write to it
        select(widest)
        profile(module, profiler.inputs, **{**keywords, 'optimizer': 'sgd'})

    # The widest path, then that with each candidate layer in turn, then with the heaviest layers together.
    paths = [widest]
    layers = [label for label, decision in policy.decisions.items() if policy.draws_layers and decision.kind == 'layer']
    for covering in covering_paths(policy.mixer):
        path = {**widest, **{label: covering[label] for label in layers}}
        if path not in paths:
            paths.append(path)
    measured = [measure(path) for path in paths]
    if len(layers) > 1:
        measured.append(measure({**widest, **_heaviest_layers(module, [each for each, _ in measured])}))

    heaviest, path = max(measured, key=lambda entry: entry[0].peak_allocated)
    return Need(loader, heaviest, functools.partial(select, path), module, profiler)


def _heaviest_layers(module: nn.Module, profiles: Iterable[Profile]) -> Path:
    """For each `LayerChoice`, the candidate that kept the most activations in any of `profiles`."""
    kept: dict[str, int] = {}
    for each in profiles:
        totals: dict[str, int] = {}
        for name, row in each.by_module().items():
            while name:
                totals[name] = totals.get(name, 0) + row['activations']
                name = name.rpartition('.')[0]
        kept = {name: max(kept.get(name, 0), totals.get(name, 0)) for name in kept | totals}
    sizes: dict[str, torch.Tensor] = {}
    for name, choice in module.named_modules():
        if isinstance(choice, LayerChoice):
            own = torch.tensor([kept.get(f'{name}.{each}', 0) for each in choice.names])
            sizes[choice.label] = sizes.get(choice.label, 0) + own
    return {label: int(each.argmax()) for label, each in sizes.items()}


class _WithAllState:
    """An optimizer as it is late in a search, when every weight has had its turn and so has state."""

    def __init__(
        self, build: Callable[[list[nn.Parameter]], torch.optim.Optimizer], parameters: Iterable[nn.Parameter]
    ) -> None:
        parameters = list(parameters)
        self._optimizer = build(parameters)
        self._idle = [each for each in parameters if each.requires_grad and each.grad is None]

    @property
    def state(self) -> Mapping[torch.Tensor, object]:
        return self._optimizer.state

    def step(self) -> None:
        idle = self._idle
        self._idle = []
        for parameter in idle:
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer.step()
        for parameter in idle:
            parameter.grad = None


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can reserve on a GPU; `None` for any other device."""
    if device.type != 'cuda':
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
