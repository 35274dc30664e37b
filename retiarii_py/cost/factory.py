"""What an evaluator builds its candidate with, in a trial and while it is followed for its cost."""

from __future__ import annotations

import inspect
import weakref
from typing import TYPE_CHECKING, Any

from ..mutators import SearchSpace
from ..space.decision import Sample
from ..trial import PlanJson

if TYPE_CHECKING:
    import torch


class CandidateFactory:
    """The `model_cls` that an evaluator gets: each call builds the candidate anew."""

    def __init__(self, space: SearchSpace, sample: Sample, plan: PlanJson | None = None) -> None:
        self.space = space
        self.sample = sample
        self.plan = plan
        self._built = weakref.WeakSet[Any]()
        self.__name__ = space.source.cls.__name__
        self.__signature__ = inspect.Signature()  # Hugging Face's Trainer passes an argument if it sees a parameter

    def __call__(self, **overrides: object) -> torch.nn.Module:
        model = self.space.build(self.sample, **overrides)
        self._built.add(model)
        if self.plan is None:
            return model
        from ..checkpoint import Plan, apply_plan

        return apply_plan(model, Plan.from_json(self.plan))

    def has_built(self, module: torch.nn.Module) -> bool:
        """Whether `module` is the candidate. Where the space is a class, a copy of the candidate counts too."""
        space = self.space.source.cls
        return isinstance(module, space) if isinstance(space, type) else module in self._built

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_built': weakref.WeakSet()}

    def __getattr__(self, name: str) -> Any:
        """It stands for the user's class, so it has that class's constants and names."""
        being_unpickled = 'space' not in vars(self)
        if being_unpickled or (name.startswith('__') and name != '__qualname__'):
            raise AttributeError(name)
        return getattr(self.space.source.cls, name)

    def __repr__(self) -> str:
        return f'<{self.__name__} for {self.sample}>'
