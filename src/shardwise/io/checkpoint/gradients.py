"""Gradients that are still adding up. They are saved and restored with the optimizer that is going to apply them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise.io.checkpoint.folder import GRADIENTS
from shardwise.io.checkpoint.objects import OBJECT, kind_of, optimizers_of
from shardwise.io.checkpoint.trees import KeyPath, key_of
from shardwise.tensor.applied_gradients import is_spent, note_kept
from shardwise.tensor.boxes import boxes_of, is_whole
from shardwise.tensor.regions import Outline, region_of

# What a checkpoint says of a gradient. Only for VALUES does it hold a tensor.
ZEROS, VALUES = "zeros", "values"


def parameters_of(name: str, thing: object) -> Iterator[tuple[KeyPath, Tensor]]:
    """The parameters of the thing's optimizers, each with the path of its gradient in a checkpoint."""
    optimizers = optimizers_of(thing)
    if not optimizers and kind_of(thing) == OBJECT:  # Such as a class that bundles a job's state.
        attributes = getattr(thing, "__dict__", {}).items()
        optimizers = {(key,): value for key, value in attributes if isinstance(value, torch.optim.Optimizer)}
    for path, optimizer in optimizers.items():
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            yield (*GRADIENTS, name, *path, str(index)), parameter


def describe(things: dict[str, Any]) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """By key, what this rank has of each gradient that is not spent; and the keys of those that ranks share."""
    described, shared = {}, set()
    for name, thing in things.items():
        for path, parameter in parameters_of(name, thing):
            gradient = parameter.grad
            if gradient is None or gradient.is_meta or is_spent(gradient):
                continue
            described[key_of(path)] = {
                "holds": ZEROS if _is_zero(gradient) else VALUES,
                "sparse_dim": gradient.sparse_dim() if gradient.is_sparse else 0,
            }
            if not is_whole(gradient) or region_of(parameter) is not None:
                shared.add(key_of(path))
    return described, shared


def merged(of_ranks: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """A split gradient has values if any rank's part has."""
    result: dict[str, dict[str, Any]] = {}
    for described in of_ranks:
        for key, description in described.items():
            if key not in result or description["holds"] == VALUES:
                result[key] = description
    return result


def savable(parameter: Tensor) -> Tensor:
    """Its gradient as a dense tensor with the whole shape. Of a table, only other ranks may have one."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    region = region_of(parameter)
    return gradient if region is None else Outline(gradient, region)


def give(parameter: Tensor, loaded: Tensor | None, description: dict[str, Any]) -> None:
    """`loaded` is laid out like the parameter, and has been filled unless it stands for zeros."""
    if loaded is None:
        parameter.grad = None
        return
    gradient = loaded.local if isinstance(loaded, Outline) else loaded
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
        return not (gradient.coalesce() if gradient.is_sparse else gradient).values().any()
    return not any(box.any() for _, box in boxes_of(gradient))
