"""The trials of a run as both loops keep them: their ids, their counts, their commits and their weights."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import shutil
from collections import Counter, deque

from ..cost.verdict import Verdict
from ..space.decision import Sample
from ..store.gallery import GalleryWriter
from ..store.schema import trial_directory
from ..store.store import Store
from ..trial import STATE_FOLDER, Ranking, Trial, TrialDetails, is_own
from .proposals import Candidate
from .weights import KeptWeights

_BEST_KEPT = 5
_RECENT_KEPT = 200


class TrialLog:
    """Writes a run's trials to its store, and counts those that have ended. It holds no finished trial but the best.

    A result is durable only after `commit`, and no weights are deleted on its account before that.

    Args:
        store: Open for writing.
        stored: The trials that it holds already. They count once they are given to `recall`.
        keep_weights: How many of the best trials keep their weights; `None` for all.
        ranking: Which trials are the best.
    """

    def __init__(self, store: Store, stored: list[Trial], keep_weights: int | None, ranking: Ranking) -> None:
        self.counts: Counter[str] = Counter()
        """Trials that have ended, by status."""
        self.taken_in = 0
        """Trials of other runs, which are in no other count."""
        self.steps = sum(len(trial.intermediate_metrics) for trial in stored if is_own(trial))
        """The intermediate results that `max_total_steps` has counted."""
        self.ranking = ranking
        self.best: list[Trial] = []
        self._store = store
        self._gallery = GalleryWriter(store)
        self._ids = itertools.count(stored[-1].id + 1 if stored else 1)
        self._weights = KeptWeights(keep_weights, ranking)
        self._uncommitted: dict[int, Trial] = {}
        # Parents are mostly recent, and reading the store would wait for a program that has it locked.
        self._recent: deque[tuple[int, Sample]] = deque(maxlen=_RECENT_KEPT)

    @property
    def trained(self) -> int:
        """How many trials have ended after some training, which is what the budget counts."""
        return self.counts.total() - self.counts['rejected']

    def new_trial(self, candidate: Candidate, verdict: Verdict) -> Trial:
        """A running trial with the next id, unless it has one. Only its picture is written until it starts or ends."""
        trial_id = candidate.trial_id or next(self._ids)
        if verdict.picture:
            self._gallery.put_picture(trial_id, self._gallery.frame_of(verdict.picture))
        return Trial(
            trial_id,
            'running',
            candidate.sample,
            history=[dataclasses.replace(mutation, trial_id=trial_id) for mutation in candidate.mutations],
            parent_id=candidate.parent_id,
            cost=verdict.cost,
            details=TrialDetails(**verdict.details),
            directory=trial_directory(self._store.directory, trial_id),
        )

    def sample_of(self, trial_id: int) -> Sample | None:
        """The sample of one trial, if there is such a trial."""
        if trial_id in self._uncommitted:
            return self._uncommitted[trial_id].sample
        recent = next((sample for each, sample in reversed(self._recent) if each == trial_id), None)
        return self._store.sample_of(trial_id) if recent is None else recent

    def recall(self, trial: Trial) -> None:
        """Count a stored trial that ended before this `run` or `resume` began."""
        self.count(trial)
        self._tidy(trial)

    def put(self, trial: Trial) -> None:
        """Write a trial as it is now, without counting it."""
        self._store.put(trial)

    def put_intermediate(self, trial: Trial, step: int, value: float) -> None:
        """Add a point to a trial's learning curve, or replace one that it reports again."""
        if trial.intermediate_metrics[step : step + 1] != [value]:
            trial.intermediate_metrics[step : step + 1] = [value]
            self._store.put_intermediate(trial.id, step, value)

    def truncate_intermediates(self, trial: Trial, length: int) -> None:
        """Forget the points that an earlier attempt reached, and the last one did not."""
        if len(trial.intermediate_metrics) > length:
            del trial.intermediate_metrics[length:]
            self._store.drop_intermediates(trial.id, length)

    def ended(self, trial: Trial) -> None:
        """Write and count a trial that has its last status."""
        self._write_result(trial)
        self.count(trial)

    def cut_short(self, trial: Trial) -> None:
        """Write and count a trial that a resume will train again, so its files stay."""
        self._store.put(trial)
        self.count(trial)

    def withdraw(self, trial: Trial, reason: str) -> None:
        """Take a stored trial out of the ranking, without counting it."""
        trial.status = 'pruned'
        trial.error = reason
        self._write_result(trial)

    def commit(self) -> list[Trial]:
        """Make all that was written durable. Returns the trials whose results thereby are."""
        self._store.commit()
        committed = list(self._uncommitted.values())
        self._uncommitted.clear()
        for trial in committed:
            self._tidy(trial)
        return committed

    def _tidy(self, trial: Trial) -> None:
        """Delete the files that a trial with a durable result no longer needs."""
        self._weights.ended(trial)
        if trial.directory and (trial.directory / STATE_FOLDER).exists():
            shutil.rmtree(trial.directory / STATE_FOLDER, ignore_errors=True)

    def _write_result(self, trial: Trial) -> None:
        self._store.put(trial)
        self._uncommitted[trial.id] = trial

    def count(self, trial: Trial) -> None:
        """Count a trial that has ended, and do no more."""
        if is_own(trial):
            self.counts[trial.status] += 1
        else:
            self.taken_in += 1
        self._recent.append((trial.id, trial.sample))
        if trial.status == 'succeeded':
            bisect.insort(self.best, trial, key=self.ranking.key)
            del self.best[_BEST_KEPT:]
