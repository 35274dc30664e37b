"""Evaluators that train with PyTorch Lightning."""

import torch.utils.data

from ...space import trace
from .evaluators import Classification, Lightning, Regression
from .modules import (
    AccuracyWithLogits,
    ClassificationModule,
    LightningModule,
    RegressionModule,
    SupervisedLearningModule,
)
from .trainer import Trainer

__all__ = [
    'AccuracyWithLogits',
    'Classification',
    'ClassificationModule',
    'DataLoader',
    'Lightning',
    'LightningModule',
    'Regression',
    'RegressionModule',
    'SupervisedLearningModule',
    'Trainer',
]

DataLoader = trace(torch.utils.data.DataLoader)
"""torch's `DataLoader`, whose arguments may be `ValueChoice`s."""
