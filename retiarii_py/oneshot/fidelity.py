"""The rule that a supernet with all weight on one option is that candidate, checked before training.

Widths are mixed by zeroing the last channels. That is another network once channels are split, joined or regrouped, or
pass a function that turns zero into something else. Only running the model can tell, so both are run and compared.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._util.state import ModuleState, patched, preserved_random_state
from .._util.torch_compat import tree_map_only
from ..space.decision import Decision
from .policies.base import count_of
from .supernet.mixer import Mixer
from .supernet.mixing import floats_in
from .supernet.selection import Path, Refusal, Setting, cannot_mix

_logger = logging.getLogger(__name__)

_MOST_PATHS = 12
_RANDOM_PATHS = 4
_FAINT = 1e-3  # a parameter that stays below this, as a layer scale does at first, would hide a difference
# The share of a tensor's largest value by which two orders of computing it may differ.
_TOLERANCE = 1e-4
_GPU_TOLERANCE = 5e-3  # float32 may be rounded to TF32 there
_HALF_TOLERANCE = 5e-2

Apply = Callable[[Mapping[str, Setting]], None]
_Outputs = dict[nn.Module, list[Tensor]]
"""What the model and each of its sized layers gave in one pass."""


def covering_paths(mixer: Mixer) -> Iterator[Path]:
    """A few paths that between them take each candidate of each label."""
    most_candidates = max((len(decision.candidates) for decision in mixer.decisions.values()), default=1)
    for turn in range(min(most_candidates, _MOST_PATHS)):
        yield {label: _option_in_turn(decision, turn) for label, decision in mixer.decisions.items()}


def _option_in_turn(decision: Decision, turn: int) -> int:
    if count_of(decision) is None:  # its options are bit masks over the inputs
        return 1 << (turn % len(decision.candidates))
    return turn % decision.size


def draw_what_masks_get_wrong(mixer: Mixer, step: Callable[[], object], apply: Apply | None = None) -> None:
    """Add to `mixer.drawn` each label for which mixing layer by layer breaks the rule.

    Args:
        mixer: The supernet, on settings that work. It is left on others.
        step: Runs the model on some data.
        apply: What takes the place of `mixer.apply`.

    Raises:
        Refusal: Such a label cannot be drawn either.
    """
    check = _Check(mixer, step, apply or mixer.apply)
    if check.labels:
        with preserved_random_state(), torch.no_grad():
            check.run()


class _Check:
    def __init__(self, mixer: Mixer, step: Callable[[], object], apply: Apply) -> None:
        self.mixer = mixer
        self.model = mixer.model
        self.step = step
        self.apply = apply
        used = {label for layer in mixer.sized_layers for label in layer.decisions}
        self.labels = [label for label, decision in mixer.decisions.items() if label in used and decision.size > 1]
        weights = [each for each in self.model.parameters() if each.is_floating_point()]
        self.device = weights[0].device if weights else torch.device('cpu')
        self.dtype = weights[0].dtype if weights else None
        self.arguments: tuple[tuple, dict] | None = None
        """Those with which the step calls the model, unless it only calls parts of it."""

    def run(self) -> None:
        with self.model.register_forward_pre_hook(self._note_arguments, with_kwargs=True):
            self._isolated(self.step)
        with _nothing_hidden(self.model), _alpha_dropout_shifting(self.model):
            first = self._paths()[0]
            with _mode(self.model, training=False):
                reached = self._outputs(first) or {}
                self._check_paths()
            # A mask of `F.dropout` depends on the width, so training mode is only for what runs in no other.
            with _mode(self.model, training=True):
                if (self._outputs(first) or {}).keys() - reached.keys():
                    self._check_paths()

    def _note_arguments(self, model: nn.Module, args: tuple, kwargs: dict) -> None:
        self.arguments = self.arguments or tree_map_only(Tensor, self._copy_of_input, (args, kwargs))

    def _copy_of_input(self, tensor: Tensor) -> Tensor:
        """The model runs without autocast here, which would blur the comparison."""
        return tensor.to(self.dtype if tensor.is_floating_point() else None, copy=True)

    def _paths(self) -> list[Path]:
        """Each other candidate meets the narrowest sizes, under which a mask hides the most."""
        decisions = self.mixer.decisions
        narrowest = {label: _narrowest(decisions[label]) for label in self.labels}
        deepest = {label: index for label, index in self.mixer.widest().items() if decisions[label].numeric}
        covering = list(covering_paths(self.mixer))
        rng = random.Random(0)
        paths = [{**path, **deepest, **narrowest} for path in covering]
        paths += [*covering, *(self.mixer.random_path(rng) for _ in range(_RANDOM_PATHS))]
        return [path for number, path in enumerate(paths) if path not in paths[:number]]

    def _check_paths(self) -> None:
        for path in self._paths():
            expected = self._outputs(path)
            if expected is None:
                continue
            undecided = [label for label in self.labels if label not in self.mixer.drawn.labels]
            if self._agrees(path, undecided, expected):
                continue
            masked: list[str] = []
            for label in undecided:
                if self._agrees(path, [*masked, label], expected):
                    masked.append(label)
                else:
                    self._draw(label, path, expected[self.model])

    def _agrees(self, path: Path, weighted: list[str], expected: _Outputs) -> bool:
        """Whether `path` gives `expected` when the labels `weighted` have all their weight on its options."""
        sizes = {label: self.mixer.decisions[label].size for label in weighted}
        one_hot = {label: torch.eye(size, device=self.device)[path[label]] for label, size in sizes.items()}
        found = self._outputs({**path, **one_hot})
        if found is None:
            return False
        # A layer in a `Repeat` runs more often in a mixture of depths, but its first calls are the path's.
        pairs = (zip(tensors, found.get(module, []), strict=False) for module, tensors in expected.items())
        return all(_is_padding_of(*pair) for each in pairs for pair in each)

    def _draw(self, label: str, path: Path, output: list[Tensor]) -> None:
        cause = 'zeroing the last channels gives another network than the narrower candidate'
        if self.arguments is None or not output:
            raise cannot_mix([label], f'{cause}, and the step takes no tensors from a call of the whole model')
        for option in range(self.mixer.decisions[label].size):
            other = self._outputs({**path, label: option})
            if other is None or [each.shape for each in other[self.model]] != [each.shape for each in output]:
                raise cannot_mix([label], f'{cause}, and the model does not give outputs of one shape for them all')
        _logger.info('Each step draws one option of %r, because %s.', label, cause)
        self.mixer.drawn.add(label)

    def _outputs(self, settings: Mapping[str, Setting]) -> _Outputs | None:
        """Those of a pass under `settings`, or `None` if it fails."""
        outputs: _Outputs = {}

        def note(module: nn.Module, args: object, output: object) -> None:
            outputs.setdefault(module, []).extend(tensor.clone() for tensor in floats_in(output))

        with ExitStack() as hooks:
            for sized in self.mixer.sized_layers:
                hooks.enter_context(sized.layer.register_forward_hook(note))
            try:
                self.apply(settings)
                outputs[self.model] = floats_in(self._isolated(self._forward))
            except (Refusal, torch.OutOfMemoryError):
                raise
            except Exception:  # the user's code may raise anything
                _logger.debug('The supernet does not run on %s.', settings, exc_info=True)
                return None
        return outputs

    def _forward(self) -> object:
        if self.arguments is None:
            return self.step()
        args, kwargs = tree_map_only(Tensor, Tensor.clone, self.arguments)
        with torch.autocast(self.device.type, enabled=False):
            return self.model.forward(*args, **kwargs)

    def _isolated(self, run: Callable[[], object]) -> object:
        """Calls `run` so that the next pass starts from the same random state, attributes and buffers."""
        devices = [] if self.device.type == 'cpu' else [self.device]
        modules = list(self.model.modules())
        is_lazy = any(map(nn.parameter.is_lazy, self.model.state_dict(keep_vars=True).values()))
        with ExitStack() as undo:
            undo.enter_context(preserved_random_state())
            undo.enter_context(torch.random.fork_rng(devices, device_type=self.device.type))
            if not is_lazy:  # which has to stay what its first call makes it
                undo.callback(ModuleState(modules).restore)
                undo.enter_context(patched((each, 'data', each.data.clone()) for each in self.model.buffers()))
            return run()


def _narrowest(decision: Decision) -> int:
    return min(range(decision.size), key=decision.candidates.__getitem__) if decision.numeric else 0


def _mode(model: nn.Module, training: bool) -> AbstractContextManager[None]:
    """Puts the user's own modules in a mode. Torch's layers, dropout and norms among them, are in eval mode."""
    own = {module: not type(module).__module__.startswith(('torch.', 'retiarii_py.')) for module in model.modules()}
    return patched((module, 'training', training and is_own) for module, is_own in own.items())


@contextmanager
def _nothing_hidden(model: nn.Module) -> Iterator[None]:
    """Within the block, parameters that start at zero or nearly so are random."""
    parameters = (each for each in model.parameters() if each.is_floating_point() and not nn.parameter.is_lazy(each))
    faint = [each for each in parameters if each.numel() and each.abs().max() < _FAINT]
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    fan_ins = [each.numel() // len(each) if each.dim() else 1 for each in faint]
    values = [0.5 * noise(each.shape).to(each) / fan_in**0.5 for each, fan_in in zip(faint, fan_ins, strict=True)]
    with patched((each, 'data', value) for each, value in zip(faint, values, strict=True)):
        yield


@contextmanager
def _alpha_dropout_shifting(model: nn.Module) -> Iterator[None]:
    """Within the block, alpha dropout turns zero into something else as it does in training, but without chance."""
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, (nn.AlphaDropout, nn.FeatureAlphaDropout)) and module.p:
                hooks.enter_context(module.register_forward_hook(lambda module, args, output: output + 1))
        yield


def _is_padding_of(narrow: Tensor, wide: Tensor) -> bool:
    """Whether `wide` is `narrow` followed by zeros, within rounding."""
    if narrow.dim() != wide.dim() or any(small > large for small, large in zip(narrow.shape, wide.shape, strict=True)):
        return False
    if not narrow.numel():
        return True
    padded = torch.zeros_like(wide)
    padded[tuple(map(slice, narrow.shape))] = narrow
    tolerance = _HALF_TOLERANCE if wide.element_size() < 4 else _TOLERANCE if wide.is_cpu else _GPU_TOLERANCE
    largest = float(narrow.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(wide, padded, rtol=0, atol=tolerance * largest, equal_nan=True)
