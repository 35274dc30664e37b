"""The questions that NNI's server answered about an experiment, answered from the store in NNI's words."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..experiment.results import Results
from ..store.store import Store
from ..trial import LOG_FILE, Trial

_STATUSES = {
    'running': 'RUNNING',
    'succeeded': 'SUCCEEDED',
    'failed': 'FAILED',
    'pruned': 'EARLY_STOPPED',
    'paused': 'WAITING',
}


@dataclass
class TrialResult:
    """A trial that has a result."""

    parameter: dict[str, Any]
    value: Any
    trialJobId: str


@dataclass
class TrialMetricData:
    """One reported result. The store has no time for each, so `timestamp` is the trial's last."""

    timestamp: int
    trialJobId: str
    parameterId: int
    type: str
    sequence: int
    data: Any


@dataclass
class TrialHyperParameters:
    """What a trial was given."""

    parameter_id: int
    parameter_source: str
    parameters: dict[str, Any]
    parameter_index: int


@dataclass
class TrialJob:
    """A trial. Times are milliseconds since the epoch, or -1."""

    trialJobId: str
    status: str
    hyperParameters: list[TrialHyperParameters]
    logPath: str
    startTime: int
    endTime: int
    finalMetricData: list[TrialMetricData]
    stderrPath: str
    sequenceId: int
    message: str


class ServerQueries(Results):
    """The read-only methods of NNI's `Experiment`. A rejected candidate never was a job, so they leave it out."""

    def _as_exported(self, sample: dict[str, Any]) -> dict[str, Any]:
        """`sample` as the script expects it."""
        raise NotImplementedError

    def export_data(self) -> list[TrialResult]:
        """A record for each trial that succeeded."""
        succeeded = [trial for trial in self.trials if trial.status == 'succeeded']
        return [TrialResult(self._parameters(trial), _result(trial), str(trial.id)) for trial in succeeded]

    def list_trial_jobs(self) -> list[TrialJob]:
        """A record for each trial."""
        return [self._job(trial) for trial in self._started()]

    def get_trial_job(self, trial_job_id: str) -> TrialJob:
        """The record of the trial `trial_job_id`."""
        return self._job(self._trial(trial_job_id))

    def get_job_statistics(self) -> list[dict[str, Any]]:
        """How many trials have each status."""
        counts = Counter(_STATUSES[trial.status] for trial in self._started())
        return [{'trialJobStatus': status, 'trialJobNumber': count} for status, count in counts.items()]

    def get_job_metrics(self, trial_job_id: str | None = None) -> dict[str, list[TrialMetricData]]:
        """The intermediate and final results by trial: of all trials, or only of `trial_job_id`."""
        trials = [self._trial(trial_job_id)] if trial_job_id else self._started()
        metrics = {str(trial.id): _metrics(trial) for trial in trials}
        return {name: reported for name, reported in metrics.items() if reported}

    def get_status(self) -> str:
        """`'INITIALIZED'`, `'RUNNING'` or `'DONE'`."""
        if self._directory is None:
            return 'INITIALIZED'
        with Store(self.directory) as store:
            return 'DONE' if store.get('ending') else 'RUNNING'

    def get_experiment_profile(self) -> dict[str, Any]:
        """The run's id, folder and times, with its settings under `'params'`."""
        with Store(self.directory) as store:
            created = store.get('created')
            settings = store.get('config', {})
        last = max((trial.finished or created for trial in self.trials), default=created)
        return {
            'id': self.directory.name,
            'logDir': str(self.directory),
            'startTime': _milliseconds(created),
            'endTime': _milliseconds(last),
            'execDuration': round(last - created),
            'nextSequenceId': len(self.trials),
            'params': {_camel_case(name): value for name, value in settings.items()},
        }

    def get_all_experiments_metadata(self) -> list[dict[str, Any]]:
        """A list with the summary of this run. No register of other runs is kept."""
        profile = self.get_experiment_profile()
        summary = {name: profile[name] for name in ('id', 'logDir', 'startTime', 'endTime')}
        return [{**summary, 'status': self.get_status(), 'experimentName': profile['params'].get('experimentName')}]

    def get_experiment_metadata(self, exp_id: str) -> dict[str, Any]:
        """The summary of this run if `exp_id` is its id, or else nothing."""
        is_this_run = exp_id in (self.directory.name, vars(self).get('id'))
        return self.get_all_experiments_metadata()[0] if is_this_run else {}

    def _started(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status != 'rejected']

    def _trial(self, trial_job_id: str) -> Trial:
        for trial in self._started():
            if str(trial.id) == str(trial_job_id):
                return trial
        raise ValueError(f'This experiment has trained no trial {trial_job_id!r}.')

    def _parameters(self, trial: Trial) -> dict[str, Any]:
        sample = self._as_exported(dict(trial.sample))
        return {'mutation': sample, 'mutation_summary': dict(sample)}

    def _job(self, trial: Trial) -> TrialJob:
        return TrialJob(
            trialJobId=str(trial.id),
            status=_STATUSES[trial.status],
            hyperParameters=[TrialHyperParameters(trial.id, 'algorithm', self._parameters(trial), 0)],
            logPath=str(trial.directory or ''),
            startTime=_milliseconds(trial.started),
            endTime=_milliseconds(trial.finished),
            finalMetricData=[metric for metric in _metrics(trial) if metric.type == 'FINAL'],
            stderrPath=str(trial.directory / LOG_FILE) if trial.directory else '',
            sequenceId=trial.id - 1,
            message=trial.error or '--',
        )


def _result(trial: Trial) -> object:
    return dict(trial.metrics) or trial.metric


def _metrics(trial: Trial) -> list[TrialMetricData]:
    reported: list[tuple[str, int, object]] = [
        ('PERIODICAL', step, value) for step, value in enumerate(trial.intermediate_metrics)
    ]
    if trial.status == 'succeeded':
        reported.append(('FINAL', 0, _result(trial)))
    timestamp = _milliseconds(trial.finished or trial.started)
    return [TrialMetricData(timestamp, str(trial.id), trial.id, *each) for each in reported]


def _milliseconds(seconds: float | None) -> int:
    return -1 if seconds is None else round(seconds * 1000)


def _camel_case(name: str) -> str:
    first, *rest = name.split('_')
    return first + ''.join(word.capitalize() for word in rest)
