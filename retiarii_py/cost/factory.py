"""What an evaluator builds its candidate with, in a trial and while it is followed for its cost."""

from __future__ import annotations

import inspect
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
        self.__name__ = space.source.cls.__name__
        self.__signature__ = inspect.Signature()  # Hugging Face's Trainer passes an argument if it sees a parameter

    def __call__(self, **overrides: object) -> torch.nn.Module:
        model = self.space.build(self.sample, **overrides)
        if self.plan is None:
            return model
        from ..checkpoint import Plan, apply_plan

        return apply_plan(model, Plan.from_json(self.plan))

    def __getattr__(self, name: str) -> Any:
        """It stands for the user's class, so it has that class's constants and names."""
        being_unpickled = 'space' not in vars(self)
        if being_unpickled or (name.startswith('__') and name != '__qualname__'):
            raise AttributeError(name)
        return getattr(self.space.source.cls, name)

    def __repr__(self) -> str:
        return f'<{self.__name__} for {self.sample}>'
