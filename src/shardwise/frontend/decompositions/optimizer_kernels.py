"""The kernels of bitsandbytes' optimizers in a traced step. The library's own kernel runs on each rank's shard.

Such a kernel writes to its arguments, so it is recorded as a `pure_call` (ir/kernels/pure_calls.py). That carries an
equation like einsum's, which says how the operands may be split: dimensions with one letter are split alike, and those
with `_` stay whole.
"""

import json
from typing import Any

from torch import Tensor

from shardwise._torch.tracing import schema_of
from shardwise.ir.call_text import operator_named
from shardwise.ir.kernels.pure_calls import pure_call
from shardwise.quantised.bitsandbytes import STATE_BLOCK, UPDATE_8_BIT

_WRITTEN = ("p", "state1", "state2", "absmax1", "absmax2")  # The schema names more, which the kernels only read.
_BY_ELEMENT = ("p", "g", "state1", "state2")  # These have an element for each of the weight's.
_BY_BLOCK = ("absmax1", "absmax2")  # These have one for each block of 8-bit state.


def update(name: str, *args: Any, **kwargs: Any) -> Any:
    """Trace a call of the operator `name`. Numbers that change, such as the learning rate, come as CPU tensors."""
    parameters = schema_of(operator_named(name)).parameters
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    if given.get("unorm_vec") is not None:  # LAMB and LARS take norms of the whole tensor inside the kernel.
        return NotImplemented
    numbers = {parameter.name for parameter in parameters if parameter.type in ("int", "float")}
    written = [key for key in _WRITTEN if given.get(key) is not None]
    # The names of all operands. `pure_call` takes those that it writes first.
    keys = written + [key for key, value in given.items() if isinstance(value, Tensor) and key not in written]
    weight = given["p"]
    are_alike = all(given[key].shape == weight.shape for key in keys if key in _BY_ELEMENT)

    operands, terms = [], []
    for key in keys:
        operand = given[key]
        term = "_" * operand.ndim
        if are_alike and name != UPDATE_8_BIT and key in _BY_ELEMENT:
            term = "abcdefghijklmnop"[: weight.ndim]
        elif are_alike and name == UPDATE_8_BIT and weight.numel() % STATE_BLOCK == 0:  # Split only between blocks.
            if key in _BY_ELEMENT:
                operand = operand.reshape(-1, STATE_BLOCK)
                term = "b_"
            elif key in _BY_BLOCK:
                term = "b"
        operands.append(operand)
        terms.append(term)

    arguments = dict(given)
    for index, key in enumerate(keys):
        tag = "<number>" if key in numbers else "<tensor>"
        arguments[key] = {tag: index}
    equation = f"{','.join(terms)}->{','.join(terms[: len(written)])}"
    call = {"operator": name, "arguments": arguments, "written": len(written), "equation": equation}
    for key, result in zip(written, pure_call(operands, json.dumps(call)), strict=True):
        given[key].copy_(result.reshape(given[key].shape))
    return None
