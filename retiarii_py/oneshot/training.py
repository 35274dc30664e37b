"""Training a supernet with a Lightning evaluator. The user's module and trainer run as they are, plus one callback."""

from __future__ import annotations

import inspect
import math
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any

import torch
from torch import nn

from ..errors import MetricError
from ..evaluator.lightning import Lightning
from ..evaluator.lightning.results import logged_result
from ..evaluator.lightning.step import Probe, first_batches, profile_target, twin_of
from ..evaluator.lightning.trainer import well_behaved
from ..evaluator.reporting import RunningTrial, running
from ..profiler.settings import tensors_in
from ..space.decision import Sample
from ..trial import sign_of
from .held_out import LightningHeldOut, first_loader
from .memory import Need, need_of
from .policies.base import Policy
from .rehearsal import rehearse
from .strategies import OneShotStrategy
from .supernet.batch_norm import norms_in, recalibrate
from .supernet.selection import Path
from .supernet.supernet import CALIBRATION_BATCHES, Supernet

CHECKPOINT_FILE = 'last.ckpt'
_LIGHTNINGS_LIMIT = 1000  # its `max_epochs` when none is given
_STATE = 'one-shot search'


@contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Take the supernet out of a Lightning module afterwards, so that its evaluator can serve another search."""
    parts = dict(module._modules)
    module.running_mode = 'oneshot'
    try:
        yield
    finally:
        vars(module).update(running_mode='multi', _modules=parts)


class Training:
    """One supernet's training. Its `on_...` methods are a Lightning callback.

    Args:
        directory: For logs, and for the checkpoint that `fit` goes on from.
        before_batch: Says whether to end the training there. It may also raise.
        after_epoch: Called once an epoch is in `epochs` and on disk.
    """

    def __init__(
        self,
        strategy: OneShotStrategy,
        policy: Policy,
        evaluator: Lightning,
        directory: FilePath,
        seed: int,
        before_batch: Callable[[], bool],
        after_epoch: Callable[[], None],
    ) -> None:
        self.strategy, self.policy, self.evaluator, self.directory = strategy, policy, evaluator, directory
        self.seed, self.before_batch, self.after_epoch = seed, before_batch, after_epoch
        self.mixer, self.module = policy.mixer, evaluator.module
        self.epochs: list[dict[str, Any]] = []
        self._shown: Path | None = None  # the path that a validation runs, if not the policy's best
        self._reported: list[float] = []
        self._steps = 0  # of this epoch
        self._validated = False  # since the last step
        self._total_epochs, self._warmup_epochs = math.inf, 0

        if not (evaluator._has('train') and evaluator._has('val')):
            raise ValueError(
                f'{type(strategy).__name__} needs train_dataloaders for the weights and val_dataloaders for the '
                'architecture. Split the training set in two, for example with torch.utils.data.random_split.'
            )
        with well_behaved(quiet=True):
            self.trainer = evaluator._prepare(self.mixer.model, directory, [])
        if self.trainer.num_devices * self.trainer.num_nodes > 1:
            raise ValueError(f'{type(strategy).__name__} trains on one device: give the trainer devices=1.')
        if strategy.gradient_clip_val is not None:
            self.trainer.gradient_clip_val = strategy.gradient_clip_val
        self.trainer.callbacks.append(self._callback())
        self.policy.device = self.trainer.strategy.root_device
        loader, sign = first_loader(evaluator._loaders('val')), sign_of(strategy.optimize_mode)
        self.held_out = LightningHeldOut(self.trainer, self.module, self.mixer, loader, sign)
        count = CALIBRATION_BATCHES if norms_in(self.mixer.model) else 1
        self._train_batches = first_batches(evaluator._loaders('train'), count)
        [self._val_batch] = first_batches(loader, 1)
        self._validates = evaluator._overrides(self.module, 'validation_step')
        self._metric = strategy.reward_metric_name or evaluator._metric_name()

    def _callback(self) -> Any:
        # Lightning calls a Checkpoint last of all at the end of an epoch, when the module has done its part.
        hooks = {name: staticmethod(getattr(self, name)) for name in dir(type(self)) if name.startswith('on_')}
        return type('OneShotSearch', (self.evaluator._package.callbacks.Checkpoint,), hooks)()

    def needs(self) -> list[Need]:
        """What the heaviest steps take. A method that mixes takes gradients on validation batches too."""
        batches = {'training': self._train_batches[0]}
        if self.policy.mixes and _size(self._val_batch) > _size(batches['training']):
            batches['validation'] = self._val_batch
        template = self.evaluator._template
        return [
            need_of(self.policy, name, *profile_target(self.module, template, self.mixer.model, batch))
            for name, batch in batches.items()
        ]

    def fit(self) -> None:
        """Train, from the last finished epoch if there is one."""
        resume: dict[str, Any] = {}
        if (file := self.directory / CHECKPOINT_FILE).exists():
            resume['ckpt_path'] = file
            if 'weights_only' in inspect.signature(self.trainer.fit).parameters:
                resume['weights_only'] = False  # hyperparameters can be any object
        with self._as_a_trial(), self.mixer.model.register_forward_hook(_differentiable):
            self.evaluator._fit(self.evaluator.val_dataloaders, **resume)

    def finalists(self, start: Path, admits: Callable[[Path], bool]) -> list[Path]:
        """The paths to export."""
        self._seed(-1)
        self.module.to(self.policy.device)
        return self.policy.finalists(self.held_out, start, admits)

    def validate(self, path: Path) -> dict[str, float]:
        """The metrics of `path`, whose batch norm statistics the supernet then holds."""
        self._shown, result = path, None
        if self._validates:
            with self._as_a_trial():
                evaluator = self.evaluator
                self.trainer.validate(
                    self.module, evaluator.val_dataloaders, datamodule=evaluator._datamodule, verbose=False
                )
            result = self._result()
        if result is None:
            self.module.to(self.policy.device)
            self._show(path)
            self.held_out.restart()
            scores = [self.held_out.scores(self.held_out.batch(), [path])[0] for _ in range(CALIBRATION_BATCHES)]
            result = {'default': self.held_out.sign * sum(scores) / len(scores)}
        self.module.cpu()
        return result

    def inherit(self, supernet: Supernet, sample: Sample) -> nn.Module:
        """The candidate, with its weights as they are in the supernet."""
        candidate = supernet._space.build(sample)
        probe = Probe(twin_of(self.module, self.evaluator._template, candidate, 'cpu'))
        supernet._load_into(candidate, sample, self._train_batches, probe.loss)
        return candidate

    @contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        def hear(value: float) -> bool:
            self._reported.append(value)
            return False

        trial = RunningTrial(0, {}, self.directory, self.seed, self.directory.parent.name, hear)
        with running(trial), well_behaved(quiet=True):
            warnings.filterwarnings('ignore', '.*sampler has shuffling enabled')  # the architecture trains on it
            yield

    def _result(self) -> dict[str, float] | None:
        if self._reported and not self.strategy.reward_metric_name:
            return {'default': self._reported[-1]}
        return logged_result(self.trainer, self._metric) if self.trainer.callback_metrics else None

    def _seed(self, epoch: int) -> None:
        """Make what follows depend on the run's seed and the epoch alone, so that a resumed run draws the same."""
        seed = random.Random(f'{self.seed}/{epoch}').getrandbits(31)
        self.policy.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.policy.device.type != 'cpu':
            torch.manual_seed(seed)
        self.held_out.restart()

    def _show(self, path: Path) -> None:
        self.mixer.apply(path)
        if norms_in(self.mixer.model):
            recalibrate(self.module, map(self.held_out.placed, self._train_batches), self.held_out.loss)

    def on_fit_start(self, trainer: Any, module: nn.Module) -> None:
        rehearse(self.policy, self.held_out.loss, self.held_out.placed(self._train_batches[0]))
        if self._validates and self.policy.scores_paths:
            self.mixer.apply(self.policy.best())
            required = bool(self.strategy.reward_metric_name)
            self.held_out.find_metric(self.held_out.placed(self._val_batch), self._metric, required)
            if 'loss' in (self.held_out.metric or '') and self.held_out.sign > 0 and not self.strategy._has_direction:
                raise MetricError(
                    f'{type(self.strategy).__name__} would maximize {self.held_out.metric!r}. If that is a loss, pass '
                    "optimize_mode='minimize' to it; if not, pass optimize_mode='maximize'."
                )
        self._seed(len(self.epochs))

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        epochs = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else math.inf
        most = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
        batches = max(trainer.num_training_batches, 1)
        self._total_epochs = total = epochs if batches == math.inf else min(epochs, most / batches)
        if self.strategy.warmup_epochs is not None:
            self._warmup_epochs = self.strategy.warmup_epochs
        elif total < _LIGHTNINGS_LIMIT:  # otherwise something else is meant to end the search
            self._warmup_epochs = int(self.policy.warmup_share * total)
        self.policy.plan(min(max(total - self._warmup_epochs, 1) * batches, most))

    def on_train_batch_start(self, trainer: Any, module: nn.Module, *args: Any) -> None:
        if self.before_batch():
            trainer.should_stop = True
        if self._steps == 0:
            self._seed(len(self.epochs))
            self.policy.start_epoch(min(len(self.epochs) / max(self._total_epochs - 1, 1), 1))
        self._steps += 1
        self._validated = False
        if len(self.epochs) >= self._warmup_epochs:
            self.policy.learn(self.held_out)
        self.mixer.apply(self.policy.draw())

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        if self._steps and not self._validated:
            self.policy.end_epoch(self.held_out, self._steps)
            self._validated = True
        self._reported.clear()
        self._show(self._shown or self.policy.best())

    def on_train_epoch_end(self, trainer: Any, module: nn.Module) -> None:
        if not self._steps:  # Lightning ends an epoch once more when it resumes
            return
        if not self._validated:
            self.policy.end_epoch(self.held_out, self._steps)
        metric = (self._result() or {}).get('default', math.nan) if self._validated else math.nan
        found = self.policy.probabilities()
        self.epochs.append({
            'epoch': len(self.epochs) + 1,
            'sample': {str(label): value for label, value in self.mixer.sample(self.policy.best()).items()},
            'metric': metric if math.isfinite(metric) else None,
            'probabilities': {str(label): list(map(_as_stored, each)) for label, each in found.items()},
        })  # fmt: skip
        self._steps = 0
        partial = self.directory / f'{CHECKPOINT_FILE}.partial'
        trainer.save_checkpoint(partial, weights_only=False)
        with partial.open('rb+') as file:
            os.fsync(file.fileno())
        partial.replace(self.directory / CHECKPOINT_FILE)
        self.after_epoch()
        self._seed(len(self.epochs))

    def on_save_checkpoint(self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        checkpoint[_STATE] = {'policy': self.policy.state(), 'epochs': self.epochs}

    def on_load_checkpoint(self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get(_STATE):
            self.policy.restore(state['policy'])
            self.epochs = list(state['epochs'])


def _as_stored(probability: float) -> float:
    return round(min(probability, 1.0), 6) if math.isfinite(probability) else 0.0


def _differentiable(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook. A path need not have a single weight, but Lightning calls `backward` all the same."""
    if torch.is_grad_enabled() and torch.is_tensor(output) and output.is_floating_point() and not output.requires_grad:
        return output + torch.zeros((), requires_grad=True)
    return None


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))
