"""Building one candidate instead of the whole space."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from ..errors import SampleError
from .construction import FIXED
from .context import ContextStack, hidden
from .decision import Sample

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


def fixed_arch(fixed_arch: Mapping[str, object] | str | os.PathLike[str], verbose: bool = True) -> ContextStack:
    """A context in which a space's constructor builds one candidate.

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
    return ContextStack(FIXED, sample)


def no_fixed_arch() -> AbstractContextManager[None]:
    """A context in which spaces are built whole again, even inside `fixed_arch`."""
    return hidden(FIXED)
