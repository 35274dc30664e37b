"""NNI's trial functions, inside a trial of ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import nni.trial
from nni.runtime import trial_command_channel as channels

from ..._util.state import patched
from ...evaluator import RunningTrial, current_trial, report_final_result, report_intermediate_result


class _Channel(channels.TrialCommandChannel):
    """Takes the results of our trials, and leaves the rest to the channel that it replaced."""

    def __init__(self, outer: channels.TrialCommandChannel) -> None:
        self._outer = outer

    def receive_parameter(self) -> Any:
        return self._outer.receive_parameter() if current_trial() is None else nni.trial._params

    def send_metric(self, type: str, parameter_id: int | None, trial_job_id: str, sequence: int, value: Any) -> None:
        if current_trial() is None:
            self._outer.send_metric(type, parameter_id, trial_job_id, sequence, value)
        elif type == 'FINAL':
            report_final_result(value)
        else:
            report_intermediate_result(value)


def route_reports() -> None:
    """From now on, `nni.report_final_result` and `nni.report_intermediate_result` reach a trial of ours."""
    outer = channels.get_default_trial_command_channel()
    if not isinstance(outer, _Channel):
        channels.set_default_trial_command_channel(_Channel(outer))


@contextmanager
def as_nni_trial(trial: RunningTrial, parameters: object) -> Iterator[None]:
    """Have `nni.get_current_parameter`, `nni.get_trial_id` and their kin describe `trial`."""
    route_reports()
    state = {
        '_params': {'parameter_id': trial.id, 'parameters': parameters},
        '_experiment_id': trial.run_id,
        '_trial_id': str(trial.id),
        '_sequence_id': trial.id - 1,
        '_intermediate_seq': 0,
    }
    with patched((nni.trial, name, value) for name, value in state.items()):
        yield
