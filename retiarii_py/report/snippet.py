"""What the page needs to write the code that builds a trial's network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..space.values import from_json
from ..trial import Trial

_KINDS_OF_MUTATORS = ('module', 'custom')


def constructor_call(model: Mapping[str, Any] | None, trials: list[Trial]) -> str | None:
    """The call, such as `Net(classes=10)`, that builds a candidate inside `fixed_arch`.

    It is `None` if the run's stored `model` is not all that it takes: with mutators, or an argument that is an object.
    """
    if not model:
        return None
    if 'complete' in model:
        is_complete = model['complete']
    else:  # the first release did not store that
        kinds = {mutation.mutator.kind for trial in trials[:1] for mutation in trial.history}
        is_complete = kinds.isdisjoint(_KINDS_OF_MUTATORS)
    if not is_complete:
        return None
    arguments = ', '.join(f'{name}={from_json(value)!r}' for name, value in model['arguments'].items())
    return f'{model["class"]}({arguments})'
