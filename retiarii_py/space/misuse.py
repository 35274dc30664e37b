"""Errors that an undecided `ValueChoice` causes in code that has never heard of one."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

from .._util.frames import is_users, line_of
from ..errors import SampleError, SpaceError, UndecidedChoiceError
from .decision import Decision
from .expressions import LAYER_ADVICE, ValueChoiceX


@contextmanager
def explaining_misuse(decisions: Mapping[str, Decision]) -> Iterator[None]:
    """Around an unfixed build: name the label and the user's line when, say, a torch layer refuses a choice."""
    try:
        yield
    except (SpaceError, SampleError):
        raise
    except (TypeError, ValueError, KeyError, AttributeError, AssertionError) as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        users = [place for place, (frame, _) in enumerate(frames) if is_users(frame)]
        if not users:
            raise
        in_torch = [
            frame for frame, _ in frames[users[-1] :] if frame.f_globals.get('__name__', '').startswith('torch.')
        ]
        went_through_us = any(frame.f_code.co_name == 'call_with_values' for frame, _ in frames[users[-1] :])
        labels = [] if went_through_us else _labels_in(in_torch[:1])
        if not labels and 'ValueChoice' in str(error):
            values = [label for label, decision in decisions.items() if decision.kind == 'value']
            labels = [each for each in values if f'label={each!r}' in str(error)]
            labels = labels or _labels_in([frames[users[-1]][0]]) or values[-1:]
        if not labels:
            raise
        raise UndecidedChoiceError(
            f'The ValueChoice {" or ".join(map(repr, labels))} has no value yet, so it cannot be used at '
            f'{line_of(*frames[users[-1]])} ({type(error).__name__}: {error}). Instead, {LAYER_ADVICE}.'
        ) from error


def _labels_in(frames: list[FrameType]) -> list[str]:
    values = [value for frame in frames for value in frame.f_locals.values()]
    values += [item for value in values if type(value) in (tuple, list) for item in value]
    values += [item for value in values if type(value) is dict for item in value.values()]
    return list(dict.fromkeys(label for each in values if isinstance(each, ValueChoiceX) for label in each._labels()))
