"""Private names that make torch.compile keep our operators where the user wrote them."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch._guards import TracingContext
from torch._library.effects import EffectType
from torch._ops import OpOverload

from shardwise.source import is_user_file

if TYPE_CHECKING:
    from torch._inductor.pattern_matcher import Match

F = TypeVar("F", bound=Callable[..., Any])


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Mark an operator as having an effect, so that its calls are never dropped, merged or reordered."""
    library._register_effectful_op(name, EffectType.ORDERED)


def keep_in_place(start: OpOverload, wait: OpOverload) -> None:
    """Stop Inductor from running an ordered `wait` before work that precedes it, and from recomputing either operator.

    Call this from their fake kernels, which run before Inductor's passes: importing Inductor up front takes seconds.
    """
    if "torch._inductor.fx_passes.joint_graph" in sys.modules:
        _register_with_inductor(start, wait)


@cache
def _register_with_inductor(start: OpOverload, wait: OpOverload) -> None:
    """Add the patterns and the lowering that `keep_in_place` needs, once."""
    from torch._inductor import lowering, pattern_matcher
    from torch._inductor.fx_passes import joint_graph, post_grad
    from torch._inductor.virtualized import V

    def save_result(match: "Match", *args: object, **kwargs: object) -> None:
        """Keep the result. Activation checkpointing would recompute it, which breaks an ordered operator."""
        match.output_node().meta.pop("recompute", None)

    def begin_region(match: "Match", *args: object, **kwargs: object) -> None:
        """Start a new region at the wait. Inductor moves work down to its use, but never into another region."""
        node = match.output_node()
        while node.op != "root":
            if "mutation_region_id" in node.meta:
                node.meta["mutation_region_id"] += 1
            node = node.next

    def lower(*args: object, **kwargs: object) -> Any:
        """Make the wait depend on all earlier buffers, or `reorder_for_peak_memory` could move it up."""
        earlier, count = [buffer.get_name() for buffer in V.graph.buffers], len(V.graph.operations)
        result = lowering.fallback_handler(wait, add_to_fallback_set=False)(*args, **kwargs)
        for operation in V.graph.operations[count:]:
            V.graph.additional_buffer_deps[operation.get_operation_name()].update(earlier)
        return result

    for patterns, operators, handler in [
        (joint_graph.patterns, (start, wait), save_result),
        (joint_graph.patterns, (wait,), begin_region),
        (post_grad.pass_patterns[0], (wait,), begin_region),  # Splitting off backward resets the regions.
    ]:
        pattern_matcher.register_graph_pattern(
            pattern_matcher.CallFunctionVarArgs(torch.ops.higher_order.with_effects),
            extra_check=partial(_calls_one_of, operators),
            pass_dict=cast(Any, patterns),
        )(handler)
    lowering.register_lowering(wait, type_promotion_kind=None)(lower)


def _calls_one_of(operators: tuple[OpOverload, ...], match: "Match") -> bool:
    return match.output_node().args[1] in operators


def constant_when_compiled(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def traced_line() -> str:
    """Return the `file:line` of the user's code that Dynamo is tracing, or "" if there is none."""
    frames = [frame for frame in TracingContext.extract_stack() if is_user_file(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def is_operator(function: object) -> bool:
    """Whether it is an operator from `torch.ops`, an overload of one, or a higher-order operator."""
    return type(function).__module__.startswith(("torch._ops", "torch._higher_order_ops"))
