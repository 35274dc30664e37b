"""Name the modules of a run, and tell their weights and gradients from other memory."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..._util.tensors import tensors_in
from ..._util.torch_compat import no_torch_function
from ..recording.log import MemoryKind
from ..recording.storages import LiveStorage, StorageTracker


@dataclass(eq=False)
class _Root:
    """A module that the loop itself moves or calls. It is held weakly, so that `del model` frees its memory."""

    params: dict[str, int] = field(default_factory=dict)
    weights: list[weakref.ref[Tensor]] = field(default_factory=list)
    was_called: bool = False
    learns: bool = False


class Models:
    """The first model's modules go by their paths. Those of any other start with its class: 'Critic.fc'."""

    def __init__(self, tracker: StorageTracker) -> None:
        self._tracker = tracker
        self._names = WeakIdKeyDictionary()
        self._roots = WeakIdKeyDictionary()
        self._all_roots: list[_Root] = []
        self._prefixes = Counter[str]()

    def name_of(self, module: nn.Module) -> str | None:
        """The path of `module`, if it is part of a model that has been seen."""
        return self._names.get(module)

    def learns(self, module: nn.Module) -> bool:
        """Whether a module that the loop calls has had a gradient."""
        return module in self._roots and self._roots[module].learns

    def has_weights(self, module: nn.Module) -> bool:
        """Whether a module that the loop calls is a model, and not a loss or a metric."""
        return bool(self._roots[module].weights)

    def before_call(self, module: nn.Module) -> bool:
        """The loop calls `module`. Returns whether it does so for the first time."""
        if module in self._roots and self._roots[module].was_called:
            return False
        self.survey(module)
        self._roots[module].was_called = True
        if isinstance(module, ScriptModule):
            self._uncount_original_of(self._roots[module])
        return True

    def _uncount_original_of(self, scripted: _Root) -> None:
        """A scripted or traced model has the parameters of its original, but other modules."""
        shared = {id(weight()) for weight in scripted.weights}
        for root in self._all_roots:
            if root is not scripted and all(id(weight()) in shared for weight in root.weights):
                root.params = {}

    def survey(self, model: nn.Module) -> None:
        """Name the modules of `model`, count its parameters, and mark the memory of those on the GPU."""
        if model not in self._roots:
            self._roots[model] = _Root()
            self._all_roots.append(self._roots[model])
        root = self._roots[model]
        with no_torch_function():
            prefix = self._names[model] if model in self._names else self._prefix(model)
            weights: dict[int, Tensor] = {}
            root.params = {}
            for path, module in model.named_modules(prefix=prefix):
                name = self._names.setdefault(module, path)
                own = [each for each in module.parameters(False) if id(each) not in weights and not is_lazy(each)]
                weights.update({id(each): each for each in own})
                root.params[name] = sum(each.numel() for each in own)
                self.mark_weights(module, name)
            root.weights = [weakref.ref(each) for each in weights.values()]

    def _prefix(self, model: nn.Module) -> str:
        is_first = not any(root.weights for root in self._all_roots) and next(model.parameters(), None) is not None
        name = '' if is_first else type(model).__name__
        self._prefixes[name] += 1
        return name if self._prefixes[name] == 1 else f'{name}#{self._prefixes[name]}'

    def mark_weights(self, module: nn.Module, name: str) -> None:
        """Mark the memory of the parameters and buffers that `module` holds itself."""
        for tensor in (*module.parameters(False), *module.buffers(False)):
            entry = None if is_lazy(tensor) else self._mark(tensor, MemoryKind.WEIGHTS, name)
            if entry and isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                entry.value = None

    def mark_gradients(self) -> None:
        """After a backward pass."""
        with no_torch_function():
            for root in self._all_roots:
                weights = (weight for reference in root.weights if (weight := reference()) is not None)
                root.learns |= self._mark_gradients_of(weights)

    def mark_state(self, optimizer: Optimizer) -> None:
        """After an update. An optimizer may also have weights that belong to no module."""
        with no_torch_function():
            for weight in (weight for group in optimizer.param_groups for weight in group['params']):
                if entry := self._mark(weight, MemoryKind.WEIGHTS):
                    self._mark_gradients_of([weight])
                    for tensor in tensors_in(optimizer.state.get(weight)):
                        self._mark(tensor, MemoryKind.STATE, entry.storage.module)

    def _mark_gradients_of(self, weights: Iterable[Tensor]) -> bool:
        found = False
        for weight in weights:
            if weight.grad is not None and (entry := self._tracker.entry(weight)):
                self._mark(weight.grad, MemoryKind.GRADIENTS, entry.storage.module)
                found = True
        return found

    def _mark(self, tensor: Tensor, kind: MemoryKind, module: str | None = None) -> LiveStorage | None:
        entry = self._tracker.entry(tensor) if tensor.is_meta else None
        if entry is not None:
            entry.storage.kind = kind
            if module is not None:
                entry.storage.module = module
        return entry

    def parameter_counts(self) -> dict[str, int]:
        """By module, for the models that learn or, if none does, for those that were called."""
        roots = [root for root in self._all_roots if root.learns]
        roots = roots or [root for root in self._all_roots if root.was_called]
        # The whole has the last word over a part that is also called by itself, which may share its weights.
        largest_last = sorted(roots, key=lambda root: len(root.params))
        counts = {name: count for root in largest_last for name, count in root.params.items()}
        return {name: counts[name] for root in roots for name in root.params if counts[name]}
