"""Search by weight sharing: one supernet, and the methods that train it."""

from .inheritance import InheritedWeights
from .strategies import DARTS, ENAS, GumbelDARTS, Proxyless, RandomOneShot
from .supernet.supernet import Supernet

__all__ = ['DARTS', 'ENAS', 'GumbelDARTS', 'InheritedWeights', 'Proxyless', 'RandomOneShot', 'Supernet']
