"""This machine's GPUs, as NVML reports them. Asking creates no CUDA context."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType

from ...errors import WorkerError

VISIBLE = 'CUDA_VISIBLE_DEVICES'


@dataclass(frozen=True)
class Usage:
    """What is on a GPU now."""

    used: int = 0
    processes: int = 0
    """How many compute on it, apart from this one."""


@dataclass(frozen=True)
class Card:
    """One GPU, or one MIG instance."""

    index: int
    """Its number in `nvidia-smi`."""
    token: str
    """Its name in `CUDA_VISIBLE_DEVICES`."""
    memory: int
    exclusive: bool = False
    """Whether its compute mode admits one process at a time."""
    handle: object = None
    """NVML's, or `None` for a card that only torch knows."""

    def usage(self) -> Usage:
        """A reading. A card that NVML does not know counts as empty, and one that it has lost as full."""
        if self.handle is None:
            return Usage()
        import pynvml

        try:
            used = self.memory - pynvml.nvmlDeviceGetMemoryInfo(self.handle).free
        except pynvml.NVMLError:
            return Usage(self.memory, 1)
        with suppress(pynvml.NVMLError):  # WSL and some containers keep the list to themselves
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
            return Usage(used, sum(process.pid != os.getpid() for process in listed))
        return Usage(used)


def visible_cards() -> list[Card]:
    """The GPUs that this process may use."""
    inherited = os.environ.get(VISIBLE)
    tokens = None if inherited is None else [token.strip() for token in inherited.split(',')]
    if tokens is not None and tokens[0] in ('', '-1'):
        return []
    try:
        import pynvml
    except ImportError:
        return _cards_of_torch(tokens)
    try:
        pynvml.nvmlInit()
        return _cards_of_nvml(pynvml, tokens)
    except pynvml.NVMLError:
        return _cards_of_torch(tokens)


def _cards_of_nvml(nvml: ModuleType, tokens: list[str] | None) -> list[Card]:
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    cards: dict[int, Card] = {}
    if tokens is None:
        tokens = [str(index) for index in range(len(handles))]
    for token in tokens:
        if token.startswith('MIG-'):
            index = len(cards)
            handle = nvml.nvmlDeviceGetHandleByUUID(token)
        else:
            matches = [index for index, handle in enumerate(handles) if _is_named(nvml, index, handle, token)]
            if len(matches) != 1 or matches[0] in cards:
                break  # CUDA, too, reads the list up to its first bad entry
            index = matches[0]
            handle = handles[index]
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
        cards[index] = Card(index, token, memory, _is_exclusive(nvml, handle), handle)
    return list(cards.values())


def _is_exclusive(nvml: ModuleType, handle: object) -> bool:
    try:
        return nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    except (nvml.NVMLError, AttributeError):  # the card or the bindings cannot say
        return False


def _is_named(nvml: ModuleType, index: int, handle: object, token: str) -> bool:
    if token.startswith('GPU-'):  # any unique beginning of a UUID will do
        return os.fsdecode(nvml.nvmlDeviceGetUUID(handle)).startswith(token)
    return token == str(index)


def _cards_of_torch(tokens: list[str] | None) -> list[Card]:
    """Where NVML has no answer, as on ROCm or Jetson: the cards' sizes, without what other programs take."""
    import torch

    if not torch.cuda.is_available():
        return []
    cards = []
    for number in range(torch.cuda.device_count()):
        token = tokens[number] if tokens else str(number)
        index = int(token) if token.isdigit() else number
        cards.append(Card(index, token, torch.cuda.get_device_properties(number).total_memory))
    return cards


def allowed_cards(indices: Sequence[int] | None, per_trial: int | None) -> list[Card]:
    """The visible GPUs among `indices`. It is an error if they are fewer than a trial asks for."""
    visible = visible_cards()
    cards = [card for card in visible if indices is None or card.index in indices]
    within = f' within {VISIBLE}={os.environ[VISIBLE]!r}' if VISIBLE in os.environ else ''
    if not visible and (per_trial or indices):
        field, value = ('trial_gpu_number', per_trial) if per_trial else ('training_service.gpu_indices', indices)
        raise WorkerError(
            f'config.{field} is {value}, but no GPU was found on this machine{within}. '
            'To train on the CPU, set config.trial_gpu_number = 0.'
        )
    if indices and not cards:
        raise WorkerError(
            f'config.training_service.gpu_indices is {list(indices)}, but the GPUs{within} are '
            f'{[card.index for card in visible]}, as nvidia-smi numbers them.'
        )
    if len(cards) < (per_trial or 0):
        raise WorkerError(
            f'config.trial_gpu_number is {per_trial}, but the GPUs that this run may use{within} are only '
            f'{[card.index for card in cards]}.'
        )
    return cards


def pinned_to(cards: Sequence[Card]) -> dict[str, str]:
    """The environment of a worker that sees only `cards`."""
    environment = {VISIBLE: ','.join(card.token for card in cards)}
    if any(card.handle is not None for card in cards):
        environment['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'  # NVML's order; by default CUDA puts the fastest first
    if len(cards) > 1:
        environment['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'  # after the usual is_available(), a fork cannot use CUDA
    return environment
