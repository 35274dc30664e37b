"""A one-shot search: check the supernet, train it in this process, and store the candidates that it picks."""

from __future__ import annotations

import dataclasses
import math
import os
import textwrap
import time

import torch

from ..cost.scorer import Scorer, Verdict
from ..engines.switches import preserved_globals, seed_everything
from ..errors import SpaceError
from ..evaluator.lightning import Lightning
from ..evaluator.lightning.trainer import setting
from ..evaluator.reporting import WEIGHTS_FILE
from ..oneshot import memory
from ..oneshot.policies.limits import PathWithinLimits
from ..oneshot.strategies import OneShotStrategy
from ..oneshot.supernet.selection import Path, Refusal, cannot_share
from ..oneshot.supernet.supernet import SUPERNET_FILE, Supernet
from ..oneshot.training import Training, borrowed
from ..space.values import to_json
from ..store.schema import trial_directory
from ..trial import COST_FIELDS, Cost, Trial, best_trials
from ..units import format_bytes
from .active_run import ActiveRun
from .config import limits_of
from .proposals import Candidate
from .tables import format_sample
from .weights import KeptWeights

_SAMPLE_WIDTH = 160


class _Stopped(BaseException):
    """Leaves Lightning's loop at once."""


def search(run: ActiveRun) -> str:
    """Train the supernet, from its last finished epoch. Returns why the search ended."""
    evaluator = _evaluator_of(run)
    with preserved_globals(), borrowed(evaluator.module):
        try:
            return _Search(run, evaluator).run()
        except (_Stopped, SystemExit):  # Lightning answers SIGTERM with the latter
            if not run.stop_reason:
                raise
            return run.stop_reason


def _evaluator_of(run: ActiveRun) -> Lightning:
    name, space = type(run.strategy).__name__, run.space
    if not isinstance(space.evaluator, Lightning):
        raise TypeError(
            f'{name} runs the training steps itself, so it needs a Lightning evaluator such as Classification, not a '
            f'{type(space.evaluator).__name__}.'
        )
    if space.mutators:
        raise cannot_share([space.mutators[0].label], 'it is a mutator, which edits one candidate at a time')
    if labels := list(space._evaluator_choices.decisions):
        raise cannot_share(labels, 'it is an argument of the evaluator, which trains only once')
    if run.enqueued:
        raise ValueError(f'{name} trains no candidate on its own, so it cannot run an enqueued one.')
    return space.evaluator


class _Prices:
    """The costs of paths, and the run's verdict on each."""

    def __init__(self, run: ActiveRun, supernet: Supernet) -> None:
        self._run, self._mixer = run, supernet._mixer
        self.limits = limits_of(run.config)
        self._needs_cost = bool(self.limits or run.config.cost_filter)
        self._scorer = Scorer(run.space, run.config.profiler, self.limits, self._needs_cost)
        self._scores: dict[bytes, Verdict] = {}

    def score(self, path: Path) -> Verdict:
        """What a multi-trial search would make of this candidate."""
        sample = self._mixer.sample(path)
        if (key := self._run.space.key(sample)) not in self._scores:
            score, accepts = self._scorer.score(sample), self._run.config.cost_filter
            if score.refusal is None and score.cost and accepts and not accepts(score.cost):
                score = dataclasses.replace(score, refusal=f'config.cost_filter refused its cost: {score.cost}.')
            self._scores[key] = score
        return self._scores[key]

    def excess(self, path: Path) -> float:
        """0 for a path that may be exported; otherwise less for one that is nearer to that."""
        if self._run.stop_reason:
            raise _Stopped
        accepts = self._run.strategy.model_filter
        if accepts and not accepts(self._run.space.mutate(self._mixer.sample(path))[1]):
            return 1e12
        if not self._needs_cost or (score := self.score(path)).refusal is None:
            return 0.0
        if score.cost is None:
            return 1e12
        # Reserved memory moves in steps of megabytes, so the allocated peak shows better which way is down.
        sizes = {**dataclasses.asdict(score.cost), 'peak_reserved': score.cost.peak_allocated}
        over = [sizes[name] / limit for name, limit in self.limits.items() if getattr(score.cost, name) > limit]
        return sum(over) or float(score.cost.params + 1)

    def nearest(self) -> str:
        """Why the cheapest candidate so far was refused."""
        scores = sorted(self._scores.values(), key=lambda each: each.cost.peak_allocated if each.cost else math.inf)
        return f'The smallest that was tried: {scores[0].refusal}' if scores else 'The model_filter refused them all.'


class _Search:
    def __init__(self, run: ActiveRun, evaluator: Lightning) -> None:
        assert isinstance(run.strategy, OneShotStrategy)
        self._run, self._store, self._strategy = run, run.store, run.strategy
        self._evaluator = evaluator
        self._record = run.store.attachment('oneshot') or {'method': type(run.strategy).__name__, 'epochs': []}
        if self._record['method'] != type(run.strategy).__name__:
            raise ValueError(f'{run.store.directory} was searched by {self._record["method"]}: resume it with that.')
        self._length = [setting(self._evaluator._template, name) for name in ('max_epochs', 'max_steps')]
        self._out_of_time = False

    def run(self) -> str:
        run, strategy = self._run, self._strategy
        if self._record.get('finished') == [*self._length, limits_of(run.config)]:
            strategy.model = Supernet.load(run.base_model, self._store.directory)
            run.progress.count(run.stored)
            return 'The supernet is trained already.'
        seed_everything(run.seed)
        supernet = strategy.model = Supernet(run.base_model)
        policy = strategy._policy(supernet._mixer)
        if not policy.decisions:
            raise SpaceError(f'{run.space.source.cls.__name__} has no choice to search.')
        (directory := self._store.directory / 'oneshot').mkdir(exist_ok=True)
        os.environ['NNI_OUTPUT_DIR'] = str(directory)
        training = self._training = Training(
            strategy, policy, self._evaluator, directory, run.seed, self._before_batch, self._after_epoch
        )
        prices = _Prices(run, supernet)
        self._store.set('limits', prices.limits)
        too_large = self._check_memory(prices.limits.get('peak_reserved'))
        if (fallback := PathWithinLimits(policy, prices.excess).likeliest()) is None:
            raise SpaceError(' '.join(['No candidate is within the limits.', prices.nearest(), *too_large]))
        for advice in too_large:
            run.progress.warn(f'{advice} The search goes on: the limit holds for the architecture that it exports.')
        self._save_record()

        training.fit()
        start = PathWithinLimits(policy, prices.excess).likeliest(fallback) or fallback
        if start != policy.best():
            run.progress.say('The likeliest architecture is over the limits, so the likeliest within them is taken.')
        self._export(supernet, training.finalists(start, lambda path: not prices.excess(path)), prices)
        if self._out_of_time:
            return 'Reached max_experiment_duration.'
        self._record['finished'] = [*self._length, prices.limits]
        self._save_record()
        return f'Trained the supernet for {len(training.epochs)} epochs.'

    def _check_memory(self, limit: int | None) -> list[str]:
        """Refuse a supernet that the GPU cannot hold. Returns what is to say if it is over `limit`."""
        self._record['supernet'] = None
        try:
            needs = self._training.needs()
        except Refusal:
            raise
        except Exception as error:  # if it is the model's own, the first real step raises it
            self._run.progress.warn(f'The supernet could not be profiled: {error}')
            return []
        heaviest = max((need.profile for need in needs), key=lambda profile: profile.peak_reserved)
        cost = Cost(*(getattr(heaviest, name) for name in COST_FIELDS))
        self._record['supernet'] = dataclasses.asdict(cost)
        self._run.progress.say(f'Supernet: {cost}')
        if free := memory.free_memory(self._training.policy.device):
            room = f'the {format_bytes(free)} that are free on the GPU'
            if advice := [text for need in needs if (text := need.advice(free, room))]:
                lighter = [] if self._training.policy.draws_layers else ['Proxyless, ENAS and RandomOneShot need less.']
                raise torch.OutOfMemoryError(' '.join([*advice, *lighter]))
        room = f'the memory limit of {format_bytes(limit or 0)}'
        return [text for need in needs if limit and (text := need.advice(limit, room))]

    def _before_batch(self) -> bool:
        if self._run.stop_reason:
            raise _Stopped
        self._out_of_time = self._run.time_left <= 0
        return self._out_of_time

    def _after_epoch(self) -> None:
        self._save_record()
        last, total = self._training.epochs[-1], self._length[0] or 0
        sample = textwrap.shorten(format_sample(last['sample']), _SAMPLE_WIDTH, placeholder=' ...')
        position = f'{last["epoch"]}/{total}' if total > 0 else last['epoch']
        metric = '' if last['metric'] is None else f'{last["metric"]:.6g} | '
        self._run.progress.say(f'[epoch {position}] {metric}{sample}')

    def _save_record(self) -> None:
        if epochs := self._training.epochs:
            self._record['epochs'] = [{**epoch, 'sample': to_json(epoch['sample'])} for epoch in epochs]
        self._store.attach('oneshot', self._record)
        self._store.commit()

    def _export(self, supernet: Supernet, paths: list[Path], prices: _Prices) -> None:
        """Store each path as a trial with its inherited weights, in one commit."""
        run, training = self._run, self._training
        trials = []
        for id, path in enumerate(paths, start=run.stored[-1].id + 1 if run.stored else 1):
            sample, model = run.space.mutate(supernet._mixer.sample(path))
            trial = Trial(id, 'succeeded', sample, Candidate(sample, model, model.history).history(id))
            trial.started, metrics = time.time(), training.validate(path)
            trial.metrics = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
            if math.isfinite(metrics['default']):
                trial.metric = metrics['default']
            else:
                trial.status, trial.error = 'failed', f'The result is {metrics["default"]}: the supernet has diverged.'
            trial.cost, trial.finished = prices.score(path).cost, time.time()
            trial.directory = trial_directory(self._store.directory, id)
            trial.directory.mkdir(parents=True, exist_ok=True)
            torch.save(training.inherit(supernet, sample).state_dict(), trial.directory / WEIGHTS_FILE)
            trials.append(trial)
        supernet.select(next(iter(best_trials(trials, run.strategy.optimize_mode)), trials[0]).sample)
        if isinstance(run.base_model, torch.nn.Module):
            supernet._write_back(run.base_model)
        partial = self._store.directory / f'{SUPERNET_FILE}.partial'
        torch.save(supernet.state_dict(), partial)
        partial.replace(self._store.directory / SUPERNET_FILE)
        for trial in run.stored:  # the picks of a shorter search must not outrank these
            trial.status, trial.error = 'pruned', 'The search was resumed, and picked again.'
        for trial in [*run.stored, *trials]:
            self._store.put(trial)
        self._save_record()
        kept = KeptWeights(run.config.keep_weights, run.strategy.optimize_mode)
        for trial in [*run.stored, *trials]:
            kept.ended(trial)
        run.progress.count(trials)
