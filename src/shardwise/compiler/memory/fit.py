"""Scheduling a lowered program within a memory budget: by recomputing, by loops, or by both."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardwise.compiler.memory.loop_search import Batch, LoopSearch
from shardwise.compiler.memory.looping import copied_pieces
from shardwise.compiler.memory.recompute import recomputed
from shardwise.compiler.moe.lowering import with_experts_reached
from shardwise.compiler.schedule.collective_matmul import pipelined
from shardwise.compiler.schedule.estimate import Estimate, estimate, input_bytes
from shardwise.compiler.schedule.order import compacted
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.liveness import held_bytes
from shardwise.compiler.spmd.program import Loop, Program
from shardwise.ir.graph import Value

# Puts a program in its final order. The number says across how many heavy operators a collective may be in flight.
Schedule = Callable[[Program, float], Program]

# How many heavy operators a transfer may be in flight across, when memory is short.
_SHORT_REACHES = (6, 1)
_MOST_TRIES = 4
_WORTH_PIECES = 0.03  # Of a step's time. Narrower products are less efficient, which the cost model does not know.
_NEARLY_FREE = 1.01  # Of the unbounded time. Nothing else is tried then.


class Fitted(NamedTuple):
    program: Program
    figures: Estimate
    unbounded: Estimate | None = None

    @property
    def held_bytes(self) -> int:
        return self.figures.peak_bytes - input_bytes(self.program)


def fit(
    lowered: Program,
    schedule: Schedule,
    work: Work,
    fuses: bool,
    budget: float,
    batch: Batch,
    is_thorough: bool = True,
) -> Fitted:
    """If nothing fits, the smallest that was found. If it `is_thorough`, that is the same for every budget."""
    fitter, inputs = _Fitter(schedule, work, fuses, is_thorough), input_bytes(lowered)
    free = fitter.finished(lowered)
    if work.costs.hardware.overlaps and free.figures.peak_bytes <= budget:
        return min([free, *fitter.pipelined(lowered, free, budget)], key=lambda fitted: fitted.figures.seconds)
    fitted = free if inputs > budget > 0 else fitter.fitted(lowered, free, max(budget - inputs, 0), batch, True)
    return fitted._replace(unbounded=free.figures)


class _Fitter:
    """`room` is the bytes that a program may hold besides its inputs."""

    def __init__(self, schedule: Schedule, work: Work, fuses: bool, is_thorough: bool) -> None:
        self._schedule, self._work, self._fuses, self._is_thorough = schedule, work, fuses, is_thorough

    def finished(self, program: Program, reach: float = math.inf) -> Fitted:
        program = self._schedule(program, reach)
        return Fitted(program, estimate(program, self._work, self._fuses))

    def pipelined(self, program: Program, free: Fitted, budget: float) -> Iterator[Fitted]:
        """If it is clearly faster, and still fits."""
        waited_for = {free.program.transfers[start] for start in free.figures.timeline.stalls if start}
        least_gain = _WORTH_PIECES * free.figures.seconds
        if (cut := pipelined(program, waited_for, self._work, least_gain)) is not None:
            figures = (fitted := self.finished(cut)).figures
            if figures.peak_bytes <= budget and figures.seconds < free.figures.seconds - least_gain:
                yield fitted

    def fitted(self, program: Program, free: Fitted, room: float, batch: Batch, is_outermost: bool) -> Fitted:
        if free.held_bytes <= room:
            return free
        search = LoopSearch(compacted(program, self._work), self._work, self._fuses, batch, self._with_body)
        found = [free]
        for fitted in self._candidates(search, room, is_outermost) if room else ():
            found.append(fitted)
            if fitted.held_bytes <= room and fitted.figures.seconds <= _NEARLY_FREE * free.figures.seconds:
                break
        if all(fitted.held_bytes > room for fitted in found):
            smallest = self._candidates(search, 0, is_outermost)
            found = [free, *smallest] if self._is_thorough else [*found, next(smallest)]
        return min(found, key=lambda fitted: (max(fitted.held_bytes, room), fitted.figures.seconds))

    def _candidates(self, search: LoopSearch, room: float, is_outermost: bool) -> Iterator[Fitted]:
        yield from self._squeezed(search.program, room)
        if (program := search.without_outliers(room)) is not None:
            yield from self._squeezed(program, room)
        for program in search.micro_batches(room) if is_outermost else ():
            compact = compacted(program, self._work)
            for reach in _SHORT_REACHES:
                yield (fitted := self.finished(compact, reach))
                if fitted.held_bytes <= room:
                    break
            if fitted.held_bytes <= room and not _recomputes(fitted, search.program, self._work):
                return

    def _squeezed(self, program: Program, room: float) -> Iterator[Fitted]:
        """By recomputing, if that is enough."""
        compact = compacted(with_experts_reached(program, self._work), self._work)
        first = recomputed(compact, self._work, self._fuses, room)
        if not room:
            yield self.finished(first, _SHORT_REACHES[-1])
        for reach in _SHORT_REACHES if held_bytes(first.graph, self._fuses) <= room else ():
            program, target = first, room
            for _ in range(_MOST_TRIES):
                fitted, reached = self.finished(program, reach), held_bytes(program.graph, self._fuses)
                if fitted.held_bytes <= room:
                    yield fitted
                    return
                if reached > target:
                    break
                target = reached - 1.05 * (fitted.held_bytes - room)  # Transfers in flight take the difference.
                program = recomputed(program, self._work, self._fuses, target)

    def _with_body(self, room: float, loop: Loop) -> Loop:
        pieces = Batch([place for place, split in enumerate(loop.takes) if split])
        body, figures, _ = self.fitted(loop.body, self.finished(loop.body), room, pieces, False)
        at, copied, costs = int(figures.memory.argmax()), copied_pieces(loop), self._work.costs
        held = [value.type for value, life in figures.lives.items() if life.born <= at <= life.reads[-1]]
        moved = sum(value.nbytes for value in [*body.graph.outputs, *map(Value, copied)])
        seconds = loop.count * (figures.seconds + costs.memory_pass(2 * moved))
        flops, scratch = loop.count * figures.flops, (*held, *copied)
        return replace(loop, body=body, seconds=seconds, flops=flops, scratch=scratch, figures=figures)


def _recomputes(fitted: Fitted, program: Program, work: Work) -> bool:
    return fitted.figures.flops > _NEARLY_FREE * sum(map(work.flops, program.graph.nodes))
