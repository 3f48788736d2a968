"""Inductor, torch's code generator: from an FX graph to Python source, and from that source to a callable.

We keep the source ourselves, so that a warm start neither compiles anything nor imports Inductor's back end.
"""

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
from shardwise._torch.fake_results import RememberingFakeMode
from shardwise._torch.inductor_patches import adjusted_inductor
from shardwise._torch.symbols import Symbols
from shardwise._torch.tracing import OpOverload
from shardwise.folders import explaining_folders
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, Symbol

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
    """The code for one graph. It holds only at sizes that meet its `conditions`."""

    source: str
    constants: dict[str, torch.Tensor]
    cpp_kernels: dict[str, str]  # The text of those that the source calls.
    conditions: Sequence[Condition] = ()

    def on_gpu(self, index: int) -> "Generated":
        """Return the same code for another GPU of the same kind."""
        constants = {name: x.to(f"cuda:{index}") if x.is_cuda else x for name, x in self.constants.items()}
        return self._replace(source=_GPU_INDEX.sub(rf"\g<1>{index}", self.source), constants=constants)

    @property
    def aligns_its_inputs(self) -> bool:
        """Whether the code itself copies inputs that do not start at a multiple of 16 bytes, as GPU kernels need.

        Torch 2.11 leaves that to the caller.
        """
        return "misaligned" in self.source


@contextmanager
def compiling(
    types: Types, borders: Collection[OpOverload], any_length: bool
) -> Iterator[tuple[list[torch.Tensor], Symbols]]:
    """Set Inductor up for one of our graphs, and yield fake inputs for it together with their symbols.

    `types` has the shape, dtype and device of each input, and all are contiguous. With `any_length`, they are instead
    vectors of one symbolic length. Operators on different sides of one of the `borders` are never fused, so those stay
    where the graph has them.
    """
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config

    symbols = Symbols(lambda: "Inductor's code", for_inductor=True)
    fake_mode = RememberingFakeMode(shape_env=symbols.env, allow_non_fake_inputs=True)
    with fake_mode:
        inputs = [
            torch.empty(symbols.traced((_LENGTH,) if any_length and shape else shape), dtype=dtype, device=device)
            for shape, dtype, device in types
        ]
    # If what is read twice is stored, no layer adds up the whole residual stream again, and layers share kernels.
    settings = _SETTINGS if any_length else _SETTINGS | {"realize_reads_threshold": 1}
    # On a GPU its rewrites pad products and make softmax one pass. On a CPU none of them gains.
    settings = settings | {"pattern_matcher": any(device.type == "cuda" for *_, device in types)}
    with (
        torch.no_grad(),
        symbols.current(),
        tracing(TracingContext(fake_mode)),
        config.patch(settings),
        autograd_config.patch(enable_autograd_cache=False),
        adjusted_inductor(borders),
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
    """Generate the code for a graph. `types`, `borders` and `any_length` are as in `compiling`.

    After its tensors, the code takes the values of the symbolic sizes in `unknowns`, or with `any_length` that length.

    It calls the `direct` operators as plain functions, since the dispatcher costs more than a small collective does. It
    calls our allocator for CPU buffers of `large_bytes` or more. `load` supplies both.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.virtualized import V

    from shardwise._torch.wrapper import Wrapper

    compiled: list[Any] = []
    wrappers: list[Wrapper] = []

    def use_our_wrapper(nodes: list[Any]) -> list[Any]:
        """Use our `Wrapper` for this graph. Registering it would change the user's own `torch.compile` too."""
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
    """Return the libraries that hold the C++ kernels of all these codes, and build those that are missing."""
    return kernels.libraries_for([text for code in codes for text in code.cpp_kernels.values()], share_of_cores)


def load(
    generated: Generated, direct: PythonKernels, empty_large: Callable[..., torch.Tensor] | None = None
) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """Turn generated code into a function from a list of inputs to the outputs.

    The function empties that list, so that each input is freed after its last use. GPU kernels come from Inductor's own
    cache, or are built here.
    """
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
    """Whether the C++ compiler that Inductor would use is installed, and Python's headers too.

    Asking Inductor itself is slow.
    """
    from torch._inductor import config

    names = config.cpp.cxx if isinstance(config.cpp.cxx, (list, tuple)) else [config.cpp.cxx]
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    has_headers = any(Path(folder, "Python.h").exists() for folder in folders if folder)
    return has_headers and any(shutil.which(name) for name in names if name)


def _name_of(op: OpOverload) -> str:
    return str(op).replace(".", "_")


def _output_count(module: torch.fx.GraphModule) -> int:
    return len(module.graph.output_node().args[0])  # type: ignore[arg-type]


def has_triton() -> bool:
    """Whether Triton is installed, and supports this machine's GPU."""
    from torch.utils import _triton

    return _triton.has_triton()
