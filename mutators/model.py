"""A point on the way from a space to one of its candidates."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from ..space.decision import Sample
from .mutation import Mutation

if TYPE_CHECKING:
    import torch

    from .search_space import SearchSpace

_GRAPH_NAMES = ('get_node', 'get_cell', 'graphs', 'root_graph')  # of NNI's Model
_ids = itertools.count(1)


class ModelStatus(enum.Enum):
    """Whether a mutator is at work on a `Model`. The last three are for code that tracks training itself."""

    Mutating = 'mutating'
    Frozen = 'frozen'
    Training = 'training'
    Trained = 'trained'
    Failed = 'failed'


class Model:
    """A space and the mutations applied to it so far. Choices not yet decided are at their first candidate.

    Args:
        space: The space that it belongs to.
        history: The mutations, oldest first.
    """

    def __init__(self, space: SearchSpace, history: Iterable[Mutation] = ()) -> None:
        self.space = space
        self.history = list(history)
        self.status = ModelStatus.Frozen
        self.model_id = next(_ids)

    @property
    def python_class(self) -> type:
        """The user's class."""
        return self.space.source.cls

    @property
    def python_init_params(self) -> dict[str, Any]:
        """Its constructor's keyword arguments."""
        return dict(self.space.source.kwargs)

    @property
    def decided(self) -> Sample:
        """The latest draw of each label in the history, used by this candidate or not."""
        return {mutation.label: mutation.value for mutation in self.history}

    @property
    def sample(self) -> Sample:
        """`{label: choice}` for exactly the labels that this candidate uses."""
        decided = self.decided
        sample = self.space.revived(self.space.nearest(decided))
        # A space that was given without its evaluator does not know the evaluator's labels.
        return {**sample, **{label: value for label, value in decided.items() if label not in self.space.decisions}}

    @property
    def evaluator(self) -> Any:
        """The space's evaluator with this candidate's values for its choices, or `None`."""
        return self.space.evaluator_for(self.sample)

    def build(self) -> torch.nn.Module:
        """A new, untrained instance of this candidate."""
        return self.space.build(self.sample)

    def fork(self) -> Model:
        """A copy whose history can grow apart from this one's."""
        return type(self)(self.space, self.history)

    def __getattr__(self, name: str) -> NoReturn:
        hint = ''
        if name.startswith(_GRAPH_NAMES):
            hint = ' There is no graph to edit: subclass retiarii_py.ModuleMutator.'
        raise AttributeError(f'Model has no attribute {name!r}.{hint}')

    def __repr__(self) -> str:
        return f'Model({self.python_class.__name__}, {self.decided})'
