"""A run's config on disk, so that `resume(directory)` needs no other."""

from __future__ import annotations

import operator
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

from .._util.files import replacing
from ..cost.limits import Limits
from ..cost.measures import class_names
from ..engines.workers.payload import pack, unpack
from ..errors import StoreError, WorkerError
from ..store.store import Store
from .config import RetiariiExeConfig, parse_gpu_indices

_OBJECTS_FILE = 'config.pickle'
_OBJECTS = ('profiler', 'cost_filter', 'early_stopping', 'measures')


def _plain(value: Any) -> bool | int | float | str | None:
    """A field as JSON. An object is stored by the name of its class."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if hasattr(value, '__index__'):
        return operator.index(value)
    return float(value) if hasattr(value, '__float__') else type(value).__name__


def described(config: RetiariiExeConfig) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The fields that were set, as JSON, and the file for those that are objects, which only `saved_config` reads."""
    service: dict[str, object] = {name: _plain(value) for name, value in vars(config.training_service).items()}
    if (indices := config.training_service.gpu_indices) is not None:
        service['gpu_indices'] = parse_gpu_indices(indices)
    plain: dict[str, object] = {name: _plain(value) for name, value in vars(config).items()}
    limits = Limits.parse(config.limits)
    plain['limits'] = {name: [limits.lower.get(name), limits.upper.get(name)] for name in sorted(limits.names)}
    plain['measures'] = class_names(config.measures)
    files = {}
    if objects := {name: getattr(config, name) for name in _OBJECTS if plain.get(name)}:
        with suppress(WorkerError):  # then a resume asks for the config
            files[_OBJECTS_FILE] = pack(objects)
    return {**plain, 'training_service': service}, files


def save_config(store: Store, config: RetiariiExeConfig) -> None:
    """Replace the config of a run, durably."""
    plain, files = described(config)
    file = store.directory / _OBJECTS_FILE
    try:
        with replacing(file) as partial:
            partial.write_bytes(files[_OBJECTS_FILE])
    except (KeyError, OSError):  # there are no objects, or no room for them: the old ones must not come back
        file.unlink(missing_ok=True)
    store.set('config', plain)
    store.commit()


def saved_config(store: Store) -> RetiariiExeConfig:
    """The config that the run last had."""
    plain = store.get('config', {})
    config = RetiariiExeConfig()
    vars(config.training_service).update(plain.pop('training_service', {}))
    vars(config).update(plain)
    if needed := [name for name in _OBJECTS if plain.get(name)]:
        try:
            vars(config).update(unpack((store.directory / _OBJECTS_FILE).read_bytes(), publish=False))
        except Exception as error:
            raise StoreError(
                f'The {" and ".join(needed)} of {store.directory} cannot be restored ({error}). '
                'Pass the config: resume(directory, config).'
            ) from error
    return config
