"""What to try next."""

from .base import Proposal, Strategy
from .bruteforce import GridSearch, Random
from .stopping import StoppingRule

__all__ = ['GridSearch', 'Proposal', 'Random', 'StoppingRule', 'Strategy']
