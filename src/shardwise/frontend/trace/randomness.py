"""Random numbers while a step is traced. The process's generators belong to all threads, so none is seeded."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

import numpy as np
import torch

from shardwise._torch.tracing import outside_tracing
from shardwise.frontend.guards.bytecode import own_instructions
from shardwise.frontend.guards.observer import Observer, Watch
from shardwise.frontend.guards.reads import Reads
from shardwise.frontend.guards.writes import Writes
from shardwise.ir.recorder import Untraceable
from shardwise.source import is_user_file

_SEED = 0x5EED_0F_7ACE  # Fixed, so that random operators get the same numbers on every rank.
DRAWS = "it draws from Python's or NumPy's random numbers. Use torch.rand, or draw outside and pass the number in."
_SEEDS = "it calls torch.manual_seed, or sets the state of torch's generator. Seed before the call instead."


class Draws:
    """Numbers the random operators. Code that restores torch's generator, as checkpointing does, restores this."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(_SEED)
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Each state of torch's, with ours.

    def __call__(self) -> int:
        with outside_tracing():
            return int(torch.randint(2**62, (), generator=self._generator, device="cpu"))

    def follow(self, observer: Observer) -> None:
        watches = {
            torch.random.get_rng_state: Watch(on_return=self._save),
            torch.random.set_rng_state: Watch(self._restore),
            torch.random.manual_seed: Watch(_refuse_seeding),
            torch.random.seed: Watch(_refuse_seeding),
        }
        for function, watch in watches.items():
            observer.watch(inspect.unwrap(function).__code__, watch)  # type: ignore[arg-type]

    def _save(self, state: torch.Tensor) -> None:
        with outside_tracing():
            self._saved[id(state)] = state, self._generator.get_state()

    def _restore(self, frame: FrameType) -> None:
        given = frame.f_locals[frame.f_code.co_varnames[0]]
        if id(given) not in self._saved:
            _refuse_seeding(frame)
        with outside_tracing():
            self._generator.set_state(self._saved[id(given)][1])
            given.numpy()[:] = torch.default_generator.get_state().numpy()  # Other threads' draws stay drawn.


def _refuse_seeding(frame: FrameType) -> NoReturn:
    raise Untraceable(_SEEDS)


@contextmanager
def refusing_numpys_generator(reads: Reads, writes: Writes) -> Iterator[None]:
    """No hook sees its functions. If it has moved, the step has drawn, unless only other threads could reach it."""
    before = np.random.get_state()
    try:
        yield
    finally:
        reads.follow_imports()
        is_reached = reads.reached(np.random.rand.__self__) or reads.reached(np.random.seed)  # type: ignore[attr-defined]
        has_moved = not all(map(np.array_equal, np.random.get_state(), before))
        if has_moved and (is_reached or not writes.has_other_threads()):
            np.random.set_state(before)
            raise Untraceable(DRAWS, _first_line_that_draws(reads))


def _first_line_that_draws(reads: Reads) -> str | None:
    for code in reads.codes.values():
        for op in own_instructions(code) if is_user_file(code.co_filename) else ():
            if op.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and op.argval == "random":
                line = next(line for start, end, line in code.co_lines() if start <= op.offset < end)
                return f"{code.co_filename}:{line}"
    return None
