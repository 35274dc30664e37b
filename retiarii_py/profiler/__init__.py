"""What a module costs on a GPU, worked out without one.

Names are imported on first use, so importing this package does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._util.weightless import on_meta
    from ..errors import UnsupportedOperation
    from .batch import largest_batch
    from .latency import Latency, MeasuredLatency
    from .measurement import Measurement, measure
    from .recording.log import Phase
    from .result import Profile
    from .run.follow import RunProfiler, profile_run
    from .run.result import RunProfile
    from .step import MemoryProfiler, profile
    from .support import compatibility, is_compatible_with_meta

__all__ = [
    'Latency',
    'MeasuredLatency',
    'Measurement',
    'MemoryProfiler',
    'Phase',
    'Profile',
    'RunProfile',
    'RunProfiler',
    'UnsupportedOperation',
    'compatibility',
    'is_compatible_with_meta',
    'largest_batch',
    'measure',
    'on_meta',
    'profile',
    'profile_run',
]

_HOMES = {
    'Latency': '.latency',
    'MeasuredLatency': '.latency',
    'Measurement': '.measurement',
    'MemoryProfiler': '.step',
    'Phase': '.recording.log',
    'Profile': '.result',
    'RunProfile': '.run.result',
    'RunProfiler': '.run.follow',
    'UnsupportedOperation': '..errors',
    'compatibility': '.support',
    'is_compatible_with_meta': '.support',
    'largest_batch': '.batch',
    'measure': '.measurement',
    'on_meta': '.._util.weightless',
    'profile': '.step',
    'profile_run': '.run.follow',
}


def __getattr__(name: str) -> Any:
    if name == 'fx':
        return importlib.import_module('.fx', __name__)
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, 'fx'})
