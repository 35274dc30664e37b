"""The base of the strategies that an Optuna sampler drives."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..space.decision import Sample
from ..trial import OptimizeMode, Trial
from .base import Strategy
from .surrogate.encoding import UNUSED, Gene, RangeGene
from .surrogate.observations import Observations

if TYPE_CHECKING:  # Optuna is slow to import, and the first trials do not need it
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler


class OptunaStrategy(Strategy):
    """Shows a sampler the results as a study with one parameter for each gene.

    The study is a view of the observations, made again when the genes or the objectives change. A gene that a
    candidate does not use has a random value there, since Optuna models jointly only what all trials have. What the
    sampler asks for is amended if it is a duplicate or is likely to be rejected.
    """

    def _make_sampler(self, seed: int) -> BaseSampler:
        raise NotImplementedError

    def _system_attrs(self, number: int) -> dict[str, int]:
        """What the sampler would have noted on result `number`, had it proposed it."""
        return {}

    def _startup_results(self) -> int:
        """How many results the sampler needs before it is any better than chance."""
        raise NotImplementedError

    def reset(self) -> None:
        self._observations = Observations(self)
        self._study_key: tuple[int, tuple[str, ...]] | None = None
        """What the study was made for: the version of the encoding, and the other objectives that are known."""

    def tell(self, trial: Trial) -> None:
        self._observations.tell(trial)

    def steer(self, results: list[tuple[Sample, float]], related: bool) -> None:
        self._observations.steer(results)

    def ask(self) -> Sample | None:
        observations = self._observations
        if suggested := observations.suggested():
            return suggested
        if len(observations.rows) < self._startup_results():
            return observations.random_sample()
        from optuna.trial import TrialState

        self._update_study()
        asked = self._study.ask(self._distributions)
        self._study.tell(asked, state=TrialState.FAIL)  # what is really tried is added with its result
        encoding = observations.encoding
        row = [_code(gene, asked.params[str(gene.column)]) for gene in encoding.genes]
        return observations.amend(encoding.decode(np.array(row)))

    def _update_study(self) -> None:
        encoding = self._observations.encoding
        names, losses = self._observations.losses()
        study_key = encoding.version, tuple(names)
        if self._study_key != study_key:
            self._study_key = study_key
            self._study = _quiet_study(self._make_sampler(self.rng.getrandbits(32)), len(names))
            self._distributions = {str(gene.column): _distribution(gene) for gene in encoding.genes}
            self._results_added = 0
        self._add_new_results(losses)

    def _add_new_results(self, losses: np.ndarray) -> None:
        from optuna.trial import create_trial

        observations = self._observations
        scores = observations.scores()
        new_rows = observations.encoding.stack(observations.rows[self._results_added :])
        for number, row in enumerate(new_rows.tolist(), start=self._results_added):
            trial = create_trial(
                params=self._params(row),
                distributions=self._distributions,
                values=[float(scores[number]), *losses[number].tolist()],
                system_attrs=self._system_attrs(number),
            )
            self._study.add_trial(trial)
        self._results_added = len(observations.rows)

    def _params(self, row: list[int]) -> dict[str, float]:
        """A row as Optuna's parameters: the position of a range's value, and the rank of any other."""
        params: dict[str, float] = {}
        for gene, code in zip(self._observations.encoding.genes, row, strict=True):
            if isinstance(gene, RangeGene):
                param = self.rng.random() if code == UNUSED else float(np.clip(gene.positions[code], 0, 1))
            else:
                param = self.rng.randrange(len(gene.values)) if code == UNUSED else int(gene.ranks[code])
            params[str(gene.column)] = param
        return params


def _code(gene: Gene, param: float) -> int:
    return gene.codes_near(param) if isinstance(gene, RangeGene) else gene.code_at(int(param))


def _distribution(gene: Gene) -> BaseDistribution:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(gene, RangeGene):
        return FloatDistribution(0, 1)
    if gene.order is None:
        return CategoricalDistribution(range(len(gene.values)))
    return IntDistribution(0, len(gene.values) - 1)


def _quiet_study(sampler: BaseSampler, losses: int) -> Study:
    """A new study, without the line that Optuna logs for each."""
    import optuna

    directions: list[OptimizeMode] = ['maximize']
    directions += ['minimize'] * losses
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, directions=directions)
    finally:
        optuna.logging.set_verbosity(verbosity)
