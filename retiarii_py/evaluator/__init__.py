"""How a candidate is trained, and how it reports."""

from .base import Evaluator, FunctionalEvaluator
from .reporting import RunningTrial, current_trial, report_final_result, report_intermediate_result, save_weights

__all__ = [
    'Evaluator',
    'FunctionalEvaluator',
    'RunningTrial',
    'current_trial',
    'report_final_result',
    'report_intermediate_result',
    'save_weights',
]
