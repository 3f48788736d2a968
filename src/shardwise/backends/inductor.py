"""The Inductor back end: compiling graphs, and keeping the generated code in our cache on disk.

The generated code calls back into Python for collectives, for custom operators and for our own CPU kernels.
"""

import functools
import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise import cache
from shardwise._torch import inductor
from shardwise._torch.kernels import toolchain
from shardwise._torch.symbols import unknowns_in
from shardwise.backends import aliasing
from shardwise.backends.aliasing import Runner
from shardwise.backends.allocator import LARGEST_KEPT_BLOCK, empty_huge
from shardwise.backends.cpu.choice import PYTHON_KERNELS, Kernels
from shardwise.backends.eager import interpreter
from shardwise.backends.translation import BORDERS, strip_source_lines, to_fx
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.compiler.spmd.program import START, START_ROWS, STARTS, WAIT, WAIT_ROWS, WAITS
from shardwise.errors import Error
from shardwise.ir.graph import Graph
from shardwise.ir.layout.conditions import Condition, broken, renamed
from shardwise.ir.layout.sizes import FIXED, Size, Sizes, applied
from shardwise.ir.ops import fold, fold_into

# Given the reason for a recompilation at a later call, makes a context manager to put around it.
RecompileScope = Callable[[str], AbstractContextManager[object]]
# Compiled code, with what it assumes of the symbolic sizes.
_CodeVersion = tuple[Runner, Sequence[Condition]]

_MOST_VERSIONS = 64
_ALIGNMENT = 16
_DEFAULT_KERNELS = Kernels()


@functools.cache
def can_compile(device_type: str = "cpu") -> bool:
    """Whether Inductor has the tools to compile for this kind of device. If not, warn, once."""
    if device_type == "cuda" and not inductor.has_triton():
        warnings.warn(
            "shardwise found no Triton that supports this GPU, so steps run operator by operator, which is slower. "
            'Install the Triton that goes with your torch, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
        return False
    if device_type == "cpu" and not inductor.has_cpp_compiler():
        warnings.warn(
            "shardwise found no C++ compiler, so steps run operator by operator, which is slower. Install g++ (or name "
            'another in CXX) and the headers of Python, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
        return False
    return True


def compiler(
    graph: Graph,
    any_length: bool,
    kernels: Kernels = _DEFAULT_KERNELS,
    begin: Callable[..., object] = ops.begin,
    finish: Callable[[Any], list[Tensor]] = ops.finish,
    show: Callable[[Callable[[], str]], None] | None = None,
    again: RecompileScope = nullcontext,
) -> Runner:
    """Compile a graph, or load its code from the cache, and return a runner for it.

    Args:
        any_length: Whether the graph is an update kernel, whose vectors may have any length.
        kernels: Which of our CPU kernels to use in place of ATen's.
        begin: Starts a collective. `finish` takes what it returns, waits, and gives the results.
        show: Gets a function that gives the generated code as text.
        again: Surrounds a recompilation for sizes that the first code cannot take.
    """
    if not _has_work(graph):  # Inductor gives no code for it.
        return interpreter(graph)
    graph, specs = strip_source_lines(graph)
    collectives = _collective_kernels(graph, specs, begin, finish)

    def build(graph: Graph) -> _CodeVersion:
        generated = generated_code(graph, any_length, kernels)
        unknowns = unknowns_in(graph.sizes())
        if show is not None:
            texts = generated.cpp_kernels.items()
            show(lambda: "\n".join([generated.source, *(f"// {name}\n{text}" for name, text in texts)]))
        run = inductor.load(generated, collectives | _python_kernels(graph), empty_huge)
        if graph.device.type == "cuda" and not generated.aligns_its_inputs:
            run = _with_aligned_inputs(run, graph)
        if any_length:
            vector = next((place for place, value in enumerate(graph.inputs) if value.ndim), 0)
            return lambda inputs, sizes=FIXED: run([*inputs, inputs[vector].numel()]), ()

        def run_at(inputs: list[Any], sizes: Sizes = FIXED) -> Sequence[Tensor]:
            inputs += [unknown.at(sizes) for unknown in unknowns]
            return run(inputs)

        return aliasing.separating(run_at, generated.constants.values()), generated.conditions

    if graph.sizes():
        return _RecompilingRunner(graph, build, again)
    runner, _ = build(graph)
    return runner


def _with_aligned_inputs(run: Callable[[list[Any]], Any], graph: Graph) -> Callable[[list[Any]], Any]:
    """Copy the GPU inputs that are not aligned as the code assumes. A view from an earlier part may start anywhere."""
    places = [place for place, value in enumerate(graph.inputs) if value.device.type == "cuda"]
    written = graph.written_inputs()

    def run_aligned(inputs: list[Any]) -> Any:
        copied = {place: inputs[place] for place in places if inputs[place].data_ptr() % _ALIGNMENT}
        for place, tensor in copied.items():
            inputs[place] = tensor.clone()
        to_write_back = [(tensor, inputs[place]) for place, tensor in copied.items() if place in written]
        results = run(inputs)
        for tensor, copy in to_write_back:
            tensor.copy_(copy)
        return results

    return run_aligned


def _collective_kernels(
    graph: Graph, specs: dict[str, str], begin: Callable[..., object], finish: Callable[[Any], list[Tensor]]
) -> inductor.PythonKernels:
    """Make the functions that generated code calls to start a collective and to wait for it.

    The code only passes a start's ticket on to the wait, so whatever `begin` returns can serve as the ticket. It must
    be a real tensor only if it enters or leaves the graph.
    """

    def begin_with_tensor(*call: object) -> Tensor:
        return ops.ticket_for(begin(*call))

    def finish_with_tensor(ticket: Tensor) -> list[Tensor]:
        return finish(ops.take_from_ticket(ticket))

    start, wait = begin, finish
    returns_a_ticket = any(value.node and value.node.op in STARTS for value in graph.outputs)
    if returns_a_ticket or any(node.op in WAITS and node.operands[0].node is None for node in graph.nodes):
        start, wait = begin_with_tensor, finish_with_tensor

    return {
        START: lambda inputs, spec, *_: start(inputs, specs[spec]),
        WAIT: lambda ticket, *_: wait(ticket),
        START_ROWS: lambda rows, counts, spec, back: start(*ops.rows_call(rows, counts, specs[spec], back)),
        WAIT_ROWS: lambda ticket, rows, spec, length: ops.padded(wait(ticket)[0], length),
    }


class _RecompilingRunner:
    """Runs a graph with symbolic sizes, and compiles it again for sizes that its code so far cannot take.

    Inductor may assume something of the sizes, such as that indices fit in 32 bits. And if it cannot compile the graph
    with symbols at all, each set of sizes gets code of its own.
    """

    def __init__(self, graph: Graph, build: Callable[[Graph], _CodeVersion], again: RecompileScope) -> None:
        self._graph = graph
        self._build = build
        self._again = again
        self._lock = threading.Lock()  # Simulated ranks are threads.
        self._symbols = graph.symbols()
        self._failure = ""  # Why Inductor could not compile with symbols, once it has failed to.
        self._versions = [self._compile_for({name: symbol.seen for name, symbol in self._symbols.items()})]

    def __call__(self, inputs: list[Tensor], sizes: Sizes = FIXED) -> Sequence[Tensor]:
        with self._lock:
            run = next((run for run, conditions in self._versions if not broken(conditions, sizes)), None)
            if run is None:
                run = self._recompile(sizes)
        return run(inputs, sizes)

    def _recompile(self, sizes: Sizes) -> Runner:
        _, newest_conditions = self._versions[0]
        condition = broken(newest_conditions, sizes)
        assert condition is not None
        cause = self._failure or f"was made for {condition.test}"
        with self._again(f"a change in sizes, since Inductor's code {cause}"):
            self._versions = [self._compile_for(sizes), *self._versions[: _MOST_VERSIONS - 1]]
        return self._versions[0][0]

    def _compile_for(self, sizes: Sizes) -> _CodeVersion:
        symbols = {name: symbol._replace(seen=sizes[name]) for name, symbol in self._symbols.items()}
        if not self._failure:
            try:
                if symbols == self._symbols:
                    return self._build(self._graph)
                return self._build(self._graph.resized(lambda size: renamed(size, symbols)))
            except Error:
                raise
            except Exception as error:  # If the symbols are not the cause, the build below raises it again.
                self._failure = f"cannot take symbols ({type(error).__name__}: {str(error).splitlines()[0][:200]})"
        run, _ = self._build(self._graph.resized(lambda size: size.at(sizes)))
        return run, [Condition(applied("==", Size.of(symbol), symbol.seen)) for symbol in symbols.values()]


def generate_together(graphs: Sequence[tuple[Graph, bool]], kernels: Kernels) -> None:
    """Fill the cache with the code that `compiler` will need for these graphs.

    Ranks that share the cache divide the graphs among them, and each builds all of its C++ kernels at once.
    """

    def generate(graph: Graph, any_length: bool) -> inductor.Generated | None:
        try:
            return _generate(graph, any_length, kernels)
        except Exception:
            if not graph.sizes():
                raise
        return None  # `_RecompilingRunner` will compile it for fixed sizes.

    def finish(codes: dict[Path, inductor.Generated | None]) -> dict[Path, bytes]:
        made = {path: code for path, code in codes.items() if code is not None}
        share = sum(work[path] for path in codes) / sum(work.values())
        inductor.libraries_for(list(made.values()), share)
        return {path: pickle.dumps(code) for path, code in made.items()}

    plain = [(strip_source_lines(graph)[0], any_length) for graph, any_length in graphs if _has_work(graph)]
    plain.sort(key=lambda each: -len(each[0].nodes))  # The largest first.
    entries = {_cache_entry(graph, any_length, kernels): (graph, any_length) for graph, any_length in plain}
    work = {path: len(graph.nodes) + 1 for path, (graph, _) in entries.items() if not path.exists()}
    cache.make_unclaimed({path: functools.partial(generate, *entries[path]) for path in work}, finish)


def generated_code(graph: Graph, any_length: bool, kernels: Kernels = _DEFAULT_KERNELS) -> inductor.Generated:
    """Return Inductor's code for a graph from the cache, and generate it first if no process has."""
    seen = {name: symbol.seen for name, symbol in graph.symbols().items()}

    def generate() -> bytes:
        generated = _generate(graph, any_length, kernels)
        inductor.libraries_for([generated])  # While the other ranks wait for the entry, so that only one builds.
        return pickle.dumps(generated)

    def cached(*sizes: object) -> inductor.Generated:
        return pickle.loads(
            cache.read_or_make(_cache_entry(graph, any_length, kernels, *sizes), generate, stall_seconds())
        )

    generated = cached()
    if broken(generated.conditions, seen):  # It was made at other sizes, and does not hold for these.
        generated = cached(seen)
    return generated.on_gpu(graph.device.index) if graph.device.type == "cuda" else generated


def _has_work(graph: Graph) -> bool:
    return bool(graph.nodes or graph.outputs or graph.writes)


def _cache_entry(graph: Graph, *options: object) -> Path:
    devices = {value.device for value in [*graph.inputs, *graph.constants]}
    return cache.entry("kernels", graph.fingerprint, options, LARGEST_KEPT_BLOCK, _target(devices))


def _generate(graph: Graph, any_length: bool, kernels: Kernels) -> inductor.Generated:
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    direct = [*STARTS, *WAITS, *_python_kernels(graph)]
    unknowns = unknowns_in(graph.sizes())
    return inductor.generate(to_fx(graph, kernels), types, BORDERS, any_length, direct, LARGEST_KEPT_BLOCK, unknowns)


def _python_kernels(graph: Graph) -> inductor.PythonKernels:
    """The operators for which generated code calls a Python function directly, and not through the dispatcher."""
    custom = {node.op for node in graph.nodes if aliasing.is_custom(node.op)}
    ours = PYTHON_KERNELS | {fold: fold_into}
    return ours | {op: aliasing.with_own_results(op) for op in custom}


def _target(devices: set[torch.device]) -> list[object]:
    """Everything besides the graph that generated code depends on."""
    # Not a GPU's index, so that the ranks of a machine share their code.
    cards = sorted((d.type, torch.cuda.get_device_name(d) if d.type == "cuda" else "") for d in devices)
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return [cache.code_version(), toolchain(), torch.get_num_threads(), cards, modes]
