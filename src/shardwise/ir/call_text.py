"""Writing an operator's arguments as JSON, so that one of our operators can carry another's call in a string.

A graph with such calls needs no Python objects, and so can be cached, compared among ranks and compiled like any other.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from shardwise.ir.graph import Value
from shardwise.trees import map_leaves

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def encode_arguments(arguments: object, place_of: Callable[[Any], int]) -> Any:
    """Turn arguments into plain data for `json.dumps`. Each tensor becomes its index in the caller's list."""

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, (torch.Tensor, Value)):
            return {"<tensor>": place_of(leaf)}
        if isinstance(leaf, torch.device):
            return {"<device>": leaf.type}
        if isinstance(leaf, _CONSTANTS):
            return {"<torch>": str(leaf).removeprefix("torch.")}
        return int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)

    return map_leaves(arguments, (torch.Tensor, Value, torch.device, torch.SymInt, torch.SymFloat, *_CONSTANTS), encode)


def decode_arguments(data: Any, tensors: Sequence[Any]) -> Any:
    """Reverse `encode_arguments`, with lists for tuples. `{"<number>": index}` gives the one number in that tensor."""
    if isinstance(data, list):
        return [decode_arguments(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "<tensor>" in data:
        return tensors[data["<tensor>"]]
    if "<number>" in data:
        return tensors[data["<number>"]].item()
    if "<device>" in data:
        return torch.device(data["<device>"])
    if "<torch>" in data:
        return getattr(torch, data["<torch>"])
    return {name: decode_arguments(item, tensors) for name, item in data.items()}


def appended_to(tensors: list[Any]) -> Callable[[Any], int]:
    """Make a `place_of` for `encode_arguments` that collects the tensors in this list."""

    def place_of(tensor: Any) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    return place_of


def operator_named(name: str) -> Any:
    """Look up an operator by a name such as "aten.add.Tensor"."""
    return reduce(getattr, name.split("."), torch.ops)
