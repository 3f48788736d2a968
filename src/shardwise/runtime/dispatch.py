"""What happens when a compiled function is called. `Dispatcher.__call__` takes these steps, in order.

1. Fetch any argument that is a remote reference (`arguments/remote.py`), and take the process's lock (`lock.py`).
2. Find a trace whose guards hold for the call, or trace the function (`ProgramTable.find`, through `traces.py` to
   `frontend/cache.py`).
3. Find the *binding*, which ties a compiled program to that trace and to the live state: the parameters, buffers,
   gradients and optimizer state (`Dispatcher._binding_for`). A repeated call finds it in a dict. Otherwise
   `Dispatcher._bind` makes one:
   - It looks for a program that takes the tensors in the layouts that they have (`ProgramTable.lookup`,
     `arguments/forms.py`).
   - If there is none, the ranks check that they all miss alike, and compile one (`programs.py`,
     `compiler/compilation.py`).
   - It shards the state in place, as the program wants it (`tensor/place.py`).
4. Check, in one small exchange, that all ranks are about to run the same program (`Dispatcher._agree`). This opens a
   *section*: code that all ranks are known to run, and in which shards may change (`tensor/ledger.py`).
5. Run the binding (`binding.py`; or `autograd/module.py` for a module, whose backward runs later):
   - Turn the caller's tensors into this rank's shards (`arguments/shards.py`).
   - Run the main graph, then its run-time checks, and only if those pass, the updates of the state
     (`backends/executable.py`).
   - Turn the outputs' shards into tensors for the caller, repeat the step's Python assignments, such as
     `p.grad = None`, and build the result (`effects.py`).
6. Release the lock, and call the step's callbacks, such as its prints.

A trace follows one path through the step's data-dependent branches. If the run finds that this call takes another,
nothing has changed yet, and the call goes back to step 2 (`_run_on_guessed_path`). If any rank cannot trace the
function, all ranks run it as Python instead, around compiled modules (`fallback/descent.py`).

Real ranks, simulated ranks and loaded packages all take these steps. They differ only in their `ProgramTable`: see
`programs.py` for the first two, and `io/package/table.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor

from shardwise._torch.autograd import without_saved_tensor_hooks
from shardwise._torch.profiler import named
from shardwise.backends.allocator import keep_freed_memory
from shardwise.comm import interrupts
from shardwise.comm.exchanges import UntracedElsewhere, token_of
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.errors import CaptureError, Error, TraceError
from shardwise.frontend.cache import MOST_TRACES
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.paths import PathHistory
from shardwise.frontend.scalars.branch_hints import WrongGuess
from shardwise.frontend.scalars.program import size_name
from shardwise.ir.layout.mesh import rank_groups
from shardwise.ir.layout.sizes import at
from shardwise.ir.ops import ERRORS
from shardwise.ir.roles import STATE, Role
from shardwise.runtime.arguments.forms import form_of, input_forms
from shardwise.runtime.arguments.remote import with_remote_values
from shardwise.runtime.arguments.shards import Shards
from shardwise.runtime.autograd.module import ModuleBinding
from shardwise.runtime.binding import Binding, PausingBinding
from shardwise.runtime.effects import refuse_clashing_layouts, refuse_shared_memory
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.replaced_data import restore_old_values, save_old_values
from shardwise.source import capture_error_message
from shardwise.stages import fewer_collections
from shardwise.tensor import replicas
from shardwise.tensor.gather import is_split
from shardwise.tensor.ledger import Section, ledger
from shardwise.tensor.place import is_agreed, is_placed, place, refuse_unequal
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement

_AGAIN = object()  # Returned in place of a result, when the call has changed nothing and must start again.
_dispatchers = WeakSet["Dispatcher"]()


class SizesFixed(Exception):
    """Raised on every rank when a table gives up symbolic sizes, and will trace each shape. The caller tries again."""


class ProgramTable(ABC):
    """The traces and compiled programs of one function. It tells a `Dispatcher` which of them serves a call."""

    name: str
    paths: PathHistory  # The branches that earlier calls took, from which those of the next call are guessed.
    shards_state = True  # Whether the caller's state is sharded in place, into the layouts that the programs take.

    @abstractmethod
    def job(self) -> Job:
        """Return the job whose ranks make this call together."""

    @abstractmethod
    def find(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> Call:
        """Return the call with a trace whose guards hold for it. The function is traced if there is none."""

    @abstractmethod
    def lookup(self, call: Call) -> Compilation | None:
        """Return an existing program that can run the call, if there is one."""

    def compile(self, call: Call, job: Job) -> Compilation:
        """Compile a program for the call. All ranks call this together, after `lookup` has found nothing."""
        raise Error(f"{self.name} has no program for this call")

    def note_call(self) -> None:  # noqa: B027
        """Called once for each call, so that a table can keep statistics."""

    def note_use(self, compilation: Compilation) -> None:  # noqa: B027
        """Called after the ranks have agreed to run this program, so that all of them keep the same history."""

    @abstractmethod
    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards:
        """Make the object that converts between the caller's tensors and the program's inputs and outputs."""

    def binding(self, call: Call, compilation: Compilation, job: Job, token: bytes) -> Binding:
        """Tie the program to the call's trace and state, with the kind of binding that it needs."""
        shards = self.shards(call, compilation, job)
        if compilation.parts:
            return ModuleBinding(call, compilation, shards, job, token)
        if compilation.pauses:
            return PausingBinding(call, compilation, shards, job, token)
        return Binding(call, compilation, shards, job, token)

    @abstractmethod
    def identity(self, call: Call) -> dict[str, str]:
        """Return what all ranks must have in common besides the call's tensors and numbers, labelled for errors."""


class Dispatcher:
    """Runs the calls of one function, with the programs of its table."""

    def __init__(self, table: ProgramTable) -> None:
        self._table = table
        self._bindings: dict[tuple[object, ...], Binding] = {}  # The most recently used comes last.
        _dispatchers.add(self)

    def __call__(self, args: Args, kwargs: Kwargs, fall_back: Callable[[TraceError], object] | None = None) -> object:
        """Make one call. If any rank cannot trace it, all call `fall_back` with the reason, or else raise that."""
        table = self._table
        args, kwargs = with_remote_values(args, kwargs)
        with one_at_a_time, interrupts.held():
            job = table.job()
            table.note_call()
            call_state = CallState()
            while (returned := self._attempt(args, kwargs, job, call_state)) is _AGAIN:
                pass
        if call_state.refusal is not None:
            call_state.undo_draw()
            if fall_back is None:
                raise call_state.refusal
            return fall_back(call_state.refusal)
        for callback, callback_args, callback_kwargs in call_state.callbacks:
            callback(*callback_args, **callback_kwargs)
        return returned

    def _attempt(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> object:
        """Take steps 2 to 5 once. Returns the result, or `_AGAIN`, or sets `call_state.refusal` to fall back."""
        table = self._table
        with named("check the call of", table.name), without_saved_tensor_hooks():
            try:
                call, binding, saved, section = self._agreed_call(args, kwargs, job, call_state)
            except SizesFixed:
                return _AGAIN
            except TraceError as error:
                call_state.refusal = error
                return None
        with section, named("run", table.name):
            if section.found_differences:  # State that the ranks changed differently may no longer be sharded.
                return _AGAIN
            try:
                if call_state.wrong or call.trace.captured.scalar_program.data_dependent:
                    returned = _run_on_guessed_path(binding, call, table.paths)
                else:
                    returned = binding.run(call, table.paths)
            except tuple(ERRORS.values()) as error:
                # A run-time check has failed. Only Python can run the `except` block, if the step has one for it.
                handler = call.trace.captured.handlers.get(getattr(error, "failed_check_at", ""))
                if handler is None:
                    raise
                reason = f"it catches errors from an operator that has just raised one: {error}"
                call_state.refusal = TraceError(capture_error_message(reason, [handler]))
                return None
            if returned is not _AGAIN and call_state.refusal is None:
                restore_old_values(saved)
            return returned

    def _agreed_call(
        self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState
    ) -> tuple[Call, Binding, list[tuple[Tensor, Tensor]], Section]:
        """Take steps 2 to 4.

        Returns the call, its binding, the values to put back after the run (see `replaced_data.py`), and the section in
        which all ranks run it.
        """
        table = self._table
        try:
            call = table.find(args, kwargs, job, call_state)
            binding = self._binding_for(call, job)
            binding.shards.refuse_shared_memory(call)
            saved = save_old_values(call)
        except TraceError as error:
            if not isinstance(error, UntracedElsewhere):
                job.announce_untraced(str(error), f"the call of {table.name}")
            raise
        section = Section(None)
        if job.size > 1:
            touched = binding.shards.replicas.touched()  # The state that eager code has written to since the last call.
            section = ledger.enter(job, table.name, partial(self._agree, call, job, binding.token, touched, False))
            if touched:
                binding.shards.replicas.sync_replicas(touched, job)
        table.note_use(binding.compilation)
        return call, binding, saved, section

    def _binding_for(self, call: Call, job: Job) -> Binding:
        """Return the cached binding that serves the call, or make one."""
        key = _binding_key(call, job)
        binding = self._bindings.pop(key, None)
        if binding is None or not binding.serves(call):
            with fewer_collections():
                binding = self._bind(call, job)
            key = _binding_key(call, job)  # Sharding the state changes the key.
            # Bindings keep shards alive, so drop those of another job, or from before the state last moved.
            current = [entry for entry in self._bindings.items() if entry[0][:2] == key[:2]]
            self._bindings = dict(current[-MOST_TRACES + 1 :])
        self._bindings[key] = binding
        return binding

    def _bind(self, call: Call, job: Job) -> Binding:
        """Make a binding, compiling a program and sharding the state if need be. The ranks agree before either."""
        table, tensors, inputs = self._table, call.inputs(), call.trace.inputs
        _refuse_meta(call, tensors)
        refuse_shared_memory(call, tensors)
        parameters = list(_parameters(call).values())
        has_new_parameters = job.size > 1 and None in map(replicas.serial_of, parameters)
        compilation = table.lookup(call)
        moves = [
            (inputs[i].name, placement_of(tensors[i]), is_agreed(tensors[i]))
            for i, placement in self._state_placements(call, compilation).items()
            if compilation is None or not (is_agreed(tensors[i]) and is_placed(tensors[i], placement))
        ]
        if compilation is None or moves or has_new_parameters:
            self._agree(call, job, token_of(self._token(call, compilation), moves), is_miss=True)
            with interrupts.allowed():
                compilation = compilation or table.compile(call, job)
            table.note_use(compilation)
            state = self._state_placements(call, compilation)
            refuse_unequal({inputs[i].name: tensors[i] for i in _cache_arguments(call, compilation) if i in state}, job)
            place([(tensors[index], placement) for index, placement in state.items()], job)
            refuse_clashing_layouts(call, self._state_placements(call, compilation))
            if has_new_parameters:
                replicas.assign_serials(parameters, job)
        return table.binding(call, compilation, job, self._token(call, compilation))

    def _state_placements(self, call: Call, compilation: Compilation | None) -> dict[int, Placement | None]:
        """Return the index of each input that is laid out in place, with its placement, or None to keep it whole."""
        if not self._table.shards_state:
            return {}
        inputs = compilation.planned.spec.task.inputs if compilation else call.trace.inputs
        placements: dict[int, Placement | None] = {}
        for index, tensor in enumerate(call.inputs()):
            if tensor is None or inputs[index].role not in STATE:
                continue
            if compilation is None:
                placements[index] = None
            elif index not in compilation.idle:
                placements[index] = at(compilation.placements[index], call.sizes)
            elif not is_split(tensor):  # State that the program never reads keeps the layout that it has.
                placements[index] = None
        return placements

    def _token(self, call: Call, compilation: Compilation | None) -> bytes:
        """Return a hash that is equal on ranks that would run the same program on the same parameters."""
        serials = list(map(replicas.serial_of, _parameters(call).values()))
        program = compilation.fingerprint if compilation else input_forms(call)
        return token_of(self._table.identity(call), program, serials)

    def _agree(
        self, call: Call, job: Job, token: bytes, touched: Sequence[str] = (), is_miss: bool = False, number: int = 0
    ) -> list[int]:
        """Raise `RankError` unless all ranks have the same `token`, scalars, sizes and `touched` state.

        It takes one small exchange, and ensures that no rank compiles while another communicates. Returns every rank's
        `number`.
        """
        numbers = [call.numbers[register] for register in call.trace.captured.registers.values()]
        scalar_program = call.trace.captured.scalar_program
        if scalar_program.decisions:
            numbers += [call.numbers[register] for register in scalar_program.decision_inputs]
            numbers += [outcome for _, outcome in scalar_program.path]
        # The symbols of sizes start with "s". The others are strides, which may differ between ranks.
        numbers += [size for symbol, size in call.sizes.items() if symbol[0] == "s"]

        def describe() -> dict[str, str]:
            changed = dict.fromkeys((f"eager code's change to {name}" for name in touched), "a write")
            progress = "a first call, or one with new state" if is_miss else "a repeated call"
            identity = self._table.identity(call) | {"the lowered program and its state": token.hex()[:8]}
            return _description(call) | changed | identity | {"this is": progress}

        return job.agree(
            token_of(token, numbers, touched) if numbers or touched else token,
            describe,
            f"the call of {self._table.name}",
            number,
        )


def forget_bindings() -> None:
    """Drop all functions' bindings. Call it before moving state, or they would keep the old shards in memory."""
    for dispatcher in _dispatchers:
        dispatcher._bindings.clear()


def _run_on_guessed_path(binding: Binding, call: Call, paths: PathHistory) -> object:
    """Run a program that reads values from its tensors. Returns `_AGAIN` if those show that it is on the wrong path.

    After too many wrong guesses it sets the call's `capture_error_message` instead. The random key is drawn once for
    all guesses, and the draw is undone if the path that is taken in the end needs none.
    """
    call_state, scalar_program = call.call_state, call.trace.captured.scalar_program
    path = scalar_program.path
    paths.note_guess(path)
    if call_state.key is None and call.trace.is_random:
        call_state.draw()
    try:
        returned = binding.run(call, paths)
    except WrongGuess as wrong:
        call_state.known, call_state.line = wrong.known, wrong.line
        call_state.wrong += 1
        call_state.refusal = paths.refusal_after(wrong, call_state.wrong)
        return _AGAIN if call_state.refusal is None else None
    if path:
        paths.note_taken(path, bool(call_state.wrong))
    if not call.trace.is_random:
        call_state.undo_draw()
    return returned


def prepare_to_run(compilation: Compilation, job: Job) -> None:
    """Set up the groups of ranks and the allocator for a new program. Every rank must call this, once."""
    plan, device = compilation.planned.plan, compilation.planned.spec.device
    gathered = {placement.axes for placement in compilation.placements if placement}
    for axes in sorted(gathered | {collective.axes for collective in plan.collectives}):
        job.prepare(rank_groups(plan.mesh, axes), device)
    if device.type == "cpu":
        keep_freed_memory(plan.peak_bytes)


def _binding_key(call: Call, job: Job) -> tuple[object, ...]:
    """Return what selects a binding: the job, the count of moves of state, the trace, and the arguments' layouts."""
    return job, ShardedTensor.changes, call.trace, *map(form_of, call.signature.call.tensors.values())


def _cache_arguments(call: Call, compilation: Compilation) -> list[int]:
    """Return the indices of the arguments that the program treats as state, such as a cache of keys and values."""
    inputs = enumerate(compilation.planned.spec.task.inputs)
    return [i for i, input in inputs if input.role is Role.BUFFER and input.name in call.signature.call.tensors]


def _refuse_meta(call: Call, tensors: list[Any]) -> None:
    for input, tensor in zip(call.trace.inputs, tensors, strict=True):
        if getattr(tensor, "is_meta", False):
            raise CaptureError(
                f"{input.name} is on the meta device and holds no values. Give it values; for optimizer state, call "
                "sw.materialize(model) before making the optimizer."
            )


def _parameters(call: Call) -> dict[str, Tensor]:
    inputs = zip(call.trace.inputs, call.inputs(), strict=True)
    return {input.name: tensor for input, tensor in inputs if input.role is Role.PARAMETER}


def _description(call: Call) -> dict[str, str]:
    """Describe the call item by item, so that an error can show in what the ranks differ."""
    tensors = {
        input.name: f"{at(value.type, call.sizes)}{_form_text(x)}"
        for input, value, x in zip(call.trace.inputs, call.trace.graph.inputs, call.inputs(), strict=True)
        if input.role not in (Role.NUMBER, Role.RANDOM_KEY)
    }
    plain = {
        name: repr(guard[1])
        for name, guard in call.signature.guards
        if type(guard) is tuple
        and guard[:1] in ((bool,), (int,), (str,))
        # Private attributes may differ harmlessly. A generation config keeps a `hash()`, which is each process's own.
        and not name.rpartition(".")[2].startswith("_")
    }
    sizes = set(map(size_name, call.sizes))
    numbers = {name: repr(value) for name, value in call.signature.call.numbers.items() if name not in sizes}
    serials = {name: replicas.serial_of(tensor) for name, tensor in _parameters(call).items()}
    which = {}
    for name, serial in serials.items():
        which[f"which tensor {name} is"] = "a new one" if serial is None else f"parameter {serial}"
    received = {f"what the step gives {name}": what for name, what in call.trace.captured.receivers()}
    return tensors | plain | numbers | which | received


def _form_text(tensor: object) -> str:
    if form_of(tensor).part_dim is not None:
        return " from_local"
    return " sharded" if placement_of(tensor) else ""
