"""Choosing loops that lower a program's peak memory: which dimension to cut, and into how many pieces.

There are two kinds. A loop around an outlier, a tensor such as the logits that is far larger than the rest, holds only
the nodes that touch it. Micro-batching loops over most of the step's work.

`room` is the number of bytes that a program may hold besides its inputs. A room of 0 asks for the smallest program.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from shardwise.compiler.memory.looping import insert_loops
from shardwise.compiler.memory.regions import LoopRegion, add_uncut_nodes, find_regions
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

FitBody = Callable[[float, Loop], Loop]  # Fits a loop's body into so many bytes, and schedules it.

MOST_PASSES = 256
_MOST_PADDING = 0.02  # The share by which padding may lengthen the dimension that is cut.
_MOST_OUTLIERS = 3  # How many kinds of tensor get loops, such as the logits and attention's scores.
_MOST_SHAPES = 4  # How many shapes of an outlier are tried as the start of a cutting.
_MOST_PHASES = 3  # How many loops micro-batching may need. Each one computes the activations again.
_PIECE_SHARE = 1 / 16  # A tensor that takes more of the room is an outlier, and is cut into pieces of this size.
_OUTLIER_PASSES = 32  # The passes of a loop around an outlier, in the smallest program.
_LEAST_GAIN = 0.97  # A loop around an outlier must lower the peak to this share of what it was.
_SKETCH_MARGIN = 0.94  # A sketch leaves out collectives in flight and the back end's overhead, so it gets less room.


class Batch(NamedTuple):
    """Says which of a program's inputs carry the batch, by their indices."""

    data: Collection[int]
    output_gradients: Collection[int] = ()  # The gradients that a module's backward is given.


class _LoopCandidate(NamedTuple):
    """One way to put loops into a program, with the number of passes still open."""

    cutting: Cutting
    regions: list[LoopRegion]
    counts: list[int]  # The numbers of passes to choose from, in rising order.
    sketch: Sketch

    def fewest_passes(self, room: float) -> int | None:
        """Return the smallest count with which the program should fit, if there is one."""
        return next((count for count in self.counts if self.sketch.peak_bytes(count) <= _SKETCH_MARGIN * room), None)

    def count_near(self, passes: float) -> int:
        """Return the first count that reaches `passes`, or else the largest."""
        return next((count for count in self.counts if count >= passes), self.counts[-1])


class LoopSearch:
    """Proposes versions of one unscheduled program that have loops."""

    def __init__(self, program: Program, work: Work, fuses: bool, batch: Batch, fit_body: FitBody) -> None:
        self.program = program
        self._work = work
        self._fuses = fuses
        self._batch = batch
        self._fit_body = fit_body
        self._lives = lifetimes(program.graph, fuses)
        self._profile = memory_profile(self._lives, len(program.graph.nodes))

    def without_outliers(self, room: float) -> Program | None:
        """Return the program with loops around its largest tensors, or None if that does not lower the peak."""
        search = self
        for _ in range(_MOST_OUTLIERS):
            if search._profile.max() <= room:
                break
            chosen = search._choose_outlier_loop(room)
            if chosen is None:
                break
            program = search._build(*chosen, math.inf)
            search = LoopSearch(program, self._work, self._fuses, self._batch, self._fit_body)
        return None if search is self else search.program

    def micro_batches(self, room: float) -> Iterator[Program]:
        """Yield programs that loop over most of the work.

        If even the smallest pieces are too large, the body is fitted into whatever room is left for it.
        """
        candidates = self._micro_batch_candidates
        if room:
            candidates = [each for each in candidates if each.sketch.bytes_outside_body(MOST_PASSES) < room]
        else:
            candidates = candidates[-1:]
        for candidate in candidates:
            count = candidate.fewest_passes(room) or candidate.counts[-1]
            yield self._build(candidate, count, max(room - candidate.sketch.bytes_outside_body(count), 0))

    def _build(self, candidate: _LoopCandidate, count: int, body_room: float) -> Program:
        fit_body = partial(self._fit_body, body_room)
        return insert_loops(self.program, candidate.cutting, candidate.regions, count, fit_body)

    @cached_property
    def _activations(self) -> list[Value]:
        """The temporaries that are held at the peak and depend on the data. These are what a loop could shrink."""
        graph = self.program.graph
        if any(node.op is ops.patch for node in graph.nodes):
            return []
        peak = int(self._profile.argmax())
        from_data = graph.dependents([graph.inputs[place] for place in self._batch.data])
        held = (value for value, life in self._lives.items() if life.born <= peak <= life.reads[-1] < len(graph.nodes))
        return [v for v in held if v in from_data and v.ndim and v.node and not isinstance(v.node.op, Loop)]

    def _choose_outlier_loop(self, room: float) -> tuple[_LoopCandidate, int] | None:
        """Choose a loop around the largest activation, and its number of passes.

        It is the fastest of those that fit, or that save at least three quarters of what the best one saves.
        """
        largest = max((value.nbytes for value in self._activations), default=0)
        if largest <= _PIECE_SHARE * room:
            return None
        tried = []
        for candidate in self._outlier_candidates:
            if room:
                count = candidate.fewest_passes(room) or candidate.count_near(largest / (_PIECE_SHARE * room))
            else:
                count = candidate.count_near(_OUTLIER_PASSES)
            tried.append((candidate, count))
        before = self._profile.max()
        lowest = min((candidate.sketch.peak_bytes(count) for candidate, count in tried), default=math.inf)
        if lowest > _LEAST_GAIN * before:
            return None
        limit = max(room, lowest + (before - lowest) / 4)
        good = [(candidate, count) for candidate, count in tried if candidate.sketch.peak_bytes(count) <= limit]
        return min(good, key=lambda entry: entry[0].sketch.seconds(entry[1]))

    @cached_property
    def _outlier_candidates(self) -> list[_LoopCandidate]:
        """The loops that cut the tensors which have as many elements as the largest activation."""
        size = elements(max(self._activations, key=lambda value: value.nbytes).shape)
        by_shape: dict[Shape, list[Value]] = {}
        for node in self.program.graph.nodes:
            for value in node.values:
                if elements(value.shape) == size:
                    by_shape.setdefault(value.shape, []).append(value)
        cuttings = self._cuttings(list(by_shape.values())[:_MOST_SHAPES])
        return [candidate for cutting in cuttings for candidate in self._candidates(cutting, size // 2)]

    @cached_property
    def _micro_batch_candidates(self) -> list[_LoopCandidate]:
        """The candidates of the cutting that needs least memory, among those that cut over half of the arithmetic."""
        flops = {node: self._work.flops(node) for node in self.program.graph.nodes}
        fewest_loops = 2 if self._batch.output_gradients else 1  # Forward and backward cannot share one.
        found: list[list[_LoopCandidate]] = []
        for cutting in self._cuttings([[value] for value in self._typical_activations()]):
            if 2 * sum(flops[node] for node in cutting.of_node) <= sum(flops.values()):
                continue
            if candidates := self._candidates(cutting, None):
                found.append(candidates)
                if len(candidates[0].regions) == fewest_loops:
                    break
        return min(found, key=lambda each: each[0].sketch.peak_bytes(each[0].counts[-1]), default=[])

    def _typical_activations(self) -> list[Value]:
        """For each number of dimensions, most first, return an activation of the shape that holds the most bytes.

        One would not do, since samples are merged with positions in some shapes and apart from them in others.
        """
        nbytes: Counter[Shape] = Counter()
        examples: dict[Shape, Value] = {}
        for value in self._activations:
            nbytes[value.shape] += value.nbytes
            examples[value.shape] = value
        by_ndim: dict[int, Value] = {}
        for shape, _ in nbytes.most_common():
            by_ndim.setdefault(len(shape), examples[shape])
        return [by_ndim[ndim] for ndim in sorted(by_ndim, reverse=True)]

    def _cuttings(self, seeds: list[list[Value]]) -> Iterator[Cutting]:
        """Yield a cutting for each dimension of each group of seeds, unless an earlier cutting already cuts it."""
        found: list[Cutting] = []
        for values in seeds:
            for dim, size in enumerate(values[0].shape):
                if planned(size) > 1 and all(earlier.result_cut(values[0]) != DimCut(dim) for earlier in found):
                    found.append(Cutting(self.program.graph, self._work.factors_of, values, dim))
                    yield found[-1]

    def _candidates(self, cutting: Cutting, min_elements: int | None) -> list[_LoopCandidate]:
        """Make the candidates for one cutting. `min_elements` is as in `find_regions`, so None means micro-batching.

        Micro-batching may get a second candidate, whose passes gather their own weights and scatter their gradients.
        """
        graph = self.program.graph
        is_micro_batching = min_elements is None
        counts = _pass_counts(planned(cutting.units))
        output_gradients = [graph.inputs[place] for place in self._batch.output_gradients]
        regions = find_regions(graph, cutting, min_elements, output_gradients)
        if not regions or not counts or (is_micro_batching and len(regions) > _MOST_PHASES):
            return []
        users = graph.users()
        forms = [[add_uncut_nodes(region, cutting, users, communicates=False) for region in regions]]
        if is_micro_batching:
            communicating = [add_uncut_nodes(region, cutting, users, communicates=True) for region in regions]
            if communicating not in forms:
                forms.append(communicating)
        return [
            _LoopCandidate(cutting, form, counts, Sketch(graph, cutting, form, self._work, self._fuses))
            for form in forms
        ]


def _pass_counts(units: int) -> list[int]:
    """List the numbers of passes that divide `units`, and those that need little padding and have no divisor near."""
    every = range(2, min(units, MOST_PASSES) + 1)
    exact = [count for count in every if units % count == 0]
    padded = [count for count in every if 0 < -units % count < min(_MOST_PADDING * units, units // count)]
    return sorted(exact + [count for count in padded if not any(count < other <= 1.5 * count for other in exact)])
