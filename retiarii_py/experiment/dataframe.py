"""Trials as a pandas table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..space.values import is_stand_in
from ..store.durations import training_seconds
from ..trial import Trial, known_values

if TYPE_CHECKING:
    import pandas

_GROUPS = ('trial', 'sample', 'metrics', 'cost', 'measures', 'end')


def dataframe_of(trials: list[Trial]) -> pandas.DataFrame:
    """A row for each trial. A label or an entry whose name is taken is called `sample.NAME` or `metrics.NAME`."""
    import pandas

    rows = [_row(trial) for trial in trials]
    columns = sorted(dict.fromkeys(column for row in rows for column in row), key=lambda each: _GROUPS.index(each[0]))
    uses = Counter(name for _, name in columns)
    names = {
        (group, name): name if uses[name] == 1 or group in ('trial', 'end') else f'{group}.{name}'
        for group, name in columns
    }
    named_rows = [{names[column]: value for column, value in row.items()} for row in rows]
    return pandas.DataFrame(named_rows, columns=list(names.values()) or ['id', 'status', 'metric'])


def _row(trial: Trial) -> dict[tuple[str, str], object]:
    groups: dict[str, Mapping[str, object]] = {
        'trial': {'id': trial.id, 'status': trial.status, 'metric': trial.metric},
        'sample': {label: value['repr'] if is_stand_in(value) else value for label, value in trial.sample.items()},
        'metrics': {name: value for name, value in trial.metrics.items() if name != 'default'},
        'cost': {
            name: value for name, value in known_values(trial.cost, trial.details).items() if name not in trial.measures
        },
        'measures': trial.measures,
        'end': {
            'steps': len(trial.intermediate_metrics),
            'seconds': training_seconds(trial),
            'parent_id': trial.parent_id,
            'error': trial.error,
        },
    }
    return {(group, name): value for group, values in groups.items() for name, value in values.items()}
