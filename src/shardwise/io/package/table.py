"""A package's variants as the `ProgramTable` that the runtime's dispatcher asks for each call.

Nothing is traced or compiled here, so a call that no variant serves is an error.
"""

from shardwise.comm.job import Job, current_job
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.options import Options
from shardwise.errors import Error
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.guards.signature import Signature, SignatureKey
from shardwise.frontend.paths import PathHistory
from shardwise.io.package.arguments import Leaves, describe
from shardwise.io.package.selection import Candidate, VariantSelector
from shardwise.io.package.state import PackageState
from shardwise.io.package.variant import Variant
from shardwise.ir.layout.sizes import at
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.in_flight import is_in_flight, waited
from shardwise.runtime.arguments.parts import Part, exchange_counts
from shardwise.runtime.arguments.real import RankShards
from shardwise.runtime.arguments.shards import Shards
from shardwise.runtime.dispatch import ProgramTable


class VariantTable(ProgramTable):
    """Finds the variant for each call of a loaded program, and binds the call's arguments to it."""

    def __init__(
        self,
        selector: VariantSelector,
        compilations: dict[Variant, Compilation],
        state: PackageState,
        options: Options,
        checksum: str,
        job: Job,
    ) -> None:
        self.name = selector.name
        self.paths = PathHistory()
        self._selector = selector
        self._state = state
        self._options = options
        self._checksum = checksum
        self._rank_and_size = job.rank, job.size  # The state has been read for this rank of this many.
        self._by_trace = {variant.trace: (variant, compilation) for variant, compilation in compilations.items()}
        self._verified: dict[Variant, SignatureKey] = {}  # The last signature that passed `_check_input_types`.

    def job(self) -> Job:
        job = current_job()
        if (job.rank, job.size) != self._rank_and_size:
            rank, size = self._rank_and_size
            raise Error(f"{self.name} was loaded as rank {rank} of {size} in another job. Load it again.")
        return job

    def find(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> Call:
        leaves = self._selector.leaves(args, kwargs)
        signature = self._state.signature()
        parts = {path: part for path, part in sorted(leaves.values.items()) if type(part) is Part}
        if parts:
            exchange_counts(parts, job)
        signature.call.numbers.update(self._state.numbers)
        candidates = self._selector.candidates(leaves, signature, self._state.phase)
        candidates = self._by_likelihood(candidates, call_state)
        variant, numbers = self._first_that_takes_rows(candidates, parts) if parts else candidates[0]
        self._add_arguments(variant, leaves, signature)
        call = Call(signature, variant.trace, numbers, _no_source, call_state)
        if self._verified.get(variant) != signature.key:
            self._check_input_types(call)
            self._verified[variant] = signature.key
        return call

    def lookup(self, call: Call) -> Compilation:
        return self._by_trace[call.trace][1]

    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards:
        return RankShards(call, compilation, self._options, job)

    def identity(self, call: Call) -> dict[str, str]:
        """Return what ranks compare, to be sure that they make the same call of the same package."""
        variant = self._by_trace[call.trace][0]
        arguments = {path: text for path, text in variant.arguments.items() if path not in variant.floats}
        fixed_floats = {path: repr(value) for path, value in variant.fixed_floats.items()}
        return {
            "the package's checksum": self._checksum,
            **arguments,
            **fixed_floats,
            "the variant": str(variant.index),
        }

    def _by_likelihood(self, candidates: list[Candidate], call_state: CallState) -> list[Candidate]:
        """For a step that branches on tensors, put the variants with the likeliest paths first.

        Those are dropped whose paths disagree with the values that earlier runs of this call have shown.
        """
        if not candidates[0][0].trace.captured.scalar_program.data_dependent:
            return candidates
        order = {path: place for place, path in enumerate(self.paths.likely)}
        ordered = sorted(candidates, key=lambda each: order.get(each[0].trace.captured.scalar_program.path, len(order)))
        possible = [
            (variant, numbers)
            for variant, numbers in ordered
            if variant.trace.captured.scalar_program.outcomes(numbers, call_state.known) is not None
        ]
        if not possible:
            raise ValueError(
                f"{self.name} has no code for the way that this call goes at {call_state.line}. Put a call that goes "
                "this way in the package too, with export_many. No state was changed."
            )
        return possible

    def _first_that_takes_rows(self, candidates: list[Candidate], parts: dict[str, Part]) -> Candidate:
        """Choose by the number of rows that the ranks have in all, in each `from_local` argument."""
        rows = {path: sum(part.counts) for path, part in parts.items()}

        def takes(variant: Variant, path: str) -> bool:
            if variant.rows.get(path) == rows[path]:
                return True
            pattern = variant.variables.get(path)
            return bool(pattern and isinstance(pattern[parts[path].dim], str))  # Whether the rows are a variable.

        for variant, numbers in candidates:
            if all(takes(variant, path) for path in parts):
                return variant, numbers
        exported = " or ".join(dict.fromkeys(str(variant.rows) for variant, _ in candidates))
        raise ValueError(f"{self.name} takes from_local parts whose rows add up to {exported}, not {rows}")

    def _add_arguments(self, variant: Variant, leaves: Leaves, signature: Signature) -> None:
        """Add the call's arguments to the state's signature, under the names that the variant's trace has for them."""
        for path, name in variant.tensors.items():
            tensor = leaves.values[path]
            if name in variant.written_arguments and is_in_flight(tensor):
                tensor = waited(tensor)
            signature.call.tensors[name] = tensor
        signature.call.numbers.update({name: leaves.values[path] for path, name in variant.floats.items()})
        signature.sizes = variant.sizes_in(leaves.values)
        passed = [(path, leaves.namespaces[path]) for path in variant.changed_containers]
        # The variant's effects refer to these by position.
        signature.call.namespaces = [
            ("", self._state.buffers),
            ("", vars(self._state)),
            *passed,
            ("", self._state.numbers),
        ]

    def _check_input_types(self, call: Call) -> None:
        """Raise if a tensor has another shape, dtype or device than at export. Native code would misread it."""
        for input, value, tensor in zip(call.trace.inputs, call.trace.graph.inputs, call.inputs(), strict=True):
            if input.role in (Role.NUMBER, Role.RANDOM_KEY) or input.name in call.trace.captured.fills:
                continue
            wanted = at(value.shape, call.sizes), value.dtype, value.device.type
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device.type) != wanted:
                raise Error(
                    f"{self.name} needs {input.name} to be {value.type} on {value.device.type}, but it has become "
                    f"{describe(tensor)}. Load state that fits, or export it again."
                )


def _no_source() -> None:
    """Takes the place of the function that a `Call` would run in order to trace it again."""
    raise Error("a package has no Python source to run")
