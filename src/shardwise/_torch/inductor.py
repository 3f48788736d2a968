"""Inductor as a function from an FX graph to Python source, and from that source to a callable."""

import math
import re
import shutil
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise._torch import kernels
from shardwise._torch.patching import replaced_attribute, replaced_entries
from shardwise._torch.symbols import Symbols
from shardwise._torch.tracing import OpOverload
from shardwise.folders import explaining_folders
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, Symbol
from shardwise.trees import map_leaves

_SETTINGS: dict[str, Any] = {
    # These move starts later or waits earlier, which undoes the schedule.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "reorder_for_compute_comm_overlap": False,
    # Inputs are checked once, by the caller.
    "size_asserts": False,
    "alignment_asserts": False,
    # The source is what is kept, and it must be made afresh to be seen.
    "fx_graph_cache": False,
    "cpp_wrapper": False,
    "benchmark_harness": False,
    "cpu_backend": "cpp",
    "memory_planning": False,  # With one pool for all buffers, any result would keep them all alive.
    **kernels.NO_PROBES,
    "triton.cudagraphs": False,
}
_LENGTH = Size.of(Symbol("s0", 1 << 20, 1 << 20))  # Of a kernel for any length, at a typical value.
_LARGE_ALLOCATOR = "empty_large"
_GPU_INDEX = re.compile(
    r"""(_DeviceGuard\(|set_device\(|get_raw_stream\(|type='cuda', index=|['"]cuda:|stream(?=\d))\d+"""
)

Types = Sequence[tuple[tuple[Any, ...], torch.dtype, torch.device]]
PythonKernels = dict[OpOverload, Callable[..., Any]]


class Generated(NamedTuple):
    source: str
    constants: dict[str, torch.Tensor]
    cpp_kernels: dict[str, str]  # The text of those that the source calls.
    conditions: Sequence[Condition] = ()

    def on_gpu(self, index: int) -> "Generated":
        """The same code for another GPU of the same kind."""
        constants = {name: x.to(f"cuda:{index}") if x.is_cuda else x for name, x in self.constants.items()}
        return self._replace(source=_GPU_INDEX.sub(rf"\g<1>{index}", self.source), constants=constants)

    @property
    def aligns_its_inputs(self) -> bool:
        """GPU kernels take their inputs to start at multiples of 16 bytes. Torch 2.11 leaves that to the caller."""
        return "misaligned" in self.source


@contextmanager
def compiling(
    types: Types, borders: Collection[OpOverload], any_length: bool
) -> Iterator[tuple[list[torch.Tensor], Symbols]]:
    """Our settings, and fake contiguous inputs of these (shape, dtype, device); with `any_length`, of any one length.

    Operators on different sides of one of `borders` are never fused, so the borders stay where the graph has them.
    """
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode

    symbols = Symbols(lambda: "Inductor's code", for_inductor=True)
    fake_mode = FakeTensorMode(shape_env=symbols.env, allow_non_fake_inputs=True)
    with fake_mode:
        inputs = [
            torch.empty(symbols.traced((_LENGTH,) if any_length and shape else shape), dtype=dtype, device=device)
            for shape, dtype, device in types
        ]
    # If what is read twice is stored, no layer adds up the whole residual stream again, and layers share kernels.
    settings = _SETTINGS if any_length else _SETTINGS | {"realize_reads_threshold": 1}
    # On a GPU its rewrites pad products and make softmax one pass. On a CPU none of them gains.
    settings = settings | {"pattern_matcher": any(device.type == "cuda" for *_, device in types)}
    mark_borders, fusion_policy = _border_guards(borders)
    with (
        torch.no_grad(),
        symbols.current(),
        _rewriting_within(borders),
        _summing_accurately(),
        _splitting_only_even_loops(),
        _sending_one_copy(),
        _freeing_what_was_lent(),
        tracing(TracingContext(fake_mode)),
        config.patch(settings | {"_pre_fusion_custom_pass": mark_borders, "post_grad_custom_post_pass": _read_first}),
        autograd_config.patch(enable_autograd_cache=False),
        V.set_choices_handler(fusion_policy),
    ):
        yield inputs, symbols


@explaining_folders()
def generate(
    module: torch.fx.GraphModule,
    types: Types,
    borders: Collection[OpOverload],
    any_length: bool,
    direct: Collection[OpOverload] = (),
    large_bytes: float = math.inf,
    unknowns: Sequence[Size] = (),
) -> Generated:
    """Takes the arguments of `compiling`. The code takes the `unknowns` last, or with `any_length` that length.

    `load` supplies the `direct` operators, since the dispatcher costs more than a small transfer, and the allocator
    for CPU buffers of `large_bytes` or more.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.virtualized import V

    from shardwise._torch.wrapper import Wrapper

    compiled: list[Any] = []
    wrappers: list[Wrapper] = []

    def use_our_wrapper(nodes: list[Any]) -> list[Any]:
        """For this graph only. Registering it for the device would change the user's own `torch.compile` too."""
        wrappers.append(Wrapper({op: _name_of(op) for op in direct}, _LARGE_ALLOCATOR, large_bytes))
        V.graph.wrapper_code = wrappers[-1]
        return nodes

    def compile_inner(inner: torch.fx.GraphModule, inner_inputs: list[torch.Tensor], **options: Any) -> Any:
        # The source is run without AOTAutograd's wrappers, which is right only if they have nothing to do.
        assert len(inner_inputs) == len(inputs), "AOTAutograd changed the inputs"
        assert _output_count(inner) == _output_count(module), "AOTAutograd changed the outputs"
        compiled.append(compile_fx_inner(inner, inner_inputs, **options))
        return compiled[-1]

    with (
        compiling(types, borders, any_length) as (inputs, symbols),
        config.patch(_post_fusion_custom_pass=use_our_wrapper),
    ):
        inputs += symbols.traced(list(unknowns))
        if any_length:  # Newer releases do not read sizes off the inputs.
            with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
                module.graph.placeholder("length")
            module.recompile()
            inputs.append(next((x.shape[0] for x in inputs if x.ndim), 0))  # type: ignore[arg-type]
        compile_fx(module, inputs, inner_compile=compile_inner)
        (wrapper,), (code,) = wrappers, compiled
        source, cpp_kernels = wrapper.completed(code.source_code), wrapper.cpp_kernels
        conditions = symbols.conditions(only_for_values=True) if unknowns else []
        return Generated(source, dict(code.constants or {}), cpp_kernels, conditions)


@explaining_folders()
def libraries_for(codes: Sequence[Generated], share_of_cores: float = 1) -> list[bytes]:
    """The libraries with their C++ kernels. They are built together, since each build spends seconds on the headers."""
    return kernels.libraries_for([text for code in codes for text in code.cpp_kernels.values()], share_of_cores)


def load(
    generated: Generated, direct: PythonKernels, empty_large: Callable[..., torch.Tensor] | None = None
) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """The callable empties the list that it is given. GPU kernels come from Inductor's own cache, or are built."""
    scope: dict[str, Any] = {_name_of(op): function for op, function in direct.items()}
    scope |= {**generated.constants, _LARGE_ALLOCATOR: empty_large}
    functions: dict[str, Callable[..., None]] = {}
    for library in libraries_for([generated]):
        functions |= kernels.load(library)
    scope |= {name: functions[kernels.name_of(text)] for name, text in generated.cpp_kernels.items()}
    with explaining_folders():
        exec(compile(generated.source, "<generated by Inductor>", "exec"), scope)
    call: Callable[[list[Any]], Sequence[torch.Tensor]] = scope["call"]
    return call


@explaining_folders()
def has_cpp_compiler() -> bool:
    """Whether the one that Inductor would use is there, with Python's headers. Inductor itself is slow to ask."""
    from torch._inductor import config

    names = config.cpp.cxx if isinstance(config.cpp.cxx, (list, tuple)) else [config.cpp.cxx]
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    has_headers = any(Path(folder, "Python.h").exists() for folder in folders if folder)
    return has_headers and any(shutil.which(name) for name in names if name)


def _name_of(op: OpOverload) -> str:
    return str(op).replace(".", "_")


def _output_count(module: torch.fx.GraphModule) -> int:
    return len(module.graph.output_node().args[0])  # type: ignore[arg-type]


@contextmanager
def _rewriting_within(borders: Collection[OpOverload]) -> Iterator[None]:
    """No rewrite joins operators from both sides of a border. Inductor already keeps that promise around writes.

    A batched product is a border too, or attention that was written out would become a kernel that takes a seed.
    """
    from torch._inductor import pattern_matcher

    def is_border(node: torch.fx.Node) -> bool:
        return node.target in borders or node.target is torch.ops.aten.bmm.default or is_write(node)

    is_write = pattern_matcher.is_mutation_op
    with replaced_attribute(pattern_matcher, "is_mutation_op", is_border):
        yield


@contextmanager
def _summing_accurately() -> Iterator[None]:
    """A sum of any length is made in chunks. Inductor would assume that it stays short, if it is so now."""
    from torch._inductor.codegen.cpp import CppKernel

    def needs_chunks(kernel: Any, reduction: str, dtype: torch.dtype, *rest: object) -> bool:
        varies = any(getattr(size, "free_symbols", None) for size in kernel.call_ranges[kernel.reduction_depth :])
        return (varies and (reduction, dtype) == ("sum", torch.float32)) or decide(kernel, reduction, dtype, *rest)

    decide: Any = CppKernel.need_use_acc_helper
    with replaced_attribute(CppKernel, "need_use_acc_helper", needs_chunks):
        yield


@contextmanager
def _splitting_only_even_loops() -> Iterator[None]:
    """For an index such as `i // 256`, Inductor splits a CPU's loop in two, and drops the remainder of its length."""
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
    """A start gets contiguous tensors, and its wait the same ones. Else each would be given a copy of its own."""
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
    """Inductor never frees a buffer that it may not reuse, and a ticket holds its transfer's results too."""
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
    """Whether it gives memory that is not the graph's: a start's ticket, or an input that was in flight."""
    from torch._inductor.ir import MultiOutput

    kernel = operation.inputs[0] if isinstance(operation, MultiOutput) else operation
    ours = torch.ops.shardwise
    return getattr(kernel, "op_overload", None) in (
        ours.start.default,
        ours.start_rows.default,
        ours.await_input.default,
    )


def _border_guards(borders: Collection[OpOverload]) -> tuple[Callable[[list[Any]], list[Any]], Any]:
    """A pass to run before fusion, and the fusion policy that uses what it finds."""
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


def has_triton() -> bool:
    """Whether it is installed, and supports this machine's GPU."""
    from torch.utils import _triton

    return _triton.has_triton()
