"""A package's variants as a table of programs. Nothing is traced or compiled: a miss is an error."""

from typing import Any

from shardwise.comm.job import Job, current_job
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.options import Options
from shardwise.errors import Error
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.guards.signature import Signature, SignatureKey
from shardwise.frontend.paths import Paths
from shardwise.io.package.arguments import Leaves, describe
from shardwise.io.package.selection import Selector
from shardwise.io.package.state import State
from shardwise.io.package.variant import Variant
from shardwise.ir.layout.sizes import at
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.in_flight import is_in_flight, waited
from shardwise.runtime.arguments.parts import Part, exchange_counts
from shardwise.runtime.arguments.real import RankShards
from shardwise.runtime.arguments.shards import Shards
from shardwise.runtime.dispatch import ProgramTable

Fitting = tuple[Variant, list[Any]]  # With the results of its live arithmetic.


class Variants(ProgramTable):
    def __init__(
        self,
        selector: Selector,
        compilations: dict[Variant, Compilation],
        state: State,
        options: Options,
        checksum: str,
        job: Job,
    ) -> None:
        self.name, self._selector, self._state, self._options = selector.name, selector, state, options
        self._checksum, self._place = checksum, (job.rank, job.size)
        self._by_trace = {variant.trace: (variant, compilation) for variant, compilation in compilations.items()}
        self.paths = Paths()
        self._verified: dict[Variant, SignatureKey] = {}

    def job(self) -> Job:
        job, (rank, size) = current_job(), self._place
        if (job.rank, job.size) != self._place:
            raise Error(f"{self.name} was loaded as rank {rank} of {size} in another job. Load it again.")
        return job

    def find(self, args: Args, kwargs: Kwargs, job: Job, attempts: CallState) -> Call:
        leaves, signature = self._selector.leaves(args, kwargs), self._state.signature()
        if parts := {path: part for path, part in sorted(leaves.values.items()) if type(part) is Part}:
            exchange_counts(parts, job)
        signature.call.numbers.update(self._state.numbers)
        fitting = self._selector.fitting(leaves, signature, self._state.phase)
        fitting = self._on_the_likeliest_path(fitting, attempts)
        variant, numbers = self._with_rows(fitting, parts) if parts else fitting[0]
        self._pass_arguments(variant, leaves, signature)
        call = Call(signature, variant.trace, numbers, _no_source, attempts)
        if self._verified.get(variant) != signature.key:
            self._refuse_other_types(call)
            self._verified[variant] = signature.key
        return call

    def lookup(self, call: Call) -> Compilation:
        return self._by_trace[call.trace][1]

    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards:
        return RankShards(call, compilation, self._options, job)

    def identity(self, call: Call) -> dict[str, str]:
        variant = self._by_trace[call.trace][0]
        plain = {path: text for path, text in variant.arguments.items() if path not in variant.floats}
        plain |= {path: repr(value) for path, value in variant.fixed_floats.items()}
        return {"the package's checksum": self._checksum} | plain | {"the variant": str(variant.index)}

    def _on_the_likeliest_path(self, fitting: list[Fitting], attempts: CallState) -> list[Fitting]:
        if not fitting[0][0].trace.captured.arithmetic.late:
            return fitting
        likely = {path: place for place, path in enumerate(self.paths.likely)}
        paths = [(variant.trace.captured.arithmetic, (variant, numbers)) for variant, numbers in fitting]
        paths.sort(key=lambda pair: likely.get(pair[0].path, len(likely)))
        if not (left := [own for arithmetic, own in paths if arithmetic.outcomes(own[1], attempts.known) is not None]):
            raise ValueError(
                f"{self.name} has no code for the way that this call goes at {attempts.line}. Put a call that goes "
                "this way in the package too, with export_many. No state was changed."
            )
        return left

    def _with_rows(self, fitting: list[Fitting], parts: dict[str, Part]) -> Fitting:
        rows = {path: sum(part.counts) for path, part in parts.items()}

        def takes(variant: Variant, path: str) -> bool:
            pattern = variant.variables.get(path)
            return variant.rows.get(path) == rows[path] or bool(pattern and isinstance(pattern[parts[path].dim], str))

        if found := next((entry for entry in fitting if all(takes(entry[0], path) for path in parts)), None):
            return found
        known = " or ".join(dict.fromkeys(str(variant.rows) for variant, _ in fitting))
        raise ValueError(f"{self.name} takes from_local parts whose rows add up to {known}, not {rows}")

    def _pass_arguments(self, variant: Variant, leaves: Leaves, signature: Signature) -> None:
        for path, name in variant.tensors.items():
            tensor = leaves.values[path]
            if name in variant.written_arguments and is_in_flight(tensor):
                tensor = waited(tensor)
            signature.call.tensors[name] = tensor
        signature.call.numbers.update({name: leaves.values[path] for path, name in variant.floats.items()})
        signature.sizes = variant.sizes_in(leaves.values)
        passed = [(path, leaves.namespaces[path]) for path in variant.namespaces]
        signature.call.namespaces = [
            ("", self._state.buffers),
            ("", vars(self._state)),
            *passed,
            ("", self._state.numbers),
        ]

    def _refuse_other_types(self, call: Call) -> None:
        """Native code would read them as the types that it was compiled for."""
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
    raise Error("a package has no Python source to run")
