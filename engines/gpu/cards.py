"""This machine's GPUs, as NVML reports them. Asking creates no CUDA context."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...errors import WorkerError

VISIBLE = 'CUDA_VISIBLE_DEVICES'

_PROHIBITED = 2  # NVML's compute modes
_EXCLUSIVE_PROCESS = 3
_MPS_SERVER = 'nvidia-cuda-mps'  # the system may cut `nvidia-cuda-mps-server` to this


@dataclass(frozen=True)
class Usage:
    """What is on a GPU now."""

    used: int = 0
    processes: int = 0
    """How many compute on it, apart from this one and an MPS server."""


@dataclass(frozen=True)
class Card:
    """One GPU, or one MIG instance."""

    index: int
    """Its number in `nvidia-smi`."""
    token: str
    """Its name in `CUDA_VISIBLE_DEVICES`."""
    memory: int
    exclusive: bool = False
    """Whether it admits one process at a time: its compute mode says so, and no MPS server shares it out."""
    handle: object = None
    """NVML's, or `None` for a card that only torch knows."""
    name: str = ''
    capability: tuple[int, int] | None = None
    fault: str | None = None
    """Why NVML says that nothing can run on it."""

    @property
    def kind(self) -> str:
        """What the profiler predicts for: its name if that is a known model, else its compute capability."""
        from ...profiler.cuda.gpus import DEFAULT, find_gpu

        names = [self.name, 'sm_{}{}'.format(*self.capability)] if self.capability else [self.name]
        for name in names:
            with suppress(ValueError):
                known = find_gpu(name)
                if self.capability in (None, known.capability):
                    return name
        return DEFAULT

    def usage(self) -> Usage:
        """A reading. A card that NVML does not know counts as empty, and one that it has lost as full."""
        if self.handle is None:
            return Usage()
        import pynvml

        try:
            used = self.memory - pynvml.nvmlDeviceGetMemoryInfo(self.handle).free
        except pynvml.NVMLError:
            return Usage(self.memory, 1)
        pids = _pids(pynvml, 'nvmlDeviceGetComputeRunningProcesses', self.handle)
        mps_clients = _pids(pynvml, 'nvmlDeviceGetMPSComputeRunningProcesses', self.handle)
        servers = _mps_servers(pynvml, pids - mps_clients)
        return Usage(used, len((pids | mps_clients) - servers - {os.getpid()}))


def _ask(nvml: ModuleType, function: str, argument: object) -> Any:
    """NVML's answer, or `None` if the card, the driver or the bindings have none, as under WSL or in a container."""
    try:
        return getattr(nvml, function)(argument)
    except (nvml.NVMLError, AttributeError):
        return None


def _pids(nvml: ModuleType, function: str, handle: object) -> set[int]:
    return {process.pid for process in _ask(nvml, function, handle) or ()}


def _has_mps_daemon() -> bool:
    """Whether CUDA programs started from here become clients of an MPS server, which starts with the first of them."""
    return os.path.exists(os.path.join(os.environ.get('CUDA_MPS_PIPE_DIRECTORY', '/tmp/nvidia-mps'), 'control'))


def _mps_servers(nvml: ModuleType, pids: set[int]) -> set[int]:
    """Those of a card's processes that only run the work of MPS clients."""
    names = {pid: os.fsdecode(_ask(nvml, 'nvmlSystemGetProcessName', pid) or '') for pid in pids}
    if servers := {pid for pid, name in names.items() if _MPS_SERVER in name}:
        return servers
    is_lone_and_nameless = list(names.values()) == ['']  # a container cannot read the names of the host's processes
    return pids if is_lone_and_nameless and _has_mps_daemon() else set()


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


def _cards_of_nvml(nvml: ModuleType, inherited: list[str] | None) -> list[Card]:
    handles = [_ask(nvml, 'nvmlDeviceGetHandleByIndex', index) for index in range(nvml.nvmlDeviceGetCount())]
    cards: dict[int, Card] = {}
    for token in inherited or map(str, range(len(handles))):
        if token.startswith('MIG-'):
            index = len(cards)
            handle = nvml.nvmlDeviceGetHandleByUUID(token)
        else:
            matches = [index for index, handle in enumerate(handles) if _is_named(nvml, index, handle, token)]
            if len(matches) != 1 or matches[0] in cards:
                break  # CUDA, too, reads the list up to its first bad entry
            index = matches[0]
            handle = handles[index]
        if any(each is None for each in handles):  # CUDA does not count a lost card, so its numbers have shifted
            token = _uuid(nvml, handle) or token
        cards[index] = _read_card(nvml, index, token, handle)
    if cards and not any(card.memory for card in cards.values()):  # as where memory is shared with the CPU
        return _cards_of_torch(inherited)
    return list(cards.values())


def _read_card(nvml: ModuleType, index: int, token: str, handle: object) -> Card:
    memory = None if handle is None else _ask(nvml, 'nvmlDeviceGetMemoryInfo', handle)
    if memory is None:
        return Card(index, token, 0, fault='The driver has lost it, or denies access to it.')
    mode = _ask(nvml, 'nvmlDeviceGetComputeMode', handle)
    pids = _pids(nvml, 'nvmlDeviceGetComputeRunningProcesses', handle)
    exclusive = mode == _EXCLUSIVE_PROCESS and not (_has_mps_daemon() or _mps_servers(nvml, pids))
    name = os.fsdecode(_ask(nvml, 'nvmlDeviceGetName', handle) or '')
    capability = _ask(nvml, 'nvmlDeviceGetCudaComputeCapability', handle)
    fault = 'Its compute mode is Prohibited.' if mode == _PROHIBITED else None
    return Card(index, token, memory.total, exclusive, handle, name, capability, fault)


def _uuid(nvml: ModuleType, handle: object) -> str:
    return '' if handle is None else os.fsdecode(_ask(nvml, 'nvmlDeviceGetUUID', handle) or '')


def _is_named(nvml: ModuleType, index: int, handle: object, token: str) -> bool:
    if token.startswith('GPU-'):  # any unique beginning of a UUID will do
        return _uuid(nvml, handle).startswith(token)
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
        try:
            facts = torch.cuda.get_device_properties(number)
        except RuntimeError as error:  # once Lightning is imported, `is_available` does not try CUDA
            cards.append(Card(index, token, 0, fault=str(error)))
        else:
            cards.append(Card(index, token, facts.total_memory, name=facts.name, capability=(facts.major, facts.minor)))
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
