"""This process's place among data-parallel ranks, found without importing torch."""

from __future__ import annotations

import sys


def is_distributed() -> bool:
    """Whether a process group is up."""
    distributed = sys.modules.get('torch.distributed')
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def own_rank() -> int:
    """This process's rank, which is 0 without a process group."""
    return sys.modules['torch.distributed'].get_rank() if is_distributed() else 0
