"""Trials as text."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ..cost.limits import format_amount
from ..space.decision import Sample
from ..space.values import shown
from ..strategy.objectives import METRIC
from ..trial import Trial, cause, values_of
from ..units import format_bytes, format_count

if TYPE_CHECKING:
    from rich.console import Console

_MOST_ENTRIES = 4  # of a dict result: more would leave the sample no room


def printable(text: str) -> str:
    """`text` without the control characters that would steer a terminal."""
    return ''.join(each if each.isprintable() or each in '\n\t' else repr(each)[1:-1] for each in text)


def format_sample(sample: Sample) -> str:
    """`width=16, op=conv`."""
    return ', '.join(f'{label}={shown(value)}' for label, value in sample.items())


def plain_terminal() -> Console:
    """A console that takes all text literally, and wraps none that goes to a file."""
    from rich.console import Console

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    return Console(width=width, markup=False, emoji=False, highlight=False, force_jupyter=False)


def print_trials(trials: Sequence[Trial], with_status: bool = False, times: Collection[str] = ()) -> None:
    """Print a table of `trials`, with the costs, the measures and the first entries of a dict result that any has.

    Those in `times` are seconds. `'step_time'` is shown only if it is among them.
    """
    from rich.table import Table

    with_costs = any(trial.cost for trial in trials)
    names = [*_named_columns(trials), *{'step_time'}.intersection(times)]
    table = Table(box=None, header_style='bold', pad_edge=False)
    table.add_column('trial', justify='right', no_wrap=True)
    if with_status:
        table.add_column('status', no_wrap=True)
    for name in ['metric', *names, *(['memory', 'params', 'FLOPs'] if with_costs else [])]:
        table.add_column(printable(name), justify='right', no_wrap=True)
    table.add_column('sample', overflow='fold')
    for trial in trials:
        table.add_row(*_cells(trial, names, with_status, with_costs, times))
    terminal = plain_terminal()
    with terminal.capture() as captured:
        terminal.print(table)
    print('\n'.join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def _named_columns(trials: Sequence[Trial]) -> list[str]:
    """The entries of dict results that are numbers, and then the measures."""
    entries = dict.fromkeys(
        name
        for trial in trials
        for name, value in trial.metrics.items()
        if name != METRIC and isinstance(value, int | float)
    )
    measures = [name for trial in trials for name in trial.measures]
    return list(dict.fromkeys([*list(entries)[:_MOST_ENTRIES], *measures]))


def _cells(trial: Trial, names: list[str], with_status: bool, with_costs: bool, times: Collection[str]) -> list[str]:
    cells = [str(trial.id)]
    if with_status:
        cells.append(trial.status)
    cells.append('' if trial.metric is None else f'{trial.metric:.6g}')
    values = values_of(trial)
    cells += [format_amount(name, values[name], times) if name in values else '' for name in names]
    if cost := trial.cost:
        cells += [format_bytes(cost.peak_reserved), format_count(cost.params), format_count(cost.flops)]
    elif with_costs:
        cells += ['', '', '']
    reason = f'  ({cause(trial)})' if with_status and trial.error else ''
    return [*cells, printable(format_sample(trial.sample) + reason)]
