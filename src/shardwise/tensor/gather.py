"""Makes whole tensors from sharded ones: `sw.gather` returns copies, and `sw.gathered` changes a model in place."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.errors import Error
from shardwise.quantised.parts import map_parts, weights_of
from shardwise.source import user_line
from shardwise.tensor.aliases import moving
from shardwise.tensor.dtensors import is_dtensor
from shardwise.tensor.ledger import section
from shardwise.tensor.regions import RegionTensor, mark_optimizer_regions, region_of, wrap_region
from shardwise.tensor.sharded import Sharded, ShardedTensor, gradients_kept
from shardwise.trees import KeyPath, map_tree

_open_blocks: list[set[int]] = []  # For each `gathered` block that is running, the ids of its model's parameters.


def gather(x: object) -> Any:
    """Return the whole tensor, or the plain `state_dict()` of a module or optimizer, as one device would have it.

    The tensors are copies. Lists, tuples and dicts of these things are gathered item by item. One rank may call it
    alone, except for embedding tables and DTensors.
    """
    return _gather_tree(x, {})


@contextmanager
def gathered(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """In this block `model` is whole on every rank, so that eager code is fast and `save_pretrained` runs.

    Every rank must enter it. Afterwards the model is sharded as before, with any changes that the block made.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"gathered takes a module, not {type(model).__name__}. sw.gather takes other things.")
    if any(map(region_of, model.parameters())):
        raise Error("sharded embedding tables stay split. Pass gathered the dense part, or copy them with sw.gather.")
    attributes = [value for module in model.modules() for value in vars(module).values()]
    grads = [parameter.grad for parameter in model.parameters()]
    tensors = [*weights_of(model), *grads, *model.buffers(), *attributes]
    split = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    made_whole: list[tuple[Tensor, ShardedTensor]] = []  # Each with a tensor that has its old layout and shard.
    inside = set(map(id, model.parameters()))
    _open_blocks.append(inside)
    try:
        with _moving_together(split, model), moving(split) as mover:
            for tensor in split:
                if isinstance(tensor, ShardedTensor):  # Else it was made whole together with an alias.
                    made_whole.append((tensor, tensor.with_local(tensor.local)))
                    mover.move(tensor, whole(tensor))
        yield model
    finally:
        _open_blocks.remove(inside)
        with _moving_together(made_whole, model):
            _split_again(made_whole)


@contextmanager
def _moving_together(tensors: list[Any], model: torch.nn.Module) -> Iterator[None]:
    """Set up a block in which all ranks move these tensors of the model. With no tensors, the ranks need not meet."""
    together = section("sw.gathered") if tensors else nullcontext()
    with together, torch.inference_mode(False), torch.no_grad(), gradients_kept(model.parameters()):
        yield


def _split_again(made_whole: list[tuple[Tensor, ShardedTensor]]) -> None:
    """Shard the tensors as they were before `gathered`.

    One whose shape has changed meanwhile stays whole, until the next compiled call places it.
    """
    made_whole = [
        (tensor, before) for tensor, before in made_whole if not is_split(tensor) and tensor.shape == before.shape
    ]
    with moving(tensor for tensor, _ in made_whole) as mover:
        for tensor, before in made_whole:
            if is_split(tensor):  # The block has made it an alias of an earlier one.
                continue
            contents = before.cut(tensor)
            if (tensor.dtype, tensor.device) == (before.dtype, before.device):  # Programs still hold the old shard.
                contents.local = before.local.copy_(contents.local)
            mover.move(tensor, contents)


def is_gathered(model: torch.nn.Module) -> bool:
    """Whether the model is inside an `sw.gathered` block that covers all of its parameters."""
    return any(inside.issuperset(map(id, model.parameters())) for inside in _open_blocks)


def _gather_tree(tree: object, done: dict[int, tuple[Tensor, Tensor]]) -> Any:
    """Gather each leaf. `done` has each tensor so far with its whole copy, by id, so that tied weights stay tied."""

    def gather_leaf(_: KeyPath, x: object) -> Any:
        if isinstance(x, torch.nn.Module):
            return _gather_tree(x.state_dict(keep_vars=True), done)
        if isinstance(x, torch.optim.Optimizer):
            mark_optimizer_regions(x)
        if not isinstance(x, Tensor):
            return _gather_tree(x.state_dict(), done) if hasattr(x, "state_dict") else x
        if id(x) not in done:
            done[id(x)] = x, _gather_tensor(x)
        return done[id(x)][1]

    return map_tree(tree, gather_leaf)


def _gather_tensor(tensor: Tensor) -> Tensor:
    outline = wrap_region(tensor)
    if not isinstance(outline, RegionTensor):
        return map_parts(tensor, _whole_copy)
    return _join_sparse_regions(outline) if outline.local.is_sparse else _join_regions(outline)


def _whole_copy(tensor: Tensor) -> Tensor:
    return whole(tensor) if is_split(tensor) else tensor.detach().clone()


def is_split(tensor: object) -> bool:
    """Whether it is one of our sharded tensors, a view of one, or a DTensor."""
    return isinstance(tensor, Sharded) or is_dtensor(tensor)


def whole(tensor: Any) -> Tensor:
    """Gather a sharded tensor or a DTensor into a plain tensor."""
    result: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.whole("sw.gather")
    return result


def _join_regions(outline: RegionTensor) -> Tensor:
    """Join the ranks' regions of a tensor, one at a time, so that a rank needs room for only one beside the whole."""
    job, local = current_job(), outline.local.detach()
    regions = job.collect(lambda: outline.region)
    if sum(math.prod(region.size) for region in set(regions)) < outline.numel():
        raise Error(f"{outline!r} cannot be gathered in a job of {job.size}. Gather before the job ends.")
    result = local.new_empty(outline.shape)
    holders = {region: rank for rank, region in enumerate(regions) if all(region.size)}  # One for each nonempty region.
    for region, holder in holders.items():
        spec = ops.collective_spec("broadcast", (job.everyone,), src=holder, source=user_line(), name="sw.gather")
        box = region.cut(result)
        box.copy_(ops.finish(ops.begin([local if holder == job.rank else box], spec))[0])
    return result


def _join_sparse_regions(outline: RegionTensor) -> Tensor:
    """Join the ranks' regions of a tensor that is sparse in its rows, as the gradient of an embedding table is."""
    local = outline.local.detach().coalesce().cpu()
    parts = current_job().collect(lambda: (outline.region.offset, local.indices(), local.values()))
    indices = torch.cat([rows + offset[0] for offset, rows, _ in parts], 1)
    width = outline.shape[1]
    values = torch.cat([F.pad(part, (offset[1], width - offset[1] - part.shape[1])) for offset, _, part in parts])
    return torch.sparse_coo_tensor(indices, values, outline.shape, check_invariants=False).coalesce().to(outline.device)
