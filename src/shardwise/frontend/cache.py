"""The traces of one function: finding the one that serves a call, or making a new one.

A call's signature (`guards/signature.py`) selects the traces that may hold, and each one's guards decide. On a miss the
function is traced (`trace/capture.py`). If that fails, `retries.py` chooses other options for the next attempt.
"""

import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from shardwise._torch.modules import call_past_overrides
from shardwise.errors import TraceError
from shardwise.frontend.call import Args, Call, CallState, Kwargs, PythonCall, running_plainly, signatures_of
from shardwise.frontend.effects.mutations import Mutation
from shardwise.frontend.guards.namespaces import Items, places_of
from shardwise.frontend.guards.observed import EntryGuard, ValueGuard
from shardwise.frontend.guards.signature import Signature, SignatureKey, SignatureReader, Standing
from shardwise.frontend.guards.walk import join
from shardwise.frontend.paths import Paths
from shardwise.frontend.reasons import Reasons
from shardwise.frontend.retries import Retries, TraceAgain
from shardwise.frontend.scalars.branch_hints import BranchHints, Evaluate
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.accumulation import Room, without_later_state
from shardwise.frontend.trace.calls import Wrapper
from shardwise.frontend.trace.capture import StepRaised, capture
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.frontend.trace.tracer import SignatureTooNarrow, TraceOptions
from shardwise.frontend.variables import Dynamic, Variables
from shardwise.ir.layout.conditions import broken
from shardwise.source import refusal, user_line
from shardwise.stages import stage

MOST_TRACES = 64
_MOST_RESTARTS = 16
_TOO_MANY_TRACES, _RECENT_CALLS = 12, 16
_STATE_APART = "gradients and new state", "outside the graph"

Busy = Callable[[], AbstractContextManager[object]]


class _TooManyTraces(TraceError):
    """A function has been traced too often."""


class _Request(NamedTuple):
    invoke: Callable[[], object]
    busy: Busy
    runs: bool
    attempts: CallState


def _traceable(device: torch.device) -> torch.device:
    """Autograd aborts on fake tensors of a device that this machine lacks. The CPU has fused attention too."""
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    return device if accelerator is not None and accelerator.type == device.type else torch.device("cpu")


class TraceCache(ABC):
    """Holds the traces of one function, finds the one that serves a call, and traces the function if none does.

    The abstract methods are what the front end cannot do by itself. `runtime/traces.py` has them.

    Args:
        function: The function or module.
        stats: Where new traces are counted and explained.
        meta_device: The device that tensors on the meta device are traced on.
        with_backward: Whether to add the backward from the function's outputs to each trace.
        then: Runs on the function's result, as part of the trace.
        dynamic: Which sizes are variables, as in `sw.compile`.
        ignores_unread: Whether a trace depends only on those attributes that the step reads.
        falls_back: Whether a call that cannot be traced runs as Python. One that needs ever more traces then does too.
        is_layer: Whether it is a module that such Python calls, so that its class's own `__call__` has run already.
        in_package: For an export, what goes around each call of a torch function.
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
    ) -> None:
        self._falls_back, self._stats = falls_back, stats
        self._traced_at = deque[int](maxlen=_TOO_MANY_TRACES)  # The numbers of the calls that made the latest traces.
        self._counts_shapes, self._count = dynamic is not False, 0
        self.on_second_derivative: Callable[[str], None] = lambda reason: None
        self._variables, self._ignores_unread = Variables(dynamic), ignores_unread
        self._aligned = WeakSet[Standing]()  # Those that have served a call.
        self.room: Room | None = None
        self.has_lazy_outputs = self.has_own_draws = False
        self.paths, self._calls_back = Paths(), False
        self._outside: dict[str, object] = {}
        self._reasons, self._then = Reasons(stats, warns=not is_layer), then
        self._function = call_past_overrides(function) if is_layer else function
        device = _traceable(torch.device(meta_device))
        self._options = TraceOptions(device, with_backward, in_package=in_package, variable_sizes=dynamic is not False)
        is_module = isinstance(function, torch.nn.Module)
        body = inspect.unwrap(function.forward if is_module else function)  # type: ignore[attr-defined]
        self.name = type(function).__name__ if is_module else getattr(function, "__name__", type(function).__name__)
        code = getattr(body, "__code__", None)
        self._definition = f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
        self._parameter_lists = list(signatures_of(function.forward if is_module else function))  # type: ignore[attr-defined]
        self._reader = SignatureReader(function, "" if is_module else "self", ignores_unread)
        self._by_key: dict[SignatureKey, list[Trace]] = {}  # The latest used first.
        self._by_use: dict[Trace, SignatureKey] = {}  # The latest used last.

    @abstractmethod
    def _normalise(self, captured: Captured, key: SignatureKey) -> Trace:
        """Rewrite a captured graph into the operators that the compiler takes."""

    @abstractmethod
    def _concrete_eval(self, signature: Signature, thorough: bool) -> Evaluate:
        """Return what computes a real value that the step reads while it is traced."""

    @abstractmethod
    def _fill_meta_state(self, signature: Signature) -> None:
        """Give values to the modules that are still on the meta device."""

    def find_or_trace(
        self,
        args: Args,
        kwargs: Kwargs,
        complete_shapes: Callable[[Signature], bool],
        busy: Busy,
        runs: bool,
        attempts: CallState,
    ) -> Call:
        """Return the call together with a trace that holds for it. This is the one loop that retries a trace.

        Args:
            complete_shapes: Works out the whole shapes of `from_local` arguments, and says whether there were any.
            busy: Tracing runs inside `busy()`, which tells the other ranks why this one is slow.
            runs: Whether the call is going to run. Only then is a meta model filled, and can sizes become variables.
        """
        bound, keywords = self._bind(args, kwargs)

        def invoke() -> object:
            returned = self._invoke(bound, keywords, args, kwargs)
            if self._then is not None:
                self._then(returned, plain)
            return returned

        request = _Request(invoke, busy, runs, attempts)
        plain = self._reader.read(bound.arguments, keywords)  # The signature with no variables.
        if complete_shapes(plain):
            plain = self._reader.read(bound.arguments, keywords)
        retries, restarts = Retries(self._options), 0
        changing: list[str] = []  # The numbers that this call has found the step to assign, and has made inputs.
        while restarts < _MOST_RESTARTS:
            if runs and plain.standing.has_meta:
                self._fill_meta_state(plain)
                plain = self._reader.read(bound.arguments, keywords)
            signature = self._variables.applied(plain, runs, retries.options)
            try:
                call = self._lookup_or_trace(signature, request, retries)
            except TraceAgain:
                continue
            except StepRaised as raised:
                raise raised.error from raised.error.__cause__
            except SignatureTooNarrow as narrow:
                self._reader.widen(narrow.entries, narrow.mutations)
                changing += [name for name, mutation in narrow.mutations.items() if mutation is Mutation.CHANGES]
            except Exception as error:
                if self._fixes_variables(error, plain, signature, runs, retries):
                    continue
                if not (changing and isinstance(error, TraceError)):
                    raise
                # The step could be traced while those numbers were constants.
                self._reader.widen([], dict.fromkeys(changing, Mutation.NONE))
                changing = []
            else:
                if retries.fixed is not None:
                    self._keep_variables_fixed(retries)
                if not self._learns_positions(call, runs):
                    return self._finished(call, plain, args, kwargs, runs)
            # The signature has changed, so start again from the first options.
            plain = self._reader.read(bound.arguments, keywords)
            retries, restarts = Retries(self._options), restarts + 1
        reason = "every run of it finds new state outside its arguments. Pass that state as an argument."
        raise TraceError(refusal(reason, [self._definition]))

    def _fixes_variables(
        self, error: Exception, plain: Signature, failed: Signature, runs: bool, retries: Retries
    ) -> bool:
        """Whether there is a signature with fewer variables to try, after an error with the `failed` one."""
        if retries.fixed is None and (failed is plain or isinstance(error, _TooManyTraces)):
            return False
        return retries.fix_variables(error, failed.key, lambda fewer: self._variables.applied(plain, runs, fewer).key)

    def _keep_variables_fixed(self, retries: Retries) -> None:
        """The function could be traced only with fewer variables, so later calls start with those."""
        sizes, ints = retries.options.variable_sizes, retries.options.variable_ints
        self._options = self._options._replace(variable_sizes=sizes, variable_ints=ints)
        if retries.fixed is not None:
            self._reasons.note_fixed(*retries.fixed)

    def _learns_positions(self, call: Call, runs: bool) -> bool:
        """Whether an int argument that indexes a tensor has changed, so that it must be traced again as a symbol."""
        indices = call.trace.captured.arithmetic.indices
        if not (runs and indices):
            return False
        return self._variables.learns_positions(indices) and self._options.variable_sizes

    def _finished(self, call: Call, plain: Signature, args: Args, kwargs: Kwargs, runs: bool) -> Call:
        """Prepare a module's call for the backward that its caller may run."""
        captured = call.trace.captured
        if captured.first_gradient is None:
            return call
        if runs and captured.settings:
            _thaw(captured, plain)
        if self._falls_back:
            return call._replace(python=PythonCall(self, args, kwargs))
        return call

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
        self._reader.mutations.learns_numbers = False

    def assume_undisturbed(self, holds: bool) -> None:
        """While the caller knows that nothing but these calls runs, their modules need not be looked over."""
        last = next(reversed(self._by_use), None)
        self._reader.is_undisturbed = holds and last is not None and not last.captured.effects

    def remember_call(self) -> None:
        self._variables.remember_call()

    def fix_sizes(self, error: Exception) -> None:
        """From now on there is a trace for each shape, since that error came of symbolic ones."""
        self._options = self._options._replace(variable_sizes=False)
        self._reasons.note_fixed("sizes", error)

    def _lookup_or_trace(self, signature: Signature, request: _Request, retries: Retries) -> Call:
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
        return Call(
            signature, *(found or self._new(signature, request, room, retries)), request.invoke, request.attempts
        )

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

    def _read_again_before_tracing(self, signature: Signature, attempts: CallState) -> None:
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

    def _known(self, signature: Signature, traces: list[Trace], attempts: CallState) -> tuple[Trace, list[Any]] | None:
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

    def _new(
        self, signature: Signature, request: _Request, room: Room | None, retries: Retries
    ) -> tuple[Trace, list[Any]]:
        latest = next(iter(self._by_key.get(signature.key, ())), None)
        guard = latest.captured.guards.broken() if latest and latest.captured.guards else None
        # Only a signature can follow a replaced tensor, or what callbacks keep changing, without a trace each time.
        if isinstance(guard, (EntryGuard, ValueGuard)) and guard.entry is not None:
            covered = {place for _, namespace in signature.namespaces for place in places_of(namespace)}
            is_worth_following = self._calls_back or isinstance(guard.value, torch.Tensor)
            if is_worth_following and not covered.issuperset(places_of(guard.entry.namespace)):
                is_list = isinstance(guard, ValueGuard) and type(guard.holder) is list
                raise SignatureTooNarrow([guard.entry], {guard.name: Mutation.GROWS} if is_list else {})
        if self._calls_back and (mutations := self._mutations_of_callbacks(signature)):
            raise SignatureTooNarrow([], mutations)
        attempts = request.attempts
        likely = () if attempts.follows_values else self.paths.likely
        guide = BranchHints(attempts.known, likely, self._concrete_eval(signature, attempts.follows_values))
        if unsupported := signature.call.unsupported + signature.standing.walk.unsupported:
            raise TraceError(refusal(unsupported[0], [self._definition]))
        falls_back = self._falls_back and request.runs
        if falls_back:
            self._refuse_to_multiply()
        options = retries.options._replace(
            falls_back=falls_back,
            has_lazy_outputs=self.has_lazy_outputs and falls_back,
            has_own_draws=self.has_own_draws,
        )
        with request.busy(), stage(f"tracing {self.name}"):
            with running_plainly():
                attempt = capture(request.invoke, signature, self._definition, options, guide)
            captured, options = retries.accept(attempt)
            captured = captured.without_unread_inputs()
            if room and captured.first_gradient is None:
                captured = without_later_state(captured, room)
            trace = replace(self._normalise(captured, signature.key), options=options)
        if any(effect.key == "callback" for effect in captured.effects if effect.target is Target.CALL):
            self._calls_back, self._outside = True, _lengths_and_numbers(signature)
        if retries.fixed is not None:
            self._reasons.note_fixed(*retries.fixed)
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
        raise _TooManyTraces(refusal(reason, [self._definition]))

    def _mutations_of_callbacks(self, signature: Signature) -> dict[str, Mutation]:
        """What has changed since the last trace may well be what its callbacks keep."""
        now, known = _lengths_and_numbers(signature), self._reader.mutations
        changed = (name for name in now if name not in known and now[name] != self._outside.get(name, now[name]))
        return {name: Mutation.GROWS if type(now[name]) is range else Mutation.CHANGES for name in changed}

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
