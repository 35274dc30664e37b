"""This package inside NNI 3.0, and NNI 3.0's spaces and evaluators inside this package."""

try:
    import nni.mutable  # noqa: F401
except ImportError as error:
    raise ImportError(f'retiarii_py.compat.nni3 needs NNI 3.0: pip install nni==3.0 ({error})') from error

from .adapters import adapt as adapt
from .engine import RetiariiEngine
from .experiment import NasExperiment
from .profiler import PeakMemoryProfiler

__all__ = ['NasExperiment', 'PeakMemoryProfiler', 'RetiariiEngine']
