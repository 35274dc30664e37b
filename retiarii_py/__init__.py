"""Neural architecture search for PyTorch that knows what each candidate costs before training it.

Names are imported on first use, so commands that only read a run start without torch.
"""

import importlib as _importlib
import os as _os
import sys as _sys
from typing import TYPE_CHECKING, Any

from ._util.moved import OldPathFinder as _OldPathFinder

# In a checkout, `engines/` and `mutators/` sit beside this package; in a wheel they are inside it.
_checkout = _os.path.dirname(_os.path.dirname(_os.path.abspath(__file__)))
if not _os.path.isdir(_os.path.join(__path__[0], 'engines')):
    __path__.append(_checkout)

_sys.meta_path.insert(0, _OldPathFinder())

__version__ = '0.1.0'

if TYPE_CHECKING:
    from . import checkpoint, evaluator, mutators, nn, profiler, strategy
    from .errors import RetiariiError, WorkerError
    from .evaluator import (
        FunctionalEvaluator,
        current_trial,
        load_weights,
        report_final_result,
        report_intermediate_result,
        resumable,
        save_weights,
    )
    from .experiment import RetiariiExeConfig, RetiariiExperiment, Retrained, StoreError, debug_mutated_model
    from .mutators import Model, ModuleMutator, Mutation, Mutator, Sampler
    from .nn.plain import to_plain_torch
    from .space import (
        ContextStack,
        InvalidMutation,
        NoContextError,
        SampleError,
        SpaceError,
        basic_unit,
        fixed_arch,
        get_current_context,
        model_wrapper,
        no_fixed_arch,
        original_state_dict_hooks,
        serialize,
        serialize_cls,
        trace,
    )
    from .trial import Cost, Trial

_PACKAGES = ('checkpoint', 'compat', 'evaluator', 'mutators', 'nn', 'oneshot', 'profiler', 'strategy')
_NAMES_BY_MODULE = {
    'errors': (
        'InvalidMutation',
        'NoContextError',
        'RetiariiError',
        'SampleError',
        'SpaceError',
        'StoreError',
        'WorkerError',
    ),
    'evaluator': (
        'FunctionalEvaluator',
        'current_trial',
        'load_weights',
        'report_final_result',
        'report_intermediate_result',
        'resumable',
        'save_weights',
    ),
    'experiment': ('RetiariiExeConfig', 'RetiariiExperiment', 'Retrained', 'debug_mutated_model'),
    'mutators': ('Model', 'ModuleMutator', 'Mutation', 'Mutator', 'Sampler'),
    'nn.plain': ('to_plain_torch',),
    'space': (
        'ContextStack',
        'basic_unit',
        'fixed_arch',
        'get_current_context',
        'model_wrapper',
        'no_fixed_arch',
        'original_state_dict_hooks',
        'serialize',
        'serialize_cls',
        'trace',
    ),
    'trial': ('Cost', 'Trial'),
}

__all__ = [
    'ContextStack',
    'Cost',
    'FunctionalEvaluator',
    'InvalidMutation',
    'Model',
    'ModuleMutator',
    'Mutation',
    'Mutator',
    'NoContextError',
    'RetiariiExeConfig',
    'RetiariiExperiment',
    'RetiariiError',
    'Retrained',
    'SampleError',
    'Sampler',
    'SpaceError',
    'StoreError',
    'Trial',
    'WorkerError',
    'basic_unit',
    'checkpoint',
    'current_trial',
    'debug_mutated_model',
    'evaluator',
    'fixed_arch',
    'get_current_context',
    'load_weights',
    'model_wrapper',
    'mutators',
    'nn',
    'no_fixed_arch',
    'original_state_dict_hooks',
    'profiler',
    'report_final_result',
    'report_intermediate_result',
    'resumable',
    'save_weights',
    'serialize',
    'serialize_cls',
    'strategy',
    'to_plain_torch',
    'trace',
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return _importlib.import_module(f'.{name}', __name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            value = getattr(_importlib.import_module(f'.{module}', __name__), name)
            globals()[name] = value  # so that the next use does not come here
            return value
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
