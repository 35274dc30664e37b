"""Helpers for scripts that write a one-shot method of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..._util.torch_compat import children_of, tree_map_only
from ...nn import InputChoice, LayerChoice

__all__ = ['AverageMeter', 'AverageMeterGroup', 'replace_input_choice', 'replace_layer_choice', 'to_device', 'to_list']

Replaced: TypeAlias = list[tuple[str, Any]]


def to_device(obj: Any, device: Any) -> Any:
    """`obj` with every tensor in it on `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), obj)


def to_list(arr: Any) -> Any:
    """A tensor, an array or a tuple as a list."""
    if hasattr(arr, 'tolist'):
        return arr.tolist()
    return list(arr) if isinstance(arr, (list, tuple)) else arr


class AverageMeter:
    """The last value, `val`, and the weighted mean of all values, `avg`. `fmt` is such as `':.2f'`."""

    def __init__(self, name: str, fmt: str = ':f') -> None:
        self.name = name
        self.fmt = fmt
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.val: Any = 0
        self.sum: Any = 0
        self.avg: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        """Add `n` values whose mean is `val`."""
        self.val = val
        self.sum = self.sum + n * val
        self.count = self.count + n
        self.avg = self.sum / self.count

    def _shown(self, value: Any) -> str:
        return format(value, self.fmt.removeprefix(':'))

    def summary(self) -> str:
        """The name and the mean."""
        return f'{self.name}: {self._shown(self.avg)}'

    def __str__(self) -> str:
        return f'{self.name} {self._shown(self.val)} ({self._shown(self.avg)})'


class AverageMeterGroup:
    """An `AverageMeter` for each name that it has been given, as an item and as an attribute."""

    def __init__(self) -> None:
        self.meters: dict[str, AverageMeter] = {}

    def update(self, data: Mapping[str, Any]) -> None:
        """Add a value to each of the named meters."""
        for name, value in data.items():
            self.meters.setdefault(name, AverageMeter(name, ':4f')).update(value)

    def __getitem__(self, name: str) -> AverageMeter:
        return self.meters[name]

    def __getattr__(self, name: str) -> AverageMeter:
        if name not in vars(self).get('meters', ()):
            raise AttributeError(f'There is no meter {name!r}.')
        return self.meters[name]

    def summary(self) -> str:
        """The names and the means."""
        return '  '.join(map(AverageMeter.summary, self.meters.values()))

    def __str__(self) -> str:
        return '  '.join(map(str, self.meters.values()))


def _replace(root: nn.Module, kind: type[Any], make: Callable[[Any], nn.Module], found: Replaced | None) -> Replaced:
    found = [] if found is None else found
    done: dict[nn.Module, nn.Module] = {}  # one module can be in several places

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            done[module] = module
            position = len(found)
            for name, child in children_of(module).items():
                children_of(module)[name] = None if child is None else visit(child)
            if isinstance(module, kind) and module is not root:
                done[module] = make(module)
                found.insert(position, (module.label, done[module]))
        return done[module]

    visit(root)
    return found


def replace_layer_choice(
    root_module: nn.Module, init_fn: Callable[..., nn.Module], modules: Replaced | None = None
) -> Replaced:
    """Replace each `LayerChoice`, and return a list of each one's label and replacement.

    Args:
        root_module: The space, which is changed in place.
        init_fn: Makes the replacement from a choice.
        modules: A list to add to, in place of a new one.
    """
    return _replace(root_module, LayerChoice, init_fn, modules)


def replace_input_choice(
    root_module: nn.Module, init_fn: Callable[..., nn.Module], modules: Replaced | None = None
) -> Replaced:
    """As `replace_layer_choice`, for each `InputChoice`."""
    return _replace(root_module, InputChoice, init_fn, modules)
