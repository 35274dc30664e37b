"""Mutators that edit the modules of a built network."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import NoContextError, SpaceError
from ..space import construction
from ..space.context import ContextStack, peek
from ..space.decision import Chooser, Decision
from ..space.structure import is_module
from .model import Model
from .mutation import Mutation
from .mutator import Mutator

if TYPE_CHECKING:
    import torch

_EDIT = 'module edit'


class _Edit:
    """One pass of a `ModuleMutator` over a network."""

    def __init__(self, choose: Chooser) -> None:
        self.choose = choose
        self.target = ''
        self.draws: Counter[str] = Counter()


class ModuleMutator(Mutator):
    """Searches a network without changing its source. Subclasses implement `mutate_module`.

    It visits the submodules whose dotted name matches `pattern` (shell style, `'layer?.*.relu'`; one or several) and
    that are instances of `types`. Pass instances to an experiment as `applied_mutators`.
    """

    def __init__(
        self,
        pattern: str | Iterable[str] = '*',
        types: type | tuple[type, ...] = object,
        *,
        label: str | None = None,
    ) -> None:
        super().__init__(label=label)
        self.patterns = list(pattern) if isinstance(pattern, Iterable) and not isinstance(pattern, str) else [pattern]
        if not all(isinstance(each, str) for each in self.patterns):
            raise TypeError(f"pattern takes names such as 'layer?.*', not {pattern!r}. Pass classes as types=.")
        self.types = tuple(types) if isinstance(types, list) else types
        self._made: dict[str, Mutation] = {}

    def mutate_module(self, name: str, module: torch.nn.Module) -> torch.nn.Module | None:
        """What takes the place of `module`: a replacement, a wrapper around it, or `None` to keep it."""
        raise NotImplementedError(f'{type(self).__name__} must implement mutate_module(name, module).')

    def choice(self, candidates: Iterable[Any] | Mapping[str, Any], *, label: str | None = None) -> Any:
        """One of `candidates`; from a dict, the value of the chosen key.

        The label is `{mutator's label}/{module's name}`, then `.../2` for a second choice there. Choices that are
        given one `label` share a decision.
        """
        if (edit := peek(_EDIT)) is None:
            raise RuntimeError('choice() can only be called from mutate_module().')
        if label is None:
            edit.draws[edit.target] += 1
            count = edit.draws[edit.target]
            label = f'{self.label}/{edit.target}' + (f'/{count}' if count > 1 else '')
        values = list(candidates.values() if isinstance(candidates, Mapping) else candidates)
        if isinstance(candidates, Mapping):
            names: Iterable[Any] = list(candidates)
        else:
            names = range(len(values)) if any(map(is_module, values)) else values
        return values[edit.choose(Decision(label, 'module', names))]

    def rewrite(self, network: torch.nn.Module) -> torch.nn.Module:
        """Edit `network` in place as the sample of the enclosing `fixed_arch` says, and return it."""
        if not construction.is_fixed():
            raise NoContextError('rewrite() needs a sample: call it inside `with fixed_arch(sample):`.')
        self._edit(network, construction.fixed_index)
        return network

    def _edit(self, network: torch.nn.Module, choose: Chooser) -> int:
        """Edit `network` and return how many modules matched."""
        targets: list[tuple[str, Any]] = [
            (name, module)
            for name, module in network.named_modules(remove_duplicate=False)
            if name and isinstance(module, self.types) and any(fnmatch.fnmatchcase(name, p) for p in self.patterns)
        ]
        edited: dict[int, torch.nn.Module] = {}  # a module that sits in two places stays one module
        with ContextStack(_EDIT, edit := _Edit(choose)):
            for name, module in targets:
                if (parent := _parent_of(network, name, module)) is None:
                    continue
                if id(module) not in edited:
                    edit.target = name
                    result = self.mutate_module(name, module)
                    if result is not None and not is_module(result):
                        raise SpaceError(f'{type(self).__name__}.mutate_module returned {result!r} for {name!r}.')
                    edited[id(module)] = module if result is None else result
                parent._modules[name.rpartition('.')[2]] = edited[id(module)]
        return len(targets)

    def mutate(self, model: Model) -> None:
        self._made = {}

        def choose(decision: Decision) -> int:
            if decision.label not in self._made:
                value = self._ask([decision.option(index) for index in range(decision.size)])
                self._made[decision.label] = Mutation.of(decision, value)
            return decision.index(self._made[decision.label].value)

        model.space = model.space.including(self)
        self._edit(model.space.build_before(self, model.sample), choose)

    def _mutations(self, model: Model) -> list[Mutation]:
        return list(self._made.values())


def _parent_of(network: Any, name: str, module: object) -> Any:
    """The module that holds `module` under `name`, or `None` if an earlier edit has replaced something above it."""
    *path, last = name.split('.')
    for part in path:
        if (network := network._modules.get(part)) is None:
            return None
    return network if network._modules.get(last) is module else None
