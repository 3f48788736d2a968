"""Inductor as a function from an FX graph to Python source, and from that source to a callable."""

import shutil
import sysconfig
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise._torch import kernels, wrapper

_SETTINGS: dict[str, Any] = {
    # These move starts later or waits earlier, which undoes the schedule.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "reorder_for_compute_comm_overlap": False,
    # Its rewrites move operators too, and swap attention that was written out for kernels that draw random numbers.
    "pattern_matcher": False,
    # Inputs are checked once, by the caller.
    "size_asserts": False,
    "alignment_asserts": False,
    # The source is what is kept, and it must be made afresh to be seen.
    "fx_graph_cache": False,
    "cpp_wrapper": False,
    "benchmark_harness": False,
    # Otherwise a probe is compiled for each instruction set that the processor has.
    "cpp.vec_isa_ok": True,
    "triton.cudagraphs": False,
}
_TYPICAL_LENGTH = 1 << 20


class Generated(NamedTuple):
    source: str
    constants: dict[str, Any]
    libraries: list[bytes]  # Of the C++ kernels that the source calls.


@contextmanager
def compiling(types: list[Any], borders: Collection[Any], any_length: bool) -> Iterator[list[torch.Tensor]]:
    """Our settings, and fake contiguous inputs of these (shape, dtype, device); with `any_length`, of any one length.

    Operators on different sides of one of `borders` are never fused, so the borders stay where the graph has them.
    """
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    length = _symbolic_length(fake_mode.shape_env) if any_length else None
    with fake_mode:
        inputs = [
            torch.empty((length,) if any_length and shape else shape, dtype=dtype, device=device)  # type: ignore[arg-type]
            for shape, dtype, device in types
        ]
    # If what is read twice is stored, no layer adds up the whole residual stream again, and layers share kernels.
    settings = _SETTINGS if any_length else _SETTINGS | {"realize_reads_threshold": 1}
    mark_borders, fusion_policy = _border_guards(borders)
    with (
        torch.no_grad(),
        tracing(TracingContext(fake_mode)),
        config.patch(settings | {"_pre_fusion_custom_pass": mark_borders, "post_grad_custom_post_pass": _read_first}),
        autograd_config.patch(enable_autograd_cache=False),
        V.set_choices_handler(fusion_policy),
    ):
        yield inputs


def generate(module: torch.fx.GraphModule, types: list[Any], borders: Collection[Any], any_length: bool) -> Generated:
    """The arguments after `module` are those of `compiling`. With `any_length`, the code takes that length last."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.virtualized import V

    compiled: list[Any] = []

    def put_off_kernels(nodes: list[Any]) -> list[Any]:
        V.graph.wrapper_code.header.writeline(kernels.BUILD_NOTHING)
        return nodes

    def compile_inner(inner: Any, inner_inputs: Any, **options: Any) -> Any:
        # The source is run without AOTAutograd's wrappers, which is right only if they have nothing to do.
        assert len(inner_inputs) == len(inputs), "AOTAutograd changed the inputs"
        assert _output_count(inner) == _output_count(module), "AOTAutograd changed the outputs"
        compiled.append(compile_fx_inner(inner, inner_inputs, **options))
        return compiled[-1]

    with compiling(types, borders, any_length) as inputs, config.patch(_post_fusion_custom_pass=put_off_kernels):
        if any_length:  # Newer releases do not read sizes off the inputs.
            with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
                module.graph.placeholder("length")
            module.recompile()
            inputs.append(next((x.shape[0] for x in inputs if x.ndim), 0))  # type: ignore[arg-type]
        compile_fx(module, inputs, inner_compile=compile_inner)
        source, code = kernels.extract(compiled[0].source_code)
        source = wrapper.without_inductor(wrapper.with_lasting_scratch(source))
        return Generated(source, dict(compiled[0].constants or {}), kernels.build(code))


def load(generated: Generated, python_kernels: dict[Any, Any]) -> Callable[[list[Any]], Any]:
    """The callable empties the list that it is given. GPU kernels come from Inductor's own cache, or are built.

    Operators in `python_kernels` are called without the dispatcher, which would cost more than a small transfer.
    """
    names: dict[str, Any]
    source, names = generated.source, dict(generated.constants)
    for library in generated.libraries:
        names |= kernels.load(library)
    for op, function in python_kernels.items():
        name = str(op).replace(".", "_")
        source, names[name] = source.replace(f"= torch.ops.{op}(", f"= {name}("), function
    scope: dict[str, Any] = {}
    exec(compile(source, "<generated by Inductor>", "exec"), scope)
    scope.update(names)  # Afterwards, since the source sets its constants to None.
    call: Callable[[list[Any]], Any] = scope["call"]
    return call


def has_cpp_compiler() -> bool:
    """Whether the one that Inductor would use is there, with Python's headers. Inductor itself is slow to ask."""
    from torch._inductor import config

    names = config.cpp.cxx if isinstance(config.cpp.cxx, (list, tuple)) else [config.cpp.cxx]
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    has_headers = any(Path(folder, "Python.h").exists() for folder in folders if folder)
    return has_headers and any(shutil.which(name) for name in names if name)


def _output_count(module: Any) -> int:
    return len(module.graph.output_node().args[0])


def _symbolic_length(shape_env: Any) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource("length")
    symbol = shape_env.create_symbol(_TYPICAL_LENGTH, source, dynamic_dim=DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=_TYPICAL_LENGTH, source=source)


def _read_first(graph: torch.fx.Graph) -> None:
    """Copy all that is to be written before the first write. The copies fuse away, unless a write would spoil them.

    Earlier passes drop what looks like a no-op, so that a swap of two inputs would read one after overwriting it.
    """
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    for write in writes:
        graph.output_node().prepend(copy := graph.call_function(torch.ops.aten.clone.default, write.args[1:2]))
        copy.meta["val"] = write.all_input_nodes[-1].meta["val"].clone()
        write.update_arg(1, copy)
    for write in writes:
        graph.output_node().prepend(write)


def _is_lent(operation: Any) -> bool:
    """Whether it gives memory that is not the graph's: a start's ticket, or an input that was in flight."""
    from torch._inductor.ir import MultiOutput

    kernel = operation.inputs[0] if isinstance(operation, MultiOutput) else operation
    ours = torch.ops.shardwise
    return getattr(kernel, "op_overload", None) in (ours.start.default, ours.await_input.default)


def _border_guards(borders: Collection[Any]) -> tuple[Callable[[list[Any]], list[Any]], Any]:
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
