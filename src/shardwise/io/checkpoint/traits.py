"""A tensor's traits: what it has besides its values, namely its strides, its class and its attributes.

They are saved for tensors that a load makes anew. A tensor that is filled in place keeps its own.
"""

import pickle
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import FormatError
from shardwise.io.checkpoint.pickles.names import Refused
from shardwise.io.checkpoint.pickles.ordinary import set_attributes
from shardwise.io.stored import StoredTensor
from shardwise.tensor.shards import dense_strides


def traits_of(tensor: Tensor) -> dict[str, Any]:
    """Return those of the tensor's traits that differ from a new tensor's."""
    traits: dict[str, Any] = {}
    if not tensor.is_contiguous():
        traits["strides"] = dense_strides(tensor)
    if isinstance(tensor, nn.Parameter):
        traits["is_parameter"] = True
    attributes: dict[str, Any] = {"requires_grad": True} if tensor.requires_grad else {}
    if tensor.is_leaf and (grad_dtype := getattr(tensor, "grad_dtype", tensor.dtype)) != tensor.dtype:
        attributes["grad_dtype"] = grad_dtype
    if type(tensor) in (Tensor, nn.Parameter):
        for name, value in vars(tensor).items():
            with suppress(Exception):  # Libraries hang functions and handles on tensors, which must not stop a save.
                pickle.dumps(value)
                attributes[name] = value
    if attributes:
        traits["attributes"] = attributes
    return traits


def tensor_for(stored: StoredTensor, traits: dict[str, Any]) -> Tensor:
    """Make an uninitialised CPU tensor with the stored tensor's shape and dtype, and with these traits."""
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    if "strides" in traits:
        tensor = tensor.as_strided(stored.shape, traits["strides"]).detach()
    if traits.get("is_parameter"):
        tensor = nn.Parameter(tensor, requires_grad=False)
    attributes = dict(traits.get("attributes", {}))
    for name in ("requires_grad", "grad_dtype"):
        if name in attributes:
            setattr(tensor, name, attributes.pop(name))
    try:
        set_attributes(tensor, attributes)
    except Refused as error:
        raise FormatError(f"{stored.name} is not loaded, since a stored attribute would replace a method.") from error
    return tensor
