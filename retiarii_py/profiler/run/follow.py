"""`profile_run`: call the user's training function under the recorder, with all that keeps it short and harmless."""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ..._util.caches import CacheWatch, restored_caches
from ..._util.devices import device_errors_as_unsupported
from ..._util.frames import user_line
from ..._util.state import patched
from ..._util.switches import preserved_globals
from ..._util.torch_compat import import_compiler
from ...errors import RetiariiError, UnsupportedOperation
from ..cuda.gpus import find_gpu
from ..recording.isolation import BORROWING_LOCK
from ..support import compatibility
from .cuda import PretendedCuda
from .data import DataCache, loading_patches
from .distributed import PretendedGroup
from .effects import Threads, exit_handler_patches, silenced
from .example import ExampleCall, IsCandidate
from .files import Overlay
from .libraries import Libraries
from .loops import Loops
from .outsiders import globals_of, reachable_from
from .progress import RunLeft
from .recorder import RunRecorder
from .result import RecordedRun, RunProfile
from .scope import Scope
from .unreached import unfinished_stages, unreached_stage

_NO_GPU = (
    '{name} put nothing on the GPU, so it has no memory to predict. Choose the device inside it: a global such as '
    "`device = 'cuda' if torch.cuda.is_available() else 'cpu'` was set before, when there was no GPU"
)


@compatibility(is_backward_compatible=False)
def profile_run(function: Callable[..., object], /, *args: Any, gpu: str | None = None, **kwargs: Any) -> RunProfile:
    """Predict the GPU memory of a training run by following its own code, with no GPU.

    The function sees a GPU, on which tensors have shapes but no data. Its loops are cut short, and it is left once it
    has trained, validated and trained again. It prints nothing, changes no file, and leaves torch as it was.

    Args:
        function: Trains a model.
        *args: Its positional arguments.
        gpu: A name such as 'A100' or a capability such as 'sm_80'. By default the local GPU, else an L40S.
        **kwargs: Its keyword arguments.

    Raises:
        UnsupportedOperation: The function never uses the GPU, needs a real one, or fails on a stand-in for a value.
            Its other errors pass through unchanged.

    Example:
        >>> import torch
        >>> def train(width):
        ...     model = nn.Linear(width, width).cuda()
        ...     optimizer = torch.optim.Adam(model.parameters())
        ...     for step in range(1_000_000):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(32, width, device='cuda')).mean().backward()
        ...         optimizer.step()
        >>> result = profile_run(train, 10_000, gpu='A100')
        >>> result.params, result.peak_part, result.fits('4GiB')
        (100010000, 'training', True)
    """
    return follow(function, args, kwargs, gpu, DataCache())


class RunProfiler:
    """As `config.profiler`, follows the run's own evaluator for each candidate, as `profile_run` does.

    Data sets that the evaluator constructs are kept from one candidate to the next.

    Args:
        gpu: As for `profile_run`.
    """

    def __init__(self, gpu: str | None = None) -> None:
        if gpu is not None:
            find_gpu(gpu)
        self.gpu = gpu
        self._data = DataCache()

    def follow(
        self,
        function: Callable[..., object],
        *args: object,
        name: str | None = None,
        is_candidate: IsCandidate | None = None,
    ) -> RunProfile:
        """What `profile_run` returns for `function(*args)`.

        Args:
            function: Trains a model.
            *args: Its arguments.
            name: Stands for the function in messages.
            is_candidate: Picks out the model whose inputs the result's `step_profiler` is to have.
        """
        return follow(function, args, {}, self.gpu, self._data, name, is_candidate)

    def on(self, gpu: str) -> RunProfiler:
        """A profiler for another GPU, which shares the data sets."""
        other = RunProfiler(gpu)
        other._data = self._data
        return other

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.gpu,)

    def __repr__(self) -> str:
        return f'RunProfiler(gpu={self.gpu!r})'


def follow(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    gpu: str | None,
    data: DataCache,
    name: str | None = None,
    is_candidate: IsCandidate | None = None,
) -> RunProfile:
    """Record `function(*args, **kwargs)`, taking the data sets that it constructs from `data`."""
    if isinstance(function, nn.Module) or not callable(function):
        raise TypeError(f'profile_run takes the function that trains, not a {type(function).__name__}; see profile')
    name = name or getattr(function, '__name__', type(function).__name__)
    import_compiler()  # optimizers import it, and it must not take the replacements for torch's own functions
    scope = Scope()
    recorder = RunRecorder(gpu, scope)
    if is_candidate is not None:
        recorder.example = ExampleCall(is_candidate, recorder.tracker, gpu)
    with BORROWING_LOCK, preserved_globals(), restored_caches() as caches, contextlib.ExitStack() as stack:
        loops = _intercept(stack, recorder, data)
        recorder.on_user_frame = functools.partial(_watch, caches, loops)
        for value in (function, *reachable_from(function, [*args, *kwargs.values()])):
            recorder.outsiders.touch(value)
            if inspect.isfunction(value) or inspect.ismethod(value):
                loops.watch_globals(globals_of(value))
        with recorder:
            if inspect.ismethod(function):  # such as `trainer.fit`, which was bound before it was replaced
                function = getattr(function.__self__, function.__name__, function)
            recorder.outermost = inspect.currentframe()
            _call(recorder, lambda: function(*args, **kwargs))
            expandable = recorder.playback.expandable
    if not recorder.log.storages:
        raise UnsupportedOperation(_NO_GPU.format(name=name))
    return _result(recorder, f'Run of {name} ({recorder.gpu.name})', expandable)


def _intercept(stack: contextlib.ExitStack, recorder: RunRecorder, data: DataCache) -> Loops:
    """Put every replacement in place until `stack` closes."""
    scope = recorder.scope
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix='retiarii-profile-'))
    overlay = Overlay(scope, scratch, lambda: recorder.has_improvised)
    stack.enter_context(overlay.guarding())
    stack.callback(recorder.outsiders.restore)
    stack.enter_context(silenced(scope))
    loops = Loops(recorder, stack)
    threads = Threads(recorder)
    patches = [
        *PretendedCuda(recorder).patches(),
        *overlay.patches(),
        *loading_patches(recorder, overlay),
        scope.wrap(DataLoader, '__iter__', loops.iterate_loader, all_threads=True),
        threads.patch(),
        *exit_handler_patches(scope, stack),
        *PretendedGroup(recorder).patches(),
    ]
    stack.enter_context(patched(patches))
    stack.enter_context(Libraries(recorder, loops, overlay, data).adapted())
    stack.callback(scope.close)
    stack.callback(threads.wait)
    return loops


def _watch(caches: CacheWatch, loops: Loops, frame: FrameType) -> None:
    """The function in `frame` works with weights or the GPU, so it may loop over steps, or cache a stand-in."""
    caches.note_frame(frame)
    loops.watch_globals(frame.f_globals)


def _call(recorder: RunRecorder, function: Callable[[], object]) -> None:
    """Run `function` to its end, or until it is left. A late failure on made-up numbers only ends it."""
    progress = recorder.progress
    try:
        with device_errors_as_unsupported():
            function()
    except RunLeft as left:
        if line := unreached_stage(left.__traceback__, recorder.followed_lines, progress.has_validated):
            recorder.note(f'the run was left before {line}, which is not counted. Profile that stage by itself')
        if line := unfinished_stages(left.__traceback__):
            recorder.note(f'the later turns of the loop at {line} are not counted, and may need more')
    except (Exception, SystemExit) as error:
        if progress.end or (isinstance(error, SystemExit) and not error.code):
            return
        if isinstance(error, SystemExit):
            said = ' '.join(''.join(recorder.scope.muted_errors).splitlines()[-1:])
            raise UnsupportedOperation(f'the code exited with {error.code!r} at {user_line(error)}. {said}') from error
        if recorder.error_in_model is error or isinstance(error, RetiariiError) or not recorder.has_improvised:
            raise
        cause = f'{type(error).__name__} at {user_line(error)}: {error}'
        progress.stopped_evaluating()
        if not (progress.is_settled and (progress.has_validated or recorder.counters.has_hurried)):
            raise UnsupportedOperation(
                f'cannot follow the run, which may have failed only on made-up numbers or a shortened loop: {cause}'
            ) from error
        recorder.note(f'the run was followed only until it failed, perhaps on made-up numbers or too few: {cause}')
    finally:
        recorder.error_in_model = None
        recorder.outermost = None
        progress.stopped_evaluating()


def _result(recorder: RunRecorder, title: str, expandable: bool) -> RunProfile:
    log = recorder.log
    progress = recorder.progress
    if progress.end is None:
        for line in filter(None, recorder.awaited_lines.values()):
            recorder.note(f'{line} waits for a step that was left out, and is not counted')
    if progress.idle_optimizer and progress.updates and (progress.end or progress.has_skipped_training):
        recorder.note(f'one optimizer ({progress.idle_optimizer}) had yet to update, so its steps are not counted')
    if progress.end is not None:
        log.truncate(*progress.end)
        if not progress.has_validated:
            recorder.note(f'the run was left after {progress.passes} backward passes, and had not validated by then')
    elif progress.has_skipped_training and not progress.has_validated:
        recorder.note('no validation was seen. Any that comes only at a step or epoch that was left out is not counted')
    if progress.is_last_epoch_lighter and not progress.sizes_differ:
        recorder.note('the last epoch is lighter than the first, so those between, which were left out, may need more')
    if progress.sizes_differ and (progress.end or progress.has_skipped_training):
        recorder.note(f'batches differ in size, and the largest of {progress.passes} was taken for the largest')
    trained = progress.passes > 0
    step = log.operators[progress.step] if trained else log.operators
    last_pass = log.operators[progress.last_pass] if trained else log.operators
    run = RecordedRun(log, expandable=expandable, step=step)
    if not trained:
        recorder.note('the run had no backward pass, so these are not the figures of training')
    result = RunProfile(run, recorder.models.parameter_counts(), title, recorder.notes, recorder.gpu, last_pass)
    if recorder.example is not None:
        result.step_profiler = recorder.example.profiler
        result.params = recorder.example.params or result.params
    return result
