"""A graph as native code: compiling it with AOTInductor, telling whether it can run here, and running it."""

import functools
import pickle
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardwise import cache
from shardwise._torch import aot
from shardwise._torch.inductor import PythonKernels
from shardwise._torch.symbols import unknowns_in
from shardwise._torch.tracing import OpOverload
from shardwise.backends import aliasing
from shardwise.backends.aliasing import Runner
from shardwise.backends.cpu import building
from shardwise.backends.cpu.choice import LIBRARY_FOR, PYTHON_KERNELS, Kernels, fastest_kernels
from shardwise.backends.translation import BORDERS, strip_source_lines, to_fx
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.compiler.spmd.program import START, WAIT
from shardwise.errors import Error, FormatError
from shardwise.ir.graph import Graph, Node
from shardwise.ir.layout.sizes import FIXED, Size, Sizes

EXCHANGE = torch.ops.shardwise.exchange.default
# The Python functions behind operators of ours that native code calls.
_PYTHON_KERNELS: PythonKernels = {START: ops.start, WAIT: ops.wait, EXCHANGE: ops.exchange, **PYTHON_KERNELS}
# Compilers use these features of a processor only if the source asks for them, so a package does not need them.
_UNUSED_FEATURES = (
    *("aes", "sha", "sha1", "sha2", "pmull", "crc32"),
    *("clflush", "clflushopt", "clwb", "avx512_vp2intersect"),
)


def compiled(graph: Graph, any_length: bool) -> aot.Library:
    """Compile a graph to a library, or take the library from the cache.

    `any_length` is for an element-wise update kernel, whose code takes vectors of any one length.
    """
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    kernels = fastest_kernels() if graph.device.type == "cpu" and not any_length else Kernels()
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype(), kernels
    graph, specs = strip_source_lines(graph)
    key = graph.fingerprint, graph.symbols(), any_length, modes, target([graph.device])
    path = cache.entry("kernels", cache.code_version(), *key)

    def generate() -> bytes:
        fx_graph = to_fx(_fuse_exchanges(graph), kernels)
        library = aot.generate(fx_graph, types, [*BORDERS, EXCHANGE], any_length, unknowns_in(graph.sizes()))
        return pickle.dumps(library)

    return aot.with_specs(pickle.loads(cache.read_or_make(path, generate, stall_seconds())), specs)


def _fuse_exchanges(graph: Graph) -> Graph:
    """Where a collective's wait follows its start at once, make the two one operator.

    Both call from native code into Python, which is slow.
    """
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is WAIT and nodes and node.operands[0] in nodes[-1].values:
            start = nodes.pop()
            exchange = Node(EXCHANGE, start.args[:2], {}, [], node.source)
            exchange.results = node.results
            node = exchange
        nodes.append(node)
    return replace(graph, nodes=nodes)


def own_libraries(library: aot.Library) -> set[str]:
    """Return the names of the libraries of our own CPU kernels that this code calls."""
    ours = (name.removeprefix("shardwise::").partition(".")[0] for name in aot.called_operators(library))
    return {LIBRARY_FOR[name] for name in ours if name in LIBRARY_FOR}


def runner(
    library: aot.Library,
    device: str,
    kernels: building.KernelsByName,
    unknowns: Sequence[Size] = (),
    limits: Sequence[Size] = (),
) -> Runner:
    """Load a library, and return the function that runs it.

    `kernels` are those of its `own_libraries`. `unknowns` are the symbolic sizes that the code needs. Each is passed as
    the width of a further, empty input. `limits` are the conditions that the code assumes of unbacked sizes.

    The code waits for collectives through our Python, which releases the GIL. torch's own collectives would hold it,
    and so deadlock with gloo.
    """
    run = aot.load(library, torch.device(device), _kernel_of)

    def run_at(inputs: list[torch.Tensor], sizes: Sizes = FIXED) -> list[torch.Tensor]:
        if not all(limit.at(sizes) for limit in limits):
            raise Error("more rows came to this rank's experts than the package can index. Pass a smaller batch.")
        inputs += [torch.empty(0, size.at(sizes), dtype=torch.uint8, device="cpu") for size in unknowns]
        before = building.packaged.set(kernels)
        try:
            return run(inputs)
        finally:
            building.packaged.reset(before)

    return aliasing.separating(run_at)


@functools.cache
def _kernel_of(op: OpOverload) -> Callable[..., Any]:
    """Return what native code calls for an operator. Our own are called directly, to spare the dispatcher's time."""
    if aliasing.is_custom(op):
        return aliasing.with_own_results(op)
    return _PYTHON_KERNELS.get(op, op)


def target(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Describe what code that is compiled here, for these devices, needs of the machine on which it runs."""
    capabilities = torch.cpu.get_capabilities()
    cards = {torch.cuda.get_device_capability(device) for device in devices if device.type == "cuda"}
    return {
        "torch": str(torch.__version__),
        "system": f"{sys.platform} on {platform.machine()}",
        "processor": capabilities.get("cpu_name", ""),
        "features": sorted(name for name, has in capabilities.items() if has is True and name not in _UNUSED_FEATURES),
        "cuda": sorted(f"{major}.{minor}" for major, minor in cards),
    }


def check_target(name: str, built: dict[str, Any], operators: list[str]) -> None:
    """Raise unless the package's code can run here.

    `built` is what `target` gave at export, and `operators` are the custom ones that the code calls.
    """
    has_card = built["cuda"] and torch.cuda.is_available()
    here = target([torch.device("cuda")] if has_card else [])
    if built["torch"] != here["torch"]:
        cause = f"torch {built['torch']}, and this is torch {here['torch']}. Install that version, or export it again"
    elif built["system"] != here["system"]:
        cause = f"{built['system']}, and this is {here['system']}. Export it on this kind of processor and system"
    elif lacking := sorted(set(built["features"]) - set(here["features"])):
        cause = (
            f"a processor with {', '.join(lacking)} ({built['processor']}), which this one ({here['processor']}) "
            "lacks. Export it on the oldest processor that will run it"
        )
    elif built["cuda"] != here["cuda"]:
        cause = (
            f"a GPU of compute capability {', '.join(built['cuda'])}, and this process has "
            f"{', '.join(here['cuda']) or 'none'}. Export it on the kind of device that will run it"
        )
    elif missing := [op for op in operators if not _is_registered(op)]:
        raise Error(f"{name} calls the custom operator {missing[0]}. Import the module that defines it, then load.")
    else:
        return
    raise FormatError(f"{name} was compiled for {cause}; sw.read_weights still reads its weights.")


def custom_operators(graph: Graph) -> set[str]:
    """Return the names of the graph's custom operators, which a process must register before it loads the code."""
    return {node.op.name() for node in graph.nodes if aliasing.is_custom(node.op)}


def _is_registered(name: str) -> bool:
    try:
        aot.find_operator(name)
    except AttributeError:
        return False
    return True
