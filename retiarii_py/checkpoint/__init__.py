"""Activation checkpointing: train a model within a memory limit, for the least recomputation."""

from ._hook_tensor import HookTensor

__all__ = ['HookTensor']
