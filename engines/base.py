"""What the search loop asks of an engine, and the events that it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ..mutators import SearchSpace
from ..space.decision import Sample
from ..trial import LOG_FILE, Cost, OptimizeMode, PlanJson, Status, TrialDetails

if TYPE_CHECKING:
    from ..cost.hardware import Hardware
    from ..cost.verdict import Verdict
    from .workers.template import Template


@dataclass(frozen=True)
class Job:
    """One trial to run."""

    id: int
    sample: Sample
    directory: Path
    seed: int
    run_id: str
    cost: Cost | None = None
    plan: PlanJson | None = None
    """The checkpointing plan that its candidate is trained with."""
    timeout: float | None = None
    """Seconds, counted from when its worker is ready."""
    awaits_answers: bool = False
    """Whether each intermediate result waits for `Engine.answer`."""
    costs_by_gpu: Mapping[str, Cost] = field(default_factory=dict)
    """If the engine has several kinds of GPU: those that it may run on, each with its cost there."""
    optimize_mode: OptimizeMode | None = None
    """The direction that the user gave the strategy, if any."""
    ranked_entry: str | None = None
    """The entry that trials are ranked by, if that is not `'default'`."""

    @property
    def log(self) -> Path:
        """The file that takes what the trial prints."""
        return self.directory / LOG_FILE

    @property
    def reserved(self) -> int | None:
        """Its predicted peak of reserved GPU memory, if there is a prediction."""
        return None if self.cost is None else self.cost.peak_reserved


@dataclass(frozen=True)
class Outcome:
    """How a trial ended."""

    status: Status
    metric: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    details: TrialDetails = field(default_factory=TrialDetails)
    out_of_memory: bool = False
    """Whether it failed for lack of memory, so that it may succeed with a GPU to itself."""
    spoils_worker: bool = False
    """Whether the process that ran it should run no other."""
    used_gpu: bool = False
    """Whether that process now has a CUDA context."""
    store_error: str | None = None
    """If it failed for lack of room on a disk: the message of the `StoreError` that ends the run, in its place."""


def timed_out(job: Job) -> Outcome:
    """The outcome of a job that ran past its timeout."""
    return Outcome('failed', error=f'Timed out: it ran past max_trial_duration ({job.timeout:g} s).')


@dataclass(frozen=True)
class Started:
    """A worker has begun the trial. If it has begun before, the earlier intermediate results are void."""

    trial_id: int
    details: TrialDetails = field(default_factory=TrialDetails)


@dataclass(frozen=True)
class Intermediate:
    """The trial has reported a point of its learning curve."""

    trial_id: int
    value: float


@dataclass(frozen=True)
class Finished:
    """The trial has ended. This comes once for each job, and last."""

    trial_id: int
    outcome: Outcome


@dataclass(frozen=True)
class Notice:
    """Something that the user should read, such as what a trial is waiting for."""

    text: str


@dataclass(frozen=True)
class Broken:
    """The engine cannot go on. The loop raises `error`."""

    error: BaseException


@dataclass(frozen=True)
class Scored:
    """A scorer has reached its verdict on the candidate that was submitted with `ticket`."""

    ticket: int
    verdict: Verdict


@dataclass(frozen=True)
class Slow:
    """Scoring this candidate is taking long. Others need not wait for it."""

    ticket: int


Event: TypeAlias = Started | Intermediate | Finished | Notice | Broken | Scored | Slow
"""All that engines and scorers tell the search loop."""

Emit: TypeAlias = Callable[[Event], None]


@dataclass(frozen=True)
class Resources:
    """What trials may use. The fields mean what those of `config.training_service` do."""

    gpu_indices: list[int] | None = None
    use_active_gpu: bool | None = None
    max_trial_number_per_gpu: int | None = None
    trial_cpu_number: int = 1
    address: str | None = None


@dataclass(frozen=True)
class Setup:
    """What every trial of a run shares."""

    space: SearchSpace
    """With the evaluator."""
    directory: Path
    """The run's folder."""
    concurrency: int
    gpus_per_trial: int | None
    """`None` if the user did not say: trials then use GPUs where there are some."""
    resources: Resources
    profiled: bool = False
    """Whether the config has a profiler."""
    reuse_workers: bool = False
    """Whether a worker process runs more than one trial."""


class Engine:
    """Runs jobs and tells `emit` what becomes of them. The loop has at most `capacity` unfinished jobs with it.

    A job's events are `Started` (again, if it is run again), any number of `Intermediate`s, and one `Finished`.

    Args:
        setup: What every trial of the run shares.
        emit: Takes the events.
    """

    in_process = False
    """Whether `submit` runs the trial itself. Then `emit` handles each event at once; otherwise any thread may emit."""
    largest_gpu: int | None = None
    """The most bytes that one trial can reserve, if this engine places trials on GPUs."""
    hardware: Hardware | None = None
    """The kinds of GPU that costs are predicted for, if it knows of any."""
    template: Template | None = None
    """If it has one on this machine: the process that has loaded the space, from which scorers are forked too."""

    def __init__(self, setup: Setup, emit: Emit) -> None:
        self.setup = setup
        self.emit = emit
        self.capacity = setup.concurrency

    def submit(self, job: Job) -> None:
        """Run `job` as soon as there is room."""
        raise NotImplementedError

    def answer(self, trial_id: int, stop: bool) -> None:
        """Reply to an intermediate result of a job that `awaits_answers`. Each gets one answer, in order."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Called by a signal handler: make a `submit` that is under way return."""

    def close(self) -> None:
        """End all work, and leave no process behind. Unfinished jobs get no `Finished`."""
