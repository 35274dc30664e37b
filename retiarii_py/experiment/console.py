"""What a search prints: a line per trial, under which a terminal also gets a live bar."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..engines.base import LOG_FILE
from ..trial import Trial, sign_of
from .tables import cause, console, format_sample, print_trials, printable

_REJECTIONS_SHOWN = 3
_BEST_SHOWN = 5
_REMEMBERED = 100
_SAMPLE_WIDTH = 160


class Progress:
    """Counts the trials of a run and tells the user about them. Output that cannot be written is dropped."""

    def __init__(self, log_level: str | None, optimize_mode: str, budget: int | None) -> None:
        self._talks = log_level in (None, 'trace', 'debug', 'info')
        self._warns = self._talks or log_level == 'warning'
        self._sign, self._budget = sign_of(optimize_mode), budget
        self.counts: Counter[str] = Counter()
        """Trials that have ended, by status."""
        self.best: list[Trial] = []
        self._said: set[str] = set()
        self._bar: Any = None

    def count(self, trials: Iterable[Trial]) -> None:
        """Count trials that have ended."""
        for trial in trials:
            self.counts[trial.status] += 1
            if trial.status == 'succeeded':
                ranked = sorted([*self.best, trial], key=lambda each: (-self._sign * (each.metric or 0.0), each.id))
                self.best = ranked[:_BEST_SHOWN]

    @property
    def trained(self) -> int:
        """How many trials have ended after some training."""
        return self.counts.total() - self.counts['rejected']

    def animate(self) -> None:
        """Keep a bar under the lines until `close`, if the output is a terminal."""
        if self._talks and sys.stdout.isatty():
            from rich import progress

            columns = progress.SpinnerColumn(), progress.BarColumn(20), progress.MofNCompleteColumn()
            status = progress.TimeElapsedColumn(), progress.TextColumn('{task.description}', markup=False)
            self._bar = progress.Progress(*columns, *status, console=console(), transient=True)
            self._bar.add_task('starting workers', total=self._budget, completed=self.trained)
            self._bar.start()

    def running(self, count: int) -> None:
        """Say how many trials are in flight."""
        if self._bar:
            best = f', best {self.best[0].metric:.6g}' if self.best else ''
            self._bar.update(0, completed=self.trained, description=f'{count} running, {self.tally()}{best}')

    def tally(self) -> str:
        """`8 succeeded, 2 rejected`."""
        return ', '.join(f'{count} {status}' for status, count in self.counts.most_common()) or 'none finished'

    def show(self, trial: Trial) -> None:
        """Tell of a trial that has just been counted."""
        if trial.status == 'failed':
            error = trial.error if self._is_news(cause(trial)) else cause(trial)
            log = f' Its log is {trial.directory / LOG_FILE}' if trial.directory else ''
            self.warn(f'{self._position()} trial {trial.id} failed.{log}\n{error}', once=False)
        elif trial.status == 'rejected':
            if self.counts['rejected'] <= _REJECTIONS_SHOWN:
                self.say(f'{self._position()} trial {trial.id} rejected: {cause(trial)}')
        elif self._talks:
            self.say(f'{self._position()} trial {trial.id} {trial.status}: {self._result(trial)}')

    def _position(self) -> str:
        return f'[{self.trained}/{self._budget}]' if self._budget else f'[{self.trained}]'

    def _result(self, trial: Trial) -> str:
        metric = 'no result' if trial.metric is None else f'{trial.metric:.6g}'
        if self.best and self.best[0] is trial:
            metric += ' (best)'
        cost = str(trial.cost or '') + ', checkpointed' * ('checkpoint_plan' in trial.details)
        sample = format_sample(trial.sample)
        return ' | '.join(filter(None, [metric, cost, sample[:_SAMPLE_WIDTH] + '...' * (len(sample) > _SAMPLE_WIDTH)]))

    def _is_news(self, text: str) -> bool:
        if text in self._said:
            return False
        if len(self._said) < _REMEMBERED:
            self._said.add(text)
        return True

    def say(self, text: str) -> None:
        """Print a line of progress."""
        if self._talks:
            _print(text, sys.stdout)

    def warn(self, text: str, once: bool = True) -> None:
        """Print something that needs attention; with `once`, unless it has been printed."""
        if self._warns and (not once or self._is_news(text)):
            _print(text, sys.stderr)

    def close(self) -> None:
        """Take the bar away."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def print_best(self) -> None:
        """Print the table of the best trials."""
        if self._talks and self.best:
            self.say('\nBest trials')
            with suppress(OSError, ValueError):
                print_trials(self.best)


def _print(text: str, stream: Any) -> None:
    encoding = getattr(stream, 'encoding', None) or 'utf-8'
    text = text if text.isprintable() else printable(text)
    with suppress(OSError, ValueError):
        print(text.encode(encoding, 'backslashreplace').decode(encoding), file=stream, flush=True)
