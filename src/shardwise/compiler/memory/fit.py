"""Scheduling a lowered program within a memory budget, by recomputing values, by loops, or by both.

If the fastest schedule does not fit, `fit` tries recomputation alone, then loops around the largest tensors, then
micro-batches, and takes the fastest that fits. A loop's body is fitted in the same way as a whole program.

Throughout this package, `room` is the number of bytes that a program may hold besides its inputs, and a room of 0 asks
for the smallest program. `fuses` says whether the back end fuses light operators, whose results then take no memory.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardwise.compiler.memory.loop_search import Batch, LoopSearch
from shardwise.compiler.memory.looping import copied_pieces
from shardwise.compiler.memory.recompute import recompute_to_fit
from shardwise.compiler.moe.lowering import dispatch_to_experts
from shardwise.compiler.schedule.collective_matmul import cut_collective_matmuls
from shardwise.compiler.schedule.estimate import Estimate, estimate, input_bytes
from shardwise.compiler.schedule.order import order_for_least_memory
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.liveness import held_bytes
from shardwise.compiler.spmd.program import Loop, Program
from shardwise.ir.graph import Value

# Puts a program in its final order. The number says across how many heavy operators a collective may be in flight.
Schedule = Callable[[Program, float], Program]

# Across how many heavy operators a collective may be in flight when memory is short, in the order of trying.
_SHORT_REACHES = (6, 1)
_MOST_TRIES = 4  # How often more is recomputed, because the scheduled program turned out too large.
# Cutting products into pieces to hide their collectives must gain this share of a step's time. Narrower products are
# less efficient, which the cost model does not know.
_WORTH_PIECES = 0.03
_NEARLY_FREE = 1.01  # A candidate within this multiple of the cost with no budget ends the search.


class Fitted(NamedTuple):
    """A scheduled program, with its predicted time and memory."""

    program: Program
    estimate: Estimate
    unbounded: Estimate | None = None  # The estimate with no budget, if that may be another.

    @property
    def held_bytes(self) -> int:
        """The peak without the inputs."""
        return self.estimate.peak_bytes - input_bytes(self.program)


def fit(
    lowered: Program,
    schedule: Schedule,
    work: Work,
    fuses: bool,
    budget: float,
    batch: Batch,
    is_thorough: bool = True,
) -> Fitted:
    """Return the fastest schedule that was found whose peak is at most `budget` bytes, or else the smallest.

    If the search `is_thorough`, that smallest program does not depend on the budget. Otherwise it is only a quick try.
    """
    fitter = _Fitter(schedule, work, fuses, is_thorough)
    unbounded = fitter.schedule(lowered)
    if work.costs.hardware.overlaps and unbounded.estimate.peak_bytes <= budget:
        return fitter.overlap_products(lowered, unbounded, budget)
    inputs = input_bytes(lowered)
    if inputs > budget > 0:  # Nothing here makes the inputs smaller.
        fitted = unbounded
    else:
        fitted = fitter.fit(lowered, unbounded, max(budget - inputs, 0), batch, is_outermost=True)
    return fitted._replace(unbounded=unbounded.estimate)


class _Fitter:
    """Makes and compares the candidates of `fit`. `unbounded` is always a program's schedule with no budget."""

    def __init__(self, schedule: Schedule, work: Work, fuses: bool, is_thorough: bool) -> None:
        self._schedule = schedule
        self._work = work
        self._fuses = fuses
        self._is_thorough = is_thorough

    def schedule(self, program: Program, reach: float = math.inf) -> Fitted:
        """Put a program in its final order, and estimate its costs."""
        program = self._schedule(program, reach)
        return Fitted(program, estimate(program, self._work, self._fuses))

    def overlap_products(self, program: Program, unbounded: Fitted, budget: float) -> Fitted:
        """Cut products into pieces to hide the collectives that the step waits for, if that is faster and fits."""
        waited_for = {unbounded.program.transfers[start] for start in unbounded.estimate.timeline.stalls if start}
        least_gain = _WORTH_PIECES * unbounded.estimate.seconds
        in_pieces = cut_collective_matmuls(program, waited_for, self._work, least_gain)
        if in_pieces is None:
            return unbounded
        fitted = self.schedule(in_pieces)
        is_faster = fitted.estimate.seconds < unbounded.estimate.seconds - least_gain
        return fitted if is_faster and fitted.estimate.peak_bytes <= budget else unbounded

    def fit(self, program: Program, unbounded: Fitted, room: float, batch: Batch, is_outermost: bool) -> Fitted:
        """Return the fastest candidate that fits in `room`, or else the smallest."""
        if unbounded.held_bytes <= room:
            return unbounded
        search = LoopSearch(order_for_least_memory(program, self._work), self._work, self._fuses, batch, self._fit_body)
        found = [unbounded]
        if room:
            for fitted in self._candidates(search, room, is_outermost):
                found.append(fitted)
                if fitted.held_bytes <= room and fitted.estimate.seconds <= _NEARLY_FREE * unbounded.estimate.seconds:
                    break
        if all(fitted.held_bytes > room for fitted in found):
            smallest = self._candidates(search, 0, is_outermost)
            found = [unbounded, *smallest] if self._is_thorough else [*found, next(smallest)]
        return min(found, key=lambda fitted: (max(fitted.held_bytes, room), fitted.estimate.seconds))

    def _candidates(self, search: LoopSearch, room: float, is_outermost: bool) -> Iterator[Fitted]:
        """Yield programs with recomputation, then with loops around outliers too, then with micro-batches."""
        yield from self._with_recomputation(search.program, room)
        if (program := search.without_outliers(room)) is not None:
            yield from self._with_recomputation(program, room)
        if not is_outermost:
            return
        for program in search.micro_batches(room):
            compact = order_for_least_memory(program, self._work)
            for reach in _SHORT_REACHES:
                fitted = self.schedule(compact, reach)
                yield fitted
                if fitted.held_bytes <= room:
                    break
            if fitted.held_bytes <= room and not _recomputes(fitted, search.program, self._work):
                return

    def _with_recomputation(self, program: Program, room: float) -> Iterator[Fitted]:
        """Yield a version that fits by recomputing values, if there is one. With no room, yield the smallest."""
        compact = order_for_least_memory(dispatch_to_experts(program, self._work), self._work)
        first = recompute_to_fit(compact, self._work, self._fuses, room)
        if not room:
            yield self.schedule(first, _SHORT_REACHES[-1])
        if held_bytes(first.graph, self._fuses) > room:
            return
        for reach in _SHORT_REACHES:
            program, target = first, room
            for _ in range(_MOST_TRIES):
                fitted = self.schedule(program, reach)
                if fitted.held_bytes <= room:
                    yield fitted
                    return
                reached = held_bytes(program.graph, self._fuses)
                if reached > target:
                    break
                # The collectives that scheduling put in flight took it over the limit, so aim lower by that much.
                target = reached - 1.05 * (fitted.held_bytes - room)
                program = recompute_to_fit(program, self._work, self._fuses, target)

    def _fit_body(self, room: float, loop: Loop) -> Loop:
        """Fit a loop's body in `room`, and fill in the loop's time, arithmetic and memory."""
        pieces = Batch([place for place, split in enumerate(loop.takes) if split])
        body, one_pass, _ = self.fit(loop.body, self.schedule(loop.body), room, pieces, is_outermost=False)
        peak = int(one_pass.memory.argmax())
        held = [value.type for value, life in one_pass.lives.items() if life.born <= peak <= life.reads[-1]]
        copied = copied_pieces(loop)
        moved = sum(value.nbytes for value in [*body.graph.outputs, *map(Value, copied)])
        seconds = loop.count * (one_pass.seconds + self._work.costs.memory_pass(2 * moved))
        flops = loop.count * one_pass.flops
        return replace(loop, body=body, seconds=seconds, flops=flops, scratch=(*held, *copied), figures=one_pass)


def _recomputes(fitted: Fitted, original: Program, work: Work) -> bool:
    """Whether a candidate does noticeably more arithmetic than the program that it was made from."""
    return fitted.estimate.flops > _NEARLY_FREE * sum(map(work.flops, original.graph.nodes))
