"""Private names that make torch.compile keep our operators where the user wrote them."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch._guards import TracingContext
from torch._library.effects import EffectType

from shardwise.source import is_user_file

F = TypeVar("F", bound=Callable[..., Any])


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Calls of such operators are never dropped, merged, recomputed or swapped with each other."""
    library._register_effectful_op(name, EffectType.ORDERED)


def keep_after_earlier_work(op: Any) -> None:
    """Stop Inductor from running this ordered operator before work that precedes it in the program.

    Call this from the fake kernel, which runs before Inductor's passes: importing Inductor up front takes seconds.
    """
    if "torch._inductor.fx_passes.joint_graph" in sys.modules:
        _register_with_inductor(op)


@cache
def _register_with_inductor(op: Any) -> None:
    from torch._inductor import lowering, pattern_matcher
    from torch._inductor.fx_passes import joint_graph, post_grad
    from torch._inductor.virtualized import V

    def begin_region(match: Any, *args: Any, **kwargs: Any) -> None:
        """`reorder_for_locality`, and fusions such as addmm, sink work to its use: but not into another region."""
        node = match.output_node()
        while node.op != "root":
            if "mutation_region_id" in node.meta:
                node.meta["mutation_region_id"] += 1
            node = node.next

    def lower(*args: Any, **kwargs: Any) -> Any:
        """`reorder_for_peak_memory` takes any order that the dependencies allow."""
        earlier, count = [buffer.get_name() for buffer in V.graph.buffers], len(V.graph.operations)
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        for operation in V.graph.operations[count:]:
            V.graph.additional_buffer_deps[operation.get_operation_name()].update(earlier)
        return result

    for patterns in (joint_graph.patterns, post_grad.pass_patterns[0]):  # Splitting off backward resets the regions.
        pattern_matcher.register_graph_pattern(
            pattern_matcher.CallFunctionVarArgs(torch.ops.higher_order.with_effects),
            extra_check=lambda match: match.output_node().args[1] is op,
            pass_dict=cast(Any, patterns),
        )(begin_region)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def constant_when_compiled(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def traced_line() -> str:
    """`file:line` of the user's code that Dynamo is tracing, or ""."""
    frames = [frame for frame in TracingContext.extract_stack() if is_user_file(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
