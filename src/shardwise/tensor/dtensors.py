"""DTensor as an exchange format: reading one as a shard of ours, and making one."""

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
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and nobody has a DTensor without it.
    return module is not None and isinstance(tensor, module.DTensor)


def mesh_of(device_mesh: Any) -> Mesh | None:
    """The shape of a DeviceMesh, if it holds all of the job's ranks in order."""
    if device_mesh.mesh.flatten().tolist() != list(range(torch.distributed.get_world_size())):
        return None
    names, shape = device_mesh.mesh_dim_names, tuple(device_mesh.shape)
    return Mesh(**dict(zip(names, shape, strict=True))) if names else Mesh(*shape)


def dtensor_placement(tensor: Any) -> Placement | None:
    """None if the DTensor is whole, or is laid out in a way that we have no name for."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, shape = mesh_of(tensor.device_mesh), tuple(tensor.shape)
    if mesh is None or any(type(entry) not in (Shard, Replicate) for entry in tensor.placements):
        return None
    layout = parse_layout(",".join(f"S{p.dim}" if p.is_shard() else "R" for p in tensor.placements), shape, mesh)
    return Placement.of(mesh, layout) if is_plain(layout, shape, mesh) else None


def padded(local: Tensor, shape: Shape) -> Tensor:
    if local.shape == shape:
        return local
    result = local.new_zeros(shape)
    result[tuple(map(slice, local.shape))] = local
    return result


def to_dtensor(shard: Tensor, shape: Shape, mesh: Mesh, layout: Layout, rank: int, device_mesh: Any = None) -> Tensor:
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
def _device_mesh(device_type: str, mesh: Mesh, job: object) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.names)
