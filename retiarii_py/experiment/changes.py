"""What a run's results depend on beside the space: the evaluator's settings and the user's code.

A change in these does not stop a resume, since it may be the fix that the resume is for. It is shown and stored.
"""

from __future__ import annotations

import ast
import dataclasses
import difflib
import dis
import hashlib
import inspect
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Literal, TypeAlias, TypedDict

from .._util.bytecode import closure_of, instructions_in
from .._util.frames import is_installed
from ..mutators import SearchSpace
from ..space.expressions import ValueChoiceX

_DEPTH = 4
_MOST_ITEMS = 100  # a longer container is data, and only its length is compared
_LINES_SHOWN = 12
_SECRET = re.compile(r'(token|secret|password|key)\W*$', re.IGNORECASE)
_WORD = re.compile(r'[\w.+-]{1,30}')  # such as 'cifar100'. Other text in the code tends to be a path or an address

_Section: TypeAlias = Literal['settings', 'constants']


class Recipe(TypedDict):
    """How a run's candidates are trained, as text by name."""

    settings: dict[str, str]
    """The evaluator's arguments."""
    sources: dict[str, str]
    constants: dict[str, str]
    """What those functions read from outside: globals, a config's entries, enclosing variables and defaults."""


def recipe_of(space: SearchSpace) -> Recipe:
    """The evaluator's arguments, and the user's functions that the model and the evaluator reach."""
    reader = _RecipeReader()
    reader.read('the evaluator', type(space.evaluator), _DEPTH)
    for name, value in space.evaluator.trace_kwargs.items():
        reader.read(name, value, _DEPTH)
    reader.read_code(space.source.cls)
    for name in reader.variables:
        reader.recipe['constants'].pop(name, None)
    return reader.recipe


def differences(before: Recipe, now: Recipe, of_model: bool = True) -> list[str]:
    """A sentence for each setting that has changed, and the changed lines of each function.

    Without `of_model` it passes over constructors, which differ between two spaces as a matter of course.
    """
    found = []
    for name in before['settings'] | now['settings']:
        old, new = before['settings'].get(name, 'not set'), now['settings'].get(name, 'not set')
        if old != new:
            found.append(f'{name} was {old} and is now {new}')
    for name, old in before['constants'].items():
        new = now['constants'].get(name, old)
        if old != new:
            found.append(f'{name} was {old} and is now {new}')
    for name, old in before['sources'].items():
        new = now['sources'].get(name, old)  # one that is no longer called shows in its caller
        if old != new and (of_model or not name.endswith('.__init__')):
            diff = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0))[2:]
            lines = [line for line in diff if not line.startswith('@@')]
            shown = lines if len(lines) <= _LINES_SHOWN else [*lines[:_LINES_SHOWN], '...']
            found.append('\n    '.join([f'the source of {name} has changed:', *shown]))
    return found


class _RecipeReader:
    def __init__(self) -> None:
        self.recipe = Recipe(settings={}, sources={}, constants={})
        self.variables: set[str] = set()
        """The outer names that the code assigns to, which are therefore no constants."""
        self._seen: set[int] = set()

    def read(self, name: str, value: object, depth: int, into: _Section = 'settings') -> None:
        """Note a setting, or the settings and the code inside it."""
        if isinstance(value, ValueChoiceX):  # part of the space
            return
        parts = dict(_parts(name, value)) if depth else {}
        if not parts or not isinstance(value, Mapping | list | tuple):
            self.recipe[into][name] = _text(name, value)
        for part_name, part in parts.items():
            self.read(part_name, part, depth - 1, into)
        self.read_code(value if isinstance(value, type | FunctionType | MethodType) else type(value))

    def read_code(self, value: object) -> None:
        """Note the source of a function or class of the user's, and of those that it names."""
        if isinstance(value, MethodType | staticmethod | classmethod):
            value = value.__func__
        if not callable(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, type):
            for cls in value.__mro__:
                for member in vars(cls).values() if _is_users(cls.__module__) else ():
                    self.read_code(member)
            return
        self.read_code(inspect.getattr_static(value, '__wrapped__', None))
        if isinstance(value, FunctionType) and _is_users(value.__globals__.get('__name__')):
            self._read_function(value)

    def _read_function(self, function: FunctionType) -> None:
        if source := _source(function):
            name = function.__qualname__
            while name in self.recipe['sources']:  # a namesake in another module, or one more lambda
                name = f'another {name}'
            self.recipe['sources'][name] = source
        instructions = instructions_in(function.__code__)
        self.variables.update(each.argval for each in instructions if each.opname == 'STORE_GLOBAL')
        words = sorted({each.argval for each in instructions if isinstance(each.argval, str)})
        for name, value in _outer_values(function, instructions):
            self._read_constant(name, value)
            self._read_entries(name, value, words)

    def _read_constant(self, name: str, value: object) -> None:
        is_word = isinstance(value, str) and _WORD.fullmatch(value)
        is_row = isinstance(value, tuple) and all(isinstance(item, Number) for item in value)
        if isinstance(value, Number | Enum) or is_word or is_row:
            self.read(name, value, depth=1, into='constants')
        else:
            self.read_code(value)

    def _read_entries(self, name: str, config: object, words: list[str]) -> None:
        """Note those entries of a dict, an object, a class or a module that a function with these `words` may read."""
        if isinstance(config, dict):
            for key in filter(config.__contains__, words):
                self._read_constant(f'{name}[{key!r}]', config[key])
                if isinstance(config[key], dict):
                    self._read_entries(f'{name}[{key!r}]', config[key], [word for word in words if word != key])
        elif isinstance(config, Namespace | SimpleNamespace):  # the script's arguments, which are all settings
            for field in filter(vars(config).__contains__, words):
                self.read(f'{name}.{field}', vars(config)[field], depth=1, into='constants')
        elif _is_users(_home_of(config)):
            for field in words:
                self._read_constant(f'{name}.{field}', inspect.getattr_static(config, field, None))


def _outer_values(function: FunctionType, instructions: list[dis.Instruction]) -> Iterator[tuple[str, object]]:
    """What `function` reads beside its arguments, by name."""
    for name in sorted({each.argval for each in instructions if each.opname in ('LOAD_GLOBAL', 'LOAD_NAME')}):
        if not name.startswith('__'):
            yield name, function.__globals__.get(name)
    assigned = {each.argval for each in instructions if each.opname == 'STORE_DEREF'}
    for name, value in closure_of(function).items():
        if name not in assigned and name != '__class__':
            yield name, value
    if function.__name__ != '__init__':  # a model's arguments are part of the space
        code = function.__code__
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            yield f"{function.__qualname__}'s default {name}", value


def _home_of(value: object) -> str:
    """The name of a module, or of the one that defines a class or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, type) else type(value)).__module__


def _parts(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The named settings inside `value`."""
    if isinstance(value, list | tuple | Mapping):
        if len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f'{name}[{key!r}]', item) for key, item in items if isinstance(key, str | int))
        return
    yield from ((f'{name}.{field}', item) for field, item in _fields(value).items())


def _fields(value: object) -> Mapping[str, object]:
    """The attributes that say how an object was set up."""
    from torch.utils.data import DataLoader

    if isinstance(value, partial):
        return {'func': value.func, 'args': value.args, **value.keywords}
    if isinstance(value, type | Enum) or not hasattr(value, '__dict__'):
        return {}
    attributes = vars(value)
    if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        return attributes
    if 'trace_kwargs' in attributes:
        return attributes['trace_kwargs']
    if isinstance(value, DataLoader):
        return {'batch_size': value.batch_size, 'dataset': value.dataset}
    if _is_users(type(value).__module__):  # a config or a data set, whose other attributes may be state
        attributes = {**vars(type(value)), **attributes}
        return {field: item for field, item in attributes.items() if isinstance(item, Number | str) and field[0] != '_'}
    return {}


def _text(name: str, value: object) -> str:
    import numpy
    import torch

    if isinstance(value, str) and _SECRET.search(name):  # runs and reports get shared
        return f'a secret with the digest {hashlib.sha256(value.encode()).hexdigest()[:4]}'
    if value is None or isinstance(value, Number | str | PurePath | Enum | range | torch.dtype):
        return repr(value)[:200]
    if isinstance(value, numpy.ndarray) or (type(value) is torch.Tensor and not value.is_nested):
        return f'an array of shape {tuple(value.shape)}'
    if isinstance(value, type | FunctionType | MethodType):
        return value.__name__
    if isinstance(value, list | tuple | Mapping):
        return f'a {type(value).__name__} of {len(value)}'
    return f'a {type(value).__name__}'


def _source(function: FunctionType) -> str | None:
    """Its source without comments and layout, if it has any."""
    try:
        source = textwrap.dedent(inspect.getsource(function.__code__))
    except (OSError, SyntaxError):
        return None
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:  # a lambda in the middle of a statement
        return source.strip()


def _is_users(module_name: str | None) -> bool:
    """Whether a module is neither installed nor ours."""
    package = (module_name or '').partition('.')[0]
    if package == '__main__':
        return True
    file = getattr(sys.modules.get(module_name or ''), '__file__', None) or ''
    return bool(file) and package != 'retiarii_py' and not is_installed(file)
