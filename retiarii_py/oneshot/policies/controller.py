"""ENAS (Pham et al., 2018): an LSTM draws paths, and learns from their scores by policy gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...space.decision import Decision
from ..supernet.mixer import Mixer
from ..supernet.selection import Path
from .base import HeldOut, Policy, Probabilities, chances, count_of, rate_for, standardized

_DRAWS_FOR_PROBABILITIES = 64
_LONE_SCORE_DECAY = 0.9  # an update of one path has no others to be compared with, so it takes a moving average
_UPDATES = 80  # a short search updates the controller more often, to get about this many


@dataclass
class Draws:
    """Several paths. Tensors have a row for each, and those that are not in a list have a column for each label."""

    chosen: list[Tensor]
    chances: list[Tensor]
    log_probabilities: Tensor
    entropies: Tensor
    skip_penalty: Tensor


class Controller(nn.Module):
    """Decides one label after another, each in the light of those before it."""

    def __init__(
        self,
        decisions: Sequence[Decision],
        lstm_size: int = 64,
        lstm_num_layers: int = 1,
        tanh_constant: float | None = None,
        skip_target: float = 0.4,
        temperature: float | None = None,
        entropy_reduction: str = 'sum',
    ) -> None:
        super().__init__()
        if entropy_reduction not in ('sum', 'mean'):
            raise ValueError(f"entropy_reduction must be 'sum' or 'mean', not {entropy_reduction!r}.")
        self.decisions = decisions
        self.entropy_reduction = entropy_reduction
        self.tanh_constant = tanh_constant
        self.skip_target = skip_target
        self.temperature = temperature or 1.0
        sizes = [len(decision.candidates) for decision in decisions]
        self.lstm = nn.LSTM(lstm_size, lstm_size, lstm_num_layers)
        self.embeddings = nn.ParameterList(torch.randn(size, lstm_size) for size in sizes)
        self.heads = nn.ParameterList(torch.zeros(size, lstm_size) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, count: int, generator: torch.Generator | None) -> Draws:
        """`count` random paths or, without a generator, the greedy one."""
        inputs = torch.zeros(1, count, self.lstm.input_size)
        hidden = None
        chosen = []
        weights = []
        logs = []
        entropies = []
        penalty = torch.zeros(())
        for decision, embedding, head, bias in zip(
            self.decisions, self.embeddings, self.heads, self.biases, strict=True
        ):
            output, hidden = self.lstm(inputs, hidden)
            logits = functional.linear(output[0], head, bias) / self.temperature
            if self.tanh_constant is not None:
                logits = self.tanh_constant * logits.tanh()
            if (wanted := count_of(decision)) is None:
                picked, log, entropy = self._any_number(logits, generator)
                cross_entropy = functional.binary_cross_entropy_with_logits(
                    logits, torch.full_like(logits, self.skip_target)
                )
                penalty = penalty + cross_entropy  # least where each input is taken with the chance `skip_target`
            else:
                picked, log, entropy = _exactly(wanted, logits, generator)
            chosen.append(picked)
            weights.append(chances(decision, logits))
            logs.append(log)
            entropies.append(entropy)
            inputs = (picked @ embedding / picked.sum(1, keepdim=True).clamp(min=1))[None]
        return Draws(chosen, weights, torch.stack(logs, 1), torch.stack(entropies, 1), penalty)

    def _any_number(self, logits: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """Draw each candidate by itself. Returns which were picked, the log-probability of that, and the entropy."""
        distribution = torch.distributions.Bernoulli(logits=logits, validate_args=False)
        threshold = torch.rand(logits.shape, generator=generator) if generator else 0.5
        picked = (logits.sigmoid() > threshold).float()
        entropy = distribution.entropy()
        return (
            picked,
            distribution.log_prob(picked).sum(1),
            entropy.sum(1) if self.entropy_reduction == 'sum' else entropy.mean(1),
        )


def _exactly(count: int, logits: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
    """Draw `count` without replacement. Returns which were picked, the log-probability of that, and the entropy."""
    logs = logits.log_softmax(1)
    entropy = -(logs.exp() * logs).sum(1)
    picked = torch.zeros_like(logits)
    total = torch.zeros(len(logits))
    for _ in range(count):
        logs = logits.masked_fill(picked > 0, -math.inf).log_softmax(1)
        index = torch.multinomial(logs.exp(), 1, generator=generator) if generator else logs.argmax(1, keepdim=True)
        picked = picked.scatter(1, index, 1.0)
        total = total + logs.gather(1, index)[:, 0]
    return picked, total, entropy


@dataclass(frozen=True)
class Reinforcement:
    """The settings of `strategy.ENAS`."""

    controller: Mapping[str, Any]
    entropy_weight: float
    skip_weight: float
    baseline_decay: float | None
    paths_per_update: int | None
    grad_clip: float
    learning_rate: float | None


class Enas(Policy):
    """After every few training batches, scores some paths on one held-out batch and updates the controller."""

    scores_paths = True
    warmup_share = 0.3
    optimizer: torch.optim.Optimizer

    def __init__(self, mixer: Mixer, options: Reinforcement, controller: type[Controller] = Controller) -> None:
        super().__init__(mixer)
        self.options = options
        self.controller = controller(list(self.decisions.values()), **options.controller)
        recurrent = [each for name, each in self.controller.named_parameters() if not name.startswith('biases')]
        self.optimizer = torch.optim.Adam([{'params': list(self.controller.biases)}, {'params': recurrent}], fused=True)
        self.baseline: float | None = None
        self._drawn_ahead: list[Path] = []
        self._steps = 0
        self.plan(math.inf)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._drawn_ahead = []

    def plan(self, steps: float) -> None:
        self.interval = self.options.paths_per_update or int(min(max(steps / _UPDATES, 2), 20))
        self.paths_per_update = self.options.paths_per_update or max(self.interval, 8)
        rate = self.options.learning_rate
        if rate is None:
            rate = rate_for(steps / self.interval, 3.0, 0.1)
        biases, recurrent = self.optimizer.param_groups
        biases['lr'] = rate
        recurrent['lr'] = min(rate, max(rate / 20, 3.5e-4))

    def paths(self, draws: Draws) -> list[Path]:
        """The rows of `draws`."""
        # Where no input was drawn but one is needed, the likeliest steps in.
        preferences = [(a + b.detach() / 1e3).tolist() for a, b in zip(draws.chosen, draws.chances, strict=True)]
        return [
            self.constants | dict(zip(self.decisions, map(self.option, self.decisions, rows), strict=True))
            for rows in zip(*preferences, strict=True)
        ]

    def draw(self) -> Path:
        if not self._drawn_ahead:
            with torch.no_grad():
                self._drawn_ahead = self.paths(self.controller(self.paths_per_update, self.generator))
        return self._drawn_ahead.pop()

    def learn(self, held_out: HeldOut) -> None:
        self._steps += 1
        if self._steps % self.interval == 0:
            self.update(held_out, held_out.batch())

    def update(self, held_out: HeldOut, batch: object) -> None:
        """One step of the controller."""
        draws = self.controller(self.paths_per_update, self.generator)
        paths = self.paths(draws)
        advantages = self._advantages(held_out.scores(batch, paths))
        # A label that a path does not use gets no credit for its score.
        credit = torch.tensor([[label in used for label in self.decisions] for used in map(self.uses, paths)])
        gains = advantages[:, None] * draws.log_probabilities + self.options.entropy_weight * draws.entropies
        loss = self.options.skip_weight * draws.skip_penalty - (gains * credit).sum(1).mean()
        self.optimizer.zero_grad()
        loss.backward()
        if self.options.grad_clip:
            nn.utils.clip_grad_norm_(self.controller.parameters(), self.options.grad_clip)
        self.optimizer.step()
        self._drawn_ahead = []

    def _advantages(self, scores: list[float]) -> Tensor:
        """How much better each score is than the others of its update, or than their moving average."""
        decay = self.options.baseline_decay
        if decay is None:
            if len(scores) > 1:
                return standardized(scores)
            decay = _LONE_SCORE_DECAY
        advantages = []
        for score in scores:
            if not math.isfinite(score):
                advantages.append(0.0)
                continue
            baseline = score if self.baseline is None else self.baseline
            advantages.append(score - baseline)
            self.baseline = baseline + (1 - decay) * (score - baseline)
        return torch.tensor(advantages)

    def probabilities(self) -> Probabilities:
        with torch.no_grad():
            draws = self.controller(_DRAWS_FOR_PROBABILITIES, torch.Generator().manual_seed(0))
        return {label: each.mean(0).tolist() for label, each in zip(self.decisions, draws.chances, strict=True)}

    def best(self) -> Path:
        with torch.no_grad():
            return self.paths(self.controller(1, None))[0]

    def state(self) -> dict[str, Any]:
        networks = {'controller': self.controller.state_dict(), 'optimizer': self.optimizer.state_dict()}
        return {**networks, 'baseline': self.baseline, 'steps': self._steps}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.controller.load_state_dict(state['controller'])
        self.optimizer.load_state_dict(state['optimizer'])
        self.baseline = state['baseline']
        self._steps = state['steps']
