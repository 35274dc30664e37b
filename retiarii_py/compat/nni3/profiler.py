"""Peak GPU memory, for NNI's filters and penalties."""

from __future__ import annotations

from typing import Any

from nni.nas.nn.pytorch import ModelSpace
from nni.nas.profiler import Profiler

from ..._util.state import preserved_random_state
from ...cost.scorer import Scorer
from ...mutators import SearchSpace
from ...profiler import MemoryProfiler
from ...space.decision import Sample
from ...trial import check_cost_field
from .source import ModelSpaceSource


class PeakMemoryProfiler(Profiler):
    """The peak GPU memory, in bytes, of a training step of the network that a sample describes. It needs no GPU.

    Args:
        model_space: The space, before a one-shot strategy has turned it into a supernet.
        inputs: A batch, as `MemoryProfiler` takes it.
        cost: The figure to give: `'peak_reserved'`, `'peak_allocated'`, `'params'` or `'flops'`.
        keywords: The other arguments of `MemoryProfiler`, such as `optimizer` and `gpu`.
    """

    def __init__(
        self, model_space: ModelSpace, inputs: object, *, cost: str = 'peak_reserved', **keywords: Any
    ) -> None:
        super().__init__(model_space)
        self.cost = check_cost_field(cost)
        space = SearchSpace(ModelSpaceSource(model_space))
        self._scorer = Scorer(space, MemoryProfiler(inputs, **keywords))

    def profile(self, sample: Sample) -> float:
        """The figure for one network.

        Args:
            sample: Its choices. Labels that the network does not use, such as an evaluator's, are ignored.
        """
        with preserved_random_state():
            return float(getattr(self._scorer.target(sample).profile(), self.cost))
