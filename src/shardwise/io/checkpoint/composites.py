"""Quantised tensors in a checkpoint, where each is stored as its parts."""

from typing import Any

from torch import Tensor, nn

from shardwise.errors import FormatError
from shardwise.quantised.bitsandbytes import STATE_DICT_KEYS, PackedParameter
from shardwise.quantised.parts import format_of, is_composite, parts_of
from shardwise.trees import is_container, map_tree

_DESCRIPTION = "tensor subclass"  # The key that marks a dict as a flattened tensor.


def with_parts_of_weights(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state with a quantised weight's payload under its key, and its other parts under longer ones.

    Those name the format, so that a model in another format refuses them.
    """
    for key, weight in [(key, value) for key, value in state.items() if is_composite(value)]:
        if isinstance(weight, PackedParameter):  # The layer's own entries for its scales are partly copies and text.
            own = tuple(key.removesuffix("weight") + name for name in STATE_DICT_KEYS)
            for other in [other for other in state if other.startswith(own)]:
                del state[other]
        (_, state[key]), *others = parts_of(weight).items()
        state.update({f"{key}.{format_of(weight)}.{path}": part for path, part in others})
    return state


def without_parts_of_weights(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """The reverse, for `load_state_dict`, once the module's own parts have been filled."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    by_payload = {id(next(iter(parts_of(x).values()))): x for _, x in named if is_composite(x)}
    for key, weight in [(key, by_payload[id(x)]) for key, x in state.items() if id(x) in by_payload]:
        state[key] = weight
        for path in list(parts_of(weight))[1:]:
            del state[f"{key}.{format_of(weight)}.{path}"]
    return state


def flattened(state: object) -> Any:
    """Any other state, with a dict in place of each composite. A load may have to make those anew."""

    def flatten(_: object, value: Any) -> Any:
        if not is_composite(value):
            return value
        if isinstance(value, PackedParameter):
            return value.payload
        names, settings = value.__tensor_flatten__()
        parts = {name: flattened(getattr(value, name)) for name in names}
        return {_DESCRIPTION: (type(value), settings, tuple(value.shape), value.stride()), **parts}

    return map_tree(state, flatten, shares=True)


def unflattened(state: object) -> Any:
    """The reverse of `flattened`."""

    def unflatten(_: object, value: Any) -> Any:
        if not is_container(value) or not _is_flattened(value):
            return value
        kind, *description = value[_DESCRIPTION]
        if not (isinstance(kind, type) and issubclass(kind, Tensor)):
            raise FormatError(f"the checkpoint is damaged: {kind!r} is no class of tensors.")
        parts = {name: unflattened(part) for name, part in value.items() if name != _DESCRIPTION}
        return kind.__tensor_unflatten__(parts, *description)  # type: ignore[attr-defined]

    return map_tree(state, unflatten, lambda value: is_container(value) and not _is_flattened(value), shares=True)


def _is_flattened(value: object) -> bool:
    return isinstance(value, dict) and _DESCRIPTION in value
