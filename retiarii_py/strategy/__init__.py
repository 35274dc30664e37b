"""What to try next, and when to give up on a trial."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from .base import Proposal, Strategy
from .grid_search import GridSearch
from .random_search import Random
from .stopping import MedianStop, StoppingRule, SuccessiveHalving

if TYPE_CHECKING:
    from ..oneshot import DARTS, ENAS, GumbelDARTS, Proxyless, RandomOneShot
    from .bayesian import Bayesian
    from .evolution import RegularizedEvolution
    from .freeze_thaw import FreezeThaw
    from .nsga2 import NSGA2
    from .reinforcement import PolicyBasedRL
    from .tpe import TPE, TPEStrategy

# These need NumPy or torch, and are imported on first use.
_MODULES = {
    'Bayesian': '.bayesian',
    'FreezeThaw': '.freeze_thaw',
    'NSGA2': '.nsga2',
    'PolicyBasedRL': '.reinforcement',
    'RegularizedEvolution': '.evolution',
    'TPE': '.tpe',
    'TPEStrategy': '.tpe',
    # The exception to "imports point down": `oneshot` builds on this package, but users look for every strategy here.
    **dict.fromkeys(('DARTS', 'ENAS', 'GumbelDARTS', 'Proxyless', 'RandomOneShot'), '..oneshot'),
}

__all__ = [
    'DARTS',
    'ENAS',
    'NSGA2',
    'TPE',
    'Bayesian',
    'FreezeThaw',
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


def __getattr__(name: str) -> type[Strategy]:
    if name not in _MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(_import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
