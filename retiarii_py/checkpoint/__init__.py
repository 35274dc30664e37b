"""Activation checkpointing: train a model within a memory limit, for the least recomputation."""

from .hook_tensor import HookTensor
from .plan import LimitTooLow, Plan, RecomputationError
from .planned import apply_plan
from .planning.planner import find_plan, fit_to_memory

__all__ = ['HookTensor', 'LimitTooLow', 'Plan', 'RecomputationError', 'apply_plan', 'find_plan', 'fit_to_memory']
