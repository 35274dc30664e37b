"""What scripts keep open at their top level: loggers, files, TensorBoard writers and progress bars.

None of these can be pickled as it is. A worker gets one of its own, which writes to the same place.
"""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Protocol, TypeAlias

Reduction: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]
"""A call that makes an object again, as `__reduce__` returns it."""

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO)
_WRITER_MODULES = ('torch.utils.tensorboard.writer', 'tensorboardX.writer')


class _Flushable(Protocol):
    def flush(self) -> object: ...


_handles: list[_Flushable] = []


def flush_at_the_end(*handles: _Flushable) -> None:
    """Add to what `flush_handles` flushes."""
    _handles.extend(handles)


def flush_handles() -> None:
    """Flush the standard streams, and what the user's code holds open for as long as the process lives."""
    for handle in (sys.stdout, sys.stderr, *_handles):
        with suppress(OSError, ValueError):  # it is closed
            handle.flush()


def open_files() -> list[IO[Any]]:
    """The files of this process, but for those that it had when it froze its objects."""
    return [each for each in gc.get_objects() if type(each) in _FILES]


def reduce_handle(obj: object) -> Reduction | None:
    """How another process gets the like of `obj`. `None` if that is no handle, or one that cannot be had there."""
    if isinstance(obj, _FILES):
        return _reduce_file(obj)
    if isinstance(obj, logging.Logger):
        return _logger, (LoggerSettings.of_lineage(obj), obj.name)
    if isinstance(obj, logging.Handler):
        return _reduce_log_handler(obj)
    if any(_is_instance(obj, module, 'SummaryWriter') for module in _WRITER_MODULES):
        # It opens an event file of its own when it is first written to.
        return _writer, (type(obj), {**vars(obj), 'file_writer': None, 'all_writers': None, 'purge_step': None})
    if _is_instance(obj, 'tqdm.std', 'tqdm'):
        bar: dict[str, Any] = vars(obj)
        options: dict[str, Any] = {
            name: bar[name] for name in ('iterable', 'desc', 'total', 'unit', 'disable') if name in bar
        }
        return _progress_bar, ({**options, 'initial': bar['n']},)
    return None


def _is_instance(obj: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the script has not."""
    return module in sys.modules and issubclass(type(obj), getattr(sys.modules[module], name))


def _reduce_file(file: Any) -> Reduction | None:
    for name in ('stdout', 'stderr'):
        if file is getattr(sys, name) or file is getattr(sys, f'__{name}__'):
            return getattr, (sys, name)
    path = getattr(file, 'name', None)
    if file.closed or not isinstance(path, str | os.PathLike) or not _is_at(file, path):
        return None
    is_text = isinstance(file, io.TextIOWrapper)
    options = {'encoding': file.encoding, 'errors': file.errors} if is_text else {}
    if not file.writable():  # cloudpickle sends the contents of a text file
        return None if is_text else (_file, (os.path.abspath(path), 'rb', file.tell(), options))
    if file.readable():
        return None
    import fcntl

    file.flush()
    # What the script writes after the search must not overwrite what the trials wrote.
    fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    return _file, (os.path.abspath(path), 'a' if is_text else 'ab', None, options)


def _is_at(file: IO[Any], path: str | os.PathLike[str]) -> bool:
    """Whether `file` is plainly what opening `path` gives. One from `gzip.open`, or one that was moved, is not."""
    layer = file.buffer if isinstance(file, io.TextIOWrapper) else file
    try:
        return type(layer) in _FILES and os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError:
        return False


def _file(path: str, mode: str, position: int | None, options: dict[str, Any]) -> IO[Any]:
    if position is None:  # written a line or a call at a time, so that trials do not cut into each other's
        return open(path, mode, buffering=0 if 'b' in mode else 1, **options)
    file = open(path, mode)  # noqa: SIM115
    file.seek(position)
    return file


def _writer(cls: type[Any], fields: dict[str, object]) -> object:
    writer = object.__new__(cls)
    vars(writer).update(fields)
    flush_at_the_end(writer)
    return writer


def _progress_bar(options: dict[str, Any]) -> object:
    from tqdm import tqdm

    return tqdm(**options, delay=1e-6)  # with a delay, it is not drawn before it is used


@dataclass(frozen=True)
class LoggerSettings:
    """A logger's level, and those of its handlers that write to a file or a standard stream."""

    name: str
    level: int
    propagate: bool
    handlers: list[logging.Handler]

    @classmethod
    def of(cls, logger: logging.Logger) -> LoggerSettings:
        """Read them."""
        handlers = [handler for handler in logger.handlers if _reduce_log_handler(handler)]
        return cls(logger.name, logger.level, logger.propagate, handlers)

    @classmethod
    def of_lineage(cls, logger: logging.Logger) -> list[LoggerSettings]:
        """Those of `logger` and of its parents below the root."""
        return [cls.of(logger), *cls.of_lineage(logger.parent)] if logger.parent else []

    def apply(self) -> None:
        """Set them, unless the logger has been given handlers here, as a module does when it is imported."""
        logger = logging.getLogger(self.name)
        if not logger.handlers:
            logger.setLevel(self.level)
            logger.propagate = self.propagate
            logger.handlers.extend(self.handlers)


def _logger(lineage: list[LoggerSettings], name: str) -> logging.Logger:
    for settings in lineage:
        settings.apply()
    return logging.getLogger(name)


def _reduce_log_handler(handler: logging.Handler) -> Reduction | None:
    if type(handler).__module__.partition('.')[0] != 'logging':
        return None
    if isinstance(handler, logging.FileHandler):
        return _log_handler, (handler.baseFilename, handler.encoding, handler.level, handler.formatter, handler.filters)
    if isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr):
        return _log_handler, (None, None, handler.level, handler.formatter, handler.filters)
    return None


def _log_handler(
    path: str | None, encoding: str | None, level: int, formatter: logging.Formatter | None, filters: list[Any]
) -> logging.Handler:
    """One that appends to `path`. Without one, or on a machine that lacks its folder, it writes to the trial's log."""
    handler: logging.Handler = logging.StreamHandler()
    if path is not None and os.path.isdir(os.path.dirname(path)):
        handler = logging.FileHandler(path, encoding=encoding, delay=True)
    handler.setLevel(level)
    handler.setFormatter(formatter)
    handler.filters = filters
    return handler
