"""The record of one candidate. Strategies, the store and reports all speak in these."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from .units import format_bytes, format_count

if TYPE_CHECKING:
    from .mutators.mutation import Mutation
    from .space.decision import Sample

Status: TypeAlias = Literal['running', 'succeeded', 'failed', 'pruned', 'rejected', 'paused']
OptimizeMode: TypeAlias = Literal['maximize', 'minimize']
PlanJson: TypeAlias = dict[str, Any]
"""What `Plan.to_json` gives. A trial's also has the `unplanned_peak_reserved` of its candidate."""

COST_FIELDS = ('peak_allocated', 'peak_reserved', 'params', 'flops')
"""Those that every `Cost` has."""
COST_NAMES = (*COST_FIELDS, 'step_time')
_TIMED_MEASURES = ('Latency', 'MeasuredLatency')
# A message may begin on the next line, and may quote frames of its own, as TorchScript's do. '...' marks a cut.
_AFTER_FRAMES = re.compile(
    r'^(?:.*Traceback \(most recent call last\):|\.\.\.\n.*)\n(?: .*\n)+(?!\.\.\.$)([\w.]+: *\n\s*.+|\S.*)',
    re.MULTILINE,
)

# In a trial's folder.
LOG_FILE = 'trial.log'
WEIGHTS_FILE = 'weights.pt'
STATE_FOLDER = 'resumable'


@dataclass(frozen=True)
class Cost:
    """What a candidate was predicted to cost.

    Args:
        peak_allocated: The most bytes that a training step's tensors take on the GPU.
        peak_reserved: The most bytes that torch's allocator holds for them.
        params: The number of parameters.
        flops: The floating-point operations of a forward pass.
        step_time: The seconds of a training step. `None` in runs that were stored without it.
    """

    peak_allocated: int
    peak_reserved: int
    params: int
    flops: int
    step_time: float | None = None

    def __setstate__(self, state: dict[str, float] | list[int]) -> None:
        # The first release pickled the four figures as a list.
        vars(self).update(state if isinstance(state, dict) else zip(COST_FIELDS, state, strict=True))

    def __getitem__(self, name: str) -> Any:
        """The cost that a limit or an objective calls `name`."""
        return self.step_time if name == 'step_time' else getattr(self, check_cost_field(name))

    def __str__(self) -> str:
        return (
            f'{format_bytes(self.peak_reserved)}, {format_count(self.params)} params, {format_count(self.flops)} FLOPs'
        )


class MeasuredPeaks(TypedDict):
    """What a trial really took, in bytes, and on which kind of GPU."""

    peak_allocated: int
    peak_reserved: int
    gpu: str


class Origin(TypedDict):
    """The folder of another run, and the id of a trial in it."""

    run: str
    trial: int


class Pause(TypedDict):
    """A trial was paused after `step` intermediate results, having trained for `seconds` since it last started."""

    step: int
    seconds: float


class TrialDetails(TypedDict, total=False):
    """The facts that only some trials have. They are stored as JSON."""

    approximations: list[str]
    """Where the profiler had to guess."""
    time_notes: list[str]
    """Those of them that concern `step_time`, if the search goes by that."""
    checkpoint_plan: PlanJson
    """The plan that brought it under the memory limit."""
    gpus: list[int | str]
    """Those that it ran on, as `nvidia-smi` or Ray names them."""
    gpu_kind: str
    """The kind of GPU that it ran on, as the profiler's `gpu` takes it."""
    costs_by_gpu: dict[str, dict[str, Any]]
    """Where the run has several kinds of GPU: the fields of its `Cost` on each kind that it may run on."""
    failed_on_gpus: list[int]
    """It failed on these, perhaps by their fault, and ran again on others."""
    retried_alone: bool
    """It ran out of memory on a shared GPU, and ran again with one to itself."""
    measured: MeasuredPeaks
    node: str
    node_id: str
    gpu_share: float
    """On Ray: the machine, and the part of a GPU that was reserved."""
    interrupted: bool
    """The run's limit on time or steps cut it short, so a resume trains it again."""
    pauses: list[Pause]
    unsaved: list[str]
    """The variables that its `resumable` loop changes and does not save."""
    origin: Origin
    """Where it was trained, if `learn_from` took it in."""
    measures: dict[str, float]
    """The values of `config.measures`."""
    params: int
    """Counted for a limit or an objective, where it has no `Cost`."""
    unknown_cost: str
    """Why a cost or a measure could not be worked out. If it was rejected for that, a resume scores it again."""


@dataclass(slots=True)
class Trial:
    """One candidate of a run, and what became of it.

    Args:
        id: Counts from 1.
        status: `'running'`, `'succeeded'`, `'failed'`, `'pruned'`, `'rejected'` or `'paused'`.
        sample: The choice for each label that the candidate uses.
        history: The mutations from the space to this candidate, through its ancestors if it has any.
        parent_id: The trial that it was derived from.
        metric: The final result; of a pruned or paused trial, the last intermediate one.
        metrics: Every entry of a final result that was a dict.
        intermediate_metrics: The learning curve.
        cost: What the profiler predicted, if there was one.
        error: Why it failed or was rejected.
        started: Seconds since the epoch.
        finished: Seconds since the epoch.
        details: The facts that only some trials have.
        directory: The folder of its log and files.
    """

    id: int
    status: Status
    sample: Sample
    history: Sequence[Mutation] = field(default_factory=list, repr=False)
    parent_id: int | None = None
    metric: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    intermediate_metrics: list[float] = field(default_factory=list, repr=False)
    cost: Cost | None = None
    error: str | None = None
    started: float | None = field(default=None, repr=False)
    finished: float | None = field(default=None, repr=False)
    details: TrialDetails = field(default_factory=TrialDetails, repr=False)
    directory: Path | None = field(default=None, repr=False, compare=False)

    @property
    def checkpoint_plan(self) -> PlanJson | None:
        """The plan that brought it under the memory limit, for `Plan.from_json`, if it needed one."""
        return self.details.get('checkpoint_plan')

    @property
    def measures(self) -> dict[str, float]:
        """The values of `config.measures`, taken before training. A rejected trial has those that were reached."""
        return self.details.get('measures', {})


def known_values(cost: Cost | None, details: TrialDetails) -> dict[str, float]:
    """The costs and measures of a candidate, by name."""
    values: dict[str, float] = {}
    if cost is not None:
        values = {name: amount for name, amount in vars(cost).items() if amount is not None}
    elif 'params' in details:
        values['params'] = details['params']
    return values | details.get('measures', {})


def values_of(trial: Trial) -> dict[str, float]:
    """Every number that a trial has a name for: its costs, its measures, and the entries of a dict result."""
    entries = {name: value for name, value in trial.metrics.items() if isinstance(value, int | float)}
    return entries | known_values(trial.cost, trial.details)


def in_seconds(classes: Mapping[str, str]) -> frozenset[str]:
    """The measures that are known to be times, given the name of each one's class."""
    return frozenset(name for name, cls in classes.items() if cls in _TIMED_MEASURES)


def is_own(trial: Trial) -> bool:
    """Whether this run trained it, so that it counts towards the budget."""
    return 'origin' not in trial.details


def awaits_cost(trial: Trial) -> bool:
    """Whether a resumed run scores this stored trial again."""
    return trial.status == 'rejected' and 'unknown_cost' in trial.details


def was_interrupted(trial: Trial) -> bool:
    """Whether a resumed run trains this stored trial again."""
    return trial.status == 'running' or 'interrupted' in trial.details


def has_saved_state(directory: Path | None) -> bool:
    """Whether the trial with this folder can go on from a step that it has saved."""
    return directory is not None and any((directory / STATE_FOLDER).glob('*.pt'))


def cause(trial: Trial) -> str:
    """The line of the trial's error that says what happened: of a traceback, the first after its last frame."""
    error = (trial.error or '').strip()
    if re.match(r'[\w.]+: ', error):  # an exception without frames
        return error.partition('\n')[0]
    if error.startswith('+ Exception Group Traceback') and (line := re.search(r'^  \| (\S.*)', error, re.MULTILINE)):
        return line[1]
    causes = _AFTER_FRAMES.findall(error) if error.startswith('Traceback') else []
    return re.sub(r'\s*\n\s*', ' ', causes[-1]) if causes else error.rpartition('\n')[2]


def sign_of(optimize_mode: str) -> int:
    """The factor that makes a better metric a larger number."""
    if optimize_mode not in ('maximize', 'minimize'):
        raise ValueError(f"optimize_mode must be 'maximize' or 'minimize', not {optimize_mode!r}.")
    return 1 if optimize_mode == 'maximize' else -1


def check_cost_field(name: str) -> str:
    """`name`, if it is a field of `Cost`."""
    if name not in COST_FIELDS:
        raise ValueError(f'{name!r} is not a cost. Use one of {", ".join(COST_FIELDS)}.')
    return name


@dataclass(frozen=True)
class Ranking:
    """What makes a trial the best: the metric or, in a run whose objectives leave that out, an entry of the result."""

    optimize_mode: OptimizeMode
    entry: str | None = None
    others: tuple[tuple[str, OptimizeMode], ...] = ()
    """The run's other objectives. They break ties, so that the best trial lies on the front."""

    @classmethod
    def of(cls, optimize_mode: OptimizeMode, objectives: Mapping[str, OptimizeMode]) -> Ranking:
        """That of a run with `objectives`, the first of which is the metric or an entry of the result."""
        first = next(iter(objectives), 'default')
        others = tuple(objectives.items())[1:]
        return cls(optimize_mode, None, others) if first == 'default' else cls(objectives[first], first, others)

    def value(self, trial: Trial) -> float:
        """The number that `trial` is ranked by, or NaN."""
        value = trial.metric if self.entry is None else values_of(trial).get(self.entry)
        return math.nan if value is None else value

    def key(self, trial: Trial) -> tuple[float, ...]:
        """A sort key for trials that succeeded: the best first and, of two equals in every objective, the earlier."""
        losses = [-sign_of(self.optimize_mode) * self.value(trial)]
        losses += [-sign_of(mode) * values_of(trial).get(name, math.nan) for name, mode in self.others]
        return *(math.inf if math.isnan(loss) else loss for loss in losses), trial.id

    def best(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials that succeeded, best first."""
        sign_of(self.optimize_mode)  # refuses a misspelt direction, even with no trial to sort
        return sorted((trial for trial in trials if trial.status == 'succeeded'), key=self.key)

    def describe(self, trial: Trial) -> str:
        """The value of `trial`, with its name unless it is the metric."""
        return f'{self.value(trial):.6g}' if self.entry is None else f'{self.entry} {self.value(trial):.6g}'


def best_trials(trials: list[Trial], optimize_mode: OptimizeMode) -> list[Trial]:
    """The trials that succeeded, best in the metric first; of two equals, the earlier."""
    return Ranking(optimize_mode).best(trials)


def pareto_front(
    trials: list[Trial], optimize_mode: OptimizeMode, cost: str = 'peak_reserved', with_ties: bool = False
) -> list[Trial]:
    """The trials that no other beats in both metric and `cost`, which is any name in `values_of`, lowest first.

    Of those that tie in both it has the earliest, or all of them `with_ties`.
    """
    amounts = [(values_of(trial).get(cost), trial) for trial in best_trials(trials, optimize_mode)]
    priced = [(amount, trial) for amount, trial in amounts if amount is not None]
    priced.sort(key=lambda pair: pair[0])  # stable, so the best of each cost comes first
    front: list[tuple[float, Trial]] = []
    for amount, trial in priced:
        if front:
            last_amount, last = front[-1]
            is_better = sign_of(optimize_mode) * ((trial.metric or 0.0) - (last.metric or 0.0)) > 0
            is_tie = amount == last_amount and trial.metric == last.metric
            if not (is_better or (with_ties and is_tie)):
                continue
        front.append((amount, trial))
    return [trial for _, trial in front]
