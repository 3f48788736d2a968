"""`Trace`: what the front end hands to the compiler."""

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
    """A captured step, ready to be planned.

    `captured` has the graph as it was recorded. `graph` and `inputs` are its form in the operators that have
    sharding rules.
    """

    name: str
    captured: Captured
    graph: Graph
    inputs: list[Input]
    key: SignatureKey | None = None  # The key of the signatures that it may serve.
    # A cache of where the batch is in each output, for each choice of the arguments that are `from_local` parts.
    local_outputs: dict[tuple[tuple[int, int], ...], dict[int, Rows]] = field(default_factory=dict)
    options: TraceOptions = TraceOptions(torch.device("cpu"))  # noqa: RUF009
    history: dict[str, Graph] = field(default_factory=dict)  # Only for a dump: the graph after each pass so far.

    @property
    def is_random(self) -> bool:
        """Whether the graph draws random numbers. Then its last input is their seed."""
        return bool(self.inputs) and self.inputs[-1].role is Role.RANDOM_KEY

    def with_symbols(self, symbols: dict[str, Symbol]) -> "Trace":
        """Return the trace with the symbols of another call, so that it is planned for that call's sizes."""
        symbols = sharing_bounds(symbols, self.graph.conditions)
        if not symbols or all(symbols.get(name) == symbol for name, symbol in self.graph.symbols().items()):
            return self
        graph = replace(self.graph.resized(lambda size: renamed(size, symbols)), conditions=self.graph.conditions)
        return replace(self, graph=graph, local_outputs={})
