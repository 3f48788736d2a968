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
from shardwise.frontend.call import Args, Call, CallState, Kwargs, PythonCall, running_uncompiled, signatures_of
from shardwise.frontend.effects.mutations import Mutation
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.namespaces import Items, places_of
from shardwise.frontend.guards.observed import EntryGuard, Guard, ValueGuard
from shardwise.frontend.guards.signature import PersistentPart, Signature, SignatureKey, SignatureReader
from shardwise.frontend.paths import PathHistory
from shardwise.frontend.reasons import RetraceReasons
from shardwise.frontend.retries import Retries, TraceAgain
from shardwise.frontend.scalars.branch_hints import BranchHints, Evaluate
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.accumulation import SpareMemory, without_later_state
from shardwise.frontend.trace.calls import Wrapper
from shardwise.frontend.trace.capture import StepRaised, capture
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.frontend.trace.tracer import SignatureTooNarrow, TraceOptions
from shardwise.frontend.variables import Dynamic, Shapes, VariableSelector, data_shapes
from shardwise.ir.layout.conditions import broken
from shardwise.source import capture_error_message, user_line
from shardwise.stages import stage

MOST_TRACES = 64  # How many traces a function keeps.
_MOST_RESTARTS = 16  # How often one call may start again with another signature.
# A function that needs this many traces within this many calls falls back to Python.
_TOO_MANY_TRACES = 12
_RECENT_CALLS = 16
# An extra guard in the key of a trace that leaves gradients and new optimizer state out of its graph.
_STATE_OUTSIDE_GRAPH = "gradients and new state", "outside the graph"

Busy = Callable[[], AbstractContextManager[object]]
_Match = tuple[Trace, list[Any]]  # A trace, and the results of its scalar program for the present call.


class _TooManyTraces(TraceError):
    """A function has been traced too often."""


class _TraceRequest(NamedTuple):
    """The arguments of `find_or_trace` that stay the same through all of its retries."""

    invoke: Callable[[], object]
    busy: Busy
    runs: bool
    call_state: CallState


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
        if isinstance(function, torch.nn.Module):
            self.name = type(function).__name__
            body, root_name = function.forward, ""
        else:
            self.name = getattr(function, "__name__", type(function).__name__)
            body, root_name = function, "self"
        code = getattr(inspect.unwrap(body), "__code__", None)
        self._definition = f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
        self._parameter_lists = list(signatures_of(body))
        self._function = call_past_overrides(function) if is_layer else function
        self._then = then
        self._stats = stats
        self._falls_back = falls_back
        self._ignores_unread = ignores_unread
        self._is_dynamic = dynamic is not False
        device = _device_to_trace_on(torch.device(meta_device))
        self._options = TraceOptions(device, with_backward, in_package=in_package, variable_sizes=self._is_dynamic)

        # The cache's owner may set these four. The two flags go into the `TraceOptions` of later traces.
        self.has_lazy_outputs = False
        self.draws_per_rank = False
        self.room: SpareMemory | None = None  # The memory that is left for state which later calls add.
        self.on_second_derivative: Callable[[str], None] = lambda reason: None

        self.paths = PathHistory()
        self._reader = SignatureReader(function, root_name, ignores_unread)
        self._variables = VariableSelector(dynamic)
        self._reasons = RetraceReasons(stats, warns=not is_layer)
        self._by_key: dict[SignatureKey, list[Trace]] = {}  # The most recently used comes first in each list.
        self._by_use: dict[Trace, SignatureKey] = {}  # The most recently used comes last.
        self._aligned = WeakSet[PersistentPart]()  # Those that were aligned with a trace, and have served a call.
        self._has_callbacks = False  # Whether any trace has called `sw.callback`.
        self._values_at_last_trace: dict[str, object] = {}  # `_lengths_and_numbers` of the latest such trace.
        # The traces that count towards falling back: how many there were, and which calls made the latest ones.
        self._counted_traces = 0
        self._traced_at = deque[int](maxlen=_TOO_MANY_TRACES)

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
        call_state: CallState,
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

        request = _TraceRequest(invoke, busy, runs, call_state)
        plain = self._reader.read(bound.arguments, keywords)  # The signature with no variables.
        if complete_shapes(plain):
            plain = self._reader.read(bound.arguments, keywords)
        retries = Retries(self._options)
        restarts = 0
        changing: list[str] = []  # The numbers that this call has found the step to assign, and has made inputs.
        while restarts < _MOST_RESTARTS:
            if runs and plain.persistent.has_meta:
                self._fill_meta_state(plain)
                plain = self._reader.read(bound.arguments, keywords)
            signature = self._variables.apply(plain, runs, retries.options)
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
                if self._try_fewer_variables(error, plain, signature, runs, retries):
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
                    return self._prepare_for_backward(call, plain, args, kwargs, runs)
            # The signature has changed, so start again from the first options.
            plain = self._reader.read(bound.arguments, keywords)
            retries = Retries(self._options)
            restarts += 1
        reason = "every run of it finds new state outside its arguments. Pass that state as an argument."
        raise TraceError(capture_error_message(reason, [self._definition]))

    def learn_from_peers(self, args: Args, kwargs: Kwargs, exchange: Callable[[Shapes], list[Shapes]]) -> None:
        """Make variables of the sizes that differ between this call and other ranks'. `exchange` gives every rank's.

        Such sizes are nearly always lengths that also change from call to call, so a trace for fixed ones is wasted.
        """
        signature, _ = self.read(args, kwargs)
        calls = exchange(data_shapes(signature))
        if not self._by_use:
            self._variables.expect_shapes(calls)

    def read(self, args: Args, kwargs: Kwargs) -> tuple[Signature, Callable[[], object]]:
        """Return a call's signature, with no attribute left out, and a function that makes the call uncompiled.

        That function uses whatever the signature's objects hold by then, so the caller can swap other tensors in.
        """
        bound, keywords = self._bind(args, kwargs)
        self._reader.leave_out(())
        return self._reader.read(bound.arguments, keywords), partial(self._invoke, bound, keywords, args, kwargs)

    def keep_assigned_numbers_constant(self) -> None:
        """Keep the Python numbers that the step assigns as constants, instead of making them traced scalars."""
        self._reader.mutations.learns_numbers = False

    def assume_state_unchanged(self, holds: bool) -> None:
        """Skip the check for changes in modules and other state, while the caller knows that no other code runs.

        The check stays if the latest trace has effects, since then the calls themselves may change that state.
        """
        latest = self._latest_trace()
        self._reader.assumes_unchanged = holds and latest is not None and not latest.captured.effects

    def remember_call(self) -> None:
        """Add the last call to the history that decides what is a variable. Call this once the ranks agree on it."""
        self._variables.remember_call()

    def fix_sizes(self, error: Exception) -> None:
        """Make a trace for each shape from here on, because symbolic sizes caused `error`."""
        self._options = self._options._replace(variable_sizes=False)
        self._reasons.note_fixed("sizes", error)

    def _bind(self, args: Args, kwargs: Kwargs) -> tuple[inspect.BoundArguments, str | None]:
        """Name the arguments by the first parameter list that accepts them. Also return its name for `**kwargs`."""
        for parameters, keywords in self._parameter_lists[:-1]:
            with suppress(TypeError):
                return parameters.bind(*args, **kwargs), keywords
        parameters, keywords = self._parameter_lists[-1]
        return parameters.bind(*args, **kwargs), keywords

    def _invoke(self, bound: inspect.BoundArguments, keywords: str | None, args: Args, kwargs: Kwargs) -> object:
        """Call the function with the present values in `bound`, each by position or by keyword as the user gave it."""
        named = bound.arguments | bound.arguments.get(keywords or "", {})
        return self._function(*bound.args[: len(args)], **{name: named[name] for name in kwargs})

    def _latest_trace(self) -> Trace | None:
        return next(reversed(self._by_use), None)

    def _try_fewer_variables(
        self, error: Exception, plain: Signature, failed: Signature, runs: bool, retries: Retries
    ) -> bool:
        """After an error with the `failed` signature, set `retries` to one with fewer variables, if there is one."""
        if retries.fixed is None and (failed is plain or isinstance(error, _TooManyTraces)):
            return False
        return retries.fix_variables(error, failed.key, lambda fewer: self._variables.apply(plain, runs, fewer).key)

    def _keep_variables_fixed(self, retries: Retries) -> None:
        """The function could be traced only with fewer variables, so make later calls start with those."""
        sizes, ints = retries.options.variable_sizes, retries.options.variable_ints
        self._options = self._options._replace(variable_sizes=sizes, variable_ints=ints)
        if retries.fixed is not None:
            self._reasons.note_fixed(*retries.fixed)

    def _learns_positions(self, call: Call, runs: bool) -> bool:
        """Whether an int argument that indexes a tensor has changed, so that it must be traced again as a symbol."""
        indices = call.trace.captured.scalar_program.indices
        if not (runs and indices):
            return False
        return self._variables.learn_positions(indices) and self._options.variable_sizes

    def _prepare_for_backward(self, call: Call, plain: Signature, args: Args, kwargs: Kwargs, runs: bool) -> Call:
        """If the trace includes a backward, prepare the call for the moment when its caller runs that."""
        captured = call.trace.captured
        if captured.first_gradient is None:
            return call
        if runs and captured.settings:
            _unfreeze_tensors(captured, plain)
        if self._falls_back:
            return call._replace(python=PythonCall(self, args, kwargs))
        return call

    def _lookup_or_trace(self, signature: Signature, request: _TraceRequest, retries: Retries) -> Call:
        """Make one attempt to find a trace for this signature, or else to make one."""
        room = self.room if request.runs else None
        # With gradients, or optimizer state that the planned program lacks, try to keep those out of the graph.
        if room and (signature.owners or not room.inputs.issuperset(signature.persistent.owners)):
            signature = replace(signature, key=(signature.key[0], (*signature.key[1], _STATE_OUTSIDE_GRAPH)))
        else:
            room = None
        match = self._first_that_holds(signature, self._by_key.get(signature.key, []), request.call_state)
        if match is None and self._ignores_unread:
            call = self._lookup_ignoring_unread(signature, request)
            if call is not None:
                return call
            self._reconsider_unread(signature, request.call_state)
        if match is None:
            match = self._trace(signature, request, room, retries)
        return Call(signature, *match, request.invoke, request.call_state)

    def _first_that_holds(self, signature: Signature, traces: list[Trace], call_state: CallState) -> _Match | None:
        """Find the first trace whose size conditions, branches and guards all hold, and mark it as the latest used."""
        for trace in traces:
            captured = trace.captured
            if signature.sizes and broken(trace.graph.conditions, signature.sizes):
                continue
            numbers = captured.scalar_program.evaluate(signature.call.numbers)
            if numbers is None:
                continue
            if captured.scalar_program.data_dependent:
                if call_state.evaluates_branches and captured.scalar_program.decisions:
                    continue  # Only a new trace can tell which path the real values take.
                if not self.paths.fits(captured, numbers, call_state.known):
                    continue
            if captured.guards is not None and captured.guards.broken() is None:
                self._by_use[trace] = self._by_use.pop(trace)
                if trace is not traces[0]:
                    traces.remove(trace)
                    traces.insert(0, trace)
                return trace, numbers
        return None

    def _lookup_ignoring_unread(self, signature: Signature, request: _TraceRequest) -> Call | None:
        """Find a trace whose signature differs from this one only in attributes that the step did not read."""
        for trace in reversed(self._by_use):
            outline = trace.captured.outline
            if outline is None:
                continue
            aligned = outline.align(signature)
            if aligned is None:
                continue
            match = self._first_that_holds(aligned, [trace], request.call_state)
            if match is not None:
                if aligned.persistent not in self._aligned:
                    self._aligned.add(aligned.persistent)
                    self._reader.leave_out(self._reader.unread | outline.worth_leaving_out(signature.persistent.walk))
                return Call(aligned, *match, request.invoke, request.call_state)
        return None

    def _reconsider_unread(self, signature: Signature, call_state: CallState) -> None:
        """Before tracing, raise `SignatureTooNarrow` if the signature should be read with other attributes left out."""
        unread, latest = self._reader.unread, self._latest_trace()
        if not call_state.left_out_more and latest is not None and latest.captured.outline is not None:
            # A change in an unread attribute shows elsewhere too, if the walk now finds a shared object there first.
            # So leaving that attribute out may make the latest trace fit.
            call_state.left_out_more = True
            self._reader.leave_out(unread | latest.captured.outline.worth_leaving_out(signature.persistent.walk))
        if self._reader.unread == unread:
            self._reader.leave_out(())  # A new trace may read anything.
        if self._reader.unread != unread:
            raise SignatureTooNarrow([])

    def _trace(
        self, signature: Signature, request: _TraceRequest, room: SpareMemory | None, retries: Retries
    ) -> _Match:
        """Trace the function once, with the options that `retries` has chosen, and keep the trace for later calls."""
        previous = next(iter(self._by_key.get(signature.key, ())), None)
        broken_guard = None
        if previous is not None and previous.captured.guards is not None:
            broken_guard = previous.captured.guards.broken()
        self._widen_if_it_saves_traces(signature, broken_guard)
        call_state = request.call_state
        likely = () if call_state.evaluates_branches else self.paths.likely
        hints = BranchHints(call_state.known, likely, self._concrete_eval(signature, call_state.evaluates_branches))
        if unsupported := signature.call.unsupported + signature.persistent.walk.unsupported:
            raise TraceError(capture_error_message(unsupported[0], [self._definition]))
        falls_back = self._falls_back and request.runs
        if falls_back:
            self._check_trace_rate()
        options = retries.options._replace(
            falls_back=falls_back,
            has_lazy_outputs=self.has_lazy_outputs and falls_back,
            draws_per_rank=self.draws_per_rank,
        )

        with request.busy(), stage(f"tracing {self.name}"):
            with running_uncompiled():
                attempt = capture(request.invoke, signature, self._definition, options, hints)
            captured, options = retries.accept(attempt)
            captured = captured.without_unread_inputs()
            if room and captured.first_gradient is None:
                captured = without_later_state(captured, room)
            trace = replace(self._normalise(captured, signature.key), options=options)

        if any(effect.key == "callback" for effect in captured.effects if effect.target is Target.CALL):
            self._has_callbacks = True
            self._values_at_last_trace = _lengths_and_numbers(signature)
        if retries.fixed is not None:
            self._reasons.note_fixed(*retries.fixed)
        self._reasons.note_trace(signature, trace, previous, broken_guard)
        # `dynamic=False` asks for a trace for each shape, so there the first trace with a new key does not count.
        if falls_back and (self._is_dynamic or previous is not None):
            self._traced_at.append(self._stats.calls)
            self._counted_traces += 1
        if captured.guards is not None:
            self._store(signature.key, trace)
        numbers = captured.scalar_program.evaluate(signature.call.numbers)
        assert numbers is not None
        return trace, numbers

    def _widen_if_it_saves_traces(self, signature: Signature, broken_guard: Guard | None) -> None:
        """Raise `SignatureTooNarrow` if the signature should take in something that is likely to keep changing.

        That is a tensor that was replaced, or what callbacks change. A guard would need a new trace for each change.
        """
        if isinstance(broken_guard, (EntryGuard, ValueGuard)) and broken_guard.entry is not None:
            covered = {place for _, namespace in signature.namespaces for place in places_of(namespace)}
            is_worth_following = self._has_callbacks or isinstance(broken_guard.value, torch.Tensor)
            if is_worth_following and not covered.issuperset(places_of(broken_guard.entry.namespace)):
                is_list = isinstance(broken_guard, ValueGuard) and type(broken_guard.holder) is list
                raise SignatureTooNarrow([broken_guard.entry], {broken_guard.name: Mutation.GROWS} if is_list else {})
        if self._has_callbacks and (mutations := self._mutations_by_callbacks(signature)):
            raise SignatureTooNarrow([], mutations)

    def _mutations_by_callbacks(self, signature: Signature) -> dict[str, Mutation]:
        """Find the lists and numbers that have changed since the last trace. Its callbacks probably update them."""
        mutations = {}
        for name, now in _lengths_and_numbers(signature).items():
            if name not in self._reader.mutations and now != self._values_at_last_trace.get(name, now):
                mutations[name] = Mutation.GROWS if type(now) is range else Mutation.CHANGES
        return mutations

    def _check_trace_rate(self) -> None:
        """Raise if the function needs new traces so often that Python is faster, since each may need a compilation."""
        if len(self._traced_at) == _TOO_MANY_TRACES and self._stats.calls - self._traced_at[0] < _RECENT_CALLS:
            count = f"{_TOO_MANY_TRACES} times in its last {_RECENT_CALLS} calls"
        elif self._counted_traces >= 2 * MOST_TRACES:
            count = f"{self._counted_traces} times"
        else:
            return
        latest = self._stats.reasons[-1]
        reason = f"its traces keep multiplying: it was traced {count}, most recently because of {latest}."
        raise _TooManyTraces(capture_error_message(reason, [self._definition]))

    def _store(self, key: SignatureKey, trace: Trace) -> None:
        """Add a trace, and drop the least recently used one if there are too many."""
        self._by_key.setdefault(key, []).insert(0, trace)
        self._by_use[trace] = key
        if len(self._by_use) > MOST_TRACES:
            oldest = next(iter(self._by_use))
            oldest_key = self._by_use.pop(oldest)
            self._by_key[oldest_key].remove(oldest)
            if not self._by_key[oldest_key]:
                del self._by_key[oldest_key]


def _device_to_trace_on(device: torch.device) -> torch.device:
    """Return `device` if this machine has one of its type, and otherwise the CPU.

    Autograd aborts on fake tensors of a device that the machine lacks. The CPU has fused attention too, so its graph is
    a good substitute.
    """
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None and accelerator.type == device.type:
            return device
    return torch.device("cpu")


def _lengths_and_numbers(signature: Signature) -> dict[str, object]:
    """Return the numbers that the signature's objects hold, by name, and each list's length as a `range`."""
    found: dict[str, object] = {}
    for name, namespace in signature.namespaces[1:]:  # The first one has the arguments themselves.
        if isinstance(namespace, Items):
            found[name] = range(len(namespace))
            continue
        for key, value in list(namespace.items()):
            if type(value) in (int, float):
                found[join(name, key)] = value
    return found


def _unfreeze_tensors(captured: Captured, signature: Signature) -> None:
    """Set `requires_grad` on the tensors that a module's forward sets it on.

    This must happen before the module runs, so that autograd connects its outputs to those tensors.
    """
    for place, attribute, build in captured.settings:
        if attribute == "requires_grad" and isinstance(place, str) and build((), ()):
            signature.tensor(place).requires_grad_()
