"""Choosing loops: what to cut, and into how many pieces."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from shardwise.compiler.memory.looping import looped
from shardwise.compiler.memory.regions import Region, Regions, with_plain_nodes
from shardwise.compiler.memory.sketch import Sketch
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.liveness import lifetimes, memory_profile
from shardwise.compiler.spmd.program import Loop, Program
from shardwise.ir import ops
from shardwise.ir.graph import Value
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.sizes import elements, planned

Finish = Callable[[float, Loop], Loop]  # Fits a loop's body into so many bytes.

MOST_PASSES = 256
_MOST_PADDING = 0.02
_MOST_OUTLIERS = 3  # Kinds of tensor, such as the logits and attention's scores.
_MOST_SHAPES = 4
_MOST_PHASES = 3  # Of micro-batches. Each makes the activations again.
_PIECE_SHARE = 1 / 16  # Of the room. A larger tensor is an outlier, and is cut into pieces of this size.
_OUTLIER_PASSES = 32  # In the smallest program.
_LEAST_GAIN = 0.97
_FOR_TRANSFERS = 0.94  # A sketch has none in flight, and makes no allowance for the back end.


class Batch(NamedTuple):
    """Places in a program's inputs."""

    data: Collection[int]
    brought: Collection[int] = ()  # The gradients of a module's outputs.


class _Way(NamedTuple):
    cutting: Cutting
    regions: list[Region]
    counts: list[int]
    sketch: Sketch

    def fewest_passes(self, room: float) -> int | None:
        return next((count for count in self.counts if self.sketch.held(count) <= _FOR_TRANSFERS * room), None)

    def about(self, passes: float) -> int:
        return next((count for count in self.counts if count >= passes), self.counts[-1])


class LoopSearch:
    """With no room it looks for the smallest program."""

    def __init__(self, program: Program, work: Work, fuses: bool, batch: Batch, finish: Finish) -> None:
        self.program, self._work, self._fuses, self._batch, self._finish = program, work, fuses, batch, finish
        self._lives = lifetimes(program.graph, fuses)
        self._profile = memory_profile(self._lives, len(program.graph.nodes))

    def without_outliers(self, room: float) -> Program | None:
        """With loops around the largest tensors, such as the logits, if that lowers the peak."""
        search = self
        for _ in range(_MOST_OUTLIERS):
            if search._profile.max() <= room or (chosen := search._for_the_largest(room)) is None:
                break
            search = LoopSearch(search._looped(*chosen, math.inf), self._work, self._fuses, self._batch, self._finish)
        return None if search is self else search.program

    def micro_batches(self, room: float) -> Iterator[Program]:
        """With loops over most of the work. If one sample is too much, the body gets what room there is."""
        ways = (
            [way for way in self._whole_step_ways if way.sketch.beside(MOST_PASSES) < room]
            if room
            else self._whole_step_ways[-1:]
        )
        for way in ways:
            count = way.fewest_passes(room) or way.counts[-1]
            yield self._looped(way, count, max(room - way.sketch.beside(count), 0))

    def _looped(self, way: _Way, count: int, room: float) -> Program:
        return looped(self.program, way.cutting, way.regions, count, lambda loop: self._finish(room, loop))

    @cached_property
    def _activations(self) -> list[Value]:
        """Those at the peak that come from the data, and do not last."""
        graph, at = self.program.graph, int(self._profile.argmax())
        if any(node.op is ops.patch for node in graph.nodes):
            return []
        from_data = graph.dependents([graph.inputs[place] for place in self._batch.data])
        held = (value for value, life in self._lives.items() if life.born <= at <= life.reads[-1] < len(graph.nodes))
        return [v for v in held if v in from_data and v.ndim and v.node and not isinstance(v.node.op, Loop)]

    def _for_the_largest(self, room: float) -> tuple[_Way, int] | None:
        largest = max((value.nbytes for value in self._activations), default=0)
        if largest <= _PIECE_SHARE * room:
            return None
        wanted, before = largest / (_PIECE_SHARE * room) if room else _OUTLIER_PASSES, self._profile.max()
        tried = [(way, (room and way.fewest_passes(room)) or way.about(wanted)) for way in self._outlier_ways]
        least = min((way.sketch.held(count) for way, count in tried), default=math.inf)
        if least > _LEAST_GAIN * before:
            return None
        good = [
            (way, count) for way, count in tried if way.sketch.held(count) <= max(room, least + (before - least) / 4)
        ]
        return min(good, key=lambda entry: entry[0].sketch.seconds(entry[1]))

    @cached_property
    def _outlier_ways(self) -> list[_Way]:
        size = elements(max(self._activations, key=lambda value: value.nbytes).shape)
        alike: dict[Shape, list[Value]] = {}
        for value in (value for node in self.program.graph.nodes for value in node.values):
            if elements(value.shape) == size:
                alike.setdefault(value.shape, []).append(value)
        cuttings = self._cuttings(list(alike.values())[:_MOST_SHAPES])
        return [way for cutting in cuttings for way in self._ways(cutting, size // 2, [False])]

    @cached_property
    def _whole_step_ways(self) -> list[_Way]:
        """For the cutting that holds least: as it is, and thrifty."""
        nbytes, examples = Counter[Shape](), dict[Shape, Value]()
        for value in self._activations:
            nbytes[value.shape] += value.nbytes
            examples[value.shape] = value
        # Samples are merged with positions in some shapes, and apart in others.
        shapes = {len(shape): shape for shape, _ in nbytes.most_common()[::-1]}.values()
        flops, found = {node: self._work.flops(node) for node in self.program.graph.nodes}, list[list[_Way]]()
        for cutting in self._cuttings([[examples[shape]] for shape in sorted(shapes, key=len, reverse=True)]):
            if 2 * sum(map(flops.__getitem__, cutting.of_node)) > sum(flops.values()):
                found += filter(None, [self._ways(cutting, None, [False, True])])
                if found and len(found[-1][0].regions) == 1 + bool(self._batch.brought):
                    break
        return min(found, key=lambda ways: ways[0].sketch.held(ways[0].counts[-1]), default=[])

    def _cuttings(self, seeds: list[list[Value]]) -> Iterator[Cutting]:
        found: list[Cutting] = []
        for values in seeds:
            for dim, size in enumerate(values[0].shape):
                if planned(size) > 1 and all(earlier.result_cut(values[0]) != DimCut(dim) for earlier in found):
                    found.append(Cutting(self.program.graph, self._work.factors_of, values, dim))
                    yield found[-1]

    def _ways(self, cutting: Cutting, least: int | None, thrifts: list[bool]) -> list[_Way]:
        graph, counts = self.program.graph, _counts(planned(cutting.units))
        regions = Regions(graph, cutting, least, [graph.inputs[place] for place in self._batch.brought]).regions
        if not regions or not counts or (least is None and len(regions) > _MOST_PHASES):
            return []
        users, forms = graph.users(), []
        for thrifty in thrifts:
            if (own := [with_plain_nodes(region, cutting, users, thrifty) for region in regions]) not in forms:
                forms.append(own)
        return [_Way(cutting, own, counts, Sketch(graph, cutting, own, self._work, self._fuses)) for own in forms]


def _counts(units: int) -> list[int]:
    """The numbers of passes that waste little on padding."""
    every = range(2, min(units, MOST_PASSES) + 1)
    exact = [count for count in every if units % count == 0]
    padded = [count for count in every if 0 < -units % count < min(_MOST_PADDING * units, units // count)]
    return sorted(exact + [count for count in padded if not any(count < other <= 1.5 * count for other in exact)])
