"""The recorder of a whole run. Nobody tells it the phases: it learns them from modules, autograd and optimizers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._util.caches import watch_in_force
from ..._util.calls import Function
from ..._util.frames import is_installed, line_of
from ..._util.state import Patch, patched
from ..._util.tensors import map_tensors, tensors_in
from ..._util.torch_compat import CONVERT_METHOD, RUN_BACKWARD, no_torch_function, without_capture_checks
from ..cuda.allocator import wants_expandable_segments
from ..recording.log import GUESSED, RANDOM, UNCOMPILED, MemoryKind, Phase
from ..recording.recorder import Recorder
from ..updates import meta_as_cuda
from .counters import StepCounters
from .device import GPU, DeviceMode
from .example import ExampleCall
from .host import HostTensors
from .models import Models
from .operators import GuessingTracker, RunOperatorMode
from .outsiders import Outsiders
from .progress import RunProgress
from .result import Playback, RunLog
from .scope import Scope, is_trusted

_FULL_HISTORY = 'the history of L-BFGS is taken to be full'


class RunRecorder(Recorder):
    """Records whatever the thread does while it is entered.

    Attributes:
        target: While a call names a device, whether it means 'cuda' or the real 'meta'.
        moves_inputs: Whether something that is not followed, such as a thread, would have moved a model's inputs.
        is_converting_script: Whether TorchScript's parameters are being moved, which must be replaced, not changed.
        has_improvised: Whether the code has been given a stand-in for a value, or less data than it asked for.
        error_in_model: The last error that came out of a model, and so is not due to a shortened loop.
        example: Watches how the candidate of a search is called.
        outermost: The frame that calls the user's function.
        on_user_frame: Is told each frame of the user's that works with the GPU.
        followed_lines: The lines at which those frames stood.
        awaited_lines: By training loop, one that it would have run, had it not been cut short the last time.
    """

    log: RunLog

    def __init__(self, gpu: str | None, scope: Scope) -> None:
        super().__init__(gpu)
        self.scope = scope
        self.log = RunLog(self.log.operators)
        self.tracker = GuessingTracker(self.log, self.note)
        self.guesses = True
        self.host = HostTensors()
        self.outsiders = Outsiders(self.host)
        self.models = Models(self.tracker)
        self.progress = RunProgress(self.log, self._peak)
        self.counters = StepCounters(scope.records, lambda: self.is_in_loop)
        self.target: str | None = None
        self.moves_inputs = False
        self.is_converting_script = False
        self.has_improvised = False
        self.error_in_model: BaseException | None = None
        self.example: ExampleCall | None = None
        self.outermost: FrameType | None = None
        self.on_user_frame: Function = lambda frame: None
        self.followed_lines: set[tuple[CodeType, int]] = set()
        self.awaited_lines: dict[tuple[CodeType, int], str | None] = {}
        self.device_mode = DeviceMode(self)
        self._playback: Playback | None = None
        self._measured = 0
        self._peak_so_far = 0
        self._backward_depth = 0
        self._is_converting = False
        self._forward_start = 0
        self._line: tuple[CodeType, int] | None = None

    def _modes(self) -> list[contextlib.AbstractContextManager[object]]:
        return [self._watching(), self.device_mode, RunOperatorMode(self)]

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with (
            register_module_parameter_registration_hook(self._parameter_registered),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            patched([*self._patches(), *meta_as_cuda(), *without_capture_checks()]),
        ):
            yield

    def _patches(self) -> list[Patch]:
        wrap = self.scope.wrap
        schedulers = torch.optim.lr_scheduler
        return [
            wrap(nn.Module, '__init__', self._construct),
            wrap(nn.Module, '__setstate__', self._copy_module),
            wrap(nn.Module, '__call__', self._call_module),
            wrap(nn.Module, CONVERT_METHOD, self._convert),
            wrap(nn.Module, 'train', self._set_mode),
            *(wrap(nn.Module, name, self._touch) for name in ('apply', 'load_state_dict', 'parameters', 'zero_grad')),
            wrap(nn.DataParallel, '__init__', self._construct_replicas),
            wrap(nn.DataParallel, 'forward', self._call_replicas),
            wrap(Optimizer, '__init__', self._construct_optimizer),
            wrap(Optimizer, 'zero_grad', self._touch),
            wrap(schedulers.LRScheduler, '__init__', self._construct),
            wrap(schedulers.LRScheduler, 'step', self._touch),
            wrap(schedulers.ReduceLROnPlateau, 'step', self._touch),
            wrap(torch, 'compile', self._compile),
            wrap(torch.autograd, RUN_BACKWARD, self._run_backward),
        ]

    # ---- What the modes and the replacements of torch.cuda ask ----

    @property
    def playback(self) -> Playback:
        """The allocator as it is now. Like torch's, it reads its settings when it is first needed."""
        if self._playback is None:
            self._playback = Playback(self.log, wants_expandable_segments())
        self._playback.catch_up()
        return self._playback

    def _peak(self) -> int:
        levels = self.playback.allocated
        self._peak_so_far = max([self._peak_so_far, *levels[self._measured :]])
        self._measured = len(levels)
        return self._peak_so_far

    @property
    def is_in_loop(self) -> bool:
        """Whether the running code is the loop's own, and not a model's or autograd's."""
        return self.module is None and not self._backward_depth

    def note(self, text: str) -> None:
        """A number that the loop reads is only logged, as a rule. One that a model reads can change its memory."""
        self.has_improvised |= text == GUESSED
        if text not in (GUESSED, RANDOM) or self.module is not None:
            super().note(text)

    def result_kind(self) -> MemoryKind:
        return MemoryKind.INPUTS if self.phase is Phase.PLACEHOLDER else super().result_kind()

    def before_operator(self, tensors: list[Tensor]) -> None:
        """An operator is about to be logged."""
        if not self.is_in_loop or self._is_converting:
            return
        self._mark_line()
        between_steps = self.phase in (Phase.PLACEHOLDER, Phase.OPTIMIZER)
        if between_steps and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._start_forward(evaluates=False, surely_validates=False)  # a model that is no module

    def _mark_line(self) -> None:
        """Note the innermost line that is the user's. Where a library runs the whole loop, that is the library's."""
        frame: FrameType | None = sys._getframe(2)
        chosen = None
        while frame is not None and frame is not self.outermost:
            if not is_installed(frame.f_code.co_filename):
                chosen = frame
                break
            if chosen is None and not is_trusted(frame) and frame.f_globals.get('__name__') != 'contextlib':
                chosen = frame
            frame = frame.f_back
        if chosen is not None and (chosen.f_code, chosen.f_lineno) != self._line:
            self._line = (chosen.f_code, chosen.f_lineno)
            self.log.lines.append((len(self.log.events), line_of(chosen, chosen.f_lineno)))
            self._show_user_frames(chosen)

    def user_frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self.outermost:
            if not is_installed(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back

    def _show_user_frames(self, innermost: FrameType) -> None:
        for frame in self.user_frames(innermost):
            self.followed_lines.add((frame.f_code, frame.f_lineno))
            self.on_user_frame(frame)

    # ---- Modules ----

    def _touch(self, original: Function, owner: object, /, *args: object, **kwargs: object) -> object:
        self.outsiders.touch(owner)
        return original(owner, *args, **kwargs)

    def _construct(self, original: Function, owner: object, /, *args: object, **kwargs: object) -> None:
        self.outsiders.made(owner)
        original(owner, *args, **kwargs)

    def _copy_module(self, original: Function, module: nn.Module, state: object) -> None:
        self._construct(original, module, state)
        with no_torch_function():
            self.models.mark_weights(module, '(copies)')
        for parameter in module.parameters(recurse=False):
            self._parameter_registered(module, '', parameter)

    def _parameter_registered(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or not self.scope.records() or nn.parameter.is_lazy(parameter):
            return
        self._show_user_frames(sys._getframe())
        with no_torch_function():
            self.host.became_weight(parameter)
            if self.host.is_blank(parameter):
                self.outsiders.made_weight(parameter)

    def _convert(self, original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self._is_converting:
            return self._convert_one(original, module, args, kwargs)
        self.outsiders.touch(module)
        self._mark_line()
        start = len(self.log.storages)
        self._is_converting = True
        try:
            self._convert_one(original, module, args, kwargs)
        finally:
            self._is_converting = False
        if len(self.log.storages) > start:
            self.models.survey(module)
        return module

    def _convert_one(self, original: Function, module: nn.Module, args: Any, kwargs: Any) -> object:
        outer = self.is_converting_script
        self.is_converting_script = isinstance(module, torch.jit.ScriptModule)
        try:
            return original(module, *args, **kwargs)
        finally:
            self.is_converting_script = outer

    def _compile(self, original: Function, *args: object, **kwargs: object) -> object:
        self.note(UNCOMPILED)
        return original(*args, **kwargs)

    def _set_mode(self, original: Function, module: nn.Module, mode: bool = True) -> object:
        self.outsiders.touch(module)
        if mode and not module.training and self.is_in_loop:
            self.progress.stopped_evaluating()
        return original(module, mode)

    def _construct_replicas(self, original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        device_ids = args[1] if len(args) > 1 else kwargs.get('device_ids')
        if device_ids is not None and len(device_ids) > 1:
            self.note('DataParallel is taken to run on one GPU, with the whole of each batch')

    def _call_replicas(self, original: Function, wrapper: Any, /, *args: object, **kwargs: object) -> object:
        """With one GPU, `DataParallel` only moves the inputs."""
        args, kwargs = on_gpu((args, kwargs))
        return wrapper.module(*args, **kwargs)

    def _call_module(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        if self.dataflow and not self.dataflow.is_done and not self._backward_depth:
            original = functools.partial(self._call_in_graph, original)
        example = self.example
        if example is None or not example.is_candidate(module) or self._backward_depth:
            return self._call_labelled(original, module, args, kwargs)
        example.observe(module, args, kwargs)
        result = self._call_labelled(original, module, args, kwargs)
        example.count(module)
        return result

    def _call_in_graph(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        return self._followed(functools.partial(original, module), module)(*args, **kwargs)

    def _call_labelled(self, original: Function, module: nn.Module, args: Any, kwargs: Any) -> object:
        if self.is_in_loop:
            return self._call_from_loop(original, module, args, kwargs)
        outer = self.module
        name = self.models.name_of(module)
        self._enter_module(name if name is not None else outer or '')
        try:
            return original(module, *args, **kwargs)
        finally:
            self._enter_module(outer)

    def _call_from_loop(self, original: Function, module: nn.Module, args: Any, kwargs: Any) -> object:
        self.outsiders.touch(module)
        if not self.log.storages:  # nothing is on the GPU yet, so this is a transform or a look at shapes
            return original(module, *args, **kwargs)
        if isinstance(module, ParametrizationList):  # someone reads a weight that has a norm
            return original(module, *args, **kwargs)
        is_first_call = self.models.before_call(module)
        caches = watch_in_force()
        if is_first_call and caches:
            caches.note_methods(set(map(type, module.modules())))
        if not self.models.has_weights(module):  # a loss, a metric or a transform is the loop's own work
            return original(module, *args, **kwargs)
        self._mark_line()
        no_grad = not torch.is_grad_enabled()
        is_switched_off = not module.training and self.models.learns(module)
        self._start_forward(no_grad or is_switched_off, surely_validates=no_grad and is_switched_off)
        if not no_grad:
            with no_torch_function():
                self.progress.input_sizes.append(sum(tensor.numel() for tensor in tensors_in((args, kwargs))))
        if self.moves_inputs:
            args, kwargs = on_gpu((args, kwargs))
        self._enter_module(self.models.name_of(module))
        try:
            return original(module, *args, **kwargs)
        except Exception as error:
            self.error_in_model = None if GUESSED in self.notes else error
            raise
        finally:
            self._enter_module(None)
            self.phase = Phase.LOSS
            if is_first_call:  # lazy layers have their weights now
                self.models.survey(module)

    def _start_forward(self, evaluates: bool, surely_validates: bool) -> None:
        if evaluates or self.phase is not Phase.LOSS or self.progress.part != 'training':
            self._forward_start = len(self.log.storages)
        self.phase = Phase.FORWARD
        self.progress.model_called(evaluates, surely_validates)

    # ---- Autograd and optimizers ----

    def _run_backward(self, original: Function, *args: object, **kwargs: object) -> object:
        """Torch turns the function mode off on the way here, but hooks and checkpointed code need it."""
        is_training_pass = not self._backward_depth and self.module is None and bool(kwargs.get('accumulate_grad'))
        phase = self.phase
        module = self.module
        if self.dataflow:
            self.dataflow.backward_begins()
        if is_training_pass:
            self._mark_line()
            self.progress.backward_begins()
            self._mark_temporaries()
        self.phase = Phase.BACKWARD
        self.module = None
        self._backward_depth += 1
        try:
            with self.device_mode:
                result = original(*args, **kwargs)
        finally:
            self._backward_depth -= 1
            self.phase = phase
            self.module = module
        if is_training_pass:
            self.phase = Phase.OPTIMIZER
            self.models.mark_gradients()
            self.progress.backward_ended()
        return result

    def _mark_temporaries(self) -> None:
        """Only what backward needs counts as an activation."""
        for storage in self.log.storages[self._forward_start :]:
            if storage.kind is MemoryKind.ACTIVATIONS and not storage.alive:
                storage.kind = MemoryKind.TEMPORARIES

    def _construct_optimizer(
        self, original: Function, optimizer: Optimizer, /, *args: object, **kwargs: object
    ) -> None:
        self.outsiders.made(optimizer)
        self._mark_line()
        original(optimizer, *args, **kwargs)
        self.progress.optimizer_made(optimizer)

    def _before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self.scope.records():
            self.outsiders.touch(optimizer)
            self._mark_line()
            self.phase = Phase.OPTIMIZER

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not self.scope.records():
            return
        self.models.mark_state(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            self._fill_history(optimizer)
        self.progress.updated(optimizer)
        if not self.counters.are_due:
            self.counters.observe(self.user_frames(sys._getframe()), replace=self.progress.has_updated_twice)

    def _fill_history(self, optimizer: torch.optim.LBFGS) -> None:
        """L-BFGS keeps two vectors from each iteration, and on made-up numbers it seems to converge at once."""
        if _FULL_HISTORY not in self.notes:
            (group,) = optimizer.param_groups
            with no_torch_function():
                vector = sum(weight.nbytes for weight in group['params'] if weight.is_meta)
            for _ in range(2 * group['history_size']):
                self.log.allocate(vector, MemoryKind.STATE, '')
            self.note(_FULL_HISTORY)


def on_gpu(inputs: object) -> Any:
    """`inputs` with their tensors moved."""
    return map_tensors(lambda tensor: tensor.to(GPU), inputs, objects='copy_if_needed')
