"""Converts between torch's DTensors and our shards. DTensor serves only as a format for arguments and results."""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.text import format_layout, is_plain, parse_layout
from shardwise.tensor.shards import Placement


def is_dtensor(tensor: object) -> bool:
    """Whether it is a DTensor. This does not import their module."""
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and nobody has a DTensor without it.
    return module is not None and isinstance(tensor, module.DTensor)


def mesh_of(device_mesh: Any) -> Mesh | None:
    """Return the `Mesh` with the shape of a `DeviceMesh`, or None unless that has all of the job's ranks in order."""
    if device_mesh.mesh.flatten().tolist() != list(range(torch.distributed.get_world_size())):
        return None
    names = device_mesh.mesh_dim_names
    shape = tuple(device_mesh.shape)
    return Mesh(**dict(zip(names, shape, strict=True))) if names else Mesh(*shape)


def dtensor_placement(tensor: Any) -> Placement | None:
    """Return a DTensor's placement, or None if it is whole or none of our layouts describes it."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, shape = mesh_of(tensor.device_mesh), tuple(tensor.shape)
    if mesh is None or any(type(entry) not in (Shard, Replicate) for entry in tensor.placements):
        return None
    layout = parse_layout(",".join(f"S{p.dim}" if p.is_shard() else "R" for p in tensor.placements), shape, mesh)
    return Placement.of(mesh, layout) if is_plain(layout, shape, mesh) else None


def padded(local: Tensor, shape: Shape) -> Tensor:
    """Pad a DTensor's local tensor with zeros, up to the shape that our shards have on every rank."""
    if local.shape == shape:
        return local
    result = local.new_zeros(shape)
    result[tuple(map(slice, local.shape))] = local
    return result


def to_dtensor(shard: Tensor, shape: Shape, mesh: Mesh, layout: Layout, rank: int, device_mesh: Any = None) -> Tensor:
    """Make a DTensor from one rank's shard, without its padding. The layout must be one that `is_plain` accepts."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    sizes = list(shape)
    for split in layout.splits:
        sizes[split.dim] = sum(box.size[split.dim] for box in Layout((split,)).boxes(shape, mesh, rank))
    entries = format_layout(layout, shape, mesh).split(",")
    return DTensor.from_local(
        shard[tuple(map(slice, sizes))].contiguous(),
        device_mesh or _device_mesh(shard.device.type, mesh, torch.distributed.group.WORLD),
        [Replicate() if entry == "R" else Shard(int(entry[1:])) for entry in entries],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


@lru_cache(maxsize=8)
def _device_mesh(device_type: str, mesh: Mesh, world: object) -> Any:
    """Make a `DeviceMesh`. The default process group `world` is only a key, so that a new job gets a new mesh."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.names)
