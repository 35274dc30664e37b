"""Training a supernet with a Lightning evaluator. The user's module and trainer run as they are, plus one callback."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from .._util.files import check_archive, replacing
from .._util.state import ModuleState, Patch, patched
from .._util.tensors import tensors_in
from .._util.torch_compat import CHILDREN_TABLE, children_of
from ..errors import MetricError
from ..evaluator.lightning import Lightning
from ..evaluator.lightning.batches import first_batches
from ..evaluator.lightning.candidate import attach
from ..evaluator.lightning.direction import direction_of
from ..evaluator.lightning.legacy import adapt_hooks
from ..evaluator.lightning.preview import reporting_code
from ..evaluator.lightning.profiling import outside_the_loop, step_target
from ..evaluator.lightning.results import logged_result
from ..evaluator.lightning.silent_steps import SilentSteps
from ..evaluator.lightning.trainer import callbacks_of, well_behaved
from ..evaluator.reporting import RunningTrial, running
from ..space.decision import Sample
from ..trial import sign_of
from .held_out import LightningHeldOut, first_loader
from .memory import Need, need_of
from .optimizers import with_architecture
from .policies.base import Policy
from .rehearsal import rehearse
from .strategies import OneShotStrategy
from .supernet.batch_norm import norms_in, recalibrate
from .supernet.selection import Path
from .supernet.supernet import CALIBRATION_BATCHES, Supernet

CHECKPOINT_FILE = 'last.ckpt'
_LIGHTNINGS_LIMIT = 1000  # its `max_epochs` when none is given
_SKIP_REST_OF_EPOCH = -1  # what a module's `on_train_batch_start` may return
_CHECKPOINT_KEY = 'one-shot search'


@contextmanager
def borrowed(evaluator: Lightning) -> Iterator[None]:
    """Take the supernet out of the evaluator's module afterwards, so that the evaluator can serve another search.

    The trainer that was used keeps a copy of the module that still holds it, to save or to test.
    """
    module = evaluator.module
    unused = evaluator.trainer
    parts = dict(children_of(module))
    module.running_mode = 'oneshot'
    try:
        yield
    finally:
        if evaluator.trainer is not unused:
            evaluator.trainer.strategy.connect(_twin_of(module, evaluator.trainer))
        module.running_mode = 'multi'
        vars(module)[CHILDREN_TABLE] = parts


def _twin_of(module: Any, trainer: pl.Trainer) -> Any:
    """A copy of a Lightning module that shares its children, but not the table of them."""
    twin = copy.copy(module)
    vars(twin)[CHILDREN_TABLE] = dict(children_of(module))
    twin.trainer = trainer
    for adapter in adapt_hooks(twin, []):  # or its old hooks would go on calling `module`
        adapter(twin)
    return twin


class _BatchStart:
    """A module's `on_train_batch_start`, followed by `then`.

    No callback comes between this hook and the step, and the policy's steps need what it sets up.
    """

    def __init__(self, own_hook: Callable[..., object], then: Callable[[], None]) -> None:
        functools.update_wrapper(self, own_hook)
        self._own_hook = own_hook
        self._then = then

    def __call__(self, *args: object, **kwargs: object) -> object:
        answer = self._own_hook(*args, **kwargs)
        if answer != _SKIP_REST_OF_EPOCH:
            self._then()
        return answer

    def __deepcopy__(self, memo: dict[int, object]) -> Callable[..., object]:
        """A copy of the module, such as one that is profiled during the search, must not drive the search."""
        return copy.deepcopy(self._own_hook, memo)


class Training:
    """One supernet's training. Its `on_...` methods are a Lightning callback.

    Args:
        strategy: The user's settings.
        policy: The method, which holds the supernet.
        evaluator: Gives the module, the trainer and the data.
        directory: For logs, and for the checkpoint that `fit` goes on from.
        seed: The run's.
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
        self.strategy = strategy
        self.policy = policy
        self.evaluator = evaluator
        self.directory = directory
        self.seed = seed
        self.before_batch = before_batch
        self.after_epoch = after_epoch
        self.mixer = policy.mixer
        self.module = evaluator.module
        self.epochs: list[dict[str, Any]] = []
        self._validated_path: Path | None = None  # the path that a validation runs, if not the policy's best
        self._reported: list[float] = []
        self._steps_this_epoch = 0
        self._validated = False  # since the last step
        self._total_epochs = math.inf
        self._warmup_epochs = 0
        self._is_prepared = False
        self._check: Callable[[], None] = lambda: None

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
        loader = first_loader(evaluator._loaders('val'))
        sign = sign_of(strategy.optimize_mode)
        self.held_out = LightningHeldOut(self.trainer, self.module, self.mixer, loader, sign)
        count = CALIBRATION_BATCHES if norms_in(self.mixer.model) else 1
        self._train_batches = first_batches(evaluator._loaders('train'), count)
        [self._val_batch] = first_batches(loader, 1)
        self._validates = evaluator._overrides(self.module, 'validation_step')
        self._metric = strategy.reward_metric_name or evaluator._metric_name()

    def _callback(self) -> pl.Callback:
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
            need_of(
                self.policy, name, *step_target(self.module, template, self.mixer.model, self.held_out.placed(batch))
            )
            for name, batch in batches.items()
        ]

    def fit(self, check: Callable[[], None] = lambda: None) -> None:
        """Train, from the last finished epoch if there is one.

        Args:
            check: Called before the first step, once the module's hooks have made it ready to take one.
        """
        self._check = check
        resume: dict[str, Any] = {}
        if (file := self.directory / CHECKPOINT_FILE).exists():
            check_archive(file)
            resume['ckpt_path'] = file
            if 'weights_only' in inspect.signature(self.trainer.fit).parameters:
                resume['weights_only'] = False  # hyperparameters can be any object
        with self._as_a_trial(), self.mixer.model.register_forward_hook(_differentiable):
            self.evaluator._fit(self.evaluator.val_dataloaders, **resume)
            if not self._is_prepared:
                self._prepare_without_training()

    def finalists(self, start: Path, admits: Callable[[Path], bool]) -> list[Path]:
        """The paths to export."""
        self._seed(-1)
        self.module.to(self.policy.device)
        with self._as_a_trial():
            return self.policy.finalists(self.held_out, start, admits)

    def validate(self, path: Path) -> dict[str, float]:
        """The metrics of `path`, whose batch norm statistics the supernet then holds."""
        self._validated_path = path
        result = None
        if self._validates:
            with self._as_a_trial():
                evaluator = self.evaluator
                self.trainer.validate(
                    self.module, evaluator.val_dataloaders, datamodule=evaluator._datamodule, verbose=False
                )
            result = self._result()
        if result is None:  # nothing was logged, so the training loss on held-out batches stands in
            self.module.to(self.policy.device)
            with self._as_a_trial():
                self._prepare_to_validate(path)
                self.held_out.restart()
                scores = [self.held_out.scores(self.held_out.batch(), [path])[0] for _ in range(CALIBRATION_BATCHES)]
            result = {'default': self.held_out.sign * sum(scores) / len(scores)}
        self.module.cpu()
        return result

    def inherit(self, supernet: Supernet, sample: Sample) -> nn.Module:
        """The candidate, with its weights as they are in the supernet."""
        candidate = supernet._space.build(sample)
        twin = _twin_of(self.module, self.trainer)
        attach(twin, candidate)
        with outside_the_loop(twin, torch.device('cpu')):
            supernet._load_into(candidate, sample, self._train_batches, SilentSteps(twin).loss)
        return candidate

    @contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        """Let the module call `report_intermediate_result`, and note what it reports."""

        def record(value: float) -> bool:
            self._reported.append(value)
            return False

        trial = RunningTrial(0, {}, self.directory, self.seed, self.directory.parent.name, record)
        with running(trial), well_behaved(quiet=True), patched(self._patches()):
            warnings.filterwarnings('ignore', '.*sampler has shuffling enabled')  # the architecture trains on it
            yield

    def _patches(self) -> list[Patch]:
        """The module's methods that the search stands in for."""
        hook = _BatchStart(self.module.on_train_batch_start, self._start_batch)
        patches: list[Patch] = [(self.module, 'on_train_batch_start', hook)]
        if self.policy.optimizer is not None:
            optimizers = functools.partial(with_architecture, self.module.optimizers, self.policy.optimizer)
            patches.append((self.module, 'optimizers', optimizers))
        return patches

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

    def _prepare_to_validate(self, path: Path) -> None:
        """Select `path`, and give batch norm its statistics."""
        self.mixer.apply(path)
        if norms_in(self.mixer.model):
            recalibrate(self.module, map(self.held_out.placed, self._train_batches), self.held_out.loss)

    def _prepare(self) -> None:
        """Check that the supernet can train, and settle which metric scores a path."""
        self._is_prepared = True
        attributes = ModuleState([self.module])  # such as a list of losses, which these steps must not add to
        rehearse(self.policy, self.held_out.loss, self.held_out.placed(self._train_batches[0]))
        attributes.restore()
        self._check()
        if self._validates and self.policy.scores_paths:
            self.mixer.apply(self.policy.best())
            required = bool(self.strategy.reward_metric_name)
            self.held_out.find_metric(self.held_out.placed(self._val_batch), self._metric, required)
            if self.held_out.metric is not None:
                self._settle_direction(self.held_out.metric)

    def _settle_direction(self, metric: str) -> None:
        """Make sure that paths are scored the right way by `metric`, which may not have been known until now."""
        direction = direction_of(metric, self.trainer.callbacks)
        maximizes_by_default = self.held_out.sign > 0 and not self.strategy._has_direction
        if direction == 'minimize' and maximizes_by_default and not self.epochs:
            raise MetricError(
                f'{type(self.strategy).__name__} would maximize {metric!r}. If the result is better when smaller, pass '
                "optimize_mode='minimize' to it; if not, pass optimize_mode='maximize'."
            )
        reporters = [self.module, *callbacks_of(self.evaluator._template)]
        if direction and not self.strategy.reward_metric_name and reporting_code(reporters):
            self.held_out.sign = sign_of(direction)  # the strategy's is that of what is reported, such as an accuracy

    def _prepare_without_training(self) -> None:
        """A resumed search may have no epoch left. Its steps still run, so the hooks that precede them must."""
        self.module.to(self.policy.device)
        with self.held_out.without_logging():
            self.module.on_train_start()
            self.module.on_train_epoch_start()
        self._prepare()

    def on_fit_start(self, trainer: pl.Trainer, module: nn.Module) -> None:
        """Seed the first epoch."""
        self._seed(len(self.epochs))

    def on_train_start(self, trainer: pl.Trainer, module: nn.Module) -> None:
        """Work out the length of the search, which sets the warm-up and the policy's learning rate."""
        max_epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
        max_batches = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
        epoch_batches = max(trainer.num_training_batches, 1)
        self._total_epochs = max_epochs if epoch_batches == math.inf else min(max_epochs, max_batches / epoch_batches)
        if self.strategy.warmup_epochs is not None:
            self._warmup_epochs = self.strategy.warmup_epochs
        elif self._total_epochs < _LIGHTNINGS_LIMIT:  # otherwise something else is meant to end the search
            self._warmup_epochs = int(self.policy.warmup_share * self._total_epochs)
        learning_epochs = max(self._total_epochs - self._warmup_epochs, 1)
        self.policy.plan(min(learning_epochs * epoch_batches, max_batches))

    def _start_batch(self) -> None:
        """Let the policy learn, and select what this batch trains."""
        if not self._is_prepared:
            self._prepare()
        if self.before_batch():
            self.trainer.should_stop = True
        if self._steps_this_epoch == 0:
            self._seed(len(self.epochs))
            self.policy.start_epoch(min(len(self.epochs) / max(self._total_epochs - 1, 1), 1))
        self._steps_this_epoch += 1
        self._validated = False
        if len(self.epochs) >= self._warmup_epochs:
            self.policy.learn(self.held_out)
        self.mixer.apply(self.policy.draw())

    def on_validation_start(self, trainer: pl.Trainer, module: nn.Module) -> None:
        """Select the path to validate."""
        if not self._is_prepared:  # a sanity check: it is too early for the training steps that calibrate batch norm
            self.mixer.apply(self.mixer.widest())
            return
        if self._steps_this_epoch and not self._validated:
            self.policy.end_epoch(self.held_out, self._steps_this_epoch)
            self._validated = True
        self._reported.clear()
        self._prepare_to_validate(self._validated_path or self.policy.best())

    def on_train_epoch_end(self, trainer: pl.Trainer, module: nn.Module) -> None:
        """Note the epoch, and write the checkpoint."""
        if not self._steps_this_epoch:  # Lightning ends an epoch once more when it resumes
            return
        if not self._validated:
            self.policy.end_epoch(self.held_out, self._steps_this_epoch)
        self.epochs.append(self._epoch_record())
        self._steps_this_epoch = 0
        with replacing(self.directory / CHECKPOINT_FILE, only_writer=True) as partial:
            trainer.save_checkpoint(partial, weights_only=False)
        self.after_epoch()
        self._seed(len(self.epochs))

    def _epoch_record(self) -> dict[str, Any]:
        result = self._result() if self._validated else None
        metric = result['default'] if result else math.nan
        probabilities = self.policy.probabilities()
        return {
            'epoch': len(self.epochs) + 1,
            'sample': {str(label): value for label, value in self.mixer.sample(self.policy.best()).items()},
            'metric': metric if math.isfinite(metric) else None,
            'probabilities': {str(label): list(map(_as_stored, each)) for label, each in probabilities.items()},
        }

    def on_save_checkpoint(self, trainer: pl.Trainer, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = {'policy': self.policy.state(), 'epochs': self.epochs}

    def on_load_checkpoint(self, trainer: pl.Trainer, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get(_CHECKPOINT_KEY):
            self.policy.restore(state['policy'])
            self.epochs = list(state['epochs'])


def _as_stored(probability: float) -> float:
    return round(min(probability, 1.0), 6) if math.isfinite(probability) else 0.0


def _differentiable(model: nn.Module, inputs: object, output: object) -> torch.Tensor | None:
    """A forward hook. A path need not have a single weight, but Lightning calls `backward` all the same."""
    if not (torch.is_grad_enabled() and isinstance(output, torch.Tensor)):
        return None
    if output.is_floating_point() and not output.requires_grad:
        return output + torch.zeros((), requires_grad=True)
    return None


def _size(batch: object) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch, objects=False))
