"""Finding the parts in which two unfixed builds differ.

A `ModelParameterChoice` returns a plain value, which leaves no trace of where it went. Building again with
another value shows that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.calls import Args, Function, Kwargs
from .._util.devices import writes_first_argument
from .._util.torch_compat import tree_leaves
from .bulk import is_bulk
from .decision import Decision
from .expressions import ValueChoiceX
from .guards import Branching, Guard
from .scan import FOREIGN_DEPTH, Condition, branches_of
from .structure import ATOMS, attributes_of
from .values import stable_repr

_LONGEST_READ = 10_000  # items of a container


class TensorHistory(TorchFunctionMode):
    """Notes the calls that made and changed each tensor. They stand for its values, which are absent or random."""

    def __init__(self) -> None:
        super().__init__()
        self._digests: dict[int, tuple[object, int]] = {}  # holding each storage keeps its id from being reused

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        written = args[0] if args and writes_first_argument(func) else result
        for storage in map(_storage, tree_leaves(written)):
            if storage is not None:
                arguments = map(self.describe, tree_leaves((args, kwargs)))
                self._digests[id(storage)] = storage, hash((func.__name__, *arguments))
        return result

    def describe(self, value: object) -> str:
        """Text that is the same for a tensor, or another argument of a call, and its twin in another build."""
        if not isinstance(value, Tensor):
            return stable_repr(value)
        storage = _storage(value)
        if storage is None:
            return type(value).__name__
        _, digest = self._digests.get(id(storage), (None, 0))
        return f'{value.shape} {value.dtype} {value.requires_grad} {digest}'


def _storage(value: object) -> object:
    if isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        return value.untyped_storage()
    return None


@dataclass
class Fingerprint:
    """A digest of what is in use whenever an object is, and a fingerprint of each part that has a condition."""

    digest: int = 0
    parts: list[tuple[Guard, Fingerprint]] = field(default_factory=list)

    def differences(self, other: Fingerprint, condition: Condition = ()) -> Iterator[Condition]:
        """The conditions, in this build's terms, of the parts that `other` has otherwise."""
        if self.digest != other.digest:
            yield condition
            return
        for (guard, part), (_, twin) in zip(self.parts, other.parts, strict=True):
            yield from part.differences(twin, (*condition, guard))


class Fingerprinter:
    """Reads one unfixed build.

    Args:
        tensors: Was in force during the build.
        address_of: Gives for a label what it is known by in other builds.
    """

    def __init__(self, tensors: TensorHistory, address_of: Callable[[str], Hashable]) -> None:
        self._tensors = tensors
        self._address_of = address_of

    def read(self, root: object, outer: frozenset[int] = frozenset()) -> Fingerprint:
        """The fingerprint of `root`, without the objects whose ids are in `outer`."""
        tokens: list[Hashable] = []
        guarded: list[tuple[Guard, object]] = []
        seen: dict[int, tuple[int, object]] = {}
        stack: list[tuple[object, int]] = [(root, 0)]
        while stack:
            value, foreign_depth = stack.pop()
            if type(value) in ATOMS:
                tokens.append(repr(value))
                continue
            if id(value) in outer or id(value) in seen:
                tokens.append(seen.get(id(value), (-1,))[0])
                continue
            seen[id(value)] = len(seen), value
            tokens.append((repr(type(value)), self._own(value)))
            if isinstance(value, torch.nn.Module):
                foreign_depth = 0
            elif not isinstance(value, (Branching, list, tuple, dict)):
                foreign_depth += 1
            if foreign_depth > FOREIGN_DEPTH or isinstance(value, Decision):
                continue
            for name, guard, part in branches_of(value):
                tokens.append((name, guard is None))
                if guard is None:
                    stack.append((part, foreign_depth))
                else:
                    guarded.append((guard, part))
        inner = outer.union(seen)
        return Fingerprint(hash(tuple(tokens)), [(guard, self.read(part, inner)) for guard, part in guarded])

    def _own(self, value: object) -> Hashable:
        """What tells `value` from others of its class, apart from the objects that it refers to."""
        if isinstance(value, Decision):
            return self._address_of(value.label), repr(value.describe())
        if isinstance(value, ValueChoiceX):
            return value._template
        if isinstance(value, Tensor):
            return self._tensors.describe(value)
        if isinstance(value, torch.nn.Module):
            tensors = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            plain = [item for item in vars(value).items() if type(item[1]) in ATOMS and item[0] != 'label']
            return repr(plain), *((name, self._tensors.describe(tensor)) for name, tensor in tensors)
        if isinstance(value, FunctionType):
            return value.__code__
        if is_bulk(value):
            return stable_repr(value) if len(value) <= _LONGEST_READ else len(value)  # type: ignore[arg-type]
        if isinstance(value, dict):
            return stable_repr(list(value))
        if isinstance(value, (list, tuple)):
            return len(value)
        return tuple(attributes_of(value)) or stable_repr(value)
