"""Random numbers while a step is traced.

Each random operator of torch gets a seed of its own, from a private generator. The process's generators belong to all
threads, so a trace seeds none of them. A step that seeds torch's generator, or draws from NumPy's, is refused.
"""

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
from shardwise.frontend.guards.reads import ReadTracker
from shardwise.frontend.guards.writes import WriteTracker
from shardwise.ir.recorder import Untraceable
from shardwise.source import is_user_file

_SEED = 0x5EED_0F_7ACE  # Fixed, so that random operators get the same seeds on every rank.
DRAWS_IN_PYTHON = (
    "it draws from Python's or NumPy's random numbers. Use torch.rand, or draw outside and pass the number in."
)
_SEEDS_TORCH = "it calls torch.manual_seed, or sets the state of torch's generator. Seed before the call instead."


class OperatorSeeds:
    """Gives the next random operator's seed each time that it is called.

    Code that saves and restores torch's generator does the same to this sequence. So a block that activation
    checkpointing runs again gets the seeds that it had the first time.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(_SEED)
        # By its id, each state of torch's generator that the step has taken, with ours at that time.
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self) -> int:
        with outside_tracing():
            return int(torch.randint(2**62, (), generator=self._generator, device="cpu"))

    def follow(self, observer: Observer) -> None:
        """Have `observer` report the step's calls that save, restore or seed torch's generator."""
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
            # torch is about to load `given`. Make that change nothing, so that other threads' draws are not undone.
            given.numpy()[:] = torch.default_generator.get_state().numpy()


def _refuse_seeding(frame: FrameType) -> NoReturn:
    raise Untraceable(_SEEDS_TORCH)


@contextmanager
def refusing_numpys_generator(reads: ReadTracker, writes: WriteTracker) -> Iterator[None]:
    """Raise at the end of the block if the step has drawn from NumPy's global generator, and put its state back.

    No hook sees its functions, so its state is compared. A change is put down to the step, unless the step could not
    reach the generator and other threads are running.
    """
    before = np.random.get_state()
    try:
        yield
    finally:
        reads.follow_imports()
        is_reached = reads.reached(np.random.rand.__self__) or reads.reached(np.random.seed)  # type: ignore[attr-defined]
        has_moved = not all(map(np.array_equal, np.random.get_state(), before))
        if has_moved and (is_reached or not writes.has_other_threads()):
            np.random.set_state(before)
            raise Untraceable(DRAWS_IN_PYTHON, _first_line_that_draws(reads))


def _first_line_that_draws(reads: ReadTracker) -> str | None:
    """Find the line to blame: the first one in the user's code that mentions the name `random`."""
    for code in reads.codes.values():
        if not is_user_file(code.co_filename):
            continue
        for op in own_instructions(code):
            if op.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and op.argval == "random":
                line = next(line for start, end, line in code.co_lines() if start <= op.offset < end)
                return f"{code.co_filename}:{line}"
    return None
