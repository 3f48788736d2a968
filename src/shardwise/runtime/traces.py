"""The traces of one function, and finding the one that fits a call."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise._torch.modules import call_past_overrides
from shardwise.capture.attempts import StepRaised, capture
from shardwise.capture.calls import Wrapper
from shardwise.capture.captured import Captured, Target
from shardwise.capture.decisions import NOTHING_KNOWN, Guide, Known
from shardwise.capture.guards import EntryGuard, ValueGuard
from shardwise.capture.habits import Habit
from shardwise.capture.namespaces import Items, places_of
from shardwise.capture.signature import Signature, SignatureKey, SignatureReader, Standing
from shardwise.capture.trace import SignatureTooNarrow, TraceOptions
from shardwise.capture.walk import join
from shardwise.compiler.accumulation import Room, without_later_state
from shardwise.compiler.trace import Trace
from shardwise.compiler.variables import Dynamic, Variables
from shardwise.errors import TraceError
from shardwise.layout.conditions import broken
from shardwise.layout.sizes import Sizes
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.oracle import Oracle
from shardwise.runtime.paths import Paths
from shardwise.runtime.reasons import Reasons
from shardwise.runtime.stats import Stats
from shardwise.source import refusal, user_line
from shardwise.stages import stage
from shardwise.state.materialize import fill_state

MOST_TRACES = 64
_MOST_WIDENINGS = 16
_TOO_MANY_TRACES, _RECENT_CALLS = 12, 16
_STATE_APART = "gradients and new state", "outside the graph"

Args = tuple[object, ...]
Kwargs = dict[str, object]
Busy = Callable[[], AbstractContextManager[object]]

_current = threading.local()


class _Multiplying(TraceError):
    """A function has been traced too often."""


class Attempts:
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


class PythonCall(NamedTuple):
    """A call's own arguments, and the traces of its function."""

    traces: "Traces"
    args: Args
    kwargs: Kwargs


class Call(NamedTuple):
    signature: Signature
    trace: Trace
    numbers: list[Any]  # The results of the trace's live arithmetic.
    invoke: Callable[[], object]  # Runs the plain function on whatever the signature's objects then hold.
    attempts: Attempts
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


class _Request(NamedTuple):
    invoke: Callable[[], object]
    busy: Busy
    runs: bool
    attempts: Attempts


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
    """`with_backward` adds the backward from a trace's outputs. `then` runs on each result, inside the trace.

    With `ignores_unread`, a trace depends only on the attributes that the step reads. If a call that runs `falls_back`
    to Python, it does so rather than take ever more traces. A module that `is_layer` has been called by such Python, so
    its class's own `__call__` has run already.
    """

    def __init__(
        self,
        function: Callable[..., object],
        stats: Stats,
        meta_device: str = "cpu",
        with_backward: bool = False,
        then: Callable[[object, Signature], None] | None = None,
        dynamic: Dynamic = False,
        ignores_unread: bool = False,
        falls_back: bool = False,
        is_layer: bool = False,
        in_package: Wrapper | None = None,
        trace_of: Callable[[str, Captured, SignatureKey], Trace] = Trace.of,
    ) -> None:
        self._trace_of = trace_of
        self._falls_back, self._in_package, self._stats = falls_back, in_package, stats
        self._traced_at = deque[int](maxlen=_TOO_MANY_TRACES)  # The numbers of the calls that made the latest traces.
        self._counts_shapes, self._count = dynamic is not False, 0
        self.on_second_derivative: Callable[[str], None] = lambda reason: None
        self._variables, self._ignores_unread = Variables(dynamic), ignores_unread
        self._aligned = WeakSet[Standing]()  # Those that have served a call.
        self.room: Room | None = None
        self.has_lazy_outputs = self.has_own_draws = False
        self.paths, self._calls_back = Paths(), False
        self._outside: dict[str, object] = {}
        self._reasons, self._with_backward, self._then = Reasons(stats, warns=not is_layer), with_backward, then
        self._function = call_past_overrides(function) if is_layer else function
        self._meta_device = _traceable(torch.device(meta_device))
        is_module = isinstance(function, torch.nn.Module)
        body = inspect.unwrap(function.forward if is_module else function)  # type: ignore[attr-defined]
        self.name = type(function).__name__ if is_module else getattr(function, "__name__", type(function).__name__)
        code = getattr(body, "__code__", None)
        self._definition = f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
        self._parameter_lists = list(signatures_of(function.forward if is_module else function))  # type: ignore[attr-defined]
        self._reader = SignatureReader(function, "" if is_module else "self", ignores_unread)
        self._by_key: dict[SignatureKey, list[Trace]] = {}  # The latest used first.
        self._by_use: dict[Trace, SignatureKey] = {}  # The latest used last.

    def find(
        self,
        args: Args,
        kwargs: Kwargs,
        count_rows: Callable[[dict[str, Part]], None],
        busy: Busy,
        runs: bool = False,
        attempts: Attempts | None = None,
    ) -> Call:
        """`count_rows` completes the shapes of `from_local` parts. Tracing, if it is needed, runs inside `busy()`.

        A call that `runs` fills a meta model, and may make sizes variables.
        """
        (bound, keywords), attempts = self._bind(args, kwargs), attempts or Attempts()

        def invoke() -> object:
            returned = self._invoke(bound, keywords, args, kwargs)
            if self._then is not None:
                self._then(returned, plain)
            return returned

        plain = self._reader.read(bound.arguments, keywords)
        if parts := {name: tensor for name, tensor in plain.call.tensors.items() if type(tensor) is Part}:
            count_rows(parts)
            plain = self._reader.read(bound.arguments, keywords)
        learnt: list[str] = []
        for _ in range(_MOST_WIDENINGS):
            if runs and plain.standing.has_meta:
                fill_state(plain.standing.walk.modules, plain.tensors.values(), plain.standing.walk.optimizers.values())
                plain = self._reader.read(bound.arguments, keywords)
            try:
                call = self._with_most_variables(plain, _Request(invoke, busy, runs, attempts))
            except SignatureTooNarrow as narrow:
                self._reader.widen(narrow.entries, narrow.habits)
                learnt += [name for name, habit in narrow.habits.items() if habit is Habit.CHANGES]
            except StepRaised as raised:
                raise raised.error from raised.error.__cause__
            except TraceError:
                if not learnt:
                    raise
                self._reader.widen([], dict.fromkeys(learnt, Habit.NONE))  # It was traced while those were plain.
                learnt = []
            else:
                indices = call.trace.captured.arithmetic.indices
                if runs and indices and self._variables.learns_positions(indices):
                    continue
                if runs and call.trace.captured.settings and call.trace.captured.first_gradient is not None:
                    _thaw(call.trace.captured, plain)
                if self._falls_back and call.trace.captured.first_gradient is not None:
                    return call._replace(python=PythonCall(self, args, kwargs))
                return call
            plain = self._reader.read(bound.arguments, keywords)
        reason = "every run of it finds new state outside its arguments. Pass that state as an argument."
        raise TraceError(refusal(reason, [self._definition]))

    def read(self, args: Args, kwargs: Kwargs) -> tuple[Signature, Callable[[], object]]:
        """A call's signature, and what runs the plain function on whatever the signature's objects then hold."""
        bound, keywords = self._bind(args, kwargs)
        self._reader.leave_out(())
        return self._reader.read(bound.arguments, keywords), partial(self._invoke, bound, keywords, args, kwargs)

    def _invoke(self, bound: inspect.BoundArguments, keywords: str | None, args: Args, kwargs: Kwargs) -> object:
        named = bound.arguments | bound.arguments.get(keywords or "", {})
        return self._function(*bound.args[: len(args)], **{name: named[name] for name in kwargs})

    def keep_numbers_plain(self) -> None:
        """Those that the step assigns."""
        self._reader.habits.learns_numbers = False

    def assume_undisturbed(self, holds: bool) -> None:
        """While the caller knows that nothing but these calls runs, their modules need not be looked over."""
        last = next(reversed(self._by_use), None)
        self._reader.is_undisturbed = holds and last is not None and not last.captured.effects

    def remember_call(self) -> None:
        self._variables.remember_call()

    def fix_sizes(self, error: Exception) -> None:
        """From now on there is a trace for each shape, since that error came of symbolic ones."""
        self._variables.allows_sizes = False
        self._reasons.note_fixed("sizes", error)

    def _with_most_variables(self, plain: Signature, request: _Request) -> Call:
        """If the function cannot be traced with its variables but can with fewer, it has fewer from then on."""
        variables, runs = self._variables, request.runs
        signature = variables.applied(plain, runs)
        try:
            return self._call(signature, request)
        except (SignatureTooNarrow, StepRaised):
            raise
        except Exception as error:
            if signature is plain or isinstance(error, _Multiplying):
                raise
            first = error
        had = variables.allows_sizes, variables.allows_integers
        tried, last = {signature.key}, first
        for sizes, integers in ((had[0], False), (False, had[1]), (False, False)):
            variables.allows_sizes, variables.allows_integers = sizes, integers
            if (signature := variables.applied(plain, runs)).key not in tried:
                tried.add(signature.key)
                self._reasons.note_fixed("int arguments" if sizes == had[0] else "sizes", first)
                try:
                    return self._call(signature, request)
                except BaseException as error:
                    variables.allows_sizes, variables.allows_integers = had
                    self._reasons.note_fixed("", None)
                    if isinstance(error, (SignatureTooNarrow, StepRaised)) or not isinstance(error, Exception):
                        raise
                    last = error
        variables.allows_sizes, variables.allows_integers = had
        raise last

    def _call(self, signature: Signature, request: _Request) -> Call:
        room = self.room if request.runs else None
        if room and (signature.owners or not room.inputs.issuperset(signature.standing.owners)):
            signature = replace(signature, key=(signature.key[0], (*signature.key[1], _STATE_APART)))
        else:
            room = None
        found = self._known(signature, self._by_key.get(signature.key, []), request.attempts)
        if found is None and self._ignores_unread:
            if (call := self._known_but_for_unread(signature, request)) is not None:
                return call
            self._read_again_before_tracing(signature, request.attempts)
        return Call(signature, *(found or self._new(signature, request, room)), request.invoke, request.attempts)

    def _known_but_for_unread(self, signature: Signature, request: _Request) -> Call | None:
        """A call whose signature differs from a trace's only in attributes that the step did not read."""
        for trace in reversed(self._by_use):
            outline = trace.captured.outline
            if outline is None or (aligned := outline.aligned(signature)) is None:
                continue
            if (found := self._known(aligned, [trace], request.attempts)) is not None:
                if aligned.standing not in self._aligned:
                    self._aligned.add(aligned.standing)
                    self._reader.leave_out(self._reader.unread | outline.worth_leaving_out(signature.standing.walk))
                return Call(aligned, *found, request.invoke, request.attempts)
        return None

    def _read_again_before_tracing(self, signature: Signature, attempts: Attempts) -> None:
        """Raises `SignatureTooNarrow` if the signature should first be read with other attributes left out."""
        unread, latest = self._reader.unread, next(reversed(self._by_use), None)
        if not attempts.left_out_more and latest is not None and latest.captured.outline is not None:
            # A change in an unread attribute shows elsewhere too, if the walk now finds a shared object there first.
            attempts.left_out_more = True
            self._reader.leave_out(unread | latest.captured.outline.worth_leaving_out(signature.standing.walk))
        if self._reader.unread == unread:
            self._reader.leave_out(())  # A new trace may read anything.
        if self._reader.unread != unread:
            raise SignatureTooNarrow([])

    def _known(self, signature: Signature, traces: list[Trace], attempts: Attempts) -> tuple[Trace, list[Any]] | None:
        for trace in traces:
            captured = trace.captured
            if signature.sizes and broken(trace.graph.conditions, signature.sizes):
                continue
            numbers = captured.arithmetic.evaluate(signature.call.numbers)
            if numbers is not None and captured.arithmetic.late:
                is_unsure = attempts.follows_values and captured.arithmetic.decisions
                numbers = numbers if not is_unsure and self.paths.fits(captured, numbers, attempts.known) else None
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

    def _new(self, signature: Signature, request: _Request, room: Room | None) -> tuple[Trace, list[Any]]:
        latest = next(iter(self._by_key.get(signature.key, ())), None)
        guard = latest.captured.guards.broken() if latest and latest.captured.guards else None
        # Only a signature can follow a replaced tensor, or what callbacks keep changing, without a trace each time.
        if isinstance(guard, (EntryGuard, ValueGuard)) and guard.entry is not None:
            covered = {place for _, namespace in signature.namespaces for place in places_of(namespace)}
            is_worth_following = self._calls_back or isinstance(guard.value, torch.Tensor)
            if is_worth_following and not covered.issuperset(places_of(guard.entry.namespace)):
                is_list = isinstance(guard, ValueGuard) and type(guard.holder) is list
                raise SignatureTooNarrow([guard.entry], {guard.name: Habit.GROWS} if is_list else {})
        if self._calls_back and (habits := self._habits_of_callbacks(signature)):
            raise SignatureTooNarrow([], habits)
        attempts = request.attempts
        likely = () if attempts.follows_values else self.paths.likely
        guide = Guide(attempts.known, likely, Oracle(signature, attempts.follows_values))
        if unsupported := signature.call.unsupported + signature.standing.walk.unsupported:
            raise TraceError(refusal(unsupported[0], [self._definition]))
        falls_back = self._falls_back and request.runs
        if falls_back:
            self._refuse_to_multiply()
        options = TraceOptions(self._meta_device, self._with_backward, falls_back, self._in_package)
        options = options._replace(
            has_lazy_outputs=self.has_lazy_outputs and falls_back, has_own_draws=self.has_own_draws
        )
        with request.busy(), stage(f"tracing {self.name}"):
            with running_plainly():
                captured = capture(request.invoke, signature, self._definition, options, guide)
            captured = captured.without_unread_inputs()
            if room and captured.first_gradient is None:
                captured = without_later_state(captured, room)
            trace = replace(self._trace_of(self.name, captured, signature.key), options=options)
        if any(effect.key == "callback" for effect in captured.effects if effect.target is Target.CALL):
            self._calls_back, self._outside = True, _lengths_and_numbers(signature)
        self._reasons.note_trace(signature, trace, latest, guard)
        if falls_back and (self._counts_shapes or latest is not None):  # `dynamic=False` asks for one for each shape.
            self._traced_at.append(self._stats.calls)
            self._count += 1
        if captured.guards is not None:
            self._remember(signature.key, trace)
        numbers = captured.arithmetic.evaluate(signature.call.numbers)
        assert numbers is not None
        return trace, numbers

    def _refuse_to_multiply(self) -> None:
        """Each trace may need a compilation, so beyond some rate, Python is faster."""
        if len(self._traced_at) == _TOO_MANY_TRACES and self._stats.calls - self._traced_at[0] < _RECENT_CALLS:
            count = f"{_TOO_MANY_TRACES} times in its last {_RECENT_CALLS} calls"
        elif self._count >= 2 * MOST_TRACES:
            count = f"{self._count} times"
        else:
            return
        reason = f"its traces keep multiplying: it was traced {count}, lastly because of {self._stats.reasons[-1]}."
        raise _Multiplying(refusal(reason, [self._definition]))

    def _habits_of_callbacks(self, signature: Signature) -> dict[str, Habit]:
        """What has changed since the last trace may well be what its callbacks keep."""
        now, known = _lengths_and_numbers(signature), self._reader.habits
        changed = (name for name in now if name not in known and now[name] != self._outside.get(name, now[name]))
        return {name: Habit.GROWS if type(now[name]) is range else Habit.CHANGES for name in changed}

    def _remember(self, key: SignatureKey, trace: Trace) -> None:
        self._by_key.setdefault(key, []).insert(0, trace)
        self._by_use[trace] = key
        if len(self._by_use) > MOST_TRACES:
            key = self._by_use.pop(oldest := next(iter(self._by_use)))
            self._by_key[key].remove(oldest)
            if not self._by_key[key]:
                del self._by_key[key]


def _lengths_and_numbers(signature: Signature) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, namespace in signature.namespaces[1:]:
        if isinstance(namespace, Items):
            found[name] = range(len(namespace))
        else:
            found |= {join(name, key): x for key, x in list(namespace.items()) if type(x) in (int, float)}
    return found


def _thaw(captured: Captured, signature: Signature) -> None:
    """Before a module runs, so that its outputs can be joined to the tensors whose gradients its forward asks for."""
    for place, attribute, build in captured.settings:
        if attribute == "requires_grad" and isinstance(place, str) and build((), ()):
            signature.tensor(place).requires_grad_()
