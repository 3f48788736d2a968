"""One call of a compiled function: its signature, the trace that serves it, and what its runs share."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise.errors import TraceError
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.branch_hints import NOTHING_KNOWN, KnownValues
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.sizes import Sizes

Args = tuple[object, ...]
Kwargs = dict[str, object]

_current = threading.local()


class CallState:
    """What the runs of one call have in common. A call runs more than once if it guesses a branch wrongly."""

    def __init__(self, known: KnownValues = NOTHING_KNOWN, evaluates_branches: bool = False) -> None:
        self.known = known  # The values that the earlier runs have read from tensors.
        self.wrong = 0  # How many runs have ended in a wrong guess.
        self.line = ""  # The source line of the latest wrong guess.
        self.evaluates_branches = (
            evaluates_branches  # Whether the trace computes real values for its branches, not guesses.
        )
        self.key: int | None = None  # The key of the step's random numbers, once it is drawn.
        self.refusal: TraceError | None = None  # Why the call cannot run as one graph, once all ranks know.
        self.callbacks: list[Any] = []  # The calls that the successful run deferred, each with its args and kwargs.
        self.left_out_more = False  # Whether the cache has tried leaving more unread attributes out of the signature.
        self._rng_states: tuple[torch.Tensor, torch.Tensor] | None = None  # Before and after the key was drawn.

    def draw(self) -> None:
        """Draw the key from torch's generator. All runs of the call then get the same random numbers."""
        before = torch.get_rng_state()
        self.key = int(torch.randint(2**62, (), device="cpu"))
        self._rng_states = before, torch.get_rng_state()

    def undo_draw(self) -> None:
        """Rewind torch's generator, for when only a wrong guess needed the key. Not if anything has drawn since."""
        if self._rng_states is not None:
            before, after = self._rng_states
            if torch.equal(after, torch.get_rng_state()):
                torch.set_rng_state(before)


class CallReader(Protocol):
    """What a call needs of its function's trace cache, to run the function as plain Python later."""

    on_second_derivative: Callable[[str], None]

    def read(self, args: Args, kwargs: Kwargs) -> tuple[Signature, Callable[[], object]]: ...


class PythonCall(NamedTuple):
    """What it takes to repeat a call as plain Python: its own arguments, and the trace cache of its function."""

    traces: CallReader
    args: Args
    kwargs: Kwargs


class Call(NamedTuple):
    """A call of a compiled function, together with a trace that holds for it."""

    signature: Signature
    trace: Trace
    numbers: list[Any]  # The results of the trace's scalar program for this call.
    invoke: Callable[[], object]  # Runs the uncompiled function on whatever the signature's objects then hold.
    call_state: CallState
    python: PythonCall | None = None  # Set if the call's backward may have to fall back to Python.

    @property
    def sizes(self) -> Sizes:
        """The value that each variable size has in this call."""
        return self.signature.sizes

    def for_planning(self) -> "Call":
        """Return the call with its trace's symbols set to this call's sizes.

        Ranks may have traced at different calls, but they must plan and lower for the same sizes.
        """
        return self._replace(trace=self.trace.with_symbols(self.signature.symbols()))

    def inputs(self) -> list[Any]:
        """For each input of the trace, the caller's tensor or `TensorLike`, or None if it is yet to be made."""
        tensors = self.signature.tensors | self.trace.captured.adopted
        return [tensors.get(input.name) for input in self.trace.inputs]


@contextmanager
def running_uncompiled() -> Iterator[None]:
    """Make compiled functions run uncompiled in this thread, so that one which a trace calls becomes part of it."""
    before = runs_uncompiled()
    _current.is_uncompiled = True
    try:
        with ignoring_torch_compile():
            yield
    finally:
        _current.is_uncompiled = before


def runs_uncompiled() -> bool:
    """Whether this thread is inside `running_uncompiled`."""
    return getattr(_current, "is_uncompiled", False)


def signatures_of(function: Callable[..., Any]) -> Iterator[tuple[inspect.Signature, str | None]]:
    """Yield the function's two parameter lists, each with the name of its `**kwargs` if it has one.

    The first is that of the function inside any decorators, which names the arguments best. The second is the outermost
    wrapper's, for calls that the first does not accept.
    """
    for follow_wrapped in (True, False):
        try:
            signature = inspect.signature(function, follow_wrapped=follow_wrapped)
        except ValueError:  # Built-in functions have none.
            signature = inspect.signature(lambda *args, **kwargs: None)
        names_by_kind = {parameter.kind: name for name, parameter in signature.parameters.items()}
        yield signature, names_by_kind.get(inspect.Parameter.VAR_KEYWORD)
