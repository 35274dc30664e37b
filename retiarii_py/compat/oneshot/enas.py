"""`EnasTrainer`, and its controller."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from typing_extensions import Self

from ...oneshot.policies.controller import Controller, Draws, Enas, Reinforcement
from ...space.decision import Decision, InputDecision
from ._trainer import Metrics, ValidationData
from .random import PathSamplingInputChoice, PathSamplingLayerChoice, PathTrainer

__all__ = ['EnasTrainer', 'PathSamplingInputChoice', 'PathSamplingLayerChoice', 'ReinforceController', 'ReinforceField']


@dataclass
class ReinforceField:
    """A decision between `total` candidates: of one, or of any number."""

    name: str
    total: int
    choose_one: bool


class ReinforceController(Controller):
    """An LSTM policy. After a draw, `sample_log_prob` is its negated log-probability, ready to weight by a reward."""

    def __init__(self, fields: Iterable[ReinforceField | Decision], *args: Any, **kwargs: Any) -> None:
        self.fields = list(fields)
        decisions = [
            each if isinstance(each, Decision) else InputDecision(each.name, each.total, each.choose_one or None, None)
            for each in self.fields
        ]
        super().__init__(decisions, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        return self  # it stays on the CPU, where its draws are needed

    def _draw(self) -> Draws:
        draws = self(1, torch.default_generator)
        self.sample_log_prob = -draws.log_probabilities.sum()
        self.sample_entropy = draws.entropies.sum()
        self.sample_skip_penalty = draws.skip_penalty
        return draws

    def resample(self) -> dict[str, Any]:
        """For each field, the position of a drawn candidate, or a list of them."""
        drawn = [chosen[0].nonzero().flatten().tolist() for chosen in self._draw().chosen]
        return {
            each.label: found[0] if len(found) == 1 else found
            for each, found in zip(self.decisions, drawn, strict=True)
        }


class EnasTrainer(PathTrainer):
    """ENAS: the weights train on the first half of `dataset`, and the controller on the second.

    Args:
        model: The space. It becomes a supernet in place.
        loss: Takes the output and the target.
        metrics: Takes the same, and returns a dict of values to log.
        reward_function: Takes the output and the target. More is better.
        optimizer: Of the model's weights.
        num_epochs: How long `fit` searches.
        dataset: Pairs of input and target.
        batch_size: Of both loaders.
        workers: The processes of each loader.
        device: By default the GPU, if there is one.
        log_frequency: Steps between log lines. By default there are none.
        grad_clip: The greatest norm of the weights' gradient and of the controller's, or 0.
        entropy_weight: As for `strategy.ENAS`.
        skip_weight: As for `strategy.ENAS`.
        baseline_decay: As for `strategy.ENAS`.
        ctrl_lr: What `strategy.ENAS` calls `ctrl_learning_rate`.
        ctrl_steps_aggregate: As for `strategy.ENAS`.
        ctrl_kwargs: As for `strategy.ENAS`.
    """

    _policy: Enas

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        metrics: Metrics,
        reward_function: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset: Dataset,
        batch_size: int = 64,
        workers: int = 4,
        device: torch.device | str | int | None = None,
        log_frequency: int | None = None,
        grad_clip: float = 5.0,
        entropy_weight: float = 0.1,
        skip_weight: float = 0.8,
        baseline_decay: float | None = None,
        ctrl_lr: float | None = None,
        ctrl_steps_aggregate: int | None = None,
        ctrl_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(model, loss, metrics, num_epochs, batch_size, workers, device, log_frequency)
        self.reward_function = reward_function
        self.optimizer = optimizer
        self.dataset = dataset
        self.grad_clip = grad_clip
        self.entropy_weight = entropy_weight
        self.skip_weight = skip_weight
        options = Reinforcement(
            controller=ctrl_kwargs or {},
            entropy_weight=entropy_weight,
            skip_weight=skip_weight,
            baseline_decay=baseline_decay,
            paths_per_update=ctrl_steps_aggregate,
            grad_clip=grad_clip,
            learning_rate=ctrl_lr,
        )
        self._policy = Enas(self._mixer, options, ReinforceController)
        self.controller: Any = self._policy.controller
        self.ctrl_optim = self._policy.optimizer
        self.init_dataloader()
        self._policy.plan(num_epochs * len(self.valid_loader))
        # For subclasses that write the controller's step themselves.
        self.baseline = 0.0
        self.baseline_decay = 0.999 if baseline_decay is None else baseline_decay
        self.ctrl_steps_aggregate = self._policy.paths_per_update

    def init_dataloader(self) -> None:
        """Make `train_loader` and `valid_loader`."""
        self._init_dataloader()

    def _resample(self) -> None:
        self._mixer.apply(self._policy.paths(self.controller._draw())[0])

    def _train_model(self, epoch: int) -> None:
        self._train_weights(epoch)

    def _train_controller(self, epoch: int) -> None:
        data: Any = ValidationData(self, self.reward_function)
        for _ in range(math.ceil(len(self.valid_loader) / self._policy.interval)):
            self._policy.update(data, data.batch())

    def _train_one_epoch(self, epoch: int) -> None:
        self._train_model(epoch)
        self._train_controller(epoch)
