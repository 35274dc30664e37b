"""What a search prints: a line per trial, under which a terminal also gets a live bar."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..cost.limits import format_amount
from ..cost.verdict import Verdict
from ..trial import LOG_FILE, Trial, cause, values_of
from .endings import Ending
from .tables import format_sample, plain_terminal, print_trials, printable
from .trial_log import TrialLog

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

SAMPLE_WIDTH = 160

_REJECTIONS_SHOWN = 3
_REMEMBERED = 100
_AMOUNT = re.compile(r'[\d.]+( \w*B)?')  # notes that differ only in these are on one topic


class Console:
    """Prints as much as `config.log_level` asks for. Output that cannot be written is dropped.

    The costs and measures in `times` are shown, as seconds.
    """

    def __init__(self, log_level: str | None, times: Collection[str] = ()) -> None:
        self.times = times
        self._debugs = log_level in ('trace', 'debug')
        self.talks = self._debugs or log_level in (None, 'info')
        self._warns = self.talks or log_level == 'warning'
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        """Print a line of progress."""
        if self.talks:
            _print(text, sys.stdout)

    def warn(self, text: str, once: bool = True, topic: str | None = None) -> None:
        """Print something that needs attention; with `once`, unless it or anything on its `topic` has been printed."""
        if self._warns and (not once or self.is_news(topic or text)):
            _print(text, sys.stderr)

    def warn_of(self, verdict: Verdict) -> None:
        """Say once what is unknown or approximate about the candidates."""
        if verdict.warning:
            self.warn(verdict.warning, topic='unknown cost')
        time_notes = verdict.details.get('time_notes', ())
        for note in verdict.details.get('approximations', ()):
            subject = 'step_time' if note in time_notes else 'The predicted cost'
            self.warn(f'{subject} is approximate: {note}.', topic=_AMOUNT.sub('', note))

    def is_news(self, text: str) -> bool:
        """Whether this is the first time that `text` comes up."""
        if text in self._said:
            return False
        if len(self._said) < _REMEMBERED:
            self._said.add(text)
        return True

    @contextmanager
    def showing_debug_log(self) -> Iterator[None]:
        """At the level `'debug'`, also print what this package logs for its maintainers."""
        if not self._debugs:
            yield
            return
        logger = logging.getLogger('retiarii_py')
        level = logger.level
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter('%(asctime)s %(name)s: %(message)s'))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    def conclude(self, log: TrialLog, ending: Ending, directory: Path) -> None:
        """Print the best trials, and why the search ended."""
        if self.talks and log.best:
            self.say('\nBest trials')
            with suppress(OSError, ValueError):
                print_trials(log.best, times=self.times)
        self.say(f'\nTrials: {_tally(log)}.')
        if ending.interrupted:
            self.warn(f'{ending} Finished trials are kept. To go on, call\n  exp.resume({str(directory)!r})')
        elif ending.diagnosis:
            self.warn(str(ending))
        else:
            self.say(f'{ending} The run is in {directory}')


class TrialProgress:
    """Tells of the trials of a multi-trial search as they end. The budgets are shown, and not enforced here."""

    def __init__(self, console: Console, log: TrialLog, max_trials: int | None, max_steps: int | None) -> None:
        self._console = console
        self._log = log
        self._counts_steps = max_steps is not None and max_trials is None
        self._budget = max_trials or max_steps
        self._bar: tuple[Progress, TaskID] | None = None

    @property
    def _spent(self) -> int:
        return self._log.steps if self._counts_steps else self._log.trained

    def show_bar(self) -> None:
        """Keep a bar under the lines until `close`, if the output is a terminal."""
        if not (self._console.talks and sys.stdout.isatty()):
            return
        from rich import progress

        bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn('{task.description}', markup=False),
            console=plain_terminal(),
            transient=True,
        )
        self._bar = bar, bar.add_task('starting workers', total=self._budget, completed=self._spent)
        bar.start()

    def update_bar(self, running: int) -> None:
        """Say how many trials are in flight."""
        if self._bar is None:
            return
        bar, task = self._bar
        best = f', best {self._log.ranking.describe(self._log.best[0])}' if self._log.best else ''
        bar.update(task, completed=self._spent, description=f'{running} running, {_tally(self._log)}{best}')

    def close(self) -> None:
        """Take the bar away."""
        if self._bar is not None:
            self._bar[0].stop()
            self._bar = None

    def show(self, trial: Trial) -> None:
        """Tell of a trial that has ended."""
        console = self._console
        position = f'{self._spent}/{self._budget}' if self._budget else self._spent
        unit = ' steps' if self._counts_steps else ''
        start = f'[{position}{unit}] trial {trial.id} {trial.status}'
        if trial.status == 'failed':
            error = trial.error if console.is_news(cause(trial)) else cause(trial)
            log_file = f' Its log is {trial.directory / LOG_FILE}' if trial.directory else ''
            console.warn(f'{start}.{log_file}\n{error}', once=False)
        elif trial.status == 'rejected':
            if self._log.counts['rejected'] <= _REJECTIONS_SHOWN:
                console.say(f'{start}: {cause(trial)}')
        elif console.talks:
            console.say(f'{start}: {self._result(trial)}')

    def _result(self, trial: Trial) -> str:
        metric = 'no result' if trial.metric is None else f'{trial.metric:.6g}'
        if trial.status == 'succeeded':
            metric = printable(self._log.ranking.describe(trial))
        if self._log.best and self._log.best[0] is trial:
            metric += ' (best)'
        cost = str(trial.cost or '')
        if trial.checkpoint_plan:
            cost += ', checkpointed'
        sample = format_sample(trial.sample)
        if len(sample) > SAMPLE_WIDTH:
            sample = f'{sample[:SAMPLE_WIDTH]}...'
        times = self._console.times
        shown = {name: value for name, value in values_of(trial).items() if name in times or name in trial.measures}
        measures = ', '.join(f'{name}={format_amount(name, value, times)}' for name, value in shown.items())
        return ' | '.join(part for part in (metric, cost, measures, sample) if part)


def _tally(log: TrialLog) -> str:
    """`8 succeeded, 2 rejected`."""
    counts = [*log.counts.most_common(), ('from earlier runs', log.taken_in)]
    return ', '.join(f'{count} {status}' for status, count in counts if count) or 'none finished'


def _print(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, 'encoding', None) or 'utf-8'  # a notebook's or a test's stream may have none
    text = text if text.isprintable() else printable(text)
    with suppress(OSError, ValueError):
        print(text.encode(encoding, 'backslashreplace').decode(encoding), file=stream, flush=True)
