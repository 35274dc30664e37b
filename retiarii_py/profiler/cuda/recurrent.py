"""LSTM, GRU and plain RNN layers as one cuDNN call, where the meta device would unroll them.

cuDNN does not publish the sizes of its reserve and workspace. They are taken to be what the algorithm needs: the
reserve holds each step's gates and states for backward, and the workspace one layer's gates for all steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._util.torch_compat import CUDNN_RNN_BACKWARD_NAME, CUDNN_RNN_NAME

if TYPE_CHECKING:
    from ..recording.recorder import Recorder

# Vectors of the hidden size kept for each step: the gates, and the LSTM's cell or the GRU's recurrent candidate.
_KEPT = {'lstm': 5, 'gru': 4, 'rnn_tanh': 1, 'rnn_relu': 1}
_GATES = {'lstm': 4, 'gru': 3, 'rnn_tanh': 1, 'rnn_relu': 1}
MODES = tuple(_GATES)


@dataclass
class _RecurrentCall:
    """One call's sizes, in elements.

    Attributes:
        states: How many of the tensors after the input are initial states. The rest are weights.
        width: Of the output, in both directions.
        reserve: What forward keeps for backward.
        workspace: What each pass borrows.
        copies_weights: Whether autocast makes cuDNN gather the weights into a new buffer.
    """

    recorder: Recorder
    states: int
    width: int
    reserve: int
    workspace: int
    flops: int
    copies_weights: bool


class _CudnnRnn(torch.autograd.Function):
    """Allocates what cuDNN does, in its order. A tensor that is only made and deleted is there for the log."""

    @staticmethod
    def forward(ctx: Any, call: _RecurrentCall, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.shapes = [tensor.shape for tensor in rest]
        ctx.set_materialize_grads(False)
        states = rest[: call.states]
        weights = rest[call.states :]
        flat = x.new_empty(sum(weight.numel() for weight in weights) if call.copies_weights else 0)
        dense = x.contiguous()
        outputs = (x.new_empty(*x.shape[:-1], call.width), *(x.new_empty(state.shape) for state in states))
        workspace = x.new_empty(call.workspace)
        ctx.save_for_backward(x, outputs[0], x.new_empty(call.reserve), flat, *states)
        ctx.matrices = [weight for weight in weights if weight.dim() == 2]
        call.recorder.note_kernel(CUDNN_RNN_NAME, call.flops, (x, states[0], ctx.matrices))
        del dense, workspace
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *state_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _RecurrentCall = ctx.call
        x, output, _, _, state = ctx.saved_tensors[:5]
        held = (x.contiguous(), output.new_empty(output.shape) if grad is None else grad.contiguous())
        grads: list[Tensor | None] = [x.new_empty(shape) for shape in (x.shape, *ctx.shapes[: call.states])]
        workspace = x.new_empty(call.workspace)
        shapes = ctx.shapes[call.states :]
        learns = any(ctx.needs_input_grad[2 + call.states :])
        if learns:
            sizes = [shape.numel() for shape in shapes]
            grads += [
                part.view(shape) for part, shape in zip(x.new_empty(sum(sizes)).split(sizes), shapes, strict=True)
            ]
        else:
            grads += [None] * len(shapes)
        call.recorder.note_kernel(CUDNN_RNN_BACKWARD_NAME, call.flops * (1 + learns), (x, state, ctx.matrices))
        del held, workspace
        return None, *grads


def recurrent(recorder: Recorder, mode: str, packed: bool, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Stands in for `aten.lstm`, `aten.gru`, `aten.rnn_tanh` and `aten.rnn_relu`, padded or packed."""
    hidden, weights, _, layers, dropout, train, bidirectional = args[1:] if packed else args[:-1]
    batch_first = not packed and args[-1]
    states = list(hidden) if mode == 'lstm' else [hidden]
    if x.shape[-1] != weights[0].shape[1]:
        raise RuntimeError(f'input.size(-1) must be equal to input_size: {x.shape[-1]} and {weights[0].shape[1]}')
    if torch.is_autocast_enabled('cuda') and x.dtype != torch.float64:
        x, *states = (tensor.to(torch.get_autocast_dtype('cuda')) for tensor in (x, *states))
    elif x.dtype != weights[0].dtype:
        raise RuntimeError(f'Input type ({x.dtype}) and weight type ({weights[0].dtype}) should be the same')
    steps = x.numel() // x.shape[-1]
    directions = 2 if bidirectional else 1
    size = states[-1].shape[-1]
    width = states[0].shape[-1] * directions
    between_layers = (layers - 1) * width * (2 if dropout else 1)
    call = _RecurrentCall(
        recorder,
        states=len(states),
        width=width,
        reserve=steps * (layers * directions * size * _KEPT[mode] + between_layers) if train else 0,
        workspace=steps * (directions * size * _GATES[mode] + min(layers - 1, 2) * width),
        flops=2 * steps * sum(weight.numel() for weight in weights if weight.dim() == 2),
        copies_weights=x.dtype != weights[0].dtype,
    )
    recorder.note("cuDNN's reserve and workspace for recurrent layers are estimated from the gates they must hold")
    output, *last = _CudnnRnn.apply(call, x.transpose(0, 1) if batch_first else x, *states, *weights)
    return output.transpose(0, 1) if batch_first else output, *last
