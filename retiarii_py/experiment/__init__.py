"""Running a search, and reading what it found."""

from ..errors import StoreError
from .config import RetiariiExeConfig
from .debugging import debug_mutated_model
from .experiment import RetiariiExperiment
from .retraining import Retrained

__all__ = ['RetiariiExeConfig', 'RetiariiExperiment', 'Retrained', 'StoreError', 'debug_mutated_model']
