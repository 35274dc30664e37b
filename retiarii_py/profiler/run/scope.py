"""Whom the replacements of a followed run apply to: its own threads, and not while a library is being imported."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

from ..._util.calls import Function
from ..._util.state import Patch

_TRUSTED = ('torch.', 'retiarii_py.profiler.', 'retiarii_py.checkpoint.', 'retiarii_py._util.')


def is_trusted(frame: FrameType) -> bool:
    """Whether `frame` is torch's or the profiler's. Those see the meta device, where all others see a GPU."""
    name = frame.f_globals.get('__name__', '')
    return name == 'torch' or name.startswith(_TRUSTED)


class _Constructor(type):
    real: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)


def constructor_for(real: type, new: Function) -> type:
    """A class to put in the place of a built-in one. Calling it calls `new`, and `isinstance` works as before."""
    return _Constructor(real.__name__, (), {'__new__': new, 'real': real})


class Inert:
    """Stands for something whose effects do not matter, such as a stream or a logger. It takes any use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self

    def __getitem__(self, key: object) -> Any:
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class Scope:
    """Makes patches that act only for the run. Anyone else, and anyone who keeps one, gets the original."""

    def __init__(self) -> None:
        self.is_open = True
        self.gpu_queries = 0  # how often the user's code has asked whether there is a GPU
        self.muted_errors: deque[str] = deque(maxlen=8)  # the last of what the run wrote to `sys.stderr`
        self._main = threading.get_ident()
        self._threads = {threading.current_thread()}
        self._paused: set[int] = set()
        self._replacements: dict[int, Function] = {}  # by the id of the original, which each keeps alive

    def applies(self) -> bool:
        """Whether the caller is the run, or a thread that it started."""
        return (
            self.is_open and threading.get_ident() not in self._paused and threading.current_thread() in self._threads
        )

    def records(self) -> bool:
        """Whether the caller is the thread whose operators are recorded."""
        return self.is_open and threading.get_ident() == self._main and self._main not in self._paused

    def close(self) -> None:
        """The run is over."""
        self.is_open = False

    def include(self, thread: threading.Thread) -> None:
        """Count `thread` as part of the run."""
        self._threads.add(thread)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Give this thread the originals for a while."""
        thread = threading.get_ident()
        if thread in self._paused:
            yield
            return
        self._paused.add(thread)
        try:
            yield
        finally:
            self._paused.discard(thread)

    def wrap(self, owner: object, name: str, wrapper: Function, *, all_threads: bool = False) -> Patch:
        """A patch under which the recorded thread, or all of the run's, call `wrapper(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        applies = self.applies if all_threads else self.records

        @functools.wraps(original)
        def replacement(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs) if applies() else original(*args, **kwargs)

        self._replacements[id(original)] = replacement
        return owner, name, replacement

    def replacement_for(self, value: object) -> Function | None:
        """What `wrap` has made to stand for `value`, if anything."""
        if type(value) is FunctionType and value.__globals__ is globals():  # imported by name during an earlier run
            value = vars(value).get('__wrapped__')
        return self._replacements.get(id(value))

    def answer(self, owner: object, name: str, value: object = None) -> Patch:
        """A patch under which a function does nothing for the run but return `value`."""
        return self.wrap(owner, name, lambda *args, **kwargs: value, all_threads=True)
