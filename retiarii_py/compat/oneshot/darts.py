"""`DartsTrainer`, and the modules that it puts in the place of choices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..._util.state import patched
from ..._util.torch_compat import children_of
from ...nn import ChosenInputs, InputChoice, LayerChoice
from ...oneshot.fidelity import draw_what_masks_get_wrong
from ...oneshot.policies.base import chances, count_of
from ...oneshot.policies.differentiable import Darts
from ...oneshot.supernet.choices import mix_inputs, run_layers
from ...oneshot.supernet.mixer import Mixer
from ...oneshot.supernet.mixing import Shield
from ...oneshot.supernet.selection import Setting
from ...space.decision import Sample
from ._trainer import Metrics, SupernetTrainer

__all__ = ['DartsInputChoice', 'DartsLayerChoice', 'DartsTrainer']


class DartsLayerChoice(nn.Module):
    """The candidates of a `LayerChoice`, in `op_choices`, weighted by the softmax of `alpha`."""

    def __init__(self, layer_choice: LayerChoice) -> None:
        super().__init__()
        self.name = self.label = layer_choice.label
        self.op_choices = nn.ModuleDict()
        children_of(self.op_choices).update(zip(layer_choice.names, layer_choice, strict=True))
        self.alpha = nn.Parameter(torch.zeros(len(layer_choice)))
        self._shield = Shield()

    def forward(self, *args: object, **kwargs: object) -> Any:
        return run_layers(list(self.op_choices.values()), self.alpha.softmax(0), self.name, self._shield, args, kwargs)

    def export(self) -> str:
        """The name of the candidate with the greatest weight."""
        return list(self.op_choices)[int(self.alpha.argmax())]


class DartsInputChoice(nn.Module):
    """The inputs of an `InputChoice`, weighted by `alpha`."""

    def __init__(self, input_choice: InputChoice) -> None:
        super().__init__()
        self.name = self.label = input_choice.label
        self.n_chosen = input_choice.n_chosen
        self.reduction = input_choice.reduction
        self.alpha = nn.Parameter(torch.zeros(input_choice.n_candidates))
        self._decision = input_choice._decision

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        if self._decision.size == 1:
            return ChosenInputs(self.export(), self.reduction)(inputs)
        return mix_inputs(self, inputs, chances(self._decision, self.alpha))

    def export(self) -> list[int]:
        """The inputs with the greatest weights."""
        if self._decision.size == 1:
            return self._decision.inputs(self._decision.option(0))
        count = self.n_chosen or max(int((self.alpha > 0).sum()), 1)
        return self.alpha.argsort(descending=True, stable=True)[:count].tolist()


class _LiveWeights(Mapping[str, Setting]):
    """Weights that are computed when a layer reads them, so that a script can call the model at any time."""

    def __init__(self, policy: Darts) -> None:
        self._decisions = policy.mixer.decisions
        self._alphas = policy.alphas

    def __getitem__(self, label: str) -> Setting:
        return chances(self._decisions[label], self._alphas[label]) if label in self._alphas else 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._decisions)

    def __len__(self) -> int:
        return len(self._decisions)


class _CheckOnFirstCall:
    """Settles which labels are drawn when the model is first called, as only then are its arguments known."""

    def __init__(self, mixer: Mixer, weights: _LiveWeights, nas_modules: list[tuple[str, Any]]) -> None:
        self._mixer = mixer
        self._weights = weights
        self._nas_modules = nas_modules
        self._is_done = False
        mixer.model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict) -> None:
        if self._is_done:
            return
        self._is_done = True
        try:
            with patched((module, 'sampled', module.sampled) for _, module in self._sampling_modules()):
                draw_what_masks_get_wrong(self._mixer, lambda: model(*args, **kwargs), self._apply)
        except BaseException:
            self._is_done = False  # a refusal holds for the next call too
            raise
        finally:
            self._mixer.apply(self._weights)

    def _sampling_modules(self) -> list[tuple[str, Any]]:
        return [(label, module) for label, module in self._nas_modules if hasattr(module, 'sampled')]

    def _apply(self, settings: Mapping[str, Setting]) -> None:
        """The modules that took the place of choices read no settings: they mix, or run what they have drawn."""
        for label, module in self._sampling_modules():
            module.sampled = settings[label]
        self._mixer.apply({**settings, **{label: self._weights[label] for label, _ in self._nas_modules}})


class GradientTrainer(SupernetTrainer):
    """A trainer whose `ctrl_optim` updates one `alpha` for each label."""

    def _learn_with(self, policy: Darts, optimizer: torch.optim.Optimizer) -> None:
        self._policy = policy
        self.ctrl_optim = policy.optimizer
        self._alphas = list(policy.alphas.values())
        for alpha in self._alphas:
            alpha.data = alpha.data.to(self.device)
        for label, module in self.nas_modules:
            module.alpha = policy.alphas.get(label, module.alpha)
        self._mixer.never_empty.update(label for label, each in policy.decisions.items() if count_of(each) is None)
        weights = _LiveWeights(policy)
        self._mixer.apply(weights)
        _CheckOnFirstCall(self._mixer, weights, self.nas_modules)
        for each in (optimizer, self.ctrl_optim):  # hooks, since a script may bring a training loop of its own
            each.register_step_post_hook(lambda *_: self._mixer.apply(weights) if self._mixer.drawn.labels else None)
        self._init_dataloader()

    def _architecture_backward(self, loss: Tensor) -> None:
        loss.backward(inputs=self._alphas)  # the weights need no gradient here

    def _paired_batches(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        return enumerate(zip(self._batches(self.train_loader), self._batches(self.valid_loader), strict=False))


class DartsTrainer(GradientTrainer):
    """DARTS: the weights train on the first half of `dataset`, and the architecture on the second.

    Args:
        model: The space. It becomes a supernet in place.
        loss: Takes the output and the target.
        metrics: Takes the same, and returns a dict of values to log.
        optimizer: Of the model's weights.
        num_epochs: How long `fit` searches.
        dataset: Pairs of input and target.
        grad_clip: The greatest norm of the weights' gradient, or 0.
        learning_rate: Accepted for NNI's sake. The rate is that of `optimizer`.
        batch_size: Of both loaders.
        workers: The processes of each loader.
        device: By default the GPU, if there is one.
        log_frequency: Steps between log lines. By default there are none.
        arc_learning_rate: Of the architecture weights.
        unrolled: Whether the architecture takes second-order steps.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        metrics: Metrics,
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset: Dataset,
        grad_clip: float = 5.0,
        learning_rate: float = 2.5e-3,
        batch_size: int = 64,
        workers: int = 4,
        device: torch.device | str | int | None = None,
        log_frequency: int | None = None,
        arc_learning_rate: float = 3e-4,
        unrolled: bool = False,
    ) -> None:
        modules = DartsLayerChoice, DartsInputChoice
        super().__init__(model, loss, metrics, num_epochs, batch_size, workers, device, log_frequency, modules)
        self.model_optim = optimizer
        self.dataset = dataset
        self.grad_clip = grad_clip
        self.unrolled = unrolled
        self._learn_with(Darts(self._mixer, arc_learning_rate), optimizer)

    def _train_one_epoch(self, epoch: int) -> None:
        self.model.train()
        record = self._meter(epoch, self.train_loader)
        for step, ((x, y), held_out) in self._paired_batches():
            self.ctrl_optim.zero_grad()
            if self.unrolled:
                self._unrolled_backward(x, y, *held_out)
            else:
                self._backward(*held_out)
            self.ctrl_optim.step()
            logits, loss = self._logits_and_loss(x, y)
            self._descend(self.model_optim, loss, self.grad_clip)
            record(step, logits, y, loss)

    def _backward(self, val_X: object, val_y: object) -> None:
        self._architecture_backward(self._logits_and_loss(val_X, val_y)[1])

    def _unrolled_backward(self, trn_X: object, trn_y: object, val_X: object, val_y: object) -> None:
        """The gradient of the validation loss after one SGD step, by equations 7 and 8 of the DARTS paper."""
        groups = self.model_optim.param_groups
        weights_and_groups = [(weight, group) for group in groups for weight in group['params'] if weight.requires_grad]
        weights = [weight for weight, _ in weights_and_groups]
        originals = [weight.detach().clone() for weight in weights]

        def gradients(x: Any, y: object, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return torch.autograd.grad(self._logits_and_loss(x, y)[1], tensors, materialize_grads=True)

        def move(directions: Sequence[Tensor], distance: float) -> None:
            for weight, original, direction in zip(weights, originals, directions, strict=True):
                weight.detach().copy_(original + distance * direction)

        steps = []
        for (weight, group), gradient in zip(weights_and_groups, gradients(trn_X, trn_y, weights), strict=True):
            velocity = self.model_optim.state.get(weight, {}).get('momentum_buffer')
            momentum = 0 if velocity is None else group['momentum'] * velocity
            steps.append(group['lr'] * (gradient + momentum + group.get('weight_decay', 0) * weight.detach()))
        move(steps, -1)  # the weights after one step
        found = gradients(val_X, val_y, [*weights, *self._alphas])
        directions = [group['lr'] * gradient for (_, group), gradient in zip(weights_and_groups, found, strict=False)]
        # A central difference along `directions` stands for the product with the Hessian.
        radius = 0.01 / max(float(torch.stack([each.norm() for each in directions]).norm()), 1e-12)
        sides = []
        for distance in (radius, -radius):
            move(directions, distance)
            sides.append(gradients(trn_X, trn_y, self._alphas))
        move(directions, 0)
        for alpha, direct, ahead, behind in zip(self._alphas, found[len(weights) :], *sides, strict=True):
            alpha.grad = direct - (ahead - behind) / (2 * radius)

    def export(self) -> Sample:
        """The best architecture so far, as a sample for `fixed_arch`. Layers go by name, and inputs in a list."""
        return {**super().export(), **{label: module.export() for label, module in self.nas_modules}}
