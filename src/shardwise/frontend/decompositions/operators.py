"""Calls of operators that a trace replaces. They are known by name, since their libraries may not be imported."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardwise._torch.library import is_operator
from shardwise.frontend.decompositions import flex, gpu_kernels, optimizer_kernels, varlen
from shardwise.ir.call_text import operator_named
from shardwise.quantised.bitsandbytes import UPDATE_8_BIT, UPDATE_32_BIT


class Replacement(NamedTuple):
    """What a trace calls in place of an operator."""

    function: Callable[..., Any]  # It takes the operator's arguments, and may return NotImplemented.
    takes_tensors_for_numbers: bool = False  # Whether it gets each traced scalar as a 0-d tensor on the CPU.


def _grouped_fallback(*args: Any, **kwargs: Any) -> Any:
    """Replace the grouped product that transformers uses where torch's own cannot serve."""
    operator = operator_named("transformers.grouped_mm_fallback")
    return gpu_kernels.grouped_mm_under_autocast(operator, *args, **kwargs)


def _optimizer_update(name: str) -> Replacement:
    return Replacement(partial(optimizer_kernels.update, name), takes_tensors_for_numbers=True)


_BY_NAME = {
    "flex_attention": Replacement(flex.flex_attention),
    "torch_attn._varlen_attn": Replacement(varlen.torch_varlen_attention),
    "transformers.grouped_mm_fallback": Replacement(_grouped_fallback),
    UPDATE_8_BIT.removesuffix(".default"): _optimizer_update(UPDATE_8_BIT),
    UPDATE_32_BIT.removesuffix(".default"): _optimizer_update(UPDATE_32_BIT),
}


def replacement_for(function: object) -> Replacement | None:
    """Look up an operator from `torch.ops`, an overload of one, or a higher-order operator."""
    if not is_operator(function):
        return None
    return _BY_NAME.get(str(function).removesuffix(".default"))
