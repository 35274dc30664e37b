"""Running a script as `python` would, with settings from the command line added to its searches."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import spawn
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import StoreError
from ..experiment import RetiariiExeConfig, RetiariiExperiment
from ..experiment.config import copy_of
from ..experiment.saved_config import saved_config
from ..store.store import Store
from . import experiment as old
from .importer import install_for
from .nas_version import NasVersion

if TYPE_CHECKING:
    from ..profiler import MemoryProfiler


@dataclass
class ScriptOptions:
    """What the command line adds to a script. `resume` applies to its first search, and the rest to all."""

    profiler: MemoryProfiler | None = None
    memory_limit: int | None = None
    resume: Path | None = None

    def applied_to(self, config: RetiariiExeConfig) -> RetiariiExeConfig:
        """A copy of `config` with these settings. A resumed run keeps those that it was given before."""
        config = copy_of(config)
        earlier = RetiariiExeConfig()
        if self.resume:
            with Store(self.resume) as store:
                earlier = saved_config(store)
        config.profiler = self.profiler or config.profiler or earlier.profiler
        config.memory_limit = self.memory_limit or config.memory_limit or earlier.memory_limit
        return config


class _Installer:
    """Installs NNI's names in each process that `multiprocessing` spawns, before that imports the script again."""

    def __init__(self, nas: NasVersion) -> None:
        self._nas = nas

    def attach(self) -> None:
        """Go along with the data that a spawned process unpickles first."""
        plain_data = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**plain_data(name), 'retiarii_py': self}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        install_for([], self._nas)
        self.attach()


def run_script(
    path: str,
    arguments: Sequence[str],
    options: ScriptOptions,
    nas: NasVersion | None = None,
    module: str | None = None,
) -> int:
    """Give this process over to the script, and return its exit code.

    `nas` is as for `install`. With `module`, the script runs under that name, as with `python -m`.
    """
    plain_run = RetiariiExperiment.run
    searches = 0

    def run(
        self: RetiariiExperiment, config: RetiariiExeConfig | None = None, port: int | None = None, debug: bool = False
    ) -> None:
        nonlocal searches
        searches += 1
        if config is None or isinstance(config, RetiariiExeConfig):  # anything else gets `run`'s own error
            config = options.applied_to(config or RetiariiExeConfig())
            if options.memory_limit and config.profiler is None and not self.evaluator.knows_its_step:
                from ..profiler import RunProfiler

                config.profiler = RunProfiler()
        directory = options.resume
        options.resume = None
        if directory:
            self.resume(directory, config, port)
        else:
            plain_run(self, config, port, debug)

    has_options = any(vars(options).values())
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(path)))
    try:
        _Installer(install_for([Path(path).resolve()], nas)).attach()
    except ImportError as error:
        sys.exit(f'retiarii: {error}')
    old.RetiariiExperiment.spells_as_nni = True
    RetiariiExperiment.run = run  # type: ignore[method-assign]  # for good: threads and exit hooks may search too
    try:
        if module:
            runpy.run_module(module, run_name='__main__', alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(path), run_name='__main__')
    except StoreError:
        raise
    except Exception as error:
        _print_traceback(error)
        return 1
    if has_options and not searches:
        print(f'retiarii: {path} ran no RetiariiExperiment, so the options had no effect.', file=sys.stderr)
    return 0


def _print_traceback(error: Exception) -> None:
    """Print it from the script's own frame, as Python would have."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get('__name__') in (__name__, 'runpy'):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
