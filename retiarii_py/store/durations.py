"""How long a stored trial took."""

from __future__ import annotations

from ..trial import Trial


def training_seconds(trial: Trial) -> float | None:
    """How long it trained in all, without the time for which it was paused. `started` is only its latest start."""
    pauses = trial.details.get('pauses', [])
    stretches = [pause['seconds'] for pause in pauses]
    ends_on_a_pause = pauses and pauses[-1]['step'] == len(trial.intermediate_metrics)
    never_went_on = ends_on_a_pause and trial.status in ('paused', 'pruned')
    if trial.started and trial.finished and trial.finished >= trial.started and not never_went_on:
        stretches.append(trial.finished - trial.started)
    return round(sum(stretches), 3) if stretches else None
