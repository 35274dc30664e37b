"""Route operators to their CUDA behaviour before autograd sees them.

Autocast and kernel choice happen above autograd, also for calls made from C++ (`cross_entropy` calls `nll_loss`).
So the stand-ins are registered with the dispatcher, under an autocast key of a device that torch does not ship.
The key is on only in a thread that is recording, and autograd carries it into the backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._util.calls import Function
from ..._util.state import patched
from ..._util.torch_compat import (
    UNCHECKED_DISTRIBUTIONS,
    include_dispatch_key,
    no_torch_function,
    parse_dispatch_key,
    set_dispatch_key_excluded,
)
from . import attention, autocast, layers, recurrent

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

_KEY_NAME = 'AutocastIPU'


class _ThreadState(threading.local):
    recorder: Recorder | None = None


_thread = _ThreadState()


def _current() -> Recorder | None:
    """This thread's recorder, if it is recording."""
    return _thread.recorder


def _recorder() -> Recorder:
    """The same for a kernel, which runs only while there is one."""
    assert _thread.recorder is not None
    return _thread.recorder


def _recurrent(mode: str, packed: bool) -> Function:
    return lambda *args: recurrent.recurrent(_recorder(), mode, packed, *args)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *rest: object
) -> Tensor:
    """CUDA reads the lengths, which size the loss's tables."""
    read = _recorder().tracker.read
    lengths = [read(tensor, 'ctc_loss').flatten().tolist() for tensor in (input_lengths, target_lengths)]
    return torch.ops.aten.ctc_loss.IntList(log_probs, targets, *lengths, *rest)


def _dense_gradient(op: Function, position: int) -> Function:
    """The lookup `op` with its `sparse` flag off. How many rows a sparse gradient has depends on the data."""

    def lookup(*args: Any) -> object:
        if len(args) > position and args[position] and args[0].requires_grad and torch.is_grad_enabled():
            _recorder().has_sparse_gradients = True
            _recorder().note('sparse gradients are counted as dense ones')
            args = (*args[:position], False, *args[position + 1 :])
        return op(*args)

    return lookup


_STAND_INS: dict[str, Function] = {
    'dropout': layers.dropout,
    'batch_norm': layers.batch_norm,
    'mish_backward': layers.mish_backward,
    'ctc_loss.Tensor': _ctc_loss,
    'embedding': _dense_gradient(torch.ops.aten.embedding.default, 4),
    'embedding_bag.padding_idx': _dense_gradient(torch.ops.aten.embedding_bag.padding_idx, 5),
    'rms_norm': lambda *args: layers.rms_norm(_recorder(), *args),
    'softmax.int': layers.softmax,
    'log_softmax.int': layers.log_softmax,
    'scaled_dot_product_attention': lambda *args, **kwargs: attention.attention(_recorder().gpu, *args, **kwargs),
    **{f'{mode}.input': _recurrent(mode, packed=False) for mode in recurrent.MODES},
    **{f'{mode}.data': _recurrent(mode, packed=True) for mode in recurrent.MODES},
}


def _kernel(name: str, key: torch.DispatchKey) -> Function:
    packet, _, overload = name.partition('.')
    op = getattr(getattr(torch.ops.aten, packet), overload or 'default')
    run = _STAND_INS.get(name, op)
    casts = name in autocast.POLICIES
    is_enabled = torch.is_autocast_enabled  # torch's own, before `as_on_cuda` wraps it

    def run_with_casts(*args: Any, **kwargs: Any) -> object:
        args, kwargs = _recorder().casts.arguments(name, args, kwargs)
        return run(*args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> object:
        with set_dispatch_key_excluded(key, True), no_torch_function():
            if run is not op and not any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
                return op(*args, **kwargs)  # on the host, as when a constructor tries its backbone for a shape
            call = run_with_casts if casts and is_enabled('cuda') else run
            flow = _thread.recorder and _thread.recorder.dataflow
            if flow and flow.wants_operators:
                return flow.call_function(call, op, args, kwargs)
            return call(*args, **kwargs)

    return kernel


def _torchvision_kernel(name: str, key: torch.DispatchKey) -> Function:
    """Under autocast these run in fp32, and give their result in the input's dtype."""
    is_enabled = torch.is_autocast_enabled

    def widened(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    def kernel(*args: Any) -> object:
        run = getattr(torch.ops.torchvision, name)
        with set_dispatch_key_excluded(key, True), no_torch_function():
            return run(*map(widened, args)).to(args[0].dtype) if is_enabled('cuda') else run(*args)

    return kernel


@functools.cache
def _register() -> tuple[torch.DispatchKey, list[torch.library.Library]]:
    """The dispatch key, and the libraries that keep its kernels registered."""
    key = parse_dispatch_key(_KEY_NAME)
    others = torch.library.Library('_', 'IMPL')
    aten = torch.library.Library('aten', 'IMPL')
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for name in {*_STAND_INS, *autocast.POLICIES}:
        aten.impl(name, _kernel(name, key), _KEY_NAME)
    vision = torch.library.Library('torchvision', 'IMPL')  # its operators may be defined later, or never
    for name in ('roi_align', 'deform_conv2d'):
        vision.impl(name, _torchvision_kernel(name, key), _KEY_NAME)
    return key, [others, aten, vision]


@contextlib.contextmanager
def as_on_cuda(recorder: Recorder) -> Iterator[None]:
    """Make this thread's operators choose kernels and cast as they would on the recorder's GPU."""
    key, _ = _register()
    outer = _thread.recorder
    _thread.recorder = recorder
    try:
        with (
            patched([*autocast.patches(_current), *attention.patches(_current), *UNCHECKED_DISTRIBUTIONS]),
            include_dispatch_key(key),
            set_dispatch_key_excluded(key, False),
        ):
            yield
    finally:
        _thread.recorder = outer
