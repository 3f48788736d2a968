"""Recurrent layers in operators that have sharding rules. A GPU's fused kernels for them cannot be traced or split."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.trees import leaves

HiddenState = Sequence[Tensor]  # The hidden state, and for an LSTM also the cell state.


def _recurrent(function: Any, tensor: Tensor, hidden: Any, weights: Any, *options: Any) -> Any:
    """Compute `function`, which is `torch.lstm` or the like, one layer at a time.

    Even on the CPU, torch's traced form will not do for several layers, since it leaves out the dropout between them.
    """
    if torch.is_tensor(hidden) and not hidden.is_floating_point():  # The batch sizes of a packed sequence.
        return NotImplemented
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions = 2 if bidirectional else 1
    weights_per_layer = len(weights) // layers
    if batch_first:
        tensor = tensor.transpose(0, 1)
    finals = []
    for layer in range(layers):
        if layer > 0 and dropout and training:
            tensor = torch.dropout(tensor, dropout, True)
        initial = [state[layer * directions :][:directions] for state in leaves(hidden)]
        layer_weights = weights[layer * weights_per_layer :][:weights_per_layer]
        if tensor.is_cpu:
            hx = initial[0] if torch.is_tensor(hidden) else initial
            # oneDNN's kernel for inference cannot be split, and gives other results than its fake kernel does.
            with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
                tensor, *final = function(tensor, hx, layer_weights, has_biases, 1, 0.0, training, bidirectional, False)
            for index, state in enumerate(initial):
                if final[index].ndim > state.ndim:  # Torch 2.11 traces an LSTM's final states with one more dimension.
                    final[index] = final[index].reshape(state.shape)
        else:
            tensor, *final = _unrolled_layer(function, tensor, initial, layer_weights, has_biases)
        finals.append(final)
    if batch_first:
        tensor = tensor.transpose(0, 1)
    return tensor, *map(torch.cat, zip(*finals, strict=True))


def _unrolled_layer(
    function: Any, tensor: Tensor, initial: HiddenState, weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, ...]:
    """Compute one layer, a time step at a time. Returns the outputs, and then the final states.

    Each tensor of `initial` has an entry for each direction.
    """
    directions = len(initial[0])
    weights_per_direction = len(weights) // directions
    outputs, finals = [], []
    for direction in range(directions):
        input_weight, hidden_weight, *rest = weights[direction * weights_per_direction :][:weights_per_direction]
        input_bias, hidden_bias, *projection = rest if has_biases else [None, None, *rest]
        order = 1 if direction == 0 else -1
        state = [part[direction] for part in initial]
        steps = []
        for from_input in F.linear(tensor, input_weight, input_bias).unbind()[::order]:
            from_hidden = F.linear(state[0], hidden_weight, hidden_bias)
            state = list(_STEPS[function](from_input, from_hidden, *state))
            if projection:
                state[0] = F.linear(state[0], *projection)
            steps.append(state[0])
        outputs.append(torch.stack(steps[::order]))
        finals.append(state)
    return torch.cat(outputs, -1), *map(torch.stack, zip(*finals, strict=True))


def _cell(
    function: Any, input: Tensor, hx: object, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """Compute `torch.lstm_cell` or `torch.gru_cell` on a GPU. `function` is `torch.lstm` or `torch.gru`."""
    if input.is_cpu:
        return NotImplemented
    state = list(leaves(hx))
    after = _STEPS[function](F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), *state)
    return after if len(after) > 1 else after[0]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> HiddenState:
    input_gate, forget_gate, cell_gate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> HiddenState:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (hidden - new),)


def is_flattening_weights() -> bool:
    """Whether the caller is inside `RNNBase.flatten_parameters`, which moves the weights into one buffer for cuDNN.

    That method gives up if two weights have the same address. So a trace stops it by answering each `data_ptr` with 0.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.nn.RNNBase.flatten_parameters.__code__:
        frame = frame.f_back
    return frame is not None


# One time step of each kind of layer, from the projections of the input and of the hidden state, and from the state.
_STEPS: dict[object, Callable[..., HiddenState]] = {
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
