"""Recurrent layers in operators that have rules. A GPU's fused kernels for them cannot be traced or split."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.trees import leaves

State = Sequence[Tensor]  # The hidden state, and for an LSTM the cell's.


def _recurrent(function: Any, tensor: Tensor, hidden: Any, weights: Any, *options: Any) -> Any:
    """Layer by layer, since torch's traced form leaves out the dropout between layers."""
    if torch.is_tensor(hidden) and not hidden.is_floating_point():  # The batch sizes of a packed sequence.
        return NotImplemented
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions, per_layer = 1 + bidirectional, len(weights) // layers
    tensor = tensor.transpose(0, 1) if batch_first else tensor
    finals = []
    for layer in range(layers):
        if layer and dropout and training:
            tensor = torch.dropout(tensor, dropout, True)
        own = [state[layer * directions :][:directions] for state in leaves(hidden)]
        arguments = own[0] if torch.is_tensor(hidden) else own, weights[layer * per_layer :][:per_layer]
        if not tensor.is_cpu:
            tensor, *final = _layer(function, tensor, own, arguments[1], has_biases)
            finals.append(final)
            continue
        # oneDNN's kernel for inference cannot be split, and gives other results than its fake kernel does.
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            tensor, *final = function(tensor, *arguments, has_biases, 1, 0.0, training, bidirectional, False)
        for index, state in enumerate(own):
            if final[index].ndim > state.ndim:  # Torch 2.11 traces an LSTM's final states with one more dimension.
                final[index] = final[index].reshape(state.shape)
        finals.append(final)
    return tensor.transpose(0, 1) if batch_first else tensor, *map(torch.cat, zip(*finals, strict=True))


def _layer(
    function: Any, tensor: Tensor, first: State, weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, ...]:
    """The outputs, and the final states. Each of `first` has an entry for each direction."""
    directions, outputs, finals = len(first[0]), [], []
    for direction in range(directions):
        of_input, of_hidden, *rest = weights[direction * len(weights) // directions :][: len(weights) // directions]
        input_bias, hidden_bias, *projection = rest if has_biases else [None, None, *rest]
        state, steps, order = [part[direction] for part in first], [], -1 if direction else 1
        for gates in F.linear(tensor, of_input, input_bias).unbind()[::order]:
            state = list(_STEPS[function](gates, F.linear(state[0], of_hidden, hidden_bias), *state))
            state[0] = F.linear(state[0], *projection) if projection else state[0]
            steps.append(state[0])
        outputs.append(torch.stack(steps[::order]))
        finals.append(state)
    return torch.cat(outputs, -1), *map(torch.stack, zip(*finals, strict=True))


def _cell(
    function: Any, input: Tensor, hx: object, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    if input.is_cpu:
        return NotImplemented
    state = list(leaves(hx))
    after = _STEPS[function](F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), *state)
    return after if len(after) > 1 else after[0]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> State:
    let_in, keep, new, let_out = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> State:
    given, own = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
    return (new + (given[1] + own[1]).sigmoid() * (hidden - new),)


def is_flattening_weights() -> bool:
    """Whether a recurrent layer is about to move its weights into one buffer for cuDNN. Equal addresses stop it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.nn.RNNBase.flatten_parameters.__code__:
        frame = frame.f_back
    return frame is not None


_STEPS: dict[object, Callable[..., State]] = {
    torch.lstm: _lstm_step,
    torch.gru: _gru_step,
    torch.rnn_tanh: lambda from_input, from_hidden, hidden: [(from_input + from_hidden).tanh()],
    torch.rnn_relu: lambda from_input, from_hidden, hidden: [(from_input + from_hidden).relu()],
}
RECURRENT: dict[object, Callable[..., Any]] = {
    **{function: partial(_recurrent, function) for function in _STEPS},
    torch.lstm_cell: partial(_cell, torch.lstm),
    torch.gru_cell: partial(_cell, torch.gru),
}
