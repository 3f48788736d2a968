"""Inputs that are still in flight when a program starts, because a collective of the caller's is to deliver them.

The program gets a ticket in place of such an input: a small tensor that carries a function which waits. The operator
`arrive` calls that function, and the scheduler puts it as late as it can.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node

aten = torch.ops.aten

_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("await_input(Tensor ticket, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")


def ticket_for(wait: Callable[[], Tensor], is_only_read: bool = False) -> Tensor:
    """Make the ticket for an input that `wait` will return. If the program only reads it, it need not be copied."""
    ticket = torch.zeros(1, device="cpu")
    ticket.untyped_storage().__dict__.update(wait=wait, is_only_read=is_only_read)
    return ticket


def read_only_arrivals(graph: Graph) -> set[int]:
    """The indices of the inputs in flight that only matrix products and concatenations read, maybe through views.

    No compiler turns those operators into writes or aliases, so such an input is safe without a copy.
    """

    def just_reads(node: Node) -> bool:
        if node.op is aten.cat.default:
            return all(operand.shape != node.values[0].shape for operand in node.operands)
        return node.op in (aten.mm.default, aten.bmm.default) or memory_owner(node.values[0]).node is not node

    other_reads = [value for node in graph.nodes if not (node.values and just_reads(node)) for value in node.operands]
    at_risk = set(map(memory_owner, [*other_reads, *graph.outputs]))
    arrivals = (node for node in graph.nodes if node.op is arrive and node.values[0] not in at_risk)
    return {graph.inputs.index(node.operands[0]) for node in arrivals}


def _arrive(ticket: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    carried = ticket.untyped_storage().__dict__
    arrived: Tensor = carried["wait"]().detach()
    if carried["is_only_read"] and not arrived.storage_offset():
        return arrived.contiguous()
    # A copy, because the program may write to this memory while the caller still holds the waited tensor.
    return arrived.clone(memory_format=torch.contiguous_format)


def _fake_arrive(ticket: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


_library.impl("await_input", _arrive, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::await_input", _fake_arrive, lib=_library)

arrive = torch.ops.shardwise.await_input.default
