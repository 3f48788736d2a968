"""The path of every call: arguments, guards, the table of programs, the ranks' agreement, the run, outputs.

Real ranks, simulated ranks and loaded packages differ only in their table.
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
from shardwise.frontend.paths import Paths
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
from shardwise.source import refusal
from shardwise.tensor import replicas
from shardwise.tensor.gather import is_split
from shardwise.tensor.ledger import Section, ledger
from shardwise.tensor.place import is_agreed, is_placed, place, refuse_unequal
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement

_AGAIN = object()
_dispatchers = WeakSet["Dispatcher"]()


class SizesFixed(Exception):
    """A table has found, on every rank, that it needs a trace for each shape. Ask it again."""


class ProgramTable(ABC):
    """The programs of one function, and what says which of them serves a call."""

    name: str
    paths: Paths
    shards_state = True  # Whether the caller's state is laid out as the programs take it.

    @abstractmethod
    def job(self) -> Job:
        """The ranks that make this call."""

    @abstractmethod
    def find(self, args: Args, kwargs: Kwargs, job: Job, attempts: CallState) -> Call:
        """The call with a trace whose guards hold for it. The function is traced if there is none."""

    @abstractmethod
    def lookup(self, call: Call) -> Compilation | None: ...

    def compile(self, call: Call, job: Job) -> Compilation:
        """After `lookup` has found nothing on any rank."""
        raise Error(f"{self.name} has no program for this call")

    def note_call(self) -> None:  # noqa: B027
        """For a table that counts."""

    def note_use(self, compilation: Compilation) -> None:  # noqa: B027
        """After the ranks have agreed on a call."""

    @abstractmethod
    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards: ...

    def binding(self, call: Call, compilation: Compilation, job: Job, token: bytes) -> Binding:
        kind = ModuleBinding if compilation.parts else PausingBinding if compilation.pauses else Binding
        return kind(call, compilation, self.shards(call, compilation, job), job, token)

    @abstractmethod
    def identity(self, call: Call) -> dict[str, str]:
        """What ranks must have in common, besides the call's tensors and numbers."""


class Dispatcher:
    def __init__(self, table: ProgramTable) -> None:
        self._table = table
        self._bindings: dict[tuple[object, ...], Binding] = {}  # The latest used last.
        _dispatchers.add(self)

    def __call__(self, args: Args, kwargs: Kwargs, fall_back: Callable[[TraceError], object] | None = None) -> object:
        """If any rank cannot trace the call, all of them call `fall_back` with the reason, or else raise that."""
        table = self._table
        args, kwargs = with_remote_values(args, kwargs)
        with one_at_a_time, interrupts.held():
            job = table.job()
            table.note_call()
            attempts = CallState()
            while (returned := self._attempt(args, kwargs, job, attempts)) is _AGAIN:
                pass
        if attempts.refusal is not None:
            attempts.undraw()
            if fall_back is None:
                raise attempts.refusal
            return fall_back(attempts.refusal)
        for function, own, keywords in attempts.callbacks:
            function(*own, **keywords)
        return returned

    def _attempt(self, args: Args, kwargs: Kwargs, job: Job, attempts: CallState) -> object:
        table = self._table
        with named("check the call of", table.name), without_saved_tensor_hooks():
            try:
                call, binding, saved, section = self._agreed_call(args, kwargs, job, attempts)
            except SizesFixed:
                return _AGAIN
            except TraceError as error:
                attempts.refusal = error
                return None
        with section, named("run", table.name):
            if section.found_differences:  # Some state may have become plain.
                return _AGAIN
            try:
                if attempts.wrong or call.trace.captured.arithmetic.late:
                    returned = _guessed(binding, call, table.paths)
                else:
                    returned = binding.run(call, table.paths)
            except tuple(ERRORS.values()) as error:
                handler = call.trace.captured.handlers.get(getattr(error, "failed_check_at", ""))
                if handler is None:
                    raise
                reason = f"it catches errors from an operator that has just raised one: {error}"
                attempts.refusal, returned = TraceError(refusal(reason, [handler])), None
            if returned is not _AGAIN and attempts.refusal is None:
                restore_old_values(saved)
            return returned

    def _agreed_call(
        self, args: Args, kwargs: Kwargs, job: Job, attempts: CallState
    ) -> tuple[Call, Binding, list[tuple[Tensor, Tensor]], Section]:
        """The call and its binding, the values to put back afterwards, and the section in which all ranks run it."""
        table = self._table
        try:
            call = table.find(args, kwargs, job, attempts)
            binding = self._binding_for(call, job)
            binding.shards.refuse_shared_memory(call)
            saved = save_old_values(call)
        except TraceError as error:
            if not isinstance(error, UntracedElsewhere):
                job.announce_untraced(str(error), f"the call of {table.name}")
            raise
        section = Section(None)
        if job.size > 1:
            touched = binding.shards.replicas.touched()
            section = ledger.enter(job, table.name, partial(self._agree, call, job, binding.token, touched, False))
            if touched:
                binding.shards.replicas.settle(touched, job)
        table.note_use(binding.compilation)
        return call, binding, saved, section

    def _binding_for(self, call: Call, job: Job) -> Binding:
        binding = self._bindings.pop(key := _key(call, job), None)
        if binding is None or not binding.serves(call):
            binding, key = self._bind(call, job), _key(call, job)
            # Bindings hold shards, so those of outdated state must go.
            current = [entry for entry in self._bindings.items() if entry[0][:2] == key[:2]]
            self._bindings = dict(current[-MOST_TRACES + 1 :])
        self._bindings[key] = binding
        return binding

    def _bind(self, call: Call, job: Job) -> Binding:
        """A miss. Whatever communicates here, every rank has first agreed to."""
        table, tensors, inputs = self._table, call.inputs(), call.trace.inputs
        _refuse_meta(call, tensors)
        refuse_shared_memory(call, tensors)
        parameters = list(_parameters(call).values())
        are_new = job.size > 1 and None in map(replicas.serial_of, parameters)
        compilation = table.lookup(call)
        moves = [
            (inputs[i].name, placement_of(tensors[i]), is_agreed(tensors[i]))
            for i, placement in self._state(call, compilation).items()
            if compilation is None or not (is_agreed(tensors[i]) and is_placed(tensors[i], placement))
        ]
        if compilation is None or moves or are_new:
            self._agree(call, job, token_of(self._token(call, compilation), moves), is_miss=True)
            with interrupts.allowed():
                compilation = compilation or table.compile(call, job)
            table.note_use(compilation)
            state = self._state(call, compilation)
            refuse_unequal({inputs[i].name: tensors[i] for i in _kept_arguments(call, compilation) if i in state}, job)
            place([(tensors[index], placement) for index, placement in state.items()], job)
            refuse_clashing_layouts(call, self._state(call, compilation))
            replicas.number(parameters if are_new else [], job)
        return table.binding(call, compilation, job, self._token(call, compilation))

    def _state(self, call: Call, compilation: Compilation | None) -> dict[int, Placement | None]:
        """The inputs that are laid out in place, and how."""
        inputs = compilation.planned.spec.task.inputs if compilation else call.trace.inputs
        found: dict[int, Placement | None] = {}
        for index, tensor in enumerate(call.inputs() if self._table.shards_state else ()):
            if tensor is None or inputs[index].role not in STATE:
                continue
            if compilation is None or index not in compilation.idle:
                found[index] = at(compilation.placements[index], call.sizes) if compilation else None
            elif not is_split(tensor):
                found[index] = None
        return found

    def _token(self, call: Call, compilation: Compilation | None) -> bytes:
        serials = list(map(replicas.serial_of, _parameters(call).values()))
        program = compilation.fingerprint if compilation else input_forms(call)
        return token_of(self._table.identity(call), program, serials)

    def _agree(
        self, call: Call, job: Job, token: bytes, touched: Sequence[str] = (), is_miss: bool = False, number: int = 0
    ) -> list[int]:
        """One small exchange, so that no rank compiles while another communicates. Gives every rank's `number`."""
        numbers = [call.numbers[register] for register in call.trace.captured.registers.values()]
        if (arithmetic := call.trace.captured.arithmetic).decisions:
            numbers += [
                *map(call.numbers.__getitem__, arithmetic.deciding),
                *(outcome for _, outcome in arithmetic.path),
            ]
        numbers += [size for symbol, size in call.sizes.items() if symbol[0] == "s"]  # Strides may differ.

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
    """Before state is moved for lack of memory, since they hold its shards."""
    for dispatcher in _dispatchers:
        dispatcher._bindings.clear()


def _guessed(binding: Binding, call: Call, paths: Paths) -> object:
    """The result of a run that reads values, or _AGAIN if it finds that the call takes another path."""
    attempts, arithmetic = call.attempts, call.trace.captured.arithmetic
    path = arithmetic.path
    paths.note_guess(path)
    if attempts.key is None and call.trace.is_random:
        attempts.draw()
    try:
        returned = binding.run(call, paths)
    except WrongGuess as wrong:
        attempts.known, attempts.line, attempts.wrong = wrong.known, wrong.line, attempts.wrong + 1
        attempts.refusal = paths.refusal_after(wrong, attempts.wrong)
        return _AGAIN if attempts.refusal is None else None
    if path:
        paths.note_taken(path, bool(attempts.wrong))
    if not call.trace.is_random:
        attempts.undraw()
    return returned


def prepare_to_run(compilation: Compilation, job: Job) -> None:
    """Once, on every rank."""
    plan, device = compilation.planned.plan, compilation.planned.spec.device
    gathered = {placement.axes for placement in compilation.placements if placement}
    for axes in sorted(gathered | {collective.axes for collective in plan.collectives}):
        job.prepare(rank_groups(plan.mesh, axes), device)
    if device.type == "cpu":
        keep_freed_memory(plan.peak_bytes)


def _key(call: Call, job: Job) -> tuple[object, ...]:
    return job, ShardedTensor.changes, call.trace, *map(form_of, call.signature.call.tensors.values())


def _kept_arguments(call: Call, compilation: Compilation) -> list[int]:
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
    """What to show when ranks disagree."""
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
    which = {f"which tensor {name} is": "a new one" if n is None else f"parameter {n}" for name, n in serials.items()}
    received = {f"what the step gives {name}": what for name, what in call.trace.captured.receivers()}
    return tensors | plain | numbers | which | received


def _form_text(tensor: object) -> str:
    return " from_local" if form_of(tensor).part_dim is not None else " sharded" if placement_of(tensor) else ""
