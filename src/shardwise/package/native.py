"""A graph as native code: compiling it, telling whether it can run here, and running it."""

import copy
import platform
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise import cache
from shardwise._torch import aot
from shardwise.backends import products
from shardwise.backends.eager import Runner
from shardwise.backends.inductor import to_fx
from shardwise.comm import ops
from shardwise.errors import Error, FormatError
from shardwise.graph.ir import Graph
from shardwise.lowering.arrival import arrive
from shardwise.lowering.schedule import START, WAIT

# What the processor offers, but compilers do not use unless the source asks for it.
_UNUSED_FEATURES = (
    "aes",
    "sha",
    "sha1",
    "sha2",
    "pmull",
    "crc32",
    "clflush",
    "clflushopt",
    "clwb",
    "avx512_vp2intersect",
)

_library = torch.library.Library("shardwise", "FRAGMENT")
_raised = threading.local()


def _packaged(op: Any, kernel: Callable[..., Any]) -> Any:
    """A twin of the operator that keeps its exception, which AOTInductor would turn into a RuntimeError.

    Being Python, it also lets go of the GIL while it waits. torch's own collectives do not, and deadlock with gloo.
    """

    def run(*args: Any) -> Any:
        try:
            return kernel(*[() if x is None else x for x in args])  # An empty list of ints arrives as None.
        except BaseException as error:
            _raised.error = error
            raise

    name = _library.define(f"packaged_{op.name().partition('::')[2]}{aot.schema_after_name(op)}", tags=op.tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{name}", lambda *args: op(*args), lib=_library)
    return getattr(torch.ops.shardwise, name).default


_BORDERS = {START: _packaged(START, ops.start), WAIT: _packaged(WAIT, ops.wait), arrive: _packaged(arrive, arrive)}


def compiled(graph: Graph, any_length: bool) -> aot.Library:
    """`any_length` says that the graph is an update kernel."""
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    use_onednn = not any_length and bool(torch.backends.mkldnn.enabled) and products.onednn_is_faster()
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype(), use_onednn
    path = cache.entry(
        "libraries", cache.code_version(), graph.fingerprint, any_length, modes, target([device_of(graph)])
    )
    calls_path = path.with_suffix(".json")
    if (binary := cache.read(path)) is not None and (calls := cache.read(calls_path)) is not None:
        return aot.Library(binary, calls)
    nodes = list(map(copy.copy, graph.nodes))
    for node in nodes:
        node.op = _BORDERS.get(node.op, node.op)
    module = to_fx(replace(graph, nodes=nodes), use_onednn)
    library = aot.generate(module, types, tuple(_BORDERS.values()), any_length)
    cache.write(calls_path, library.calls)
    cache.write(path, library.binary)
    return library


def device_of(graph: Graph) -> torch.device:
    """The one whose runner the graph's code needs."""
    values = [*graph.inputs, *graph.constants, *(value for node in graph.nodes for value in node.values)]
    return next((value.device for value in values if value.device.type != "cpu"), torch.device("cpu"))


def runner(library: aot.Library, device: str) -> Runner:
    run_library = aot.load(library, torch.device(device))

    def run(inputs: list[Tensor]) -> list[Tensor]:
        try:
            return run_library(inputs)
        except RuntimeError as failure:
            cause = vars(_raised).pop("error", None)
            if cause is None:
                raise Error(f"an operator in the package failed: {failure}") from None
        try:
            raise cause
        finally:
            del cause  # Or a cycle through the traceback would hold the step's tensors.

    return run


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
    elif missing := [op for op in operators if not hasattr(getattr(torch.ops, op.split("::")[0]), op.split("::")[1])]:
        raise Error(f"{name} calls the custom operator {missing[0]}. Import the module that defines it, then load.")
    else:
        return
    raise FormatError(f"{name} was compiled for {cause}; sw.read_weights still reads its weights.")


def custom_operators(graph: Graph) -> set[str]:
    names = {node.op.name().split(".")[0] for node in graph.nodes}
    return {name for name in names if name.split("::")[0] not in ("aten", "prims", "shardwise")}
