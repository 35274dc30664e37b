"""The doctor's tiny search, with a trial on each free GPU and one more that has to share."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import nn, strategy
from ...engines.gpu.cards import Card
from ...evaluator import FunctionalEvaluator, current_trial
from ...experiment import RetiariiExeConfig, RetiariiExperiment
from ...profiler import MemoryProfiler
from ...space import model_wrapper
from ...trial import Trial, cause
from .findings import Finding
from .predictions import compare_memory
from .system import nearest_folder

_FEATURES = 256
_BATCH = 512
_MEETING_SECONDS = 20
_MOST_SECONDS = 100


@model_wrapper
class TinySpace(nn.Module):
    """A perceptron with one of `candidates` widths."""

    def __init__(self, candidates: int) -> None:
        super().__init__()
        width: Any = nn.ValueChoice([1024 + 64 * number for number in range(candidates)], label='width')
        self.layers = nn.Sequential(nn.Linear(_FEATURES, width), nn.ReLU(), nn.Linear(width, _FEATURES))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def train(model_cls: Callable[[], torch.nn.Module], device: str, meeting: Path, expected: int) -> dict[str, float]:
    """Take the profiler's step a few times, then keep the memory until `expected` trials have done so."""
    model = model_cls().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        loss = model(torch.randn(_BATCH, _FEATURES, device=device)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    result = loss.item()
    trial = current_trial()
    assert trial is not None
    (meeting / f'{trial.id}.here').touch()
    deadline = time.monotonic() + _MEETING_SECONDS
    while (arrived := len(list(meeting.glob('*.here')))) < expected and time.monotonic() < deadline:
        time.sleep(0.05)
    return {'default': result, 'met': arrived}


def check_search(directory: Path | None, cards: list[Card], device: str | None = None) -> Iterator[Finding]:
    """Search on `cards`, or without any on the CPU, in a temporary folder on the file system of `directory`."""
    can_share = not any(card.exclusive for card in cards)
    count = max(1, len(cards)) + (1 if can_share else 0)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix='.doctor-', dir=directory and nearest_folder(directory)) as folder:
        trials = _search(Path(folder), cards, device or ('cuda' if cards else 'cpu'), count)
    seconds = time.monotonic() - began

    for trial in trials:
        yield from _findings_of(trial)
    succeeded = [trial for trial in trials if trial.status == 'succeeded']
    text = f'{len(succeeded)} of {count} trials succeeded in {seconds:.0f} s, on the {"GPU" if cards else "CPU"}.'
    yield Finding('ok' if len(succeeded) == count else 'problem', text, {'seconds': seconds})
    if cards and can_share and len(succeeded) == count:
        yield _packing(succeeded)


def _search(folder: Path, cards: list[Card], device: str, count: int) -> list[Trial]:
    config = RetiariiExeConfig('local', run_directory=folder / 'run', trial_concurrency=count, log_level='error')
    config.max_experiment_duration = _MOST_SECONDS
    config.profiler = MemoryProfiler(torch.empty(_BATCH, _FEATURES))
    config.trial_gpu_number = 1 if cards else 0
    if cards:
        config.training_service.gpu_indices = [card.index for card in cards]
    evaluator = FunctionalEvaluator(train, device=device, meeting=folder, expected=count)
    experiment = RetiariiExperiment(TinySpace(count), evaluator, strategy=strategy.GridSearch())
    experiment.run(config)
    return experiment.trials


def _findings_of(trial: Trial) -> Iterator[Finding]:
    subject = f'Trial {trial.id}' + ''.join(f' on GPU {gpu}' for gpu in trial.details.get('gpus', ()))
    for gpu in trial.details.get('failed_on_gpus', ()):
        yield Finding('problem', f'Trial {trial.id} failed on GPU {gpu}, and had to run again on another.')
    if trial.status != 'succeeded':
        yield Finding('problem', f'{subject} is {trial.status}: {cause(trial)}', {'error': trial.error})
    elif trial.cost is None:
        yield Finding('problem', f'{subject} has no predicted cost: {trial.details.get("unknown_cost")}')
    elif measured := trial.details.get('measured'):
        yield compare_memory(subject, trial.cost, measured['peak_allocated'], measured['peak_reserved'])


def _packing(trials: list[Trial]) -> Finding:
    all_met = all(trial.metrics['met'] == len(trials) for trial in trials)
    [(gpu, most)] = Counter(gpu for trial in trials for gpu in trial.details['gpus']).most_common(1)
    if all_met and most > 1:
        return Finding('ok', f'{most} trials shared GPU {gpu}.')
    return Finding('warning', 'The trials did not all run at once, so sharing a GPU was not tried.')
