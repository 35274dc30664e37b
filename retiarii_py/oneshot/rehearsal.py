"""A few forward passes before training, which find what a supernet cannot do and name the label at fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._util.state import preserved_random_state
from .._util.torch_compat import tree_leaves, tree_map_only
from .fidelity import covering_paths, draw_what_masks_get_wrong
from .policies.base import Policy, count_of
from .policies.differentiable import uniform_weights
from .supernet.batch_norm import batch_statistics
from .supernet.selection import Path, Refusal, Setting, cannot_mix, cannot_share

_ROWS = 2


def rehearse(policy: Policy, forward: Callable[[object], object], batch: object) -> None:
    """Raise a `Refusal` if the policy cannot train its supernet.

    Also gives lazy layers their largest size, and settles which labels are drawn because masks would get them wrong.
    """
    with preserved_random_state(), torch.no_grad(), batch_statistics(policy.mixer.model, training=True):
        _Rehearsal(policy, forward, batch).run()


def _first_rows(batch: object) -> object:
    """`batch` cut short, if it holds only tensors with the same number of rows."""
    rows = {len(leaf) if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in tree_leaves(batch)}
    if len(rows) != 1 or None in rows:
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor[:_ROWS], batch)


class _Rehearsal:
    def __init__(self, policy: Policy, forward: Callable[[object], object], batch: object) -> None:
        self.policy = policy
        self.mixer = policy.mixer
        self.forward = forward
        self.batch = _first_rows(batch)
        self.whole_batch = batch
        self.lazy = [adaptive_width for adaptive_width in self.mixer.adaptive_widths if adaptive_width.lazy]

    def run(self) -> None:
        for adaptive_width in self.lazy:
            adaptive_width.grows = True
        paths = [self.mixer.widest(), *covering_paths(self.mixer)]
        base = self._working_path(paths)
        if self.lazy:
            self._widen_lazy_layers(base)
        for path in paths:
            self._require(base, path, cannot_share)
        for label, decision in self.policy.decisions.items():
            if count_of(decision) is None and self._fails_without_inputs(label, paths):
                self.mixer.never_empty.add(label)
        if self.policy.mixes:
            self.mixer.apply(base)
            self._require_whole_call()
            draw_what_masks_get_wrong(self.mixer, self._run_batch)
            self._require(base, {**base, **uniform_weights(self.policy, self.policy.device)}, cannot_mix)
        for adaptive_width in self.lazy:
            adaptive_width.grows = False

    def _require_whole_call(self) -> None:
        """Drawn labels learn from the output of the whole model, so the step must call that."""
        if not self.mixer.drawn.labels:
            return
        calls: list[object] = []
        with self.mixer.model.register_forward_hook(lambda model, *_: calls.append(model)):
            self._run_batch()
        if not calls:
            raise cannot_mix(self.mixer.drawn.labels, 'they change shapes, and the step does not call the whole model')

    def _fails_without_inputs(self, label: str, paths: list[Path]) -> bool:
        """Whether the first of `paths` that uses an input choice fails when that chooses nothing."""
        path = next((path for path in paths if label in self.policy.uses(path)), None)
        return path is not None and self._error({**path, label: 0}) is not None

    def _run_batch(self) -> object:
        return self.forward(tree_map_only(Tensor, Tensor.clone, self.batch))

    def _error(self, settings: Mapping[str, Setting]) -> Exception | None:
        """What the forward pass raises under `settings`, if anything."""
        try:
            self.mixer.apply(settings)
            self._run_batch()
        except (Refusal, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return error
        return None

    def _working_path(self, paths: list[Path]) -> Path:
        """The first of `paths` that runs. If none does, the fault is the model's own, and its error is raised."""
        for batch in (self.batch, self.whole_batch):  # a model may insist on its batch size
            self.batch = batch
            for path in paths:
                error = self._error(path)
                if error is None:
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
        for adaptive_width in self.lazy:
            path = base
            most = 0
            for label in self.policy.decisions:
                for option in dict.fromkeys(each[label] for each in [base, *covering_paths(self.mixer)]):
                    adaptive_width.seen = 0
                    if self._error({**path, label: option}) is None and adaptive_width.seen > most:
                        path = {**path, label: option}
                        most = adaptive_width.seen
