"""A checkpointing plan, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..errors import RetiariiError
from ..units import format_bytes

_FORMAT = 1


@dataclass(frozen=True)
class Segment:
    """The calls from `first` to `last`, which run under one checkpoint.

    A call is named by its module's path, as `layer1.0.conv1`, or by that and a function, as `layer1.0:add`. Later
    calls of the same name end in `@1`, `@2` and so on.
    """

    first: str
    last: str
    copies_input: bool = False
    """Whether the checkpoint keeps a copy of its input, because the model goes on to overwrite the input itself."""


@dataclass(frozen=True)
class Plan:
    """What to recompute, and what training then costs. `find_plan` makes one, and `apply_plan` uses it.

    Attributes:
        peak_allocated: The most bytes that tensors take in a training step under the plan.
        peak_reserved: The most that the allocator holds for them.

    Example:
        >>> plan = Plan(1024, 2048, 0.25, (Segment('layer1', 'layer2'),))
        >>> Plan.from_json(plan.to_json()) == plan
        True
    """

    peak_allocated: int
    peak_reserved: int
    extra_flops: float
    """The recomputation, as a fraction of the FLOPs of the unplanned training step."""
    segments: tuple[Segment, ...] = ()
    """An outer segment precedes those nested in it. Without any, the plan leaves the model as it is."""
    over: Literal['graph', 'modules'] = 'graph'
    """Whether the segments cut the traced graph or group submodules."""
    extra_time: float | None = field(default=None, compare=False)
    """The predicted seconds that it adds to a step. They hold for one GPU, so the JSON leaves them out."""

    def to_json(self) -> dict[str, Any]:
        """The plan as a dict that `json.dumps` takes."""
        figures = {name: value for name, value in asdict(self).items() if name != 'extra_time'}
        return {'format': _FORMAT, **figures, 'segments': [asdict(segment) for segment in self.segments]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Plan:
        """The plan that `to_json` described.

        Args:
            data: What `to_json` returned.

        Raises:
            ValueError: It is no plan, or one of another format.
        """
        if not isinstance(data, Mapping) or data.get('format') != _FORMAT:
            raise ValueError(f'Not a checkpointing plan of format {_FORMAT}: {data!r:.200}')
        try:
            segments = tuple(Segment(**segment) for segment in data['segments'])
            plan = cls(data['peak_allocated'], data['peak_reserved'], data['extra_flops'], segments, data['over'])
        except (KeyError, TypeError) as error:
            raise ValueError(f'This checkpointing plan is damaged: {error!r}') from None
        if plan.over not in ('graph', 'modules'):
            raise ValueError(f"A checkpointing plan is over 'graph' or 'modules', not {plan.over!r}")
        return plan

    def __str__(self) -> str:
        return '\n'.join(
            [
                f'{format_bytes(self.peak_allocated)} allocated, {format_bytes(self.peak_reserved)} reserved, '
                f'{self.extra_flops:.1%} more FLOPs',
                *(f'  recompute {segment.first} .. {segment.last}' for segment in self.segments),
            ]
        )


class LimitTooLow(RetiariiError, ValueError):
    """No plan trains the model within `limit` bytes. `smallest` is the least limit that has one."""

    def __init__(self, limit: int, smallest: int) -> None:
        super().__init__(limit, smallest)
        self.limit = limit
        self.smallest = smallest

    def __str__(self) -> str:
        return (
            f'No checkpointing plan fits in {format_bytes(self.limit)}. The smallest possible limit is '
            f'{self.smallest} bytes ({format_bytes(self.smallest)}); below that, use a smaller batch or model.'
        )


class RecomputationError(RetiariiError, RuntimeError):
    """A part of a planned model cannot be computed again as it first was, so its gradients would be wrong."""


class CallNames:
    """Gives repeated calls of one name the suffixes that `Segment` describes."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next(self, name: str) -> str:
        """The name of one more call of `name`."""
        count = self._seen[name]
        self._seen[name] += 1
        return f'{name}@{count}' if count else name


def module_path(call_name: str) -> str:
    """The path of the module that a named call belongs to."""
    return call_name.partition('@')[0].partition(':')[0]


@dataclass
class Span:
    """Positions `start..stop` of a sequence of calls, and the checkpointed spans directly inside them by start."""

    start: int
    stop: int
    inner: dict[int, Span]
    copies_input: bool = False


def nest(length: int, ranges: Iterable[tuple[int, int, bool]]) -> Span:
    """Arranges checkpointed ranges into a tree. Empty ones, repeats and any that straddle another are left out."""
    stack = [Span(0, length, {})]
    for start, stop, copies_input in sorted(set(ranges), key=lambda entry: (entry[0], -entry[1])):
        if start >= stop:
            continue
        while stack[-1].stop <= start:
            stack.pop()
        outer = stack[-1]
        if stop <= outer.stop:
            outer.inner[start] = Span(start, stop, {}, copies_input)
            stack.append(outer.inner[start])
    return stack[0]
