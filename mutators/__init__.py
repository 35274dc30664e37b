"""Mutators turn a space into a candidate, one recorded decision at a time."""

from .history import extract_mutation_from_pt_module, replay
from .model import Model, ModelStatus
from .module_mutator import ModuleMutator
from .mutation import Mutation
from .mutator import ManyChooseManyMutator, Mutator, Sampler
from .search_space import SearchSpace

__all__ = [
    'ManyChooseManyMutator',
    'Model',
    'ModelStatus',
    'ModuleMutator',
    'Mutation',
    'Mutator',
    'Sampler',
    'SearchSpace',
    'extract_mutation_from_pt_module',
    'replay',
]
