"""State that is borrowed and put back: random generators, attributes, and what modules hold."""

from __future__ import annotations

import dataclasses
import functools
import gc
import itertools
import operator
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .frames import is_installed
from .reach import in_library, reachable_code

if TYPE_CHECKING:
    from torch import nn

Patch: TypeAlias = tuple[object, str, object]
"""An owner, the name of its attribute, and a value for it."""

_Container: TypeAlias = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

_CONTAINER_TYPES = (dict, list, set, deque)
_COMMON_CONTAINERS = {dict, OrderedDict, list, set}
_COMMON_VALUES = {type(None), bool, int, float, str, type}
_DEPTH = 4  # how far into an attribute changes are looked for
_BUDGET = 256  # and among about how many items of nested containers
_LARGEST_ARRAY = 1 << 16  # in bytes
_ABSENT = object()


class RandomState:
    """The global CPU generators of Python, NumPy and torch, at one moment."""

    def __init__(self) -> None:
        import torch

        self._python = random.getstate()
        self._torch = torch.get_rng_state()
        numpy_random = sys.modules.get('numpy.random')  # until it is imported, nothing has drawn from it
        self._numpy = numpy_random.get_state(legacy=False) if numpy_random else None

    def restore(self) -> None:
        """Put the generators back where they were."""
        import torch

        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._numpy is not None:
            sys.modules['numpy.random'].set_state(self._numpy)


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Put the global CPU generators of Python, NumPy and torch back afterwards."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def python_draws() -> tuple[object, ...]:
    """Something that changes whenever Python's or NumPy's global generator is drawn from."""
    numpy_random = sys.modules.get('numpy.random')
    numpy_state = numpy_random.get_state(legacy=False) if numpy_random else None
    return random.getstate(), pickle.dumps(numpy_state)  # arrays do not compare with `==`, but their bytes do


@contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector would free tensors at moments that vary from run to run. It is also slow."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set attributes for the length of the block. One that its owner only inherited is inherited again afterwards."""
    with ExitStack() as undo:
        for owner, name, value in patches:
            own = getattr(owner, '__dict__', {})
            was_own = name in own
            original = own[name] if was_own else getattr(owner, name, _ABSENT)  # `getattr` would unwrap a staticmethod
            setattr(owner, name, value)
            # A slot, a property or a module's layer is in no `__dict__`, before or after, and has to be set back.
            if original is _ABSENT or (not was_own and name in own):
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, original)
        yield


class _Cursor(NamedTuple):
    """Reads and sets the hidden state of an object, such as a random generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class ModuleState:
    """What some modules hold at one moment.

    That is their classes and attributes, the contents of the containers, small arrays and plain objects among those,
    and the state of each random generator that they hold or that their code names, other than torch's default ones.
    Tensors are not copied: it notes which ones the modules hold, not what is in them.

    Args:
        modules: Each counts by itself, without its children.
        arguments: Further values in which to look for generators.
    """

    def __init__(self, modules: Iterable[nn.Module], arguments: object = None) -> None:
        self._classes = [(module, type(module)) for module in modules]
        self._filled: list[tuple[nn.Module, _Container, _Container]] = []
        self._empty: list[tuple[nn.Module, list[_Container]]] = []  # most are, and these need no copy
        self._cursors: list[tuple[nn.Module, _Cursor, Any]] = []
        self._unreadable: list[nn.Module] = []
        self._seen: set[int] = set()
        self._code: dict[object, None] = {}  # the classes and functions that the walk has met
        for module, cls in self._classes:
            self._code[cls] = None
            self._filled.append((module, vars(module), dict(vars(module))))
            self._visit(module, vars(module).values(), _DEPTH, _BUDGET, held=True)
        classes = tuple(each for each in self._code if isinstance(each, type))
        self.code = reachable_code(classes, tuple(each for each in self._code if isinstance(each, FunctionType)))
        """What the modules can run of the user's code."""
        for module, _ in self._classes[:1]:
            self._visit(module, [arguments, *self.code.outside_values()], _DEPTH, _BUDGET, held=False)

    def _visit(self, module: nn.Module, items: Iterable[Any], depth: int, budget: int, held: bool) -> None:
        """Notes `items` and what is in them. Of those that `module` does not hold, only generators count."""
        empty = []
        for item in items:
            cls: type = type(item)  # every attribute of every module comes by here, and `isinstance` is slow to say no
            if cls in _COMMON_VALUES:
                continue
            if cls in _COMMON_CONTAINERS and not item:
                empty.append(item)
            elif cls is tuple and len(item) <= budget and _COMMON_VALUES.issuperset(map(type, item)):
                continue  # such as a kernel size
            elif (kind := _kind_of(cls)) and id(item) not in self._seen:
                self._seen.add(id(item))
                self._note(module, item, kind, depth, budget, held)
        if held and empty:
            self._empty.append((module, empty))

    def _note(self, module: nn.Module, item: Any, kind: str, depth: int, budget: int, held: bool) -> None:
        parts: Any = ()
        if kind == 'container':
            parts = item
        elif kind == 'object':
            self._code[type(item)] = None
            parts = getattr(item, '__dict__', ())
        elif kind == 'function' and not _is_ours(item.__module__):
            self._code[item] = None
        elif kind == 'method':
            parts = (item.__self__,)
        elif kind == 'partial':
            parts = (item.func, *item.args, *item.keywords.values())
        elif kind == 'unreadable':
            self._unreadable.append(module)
        elif kind == 'generator' or (kind == 'array' and held):
            cursor = _cursor_of(item)
            if cursor:
                self._cursors.append((module, cursor, cursor.get()))
        if held and isinstance(parts, _CONTAINER_TYPES):
            self._filled.append((module, parts, _copy(parts)))
        if depth and 0 < len(parts) <= budget:
            self._visit(module, list(_items(parts)), depth - 1, max(budget // len(parts), 8), held)

    def containers(self) -> Iterator[_Container]:
        """The containers that were noted with something in them, the modules' own tables included."""
        return (now for _, now, then in self._filled if len(then) <= _BUDGET)

    def changed(self) -> Iterator[nn.Module]:
        """The modules that now hold something else, or may have drawn from an iterator. One may come more than once."""
        yield from (module for module, now, then in self._filled if not _same(now, then))
        yield from (module for module, containers in self._empty if any(containers))
        yield from (module for module, cursor, then in self._cursors if _comparable(cursor.get()) != _comparable(then))
        yield from self._unreadable

    def restore(self) -> None:
        """Put everything back. A container that is unchanged is not written to, since other threads may be reading."""
        self._rewind()

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Within the block everything is as it was. Afterwards it is as before the block."""
        present = self._rewind()
        try:
            yield
        finally:
            self._rewind()
            for undo in reversed(present):
                undo()

    def _rewind(self) -> list[Callable[[], object]]:
        """Puts everything back, and returns the calls that would undo that."""
        undo: list[Callable[[], object]] = []
        for _, now, then in self._filled:
            if not _same(now, then):
                undo.append(partial(_refill, now, _copy(now)))
                _refill(now, then)
        for _, containers in self._empty:
            for now in filter(None, containers):
                undo.append(partial(_refill, now, _copy(now)))
                now.clear()
        for _, cursor, state in self._cursors:
            undo.append(partial(cursor.set, cursor.get()))
            cursor.set(state)
        for module, cls in self._classes:
            if type(module) is not cls:  # a lazy layer changes class on its first call
                undo.append(partial(setattr, module, '__class__', type(module)))
                module.__class__ = cls
        return undo


def _is_ours(module: str | None) -> bool:
    return (module or '').partition('.')[0] == 'retiarii_py'


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> str | None:
    """How `ModuleState` treats the instances of `cls`. `None` if it does not look into them."""
    import numpy
    import torch

    generators: list[type] = [torch.Generator, random.Random]
    if 'numpy.random' in sys.modules:  # importing it here would look like a draw to `python_draws`
        generators += [numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator]
    kinds: list[tuple[str | None, Any]] = [
        (None, (torch.Tensor, torch.nn.Module, type)),
        ('container', (*_CONTAINER_TYPES, tuple)),
        ('unreadable', (random.SystemRandom, GeneratorType, itertools.count, itertools.cycle)),
        ('generator', tuple(generators)),
        ('array', numpy.ndarray),
        ('function', FunctionType),
        ('method', (MethodType, BuiltinMethodType)),
        ('partial', partial),
    ]
    for kind, classes in kinds:
        if issubclass(cls, classes):
            return kind
    return 'object' if _is_plain_class(cls) else None


def _is_plain_class(cls: type) -> bool:
    """Whether `cls` is a record or the user's own. A library's object, such as a logger or a trainer, has a life."""
    if _is_ours(cls.__module__):
        return False
    if cls.__name__ in ('SimpleNamespace', 'Namespace') or dataclasses.is_dataclass(cls):
        return True
    file = getattr(sys.modules.get(cls.__module__), '__file__', None) or ''
    return not in_library(cls.__module__) and not is_installed(file)


def _cursor_of(item: Any) -> _Cursor | None:
    """That of a generator or an array, unless it is to be left alone."""
    import numpy
    import torch

    if isinstance(item, torch.Generator):
        is_default = any(item is each for each in (torch.default_generator, *torch.cuda.default_generators))
        return (
            None if is_default else _Cursor(partial(_unobserved, item.get_state), partial(_unobserved, item.set_state))
        )
    if isinstance(item, random.Random):
        return _Cursor(item.getstate, item.setstate)
    if isinstance(item, numpy.ndarray):
        is_small = item.nbytes <= _LARGEST_ARRAY and item.flags.writeable and not item.dtype.hasobject
        return _Cursor(item.copy, partial(numpy.copyto, item)) if is_small else None
    if isinstance(item, numpy.random.RandomState):
        return _Cursor(partial(item.get_state, legacy=False), item.set_state)
    bits = item.bit_generator if isinstance(item, numpy.random.Generator) else item
    return _Cursor(partial(getattr, bits, 'state'), partial(setattr, bits, 'state'))


def _unobserved(function: Callable[..., Any], *args: object) -> Any:
    """Calls `function` where no trace or profile sees it."""
    from .torch_compat import no_torch_dispatch, no_torch_function

    with no_torch_function(), no_torch_dispatch():
        return function(*args)


def _comparable(state: Any) -> bytes:
    """A cursor's state, which may be or hold an array or a tensor, in a form that `==` compares."""
    return pickle.dumps(_unobserved(lambda: state.tolist() if hasattr(state, 'tolist') else state))


def _refill(container: _Container, contents: _Container) -> None:
    if isinstance(container, dict) and isinstance(contents, dict):
        if list(container) != list(contents):
            container.clear()
        for key, item in contents.items():  # not `update`, with which a Counter adds
            container[key] = item
        return
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(contents)
    else:
        container.extend(contents)


def _items(container: _Container) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _copy(container: _Container) -> _Container:
    if isinstance(container, dict):
        return dict(container)
    return set(container) if isinstance(container, set) else list(container)


def _same(now: _Container, then: _Container) -> bool:
    if isinstance(now, set):
        return now == then
    if len(now) != len(then) or not all(map(operator.is_, now, then)):
        return False
    if isinstance(now, dict) and isinstance(then, dict):
        return all(map(operator.is_, now.values(), then.values()))
    return True
