"""Checking a rule on the nodes of a traced step."""

import shardwise as sw
from shardwise import testing
from shardwise.compiler.rules.factors import Factors, rule_of
from shardwise.compiler.rules.rule import NODE_RULES, RULES
from shardwise.ir.execute import plain_operators, run_node


def strategies_tried(name, function, *args):
    """Runs each node whose rule has that name in every way that the rule allows, beside the whole operator."""
    call = sw.compile(lambda *args: function(*args), 1, fullgraph=True)._programs.find_alone(tuple(args), {})
    graph, tried = call.trace.graph, []
    values = graph.constants | {value: x.detach() for value, x in zip(graph.inputs, call.inputs(), strict=True)}
    with plain_operators():
        for node in graph.nodes:
            run_node(node, values)
            if getattr((RULES | NODE_RULES).get(str(node.op)), "__name__", None) == name:
                for mesh in (sw.Mesh(2), sw.Mesh(3), sw.Mesh(2, 2)):
                    tried += testing._check_node(node, Factors(node, rule_of(node)), mesh, values)
    return tried
