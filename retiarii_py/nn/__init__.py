"""All of `torch.nn`, with layers that take `ValueChoice` arguments, plus the choices."""

from typing import TYPE_CHECKING

from ..space import ModelParameterChoice, ValueChoice, ValueRange
from .auto_activation import AutoActivation
from .cell import Cell
from .input_choice import ChosenInputs, InputChoice
from .layer_choice import LayerChoice
from .layers import torch_names
from .nas_bench_101 import NasBench101Cell
from .nas_bench_201 import NasBench201Cell
from .placeholder import Placeholder
from .repeat import Repeat

__all__ = [
    'AutoActivation',
    'Cell',
    'ChosenInputs',
    'InputChoice',
    'LayerChoice',
    'ModelParameterChoice',
    'NasBench101Cell',
    'NasBench201Cell',
    'Placeholder',
    'Repeat',
    'ValueChoice',
    'ValueRange',
]

if TYPE_CHECKING:
    from torch.nn import *  # noqa: F403
else:
    _torch_names = torch_names()
    globals().update(_torch_names)
    __all__ += list(_torch_names)
