"""A few forward passes before training, which find what a supernet cannot do and name the label at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._util.state import preserved_random_state
from .policies.base import Policy, count_of
from .policies.differentiable import uniform_weights
from .supernet.batch_norm import batch_statistics
from .supernet.mixer import Mixer
from .supernet.selection import Path, Refusal, Setting, cannot_mix, cannot_share

_MOST_PATHS = 12
_ROWS = 2


def covering_paths(mixer: Mixer) -> Iterator[Path]:
    """A few paths that between them take each candidate of each label."""
    decisions = mixer.decisions
    for turn in range(min(max((len(each.candidates) for each in decisions.values()), default=1), _MOST_PATHS)):
        yield {
            label: 1 << turn % len(each.candidates) if count_of(each) is None else turn % each.size
            for label, each in decisions.items()
        }


def rehearse(policy: Policy, forward: Callable[[Any], Any], batch: Any) -> None:
    """Raise a `Refusal` if the policy cannot train its supernet. Also gives lazy layers their largest size."""
    with preserved_random_state(), torch.no_grad(), batch_statistics(policy.mixer.model, training=True):
        _Rehearsal(policy, forward, batch).run()


def _first_rows(batch: Any) -> Any:
    rows = {len(leaf) if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in tree_leaves(batch)}
    return tree_map_only(Tensor, lambda tensor: tensor[:_ROWS], batch) if len(rows) == 1 and None not in rows else batch


class _Rehearsal:
    def __init__(self, policy: Policy, forward: Callable[[Any], Any], batch: Any) -> None:
        self.policy, self.mixer, self.forward = policy, policy.mixer, forward
        self.batch, self.whole_batch = _first_rows(batch), batch
        self.lazy = [follower for follower in self.mixer.followers if follower.lazy]

    def run(self) -> None:
        for follower in self.lazy:
            follower.grows = True
        paths = [self.mixer.widest(), *covering_paths(self.mixer)]
        base = self._working_path(paths)
        if self.lazy:
            self._widen_lazy_layers(base)
        for path in paths:
            self._require(base, path, cannot_share)
        for label, decision in self.policy.decisions.items():
            if count_of(decision) is None and any(
                self._error({**path, label: 0}) for path in self._using(label, paths)
            ):
                self.mixer.never_empty.add(label)
        if self.policy.mixes:
            self._require(base, {**base, **uniform_weights(self.policy, self.policy.device)}, cannot_mix)
        for follower in self.lazy:
            follower.grows = False

    def _using(self, label: str, paths: list[Path]) -> list[Path]:
        return [path for path in paths if label in self.policy.uses(path)][:1]

    def _error(self, settings: Mapping[str, Setting]) -> Exception | None:
        try:
            self.mixer.apply(settings)
            self.forward(tree_map_only(Tensor, Tensor.clone, self.batch))
        except (Refusal, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return error
        return None

    def _working_path(self, paths: list[Path]) -> Path:
        for self.batch in (self.batch, self.whole_batch):  # noqa: B020 (a model may insist on its batch size)
            for path in paths:
                if (error := self._error(path)) is None:
                    return path
        assert error is not None
        raise error

    def _require(self, base: Path, settings: Mapping[str, Setting], refusal: Callable[..., Refusal]) -> None:
        """Go from `base`, which works, toward `settings` one label at a time, if those fail."""
        if self._error(settings) is None:
            return
        reached: dict[str, Setting] = dict(base)
        for label, setting in settings.items():
            reached[label] = setting
            if error := self._error(reached):
                value = f' as {self.mixer.decisions[label].option(setting)!r}' if isinstance(setting, int) else ''
                raise refusal([label], f'with it{value}, the forward pass raises {error!r}') from error

    def _widen_lazy_layers(self, base: Path) -> None:
        """For each lazy layer, climb toward the path that gives it the widest input."""
        for follower in self.lazy:
            path, most = base, 0
            for label in self.policy.decisions:
                for option in dict.fromkeys(each[label] for each in [base, *covering_paths(self.mixer)]):
                    follower.seen = 0
                    if self._error({**path, label: option}) is None and follower.seen > most:
                        path, most = {**path, label: option}, follower.seen
