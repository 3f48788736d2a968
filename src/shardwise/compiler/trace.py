"""What the compiler starts from."""

from dataclasses import dataclass, field, replace

import torch

from shardwise.capture.captured import Captured, Input
from shardwise.capture.signature import SignatureKey
from shardwise.capture.trace import TraceOptions
from shardwise.capture.walk import Role
from shardwise.compiler.rows import Rows
from shardwise.graph.ir import Graph
from shardwise.layout.conditions import renamed, sharing_bounds
from shardwise.layout.sizes import Symbol
from shardwise.rules.normalise import normalise


@dataclass(eq=False)
class Trace:
    """A captured step, with its graph in the operators that have rules."""

    name: str
    captured: Captured
    graph: Graph
    inputs: list[Input]
    key: SignatureKey | None = None  # Of the calls that it may serve.
    local_outputs: dict[tuple[tuple[int, int], ...], dict[int, Rows]] = field(default_factory=dict)  # By parts.
    options: TraceOptions = TraceOptions(torch.device("cpu"))  # noqa: RUF009

    @property
    def is_random(self) -> bool:
        return bool(self.inputs) and self.inputs[-1].role is Role.RANDOM_KEY

    def with_symbols(self, symbols: dict[str, Symbol]) -> "Trace":
        """For planning at another call's sizes than those that were traced."""
        symbols = sharing_bounds(symbols, self.graph.conditions)
        if not symbols or all(symbols.get(name) == symbol for name, symbol in self.graph.symbols().items()):
            return self
        graph = replace(self.graph.resized(lambda size: renamed(size, symbols)), conditions=self.graph.conditions)
        return replace(self, graph=graph, local_outputs={})

    @staticmethod
    def of(name: str, captured: Captured, key: SignatureKey | None = None) -> "Trace":
        graph, has_random_key = normalise(captured.graph)
        return Trace(
            name, captured, graph, captured.inputs + [Input("<random key>", Role.RANDOM_KEY)] * has_random_key, key
        )
