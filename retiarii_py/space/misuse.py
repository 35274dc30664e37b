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
from .tracing import call_with_values


@contextmanager
def explaining_misuse(decisions: Mapping[str, Decision]) -> Iterator[None]:
    """Around an unfixed build: name the label and the user's line when, say, a torch layer refuses a choice."""
    try:
        yield
    except (SpaceError, SampleError):
        raise
    except (TypeError, ValueError, KeyError, AttributeError, AssertionError) as error:
        stack = list(traceback.walk_tb(error.__traceback__))
        user_depths = [depth for depth, (frame, _) in enumerate(stack) if is_users(frame)]
        if not user_depths:
            raise
        stack = stack[user_depths[-1] :]
        labels = _suspects(error, [frame for frame, _ in stack], decisions)
        if not labels:
            raise
        raise UndecidedChoiceError(
            f'The ValueChoice {" or ".join(map(repr, labels))} has no value yet, so it cannot be used at '
            f'{line_of(*stack[0])} ({type(error).__name__}: {error}). Instead, {LAYER_ADVICE}.'
        ) from error


def _suspects(error: Exception, frames: list[FrameType], decisions: Mapping[str, Decision]) -> list[str]:
    """The labels that probably caused `error`. `frames` lead from the user's innermost one to where it was raised."""
    torch_frames = [frame for frame in frames if frame.f_globals.get('__name__', '').startswith('torch.')]
    got_plain_values = any(frame.f_code is call_with_values.__code__ for frame in frames)
    if torch_frames and not got_plain_values:
        passed_to_torch = _labels_in(torch_frames[0])
        if passed_to_torch:
            return passed_to_torch
    if 'ValueChoice' not in str(error) and 'ValueRange' not in str(error):
        return []
    labels = [label for label, decision in decisions.items() if decision.kind == 'value']
    named_in_error = [label for label in labels if f'label={label!r}' in str(error)]
    return named_in_error or _labels_in(frames[0]) or labels[-1:]


def _labels_in(frame: FrameType) -> list[str]:
    """Of the choices in a frame's variables, and in the lists, tuples and dicts among those."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) in (tuple, list) for item in value]
    values += [item for value in values if type(value) is dict for item in value.values()]
    return list(dict.fromkeys(label for each in values if isinstance(each, ValueChoiceX) for label in each._labels()))
