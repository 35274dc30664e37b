"""A choice between modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from .._util.frames import user_line
from .._util.torch_compat import children_of
from ..errors import SpaceError
from ..space import construction
from ..space.decision import Decision
from ..space.guards import Branch, Picked
from ..space.labels import label_or_next
from ..space.values import is_plain
from .base import ChoiceModule, note_origin

Candidates: TypeAlias = Iterable[torch.nn.Module] | Mapping[Any, torch.nn.Module]


def _read_candidates(
    candidates: Candidates, prior: Iterable[float] | None, label: str | None
) -> tuple[Decision, list[torch.nn.Module]]:
    """Check the arguments of a `LayerChoice`, and return its decision and its modules."""
    label = label_or_next(label)
    if isinstance(candidates, (Mapping, torch.nn.ModuleDict)):
        keyed = dict(candidates.items())
    elif isinstance(candidates, Iterable):
        keyed = dict(enumerate(candidates))
    else:
        raise TypeError(f'The candidates of {label!r} must be a list or a dict of modules, at {user_line()}.')
    for key, module in keyed.items():
        if not isinstance(module, torch.nn.Module):
            hint = ' Create an instance of it.' if isinstance(module, type) else ''
            raise TypeError(f'Candidate {key!r} of {label!r} is {module!r}, not a module, at {user_line()}.{hint}')
    if len({str(key) for key in keyed}) < len(keyed):
        raise SpaceError(f'Two candidates of {label!r} have the same name, at {user_line()}.')
    keys = [key if is_plain(key) and not isinstance(key, tuple) else str(key) for key in keyed]
    decision = Decision(label, 'layer', keys, prior)
    decision.types = [type(module).__name__ for module in keyed.values()]
    return decision, list(keyed.values())


class LayerChoice(ChoiceModule):
    """One of several modules, given as a list or a dict. They may hold further choices.

    While a sample is fixed, the call returns the chosen module. Unfixed, this is a container that runs the first.

    Args:
        candidates: The modules. A sample holds the position of one in the list, or its key in the dict.
        prior: The probability with which a random draw takes each. By default all are as likely.
        label: Its name in a sample. Choices with one label share a decision. By default it is numbered.

    Example:
        >>> from retiarii_py import fixed_arch
        >>> with fixed_arch({'act': 'tanh'}):
        ...     LayerChoice({'relu': torch.nn.ReLU(), 'tanh': torch.nn.Tanh()}, label='act')
        Tanh()
    """

    _dropped_keywords = ('reduction', 'return_mask')

    def __init__(
        self, candidates: Candidates, *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> None:
        super().__init__()
        self._decision, modules = _read_candidates(candidates, prior, label)
        self._keyed = isinstance(candidates, (Mapping, torch.nn.ModuleDict))
        self.label = self._decision.label
        self.names = [str(key) for key in self._decision.candidates]
        self.prior = self._decision.prior or [1 / len(modules)] * len(modules)
        children_of(self).update(zip(self.names, modules, strict=True))  # `add_module` refuses names such as 'x0.5'
        construction.register(self._decision)

    @staticmethod
    def _fixed(
        candidates: Candidates, *, prior: Iterable[float] | None = None, label: str | None = None
    ) -> torch.nn.Module:
        decision, modules = _read_candidates(candidates, prior, label)
        index = construction.fixed_index(decision)
        note_origin(modules[index], str(decision.candidates[index]))
        return modules[index]

    @property
    def candidates(self) -> list[torch.nn.Module] | dict[Any, torch.nn.Module]:
        """The modules, as the list or dict that they came in."""
        return dict(zip(self._decision.candidates, self, strict=True)) if self._keyed else list(self)

    def _branches(self) -> Iterator[Branch]:
        yield '', None, self._decision
        for index, name in enumerate(self.names):
            yield name, Picked(self._decision, index), self[name]

    def __getattr__(self, name: str) -> Any:
        if name == 'choices' and self._takes_old_name(name):
            return list(self)
        return super().__getattr__(name)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return (self[name] for name in self.names)

    def __getitem__(self, key: int | str) -> Any:
        return children_of(self)[key if isinstance(key, str) else self.names[key]]

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self[0](*args, **kwargs)

    def extra_repr(self) -> str:
        return f'label={self.label!r}'
