"""Compiling graphs with Inductor, and keeping the generated code on disk."""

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
from shardwise.backends.translation import BORDERS, to_fx, without_lines
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.compiler.spmd.program import START, START_ROWS, STARTS, WAIT, WAIT_ROWS, WAITS
from shardwise.errors import Error
from shardwise.ir.graph import Graph
from shardwise.ir.layout.conditions import Condition, broken, renamed
from shardwise.ir.layout.sizes import FIXED, Size, Sizes, applied
from shardwise.ir.ops import fold, fold_into

Again = Callable[[str], AbstractContextManager[object]]  # Surrounds a compilation at a later call, given the reason.

_MOST_VERSIONS = 64
_ALIGNMENT = 16
_PLAIN = Kernels(has_compiler=True)


@functools.cache
def can_compile(device_type: str = "cpu") -> bool:
    """If not, it warns once."""
    if device_type == "cuda" and not inductor.has_triton():
        warnings.warn(
            "shardwise found no Triton that supports this GPU, so steps run operator by operator, which is slower. "
            'Install the Triton that goes with your torch, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
        return False
    if not (found := device_type != "cpu" or inductor.has_cpp_compiler()):
        warnings.warn(
            "shardwise found no C++ compiler, so steps run operator by operator, which is slower. Install g++ (or name "
            'another in CXX) and the headers of Python, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
    return found


def compiler(
    graph: Graph,
    any_length: bool,
    kernels: Kernels = _PLAIN,
    begin: Callable[..., object] = ops.begin,
    finish: Callable[[Any], list[Tensor]] = ops.finish,
    show: Callable[[Callable[[], str]], None] | None = None,
    again: Again = nullcontext,
) -> Runner:
    """`show` gets the generated text."""
    if not _has_work(graph):  # Inductor gives no code for it.
        return interpreter(graph)
    graph, specs = without_lines(graph)
    transfers = _transfers(graph, specs, begin, finish)

    def built(graph: Graph) -> tuple[Runner, Sequence[Condition]]:
        generated, unknowns = generated_code(graph, any_length, kernels), unknowns_in(graph.sizes())
        if show is not None:
            texts = generated.cpp_kernels.items()
            show(lambda: "\n".join([generated.source, *(f"// {name}\n{text}" for name, text in texts)]))
        run = inductor.load(generated, transfers | _python_kernels(graph), empty_huge)
        if graph.device.type == "cuda" and not generated.aligns_its_inputs:
            run = _with_aligned_inputs(run, graph)
        if any_length:
            vector = next((place for place, value in enumerate(graph.inputs) if value.ndim), 0)
            return lambda inputs, sizes=FIXED: run([*inputs, inputs[vector].numel()]), ()

        def run_at(inputs: list[Any], sizes: Sizes = FIXED) -> Sequence[Tensor]:
            inputs += [unknown.at(sizes) for unknown in unknowns]
            return run(inputs)

        return aliasing.separating(run_at, generated.constants.values()), generated.conditions

    return _ForAllSizes(graph, built, again) if graph.sizes() else built(graph)[0]


def _with_aligned_inputs(run: Callable[[list[Any]], Any], graph: Graph) -> Callable[[list[Any]], Any]:
    """A view that an earlier part of the program has made may start anywhere."""
    places, written = (
        [at for at, value in enumerate(graph.inputs) if value.device.type == "cuda"],
        graph.written_inputs(),
    )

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


def _transfers(
    graph: Graph, specs: dict[str, str], begin: Callable[..., object], finish: Callable[[Any], list[Tensor]]
) -> inductor.PythonKernels:
    """Generated code only passes a ticket on, so whatever `begin` gives can stand for one that stays in the graph."""
    if any(value.node and value.node.op in STARTS for value in graph.outputs) or any(
        node.op in WAITS and node.operands[0].node is None for node in graph.nodes
    ):
        plain_begin, plain_finish = begin, finish
        begin, finish = (
            lambda *call: ops.ticket_for(plain_begin(*call)),
            lambda ticket: plain_finish(ops.redeemed(ticket)),
        )

    return {
        START: lambda inputs, spec, *_: begin(inputs, specs[spec]),
        WAIT: lambda ticket, *_: finish(ticket),
        START_ROWS: lambda rows, counts, spec, back: begin(*ops.rows_call(rows, counts, specs[spec], back)),
        WAIT_ROWS: lambda ticket, rows, spec, length: ops.padded(finish(ticket)[0], length),
    }


class _ForAllSizes:
    """Inductor may assume something of the sizes, as that indices fit 32 bits. Then others get code of their own."""

    def __init__(
        self, graph: Graph, build: Callable[[Graph], tuple[Runner, Sequence[Condition]]], again: Again
    ) -> None:
        self._graph, self._build, self._again, self._lock = graph, build, again, threading.Lock()
        self._symbols, self._failure = graph.symbols(), ""
        self._versions = [self._version({name: symbol.seen for name, symbol in self._symbols.items()})]

    def __call__(self, inputs: list[Tensor], sizes: Sizes = FIXED) -> Sequence[Tensor]:
        with self._lock:  # Simulated ranks are threads.
            run = next((run for run, conditions in self._versions if not broken(conditions, sizes)), None)
            if run is None:
                cause = self._failure or f"was made for {broken(self._versions[0][1], sizes).test}"  # type: ignore[union-attr]
                with self._again(f"a change in sizes, since Inductor's code {cause}"):
                    self._versions = [self._version(sizes), *self._versions[: _MOST_VERSIONS - 1]]
                run = self._versions[0][0]
        return run(inputs, sizes)

    def _version(self, sizes: Sizes) -> tuple[Runner, Sequence[Condition]]:
        symbols = {name: symbol._replace(seen=sizes[name]) for name, symbol in self._symbols.items()}
        if not self._failure:
            try:
                is_traced = symbols == self._symbols
                return self._build(self._graph if is_traced else self._graph.resized(lambda x: renamed(x, symbols)))
            except Error:
                raise
            except Exception as error:  # If it is not because of the symbols, it comes again below.
                self._failure = f"cannot take symbols ({type(error).__name__}: {str(error).splitlines()[0][:200]})"
        run, _ = self._build(self._graph.resized(lambda size: size.at(sizes)))
        return run, [Condition(applied("==", Size.of(symbol), symbol.seen)) for symbol in symbols.values()]


def generate_together(graphs: Sequence[tuple[Graph, bool]], kernels: Kernels) -> None:
    """Fill the cache for `compiler`. Ranks that share it divide the work, and each builds its kernels at one go."""

    def generate(graph: Graph, any_length: bool) -> inductor.Generated | None:
        try:
            return _generate(graph, any_length, kernels)
        except Exception:
            if not graph.sizes():
                raise
        return None  # `_ForAllSizes` has a way around that.

    def finish(codes: dict[Path, inductor.Generated | None]) -> dict[Path, bytes]:
        made = {path: code for path, code in codes.items() if code is not None}
        share = sum(work[path] for path in codes) / sum(work.values())
        inductor.libraries_for(list(made.values()), share)
        return {path: pickle.dumps(code) for path, code in made.items()}

    plain = [(without_lines(graph)[0], any_length) for graph, any_length in graphs if _has_work(graph)]
    entries = {_entry(*each, kernels): each for each in sorted(plain, key=lambda each: -len(each[0].nodes))}
    work = {path: len(graph.nodes) + 1 for path, (graph, _) in entries.items() if not path.exists()}
    cache.make_unclaimed({path: functools.partial(generate, *entries[path]) for path in work}, finish)


def generated_code(graph: Graph, any_length: bool, kernels: Kernels = _PLAIN) -> inductor.Generated:
    seen = {name: symbol.seen for name, symbol in graph.symbols().items()}

    def generate() -> bytes:
        generated = _generate(graph, any_length, kernels)
        inductor.libraries_for([generated])  # While the other ranks wait for the entry, so that only one builds.
        return pickle.dumps(generated)

    def kept(*sizes: object) -> inductor.Generated:
        return pickle.loads(cache.made_once(_entry(graph, any_length, kernels, *sizes), generate, stall_seconds()))

    generated = kept()  # It may have been made at other sizes.
    if broken(generated.conditions, seen):
        generated = kept(seen)
    return generated.on_gpu(graph.device.index) if graph.device.type == "cuda" else generated


def _has_work(graph: Graph) -> bool:
    return bool(graph.nodes or graph.outputs or graph.writes)


def _entry(graph: Graph, *options: object) -> Path:
    devices = {value.device for value in [*graph.inputs, *graph.constants]}
    return cache.entry("kernels", graph.fingerprint, options, LARGEST_KEPT_BLOCK, _target(devices))


def _generate(graph: Graph, any_length: bool, kernels: Kernels) -> inductor.Generated:
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    direct, unknowns = [*STARTS, *WAITS, *_python_kernels(graph)], unknowns_in(graph.sizes())
    return inductor.generate(to_fx(graph, kernels), types, BORDERS, any_length, direct, LARGEST_KEPT_BLOCK, unknowns)


def _python_kernels(graph: Graph) -> inductor.PythonKernels:
    custom = {node.op for node in graph.nodes if aliasing.is_custom(node.op)}
    ours = PYTHON_KERNELS | {fold: fold_into}
    return ours | {op: aliasing.with_own_results(op) for op in custom}


def _target(devices: set[torch.device]) -> list[object]:
    """Everything besides the graph that generated code depends on."""
    # Not a GPU's index, so that the ranks of a machine share their code.
    cards = sorted((d.type, torch.cuda.get_device_name(d) if d.type == "cuda" else "") for d in devices)
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return [cache.code_version(), toolchain(), torch.get_num_threads(), cards, modes]
