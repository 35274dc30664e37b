"""What a run records about its own origin, and whether a later search is the same one."""

from __future__ import annotations

import inspect
import itertools
import json
import platform
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from .._util.frames import is_installed
from ..errors import SampleError, SpaceError
from ..mutators import SearchSpace
from ..mutators.sources import WrappedClass
from ..space.blueprint import essential_conditions
from ..space.values import is_plain, to_json
from ..store.store import Store
from ..strategy import Strategy
from ..trial import Trial
from .changes import differences, recipe_of
from .config import RetiariiExeConfig

_PACKAGES = ('torch', 'numpy', 'torchvision', 'pytorch_lightning', 'lightning', 'transformers', 'optuna', 'ray')
_SHAPES_SHOWN = 5
_COMPARED = {
    'kind': 'kind',
    'candidates': 'candidates',
    'range': 'range',
    'n_chosen': 'n_chosen',
    'types': 'layers',
    'when': 'conditions',
}


def new_directory(config: RetiariiExeConfig, space: SearchSpace) -> Path:
    """`config.run_directory`, or else a name that no other run has."""
    if config.run_directory is not None:
        return Path(config.run_directory).expanduser().absolute()
    name = re.sub(r'[^\w.-]+', '-', config.experiment_name or space.source.cls.__name__).strip('.-')[:60] or 'run'
    parent = Path(config.experiment_working_directory).expanduser().absolute()
    return parent / f'{name}-{time.strftime("%Y%m%d-%H%M%S")}-{secrets.token_hex(3)}'


def origin(config: RetiariiExeConfig, space: SearchSpace, strategy: Strategy) -> dict[str, Any]:
    """The facts that a new store starts with."""
    seed = next((each for each in (config.seed, strategy.seed) if each is not None), secrets.randbelow(2**31))
    loaded = {name: str(getattr(sys.modules[name], '__version__', '')) for name in _PACKAGES if name in sys.modules}
    return {
        'name': config.experiment_name or space.source.cls.__name__,
        'created': time.time(),
        'seed': int(seed),
        'optimize_mode': strategy.optimize_mode,
        'strategy': type(strategy).__name__,
        'model': {'class': space.source.cls.__name__, 'arguments': _arguments(space), 'complete': _is_complete(space)},
        'space': space.describe(),
        'shapes': space.source.blueprint.shapes,
        'recipe': recipe_of(space),
        'versions': {'python': platform.python_version(), 'retiarii_py': __version__, **loaded},
        'git': _git_state(),
    }


def _arguments(space: SearchSpace) -> dict[str, Any]:
    return {name: to_json(value) for name, value in space.source.kwargs.items() if is_plain(value)}


def _is_complete(space: SearchSpace) -> bool:
    """Whether the class and its plain arguments are all that it takes to build a candidate."""
    source = space.source
    if space.mutators or type(source) is not WrappedClass:  # the others are not built by `fixed_arch` alone
        return False
    return not source._blueprints.args and all(map(is_plain, source.kwargs.values()))


def _git_state() -> dict[str, Any] | None:
    """The commit of the user's script, or else of the working directory, and whether tracked files differ from it."""
    script = getattr(sys.modules.get('__main__'), '__file__', None)
    folders = [Path(script).parent] if script and not is_installed(script) else []
    command = ['git', '--no-optional-locks', 'status', '--porcelain=v2', '--branch', '--untracked-files=no']
    for folder in (*folders, Path()):
        try:
            status = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, stdin=subprocess.DEVNULL)
        except (OSError, subprocess.TimeoutExpired):
            continue
        if commit := re.search(rb'^# branch\.oid ([0-9a-f]+)$', status.stdout, re.MULTILINE):
            return {'commit': commit[1].decode(), 'dirty': bool(re.search(rb'^[12u] ', status.stdout, re.MULTILINE))}
    return None


def check_same_search(store: Store, trials: list[Trial], space: SearchSpace, strategy: Strategy) -> None:
    """Refuse to continue a run whose results would mean something else now."""
    changes = (
        [*_differences(store, space), *_changed_arguments(store, space)]
        or list(itertools.islice(_changed_shapes(store, space), _SHAPES_SHOWN))
        or list(_lost_candidates(trials, space))
    )
    if changes:
        listed = ''.join(f'\n  {difference}' for difference in changes)
        raise SpaceError(f'{store.directory} cannot be resumed with a different space:{listed}')
    stored = store.get('optimize_mode')
    if stored != strategy.optimize_mode and strategy._has_direction:
        raise ValueError(
            f'{store.directory} was run to {stored} its metric, but the strategy has '
            f'optimize_mode={strategy.optimize_mode!r}. Give the strategy optimize_mode={stored!r}.'
        )


def note_changes(store: Store, trials: list[Trial], space: SearchSpace) -> str | None:
    """Store how the evaluator and the code differ from those that the run last had. Returns a warning, if they do."""
    now = recipe_of(space)
    found = differences(store.get('recipe', now), now)
    store.set('recipe', now)
    results = [trial.id for trial in trials if trial.metric is not None]
    if not (found and results):
        return None
    store.set('changes', [*store.get('changes', []), {'after_trial': results[-1], 'differences': found}])
    listed = ''.join(f'\n  {difference}' for difference in found)
    return (
        f'The evaluator or the code has changed since trial {results[-1]}. New results will be ranked with the earlier '
        f'ones, although they may not be comparable:{listed}'
    )


def _differences(store: Store, space: SearchSpace) -> Iterator[str]:
    before = store.get('space')
    now = json.loads(json.dumps(space.describe()))
    for label in {**before, **now}:
        if label not in now:
            yield f'{label!r} is gone; it took {before[label]["candidates"]}'
        elif label not in before:
            yield f'{label!r} is new; it takes {now[label]["candidates"]}'
        else:
            yield from _first_difference(label, before[label], now[label])


def _first_difference(label: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, noun in _COMPARED.items():
        is_same = before.get(key) == now.get(key)
        if key == 'when':  # the first release also stored conditions that others imply
            is_same = essential_conditions(before.get(key)) == essential_conditions(now.get(key))
        if not is_same:
            yield f'{label!r} had the {noun} {before.get(key)} and now has {now.get(key)}'
            return


def _changed_arguments(store: Store, space: SearchSpace) -> Iterator[str]:
    cls = space.source.cls
    parameters = inspect.signature(cls if inspect.isfunction(cls) else cls.__init__).parameters.values()
    defaults = {each.name: to_json(each.default) for each in parameters if is_plain(each.default)}
    before = defaults | store.get('model')['arguments']
    now = defaults | _arguments(space)
    for name, value in before.items():
        if is_plain(space.source.kwargs.get(name)) and now.get(name, value) != value:
            yield f'the argument {name} was {value!r} and is now {now[name]!r}'


def _changed_shapes(store: Store, space: SearchSpace) -> Iterator[str]:
    """An edit to a layer, such as another kernel size, leaves the choices as they were."""
    now = space.source.blueprint.shapes
    before = store.get('shapes', now)
    for name in {**before, **now}:
        if name not in now or name not in before:
            yield f'the parameter {name} is {"new" if name in now else "gone"}'
        elif before[name] != now[name]:
            yield f'the parameter {name} had the shape {before[name]} and now has {now[name]}'


def _lost_candidates(trials: list[Trial], space: SearchSpace) -> Iterator[str]:
    """A change inside a branch of a `ModelParameterChoice` or of a mutator shows only in the trials that took it."""
    if space.mutators or any(decision.kind == 'parameter' for decision in space.decisions.values()):
        for trial in trials:
            try:
                space.mutate(trial.sample)
            except SampleError as error:
                yield f'trial {trial.id} is no longer a candidate: {error}'
                return
