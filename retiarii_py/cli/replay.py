"""`retiarii replay`: how a trial's network came about, one mutation at a time."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..experiment.tables import format_sample, printable
from ..space.decision import Sample
from ..space.values import is_stand_in
from ..store.gallery import Gallery
from ..store.lineage import ancestry, no_such_trial
from ..store.store import Store
from ..trial import Cost, Trial, cause
from ..units import format_bytes, format_count
from .arguments import (
    Subparsers,
    add_directory,
    fail,
    positive,
)

if TYPE_CHECKING:
    from ..report.labels import Labels

_COSTS = (
    ('peak_reserved', format_bytes, 'memory'),
    ('params', format_count, 'params'),
    ('flops', format_count, 'FLOPs'),
)


def register(subparsers: Subparsers) -> None:
    """Add the command."""
    parser = subparsers.add_parser('replay', help='print the mutations that led to a trial, and what each changed')
    add_directory(parser)
    parser.add_argument('trial', type=positive, nargs='?', metavar='TRIAL', help='its id (default: the best)')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from ..report.labels import Labels, default_value

    with Store(args.directory) as store:
        trials = store.trials()
        best = store.ranking().best(trials)
        space = store.get('space', {})
        gallery = Gallery(store, trials)
    by_id = {trial.id: trial for trial in trials}
    if args.trial and args.trial not in by_id:
        return fail(no_such_trial(args.trial, by_id))
    if not args.trial and not best:
        return fail('no trial has succeeded, so name one.')
    trial = by_id[args.trial] if args.trial else best[0]
    defaults = {label: default_value(described) for label, described in space.items()}
    for line in _replay_lines(ancestry(trial, by_id), defaults, Labels(space), gallery):
        print(printable(line))
    return 0


def _replay_lines(lineage: list[Trial], defaults: Sample, labels: Labels, gallery: Gallery) -> Iterator[str]:
    """A paragraph for each trial, from the first ancestor on, with a line for each mutation that it added."""
    decided = dict(defaults)
    cost = gallery.cost(lineage[0], 0)
    yield 'The space, with every choice at its first candidate' + (f': {cost}' if cost else '')
    parent: Trial | None = None
    for trial in lineage:
        yield f'\nTrial {trial.id}' + (f', from trial {parent.id}' if parent else '')
        inherited = len(parent.history) if parent else 0
        for count, mutation in enumerate(trial.history[inherited:], start=inherited + 1):
            label = mutation.label
            value = trial.sample.get(label, mutation.value)
            change = _change(decided, label, value, labels)
            cost_after = trial.cost if count == len(trial.history) else gallery.cost(trial, count)
            yield f'{count:4}. {label}: {change}{_difference(cost, cost_after)}'
            decided[label] = value
            cost = cost_after
        dropped = [label for label in parent.sample if label not in trial.sample] if parent else []
        if dropped:
            yield f'      no longer used: {", ".join(dropped)}'
        yield f'      {_outcome(trial, parent)}'
        parent = trial
        cost = trial.cost
    sample = lineage[-1].sample
    named = {label: labels.name_of(label, value) for label, value in sample.items() if is_stand_in(value)}
    yield f'\nSample: {format_sample({**sample, **named})}'


def _change(decided: Sample, label: str, value: object, labels: Labels) -> str:
    name = labels.name_of(label, value)
    if label not in decided:
        return name
    if repr(decided[label]) == repr(value):  # 1, 1.0 and True are different choices
        return f'stays {name}'
    return f'{labels.name_of(label, decided[label])} -> {name}'


def _difference(before: Cost | None, after: Cost | None) -> str:
    if before is None or after is None:
        return ''
    changes = []
    for name, format_amount, noun in _COSTS:
        change = after[name] - before[name]
        if change:
            sign = '+' if change > 0 else ''
            changes.append(f'{sign}{format_amount(change)} {noun}')
    return f'  ({", ".join(changes)})' if changes else ''


def _outcome(trial: Trial, parent: Trial | None) -> str:
    parts: list[str] = [trial.status]
    if trial.metric is not None:
        gain = f' ({trial.metric - parent.metric:+.4g})' if parent and parent.metric is not None else ''
        parts.append(f'metric {trial.metric:.6g}{gain}')
    if trial.cost:
        parts.append(str(trial.cost))
    if plan := trial.checkpoint_plan:
        parts.append(f'checkpointed for {plan["extra_flops"]:.0%} more work')
    return ', '.join(parts) + (f': {cause(trial)}' if trial.error else '')
