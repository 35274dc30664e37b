"""Running a search, and reading what it found."""

from .config import RetiariiExeConfig
from .experiment import RetiariiExperiment
from .retraining import Retrained
from .store import StoreError

__all__ = ['RetiariiExeConfig', 'RetiariiExperiment', 'Retrained', 'StoreError']
