"""A pure form for a library's operator that writes to its arguments, and whose numbers change at every step."""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.ir.call_text import decoded, operator_named

_library = torch.library.Library("shardwise", "FRAGMENT")
# `call` has the operator's name and arguments, how many of the first operands it writes, and the equation of its rule.
_library.define("pure_call(Tensor[] operands, str call) -> Tensor[]")


@cache
def parsed(call: str) -> Any:
    return json.loads(call)


def _pure_call(operands: list[Tensor], call: str) -> list[Tensor]:
    """Gives the new values of those that it writes."""
    description = parsed(call)
    count = description["written"]
    written = [operand.clone(memory_format=torch.contiguous_format) for operand in operands[:count]]
    arguments = decoded(description["arguments"], [*written, *operands[count:]])
    operator_named(description["operator"])(**arguments)
    return written


def _fake_pure_call(operands: list[Tensor], call: str) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands[: parsed(call)["written"]]]


_library.impl("pure_call", _pure_call, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::pure_call", _fake_pure_call, lib=_library)
pure_call = torch.ops.shardwise.pure_call.default
