"""Saving and restoring gradients that are still accumulating.

They are saved with the optimizer that is going to apply them. Each has a description, which says whether it is all
zeros and whether it is sparse. A gradient that the optimizer has applied, and that the loop is about to drop, is not
saved.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.io.checkpoint.folder import GRADIENTS
from shardwise.io.checkpoint.objects import OBJECT, kind_of, optimizers_of
from shardwise.io.checkpoint.trees import KeyPath, key_of
from shardwise.tensor.applied_gradients import is_spent, note_kept
from shardwise.tensor.boxes import boxes_of, is_whole
from shardwise.tensor.regions import RegionTensor, region_of

# What a checkpoint says of a gradient. Only for VALUES does it hold a tensor.
ZEROS, VALUES = "zeros", "values"


def parameters_of(name: str, obj: object) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yield each parameter of the object's optimizers, with the path of its gradient in a checkpoint."""
    optimizers = optimizers_of(obj)
    if not optimizers and kind_of(obj) == OBJECT:  # Such as a class that bundles a job's state.
        attributes = getattr(obj, "__dict__", {}).items()
        optimizers = {(key,): value for key, value in attributes if isinstance(value, torch.optim.Optimizer)}
    for path, optimizer in optimizers.items():
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            yield (*GRADIENTS, name, *path, str(index)), parameter


def describe(objects: dict[str, Any]) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """Return this rank's description of each gradient to save, by key, and the keys of those that are sharded."""
    described, sharded = {}, set()
    for name, obj in objects.items():
        for path, parameter in parameters_of(name, obj):
            gradient = parameter.grad
            if gradient is None or gradient.is_meta or is_spent(gradient):
                continue
            described[key_of(path)] = {
                "holds": ZEROS if _is_zero(gradient) else VALUES,
                "sparse_dim": gradient.sparse_dim() if gradient.is_sparse else 0,
            }
            if not is_whole(gradient) or region_of(parameter) is not None:
                sharded.add(key_of(path))
    return described, sharded


def merge_descriptions(of_ranks: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Combine the ranks' descriptions of sharded gradients. One has values if any rank's shard has."""
    result: dict[str, dict[str, Any]] = {}
    for described in of_ranks:
        for key, description in described.items():
            if key not in result or description["holds"] == VALUES:
                result[key] = description
    return result


def dense_gradient(parameter: Tensor) -> Tensor:
    """Return the parameter's gradient as a dense tensor with the whole shape.

    For a sharded embedding table, only other ranks may have a gradient. Then this rank's part is zeros.
    """
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    region = region_of(parameter)
    return gradient if region is None else RegionTensor(gradient, region)


def restore(parameter: Tensor, loaded: Tensor | None, description: dict[str, Any]) -> None:
    """Set the parameter's gradient to `loaded`, made sparse or zero as its description says.

    `loaded` is sharded like the parameter. It has been filled unless it stands for zeros.
    """
    if loaded is None:
        parameter.grad = None
        return
    gradient = loaded.local if isinstance(loaded, RegionTensor) else loaded
    if description["holds"] == ZEROS:
        for _, box in boxes_of(gradient):
            box.zero_()
    if description["sparse_dim"]:
        gradient = gradient.to_sparse(description["sparse_dim"])
    if gradient.device != parameter.device:
        gradient = gradient.to(parameter.device)
    parameter.grad = gradient
    note_kept(gradient)


def _is_zero(gradient: Tensor) -> bool:
    if gradient.layout != torch.strided:
        if gradient.is_sparse:
            gradient = gradient.coalesce()
        return not gradient.values().any()
    return not any(box.any() for _, box in boxes_of(gradient))
