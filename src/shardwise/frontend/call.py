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
from shardwise.frontend.scalars.branch_hints import NOTHING_KNOWN, Known
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.sizes import Sizes

Args = tuple[object, ...]
Kwargs = dict[str, object]

_current = threading.local()


class CallState:
    """What the runs of one call have in common. There are several if it guesses its path wrongly."""

    def __init__(self, known: Known = NOTHING_KNOWN, follows_values: bool = False) -> None:
        self.known, self.wrong, self.line = known, 0, ""
        self.follows_values = follows_values  # Then the path is found beforehand, by running the step whole.
        self.key: int | None = None  # Of the random numbers, once it is drawn.
        self.refusal: TraceError | None = None  # Why the call cannot run as one graph, once all ranks know.
        self.callbacks: list[Any] = []  # Of the run that succeeded.
        self.left_out_more = False  # Whether its signature was read again, without more unread attributes.
        self._states: list[torch.Tensor] = []

    def draw(self) -> None:
        before, self.key = torch.get_rng_state(), int(torch.randint(2**62, (), device="cpu"))
        self._states = [before, torch.get_rng_state()]

    def undraw(self) -> None:
        """If only a wrong guess needed the key, and no other thread has drawn since."""
        if self._states and torch.equal(self._states[1], torch.get_rng_state()):
            torch.set_rng_state(self._states[0])


class Reader(Protocol):
    """What a call needs of its function's trace cache, to run the function as plain Python later."""

    on_second_derivative: Callable[[str], None]

    def read(self, args: Args, kwargs: Kwargs) -> tuple[Signature, Callable[[], object]]: ...


class PythonCall(NamedTuple):
    """A call's own arguments, and the traces of its function."""

    traces: Reader
    args: Args
    kwargs: Kwargs


class Call(NamedTuple):
    signature: Signature
    trace: Trace
    numbers: list[Any]  # The results of the trace's live arithmetic.
    invoke: Callable[[], object]  # Runs the plain function on whatever the signature's objects then hold.
    attempts: CallState
    python: PythonCall | None = None  # If the call may fall back to that.

    @property
    def sizes(self) -> Sizes:
        return self.signature.sizes

    def for_planning(self) -> "Call":
        """Ranks may have traced at different calls, but must plan and lower for the same sizes."""
        return self._replace(trace=self.trace.with_symbols(self.signature.symbols()))

    def inputs(self) -> list[Any]:
        """For each input of the trace, the caller's tensor or what stands for one, or None if it is yet to be made."""
        tensors = self.signature.tensors | self.trace.captured.adopted
        return [tensors.get(input.name) for input in self.trace.inputs]


@contextmanager
def running_plainly() -> Iterator[None]:
    """In here a compiled function is the plain one, so that one which another calls becomes part of that one."""
    before, _current.plainly = runs_plainly(), True
    try:
        with ignoring_torch_compile():
            yield
    finally:
        _current.plainly = before


def runs_plainly() -> bool:
    return getattr(_current, "plainly", False)


def signatures_of(function: Callable[..., Any]) -> Iterator[tuple[inspect.Signature, str | None]]:
    """With the name of `**kwargs`: what decorators wrap, which names the arguments best, and then the outermost."""
    for follow_wrapped in (True, False):
        try:
            signature = inspect.signature(function, follow_wrapped=follow_wrapped)
        except ValueError:  # Built-in functions have none.
            signature = inspect.signature(lambda *args, **kwargs: None)
        kinds = {parameter.kind: name for name, parameter in signature.parameters.items()}
        yield signature, kinds.get(inspect.Parameter.VAR_KEYWORD)
