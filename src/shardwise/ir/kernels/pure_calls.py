"""The operator `pure_call`: a pure form for a library's operator that writes to its arguments.

It copies the operands that would be written, runs the operator on the copies, and returns them. A number that changes
at every step can be passed to it as a tensor, so that the graph stays the same.
"""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.ir.call_text import decode_arguments, operator_named

_library = torch.library.Library("shardwise", "FRAGMENT")
# `call` is JSON. It has the operator's name and arguments, how many of the first operands the operator writes, and the
# equation of its sharding rule.
_library.define("pure_call(Tensor[] operands, str call) -> Tensor[]")


@cache
def parse_call(call: str) -> Any:
    """Parse a call's JSON, once. Do not change the result."""
    return json.loads(call)


def _pure_call(operands: list[Tensor], call: str) -> list[Tensor]:
    """Run the call, and return the new values of the operands that it writes."""
    description = parse_call(call)
    count = description["written"]
    written = [operand.clone(memory_format=torch.contiguous_format) for operand in operands[:count]]
    arguments = decode_arguments(description["arguments"], [*written, *operands[count:]])
    operator_named(description["operator"])(**arguments)
    return written


def _fake_pure_call(operands: list[Tensor], call: str) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands[: parse_call(call)["written"]]]


_library.impl("pure_call", _pure_call, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::pure_call", _fake_pure_call, lib=_library)
pure_call = torch.ops.shardwise.pure_call.default
