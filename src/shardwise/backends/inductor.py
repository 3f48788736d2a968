"""Compiling graphs with Inductor, and keeping the generated code on disk."""

import operator
import pickle
import platform
import sysconfig
from typing import Any

import torch

from shardwise import cache
from shardwise._torch import inductor, wrapper
from shardwise._torch.tracing import schema_of
from shardwise.backends import aliasing, products
from shardwise.backends.allocator import LARGEST_KEPT_BLOCK, empty_huge
from shardwise.backends.attention import attention_kernel
from shardwise.backends.eager import Runner, interpreter
from shardwise.comm import ops
from shardwise.comm.settings import stall_seconds
from shardwise.graph.execute import kernel, memory_owner
from shardwise.graph.ir import Graph, Value
from shardwise.lowering.arrival import arrive
from shardwise.lowering.program import START, WAIT

aten = torch.ops.aten

# Generated code only passes a ticket on, so the transfer itself can stand for it.
_PYTHON_KERNELS = {START: ops.begin, WAIT: lambda in_flight, *_: ops.finish(in_flight), **products.PYTHON_KERNELS}


def compiler(graph: Graph, any_length: bool, use_onednn: bool = False) -> Runner:
    if not (graph.nodes or graph.outputs or graph.writes):  # Inductor gives no code for it.
        return interpreter(graph)
    generated = generated_code(graph, any_length, use_onednn)
    source = wrapper.with_large_allocator(generated.source, LARGEST_KEPT_BLOCK, "empty_huge")
    constants = generated.constants | {"empty_huge": empty_huge}
    custom = {node.op: aliasing.with_own_results(node.op) for node in graph.nodes if aliasing.is_custom(node.op)}
    run = inductor.load(generated._replace(source=source, constants=constants), _PYTHON_KERNELS | custom)
    if not any_length:
        return aliasing.separating(run, generated.constants.values())
    vector = next((place for place, value in enumerate(graph.inputs) if value.ndim), 0)
    return lambda inputs: run([*inputs, inputs[vector].numel()])


def generated_code(graph: Graph, any_length: bool, use_onednn: bool = False) -> inductor.Generated:
    types = [value.type for value in [*graph.inputs, *graph.constants]]
    path = cache.entry("kernels", graph.fingerprint, any_length, use_onednn, _target({device for *_, device in types}))

    def generate() -> bytes:
        return pickle.dumps(inductor.generate(to_fx(graph, use_onednn), types, (START, WAIT, arrive), any_length))

    generated: inductor.Generated = pickle.loads(cache.made_once(path, generate, stall_seconds()))
    return generated


def _target(devices: set[torch.device]) -> list[Any]:
    """Everything besides the graph that generated code depends on."""
    cards = sorted((str(d), torch.cuda.get_device_name(d) if d.type == "cuda" else "") for d in devices)
    features = sorted(torch.cpu.get_capabilities().items())  # Kernels are built for this very processor.
    processor = features, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    system = sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver()
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    return [cache.code_version(), torch.__version__, processor, system, cards, modes]


def to_fx(graph: Graph, use_onednn: bool = False) -> torch.fx.GraphModule:
    fx = torch.fx.Graph()
    nodes: dict[Value, Any] = {v: fx.placeholder(f"input_{i}") for i, v in enumerate([*graph.inputs, *graph.constants])}
    for node in graph.nodes:
        function = products.product_kernel(node, use_onednn) or attention_kernel(node) or kernel(node.op)
        call = fx.call_function(function, *node.arguments(nodes.__getitem__))
        gives_several = len(node.results) > 1 or schema_of(node.op).returns != ("Tensor",)
        for index, value in enumerate(node.results):
            if value is not None:
                nodes[value] = fx.call_function(operator.getitem, (call, index)) if gives_several else call
    values = [*graph.outputs, *graph.writes.values()]
    results = [
        fx.call_method("clone" if copy else "contiguous", (nodes[value],), {"memory_format": torch.contiguous_format})
        for value, copy in zip(values, _needs_copy(values), strict=True)
    ]
    for target, result in zip(graph.writes, results[len(graph.outputs) :], strict=True):
        fx.call_function(aten.copy_.default, (nodes[target], result))
    fx.output(tuple(results[: len(graph.outputs)]))
    return torch.fx.GraphModule(torch.nn.Module(), fx)


def _needs_copy(values: list[Value]) -> list[bool]:
    """The results that plainly share memory. Inductor fuses these copies, and AOTAutograd then has no views to redo."""
    owners = [memory_owner(value) for value in values]
    first = {owner: index for index, owner in reversed(list(enumerate(owners)))}
    return [owner.node is None or first[owner] != index for index, owner in enumerate(owners)]
