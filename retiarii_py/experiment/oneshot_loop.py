"""A one-shot search: check the supernet, train it in this process, and store the candidates that it picks."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import textwrap
import time

import torch

from .._util.files import replacing
from .._util.switches import preserved_globals, seed_everything
from ..cost.verdict import cost_of
from ..errors import SpaceError
from ..evaluator.lightning import Lightning
from ..evaluator.lightning.trainer import setting
from ..oneshot import memory
from ..oneshot.policies.limits import PathWithinLimits
from ..oneshot.strategies import OneShotStrategy
from ..oneshot.supernet.selection import Path, Refusal, cannot_share
from ..oneshot.supernet.supernet import SUPERNET_FILE, Supernet
from ..oneshot.training import Training, borrowed
from ..space.values import to_json
from ..store.schema import trial_directory
from ..trial import WEIGHTS_FILE, Trial, best_trials
from ..units import format_bytes
from .active_run import ActiveRun
from .console import SAMPLE_WIDTH
from .endings import OUT_OF_TIME, Ending
from .oneshot_verdicts import PathVerdicts
from .proposals import Candidate
from .tables import format_sample

_logger = logging.getLogger(__name__)


class _Stopped(BaseException):
    """Leaves Lightning's loop at once."""


def search(run: ActiveRun) -> Ending:
    """Train the supernet, from its last finished epoch."""
    evaluator = _evaluator_of(run)
    with preserved_globals(), borrowed(evaluator):
        try:
            return _Search(run, evaluator).run()
        except (_Stopped, SystemExit):  # Lightning answers SIGTERM with the latter
            if run.interruption is None:
                raise
            return run.interruption


def _evaluator_of(run: ActiveRun) -> Lightning:
    name = type(run.strategy).__name__
    space = run.space
    if not isinstance(space.evaluator, Lightning):
        raise TypeError(
            f'{name} runs the training steps itself, so it needs a Lightning evaluator such as Classification, not a '
            f'{type(space.evaluator).__name__}.'
        )
    if space.evaluator.module is None:
        raise TypeError(
            f'{name} needs a Lightning module apart from the space, so it does not take Lightning(None, ...).'
        )
    if space.mutators:
        raise cannot_share([space.mutators[0].label], 'it is a mutator, which edits one candidate at a time')
    if labels := list(space._evaluator_choices.decisions):
        raise cannot_share(labels, 'it is an argument of the evaluator, which trains only once')
    if run.enqueued:
        raise ValueError(f'{name} trains no candidate on its own, so it cannot run an enqueued one.')
    return space.evaluator


class _Search:
    def __init__(self, run: ActiveRun, evaluator: Lightning) -> None:
        assert isinstance(run.strategy, OneShotStrategy)
        self._run = run
        self._store = run.store
        self._strategy = run.strategy
        self._evaluator = evaluator
        self._verdicts = PathVerdicts(run)
        self._max_epochs = setting(evaluator._template, 'max_epochs')
        self._out_of_time = False
        method = type(run.strategy).__name__
        self._record = run.store.attachment('oneshot') or {'method': method, 'epochs': []}
        if self._record['method'] != method:
            raise ValueError(f'{run.store.directory} was searched by {self._record["method"]}: resume it with that.')

    def run(self) -> Ending:
        run = self._run
        limits = self._verdicts.limits
        goal = [self._max_epochs, setting(self._evaluator._template, 'max_steps'), dict(limits.upper)]
        if limits.lower:
            goal.append(dict(limits.lower))
        if self._record.get('finished') == goal:
            self._strategy.model = Supernet.load(run.base_model, self._store.directory)
            for trial in run.stored:
                run.log.count(trial)
            self._show_pick(best_trials(run.stored, run.strategy.optimize_mode))
            return Ending('The supernet is trained already.')

        self._build()
        self._training.fit(self._check_limits)
        self._export(self._finalists(self._fallback))
        if self._out_of_time:
            return OUT_OF_TIME
        self._record['finished'] = goal
        self._save_record()
        return Ending(f'Trained the supernet for {len(self._training.epochs)} epochs.')

    def _build(self) -> None:
        """Make the supernet, and the training that will go on from its last finished epoch."""
        run = self._run
        seed_everything(run.seed)
        self._supernet = self._strategy.model = Supernet(run.base_model)
        policy = self._strategy._policy(self._supernet._mixer)
        if not policy.decisions:
            raise SpaceError(f'{run.space.source.cls.__name__} has no choice to search.')
        directory = self._store.directory / 'oneshot'
        directory.mkdir(exist_ok=True)
        os.environ['NNI_OUTPUT_DIR'] = str(directory)
        self._training: Training = Training(
            self._strategy, policy, self._evaluator, directory, run.seed, self._before_batch, self._after_epoch
        )

    def _check_limits(self) -> None:
        """Refuse a search that could export nothing. Keeps a path that is within the limits."""
        self._run.store_limits(self._verdicts.limits)
        advice = self._check_memory(self._verdicts.limits.upper.get('peak_reserved'))
        path = PathWithinLimits(self._training.policy, self._excess).likeliest()
        if path is None:
            raise SpaceError(
                ' '.join(['No candidate is within the limits.', self._verdicts.smallest_refused(), *advice])
            )
        for text in advice:
            self._run.console.warn(f'{text} The search goes on: the limit holds for the architecture that it exports.')
        self._fallback: Path = path
        self._save_record()

    def _check_memory(self, limit: float | None) -> list[str]:
        """Refuse a supernet that the GPU cannot hold. Returns what is to say if it is over `limit`."""
        self._record['supernet'] = None
        try:
            needs = self._training.needs()
        except Refusal:
            raise
        except Exception as error:  # if it is the model's own, the first real step raises it
            _logger.debug('The supernet could not be profiled.', exc_info=True)
            self._run.console.warn(f'The supernet could not be profiled: {error}')
            return []
        cost = cost_of(max((need.profile for need in needs), key=lambda profile: profile.peak_reserved))
        self._record['supernet'] = dataclasses.asdict(cost)
        self._run.console.say(f'Supernet: {cost}')

        def advice(room: int, name: str) -> list[str]:
            return [text for need in needs if (text := need.advice(room, name))]

        policy = self._training.policy
        free = memory.free_memory(policy.device)
        too_large = advice(free, f'the {format_bytes(free)} that are free on the GPU') if free else []
        if too_large:
            lighter = [] if policy.draws_layers else ['Proxyless, ENAS and RandomOneShot need less.']
            raise torch.OutOfMemoryError(' '.join([*too_large, *lighter]))
        return advice(int(limit), f'the memory limit of {format_bytes(limit)}') if limit else []

    def _excess(self, path: Path) -> float:
        if self._run.interruption:
            raise _Stopped
        return self._verdicts.excess(self._supernet._mixer.sample(path))

    def _before_batch(self) -> bool:
        if self._run.interruption:
            raise _Stopped
        self._out_of_time = self._run.time_left <= 0
        return self._out_of_time

    def _after_epoch(self) -> None:
        self._save_record()
        self._show_pick([])
        last = self._training.epochs[-1]
        total = self._max_epochs or 0
        position = f'{last["epoch"]}/{total}' if total > 0 else last['epoch']
        metric = '' if last['metric'] is None else f'{last["metric"]:.6g} | '
        sample = textwrap.shorten(format_sample(last['sample']), SAMPLE_WIDTH, placeholder=' ...')
        self._run.console.say(f'[epoch {position}] {metric}{sample}')

    def _save_record(self) -> None:
        if epochs := self._training.epochs:
            self._record['epochs'] = [{**epoch, 'sample': to_json(epoch['sample'])} for epoch in epochs]
        self._store.attach('oneshot', self._record)
        self._run.log.commit()

    def _finalists(self, fallback: Path) -> list[Path]:
        """The paths that the trained policy picks, among those within the limits."""
        policy = self._training.policy
        start = PathWithinLimits(policy, self._excess).likeliest(fallback) or fallback
        if start != policy.best():
            self._run.console.say(
                'The likeliest architecture is over the limits, so the likeliest within them is taken.'
            )
        return self._training.finalists(start, lambda path: not self._excess(path))

    def _export(self, paths: list[Path]) -> None:
        """Store each path as a trial with its inherited weights, in one commit."""
        run = self._run
        trials = [self._validated(path) for path in paths]
        ranked = best_trials(trials, run.strategy.optimize_mode) or trials
        self._supernet.select(ranked[0].sample)
        if isinstance(run.base_model, torch.nn.Module):
            self._supernet._write_back(run.base_model)
        with replacing(self._store.directory / SUPERNET_FILE, only_writer=True) as file:
            torch.save(self._supernet.state_dict(), file)
        for trial in run.stored:  # the picks of a shorter search must not outrank these
            run.log.withdraw(trial, 'The search was resumed, and picked again.')
        for trial in trials:
            run.log.ended(trial)
        self._save_record()
        self._show_pick(ranked)

    def _show_pick(self, ranked: list[Trial]) -> None:
        """Tell the supernet, where scripts for NNI ask: the best trial's sample, or else that of the last epoch."""
        for last in self._record['epochs'][-1:]:
            sample = ranked[0].sample if ranked else last['sample']
            self._strategy._supernet()._note_progress(sample, last['probabilities'])

    def _validated(self, path: Path) -> Trial:
        """The trial of one path: its metrics with the supernet's weights, which are saved in its folder."""
        sample, model = self._run.space.mutate(self._supernet._mixer.sample(path))
        trial = self._run.log.new_trial(Candidate(sample, model, model.history), self._verdicts.of(sample))
        trial.started = time.time()
        metrics = self._training.validate(path)
        trial.finished = time.time()
        trial.metrics = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
        if math.isfinite(metrics['default']):
            trial.status = 'succeeded'
            trial.metric = metrics['default']
        else:
            trial.status = 'failed'
            trial.error = f'The result is {metrics["default"]}: the supernet has diverged.'
        directory = trial_directory(self._store.directory, trial.id)
        directory.mkdir(parents=True, exist_ok=True)
        torch.save(self._training.inherit(self._supernet, sample).state_dict(), directory / WEIGHTS_FILE)
        return trial
