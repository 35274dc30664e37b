"""Stands in for `pynvml` on machines without a GPU."""

from dataclasses import dataclass, field
from types import SimpleNamespace

GiB = 1024**3
NVML_COMPUTEMODE_PROHIBITED = 2
NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3


class NVMLError(Exception):
    pass


@dataclass
class Card:
    gib: float
    used_gib: float = 0
    pids: list = field(default_factory=list)
    uuid: str = 'GPU-unnamed'
    mode: int = 0
    lost: bool = False
    name: str = 'NVIDIA L40S'
    capability: tuple = (8, 9)
    mps_clients: list = field(default_factory=list)


cards = []
process_names = {}


def nvmlInit():
    if not cards:
        raise NVMLError('Driver Not Loaded')


def nvmlDeviceGetCount():
    return len(cards)


def nvmlDeviceGetHandleByIndex(index):
    if cards[index].lost:
        raise NVMLError('GPU is lost')
    return cards[index]


def nvmlDeviceGetHandleByUUID(uuid):
    return next(card for card in cards if card.uuid == uuid)


def nvmlDeviceGetUUID(card):
    return card.uuid


def nvmlDeviceGetComputeMode(card):
    return card.mode


def nvmlDeviceGetMemoryInfo(card):
    if card.lost:
        raise NVMLError('GPU is lost')
    total, used = int(card.gib * GiB), int(card.used_gib * GiB)
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetComputeRunningProcesses(card):
    return [SimpleNamespace(pid=pid) for pid in card.pids]


def nvmlDeviceGetMPSComputeRunningProcesses(card):
    return [SimpleNamespace(pid=pid) for pid in card.mps_clients]


def nvmlDeviceGetName(card):
    return card.name


def nvmlDeviceGetCudaComputeCapability(card):
    return card.capability


def nvmlSystemGetDriverVersion():
    return '550.54.15'


def nvmlSystemGetProcessName(pid):
    if pid not in process_names:
        raise NVMLError('Not Found')
    return process_names[pid]
