"""The implementation of `ops.drawing`, which runs a fused random kernel, such as attention with dropout.

Under the DDP wrapper, a program for one rank must draw the numbers that eager code would. Such a kernel draws its own,
so it runs with the generators set as they would be at that point.
"""

import json

import torch
from torch import Tensor

from shardwise.ir.call_text import appended_to, decode_arguments, encode_arguments, operator_named
from shardwise.ir.execute import kernel
from shardwise.ir.graph import Value
from shardwise.ir.kernels.pure_calls import parse_call
from shardwise.ir.ops import Supplier


def describe_call(op: object, arguments: object, results: list[Value | None]) -> tuple[list[Value], str]:
    """Return the `operands` and `call` arguments for `ops.drawing`, which gives only those results that are tensors."""
    operands: list[Value] = []
    places = [place for place, result in enumerate(results) if result is not None]
    call = {"operator": str(op), "arguments": encode_arguments(arguments, appended_to(operands)), "results": places}
    return operands, json.dumps(call)


def _run_call(operands: list[Tensor], call: str) -> list[Tensor]:
    description = parse_call(call)
    args, kwargs = decode_arguments(description["arguments"], operands)
    results = kernel(operator_named(description["operator"]))(*args, **kwargs)
    return [results[place] for place in description["results"]]


def _drawing(ticket: Tensor, index: int, operands: list[Tensor], call: str) -> list[Tensor]:
    with Supplier.by_number[int(ticket)].drawing(index):
        results = _run_call(operands, call)
    # A kernel gives None for some results that its traced form has as empty tensors.
    return [operands[0].new_empty(0) if result is None else result.contiguous() for result in results]


def _fake_drawing(ticket: Tensor, index: int, operands: list[Tensor], call: str) -> list[Tensor]:
    return [result.contiguous() for result in _run_call(operands, call)]


_library = torch.library.Library("shardwise", "FRAGMENT")
_library.impl("drawing", _drawing, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::drawing", _fake_drawing, lib=_library)
