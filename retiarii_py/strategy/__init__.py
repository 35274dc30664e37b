"""What to try next, and when to give up on a trial."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from .base import Proposal, Strategy
from .bruteforce import GridSearch, Random
from .stopping import MedianStop, StoppingRule, SuccessiveHalving

if TYPE_CHECKING:
    from ..oneshot import DARTS, ENAS, GumbelDARTS, Proxyless, RandomOneShot
    from .bayesian import Bayesian
    from .evolution import RegularizedEvolution
    from .reinforcement import PolicyBasedRL
    from .samplers import NSGA2, TPE, TPEStrategy

# These need NumPy or torch, and are imported on first use.
_MODULES = {
    'Bayesian': '.bayesian',
    'RegularizedEvolution': '.evolution',
    'PolicyBasedRL': '.reinforcement',
    **dict.fromkeys(('NSGA2', 'TPE', 'TPEStrategy'), '.samplers'),
    **dict.fromkeys(('DARTS', 'ENAS', 'GumbelDARTS', 'Proxyless', 'RandomOneShot'), '..oneshot'),
}

__all__ = [
    'DARTS',
    'ENAS',
    'NSGA2',
    'TPE',
    'Bayesian',
    'GridSearch',
    'GumbelDARTS',
    'MedianStop',
    'PolicyBasedRL',
    'Proposal',
    'Proxyless',
    'Random',
    'RandomOneShot',
    'RegularizedEvolution',
    'StoppingRule',
    'Strategy',
    'SuccessiveHalving',
    'TPEStrategy',
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(_import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
