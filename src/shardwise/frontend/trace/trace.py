"""What the compiler starts from."""

from dataclasses import dataclass, field, replace

import torch

from shardwise.frontend.guards.signature import SignatureKey
from shardwise.frontend.trace.captured import Captured
from shardwise.frontend.trace.tracer import TraceOptions
from shardwise.ir.graph import Graph
from shardwise.ir.layout.conditions import renamed, sharing_bounds
from shardwise.ir.layout.sizes import Symbol
from shardwise.ir.roles import Input, Role, Rows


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
    history: dict[str, Graph] = field(default_factory=dict)  # Only for a dump: the graph after each pass so far.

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
