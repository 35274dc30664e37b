"""One network that holds the weights of every candidate of a space."""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path as FilePath
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.files import check_archive
from ..._util.torch_compat import EXTRA_STATE_KEY, children_of, tree_map_only, version_of
from ...mutators import SearchSpace
from ...mutators.sources import WrappedClass
from ...nn import Cell, LayerChoice, Repeat
from ...nn.cell import EDGE_BUILDER
from ...profiler import on_meta
from ...space import no_fixed_arch
from ...space.context import ContextStack
from ...space.decision import InputDecision
from ...space.structure import fresh
from .batch_norm import norms_in, recalibrate
from .cells import PerInput, build_edge
from .choices import Switch
from .mixer import Mixer
from .selection import Setting
from .slicing import cut

SUPERNET_FILE = 'supernet.pt'
CALIBRATION_BATCHES = 10


def has_lazy_layers(model: nn.Module) -> bool:
    """Whether some weight of `model` has no shape yet."""
    return any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values()))


class Supernet(nn.Module):
    """Holds the weights of all candidates of a `@model_wrapper` space, and computes what the selected one does.

    Args:
        space: An instance of the space. It is built again, starting from any weights that were loaded into it, and
            is itself left as it was.

    Attributes:
        model: The user's class, with every candidate in it and every layer at its largest.

    Example:
        >>> import retiarii_py.nn as nas
        >>> from retiarii_py import model_wrapper
        >>> @model_wrapper
        ... class Net(nas.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nas.Linear(4, nas.ValueChoice([2, 8], label='width'))
        ...     def forward(self, x):
        ...         return self.layer(x)
        >>> Supernet(Net()).inherit({'width': 2})(torch.ones(1, 4)).shape
        torch.Size([1, 2])
    """

    _pick: Mapping[str, object] | None = None
    """The best sample of its search so far."""
    _probabilities: Mapping[str, Sequence[float]] = MappingProxyType({})

    def __init__(self, space: Any) -> None:
        super().__init__()
        self._space = SearchSpace(space)
        if not isinstance(source := self._space.source, WrappedClass):
            raise TypeError(f'A supernet needs a class with @model_wrapper, which {source.cls.__name__} lacks.')
        args, kwargs = fresh((source._blueprints.args, dict(source.kwargs)), {})
        with no_fixed_arch(), ContextStack(EDGE_BUILDER, build_edge):
            self.model = source.cls(*args, **kwargs)
        if isinstance(space, nn.Module):
            _copy_changes(space, self.model)
        self._mixer = Mixer(self.model)

    @classmethod
    def load(cls, space: Any, directory: str | os.PathLike[str]) -> Supernet:
        """The supernet that a finished one-shot search left.

        Args:
            space: An instance of the space that was searched.
            directory: The run's directory.

        Raises:
            StoreError: The file is damaged.
        """
        file = FilePath(directory) / SUPERNET_FILE
        if not file.is_file():
            raise FileNotFoundError(f'{directory} holds no {SUPERNET_FILE}, which a one-shot search writes as it ends.')
        check_archive(file)
        supernet = cls(space)
        supernet.load_state_dict(torch.load(file, map_location='cpu'))
        return supernet

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the selected candidate."""
        return self.model(*args, **kwargs)

    def select(self, sample: Mapping[str, object]) -> None:
        """Compute what one candidate does from now on.

        Args:
            sample: The candidate's choices, by label.

        Raises:
            SampleError: It is no candidate of this space.
        """
        used, _ = self._space.mutate(sample)
        settings: dict[str, Setting] = dict(self._mixer.widest())
        for label, value in used.items():
            decision = self._mixer.decisions[label]
            settings[label] = decision.inputs(value) if isinstance(decision, InputDecision) else decision.index(value)
        self._mixer.apply(settings)

    def resample(self, memo: Mapping[str, object] | None = None) -> dict[str, Any]:
        """Select a random candidate, and return its sample. `random.seed` fixes the draw.

        Args:
            memo: Choices to keep, by label.
        """
        path = self._mixer.random_path(random.Random(random.getrandbits(64)))
        drawn = {label: decision.stored_option(path[label]) for label, decision in self._mixer.decisions.items()}
        sample, _ = self._space.mutate({**drawn, **(memo or {})})
        self.select(sample)
        return dict(sample)

    def export(self) -> dict[str, Any]:
        """The sample that the search has picked or, while it runs, the likeliest after the last epoch."""
        if self._pick is None:
            raise RuntimeError('No search has trained this supernet for an epoch, so it has picked nothing.')
        return self._space.revived(self._pick)

    def export_probs(self) -> dict[str, float]:
        """The probability of each candidate after the search's last epoch, by `'label/candidate'`."""
        return {
            f'{label}/{candidate}': chance
            for label, chances in self._probabilities.items()
            for candidate, chance in zip(self._mixer.decisions[label].candidates, chances, strict=True)
        }

    def _note_progress(self, pick: Mapping[str, object], probabilities: Mapping[str, Sequence[float]]) -> None:
        self._pick = pick
        self._probabilities = probabilities

    def sub_state_dict(self, sample: Mapping[str, object]) -> dict[str, Any]:
        """Select a candidate, and return a copy of its weights for its `load_state_dict`.

        Args:
            sample: The candidate's choices, by label.
        """
        with on_meta():
            candidate = self._space.build(sample)
        return self._weights_for(candidate, sample)

    def inherit(self, sample: Mapping[str, object], data: Iterable[object] | None = None) -> nn.Module:
        """A plain candidate with a copy of its weights, on the CPU and in eval mode.

        Args:
            sample: The candidate's choices, by label.
            data: A loader of inputs or of `(input, target)`. Its first ten batches recalibrate batch norm.
        """
        candidate = self._space.build(sample)
        batches = [] if data is None else list(itertools.islice(data, CALIBRATION_BATCHES))
        return self._pass_on(candidate, sample, batches)

    def _pass_on(self, candidate: nn.Module, sample: Mapping[str, object], batches: list[object]) -> nn.Module:
        """Give `candidate` its weights, and batch norm statistics from `batches`."""
        run = functools.partial(_run_on, candidate)
        self._load_into(candidate, sample, batches, run)
        if norms_in(candidate):
            recalibrate(candidate, batches, run)
        return candidate.eval()

    def _load_into(
        self,
        candidate: nn.Module,
        sample: Mapping[str, object],
        batches: Iterable[object],
        run: Callable[[object], object],
    ) -> None:
        if has_lazy_layers(candidate):
            recalibrate(candidate, itertools.islice(batches, 1), run)  # gives lazy layers their shapes
        candidate.load_state_dict(self._weights_for(candidate, sample))

    def _weights_for(self, candidate: nn.Module, sample: Mapping[str, object]) -> dict[str, Any]:
        self.select(sample)
        owners = dict(self._on_path(self.model, '', dict(candidate.named_modules(remove_duplicate=False))))
        weights = candidate.state_dict(keep_vars=True)
        for name, wanted in weights.items():
            path, dot, key = name.rpartition('.')
            owner = owners[path + dot]
            if nn.parameter.is_lazy(wanted):
                raise ValueError(f'{name} is lazy, so only data gives its shape: call inherit(sample, data).')
            if key == EXTRA_STATE_KEY:
                weights[name] = owner.get_extra_state()
            else:
                weights[name] = cut(owner, key, getattr(owner, key).detach(), wanted.shape).clone()
        return weights

    def _write_back(self, space: nn.Module) -> None:
        """Leave the trained weights in the user's own instance, where scripts for NNI look for them."""
        owners = dict(self.model.named_modules(remove_duplicate=False))
        for name, tensor in [*space.named_parameters(), *space.named_buffers()]:
            path, _, key = name.rpartition('.')
            trained = getattr(owners.get(path), key, None)
            if isinstance(trained, Tensor) and not nn.parameter.is_lazy(tensor):
                part = cut(owners[path], key, trained.detach(), tensor.shape)
                if part.shape == tensor.shape:
                    tensor.data.copy_(part)  # through `data`, so that a later search does not take it for loaded

    def _selected(self, module: nn.Module) -> nn.Module:
        """What `module` is on the selected path."""
        if isinstance(module, LayerChoice):
            return self._selected(module[self._mixer.selection.index(module._decision)])
        return self._selected(module.selected) if isinstance(module, Switch) else module

    def _on_path(self, part: nn.Module, prefix: str, built: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
        """The modules of the selected candidate, under the names that they have there. `built` has its own."""
        selection = self._mixer.selection
        module: Any = self._selected(part)
        yield prefix, module
        children = {name: child for name, child in children_of(module).items() if child is not None}
        if isinstance(module, Repeat):
            children = {str(index): module[index] for index in range(vars(module)['forward'].depth)}
        elif isinstance(module, Cell) and '_run' in vars(module):
            del children['ops']
            for node, (ops, sources) in enumerate(zip(module.ops, module.inputs, strict=True)):
                for number, (op, choice) in enumerate(zip(ops, sources, strict=True)):  # type: ignore[call-overload]
                    source = selection.inputs(choice._decision)[0]
                    children[f'ops.{node}.{number}'] = op[op.variant_of[source]] if isinstance(op, PerInput) else op
        elif isinstance(module, nn.Sequential | nn.ModuleList):
            counterpart = children_of(built.get(prefix.removesuffix('.'), module))
            kept = [child for child in children.values() if not isinstance(self._selected(child), nn.Identity)]
            if len(kept) == len(counterpart) < len(children):  # the constructor leaves out a chosen `Identity`
                children = dict(zip(counterpart, kept, strict=True))
        for name, child in children.items():
            yield from self._on_path(child, f'{prefix}{name}.', built)


def _run_on(model: nn.Module, batch: object) -> object:
    """Call `model` with a batch of inputs, or with the first part of `(input, target)`."""
    device = next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)
    inputs = batch[0] if isinstance(batch, (list, tuple)) else batch
    return model(tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs))


def _copy_changes(given: nn.Module, built: nn.Module) -> None:
    """Carry over the tensors that were written or frozen after `given` was constructed."""
    new = built.state_dict(keep_vars=True)
    for name, tensor in given.state_dict(keep_vars=True).items():
        rebuilt = new.get(name)
        if not (isinstance(tensor, Tensor) and isinstance(rebuilt, Tensor)):
            continue
        if nn.parameter.is_lazy(tensor) or nn.parameter.is_lazy(rebuilt):
            continue
        rebuilt.requires_grad_(tensor.requires_grad)
        if version_of(tensor) != version_of(rebuilt) and tensor.shape == rebuilt.shape and not tensor.is_meta:
            rebuilt.detach().copy_(tensor.detach())
