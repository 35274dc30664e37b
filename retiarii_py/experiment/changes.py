"""What a run's results depend on beside the space: the evaluator's settings and the user's code.

A change in these does not stop a resume, since it may be the fix that the resume is for. It is shown and stored.
"""

from __future__ import annotations

import ast
import dataclasses
import difflib
import hashlib
import inspect
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TypedDict

from ..mutators import SearchSpace
from ..space.expressions import ValueChoiceX

_DEPTH = 4
_MOST_ITEMS = 100  # a longer container is data, and only its length is compared
_LINES_SHOWN = 12
_SECRET = re.compile(r'(token|secret|password|key)\W*$', re.IGNORECASE)


class Recipe(TypedDict):
    """How a run's candidates are trained, as text by name."""

    settings: dict[str, str]
    sources: dict[str, str]


def recipe_of(space: SearchSpace) -> Recipe:
    """The evaluator's arguments, and the user's functions that the model and the evaluator reach."""
    reader = _RecipeReader()
    reader.read('the evaluator', type(space.evaluator), _DEPTH)
    for name, value in space.evaluator.trace_kwargs.items():
        reader.read(name, value, _DEPTH)
    reader.read_code(space.source.cls)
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
        self.recipe = Recipe(settings={}, sources={})
        self._seen: set[int] = set()

    def read(self, name: str, value: object, depth: int) -> None:
        """Note a setting, or the settings and the code inside it."""
        if isinstance(value, ValueChoiceX):  # part of the space
            return
        parts = dict(_parts(name, value)) if depth else {}
        if not parts or not isinstance(value, Mapping | list | tuple):
            self.recipe['settings'][name] = _text(name, value)
        for part_name, part in parts.items():
            self.read(part_name, part, depth - 1)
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
            self.recipe['sources'].setdefault(function.__qualname__, source)
        names = sorted(set(_names(function.__code__)))
        for name in names:
            value = function.__globals__.get(name)
            if name.isupper() and isinstance(value, int | float):  # a constant, such as EPOCHS
                self.recipe['settings'][name] = repr(value)
            elif isinstance(value, Namespace | SimpleNamespace):  # the script's arguments, as far as they are read here
                for field in (field for field in names if field in vars(value)):
                    self.read(f'{name}.{field}', vars(value)[field], depth=1)
            elif isinstance(value, ModuleType) and _is_users(value.__name__):
                for member in names:
                    self.read_code(vars(value).get(member))
            else:
                self.read_code(value)


def _parts(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The named settings inside `value`."""
    if isinstance(value, list | tuple | Mapping):
        if len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f'{name}[{key!r}]', item) for key, item in items if isinstance(key, str | int))
        return
    fields: Mapping[str, object] = {}
    if isinstance(value, partial):
        fields = {'func': value.func, 'args': value.args, **value.keywords}
    elif not isinstance(value, type) and hasattr(value, '__dict__'):
        is_record = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)
        fields = vars(value) if is_record else vars(value).get('trace_kwargs', {})
    yield from ((f'{name}.{field}', item) for field, item in fields.items())


def _text(name: str, value: object) -> str:
    if isinstance(value, str) and _SECRET.search(name):  # runs and reports get shared
        return f'a secret with the digest {hashlib.sha256(value.encode()).hexdigest()[:4]}'
    if value is None or isinstance(value, int | float | str | PurePath):
        return repr(value)[:200]
    if isinstance(value, type | FunctionType | MethodType):
        return value.__name__
    if isinstance(value, list | tuple | Mapping):
        return f'a {type(value).__name__} of {len(value)}'
    return f'a {type(value).__name__}'


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` and the functions inside it name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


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
    return (
        bool(file) and package != 'retiarii_py' and package not in sys.stdlib_module_names and '-packages' not in file
    )
