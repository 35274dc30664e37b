"""Stands in for `pynvml` on machines without a GPU."""

from dataclasses import dataclass, field
from types import SimpleNamespace

GiB = 1024**3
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


cards = []


def nvmlInit():
    if not cards:
        raise NVMLError('Driver Not Loaded')


def nvmlDeviceGetCount():
    return len(cards)


def nvmlDeviceGetHandleByIndex(index):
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
