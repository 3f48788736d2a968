"""A graph as native code: compiling it, telling whether it can run here, and running it."""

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
from shardwise.backends.cpu.choice import PYTHON_KERNELS, Kernels, fastest_kernels
from shardwise.backends.translation import BORDERS, to_fx, without_lines
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.compiler.spmd.program import START, WAIT
from shardwise.errors import Error, FormatError
from shardwise.ir.graph import Graph, Node
from shardwise.ir.layout.sizes import FIXED, Size, Sizes

EXCHANGE = torch.ops.shardwise.exchange.default
_PYTHON_KERNELS: PythonKernels = {START: ops.start, WAIT: ops.wait, EXCHANGE: ops.exchange, **PYTHON_KERNELS}
# What the processor offers, but compilers do not use unless the source asks for it.
_UNUSED_FEATURES = (
    *("aes", "sha", "sha1", "sha2", "pmull", "crc32"),
    *("clflush", "clflushopt", "clwb", "avx512_vp2intersect"),
)


def compiled(graph: Graph, any_length: bool) -> aot.Library:
    """`any_length` says that the graph is an update kernel."""
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    kernels = Kernels() if any_length else fastest_kernels(has_compiler=False)
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype(), kernels
    graph, specs = without_lines(graph)
    key = graph.fingerprint, graph.symbols(), any_length, modes, target([graph.device])
    path = cache.entry("kernels", cache.code_version(), *key)

    def generate() -> bytes:
        return pickle.dumps(
            aot.generate(
                to_fx(with_exchanges(graph), kernels),
                types,
                [*BORDERS, EXCHANGE],
                any_length,
                unknowns_in(graph.sizes()),
            )
        )

    return aot.with_specs(pickle.loads(cache.made_once(path, generate, stall_seconds())), specs)


def with_exchanges(graph: Graph) -> Graph:
    """A start that its wait follows at once becomes one call, since native code pays dearly for each call of Python."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is WAIT and nodes and node.operands[0] in nodes[-1].values:
            joined = Node(EXCHANGE, nodes.pop().args[:2], {}, [], node.source)
            joined.results, node = node.results, joined
        nodes.append(node)
    return replace(graph, nodes=nodes)


def runner(library: aot.Library, device: str, unknowns: Sequence[Size] = (), limits: Sequence[Size] = ()) -> Runner:
    """`limits` are what the code assumes of late symbols.

    Our waits are Python, and let go of the GIL. torch's own collectives do not, and deadlock with gloo.
    """
    run = aot.load(library, torch.device(device), _kernel_of)

    def run_at(inputs: list[torch.Tensor], sizes: Sizes = FIXED) -> list[torch.Tensor]:
        if not all(limit.at(sizes) for limit in limits):
            raise Error("more rows came to this rank's experts than the package can index. Pass a smaller batch.")
        inputs += [torch.empty(0, size.at(sizes), dtype=torch.uint8, device="cpu") for size in unknowns]
        return run(inputs)

    return aliasing.separating(run_at)


@functools.cache
def _kernel_of(op: OpOverload) -> Callable[..., Any]:
    """Ours skip a second pass through the dispatcher."""
    return aliasing.with_own_results(op) if aliasing.is_custom(op) else _PYTHON_KERNELS.get(op, op)


def target(devices: Iterable[torch.device]) -> dict[str, Any]:
    """What code that is compiled here, for these devices, needs of the place where it runs."""
    capabilities = torch.cpu.get_capabilities()
    cards = {torch.cuda.get_device_capability(device) for device in devices if device.type == "cuda"}
    return {
        "torch": str(torch.__version__),
        "system": f"{sys.platform} on {platform.machine()}",
        "processor": capabilities.get("cpu_name", ""),
        "features": sorted(name for name, has in capabilities.items() if has is True and name not in _UNUSED_FEATURES),
        "cuda": sorted(f"{major}.{minor}" for major, minor in cards),
    }


def refuse_other_target(name: str, built: dict[str, Any], operators: list[str]) -> None:
    """Raise unless the package's code can run here. `operators` are the custom ones that it calls."""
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
    return {node.op.name() for node in graph.nodes if aliasing.is_custom(node.op)}


def _is_registered(name: str) -> bool:
    try:
        aot.find_operator(name)
    except AttributeError:
        return False
    return True
