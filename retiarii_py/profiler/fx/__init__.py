"""The profiler's figures node by node, on a `torch.fx` graph."""

from ..recording.log import Phase
from .info import GraphInfo, MetaInfoProp, is_phase
from .proxy import MetaProxy
from .trace import symbolic_trace

__all__ = ['GraphInfo', 'MetaInfoProp', 'MetaProxy', 'Phase', 'is_phase', 'symbolic_trace']
