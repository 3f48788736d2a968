"""Compiling graphs with Inductor, and keeping the generated code on disk."""

import functools
import pickle
import platform
import sysconfig
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import cache
from shardwise._torch import inductor
from shardwise.backends import aliasing, products
from shardwise.backends.aliasing import Runner
from shardwise.backends.allocator import LARGEST_KEPT_BLOCK, empty_huge
from shardwise.backends.eager import interpreter
from shardwise.backends.translation import BORDERS, to_fx, without_lines
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.graph.ir import Graph
from shardwise.lowering.program import START, WAIT


@functools.cache
def can_compile() -> bool:
    """For the CPU. If not, it warns once."""
    if not (found := inductor.has_cpp_compiler()):
        warnings.warn(
            "shardwise found no C++ compiler, so steps run operator by operator, which is slower. Install g++ (or name "
            'another in CXX) and the headers of Python, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
    return found


def compiler(
    graph: Graph,
    any_length: bool,
    use_onednn: bool = False,
    begin: Callable[[list[Tensor], str], object] = ops.begin,
    finish: Callable[[Any], list[Tensor]] = ops.finish,
    show: Callable[[Callable[[], str]], None] | None = None,
) -> Runner:
    """Generated code only passes a ticket on, so whatever `begin` gives can stand for it. `show` gets its text."""
    if not (graph.nodes or graph.outputs or graph.writes):  # Inductor gives no code for it.
        return interpreter(graph)
    graph, specs = without_lines(graph)
    generated = generated_code(graph, any_length, use_onednn)
    if show is not None:
        show(lambda: "\n".join([generated.source, *(f"// {n}\n{text}" for n, text in generated.cpp_kernels.items())]))
    transfers = {START: lambda inputs, spec, *_: begin(inputs, specs[spec]), WAIT: lambda ticket, *_: finish(ticket)}
    run = inductor.load(generated, transfers | _python_kernels(graph), empty_huge)
    if not any_length:
        return aliasing.separating(run, generated.constants.values())
    vector = next((place for place, value in enumerate(graph.inputs) if value.ndim), 0)
    return lambda inputs: run([*inputs, inputs[vector].numel()])


def generated_code(graph: Graph, any_length: bool, use_onednn: bool = False) -> inductor.Generated:
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    target = _target({device for *_, device in types})
    path = cache.entry("kernels", graph.fingerprint, any_length, use_onednn, LARGEST_KEPT_BLOCK, target)

    def generate() -> bytes:
        module, direct = to_fx(graph, use_onednn), [START, WAIT, *_python_kernels(graph)]
        return pickle.dumps(inductor.generate(module, types, BORDERS, any_length, direct, LARGEST_KEPT_BLOCK))

    generated: inductor.Generated = pickle.loads(cache.made_once(path, generate, stall_seconds()))
    return generated


def _python_kernels(graph: Graph) -> inductor.PythonKernels:
    custom = {node.op for node in graph.nodes if aliasing.is_custom(node.op)}
    return products.PYTHON_KERNELS | {op: aliasing.with_own_results(op) for op in custom}


def _target(devices: set[torch.device]) -> list[object]:
    """Everything besides the graph that generated code depends on."""
    cards = sorted((str(d), torch.cuda.get_device_name(d) if d.type == "cuda" else "") for d in devices)
    features = sorted(torch.cpu.get_capabilities().items())  # Kernels are built for this very processor.
    processor = features, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    system = sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver()
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return [cache.code_version(), torch.__version__, processor, system, cards, modes]
