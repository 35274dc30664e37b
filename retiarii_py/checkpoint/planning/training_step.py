"""The module that a plan is for, within the training step that the limit applies to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from ...profiler import Profile, profile
from ...profiler.recording.log import Phase
from ...profiler.recording.recorder import Recorder
from ...profiler.settings import Settings, call_model, check_model
from ..planned import initialize_lazy_layers, unplanned
from ..runtime.submodules import Members, Step, intercepted
from ..runtime.trace_key import sizes

Arguments = tuple[tuple, dict]


class NeverCalled(Exception):
    """The step does not call the module with gradients on, so no plan for it saves anything."""


class _Called(BaseException):
    """Stops the step where it calls the module, past any `except Exception` of the user's."""


class TrainingStep:
    """`model` is `whole` or a module inside it. A step calls `whole` with `inputs`, under `profile`'s `keywords`."""

    def __init__(self, whole: nn.Module, inputs: Any, submodule: nn.Module | None, keywords: dict[str, Any]) -> None:
        check_model(whole)
        part = whole if submodule is None else submodule
        if not any(module is part for module in whole.modules()):
            raise ValueError(f'submodule must be one of the modules of {type(whole).__name__}, not {part!r:.80}')
        self.model = unplanned(part)
        self._whole = self.model if part is whole else whole
        self._holders = [
            (parent._modules, name, part)
            for parent in whole.modules()
            for name, child in parent._modules.items()
            if child is part
        ]
        self._inputs, self._keywords = inputs, keywords
        self.baseline = self.profile(self.model)
        self.settings = Settings(**keywords)

    @contextmanager
    def _with(self, model: nn.Module) -> Iterator[nn.Module]:
        try:
            for table, name, _ in self._holders:
                table[name] = model
            yield self._whole if self._holders else model
        finally:
            for table, name, original in self._holders:
                table[name] = original

    def profile(self, model: nn.Module) -> Profile:
        """The profile of the step, with `model` in the module's place."""
        with self._with(model) as whole:
            return profile(whole, self._inputs, **self._keywords)

    def _answered_by(self, answer: Callable[[Step, tuple, dict], Any]) -> AbstractContextManager[None]:
        def handler(members: Members, steps: list[Step], args: tuple, kwargs: dict) -> Any:
            return answer(steps[0], args, kwargs) if torch.is_grad_enabled() else steps[0](*args, **kwargs)

        return intercepted({self.model: [('', self.model)]}, handler)

    def _first_call(self, whole: nn.Module, inputs: Any) -> Arguments:
        def stop(forward: Step, args: tuple, kwargs: dict) -> None:
            raise _Called(args, kwargs)

        try:
            with self._answered_by(stop), torch.enable_grad():
                call_model(whole, inputs)
        except _Called as call:
            return call.args  # type: ignore[return-value]
        raise NeverCalled

    def arguments(self) -> Arguments:
        """What the step passes to the module. Tensors that the step computes on the way are on `meta`."""
        if not self._holders:
            return self._first_call(self.model, self._inputs)
        with self.recording() as (_, arguments, _):
            return arguments

    @contextmanager
    def recording(self) -> Iterator[tuple[Recorder, Arguments, Callable[[Any], torch.Tensor]]]:
        """Opens a recorder. Gives the module's arguments, and the rest of the step as a function of its output."""

        def loss(output: Any) -> torch.Tensor:
            def answer(forward: Step, args: tuple, kwargs: dict) -> Any:
                return output if sizes(args, kwargs) == sizes(*arguments) else forward(*args, **kwargs)

            with self._answered_by(answer):
                return self.settings.compute_loss(call_model(whole, inputs))

        with (
            self._with(self.model) as whole,
            Recorder(self.settings.gpu, self.settings.precision) as recorder,
            recorder.borrow(whole, training=True),
        ):
            inputs = recorder.adopt(self._inputs)
            recorder.phase = Phase.FORWARD
            with recorder.autocast():
                arguments = self._first_call(whole, inputs)
            initialize_lazy_layers(self.model, *arguments)
            yield recorder, arguments, loss
