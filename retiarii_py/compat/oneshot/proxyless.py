"""`ProxylessTrainer`, and the modules that it puts in the place of choices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ...nn import LayerChoice
from ...oneshot.policies.differentiable import BinaryGates
from ...oneshot.supernet.choices import run_layers
from ...oneshot.supernet.mixing import Shield
from ...oneshot.supernet.selection import Gate
from ._trainer import Metrics
from .darts import DartsInputChoice, GradientTrainer

__all__ = ['ProxylessInputChoice', 'ProxylessLayerChoice', 'ProxylessTrainer']


class ProxylessLayerChoice(nn.Module):
    """Runs the one of `ops` that `resample` drew by the softmax of `alpha`; before any draw, the likeliest."""

    def __init__(self, ops: LayerChoice) -> None:
        super().__init__()
        self.name = self.label = getattr(ops, 'label', '')
        self.ops = nn.ModuleList(ops)
        self.alpha = nn.Parameter(torch.zeros(len(self.ops)))
        self.sampled: int | None = None
        self._shield = Shield()

    def forward(self, *args: object, **kwargs: object) -> Any:
        index = self.export() if self.sampled is None else self.sampled
        setting = Gate(index, self.export_prob()) if self.alpha.requires_grad else index
        return run_layers(list(self.ops), setting, self.name, self._shield, args, kwargs)

    def resample(self) -> None:
        """Draw the candidate to run."""
        self.sampled = int(torch.multinomial(self.export_prob(), 1))

    def finalize_grad(self) -> None:
        """Scripts call this after the backward pass, which here has given `alpha` its gradient already."""

    def export(self) -> int:
        """The position of the likeliest candidate."""
        return int(self.alpha.argmax())

    def export_prob(self) -> Tensor:
        """The chance of each candidate."""
        return self.alpha.softmax(0)


class ProxylessInputChoice(DartsInputChoice):
    """Inputs exist whether they are chosen or not, so they are mixed and there is nothing to draw."""

    def resample(self) -> None:
        """See the class."""

    finalize_grad = resample


class ProxylessTrainer(GradientTrainer):
    """ProxylessNAS on the two halves of `dataset`.

    Args:
        model: The space. It becomes a supernet in place.
        loss: Takes the output and the target.
        metrics: Takes the same, and returns a dict of values to log.
        optimizer: Of the model's weights.
        num_epochs: How long `fit` searches.
        dataset: Pairs of input and target.
        warmup_epochs: Epochs at the start in which only the weights learn.
        batch_size: Of both loaders.
        workers: The processes of each loader.
        device: By default the GPU, if there is one.
        log_frequency: Steps between log lines. By default there are none.
        arc_learning_rate: Of the architecture weights.
        grad_reg_loss_type: Goes with `applied_hardware` in NNI, and has no effect.
        grad_reg_loss_params: Goes with `applied_hardware` in NNI, and has no effect.
        applied_hardware: Must be left out.
        dummy_input: Goes with `applied_hardware` in NNI, and has no effect.
        ref_latency: Goes with `applied_hardware` in NNI, and has no effect.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        metrics: Metrics,
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset: Dataset,
        warmup_epochs: int = 0,
        batch_size: int = 64,
        workers: int = 4,
        device: torch.device | str | int | None = None,
        log_frequency: int | None = None,
        arc_learning_rate: float = 1e-3,
        grad_reg_loss_type: str | None = None,
        grad_reg_loss_params: dict[str, float] | None = None,
        applied_hardware: str | None = None,
        dummy_input: tuple[int, ...] = (1, 3, 224, 224),
        ref_latency: float = 65.0,
    ) -> None:
        if applied_hardware:
            raise ValueError(
                'applied_hardware needs the latency tables of nn-Meter, which read a generated graph. Leave it out, or '
                'search with strategy.Proxyless and a limit on Latency in config.limits, or config.flops_limit.'
            )
        modules = ProxylessLayerChoice, ProxylessInputChoice
        super().__init__(model, loss, metrics, num_epochs, batch_size, workers, device, log_frequency, modules)
        self.optimizer = optimizer
        self.dataset = dataset
        self.warmup_epochs = warmup_epochs
        self.latency_estimator = None
        self._learn_with(BinaryGates(self._mixer, arc_learning_rate), optimizer)

    def _resample(self, learning: bool) -> None:
        """Draw once for each label. The architecture weights take gradients only while `learning`."""
        first: dict[str, Any] = {}
        for label, module in self.nas_modules:
            if first.setdefault(label, module) is module:
                module.resample()
            module.sampled = getattr(first[label], 'sampled', None)
        for alpha in self._alphas:
            alpha.requires_grad_(learning)

    def _train_one_epoch(self, epoch: int) -> None:
        self.model.train()
        record = self._meter(epoch, self.train_loader)
        for step, ((x, y), held_out) in self._paired_batches():
            if epoch >= self.warmup_epochs:
                self._resample(learning=True)
                self.ctrl_optim.zero_grad()
                self._architecture_backward(self._logits_and_loss_for_arch_update(*held_out)[1])
                self.ctrl_optim.step()
            self._resample(learning=False)
            logits, loss = self._logits_and_loss_for_weight_update(x, y)
            self._descend(self.optimizer, loss)
            record(step, logits, y, loss)
        self._resample(learning=True)

    def _logits_and_loss_for_arch_update(self, X: object, y: object) -> tuple[Any, Tensor]:
        return self._logits_and_loss(X, y)

    def _logits_and_loss_for_weight_update(self, X: object, y: object) -> tuple[Any, Tensor]:
        return self._logits_and_loss(X, y)
