"""The description of a search space: contexts, labels, decisions and value expressions."""

from ..errors import InvalidMutation, NoContextError, SampleError, SpaceError
from .context import ContextStack, get_current_context
from .decision import Decision
from .expressions import ValueChoice
from .fixing import fixed_arch, no_fixed_arch
from .inheritance import original_state_dict_hooks
from .labels import ModelNamespace
from .parameter import ModelParameterChoice
from .serializer import basic_unit, serialize, serialize_cls
from .tracing import trace
from .value_range import ValueRange
from .wrapper import model_wrapper

__all__ = [
    'ContextStack',
    'Decision',
    'InvalidMutation',
    'ModelNamespace',
    'ModelParameterChoice',
    'NoContextError',
    'SampleError',
    'SpaceError',
    'ValueChoice',
    'ValueRange',
    'basic_unit',
    'fixed_arch',
    'get_current_context',
    'model_wrapper',
    'no_fixed_arch',
    'original_state_dict_hooks',
    'serialize',
    'serialize_cls',
    'trace',
]
