"""The front end's trace cache, completed with what it needs from later layers.

The front end cannot import the compiler's passes or sharded tensors, so this subclass supplies them: normalising a new
graph, evaluating values while tracing, and filling in state that is on the meta device.
"""

from collections.abc import Callable

from shardwise.compiler.pipeline import normalise_step
from shardwise.frontend.cache import Busy, TraceCache
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.guards.signature import Signature, SignatureKey
from shardwise.frontend.trace.captured import Captured
from shardwise.frontend.trace.trace import Trace
from shardwise.init.materialize import fill_state
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.concrete_eval import ConcreteEval


class Traces(TraceCache):
    """The traces of one function. An owner that needs more passes before the search replaces `normalise`."""

    normalise: Callable[[str, Captured, SignatureKey], Trace] = staticmethod(normalise_step)

    def find(
        self,
        args: Args,
        kwargs: Kwargs,
        count_rows: Callable[[dict[str, Part]], None],
        busy: Busy,
        runs: bool = False,
        call_state: CallState | None = None,
    ) -> Call:
        """Return the call with a trace whose guards hold for it, as `find_or_trace` does.

        `count_rows` tells each `from_local` argument how many rows the other ranks bring, which decides its whole
        shape.
        """

        def complete_shapes(signature: Signature) -> bool:
            parts = {name: tensor for name, tensor in signature.call.tensors.items() if type(tensor) is Part}
            if parts:
                count_rows(parts)
            return bool(parts)

        return self.find_or_trace(args, kwargs, complete_shapes, busy, runs, call_state or CallState())

    def _normalise(self, captured: Captured, key: SignatureKey) -> Trace:
        return self.normalise(self.name, captured, key)

    def _concrete_eval(self, signature: Signature, thorough: bool) -> ConcreteEval:
        return ConcreteEval(signature, thorough)

    def _fill_meta_state(self, signature: Signature) -> None:
        walk = signature.persistent.walk
        fill_state(walk.modules, signature.tensors.values(), walk.optimizers.values())
