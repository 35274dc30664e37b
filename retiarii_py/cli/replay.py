"""`retiarii replay`: how a trial's network came about, one mutation at a time."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..experiment.tables import cause, format_sample, printable
from ..store.gallery import Gallery
from ..store.lineage import ancestry, no_such_trial
from ..store.store import Store
from ..trial import Cost, Trial, best_trials
from ..units import format_bytes, format_count
from .arguments import add_directory, positive

_COSTS = (
    ('peak_reserved', format_bytes, 'memory'),
    ('params', format_count, 'params'),
    ('flops', format_count, 'FLOPs'),
)


def register(subparsers: Any) -> None:
    """Add the command."""
    parser = subparsers.add_parser('replay', help='print the mutations that led to a trial, and what each changed')
    add_directory(parser)
    parser.add_argument('trial', type=positive, nargs='?', metavar='TRIAL', help='its id (default: the best)')
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with Store(args.directory) as store:
        trials, space, gallery = {each.id: each for each in store.trials()}, store.get('space', {}), Gallery(store)
        best = best_trials(list(trials.values()), store.get('optimize_mode'))
    if (trial := trials.get(args.trial) if args.trial else next(iter(best), None)) is None:
        problem = no_such_trial(args.trial, trials) if args.trial else 'no trial has succeeded, so name one.'
        print(f'retiarii: {problem}', file=sys.stderr)
        return 1
    for line in _story(ancestry(trial, trials), space, gallery):
        print(printable(line))
    return 0


def _story(line: list[Trial], space: Mapping[str, Any], gallery: Gallery) -> Iterator[str]:
    from ..report.labels import shown, undecided

    decided = {label: undecided(described) for label, described in space.items()}
    cost, done = gallery.cost(line[0], 0), 0
    yield 'The space, with every choice at its first candidate' + (f': {cost}' if cost else '')
    for parent, trial in zip([None, *line], line, strict=False):
        yield f'\nTrial {trial.id}' + (f', from trial {parent.id}' if parent else '')
        for count, mutation in enumerate(trial.history[done:], start=done + 1):
            label = mutation.label
            value = trial.sample.get(label, mutation.value)
            if label not in decided:
                change = shown(value)
            elif repr(decided[label]) == repr(value):
                change = f'stays {shown(value)}'
            else:
                change = f'{shown(decided[label])} -> {shown(value)}'
            decided[label] = value
            after = trial.cost if count == len(trial.history) else gallery.cost(trial, count)
            yield f'{count:4}. {label}: {change}{_difference(cost, after)}'
            cost = after
        done, cost = len(trial.history), trial.cost
        if dropped := [label for label in (parent.sample if parent else ()) if label not in trial.sample]:
            yield f'      no longer used: {", ".join(dropped)}'
        yield f'      {_outcome(trial, parent)}'
    yield f'\nSample: {format_sample(line[-1].sample)}'


def _difference(before: Cost | None, after: Cost | None) -> str:
    if before is None or after is None:
        return ''
    changes = [
        f'{"+" if change > 0 else ""}{write(change)} {noun}'
        for name, write, noun in _COSTS
        if (change := getattr(after, name) - getattr(before, name))
    ]
    return f'  ({", ".join(changes)})' if changes else ''


def _outcome(trial: Trial, parent: Trial | None) -> str:
    parts: list[str] = [trial.status]
    if trial.metric is not None:
        gain = f' ({trial.metric - parent.metric:+.4g})' if parent and parent.metric is not None else ''
        parts.append(f'metric {trial.metric:.6g}{gain}')
    if trial.cost:
        parts.append(str(trial.cost))
    if plan := trial.details.get('checkpoint_plan'):
        parts.append(f'checkpointed for {plan["extra_flops"]:.0%} more work')
    return ', '.join(parts) + (f': {cause(trial)}' if trial.error else '')
