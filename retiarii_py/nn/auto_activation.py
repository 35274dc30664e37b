"""The space of "Searching for Activation Functions" (Ramachandran, Zoph and Le, 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import SpaceError
from ..space.labels import label_or_next
from .layer_choice import LayerChoice

_EPSILON = 1e-7

# A sample holds a position in these tables, so their order is that of NNI's. `beta` is learned.
_UNARY: dict[str, Callable[..., Tensor]] = {
    'x': lambda x: x,
    '-x': torch.neg,
    'abs(x)': torch.abs,
    'x^2': torch.square,
    'x^3': lambda x: x**3,
    'sqrt(x)': torch.sqrt,
    'beta * x': lambda x, beta: beta * x,
    'x + beta': lambda x, beta: x + beta,
    'log(abs(x))': lambda x: (x.abs() + _EPSILON).log(),
    'exp(x)': torch.exp,
    'sin(x)': torch.sin,
    'cos(x)': torch.cos,
    'sinh(x)': torch.sinh,
    'cosh(x)': torch.cosh,
    'tanh(x)': torch.tanh,
    'atan(x)': torch.atan,
    'max(x, 0)': torch.relu,
    'min(x, 0)': lambda x: x.clamp(max=0),
    'sigmoid(x)': torch.sigmoid,
    'log(1 + exp(x))': torch.nn.functional.softplus,
    'exp(-x^2)': lambda x: (-x.square()).exp(),
    'erf(x)': torch.erf,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    'x + y': torch.add,
    'x * y': torch.mul,
    'x - y': torch.sub,
    'x / y': lambda x, y: x / (y + _EPSILON),
    'max(x, y)': torch.maximum,
    'min(x, y)': torch.minimum,
    'sigmoid(x) * y': lambda x, y: x.sigmoid() * y,
    'exp(-beta * (x - y)^2)': lambda x, y, beta: (-beta * (x - y).square()).exp(),
    'exp(-beta * abs(x - y))': lambda x, y, beta: (-beta * (x - y).abs()).exp(),
    'beta * x + (1 - beta) * y': lambda x, y, beta: beta * x + (1 - beta) * y,
}
_FUNCTIONS = _UNARY | _BINARY


class Formula(torch.nn.Module):
    """One function of the tables. It holds only the name, so it pickles."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        if 'beta' in text:
            self.beta = torch.nn.Parameter(torch.ones(()))

    @property
    def arity(self) -> int:
        """How many operands it takes."""
        return 1 if self.text in _UNARY else 2

    def forward(self, *operands: Tensor) -> Tensor:
        function = _FUNCTIONS[self.text]
        return function(*operands, self.beta) if 'beta' in self.text else function(*operands)

    def extra_repr(self) -> str:
        return self.text


class AutoActivation(torch.nn.Module):
    """A searched activation function: a unary function of `x`, then `unit_num` times `binary(so_far, unary(x))`.

    Args:
        unit_num: How many binary functions there are.
        label: The labels are `{label}__unary_{i}`, for `i` from 0 to `unit_num`, and `{label}__binary_{i}`.
    """

    def __init__(self, unit_num: int = 1, label: str | None = None) -> None:
        super().__init__()
        self.label = label_or_next(label)
        if unit_num < 0:
            raise SpaceError(f'unit_num of {self.label!r} must be at least 0, not {unit_num}.')
        first = self._one_of(_UNARY, 'unary_0')
        self.unaries = torch.nn.ModuleList(self._one_of(_UNARY, f'unary_{unit + 1}') for unit in range(unit_num))
        self.binaries = torch.nn.ModuleList(self._one_of(_BINARY, f'binary_{unit}') for unit in range(unit_num))
        self.first_unary = first

    def _one_of(self, table: dict[str, Callable[..., Tensor]], name: str) -> torch.nn.Module:
        return LayerChoice([Formula(text) for text in table], label=f'{self.label}__{name}')

    def forward(self, x: Tensor) -> Tensor:
        result = self.first_unary(x)
        for unary, binary in zip(self.unaries, self.binaries, strict=True):
            result = binary(result, unary(x))
        return result

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return torch.fx.symbolic_trace(self)  # TorchScript cannot look a function up in a table
