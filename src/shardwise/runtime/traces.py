"""The traces of one function, and finding the one that fits a call."""

import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from shardwise.capture.captured import Captured
from shardwise.capture.guards import EntryGuard, Guard
from shardwise.capture.signature import Signature, SignatureKey, SignatureReader, guard_text
from shardwise.capture.trace import SignatureTooNarrow, capture
from shardwise.compiler.trace import Trace
from shardwise.errors import CaptureError
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.stats import Stats
from shardwise.source import refusal, user_line
from shardwise.stages import stage
from shardwise.state.materialize import fill_state

MOST_TRACES = 64
WARN_AT_TRACES = 8
_MOST_WIDENINGS = 16
_MOST_CAUSES = 4
_LONGEST_VALUE = 48

Args = tuple[object, ...]
Kwargs = dict[str, object]
Busy = Callable[[], AbstractContextManager[object]]

_current = threading.local()


class Call(NamedTuple):
    signature: Signature
    trace: Trace
    numbers: list[Any]  # The results of the trace's live arithmetic.
    invoke: Callable[[], object]  # Runs the plain function on whatever the signature's objects then hold.

    def inputs(self) -> list[Any]:
        """For each input of the trace, the caller's tensor or what stands for one, or None if it is yet to be made."""
        tensors = self.signature.tensors | self.trace.captured.adopted
        return [tensors.get(input.name) for input in self.trace.inputs]


@contextmanager
def running_plainly() -> Iterator[None]:
    """In here a compiled function is the plain one, so that one which another calls becomes part of that one."""
    _current.plainly = True
    try:
        yield
    finally:
        _current.plainly = False


def runs_plainly() -> bool:
    return getattr(_current, "plainly", False)


def _traceable(device: torch.device) -> torch.device:
    """Autograd aborts on fake tensors of a device that this machine lacks. The CPU has fused attention too."""
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    return device if accelerator is not None and accelerator.type == device.type else torch.device("cpu")


def signatures_of(function: Callable[..., Any]) -> Iterator[tuple[inspect.Signature, str | None]]:
    """With the name of `**kwargs`: what decorators wrap, which names the arguments best, and then the outermost."""
    for follow_wrapped in (True, False):
        try:
            signature = inspect.signature(function, follow_wrapped=follow_wrapped)
        except ValueError:  # Built-in functions have none.
            signature = inspect.signature(lambda *args, **kwargs: None)
        kinds = {parameter.kind: name for name, parameter in signature.parameters.items()}
        yield signature, kinds.get(inspect.Parameter.VAR_KEYWORD)


class Traces:
    """`with_backward` adds the backward from a trace's outputs. `then` runs on each result, inside the trace."""

    def __init__(
        self,
        function: Callable[..., object],
        stats: Stats,
        meta_device: str = "cpu",
        with_backward: bool = False,
        then: Callable[[object, Signature], None] | None = None,
    ) -> None:
        self._stats, self._with_backward, self._then = stats, with_backward, then
        self._function, self._meta_device = function, _traceable(torch.device(meta_device))
        is_module = isinstance(function, torch.nn.Module)
        body = inspect.unwrap(function.forward if is_module else function)  # type: ignore[attr-defined]
        self.name = type(function).__name__ if is_module else getattr(function, "__name__", type(function).__name__)
        code = getattr(body, "__code__", None)
        self._definition = f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
        self._parameter_lists = list(signatures_of(function.forward if is_module else function))  # type: ignore[attr-defined]
        self._reader = SignatureReader(function, "" if is_module else "self")
        self._by_key: dict[SignatureKey, list[Trace]] = {}  # The latest used first.
        self._by_use: dict[Trace, SignatureKey] = {}  # The latest used last.
        self._last_guards: dict[str, Hashable] | None = None

    def find(
        self,
        args: Args,
        kwargs: Kwargs,
        count_rows: Callable[[list[Part]], None],
        busy: Busy,
        fills_meta: bool = False,
    ) -> Call:
        """`count_rows` completes the shapes of `from_local` parts. Tracing, if it is needed, runs inside `busy()`."""
        bound, keywords = self._bind(args, kwargs)

        def invoke() -> object:
            named = bound.arguments | bound.arguments.get(keywords or "", {})
            returned = self._function(*bound.args[: len(args)], **{name: named[name] for name in kwargs})
            if self._then is not None:
                self._then(returned, signature)
            return returned

        signature = self._reader.read(bound.arguments, keywords)
        if parts := [tensor for tensor in signature.call.tensors.values() if type(tensor) is Part]:
            count_rows(parts)
            signature = self._reader.read(bound.arguments, keywords)
        for _ in range(_MOST_WIDENINGS):
            if fills_meta and signature.standing.has_meta:
                fill_state(signature.standing.walk.modules, signature.tensors.values())
                signature = self._reader.read(bound.arguments, keywords)
            try:
                trace, numbers = self._known(signature) or self._new(signature, invoke, busy)
            except SignatureTooNarrow as narrow:
                self._reader.widen(narrow.entries)
                signature = self._reader.read(bound.arguments, keywords)
                continue
            if fills_meta and trace.captured.settings and trace.captured.first_gradient is not None:
                _thaw(trace.captured, signature)
            return Call(signature, trace, numbers, invoke)
        reason = "every run of it finds new state outside its arguments. Pass that state as an argument."
        raise CaptureError(refusal(reason, [self._definition]))

    def _known(self, signature: Signature) -> tuple[Trace, list[Any]] | None:
        traces = self._by_key.get(signature.key, [])
        for trace in traces:
            captured = trace.captured
            numbers = captured.arithmetic.evaluate(signature.call.numbers)
            if numbers is not None and captured.guards is not None and captured.guards.broken() is None:
                self._by_use[trace] = self._by_use.pop(trace)
                if trace is not traces[0]:
                    traces.remove(trace)
                    traces.insert(0, trace)
                return trace, numbers
        return None

    def _bind(self, args: Args, kwargs: Kwargs) -> tuple[inspect.BoundArguments, str | None]:
        for signature, keywords in self._parameter_lists[:-1]:
            with suppress(TypeError):
                return signature.bind(*args, **kwargs), keywords
        signature, keywords = self._parameter_lists[-1]
        return signature.bind(*args, **kwargs), keywords

    def _new(self, signature: Signature, invoke: Callable[[], object], busy: Busy) -> tuple[Trace, list[Any]]:
        if isinstance(guard := self._broken_guard(signature), EntryGuard) and guard.entry is not None:
            raise SignatureTooNarrow([guard.entry])
        with busy(), stage(f"tracing {self.name}"):
            with running_plainly():
                captured = capture(invoke, signature, self._meta_device, self._definition, self._with_backward)
            trace = Trace.of(self.name, captured, signature.key)
        self._note_trace(signature, trace)
        self._last_guards = dict(signature.guards)
        if captured.guards is not None:
            self._remember(signature.key, trace)
        numbers = captured.arithmetic.evaluate(signature.call.numbers)
        assert numbers is not None
        return trace, numbers

    def _note_trace(self, signature: Signature, trace: Trace) -> None:
        stats = self._stats
        stats.traces += 1
        if stats.traces > 1:
            causes = self._causes(signature, trace)
            more = f" and {len(causes) - _MOST_CAUSES} more" * (len(causes) > _MOST_CAUSES)
            stats.reasons.append(f"a change in {', '.join(causes[:_MOST_CAUSES])}{more}")
        if stats.traces == WARN_AT_TRACES:
            warnings.warn(
                f"sw.compile has traced {self.name} {stats.traces} times, most recently because of "
                f"{stats.reasons[-1]}. Pad batches to a few shapes, and pass a number that changes as a tensor "
                "argument, or as a float argument that is used only in arithmetic.",
                stacklevel=8,
            )

    def _causes(self, signature: Signature, trace: Trace) -> list[str]:
        if self._last_guards is None:
            return ["the sharding rules"]
        if guard := self._broken_guard(signature):
            return [guard.name]
        before, now = self._last_guards, dict(signature.guards)
        changed = [_change(name, before, now) for name in now | before if before.get(name, self) != now.get(name, self)]
        return changed or trace.captured.arithmetic.guarded_inputs() or ["what another thread shares with it"]

    def _broken_guard(self, signature: Signature) -> Guard | None:
        latest = [trace.captured.guards for trace in self._by_key.get(signature.key, [])[:1]]
        return latest[0].broken() if latest and latest[0] is not None else None

    def _remember(self, key: SignatureKey, trace: Trace) -> None:
        self._by_key.setdefault(key, []).insert(0, trace)
        self._by_use[trace] = key
        if len(self._by_use) > MOST_TRACES:
            key = self._by_use.pop(oldest := next(iter(self._by_use)))
            self._by_key[key].remove(oldest)
            if not self._by_key[key]:
                del self._by_key[key]


def _change(name: str, *guards: dict[str, Hashable]) -> str:
    old, new = (guard_text(values[name]) if name in values else "nothing" for values in guards)
    return f"{name} (from {old} to {new})" if old != new and max(len(old), len(new)) <= _LONGEST_VALUE else name


def _thaw(captured: Captured, signature: Signature) -> None:
    """Before a module runs, so that its outputs can be joined to the tensors whose gradients its forward asks for."""
    for place, attribute, build in captured.settings:
        if attribute == "requires_grad" and isinstance(place, str) and build((), ()):
            signature.tensor(place).requires_grad_()
