"""Composite tensors: subclasses that keep their values in other tensors, their *parts*.

A quantised weight's parts are its packed bytes and its scales. The composite stays what its library made it, and only
the parts are traced, sharded, sent and saved. The largest part is the *payload*. In plans and pins, it goes by the
composite's own name.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from shardwise._torch.tracing import MODULE_PARAMETERS
from shardwise.quantised.bitsandbytes import PackedParameter, finish_setting_up, wrap

# For each layer that has been prepared, the payloads of its own composite weights, by name.
known_payloads = WeakKeyDictionary[nn.Module, dict[str, Tensor]]()


def is_composite(value: object) -> bool:
    return is_composite_class(type(value))  # type: ignore[arg-type]


@cache
def is_composite_class(kind: type) -> bool:
    """Whether the class is a `PackedParameter`, or a tensor subclass with `__tensor_flatten__` from outside torch.

    Torch's own subclasses, such as DTensors and nested tensors, have other meanings.
    """
    if issubclass(kind, PackedParameter):
        return True
    can_be_flattened = hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")
    return issubclass(kind, Tensor) and can_be_flattened and not kind.__module__.startswith("torch.")


def parts_of(composite: Any) -> dict[str, Tensor]:
    """Return a composite's parts, by the attribute paths that lead to them. The payload comes first."""
    if isinstance(composite, PackedParameter):
        return {"payload": composite.payload, **composite.scales()}
    parts: dict[str, Tensor] = {}
    for name in composite.__tensor_flatten__()[0]:
        inner = getattr(composite, name)
        if is_composite(inner):
            parts |= {f"{name}.{path}": part for path, part in parts_of(inner).items()}
        else:
            parts[name] = inner
    largest = max(parts, key=lambda name: parts[name].numel())
    return {largest: parts[largest], **parts}


def payload_of(tensor: Tensor) -> Tensor:
    """Return a composite's payload. Return any other tensor as it is."""
    return next(iter(parts_of(tensor).values())) if is_composite(tensor) else tensor


def map_parts(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change` to each part, and return a composite of the same kind. Apply it to any other tensor directly.

    For a weight from bitsandbytes this returns only the changed payload, as its `state_dict` has only that.
    """
    if not is_composite(tensor):
        return change(tensor)
    if isinstance(tensor, PackedParameter):
        return change(tensor.payload)
    names, settings = tensor.__tensor_flatten__()
    parts = {name: map_parts(getattr(tensor, name), change) for name in names}
    result: Tensor = type(tensor).__tensor_unflatten__(parts, settings, tensor.shape, tensor.stride())
    return result


def named_parts(named: Iterable[tuple[str, Tensor]], only_frozen: bool = False) -> dict[str, Tensor]:
    """Return the tensors by name, with each composite replaced by its parts.

    With `only_frozen`, a composite that requires a gradient is left as it is.
    """
    found = {}
    for name, tensor in named:
        if is_composite(tensor) and not (only_frozen and tensor.requires_grad):
            (_, payload), *others = parts_of(tensor).items()
            found[name] = payload
            found |= {f"{name}.{path}": part for path, part in others}
        else:
            found[name] = tensor
    return found


def prepare_layer(layer: nn.Module) -> None:
    """Make composites of the layer's own bitsandbytes weights, and record all its payloads. No values change."""
    for name, weight in vars(layer)[MODULE_PARAMETERS].items():
        if type(weight) is not nn.Parameter:
            wrap(weight, layer)
            if isinstance(weight, PackedParameter):
                finish_setting_up(weight)
            if is_composite(weight):
                known_payloads.setdefault(layer, {})[name] = payload_of(weight)


def format_of(composite: Any) -> str:
    """Return a name for the composite's quantisation format, such as "nf4", or else the name of its class."""
    state = vars(composite).get("quant_state") if isinstance(composite, PackedParameter) else None
    return type(composite).__name__ if state is None else str(state.quant_type)


def named_weights(module: nn.Module, remove_duplicate: bool = True, only_frozen: bool = False) -> dict[str, Tensor]:
    """Like `module.named_parameters()`, with each quantised weight replaced by its parts. It prepares the layers."""
    for layer in module.modules():
        prepare_layer(layer)
    return named_parts(module.named_parameters(remove_duplicate=remove_duplicate), only_frozen)


def weights_of(module: nn.Module, only_frozen: bool = False) -> list[Tensor]:
    """Return the tensors of `named_weights`, each once."""
    weights = named_weights(module, only_frozen=only_frozen).values()
    return list({id(weight): weight for weight in weights}.values())
