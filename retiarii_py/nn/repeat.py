"""A choice of depth."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import torch

from .._util.frames import user_line
from ..errors import SpaceError
from ..space import construction
from ..space.expressions import Holds, ValueChoice, ValueChoiceX, resolve
from ..space.guards import Branch, Never
from .base import ChoiceModule, note_origin

Block: TypeAlias = torch.nn.Module | Callable[[int], torch.nn.Module]
Depth: TypeAlias = int | tuple[int, int] | ValueChoiceX

_DEEPEST = 100_000  # an unfixed Repeat builds the blocks of its greatest depth


def _as_choice(depth: Any, label: str | None) -> Any:
    if not isinstance(depth, (tuple, list)):
        return depth
    if len(depth) != 2 or not all(isinstance(end, Integral) for end in depth) or not 0 <= depth[0] <= depth[1]:
        raise SpaceError(f'A range of depths must be (min, max) with 0 <= min <= max, not {depth}, at {user_line()}.')
    return ValueChoice(range(depth[0], depth[1] + 1), label=label)


def _checked_depth(depth: object) -> int:
    if not isinstance(depth, Integral) or int(depth) < 0:
        raise SpaceError(f'The depth of a Repeat must be a whole number from 0, not {depth!r}, at {user_line()}.')
    return int(depth)


def _is_list(blocks: object) -> bool:
    return isinstance(blocks, (list, tuple, torch.nn.ModuleList))


def _make_blocks(container: torch.nn.Module, blocks: Any, depth: int) -> list[torch.nn.Module]:
    if isinstance(blocks, torch.nn.Module) and not _is_list(blocks):
        return [copy.deepcopy(blocks) if index else blocks for index in range(depth)]
    sources = list(blocks) if _is_list(blocks) else [blocks] * depth
    if len(sources) < depth:
        raise SpaceError(f'A Repeat of depth {depth} was given only {len(sources)} blocks, at {user_line()}.')
    made = []
    with construction.reserving_numbers():
        for index, block in enumerate(sources[:depth]):
            if callable(block) and not isinstance(block, torch.nn.Module):
                block = construction.made_by(container, block, index)
            if not isinstance(block, torch.nn.Module):
                raise TypeError(f'Block {index} of a Repeat is {block!r}, not a module, at {user_line()}.')
            made.append(block)
    return made


class Repeat(ChoiceModule):
    """Blocks in sequence, to a chosen depth.

    While a sample is fixed, the call returns a `torch.nn.Sequential`. Unfixed, it holds and runs the `blocks` of the
    greatest depth.

    Args:
        blocks: A module (copied, so its labels are shared), a list, or a function of the index.
        depth: An integer, `(min, max)` inclusive, or a `ValueChoice` expression.
        label: The name in a sample of a depth that is given as `(min, max)`. By default it is numbered.

    Example:
        >>> from retiarii_py import fixed_arch
        >>> with fixed_arch({'depth': 2}):
        ...     len(Repeat(lambda index: torch.nn.Linear(4, 4), (1, 3), label='depth'))
        2
    """

    def __init__(self, blocks: Block | Sequence[Block], depth: Depth, *, label: str | None = None) -> None:
        super().__init__()
        choice = _as_choice(depth, label)
        options = choice._possible_values() if isinstance(choice, ValueChoiceX) else [choice]
        depths = [_checked_depth(each) for each in options]
        if not depths or max(depths) > _DEEPEST:
            raise SpaceError(f'The depth of a Repeat must be defined and at most {_DEEPEST:,}, at {user_line()}.')
        self.depth_choice = choice
        self.label = choice.label if isinstance(choice, ValueChoice) else None
        self.min_depth = min(depths)
        self.max_depth = max(depths)
        self.blocks = torch.nn.ModuleList(_make_blocks(self, blocks, self.max_depth))
        # Blocks that no depth reaches are kept, so that a scan finds their choices and marks them as never used.
        self._surplus = list(blocks)[self.max_depth :] if _is_list(blocks) else []  # type: ignore[arg-type]

    @staticmethod
    def _fixed(blocks: Block | Sequence[Block], depth: Depth, *, label: str | None = None) -> torch.nn.Sequential:
        chosen = _checked_depth(resolve(_as_choice(depth, label), construction.fixed_index))
        sequence = torch.nn.Sequential()
        sequence.extend(_make_blocks(sequence, blocks, chosen))
        note_origin(sequence, 'blocks')
        return sequence

    def _branches(self) -> Iterator[Branch]:
        yield '', None, self.depth_choice
        for index, block in enumerate(self.blocks):
            guard = Holds(self.depth_choice > index) if index >= self.min_depth else None
            yield f'blocks.{index}', guard, block
        yield '', Never(), self._surplus

    def __len__(self) -> int:
        return self.max_depth

    def __getitem__(self, index: int) -> torch.nn.Module:
        return self.blocks[index]

    def forward(self, x: Any) -> Any:
        for block in self.blocks:
            x = block(x)
        return x

    def extra_repr(self) -> str:
        return f'depth={self.depth_choice!r}'
