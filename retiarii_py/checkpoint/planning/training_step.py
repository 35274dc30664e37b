"""The module that a plan is for, within the training step that the limit applies to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from ..._util.torch_compat import children_of
from ...profiler import Profile, profile
from ...profiler.recording.log import Phase
from ...profiler.recording.recorder import Recorder
from ...profiler.settings import Settings, call_model, check_model
from ..planned import initialize_lazy_layers, unplanned
from ..runtime.submodules import Forward, NamedModules, intercepted
from ..runtime.trace_key import input_sizes

Arguments = tuple[tuple, dict]


class NeverCalled(Exception):
    """The step does not call the module with gradients on, so no plan for it saves anything."""


class _StopAtCall(BaseException):
    """Stops the step where it calls the module, past any `except Exception` of the user's."""


class TrainingStep:
    """A training step, and the module in it that is being planned.

    Args:
        whole: The module that the step calls.
        inputs: What it is called with.
        submodule: The part of `whole` to plan, if not all of it.
        keywords: Those of `profile`.

    Attributes:
        model: The module to plan, without any plan that it had.
        baseline: The profile of the step with nothing recomputed.
    """

    def __init__(self, whole: nn.Module, inputs: object, submodule: nn.Module | None, keywords: dict[str, Any]) -> None:
        check_model(whole)
        part = whole if submodule is None else submodule
        if not any(module is part for module in whole.modules()):
            raise ValueError(f'submodule must be one of the modules of {type(whole).__name__}, not {part!r:.80}')
        self.model = unplanned(part)
        self._whole = self.model if part is whole else whole
        self._holders = [
            (children_of(parent), name, part)
            for parent in whole.modules()
            for name, child in children_of(parent).items()
            if child is part
        ]
        self._inputs = inputs
        self._keywords = keywords
        self.baseline = self.profile(self.model)
        self.settings = Settings(**keywords)

    @contextmanager
    def _substituted(self, model: nn.Module) -> Iterator[nn.Module]:
        """Puts `model` in the module's place, and gives what the step then calls."""
        try:
            for table, name, _ in self._holders:
                table[name] = model
            yield self._whole if self._holders else model
        finally:
            for table, name, original in self._holders:
                table[name] = original

    def profile(self, model: nn.Module) -> Profile:
        """The profile of the step, with `model` in the module's place."""
        with self._substituted(model) as whole:
            return profile(whole, self._inputs, **self._keywords)

    def _answered_by(self, answer: Callable[[Forward, tuple, dict], object]) -> AbstractContextManager[None]:
        """Within the block, calls of the module with gradients on go to `answer(forward, args, kwargs)`."""

        def handler(members: NamedModules, forwards: list[Forward], args: tuple, kwargs: dict) -> object:
            return answer(forwards[0], args, kwargs) if torch.is_grad_enabled() else forwards[0](*args, **kwargs)

        return intercepted({self.model: [('', self.model)]}, handler)

    def _first_call(self, whole: nn.Module, inputs: object) -> Arguments:
        def stop(forward: Forward, args: tuple, kwargs: dict) -> None:
            raise _StopAtCall(args, kwargs)

        try:
            with self._answered_by(stop), torch.enable_grad():
                call_model(whole, inputs)
        except _StopAtCall as call:
            return call.args  # type: ignore[return-value]
        raise NeverCalled

    def arguments(self) -> Arguments:
        """What the step passes to the module. Tensors that the step computes on the way are on `meta`."""
        if not self._holders:
            return self._first_call(self.model, self._inputs)
        with self.recording() as (_, arguments, _):
            return arguments

    @contextmanager
    def recording(self) -> Iterator[tuple[Recorder, Arguments, Callable[[object], torch.Tensor]]]:
        """Opens a recorder. Gives the module's arguments, and the rest of the step as a function of its output."""

        def loss(output: object) -> torch.Tensor:
            def answer(forward: Forward, args: tuple, kwargs: dict) -> object:
                return output if input_sizes(args, kwargs) == input_sizes(*arguments) else forward(*args, **kwargs)

            with self._answered_by(answer):
                return self.settings.compute_loss(call_model(whole, inputs))

        with (
            self._substituted(self.model) as whole,
            Recorder(self.settings.gpu, self.settings.precision) as recorder,
            recorder.borrow(whole, training=True),
        ):
            inputs = recorder.adopt(self._inputs)
            recorder.phase = Phase.FORWARD
            with recorder.autocast():
                arguments = self._first_call(whole, inputs)
            initialize_lazy_layers(self.model, *arguments)
            yield recorder, arguments, loss
