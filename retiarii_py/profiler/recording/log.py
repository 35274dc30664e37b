"""The record of a step: its operators, and the device memory they take and give back. Plain data."""

from __future__ import annotations

import enum
import math
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

# The notes that more than one part of the recorder makes.
OFFLOADED = 'tensors moved to the CPU are counted as staying on the GPU'
GUESSED = (
    'the model picks elements by values that depend on its weights. Those were taken to be random numbers between 0 '
    'and 1, so tokens spread evenly over experts, `x > 0` holds everywhere, and no box is suppressed'
)
UNCOMPILED = 'torch.compile is not modelled, so the figures are those of the uncompiled model'
RANDOM = 'the model reads a random number, so the figures hold for one draw'

_start_of = attrgetter('start')


class _Named(str, enum.Enum):
    """Prints as its value, like the `StrEnum` of Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)


class Phase(_Named):
    """The part of a training step that an operator or an fx node belongs to."""

    PLACEHOLDER = 'placeholder'
    FORWARD = 'forward'
    LOSS = 'loss'
    BACKWARD = 'backward'
    OPTIMIZER = 'optimizer'


class MemoryKind(_Named):
    """What a piece of memory is for."""

    WEIGHTS = 'weights'
    GRADIENTS = 'gradients'
    STATE = 'optimizer state'
    INPUTS = 'inputs'
    ACTIVATIONS = 'activations'
    TEMPORARIES = 'temporaries'
    WORKSPACES = 'cuBLAS workspaces'


@dataclass(slots=True, eq=False)
class Storage:
    """One allocation. Views share it. An `optional` one is a workspace that the kernel can do without."""

    index: int
    nbytes: int
    kind: MemoryKind
    module: str
    optional: bool = False
    alive: bool = True


class Operand(NamedTuple):
    """What an operator can see of a tensor, but for its values. `dtype` is a name such as 'float16'."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that reading it touches: a broadcast dimension counts once."""
        if 0 not in self.strides:
            return self.numel * self.itemsize
        return math.prod(size for size, step in zip(self.shape, self.strides, strict=True) if step) * self.itemsize


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """All that an operator's time depends on. Operators that are alike in this usually share one `Call`.

    Attributes:
        name: The operator's, such as 'aten.addmm'.
        args: Its positional arguments, with an `Operand` for each tensor and a tuple for each list.
        results: The same for what it returns.
        flops: Of products, convolutions and attention, 2 per multiply-add.
        tf32: Whether torch's settings let it round float32 operands to TF32.
    """

    name: str
    args: tuple[Any, ...]
    results: tuple[Any, ...] = ()
    flops: int = 0
    tf32: bool = False


@dataclass(slots=True, eq=False)
class Operator:
    """One kernel call. Its events run from `start` to the start of the next operator.

    One without a `call` takes no time. `views` counts the views made between it and the next, which take the host's.
    """

    name: str
    phase: Phase
    module: str
    flops: int
    start: int
    call: Call | None = None
    views: int = 0


@dataclass
class Log:
    """Operators and memory events in order. Event `i` allocates `storages[i]`, and event `~i` frees it."""

    operators: list[Operator] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    events: list[int] = field(default_factory=list)

    def allocate(self, nbytes: int, kind: MemoryKind, module: str, optional: bool = False) -> Storage:
        """Append an allocation."""
        storage = Storage(len(self.storages), nbytes, kind, module, optional)
        self.storages.append(storage)
        self.events.append(storage.index)
        return storage

    def free(self, storage: Storage) -> None:
        """Append a release."""
        storage.alive = False
        self.events.append(~storage.index)

    def created(self, start: int = 0, stop: int | None = None) -> list[Storage]:
        """The storages allocated by `events[start:stop]`."""
        return [self.storages[event] for event in self.events[start:stop] if event >= 0]

    def freed(self, start: int = 0, stop: int | None = None) -> list[Storage]:
        """The storages released by `events[start:stop]`."""
        return [self.storages[~event] for event in self.events[start:stop] if event < 0]

    def operator_at(self, position: int) -> Operator:
        """The operator during or after which `events[position]` happened."""
        started = bisect_right(self.operators, position, key=_start_of)
        return self.operators[max(0, started - 1)]
