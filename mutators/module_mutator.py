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
from ..space.expressions import ValueChoiceX, resolve
from ..space.labels import UnscopedLabel
from ..space.ranges import RangeDecision, decision_among
from ..space.scan import decisions_in
from ..space.structure import is_module, substitute
from .model import Model
from .mutation import Mutation
from .mutator import Mutator

if TYPE_CHECKING:
    import torch

_EDIT = 'module edit'


class _Edit:
    """One pass of a `ModuleMutator` over a network."""

    def __init__(self, choose: Chooser, prefix: str) -> None:
        self.choose = choose
        self.prefix = prefix
        self.target = ''
        """The name of the module that `mutate_module` is at."""
        self.draws: Counter[str] = Counter()
        self._range_labels: dict[tuple[str, str], str] = {}

    def next_label(self) -> str:
        """The label of the next unlabelled choice at the target."""
        self.draws[self.target] += 1
        count = self.draws[self.target]
        return f'{self.prefix}/{self.target}' if count == 1 else f'{self.prefix}/{self.target}/{count}'

    def decide_ranges(self, value: Any, label: str | None = None) -> Any:
        """`value` with the results of its expressions of `ValueRange`s. `label` is for one that has none."""

        def choose(decision: Decision) -> int:
            assert isinstance(decision, RangeDecision)
            return self.choose(decision.renamed(self._label_of(decision, label), 'module'))

        def decide(expression: ValueChoiceX) -> object:
            only_ranges = all(isinstance(each, RangeDecision) for each in decisions_in(expression).values())
            return resolve(expression, choose) if only_ranges else expression

        return substitute(value, ValueChoiceX, decide)

    def _label_of(self, decision: Decision, given: str | None) -> str:
        """One unlabelled range is one decision at each target, however often it is used there."""
        if not isinstance(decision.label, UnscopedLabel):
            return decision.label
        key = self.target, decision.label
        if key not in self._range_labels:
            self._range_labels[key] = given or self.next_label()
        return self._range_labels[key]


class ModuleMutator(Mutator):
    """Searches a network without changing its source. Subclasses implement `mutate_module`.

    Pass instances to an experiment as `applied_mutators`.

    Args:
        pattern: It visits the submodules whose dotted name matches this, or one of these. Shell style, as in
            `'layer?.*.relu'`.
        types: Those must also be instances of this class, or of one of these.
        label: The prefix of its choices' labels. By default the name of its class.

    Example:
        >>> from retiarii_py import fixed_arch, nn
        >>> class Activations(ModuleMutator):
        ...     def mutate_module(self, name, module):
        ...         return self.choice({'keep': module, 'tanh': nn.Tanh()})
        >>> network = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        >>> with fixed_arch({'act/1': 'tanh'}):
        ...     Activations(types=nn.ReLU, label='act').rewrite(network)[1]
        Tanh()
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

    def choice(self, candidates: Iterable[Any] | Mapping[str, Any] | ValueChoiceX, *, label: str | None = None) -> Any:
        """One of `candidates`; from a dict, the value of the chosen key; from a `ValueRange`, a number.

        The label is `{mutator's label}/{module's name}`, then `.../2` for a second choice there. Choices that are
        given one `label` share a decision.
        """
        edit = peek(_EDIT)
        if edit is None:
            raise RuntimeError('choice() can only be called from mutate_module().')
        if isinstance(candidates, ValueChoiceX):
            number = edit.decide_ranges(candidates, label)
            if isinstance(number, ValueChoiceX):
                raise TypeError(f'choice() takes a list, a dict or a ValueRange, not {candidates!r}.')
            return number
        if label is None:
            label = edit.next_label()
        if isinstance(candidates, range):
            decision = decision_among(label, 'module', candidates, None)
            return decision.candidates[edit.choose(decision)]
        names: Iterable[object]
        if isinstance(candidates, Mapping):
            values = list(candidates.values())
            names = list(candidates)
        else:
            values = list(candidates)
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
        from .._util.torch_compat import children_of

        modules = network.named_modules(remove_duplicate=False)
        targets = [(name, module) for name, module in modules if name and self._is_target(name, module)]
        replacements: dict[int, torch.nn.Module] = {}  # a module that sits in two places stays one module
        edit = _Edit(choose, self.label)
        with ContextStack(_EDIT, edit), ContextStack(construction.RANGE_DECIDER, edit.decide_ranges):
            for name, module in targets:
                parent = _parent_of(network, name, module)
                if parent is None:
                    continue
                if id(module) not in replacements:
                    edit.target = name
                    replacements[id(module)] = self._replacement_for(name, module)
                children_of(parent)[name.rpartition('.')[2]] = replacements[id(module)]
        return len(targets)

    def _is_target(self, name: str, module: torch.nn.Module) -> bool:
        return isinstance(module, self.types) and any(fnmatch.fnmatchcase(name, each) for each in self.patterns)

    def _replacement_for(self, name: str, module: torch.nn.Module) -> torch.nn.Module:
        result = self.mutate_module(name, module)
        if result is None:
            return module
        if not is_module(result):
            raise SpaceError(f'{type(self).__name__}.mutate_module returned {result!r} for {name!r}.')
        return result

    def mutate(self, model: Model) -> None:
        self._made = {}

        def choose(decision: Decision) -> int:
            if decision.label not in self._made:
                value = self._ask(decision.offered())
                self._made[decision.label] = Mutation.of(decision, value)
            return decision.index(self._made[decision.label].value)

        model.space = model.space.including(self)
        self._edit(model.space.build_before(self, model.sample), choose)

    def _mutations(self, model: Model) -> list[Mutation]:
        return list(self._made.values())


def _parent_of(network: torch.nn.Module, name: str, module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that holds `module` under `name`, or `None` if an earlier edit has replaced something above it."""
    from .._util.torch_compat import children_of

    *path, last = name.split('.')
    parent = network
    for part in path:
        child = children_of(parent).get(part)
        if child is None:
            return None
        parent = child
    return parent if children_of(parent).get(last) is module else None
