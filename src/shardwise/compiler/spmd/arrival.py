"""The wait node for an input that is still in flight when the program starts."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node

aten = torch.ops.aten

_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("await_input(Tensor ticket, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")


def ticket_for(wait: Callable[[], Tensor], is_only_read: bool = False) -> Tensor:
    ticket = torch.zeros(1, device="cpu")
    ticket.untyped_storage().__dict__.update(wait=wait, is_only_read=is_only_read)
    return ticket


def only_read(graph: Graph) -> set[int]:
    """The inputs in flight that only products and joins read. No compiler turns those into writes or aliases."""

    def just_reads(node: Node) -> bool:
        if node.op is aten.cat.default:
            return all(operand.shape != node.values[0].shape for operand in node.operands)
        return node.op in (aten.mm.default, aten.bmm.default) or memory_owner(node.values[0]).node is not node

    others = [value for node in graph.nodes if not (node.values and just_reads(node)) for value in node.operands]
    at_risk = set(map(memory_owner, [*others, *graph.outputs]))
    waits = (node for node in graph.nodes if node.op is arrive and node.values[0] not in at_risk)
    return {graph.inputs.index(node.operands[0]) for node in waits}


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
