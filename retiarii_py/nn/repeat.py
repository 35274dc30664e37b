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
from ..space.guards import Guard, Never
from .base import ChoiceModule, note_origin

Block: TypeAlias = torch.nn.Module | Callable[[int], torch.nn.Module]
Depth: TypeAlias = int | tuple[int, int] | ValueChoiceX


def _as_choice(depth: Any, label: str | None) -> Any:
    if not isinstance(depth, (tuple, list)):
        return depth
    if len(depth) != 2 or not all(isinstance(end, Integral) for end in depth) or not 0 <= depth[0] <= depth[1]:
        raise SpaceError(f'A range of depths must be (min, max) with 0 <= min <= max, not {depth}, at {user_line()}.')
    return ValueChoice(range(depth[0], depth[1] + 1), label=label)


def _checked(depth: Any) -> int:
    if not isinstance(depth, Integral) or int(depth) < 0:
        raise SpaceError(f'The depth of a Repeat must be a whole number from 0, not {depth!r}, at {user_line()}.')
    return int(depth)


def _is_list(blocks: object) -> bool:
    return isinstance(blocks, (list, tuple, torch.nn.ModuleList))


def _make(container: torch.nn.Module, blocks: Any, depth: int) -> list[torch.nn.Module]:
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

    `blocks` is a module (copied, so its labels are shared), a list, or a function of the index. `depth` is an integer,
    `(min, max)` inclusive, or a `ValueChoice` expression. While a sample is fixed, the call returns a
    `torch.nn.Sequential`. Unfixed, it holds and runs the `blocks` of the greatest depth.
    """

    def __init__(self, blocks: Block | Sequence[Block], depth: Depth, *, label: str | None = None) -> None:
        super().__init__()
        self.depth_choice = choice = _as_choice(depth, label)
        depths = [_checked(each) for each in (choice.all_options() if isinstance(choice, ValueChoiceX) else [choice])]
        self.label = choice.label if isinstance(choice, ValueChoice) else None
        self.min_depth, self.max_depth = min(depths), max(depths)
        self.blocks = torch.nn.ModuleList(_make(self, blocks, self.max_depth))
        self._surplus = list(blocks)[self.max_depth :] if _is_list(blocks) else []  # type: ignore[arg-type]

    @staticmethod
    def _fixed(blocks: Block | Sequence[Block], depth: Depth, *, label: str | None = None) -> torch.nn.Sequential:
        chosen = _checked(resolve(_as_choice(depth, label), construction.fixed_index))
        sequence = torch.nn.Sequential()
        sequence.extend(_make(sequence, blocks, chosen))
        note_origin(sequence, 'blocks')
        return sequence

    def _branches(self) -> Iterator[tuple[str, Guard | None, object]]:
        yield '', None, self.depth_choice
        for index, block in enumerate(self.blocks):
            yield f'blocks.{index}', Holds(self.depth_choice > index) if index >= self.min_depth else None, block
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
