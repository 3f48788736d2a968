"""Keeping only a rank's share of what eager code saves for backward, and gathering it again there.

Every rank has run the same Python on the same whole tensors, so each can drop all but its own piece with no
communication. A gathered weight is dropped altogether, since its shards still exist.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import nodes_since, saved_by, stamp_of
from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.runtime.autograd.attach import is_compiled_node
from shardwise.runtime.fallback.weights import PURPOSE
from shardwise.source import user_line
from shardwise.tensor.dtensors import padded
from shardwise.tensor.sharded import ShardedTensor
from shardwise.trees import leaves

_SMALLEST_BYTES = 2**18  # A smaller tensor is not worth a collective.
# Keys in the metadata of an autograd node.
_PIECES = "shardwise.pieces"  # The sizes of what the node holds, by address, once our hooks hide its saved tensors.
_WHOLE = "shardwise.whole"  # For a compiled module's node, the addresses of arguments that all ranks have alike.

Restore = Callable[[], Tensor]  # Returns a tensor with the memory that was dropped.


def shard_saved_tensors(
    first: int, outputs: list[Tensor], weights: list[tuple[ShardedTensor, Tensor]], job: Job | None
) -> None:
    """Shard what the autograd nodes behind `outputs` have saved, from the node with the number `first` on.

    `weights` pairs each sharded parameter with its gathered copy. With no `job`, each rank has tensors of its own, and
    only those copies are dropped.
    """
    memories: dict[int, Restore] = {_address(whole): _regathering(parameter) for parameter, whole in weights}
    pieces: dict[int, Tensor] = {}
    alive = []  # So that no other tensor gets one of those addresses meanwhile.
    for node in nodes_since(first, outputs):
        is_compiled, saved = is_compiled_node(node), list(saved_by(node))
        for raw, tensor in saved:
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
                continue
            if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
                continue
            address, nbytes = _address(tensor), tensor.untyped_storage().nbytes()
            if is_compiled and address not in node.metadata.get(_WHOLE, ()):  # It is this rank's own already.
                continue
            # A small view of much memory, as a slice of a data set is, would cost more than it saves.
            if job and address not in memories and _SMALLEST_BYTES <= nbytes <= 4 * tensor.nbytes:
                pieces[address] = _own_piece(tensor, job)
                memories[address] = partial(_joined_pieces, pieces[address], job)
            if address in memories:
                alive.append(tensor)
                raw.register_hooks(partial(_pack, [memories[address]]), _unpack)
            if address in pieces:
                node.metadata.setdefault(_PIECES, {})[_address(pieces[address])] = pieces[address].nbytes
        held = _bytes_of(tensor for _, tensor in saved)
        rest = held.keys() - memories.keys()
        if len(rest) < len(held):  # The node now has hooks, so record what else it holds.
            node.metadata.setdefault(_PIECES, {}).update({address: held[address] for address in rest})


def note_whole_arguments(first: int, arguments: object, result: object) -> None:
    """After a compiled module's call, mark its arguments as equal on all ranks, so that they may be sharded too.

    The call's autograd nodes have numbers from `first` on.
    """
    tensors = [x for x in leaves(arguments) if type(x) is Tensor and x.layout == torch.strided and not x.is_nested]
    for node in nodes_since(first, [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]):
        if is_compiled_node(node):
            node.metadata.setdefault(_WHOLE, set(map(_address, tensors)))


def bytes_saved(first: int, outputs: list[Tensor]) -> dict[int, int]:
    """Return the sizes of what the nodes behind `outputs` hold on this rank, by address, from number `first` on."""
    held: dict[int, int] = {}
    for node in nodes_since(first, outputs):
        held |= node.metadata.get(_PIECES, {}) | _bytes_of(tensor for _, tensor in saved_by(node))
    return held


def _bytes_of(tensors: Iterable[Tensor]) -> dict[int, int]:
    plain = (x for x in tensors if type(x) is Tensor and x.layout == torch.strided and not x.is_nested)
    return {_address(tensor): tensor.untyped_storage().nbytes() for tensor in plain}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _own_piece(tensor: Tensor, job: Job) -> Tensor:
    """Copy this rank's piece of the tensor's storage, as bytes. Pieces are equally long and end between elements."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    length = -(-len(memory) // (16 * job.size)) * 16
    return padded(memory[job.rank * length :][:length].clone(), (length,))


def _joined_pieces(piece: Tensor, job: Job) -> Tensor:
    spec = ops.collective_spec("all_gather", (job.everyone,), source=user_line(), name="a tensor that Python saved")
    return ops.finish(ops.begin([piece], spec))[0]


def _regathering(parameter: ShardedTensor) -> Restore:
    """Return a function that gathers the parameter again, and that raises an error if it has changed meanwhile."""
    stamp = stamp_of(parameter)

    def restore() -> Tensor:
        if stamp_of(parameter) != stamp:
            raise RuntimeError(
                f"{parameter!r} has been modified by an inplace operation, or laid out anew, since the forward that "
                "used it. Run backward before the optimizer's step, or else run forward again."
            )
        return parameter.whole(PURPOSE)

    return restore


def _pack(handed_over: list[Restore], tensor: Tensor) -> Any:
    """The pack hook. It takes the function out of its list, so that backward frees the piece along with the result."""
    return handed_over.pop(), tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())


def _unpack(packed: Any) -> Tensor:
    restore, dtype, (own_offset, shape, strides) = packed
    with torch.no_grad():
        memory = restore()
        offset = memory.storage_offset() * memory.itemsize // dtype.itemsize + own_offset
        return torch.empty(0, dtype=dtype, device=memory.device).set_(memory.untyped_storage(), offset, shape, strides)
