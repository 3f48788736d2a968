"""Calls of operators that a trace replaces. They are known by name, since their libraries may not be imported."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardwise._torch.library import is_operator
from shardwise.frontend.decompositions import flex, gpu_kernels, optimizer_kernels, varlen
from shardwise.ir.call_text import operator_named
from shardwise.quantised.bitsandbytes import UPDATE_8_BIT, UPDATE_32_BIT


class Replacement(NamedTuple):
    function: Callable[..., Any]  # It takes the operator's arguments, and may return NotImplemented.
    takes_tensors_for_numbers: bool = False  # Otherwise it gets a number that changes between calls as it is.


def _grouped_fallback(*args: Any, **kwargs: Any) -> Any:
    return gpu_kernels.under_autocast(operator_named("transformers.grouped_mm_fallback"), *args, **kwargs)


_BY_NAME = {
    "flex_attention": Replacement(flex.flex_attention),
    "torch_attn._varlen_attn": Replacement(varlen.torchs_varlen_attention),
    "transformers.grouped_mm_fallback": Replacement(_grouped_fallback),
    **{
        name.removesuffix(".default"): Replacement(partial(optimizer_kernels.update, name), True)
        for name in (UPDATE_8_BIT, UPDATE_32_BIT)
    },
}


def replacement_for(function: object) -> Replacement | None:
    """For an operator from `torch.ops`, an overload of one, or a higher-order operator."""
    return _BY_NAME.get(str(function).removesuffix(".default")) if is_operator(function) else None
