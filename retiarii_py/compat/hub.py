"""`nni.retiarii.hub`: the files of NNI 3.0's hub, run with this package's choices in place of NNI's.

Its spaces then are `@model_wrapper` classes, as they were in NNI 2, and everything here can search them.
"""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch

from .. import nn
from ..nn.cell import EDGE_BUILDER
from ..space import construction, fixed_arch, model_wrapper
from ..space.context import peek
from ..space.expressions import ValueChoiceX
from ..space.serializer import basic_unit
from .refusal import refused

__all__ = ['FixedFactory']

_T = TypeVar('_T')
_GONE_FROM_AUTOFORMER = ('AbsPosEmbed', 'ClsToken', 'MixedAbsPosEmbed', 'MixedClsToken', 'RelativePositionAttention')
_RENAMED_IN_AUTOFORMER = {
    'in_chans': 'in_channels',
    'num_classes': 'num_labels',
    'global_pool': 'global_pooling',
    'abs_pos': 'absolute_position',
}


class FixedFactory:
    """Builds one candidate of a space, from the arguments of the space's constructor.

    Args:
        cls: The space's class.
        arch: The candidate's sample.
    """

    def __init__(self, cls: type[torch.nn.Module], arch: Mapping[str, object]) -> None:
        self.cls = cls
        self.arch = arch

    def __call__(self, *args: object, **kwargs: object) -> torch.nn.Module:
        with fixed_arch(self.arch, verbose=False):
            return self.cls(*args, **kwargs)


@model_wrapper
class _HubSpace(torch.nn.Module):
    """For NNI 3's `ModelSpace`."""

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def fixed_arch(cls, arch: Mapping[str, object]) -> FixedFactory:
        """A function that builds the candidate `arch`."""
        return FixedFactory(cls, arch)

    frozen_factory = fixed_arch


class _HubUnit(torch.nn.Module):
    """For `ParametrizedModule`, whose subclasses take choices as arguments."""

    def __init_subclass__(cls) -> None:
        basic_unit(cls)


class _HubExpression(Generic[_T]):
    """For `MutableExpression`, which the hub uses in annotations and for these functions."""

    condition = staticmethod(nn.ValueChoice.condition)
    max = staticmethod(nn.ValueChoice.max)
    to_int = staticmethod(nn.ValueChoice.to_int)


class _NniForHub:
    """What a file of the hub gets for `nni`, and for any module of `nni.nas` or `nni.mutable`."""

    ModelSpace = _HubSpace
    ParametrizedModule = _HubUnit
    MutableModule = torch.nn.Module
    MutableExpression = _HubExpression
    Mutable = ValueChoiceX

    @staticmethod
    def choice(label: str, candidates: Sequence[object]) -> Any:
        return nn.ValueChoice(candidates, label=label)

    @staticmethod
    def current_model() -> None:
        """The hub asks in order to resolve its choices. While a sample is fixed, ours are plain values already."""

    @staticmethod
    def profiler_leaf_module(cls: type) -> type:
        return cls

    def __getattr__(self, name: str) -> object:
        ours = name.removeprefix('Mutable')
        if ours in nn.__all__:
            return getattr(nn, ours)
        return refused('nni.nas', name, 'Only the spaces of the hub are, with the strategies of retiarii_py.')


def _import_for_hub(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> object:
    if name == 'nni' or name.startswith(('nni.nas', 'nni.mutable')):
        return _NniForHub()
    return builtins.__import__(name, globals, locals, fromlist, level)


class _HubLoader(Loader):
    """Runs a file of the hub with an `import` statement of its own, so that NNI itself stays as it is."""

    def exec_module(self, module: ModuleType) -> None:
        file = Path(str(module.__file__))
        source = file.read_text(encoding='utf-8').replace('.grid()', '.all_options()')  # NNI 3 renamed the method
        vars(module)['__builtins__'] = {**vars(builtins), '__import__': _import_for_hub}
        exec(compile(source, file, 'exec', dont_inherit=True), vars(module))
        if 'DropPath' in vars(module):
            vars(module)['DropPath_'] = module.DropPath  # its name in NNI 2
        if file.stem == 'autoformer':
            for name in _GONE_FROM_AUTOFORMER:
                vars(module)[name] = refused(module.__name__, name, "NNI 3.0's hub, which serves it, has other layers.")
            vars(module)['AutoformerSpace'] = _with_older_arguments(module.AutoFormer)
        if file.stem == 'mobilenetv3':
            vars(module)['Repeat'] = _repeat_to_any_depth
        if 'NDSStage' in vars(module):
            _let_depths_share_weights(module)


def _repeat_to_any_depth(blocks: Any, depth: tuple[int, int], label: str) -> torch.nn.Module:
    """Some published networks are deeper than the space that builds them, which NNI does not check."""
    least, most = depth
    if construction.is_fixed():
        most = max(most, peek(construction.FIXED).get(label, most))
    return nn.Repeat(blocks, (least, most), label=label)


def _with_older_arguments(autoformer: Any) -> type:
    """NNI 3.0 renamed four arguments of this space, and made the settings of the paper its defaults."""
    parameters = inspect.signature(autoformer)

    class AutoformerSpace(autoformer):  # type: ignore[misc]
        __module__ = autoformer.__module__
        __qualname__ = 'AutoformerSpace'

        def __init__(self, *args: object, **kwargs: object) -> None:
            renamed = {_RENAMED_IN_AUTOFORMER.get(name, name): value for name, value in kwargs.items()}
            defaults = {'qkv_bias': False, 'drop_path_rate': 0.0, 'global_pooling': False}
            super().__init__(**defaults | parameters.bind(*args, **renamed).arguments)

        @classmethod
        def preset(cls, name: str) -> dict[str, object]:
            settings = {'qkv_bias': True, 'drop_path_rate': 0.1, 'global_pool': True, 'num_classes': 1000}
            return {**settings, **super().preset(name)}

        @classmethod
        def get_extra_mutation_hooks(cls) -> list[object]:
            """A supernet slices the class token and the position embedding without any."""
            return []

    return AutoformerSpace


def _let_depths_share_weights(nasnet: Any) -> None:
    """Do for the cell spaces what their `mutation_hooks` did.

    A cell reads the two before it. After a stage of one cell, the earlier of those is from the stage before, and has
    another shape. So there a supernet needs both of the layers that a candidate may have for it.
    """
    build = nasnet.NDS.__init__

    @functools.wraps(build)
    def __init__(self: Any, *args: object, **kwargs: object) -> None:
        build(self, *args, **kwargs)
        if construction.is_fixed() or peek(EDGE_BUILDER) is None:  # not a supernet
            return
        from ..oneshot.supernet.choices import Switch

        for stage, following in zip(self.stages, self.stages[1:], strict=False):
            if stage.min_depth == 1 and isinstance(stage.depth_choice, ValueChoiceX):
                width = following.estimated_out_channels // self.num_nodes_per_cell
                after_one = nasnet.CellPreprocessor(stage.estimated_out_channels_prev, width, width, stage.downsampling)
                usual = following[0].preprocessor
                usual.pre0 = Switch(stage.depth_choice == 1, after_one.pre0, usual.pre0)

    nasnet.NDS.__init__ = __init__
    for stage_class in nasnet.NDSStagePathSampling, nasnet.NDSStageDifferentiable:
        stage_class.mutate.__func__.is_built_in = True


def find_in_hub(fullname: str, nni_folder: Path) -> ModuleSpec | None:
    """The module `fullname` of `nni.retiarii.hub`, if the NNI 3.0 in `nni_folder` has a file for it."""
    path = nni_folder.joinpath('nas', *fullname.split('.')[2:])
    file = path / '__init__.py' if path.is_dir() else path.with_suffix('.py')
    if not file.is_file():
        return None
    submodules: list[str] | None = [] if path.is_dir() else None  # empty, so that only we find them
    return spec_from_file_location(fullname, file, loader=_HubLoader(), submodule_search_locations=submodules)
