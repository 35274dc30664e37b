"""The doctor's checks of what is installed, and of the folder for runs."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import torch

from ... import __version__
from ...profiler import is_compatible_with_meta
from ...store.causes import fault_of_folder
from ...store.lock import is_live
from ...store.schema import STORE_FILE
from ...units import format_bytes
from .findings import Finding

_PACKAGES = ('numpy', 'pytorch-lightning', 'lightning', 'optuna', 'cloudpickle', 'nvidia-ml-py', 'ray', 'nni')
_LITTLE_DISK_BYTES = 1024**3


def check_versions() -> Iterator[Finding]:
    """What is installed, and whether the profiler works with this torch."""
    system = {'retiarii-py': __version__, 'Python': platform.python_version(), 'on': platform.platform()}
    yield _listing(system)
    yield _listing({'torch': torch.__version__, 'built for CUDA': torch.version.cuda, 'ROCm': torch.version.hip})
    yield _listing({name: _version_of(name) for name in _PACKAGES})
    if not is_compatible_with_meta():
        yield Finding('problem', f'The profiler does not work with torch {torch.__version__}.')


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _listing(versions: Mapping[str, str | None]) -> Finding:
    return Finding('ok', ', '.join(f'{name} {version}' for name, version in versions.items() if version), {**versions})


def nearest_folder(directory: Path) -> Path:
    """`directory`, or else the nearest of its parents that exists. The doctor leaves no new folder behind."""
    directory = directory.absolute()
    return next(path for path in (directory, *directory.parents) if path.exists())


def check_folder(directory: Path) -> Iterator[Finding]:
    """Whether runs can be written and locked there, and which of them have a driver now."""
    folder = nearest_folder(directory)
    if not folder.is_dir():
        yield Finding('problem', f'{folder} is not a folder.')
        return
    if fault := fault_of_folder(folder):
        yield Finding('problem', fault)
        return
    free = shutil.disk_usage(folder).free
    text = f'{directory.absolute()} is writable and has file locks, with {format_bytes(free)} free.'
    yield Finding('ok' if free >= _LITTLE_DISK_BYTES else 'warning', text, {'free_bytes': free})
    for store in sorted([*directory.glob(STORE_FILE), *directory.glob(f'*/{STORE_FILE}')]):
        if is_live(store.parent):
            yield Finding('ok', f'A search is running in {store.parent}, and holds its lock.')
