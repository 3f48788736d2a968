"""Wraps the quantised weights of bitsandbytes, so that their packed bytes can be sharded.

A `Params4bit` or `Int8Params` is itself the packed bytes. Sharding it would change its class, by which PEFT and
transformers recognise it. So it first becomes a subclass of its own class, which keeps the bytes in an attribute. This
module never imports the library.
"""

import copy
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import become, new_wrapper, no_torch_function, set_attributes
from shardwise._torch.tracing import PARAMETER_MARK, is_traced, schema_of
from shardwise.trees import map_leaves

# The prefixes of the entries that a layer's `state_dict` has for its scales, beside "weight".
STATE_DICT_KEYS = ("weight.", "SCB", "weight_format")
# The operators of its optimizers, and how many elements of 8-bit state share a scale.
UPDATE_8_BIT = "bitsandbytes.optimizer_update_8bit_blockwise.default"
UPDATE_32_BIT = "bitsandbytes.optimizer_update_32bit.default"
STATE_BLOCK = 256


class PackedParameter(Tensor):
    """A bitsandbytes weight whose packed bytes are in `payload`, a separate tensor that may be sharded.

    Operators on the weight run on the payload. The weight keeps all of the library's attributes.
    """

    payload: Tensor
    library_class: Any  # `Params4bit` or `Int8Params`.

    __torch_function__ = no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return an instance of the library's own class. Libraries make a new weight with `type(weight)(...)`."""
        return cls.library_class(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = map_leaves((args, kwargs or {}), PackedParameter, lambda weight: weight.payload)
        result = op(*plain_args, **plain_kwargs)
        if schema_of(op).is_mutating and result is plain_args[0]:
            return args[0]
        return result

    def scales(self) -> dict[str, Tensor]:
        """Return the other tensors that the weight's values depend on, by the attribute paths that lead to them."""
        attributes = vars(self)
        if (state := attributes.get("quant_state")) is None:
            # An int8 weight. Its layer's first call moves the scales from the weight to the layer's state.
            if attributes["SCB"] is None:
                return {"SCB": attributes["matmul_state"].SCB}
            return {"SCB": attributes["SCB"]}
        found = {"absmax": state.absmax, "code": state.code}
        if state.nested:
            found |= {"offset": state.offset, "state2.absmax": state.state2.absmax, "state2.code": state.state2.code}
        return {f"quant_state.{name}": tensor for name, tensor in found.items()}

    @property
    def data(self) -> Tensor:
        return self.payload.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        payload = value.payload if isinstance(value, PackedParameter) else value
        attributes = vars(value if isinstance(value, PackedParameter) else self).copy()
        if (payload.shape, payload.dtype, payload.device) != (self.shape, self.dtype, self.device):
            if is_traced(payload):
                raise RuntimeError("a traced step cannot give a quantised weight another shape, dtype or device")
            become(self, _wrapper_for(payload, self.library_class))
        vars(self).update(attributes, payload=payload)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        payload = self.payload.to(*args, **kwargs)
        if payload is self.payload:
            return self
        moved = _wrapper_for(payload, self.library_class)
        attributes = vars(moved)
        attributes.update(vars(self), payload=payload)
        if attributes.get("quant_state") is not None:
            attributes["quant_state"].to(payload.device)
        else:
            attributes.update(CB=payload, SCB=self.scales()["SCB"].to(payload.device))
        return moved

    def data_ptr(self) -> int:
        return self.payload.data_ptr()

    def untyped_storage(self) -> Any:
        return self.payload.untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.payload.numpy(force=force)

    def tolist(self) -> Any:
        return self.payload.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.payload!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedParameter":
        result = memo[id(self)] = _wrapper_for(self.payload, self.library_class)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def __copy__(self) -> "PackedParameter":
        result = _wrapper_for(self.payload, self.library_class)
        vars(result).update(vars(self))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the library's own class, so that loading the file does not need shardwise."""
        attributes = {name: x for name, x in vars(self).items() if name not in ("payload", "matmul_state")}
        attributes.pop(PARAMETER_MARK, None)
        return self.library_class, (self.payload, False), attributes, None, None, set_attributes


def wrap(weight: Any, layer: Any) -> None:
    """If the weight is a frozen, packed one from bitsandbytes, turn it into a `PackedParameter`, in place."""
    library = getattr(sys.modules.get("bitsandbytes"), "nn", None)
    if library is None or type(weight) not in (library.Params4bit, library.Int8Params):
        return
    is_4_bit = type(weight) is library.Params4bit
    if is_4_bit:
        is_packed = weight.quant_state is not None
    else:
        is_packed = weight.dtype == torch.int8 and isinstance(layer, library.Linear8bitLt) and not weight.is_meta
    if not is_packed or weight.requires_grad:
        return
    payload = weight.data
    if not is_4_bit:
        # The library keeps the same bytes under a second name. They must be one tensor, to be sharded as one.
        weight.CB = payload
        weight.matmul_state = layer.state
        if weight.SCB is None:
            weight.SCB = layer.state.SCB
    elif hasattr(layer, "support_avx512bf16_for_cpu"):
        # On such a CPU, the layer's first evaluation would replace the weight with a whole one in another format.
        layer.support_avx512bf16_for_cpu = False
    become(weight, _wrapper_for(payload, type(weight)))


def finish_setting_up(weight: PackedParameter) -> None:
    """Move an int8 weight's bytes and scales into its layer's state, as the layer's first call would.

    If a compiled call did that, it would store a copy of the weight.
    """
    attributes = vars(weight)
    if attributes.get("CB") is not None:
        attributes["matmul_state"].CB = weight.payload
        attributes["matmul_state"].SCB = attributes["SCB"]
        attributes["CB"] = None


def _wrapper_for(payload: Tensor, library_class: type) -> PackedParameter:
    with torch.inference_mode(payload.is_inference()):
        wrapper: PackedParameter = new_wrapper(_subclass_of(library_class), payload.shape, payload)
    wrapper.payload = payload
    return wrapper


@cache
def _subclass_of(library_class: type) -> Any:
    """Make a class that derives from `PackedParameter` and the library's class, whose name it takes.

    Libraries test the name too.
    """
    return type(library_class.__name__, (PackedParameter, library_class), {"library_class": library_class})
