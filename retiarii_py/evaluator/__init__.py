"""How a candidate is trained, and how it reports. The Lightning evaluators are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from .base import Evaluator, FunctionalEvaluator
from .huggingface import HuggingFace
from .reporting import (
    RunningTrial,
    current_trial,
    load_weights,
    report_final_result,
    report_intermediate_result,
    save_weights,
)
from .resuming import resumable

if TYPE_CHECKING:
    from .lightning import Classification, DataLoader, Lightning, LightningModule, Regression, Trainer

__all__ = [
    'Classification',
    'DataLoader',
    'Evaluator',
    'FunctionalEvaluator',
    'HuggingFace',
    'Lightning',
    'LightningModule',
    'Regression',
    'RunningTrial',
    'Trainer',
    'current_trial',
    'load_weights',
    'report_final_result',
    'report_intermediate_result',
    'resumable',
    'save_weights',
]


def __getattr__(name: str) -> Any:
    if name != 'lightning' and name not in __all__:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    module = importlib.import_module('.lightning', __name__)
    return module if name == 'lightning' else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
