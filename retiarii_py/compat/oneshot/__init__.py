"""The one-shot trainers of NNI 2, which change a model in place and bring their own training loop."""

from .darts import DartsTrainer
from .enas import EnasTrainer
from .interface import BaseOneShotTrainer
from .proxyless import ProxylessTrainer
from .random import RandomTrainer, SinglePathTrainer

__all__ = [
    'BaseOneShotTrainer',
    'DartsTrainer',
    'EnasTrainer',
    'ProxylessTrainer',
    'RandomTrainer',
    'SinglePathTrainer',
]
