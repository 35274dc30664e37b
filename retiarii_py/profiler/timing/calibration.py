"""The file in which `retiarii doctor --calibrate` keeps how this machine differs from the shipped constants."""

from __future__ import annotations

import json
import math
import os
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path

from ..._util.files import replacing
from ..cuda.gpus import Gpu
from .constants import RESOURCES, Constants


def calibration_path() -> Path:
    """`$RETIARII_CALIBRATION`, or else `retiarii/calibration.json` in the user's folder for settings."""
    if chosen := os.environ.get('RETIARII_CALIBRATION'):
        return Path(chosen).expanduser()
    return Path(os.environ.get('XDG_CONFIG_HOME') or '~/.config').expanduser() / 'retiarii' / 'calibration.json'


def _key(gpu: Gpu) -> str:
    """A known GPU is the same by any of its names."""
    return gpu.model if gpu.is_exact else f'{gpu.name} with {gpu.multiprocessors} multiprocessors'


def _checksum(constants: Constants) -> int:
    return zlib.crc32(repr(sorted(constants.factors.items())).encode())


def _entries(path: Path) -> dict[str, dict]:
    try:
        entries = json.loads(path.read_text())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise ValueError('it is not a table of GPUs')
    return entries


def _scales(entry: dict, constants: Constants) -> dict[str, float]:
    if entry.get('constants') != _checksum(constants):
        raise ValueError('it was made for the constants of another version')
    scales = {resource: entry.get(resource, 1.0) for resource in RESOURCES}
    if not all(isinstance(scale, int | float) and 0 < scale < math.inf for scale in scales.values()):
        raise ValueError('its factors are not all positive numbers')
    return scales


def load_calibration(gpu: Gpu, constants: Constants) -> dict[str, float]:
    """The saved factor on `constants` for each resource of `gpu`. Empty, with a warning, if the file is unusable."""
    path = calibration_path()
    try:
        entry = _entries(path).get(_key(gpu))
        return {} if entry is None else _scales(entry, constants)
    except (OSError, ValueError) as error:
        warnings.warn(
            f'The calibration in {path} is not used: {error}. Run `retiarii doctor --calibrate`.', stacklevel=2
        )
        return {}


def save_calibration(gpu: Gpu, constants: Constants, scales: Mapping[str, float]) -> None:
    """Keep `scales` for `gpu`, beside those of other GPUs. A file that is not JSON is replaced."""
    path = calibration_path()
    try:
        entries = _entries(path)
    except ValueError:
        entries = {}
    entries[_key(gpu)] = {**scales, 'constants': _checksum(constants)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(entries, indent=2) + '\n')
