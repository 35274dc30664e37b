"""The methods that learn architecture weights by gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..supernet.mixer import Mixer
from ..supernet.selection import Gate, Path, Setting, cannot_mix
from .base import HeldOut, Policy, Probabilities, chances, count_of, rate_for

_TRAVEL = 6.0  # the DARTS paper's: 19,500 steps at a rate of 3e-4


class Darts(Policy):
    """Mixes all options by the softmax of one vector per label (Liu et al., 2019)."""

    mixes = True
    draws_layers = False
    betas = (0.5, 0.999)
    weight_decay = 1e-3
    optimizer: torch.optim.Optimizer

    def __init__(self, mixer: Mixer, learning_rate: float | None) -> None:
        super().__init__(mixer)
        if unreached := [label for label in self.decisions if label in mixer.attribute_only]:
            raise cannot_mix(unreached[:1], 'it is an attribute of a module, not an argument of a layer')
        self.learning_rate = learning_rate
        self.alphas = {label: nn.Parameter(torch.zeros(len(each.candidates))) for label, each in self.decisions.items()}
        groups = [{'params': list(self.alphas.values())}]
        rate = 3e-4 if learning_rate is None else learning_rate
        self.optimizer = torch.optim.Adam(groups, rate, self.betas, weight_decay=self.weight_decay, fused=True)

    def plan(self, steps: float) -> None:
        rate = rate_for(steps, _TRAVEL, 0.05) if self.learning_rate is None else self.learning_rate
        self.optimizer.param_groups[0]['lr'] = rate

    def logits(self, label: str) -> Tensor:
        """What the weights of `label` are made from."""
        return self.alphas[label]

    def settings(self) -> dict[str, Setting]:
        """The weights of every label, on the supernet's device."""
        weights = [chances(decision, self.logits(label)) for label, decision in self.decisions.items()]
        if self.device.type != 'cpu':  # one transfer, not one per label
            weights = list(torch.cat(weights).to(self.device).split([len(each) for each in weights]))
        return {**self.constants, **dict(zip(self.decisions, weights, strict=True))}

    def learn(self, held_out: HeldOut) -> None:
        self.mixer.apply(self.settings())
        alphas = list(self.alphas.values())
        gradients = held_out.gradients(held_out.batch(), alphas)
        for alpha, gradient in zip(alphas, gradients, strict=True):
            alpha.grad = gradient
        self.optimizer.step()

    def draw(self) -> Mapping[str, Setting]:
        with torch.no_grad():
            return self.settings()

    def example(self, path: Path, device: torch.device) -> Mapping[str, Setting]:
        return {**path, **uniform_weights(self, device)}

    def probabilities(self) -> Probabilities:
        with torch.no_grad():
            return {label: chances(self.decisions[label], each).tolist() for label, each in self.alphas.items()}

    def state(self) -> dict[str, Any]:
        alphas = {str(label): each.detach() for label, each in self.alphas.items()}
        return {'alphas': alphas, 'optimizer': self.optimizer.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for label, alpha in self.alphas.items():
            alpha.detach().copy_(state['alphas'][label])
        self.optimizer.load_state_dict(state['optimizer'])


def uniform_weights(policy: Policy, device: torch.device) -> dict[str, Tensor]:
    """Equal weights for each label that `policy` decides."""
    sizes = {label: len(decision.candidates) for label, decision in policy.decisions.items()}
    return {label: torch.full((size,), 1 / size, device=device, requires_grad=True) for label, size in sizes.items()}


class Gumbel(Darts):
    """Adds Gumbel noise before the softmax, so that each step sees something nearer to one candidate."""

    def __init__(self, mixer: Mixer, learning_rate: float | None, temperatures: tuple[float, float]) -> None:
        super().__init__(mixer, learning_rate)
        self.temperatures = temperatures
        self.temperature = temperatures[0]

    def start_epoch(self, progress: float) -> None:
        first, last = self.temperatures
        self.temperature = first + (last - first) * progress

    def logits(self, label: str) -> Tensor:
        alpha = self.alphas[label]
        uniform = torch.rand(len(alpha), generator=self.generator).clamp(1e-9, 1 - 1e-7)
        noise = uniform.logit() if count_of(self.decisions[label]) is None else -(-uniform.log()).log()
        return (alpha + noise) / self.temperature


class BinaryGates(Darts):
    """Runs one drawn candidate of each `LayerChoice` (Cai et al., 2019). Inputs, sizes and depths are mixed."""

    draws_layers = True
    warmup_share = 0.3
    betas = (0.0, 0.999)
    weight_decay = 0.0

    def settings(self) -> dict[str, Setting]:
        settings = super().settings()
        for label, decision in self.decisions.items():
            if decision.kind == 'layer':
                weights = settings[label]
                assert isinstance(weights, Tensor)
                index = self.rng.choices(range(decision.size), self.alphas[label].softmax(0).tolist())[0]
                settings[label] = Gate(index, weights) if weights.requires_grad else index
        return settings

    def example(self, path: Path, device: torch.device) -> Mapping[str, Setting]:
        weights = uniform_weights(self, device)
        layers = [label for label, decision in self.decisions.items() if decision.kind == 'layer']
        return {**path, **weights, **{label: Gate(path[label], weights[label]) for label in layers}}
