"""Quantised tensors in a checkpoint, where each is stored as its parts.

A composite is a tensor subclass that consists of plain tensors, its parts. The largest part, which holds the packed
values, is its payload. The others are scales and the like.
"""

from typing import Any

from torch import Tensor, nn

from shardwise.errors import FormatError
from shardwise.quantised.bitsandbytes import STATE_DICT_KEYS, PackedParameter
from shardwise.quantised.parts import format_of, is_composite, parts_of, payload_of
from shardwise.trees import is_container, map_tree

_DESCRIPTION = "tensor subclass"  # The key that marks a dict as a flattened tensor.


def unpack_weights(state: dict[str, Any]) -> dict[str, Any]:
    """Replace each quantised weight in a module's state dict by its parts, in place, and return the dict.

    The payload keeps the weight's key. The other parts get longer keys that name the format, so that a model in another
    format refuses them.
    """
    quantised = {key: value for key, value in state.items() if is_composite(value)}
    for key, weight in quantised.items():
        if isinstance(weight, PackedParameter):  # The layer's own entries for its scales are partly copies and text.
            own = tuple(key.removesuffix("weight") + name for name in STATE_DICT_KEYS)
            for other in [other for other in state if other.startswith(own)]:
                del state[other]
        (_, payload), *others = parts_of(weight).items()
        state[key] = payload
        state.update({f"{key}.{format_of(weight)}.{path}": part for path, part in others})
    return state


def repack_weights(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Undo `unpack_weights` for `load_state_dict`, once the parts of the module's weights have been filled."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    by_payload = {id(payload_of(weight)): weight for _, weight in named if is_composite(weight)}
    quantised = {key: by_payload[id(value)] for key, value in state.items() if id(value) in by_payload}
    for key, weight in quantised.items():
        state[key] = weight
        for path in list(parts_of(weight))[1:]:
            del state[f"{key}.{format_of(weight)}.{path}"]
    return state


def flatten_composites(state: object) -> Any:
    """Return a copy of any other state, with a dict in place of each composite.

    The dict has the parts and a description of the tensor, since a load may have to make it anew.
    """

    def flatten(_: object, value: Any) -> Any:
        if not is_composite(value):
            return value
        if isinstance(value, PackedParameter):
            return value.payload
        names, settings = value.__tensor_flatten__()
        parts = {name: flatten_composites(getattr(value, name)) for name in names}
        return {_DESCRIPTION: (type(value), settings, tuple(value.shape), value.stride()), **parts}

    return map_tree(state, flatten, shares=True)


def unflatten_composites(state: object) -> Any:
    """Undo `flatten_composites`, by making a composite from each such dict."""

    def unflatten(_: object, value: Any) -> Any:
        if not is_container(value) or not _is_flattened(value):
            return value
        kind, *description = value[_DESCRIPTION]
        if not (isinstance(kind, type) and issubclass(kind, Tensor)):
            raise FormatError(f"the checkpoint is damaged: {kind!r} is not a tensor class.")
        parts = {name: unflatten_composites(part) for name, part in value.items() if name != _DESCRIPTION}
        return kind.__tensor_unflatten__(parts, *description)  # type: ignore[attr-defined]

    return map_tree(state, unflatten, lambda value: is_container(value) and not _is_flattened(value), shares=True)


def _is_flattened(value: object) -> bool:
    return isinstance(value, dict) and _DESCRIPTION in value
