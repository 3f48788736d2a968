"""What we change in Inductor while it compiles one of our graphs. Every change is undone afterwards.

A *border* is an operator that no fusion or rewrite may cross, such as the start of a collective or the wait for it. The
schedule has put work between those two on purpose. A *ticket* is the tensor that a start returns and its wait takes.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from shardwise._torch.patching import replaced_attribute, replaced_entries
from shardwise._torch.tracing import OpOverload
from shardwise.trees import map_leaves


@contextmanager
def adjusted_inductor(borders: Collection[OpOverload]) -> Iterator[None]:
    """Apply all of the changes in this file."""
    from torch._inductor import config
    from torch._inductor.virtualized import V

    mark_borders, fusion_policy = _border_guards(borders)
    with (
        _rewriting_within(borders),
        _summing_accurately(),
        _splitting_only_even_loops(),
        _sending_one_copy(),
        _freeing_what_was_lent(),
        _expanding_indices(),
        config.patch({"_pre_fusion_custom_pass": mark_borders, "post_grad_custom_post_pass": _read_first}),
        V.set_choices_handler(fusion_policy),
    ):
        yield


@contextmanager
def _rewriting_within(borders: Collection[OpOverload]) -> Iterator[None]:
    """Keep the pattern matcher from joining operators on both sides of a border, by showing it each as a write.

    A batched product counts as a border too. Otherwise attention that was written out would become a kernel that takes
    a seed.
    """
    from torch._inductor import pattern_matcher

    def is_border(node: torch.fx.Node) -> bool:
        return node.target in borders or node.target is torch.ops.aten.bmm.default or is_write(node)

    is_write = pattern_matcher.is_mutation_op
    with replaced_attribute(pattern_matcher, "is_mutation_op", is_border):
        yield


@contextmanager
def _summing_accurately() -> Iterator[None]:
    """Have every float32 sum of variable length made in chunks, which keeps a long one accurate.

    Inductor would assume that a sum that is short in the traced call stays short.
    """
    from torch._inductor.codegen.cpp import CppKernel

    def needs_chunks(kernel: Any, reduction: str, dtype: torch.dtype, *rest: object) -> bool:
        varies = any(getattr(size, "free_symbols", None) for size in kernel.call_ranges[kernel.reduction_depth :])
        return (varies and (reduction, dtype) == ("sum", torch.float32)) or decide(kernel, reduction, dtype, *rest)

    decide: Any = CppKernel.need_use_acc_helper
    with replaced_attribute(CppKernel, "need_use_acc_helper", needs_chunks):
        yield


@contextmanager
def _splitting_only_even_loops() -> Iterator[None]:
    """Let Inductor split a CPU loop in two only if its length is known to divide.

    It splits a loop that has an index such as `i // 256`, and silently drops the remainder of its length.
    """
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.virtualized import V
    from torch.utils._sympy.functions import FloorDiv

    def has_a_remainder(node: Any) -> bool:
        body = node.node.get_default_sizes_body()[1]
        lengths = body.var_ranges
        indices = (index for index in body.indexing_exprs.values() if hasattr(index, "find"))
        divisions = (division.args for index in indices for division in index.find(FloorDiv))
        is_multiple = V.graph.sizevars.statically_known_multiple_of
        return any(x in lengths and by.is_Integer and not is_multiple(lengths[x], int(by)) for x, by in divisions)

    def split_if_even(scheduling: Any, nodes: list[Any]) -> Any:
        is_element_wise = not any(node.group[1][1] for node in nodes)
        return split(scheduling, nodes) if is_element_wise and not any(map(has_a_remainder, nodes)) else nodes

    split: Any = CppScheduling.try_loop_split
    with replaced_attribute(CppScheduling, "try_loop_split", split_if_even):
        yield


@contextmanager
def _sending_one_copy() -> Iterator[None]:
    """Give a collective's start contiguous tensors, and give its wait the very same ones.

    Inductor would otherwise make a contiguous copy for each of the two.
    """
    from torch._inductor import ir, lowering

    ours, sent = torch.ops.shardwise, dict[torch.fx.Node, Any]()

    def for_start(node: torch.fx.Node, given: Any, *rest: Any) -> tuple[Any, dict[str, Any]]:
        sent[node] = map_leaves(given, ir.IRNode, ir.ExternKernel.require_contiguous)
        return (sent[node], *rest), {}

    def for_wait(node: torch.fx.Node, ticket: Any, given: Any, *rest: Any) -> tuple[Any, dict[str, Any]]:
        return (ticket, sent.get(node.all_input_nodes[0], given), *rest), {}

    constraints = dict.fromkeys((ours.start.default, ours.start_rows.default), for_start)
    with replaced_entries(
        lowering._maybe_layout_constraints,
        constraints | dict.fromkeys((ours.wait.default, ours.wait_rows.default), for_wait),
    ):
        yield


@contextmanager
def _freeing_what_was_lent() -> Iterator[None]:
    """Free buffers that may not be reused after their last use, which Inductor never does by itself.

    A ticket is such a buffer, and it keeps its collective's results alive.
    """
    from torch._inductor.codegen.wrapper import FreeLine, PythonWrapperCodegen
    from torch._inductor.virtualized import V

    def free(wrapper: Any, buffer: Any) -> None:
        plain_free(wrapper, buffer)
        name, graph = buffer.get_name(), V.graph
        is_gone = name in graph.removed_buffers or name in wrapper.freed or name in graph.graph_inputs
        if name in graph.never_reuse_buffers and not is_gone and name not in graph.get_output_names():
            wrapper.freed.add(name)
            wrapper.writeline(FreeLine(wrapper, buffer))

    plain_free: Any = PythonWrapperCodegen.codegen_free
    with replaced_attribute(PythonWrapperCodegen, "codegen_free", free):
        yield


@contextmanager
def _expanding_indices() -> Iterator[None]:
    """Have Inductor only expand an index whose strides it wants, where it would ask sympy for the simplest form.

    That search takes a sixth of the time to compile. A stride that stayed hidden would only give a slower load.
    """
    import sympy  # type: ignore[import-untyped]
    from torch._inductor import sizevars

    with replaced_attribute(sizevars, "sympy", SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})):
        yield


def _read_first(graph: torch.fx.Graph) -> None:
    """Copy all that is to be written before the first write. The copies fuse away, unless a write would spoil them.

    Earlier passes drop what looks like a no-op, so that a swap of two inputs would read one after overwriting it.
    """
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    # A patch is made in place only if its result is written straight back.
    writes = [write for write in writes if write.all_input_nodes[-1].target is not torch.ops.aten.index_put.default]
    for write in writes:
        graph.output_node().prepend(copy := graph.call_function(torch.ops.aten.clone.default, write.args[1:2]))
        copy.meta["val"] = write.all_input_nodes[-1].meta["val"].clone()
        write.update_arg(1, copy)
    for write in writes:
        graph.output_node().prepend(write)


def _is_lent(operation: object) -> bool:
    """Whether an operation returns memory that the graph does not own: a ticket, or an input that was in flight."""
    from torch._inductor.ir import MultiOutput

    kernel = operation.inputs[0] if isinstance(operation, MultiOutput) else operation
    ours = torch.ops.shardwise
    return getattr(kernel, "op_overload", None) in (
        ours.start.default,
        ours.start_rows.default,
        ours.await_input.default,
    )


def _border_guards(borders: Collection[OpOverload]) -> tuple[Callable[[list[Any]], list[Any]], Any]:
    """Return a pass that numbers the regions between borders, and a policy that fuses only within a region."""
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    regions: dict[str, int] = {}

    def mark(nodes: list[Any]) -> list[Any]:
        count = 0
        for node in nodes:
            if getattr(node.node, "op_overload", None) in borders:
                count += 1
                # Inductor may give a start a copy of its own, which the wait's arguments would not protect.
                V.graph.never_reuse_buffers.update(read.name for read in node.read_writes.reads)
            if _is_lent(node.node):
                V.graph.never_reuse_buffers.update(node.get_buffer_names())
            regions.update({part.get_name(): count for part in node.get_nodes()})
        return nodes

    class WithinRegions(InductorChoices):
        @staticmethod
        def can_fuse(scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
            first, second = (regions[node.get_nodes()[0].get_name()] for node in (node1, node2))
            return first == second and InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)

    return mark, WithinRegions()
