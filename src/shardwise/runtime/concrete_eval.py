"""Concrete evaluation: finding the real value of a tensor that a step reads while it is being traced.

Fake tensors have no values. So the part of the graph that leads to the tensor is run in this process, on whole tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import outside_tracing
from shardwise.compiler.rules.rule import RANDOM_REWRITES
from shardwise.frontend.guards.signature import Signature
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.interpret import Kernel, interpret
from shardwise.ir.layout.sizes import at
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.parts import Part
from shardwise.tensor.gather import is_split, whole

_LARGEST_BYTES = 2**26


class ConcreteEval:
    """Evaluates values of the graph that is being traced for one signature, and remembers the results.

    Unless it is `thorough`, it answers only if the work is small, draws no random numbers, and reads only the call's
    plain data, which all ranks have.
    """

    def __init__(self, signature: Signature, thorough: bool) -> None:
        self._sizes, self._thorough = signature.sizes, thorough
        roles = signature.persistent.walk.roles | signature.call.roles
        self._data = {id(x) for name, x in signature.tensors.items() if roles[name] is Role.DATA and type(x) is Tensor}
        self._graph: Graph | None = None
        self._tensors: dict[Value, Any] = {}

    def __call__(self, graph: Graph, vector: Value, contents_of: Callable[[Value], Any]) -> list[Any] | None:
        """Return the elements of `vector`, or None if it cannot tell. `contents_of` gives an input's real value."""
        if graph is not self._graph:
            self._graph, self._tensors = graph, {}
        tensors = self._tensors
        nodes = graph.needed_for([vector], tensors)
        is_small = all(node.draw is None and value.nbytes <= _LARGEST_BYTES for node in nodes for value in node.values)
        if not (self._thorough or is_small):
            return None
        with outside_tracing(), plain_operators():
            for value in {vector, *(x for node in nodes for x in node.operands)}:
                if value.node is None and value not in tensors:
                    given = graph.constants[value] if value in graph.constants else self._whole(contents_of(value))
                    if given is None:
                        return None
                    tensor = torch.as_tensor(given, dtype=value.dtype, device=value.device)
                    tensors[value] = tensor.expand(at(value.shape, self._sizes))
            try:
                interpret(nodes, tensors, self._sizes, kernel_for=_random_kernel)
            except (RuntimeError, LookupError):  # Such as an index out of range, which a run reports in its own way.
                return None
            return tensors[vector].tolist()

    def _whole(self, given: Any) -> Any:
        """Return an input as a number or a whole tensor, or None if it may not be read."""
        if type(given) in (bool, int, float):
            return given
        if type(given) is Part and self._thorough and isinstance(given.tensor, Tensor):
            given = torch.cat([given.tensor] * len(given.counts), given.dim)
        if not isinstance(given, Tensor) or not (self._thorough or id(given) in self._data) or given.is_meta:
            return None
        return whole(given) if is_split(given) else given.detach()


def _random_kernel(node: Node) -> Kernel | None:
    """For a random operator, return a function that gives the numbers that the compiled call will draw."""
    if node.draw is None:
        return None
    seed = _next_key().to(node.values[0].device) ^ node.draw
    return partial(RANDOM_REWRITES[str(node.op)], seed)


def _next_key() -> Tensor:
    """Return the random key that the call will draw, without advancing the generator."""
    return torch.randint(2**62, (), generator=torch.default_generator.clone_state(), device="cpu")
