"""Choosing the variants of a package that can serve a call, or saying why none can. Each rank does this alone."""

from collections.abc import Mapping
from typing import Any

from shardwise.errors import Error
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.program import size_name
from shardwise.io.package.arguments import FLOAT, STATE_OBJECTS, FunctionParameters, Leaves
from shardwise.io.package.state import optimizer_settings, state_form
from shardwise.io.package.variant import Variant
from shardwise.ir.layout.conditions import broken

_MOST_SHOWN = 6  # Differences in one error message.
_REMEMBERED_STATES = 64

Candidate = tuple[Variant, list[Any]]  # A variant, with the results of its scalar program for this call.


class VariantSelector:
    """Narrows a package's variants down by a call's arguments, then by the state, and then by the values of numbers.

    With `follows_gradients`, it also matters whether an argument requires grad, and whether it has a gradient.
    """

    def __init__(
        self, name: str, parameters: FunctionParameters, variants: list[Variant], follows_gradients: bool
    ) -> None:
        self.name = name
        self._parameters = parameters
        self._follows_gradients = follows_gradients
        self._variants = variants
        self._by_arguments: dict[frozenset[tuple[str, str]], list[Variant]] = {}
        for variant in variants:
            self._by_arguments.setdefault(frozenset(variant.arguments.items()), []).append(variant)
        self._distinct_variables = list({repr(variant.variables): variant.variables for variant in variants}.values())
        self._float_paths = [
            path for path in variants[0].arguments if all(variant.arguments.get(path) == FLOAT for variant in variants)
        ]
        self._by_state: dict[Any, set[Variant]] = {}  # A cache, by the key of the state's signature and the phase.

    def leaves(self, args: Any, kwargs: dict[str, Any]) -> Leaves:
        """Bind a call's arguments and flatten them. An int becomes a float where every variant takes a float."""
        if held := [value for value in (*args, *kwargs.values()) if isinstance(value, STATE_OBJECTS)]:
            raise TypeError(
                f"{self.name} holds its own modules and optimizers, so leave out the {type(held[0]).__name__}. It "
                f"takes {self._parameters}."
            )
        try:
            leaves = self._parameters.leaves(args, kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name} takes {self._parameters}: {error}") from None
        for path in self._float_paths:
            if type(leaves.values.get(path)) is int:
                leaves.values[path] = float(leaves.values[path])
        return leaves

    def candidates(self, leaves: Leaves, signature: Signature, phase: int) -> list[Candidate]:
        """Return the variants that may serve the call, or raise an error that says what rules them all out."""
        variants = self._for_state(self._for_arguments(leaves), signature, phase)
        candidates = []
        for variant in variants:
            if all(_is_same(leaves.values[path], value) for path, value in variant.fixed_floats.items()):
                numbers = variant.trace.captured.scalar_program.evaluate(_scalar_inputs(variant, leaves, signature))
                if numbers is not None:
                    candidates.append((variant, numbers))
        if not candidates:
            raise ValueError(self._explain_numbers(variants[0], leaves, signature))
        return candidates

    def _for_arguments(self, leaves: Leaves) -> list[Variant]:
        """Return the variants that take arguments of these types and shapes."""
        variants = []
        for variables in self._distinct_variables:
            descriptions = leaves.descriptions(self._follows_gradients, variables)
            alike = self._by_arguments.get(frozenset(descriptions.items()), ())
            variants += [variant for variant in alike if variant.variables == variables]
        if not variants:
            descriptions = leaves.descriptions(self._follows_gradients, self._distinct_variables[0])
            raise ValueError(self._explain_arguments(descriptions))

        fitting, failed = [], []
        for variant in variants:
            condition = broken(variant.conditions, variant.sizes_in(leaves.values)) if variant.conditions else None
            if condition is None:
                fitting.append(variant)
            else:
                failed.append(condition)
        if not fitting:
            shapes = {path: list(leaves.values[path].shape) for path, own in variants[0].variables.items() if own}
            raise ValueError(
                f"{self.name} has no code for the shapes {shapes}: they are a change in {failed[0].source}. "
                "Raise the bound in dynamic=, or put this call in the package too, with export_many."
            )
        return fitting

    def _for_state(self, variants: list[Variant], signature: Signature, phase: int) -> list[Variant]:
        """Return those of `variants` that were exported for the state as it is now."""
        key = signature.key, phase
        if (in_state := self._by_state.get(key)) is None:
            if len(self._by_state) >= _REMEMBERED_STATES:
                self._by_state.clear()
            now = state_form(signature), optimizer_settings(signature), phase
            in_state = self._by_state[key] = {each for each in self._variants if not _state_differences(each, *now)}
        fitting = [variant for variant in variants if variant in in_state]
        if not fitting:
            now = state_form(signature), optimizer_settings(signature), phase
            nearest = min((_state_differences(variant, *now) for variant in variants), key=len)
            raise Error(
                f"{self.name} has no code for its state as it is now: {_join_first_few(nearest)}. Export it again, "
                "with the optimizer set as it should be."
            )
        return fitting

    def _explain_arguments(self, given: dict[str, str]) -> str:
        """Return the error message for arguments that no variant takes. `given` describes them, by path."""
        exported = [dict(arguments) for arguments in self._by_arguments]
        if len(exported) == 1:
            differences = _join_first_few(_differences(given, exported[0]))
            return (
                f"{self.name} was not exported for these arguments: {differences}. Convert or pad them, or put this "
                "call in the package too, with export_many."
            )
        all_paths = dict.fromkeys(path for call in [given, *exported] for path in sorted(call))
        differing = [path for path in all_paths if any(call.get(path) != given.get(path) for call in exported)]

        def line(call: dict[str, str]) -> str:
            return ", ".join(f"{path}: {call.get(path, 'nothing')}" for path in differing[:_MOST_SHOWN])

        heading = f"{self.name} was not exported for {line(given)}. Convert or pad to one of:"
        return "\n  ".join([heading, *map(line, exported)])

    def _explain_numbers(self, variant: Variant, leaves: Leaves, signature: Signature) -> str:
        """Return the error message for a call that fits a variant in all but the values of some numbers."""
        now = _scalar_inputs(variant, leaves, signature)
        pairs = {path: (leaves.values[path], value) for path, value in variant.fixed_floats.items()}
        for name in variant.trace.captured.scalar_program.guarded_inputs():
            pairs[name] = now[name], variant.numbers[name]
        changes = [f"{name} is {new!r}, not {old!r}" for name, (new, old) in pairs.items() if not _is_same(new, old)]
        return (
            f"{self.name} has no code for these numbers: {_join_first_few(changes)}. The step branched on such a "
            "number, or its value was compiled in. Export for the new value, or pass the number as a tensor."
        )


def _scalar_inputs(variant: Variant, leaves: Leaves, signature: Signature) -> dict[str, float]:
    """Return the inputs of a variant's scalar program. One that the call and the state lack is as it was at export."""
    inputs = variant.numbers | signature.call.numbers
    for path, name in variant.floats.items():
        inputs[name] = leaves.values[path]
    for symbol, size in variant.sizes_in(leaves.values).items():
        inputs[size_name(symbol)] = size
    return inputs


def _state_differences(variant: Variant, form: dict[str, str], settings: dict[str, str], phase: int) -> list[str]:
    """Say how the state differs from a variant's. Schedulers add settings, so only those on both sides count."""
    shared = [name for name in settings if name in variant.settings]
    given = {name: settings[name] for name in shared}
    exported = {name: variant.settings[name] for name in shared}
    differences = _differences(given, exported) + _differences(form, variant.state)
    if phase != variant.phase:
        differences.append("the step's Python attributes differ")
    return differences


def _differences(given: Mapping[str, str], exported: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is {given.get(name, 'missing')}, but was {exported.get(name, 'absent')} at export"
        for name in dict.fromkeys([*given, *sorted(exported)])
        if given.get(name) != exported.get(name)
    ]


def _join_first_few(items: list[str]) -> str:
    text = "; ".join(items[:_MOST_SHOWN])
    if len(items) > _MOST_SHOWN:
        text += f"; and {len(items) - _MOST_SHOWN} more"
    return text


def _is_same(first: float, second: float) -> bool:
    """Compare two numbers such that NaN equals itself, and 0.0 differs from -0.0."""
    return repr(float(first)) == repr(float(second))
