"""A choice between tensors."""

# mypy: disable-error-code="override"

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._util.frames import user_line
from ..errors import SpaceError
from ..space import construction
from ..space.decision import InputDecision
from ..space.guards import Branch
from ..space.labels import label_or_next
from .base import ChoiceModule

_REDUCTIONS = ('sum', 'mean', 'concat', 'none')


class ChosenInputs(torch.nn.Module):
    """A fixed `InputChoice`: joins some of the tensors in a list. With none chosen it gives `None`.

    Args:
        chosen: The position of a tensor, or those of several.
        reduction: As for `InputChoice`.

    Example:
        >>> ChosenInputs([0, 2], 'mean')([torch.tensor(1.0), torch.tensor(7.0), torch.tensor(3.0)])
        tensor(2.)
    """

    def __new__(cls, chosen: int | Sequence[int] = 0, reduction: str = 'sum') -> Any:
        # TorchScript needs each `forward` to have one return type, so the other two cases are subclasses.
        if cls is ChosenInputs and reduction == 'none':
            return super().__new__(_InputList)
        if cls is ChosenInputs and not isinstance(chosen, int) and not chosen:
            return super().__new__(_NoInput)
        return super().__new__(cls)

    def __init__(self, chosen: int | Sequence[int], reduction: str = 'sum') -> None:
        if reduction not in _REDUCTIONS:
            raise SpaceError(f'reduction must be one of {_REDUCTIONS}, not {reduction!r}, at {user_line()}.')
        super().__init__()
        self.chosen = [chosen] if isinstance(chosen, int) else list(chosen)
        self.reduction = reduction

    def extra_repr(self) -> str:
        return f'chosen={self.chosen}, reduction={self.reduction!r}'

    def forward(self, candidate_inputs: list[torch.Tensor]) -> torch.Tensor:
        tensors = [candidate_inputs[index] for index in self.chosen]
        if len(tensors) == 1:
            return tensors[0]
        if self.reduction == 'concat':
            return torch.cat(tensors, dim=1)
        total = tensors[0]
        for tensor in tensors[1:]:
            total = total + tensor
        return total / len(tensors) if self.reduction == 'mean' else total


class _InputList(ChosenInputs):
    def forward(self, candidate_inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [candidate_inputs[index] for index in self.chosen]


class _NoInput(ChosenInputs):
    def forward(self, candidate_inputs: list[torch.Tensor]) -> torch.Tensor | None:
        return None


def _decide(n_candidates: int, n_chosen: int | None, prior: Iterable[float] | None, label: str | None) -> InputDecision:
    count = None if n_chosen is None else operator.index(n_chosen)
    return InputDecision(label_or_next(label), operator.index(n_candidates), count, prior)


class InputChoice(ChoiceModule):
    """Some of the tensors in a list.

    While a sample is fixed, the call returns a `ChosenInputs`. Unfixed, it takes the first inputs.

    Args:
        n_candidates: How many tensors the list has.
        n_chosen: How many of them are taken, or `None` for any subset.
        reduction: How those are joined: `'sum'`, `'mean'`, `'concat'` (along dimension 1) or `'none'` (a list).
        prior: The probability with which a random draw takes each input. By default all are as likely.
        label: Its name in a sample. Choices with one label share a decision. By default it is numbered.
    """

    _dropped_keywords = ('choose_from', 'return_mask')

    def __init__(
        self,
        n_candidates: int,
        n_chosen: int | None = 1,
        reduction: str = 'sum',
        *,
        prior: Iterable[float] | None = None,
        label: str | None = None,
    ) -> None:
        super().__init__()
        decision = _decide(n_candidates, n_chosen, prior, label)
        self._decision = decision
        self.label = decision.label
        self.n_candidates = n_candidates
        self.n_chosen = n_chosen
        self.reduction = reduction
        self.prior = decision.prior or [1 / n_candidates] * n_candidates
        vars(self)['_first'] = ChosenInputs(decision.option(decision.default), reduction)  # not a child
        construction.register(decision)

    @staticmethod
    def _fixed(
        n_candidates: int,
        n_chosen: int | None = 1,
        reduction: str = 'sum',
        *,
        prior: Iterable[float] | None = None,
        label: str | None = None,
    ) -> ChosenInputs:
        decision = _decide(n_candidates, n_chosen, prior, label)
        return ChosenInputs(decision.inputs(construction.fixed_value(decision)), reduction)

    def _branches(self) -> Iterator[Branch]:
        yield '', None, self._decision

    def forward(self, candidate_inputs: list[torch.Tensor]) -> Any:
        return vars(self)['_first'](candidate_inputs)

    def extra_repr(self) -> str:
        return f'{self.n_candidates}, n_chosen={self.n_chosen}, reduction={self.reduction!r}, label={self.label!r}'
