"""What makes a fork of the template as good as a process of its own. Only Linux has warm templates."""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..._util.state import patched
from .handles import flush_at_the_end, flush_handles, open_files

NVML_CHECK = 'PYTORCH_NVML_BASED_CUDA_CHECK'

_CUDA_ERROR_NOT_INITIALIZED = 3
_HARMLESS_THREADS = ('jemalloc_bg_thd',)  # Arrow's allocator, which pandas brings along, has fork handlers


class Hazard(NamedTuple):
    """Why forks of a process would not work."""

    cause: str
    """Completes "Importing your modules ..."."""
    holds_gpu: bool = False


@contextmanager
def kept_forkable() -> Iterator[list[int]]:
    """Keep what ordinary modules do on import from starting CUDA or threads. Yields the thread counts they ask for."""
    import torch

    with suppress(ImportError):
        from tqdm import tqdm

        tqdm.monitor_interval = 0
        tqdm.set_lock(threading.RLock())  # its own would be shared by all trials, and stay held if one is killed
    torch.set_num_threads(1)  # a fork hangs in a pool of OpenMP threads that it has inherited
    was_set = NVML_CHECK in os.environ
    os.environ.setdefault(NVML_CHECK, '1')  # otherwise `torch.cuda.is_available()` starts CUDA
    thread_counts: list[int] = []
    with patched([(torch, 'set_num_threads', thread_counts.append)]):
        yield thread_counts
    if not was_set:
        os.environ.pop(NVML_CHECK, None)


def fork_hazard(own_socket: int) -> Hazard | None:
    """What this process has started that a fork would lack, or would share with other forks."""
    if _has_started_cuda():
        return Hazard('starts CUDA', holds_gpu=True)
    if names := _threads_that_matter():
        return Hazard(f'starts threads ({", ".join(sorted(set(names)))})')
    if any(stat.S_ISSOCK(mode) and descriptor != own_socket for descriptor, mode in _descriptors()):
        return Hazard('opens a socket')
    return None


def _has_started_cuda() -> bool:
    import torch

    if torch.cuda.is_initialized():
        return True
    try:  # another library may have, so ask NVIDIA's driver, if that is loaded
        driver = ctypes.CDLL('libcuda.so.1', os.RTLD_NOLOAD)
    except OSError:
        return False
    status = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED and torch.cuda.device_count() > 0


def _threads_that_matter() -> list[str]:
    probe = os.fork()  # a library that can be forked, such as OpenBLAS, stops its threads for this
    if not probe:
        os._exit(0)
    os.waitpid(probe, 0)
    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    names = []
    for task in Path('/proc/self/task').iterdir():
        if int(task.name) != os.getpid():
            with suppress(OSError):  # it has just ended
                names.append(python_names.get(int(task.name)) or (task / 'comm').read_text().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]


def _descriptors() -> Iterator[tuple[int, int]]:
    """This process's open descriptors, each with the mode of its file."""
    for descriptor in map(int, os.listdir('/proc/self/fd')):
        with suppress(OSError):  # the one that listed the folder
            yield descriptor, os.fstat(descriptor).st_mode


class Inheritance:
    """Made in the loaded template, and taken up by each fork.

    Args:
        thread_counts: What the user's modules passed to `torch.set_num_threads`.
    """

    def __init__(self, thread_counts: list[int]) -> None:
        self._threads = thread_counts[-1] if thread_counts else None
        self._files = [descriptor for descriptor, mode in _descriptors() if stat.S_ISREG(mode) and descriptor > 2]
        flush_at_the_end(*open_files())
        flush_handles()  # or each fork would write what is in their buffers
        gc.freeze()  # a collection in a fork would walk, and so copy, every object of the template

    def take_up(self) -> None:
        """In the fork, once it has its own environment."""
        import torch

        atexit._clear()  # the template's, which may remove a temporary folder that later trials need
        for descriptor in self._files:
            _unshare_position(descriptor)
        threads = self._threads or int(os.environ['OMP_NUM_THREADS'])
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


def _unshare_position(descriptor: int) -> None:
    """Open a file again that is being read. All forks would otherwise move one position, and get each other's data."""
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == os.O_WRONLY:
        return
    own = os.open(f'/proc/self/fd/{descriptor}', flags & (os.O_ACCMODE | os.O_APPEND))
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)
