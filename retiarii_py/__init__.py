"""Neural architecture search for PyTorch that knows what each candidate costs before training it.

Names are imported on first use, so commands that only read a run start without torch.
"""

import importlib as _importlib
import os as _os
from typing import TYPE_CHECKING, Any

# In a checkout, `engines/` and `mutators/` sit beside this package; in a wheel they are inside it.
_checkout = _os.path.dirname(_os.path.dirname(_os.path.abspath(__file__)))
if not _os.path.isdir(_os.path.join(__path__[0], 'engines')):
    __path__.append(_checkout)

__version__ = '0.1.0'

if TYPE_CHECKING:
    from . import checkpoint, evaluator, mutators, nn, profiler, strategy
    from .errors import RetiariiError, WorkerError
    from .evaluator import (
        FunctionalEvaluator,
        current_trial,
        report_final_result,
        report_intermediate_result,
        save_weights,
    )
    from .experiment import RetiariiExeConfig, RetiariiExperiment, Retrained, StoreError, debug_mutated_model
    from .mutators import Model, ModuleMutator, Mutation, Mutator, Sampler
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
_HOMES = ('errors', 'space', 'mutators', 'trial', 'evaluator', 'experiment')  # the lightest first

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
    'model_wrapper',
    'mutators',
    'nn',
    'no_fixed_arch',
    'original_state_dict_hooks',
    'profiler',
    'report_final_result',
    'report_intermediate_result',
    'save_weights',
    'serialize',
    'serialize_cls',
    'strategy',
    'trace',
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return _importlib.import_module(f'.{name}', __name__)
    for home in _HOMES if name in __all__ else ():
        if name in vars(module := _importlib.import_module(f'.{home}', __name__)):
            globals()[name] = vars(module)[name]
            return globals()[name]
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
