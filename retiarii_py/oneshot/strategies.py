"""The one-shot strategies: the settings of each method."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from ..strategy import Strategy
from .policies.base import Policy
from .policies.controller import Controller, Enas, Reinforcement
from .policies.differentiable import BinaryGates, Darts, Gumbel
from .policies.single_path import SinglePath
from .supernet.mixer import Mixer
from .supernet.supernet import Supernet

_Number = TypeVar('_Number', bound=float | None)


def _number(name: str, value: _Number, least: float = 0, below: float = math.inf, whole: bool = False) -> _Number:
    """`value`, if it is `None` or a number in the range."""
    if value is None:
        return value
    is_number: bool = isinstance(value, Integral if whole else Real)
    if is_number and least <= value < below:
        return value
    kind = 'whole number' if whole else 'number'
    upper = f' and below {below}' if below < math.inf else ''
    raise ValueError(f'{name} must be a {kind} from {least}{upper}, not {value!r}.')


def _are_built_in(hooks: object) -> bool:
    """Whether these are the `mutation_hooks` of NNI's hub, whose work a supernet of its spaces does anyway."""
    return isinstance(hooks, list | tuple) and all(hasattr(hook, 'is_built_in') for hook in hooks)


class OneShotStrategy(Strategy):
    """Trains one supernet with a Lightning evaluator, in this process.

    Args:
        mutation_hooks: Accepted for NNI's sake. It may hold only those of NNI's hub, which have no effect.
        warmup_epochs: Epochs at the start in which only the weights learn. By default none, but 30% of the epochs
            for `Proxyless` and `ENAS`.
        gradient_clip_val: The greatest norm of the weights' gradient, in place of the trainer's.
        **common: `seed`, `optimize_mode` and `model_filter`, as for any strategy.
    """

    one_shot = True
    reward_metric_name: str | None = None
    model: Supernet | None = None
    """The supernet, once a search has begun."""

    def __init__(
        self,
        mutation_hooks: object = None,
        *,
        warmup_epochs: int | None = None,
        gradient_clip_val: float | None = None,
        **common: Any,
    ) -> None:
        if mutation_hooks and not _are_built_in(mutation_hooks):
            raise ValueError('There are no mutation_hooks: a supernet slices any layer that takes a ValueChoice.')
        if unknown := common.keys() - {'seed', 'optimize_mode', 'model_filter'}:
            raise TypeError(f'{type(self).__name__} takes no argument {min(unknown)!r}.')
        super().__init__(**common)
        self.warmup_epochs = _number('warmup_epochs', warmup_epochs, whole=True)
        self.gradient_clip_val = _number('gradient_clip_val', gradient_clip_val)

    def attach_model(self, base_model: Any) -> None:
        """Make `model` an untrained supernet, to load saved weights into.

        Args:
            base_model: An instance of the space.
        """
        self.model = Supernet(base_model)

    def sub_state_dict(self, arch: Mapping[str, Any]) -> dict[str, Any]:
        """A candidate's share of the supernet's weights, for its `load_state_dict`.

        Args:
            arch: The candidate's choices, by label.
        """
        return self._supernet().sub_state_dict(arch)

    def export_top_models(self, top_k: int = 1) -> list[dict[str, Any]]:
        """A list with the sample that the search has picked, as in NNI.

        Args:
            top_k: Has no effect. The experiment's method of this name gives further picks.
        """
        return [self._supernet().export()]

    def _supernet(self) -> Supernet:
        if self.model is None:
            raise RuntimeError(f'This {type(self).__name__} has no supernet yet: run its experiment first.')
        return self.model

    def _policy(self, mixer: Mixer) -> Policy:
        raise NotImplementedError


class DARTS(OneShotStrategy):
    """Runs all candidates and weights their outputs. The weights learn on the validation data.

    Args:
        mutation_hooks: Accepted for NNI's sake. It may hold only those of NNI's hub, which have no effect.
        arc_learning_rate: Of the architecture weights. By default 6 / the number of steps, from 3e-4 to 0.05.
        gradient_clip_val: The greatest norm of the weights' gradient, in place of the trainer's.
        **common: `warmup_epochs`, `seed`, `optimize_mode` and `model_filter`, as for `OneShotStrategy`.
    """

    def __init__(
        self,
        mutation_hooks: object = None,
        arc_learning_rate: float | None = None,
        gradient_clip_val: float | None = None,
        **common: Any,
    ) -> None:
        super().__init__(mutation_hooks, gradient_clip_val=gradient_clip_val, **common)
        self.arc_learning_rate = _number('arc_learning_rate', arc_learning_rate)

    def _policy(self, mixer: Mixer) -> Policy:
        return Darts(mixer, self.arc_learning_rate)


class GumbelDARTS(DARTS):
    """`DARTS` with Gumbel noise, so that each step sees something nearer to one candidate.

    Args:
        mutation_hooks: Accepted for NNI's sake. It may hold only those of NNI's hub, which have no effect.
        arc_learning_rate: Of the architecture weights. By default 6 / the number of steps, from 3e-4 to 0.05.
        gradient_clip_val: The greatest norm of the weights' gradient, in place of the trainer's.
        gumbel_temperature: Divides the noisy weights before the softmax. Lower is nearer to one candidate.
        use_temp_anneal: Whether the temperature falls over the epochs.
        min_temp: Where it then ends.
        **common: `warmup_epochs`, `seed`, `optimize_mode` and `model_filter`, as for `OneShotStrategy`.
    """

    def __init__(
        self,
        mutation_hooks: object = None,
        arc_learning_rate: float | None = None,
        gradient_clip_val: float | None = None,
        gumbel_temperature: float = 1.0,
        use_temp_anneal: bool = False,
        min_temp: float = 0.33,
        **common: Any,
    ) -> None:
        super().__init__(mutation_hooks, arc_learning_rate, gradient_clip_val, **common)
        self.gumbel_temperature = _number('gumbel_temperature', gumbel_temperature, 1e-6)
        self.use_temp_anneal = use_temp_anneal
        self.min_temp = _number('min_temp', min_temp, 1e-6)

    def _policy(self, mixer: Mixer) -> Policy:
        last = self.min_temp if self.use_temp_anneal else self.gumbel_temperature
        return Gumbel(mixer, self.arc_learning_rate, (self.gumbel_temperature, last))


class Proxyless(DARTS):
    """`DARTS` in about the memory of one path: each `LayerChoice` keeps the activations of one drawn candidate.

    It takes the arguments of `DARTS`.
    """

    def _policy(self, mixer: Mixer) -> Policy:
        return BinaryGates(mixer, self.arc_learning_rate)


class ENAS(OneShotStrategy):
    """Trains one path per batch, drawn by an LSTM that learns from the validation metric.

    Args:
        ctrl_kwargs: `lstm_size`, `lstm_num_layers`, `tanh_constant`, `temperature`, `skip_target`, `entropy_reduction`.
        entropy_weight: The bonus for staying undecided.
        skip_weight: How strongly an `InputChoice` of any number is drawn toward `skip_target` of its inputs.
        baseline_decay: Compare rewards with their moving average. By default, with the others of the same update.
        ctrl_steps_aggregate: Paths per update. By default from 8 to 20, with the length of the search.
        ctrl_grad_clip: The greatest norm of the controller's gradient, or 0.
        ctrl_learning_rate: By default 3 / the number of updates, from 3e-4 to 0.1.
        log_prob_every_n_step: Accepted for NNI's sake. Probabilities are stored each epoch.
        reward_metric_name: What `validation_step` logs as the reward. By default the evaluator's metric.
        **common: As for `OneShotStrategy`.
    """

    def __init__(
        self,
        *,
        ctrl_kwargs: Mapping[str, Any] | None = None,
        entropy_weight: float = 0.1,
        skip_weight: float = 0.8,
        baseline_decay: float | None = None,
        ctrl_steps_aggregate: int | None = None,
        ctrl_grad_clip: float = 0.0,
        ctrl_learning_rate: float | None = None,
        log_prob_every_n_step: int = 10,
        reward_metric_name: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        known = list(inspect.signature(Controller).parameters)[1:]
        if unknown := (ctrl_kwargs or {}).keys() - known:
            raise TypeError(f'ctrl_kwargs has no {min(unknown)!r}. It takes {", ".join(known)}.')
        self.reward_metric_name = reward_metric_name
        self._options = Reinforcement(
            controller=dict(ctrl_kwargs or {}),
            entropy_weight=_number('entropy_weight', entropy_weight) or 0.0,
            skip_weight=_number('skip_weight', skip_weight) or 0.0,
            baseline_decay=_number('baseline_decay', baseline_decay, below=1),
            paths_per_update=_number('ctrl_steps_aggregate', ctrl_steps_aggregate, least=1, whole=True),
            grad_clip=_number('ctrl_grad_clip', ctrl_grad_clip),
            learning_rate=_number('ctrl_learning_rate', ctrl_learning_rate),
        )

    def _policy(self, mixer: Mixer) -> Policy:
        return Enas(mixer, self._options)


class RandomOneShot(OneShotStrategy):
    """Trains one random path per batch. Then it scores paths by evolution, and exports the best five.

    Args:
        mutation_hooks: Accepted for NNI's sake. It may hold only those of NNI's hub, which have no effect.
        num_candidates: How many paths it scores.
        **common: `warmup_epochs`, `seed`, `optimize_mode` and `model_filter`, as for `OneShotStrategy`.
    """

    def __init__(self, mutation_hooks: object = None, *, num_candidates: int = 100, **common: Any) -> None:
        super().__init__(mutation_hooks, **common)
        self.num_candidates = _number('num_candidates', num_candidates, 1, whole=True)

    def _policy(self, mixer: Mixer) -> Policy:
        return SinglePath(mixer, self.num_candidates)
