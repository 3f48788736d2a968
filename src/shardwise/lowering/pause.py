"""Cutting a program where some outputs are ready, so that the caller can send them off before the rest runs."""

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from shardwise.graph.ir import Graph, Node, Value
from shardwise.lowering.arrival import arrive
from shardwise.lowering.copying import Copier
from shardwise.lowering.memory import is_view
from shardwise.lowering.program import Program, Update
from shardwise.lowering.schedule import REACH, scheduled
from shardwise.lowering.work import Work


class Paused(NamedTuple):
    """`first` takes the program's inputs and gives its verdict. `rest` makes its updates."""

    first: Program
    rest: Program
    takes: list[int]  # The inputs of `rest`, as places in the inputs of `first`, less the ranks, and then its outputs.
    gives: list[int]  # The program's outputs, as places in those of `first` and then those of `rest`.


def paused(program: Program, urgent: Collection[int], work: Work) -> Paused:
    """The outputs at the places `urgent` come from the first part."""
    graph, verdict = program.unscheduled, program.verdict
    assert graph is not None
    count = len(graph.inputs) - len(program.devices)
    inputs, ranks = graph.inputs[:count], graph.inputs[count:]
    wanted = [graph.outputs[place] for place in [*urgent, *([verdict.output] if verdict else [])]]
    early = _early_nodes(graph, wanted, work, min(program.reach, REACH))
    is_early = [value.node is None or value.node in early for value in graph.outputs]
    places = [[place for place, flag in enumerate(is_early) if flag is side] for side in (True, False)]
    given, remaining = ([graph.outputs[place] for place in side] for side in places)

    # A view is taken again, since passing it on would copy it.
    later, needed = [], dict.fromkeys(remaining)
    for node in reversed(graph.nodes):
        if node not in early or (is_view(node) and any(value in needed for value in node.values)):
            later.append(node)
            needed.update(dict.fromkeys(node.operands))
    at_hand = {*ranks, *graph.constants, *(value for node in later for value in node.values)}
    carried = [value for value in needed if value not in at_hand]
    first_outputs = given + [value for value in carried if value.node is not None and value not in given]

    offered = {value: place for place, value in reversed(list(enumerate(inputs + first_outputs)))}
    moved = dict(zip(places[0], itertools.count())) | dict(zip(places[1], itertools.count(len(first_outputs))))
    gives = [moved[place] for place in range(len(graph.outputs))]
    # The border of the whole program, as places in: inputs, the first outputs, ranks, the remaining outputs.
    after = count + len(first_outputs)
    border = [*range(count), *range(after, after + len(ranks))]
    border += [count + place + (0 if flag else len(ranks)) for place, flag in zip(gives, is_early, strict=True)]
    updated = [border[place] for update in program.updates for place in update.operands]
    takes = list(dict.fromkeys([*map(offered.__getitem__, carried), *(place for place in updated if place < after)]))
    renumbered = {place: index for index, place in enumerate(takes)}
    updates = [
        Update(kernel, [renumbered.get(border[place], border[place] - after + len(takes)) for place in operands])
        for kernel, operands in program.updates
    ]

    taken = {place: Value((inputs + first_outputs)[place].type) for place in takes}
    copier = Copier()
    copier.copies = {value: taken[offered[value]] for value in carried}
    for node in reversed(later):
        copier.copy(node)
    first = Graph(graph.inputs, graph.constants, [node for node in graph.nodes if node in early], first_outputs)
    rest = Graph([*taken.values(), *ranks], graph.constants, copier.nodes, list(map(copier.latest, remaining)))
    verdict = verdict and verdict._replace(output=gives[verdict.output])
    parts = (
        replace(program, graph=first.pruned(), updates=[], verdict=verdict),
        replace(program, graph=rest.pruned(), updates=updates, verdict=None, in_flight=frozenset(), origins={}),
    )
    return Paused(scheduled(parts[0], work, program.reach), scheduled(parts[1], work, program.reach), takes, gives)


def _early_nodes(graph: Graph, wanted: list[Value], work: Work, reach: float) -> set[Node]:
    """What `wanted` needs. Other work is put off, but not past more than `reach` heavy nodes, since it holds memory."""
    arrived = [node.values[0] for node in graph.nodes if node.op is arrive]
    needed = set(replace(graph, outputs=wanted + arrived).pruned().nodes)
    heavy = [index for index, node in enumerate(graph.nodes) if node in needed and work.flops(node)]
    return needed.union(graph.nodes[: heavy[-int(reach) - 1]] if len(heavy) > reach else ())
