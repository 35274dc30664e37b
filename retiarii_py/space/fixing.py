"""Building one candidate instead of the whole space."""

from __future__ import annotations

import json
import logging
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._util.frames import is_users
from ..errors import SampleError
from .construction import FIXED
from .context import ContextStack, hidden, peek
from .decision import Sample

if TYPE_CHECKING:
    import torch

_SHOWN = 5  # labels in a warning
_logger = logging.getLogger('retiarii_py')


def read_sample(path: str | os.PathLike[str]) -> Sample:
    """The sample in a JSON file. A list of one, as `export_top_models()` gives, will do."""
    try:
        sample = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise SampleError(f'{path} is not valid JSON: {error}') from None
    if isinstance(sample, list) and len(sample) == 1:
        sample = sample[0]
    if not isinstance(sample, dict):
        raise SampleError(f'{path} must hold one JSON object of labels and choices, not a {type(sample).__name__}.')
    return sample


class _WatchedSample(dict[str, Any]):
    """A sample that knows which of its labels were read, and the modules of the spaces that were built from it."""

    def __init__(self, sample: Mapping[str, object]) -> None:
        super().__init__(sample)
        self.read: set[str] = set()
        self.modules: set[str] = set()

    def __getitem__(self, label: str) -> Any:
        self.read.add(label)
        return super().__getitem__(label)

    def get(self, label: str, default: Any = None) -> Any:
        self.read.add(label)
        return super().get(label, default)

    def ignored(self) -> list[str]:
        """All labels, if none was read; or else those that a `ModuleMutator` made for a module that was built."""
        if not self.read:
            return list(self)
        return [label for label in self if label not in self.read and self.modules & set(str(label).split('/')[1:])]


class FixedArch(ContextStack):
    """Fixes a sample, and warns at the end if what was built cannot be the sample's network."""

    def __init__(self, sample: Mapping[str, object]) -> None:
        super().__init__(FIXED, _WatchedSample(sample) if type(sample) is dict else sample)

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        ignored = self.value.ignored() if isinstance(self.value, _WatchedSample) else []
        if ignored and not any(exc_info):
            more = f' and {len(ignored) - _SHOWN} more' if len(ignored) > _SHOWN else ''
            warnings.warn(
                f'Nothing inside fixed_arch used the labels {ignored[:_SHOWN]}{more}, so the network does not follow '
                'them. Create the model inside the block. After a search with a ModuleMutator, also call '
                'mutator.rewrite(model) there, or use experiment.space.build(sample).',
                stacklevel=2,
            )


def note_built(model: torch.nn.Module) -> None:
    """Tell the enclosing `fixed_arch` that `model` was built from its sample."""
    sample = peek(FIXED)
    if isinstance(sample, _WatchedSample):
        sample.modules.update(name for name, _ in model.named_modules())


def fixed_arch(fixed_arch: Mapping[str, object] | str | os.PathLike[str], verbose: bool = True) -> ContextStack:
    """A context in which a space's constructor builds one candidate. It warns if nothing uses the sample.

    Args:
        fixed_arch: The candidate's sample, or the path of a JSON file of it.
        verbose: Whether the sample is logged, at level INFO.

    Example:
        >>> from retiarii_py.space import ValueChoice
        >>> with fixed_arch({'width': 32}):
        ...     ValueChoice([16, 32], label='width')
        32
    """
    sample = read_sample(fixed_arch) if isinstance(fixed_arch, (str, os.PathLike)) else fixed_arch
    if not isinstance(sample, Mapping):
        hint = ' export_top_models() returns a list: pass one of its items.' if isinstance(sample, list) else ''
        raise TypeError(f'fixed_arch takes a dict or the path of a JSON file, not a {type(sample).__name__}.{hint}')
    if verbose:
        _logger.info('Building the candidate %s', sample)
    # A trial fixes its sample around the whole evaluator, which need not build anything from it.
    return FixedArch(sample) if is_users(sys._getframe(1)) else ContextStack(FIXED, sample)


def no_fixed_arch() -> AbstractContextManager[None]:
    """A context in which spaces are built whole again, even inside `fixed_arch`."""
    return hidden(FIXED)
