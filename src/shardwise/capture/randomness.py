"""Random numbers while a step is traced. The process's generators belong to all threads, so none is seeded."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

import numpy as np
import torch

from shardwise._torch.tracing import outside_tracing
from shardwise.capture.observer import Observer, Watch
from shardwise.capture.reads import Reads
from shardwise.capture.writes import Writes
from shardwise.graph.recorder import Untraceable
from shardwise.source import is_user_file

_SEED = 0x5EED_0F_7ACE  # Fixed, so that random operators get the same numbers on every rank.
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
def refusing_other_generators(reads: Reads, writes: Writes) -> Iterator[None]:
    """A generator that has moved is the step's doing if the step's code could reach it, or no other thread runs."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    yield
    reads.follow_imports()
    own = [code.co_names for code in reads.codes.values() if is_user_file(code.co_filename)]
    if any("default_generator" in names and {"manual_seed", "set_state", "seed"} & set(names) for names in own):
        raise Untraceable(_SEEDS)
    ran_random = any(code.co_filename == random.__file__ for code in reads.codes.values())
    by_python = ran_random or reads.reached(random.random.__self__)  # type: ignore[attr-defined]
    by_numpy = reads.reached(np.random.rand.__self__) or reads.reached(np.random.seed)  # type: ignore[attr-defined]
    alone = not writes.has_other_threads()
    if (alone or by_python) and random.getstate() != python_state:
        random.setstate(python_state)
    elif (alone or by_numpy) and str(np.random.get_state()) != str(numpy_state):
        np.random.set_state(numpy_state)
    else:
        return
    raise Untraceable(
        "it draws from Python's or NumPy's random numbers, which would be drawn only once. Use torch.rand, or draw "
        "outside and pass the number in."
    )
