"""Letting native code free its inputs as soon as it is done with them, as the plan's estimate of memory assumes.

A program with a loop or with many layers runs as several compiled parts, and a later part's inputs are the earlier
ones' results. Torch's runner holds a part's inputs until the part ends. So a large input that no later part needs is
not passed directly. The part gets a ticket for it, and begins by taking the tensor from that. Then the native code
holds the only reference.
"""

from shardwise.backends.repeats import CompileCosts
from shardwise.backends.script import Script, ScriptStep, script_of
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import TICKET
from shardwise.ir.graph import Graph
from shardwise.ir.rewrite import Rewriter

_FEWEST_BYTES = 2**10  # Each ticket costs a call from native code into Python.
# Each library takes seconds to build, however small it is.
_COSTS = CompileCosts(per_part=300, least_saved=500)


def native_script(graph: Graph) -> Script:
    """Return the script by which a package runs a graph."""
    return _with_handovers(script_of(graph, _COSTS))


def _with_handovers(script: Script) -> Script:
    last_use = {slot: index for index, step in enumerate(script.steps) for slot in step.operands}
    steps = []
    for index, step in enumerate(script.steps):
        if step.body is not None:
            step = step._replace(body=_with_handovers(step.body))
        else:
            # The script's own inputs belong to its caller.
            dying = {slot for slot in step.operands if last_use[slot] == index and slot >= script.inputs}
            step = _taking_tickets(step, dying.difference(script.outputs))
        steps.append(step)
    return script._replace(steps=steps)


def _taking_tickets(step: ScriptStep, slots: set[int]) -> ScriptStep:
    """Return the step with code that takes the large ones among these slots as tickets."""
    if step.code is None:
        return step
    inputs = step.code.inputs
    indices = [at for at, slot in enumerate(step.operands) if slot in slots and inputs[at].nbytes >= _FEWEST_BYTES]
    if not indices:
        return step
    rewriter = Rewriter(step.code)
    for index in indices:
        shape, dtype, device = tensor_type = inputs[index].type
        ticket = rewriter.replace_input(index, TICKET)
        rewriter.substitute(inputs[index], rewriter.emit(arrive, tensor_type, ticket, list(shape), dtype, device))
    return step._replace(code=rewriter.rewrite(), handed_over=indices)
