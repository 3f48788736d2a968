"""Choosing the variant that serves a call, or saying why none does. Nothing here communicates."""

from collections.abc import Mapping
from typing import Any

from shardwise.errors import Error
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.program import size_name
from shardwise.io.package.arguments import FLOAT, STATE_OBJECTS, Leaves, Parameters
from shardwise.io.package.state import settings_of, state_form
from shardwise.io.package.variant import Variant
from shardwise.ir.layout.conditions import broken

_MOST_SHOWN = 6
_REMEMBERED_STATES = 64


class Selector:
    def __init__(self, name: str, parameters: Parameters, variants: list[Variant], follows_gradients: bool) -> None:
        self.name, self._parameters, self._follows_gradients = name, parameters, follows_gradients
        self._variants = variants
        self._by_arguments: dict[frozenset[tuple[str, str]], list[Variant]] = {}
        self._patterns = list({repr(variant.variables): variant.variables for variant in variants}.values())
        for variant in variants:
            self._by_arguments.setdefault(frozenset(variant.arguments.items()), []).append(variant)
        self._floats = [path for path in variants[0].arguments if all(v.arguments.get(path) == FLOAT for v in variants)]
        self._by_state: dict[Any, set[Variant]] = {}

    def leaves(self, args: Any, kwargs: dict[str, Any]) -> Leaves:
        if held := [value for value in (*args, *kwargs.values()) if isinstance(value, STATE_OBJECTS)]:
            raise TypeError(
                f"{self.name} holds its own modules and optimizers, so leave out the {type(held[0]).__name__}. It "
                f"takes {self._parameters}."
            )
        try:
            leaves = self._parameters.leaves(args, kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name} takes {self._parameters}: {error}") from None
        for path in self._floats:
            if type(leaves.values.get(path)) is int:
                leaves.values[path] = float(leaves.values[path])
        return leaves

    def for_arguments(self, leaves: Leaves) -> list[Variant]:
        variants, descriptions = [], [leaves.described(self._follows_gradients, own) for own in self._patterns]
        for variables, described in zip(self._patterns, descriptions, strict=True):
            variants += [
                v for v in self._by_arguments.get(frozenset(described.items()), ()) if v.variables == variables
            ]
        if not variants:
            raise ValueError(self._mismatch(descriptions[0]))
        failed = [broken(v.conditions, v.sizes_in(leaves.values)) if v.conditions else None for v in variants]
        if all(failed):
            shapes = {path: list(leaves.values[path].shape) for path, own in variants[0].variables.items() if own}
            raise ValueError(
                f"{self.name} has no code for the shapes {shapes}: they are a change in {failed[0].source}. "  # type: ignore[union-attr]
                "Raise the bound in dynamic=, or put this call in the package too, with export_many."
            )
        return [variant for variant, condition in zip(variants, failed, strict=True) if condition is None]

    def fitting(self, leaves: Leaves, signature: Signature, phase: int) -> list[tuple[Variant, list[Any]]]:
        """The variants that may serve the call, each with the results of its live arithmetic."""
        variants, key = self.for_arguments(leaves), (signature.key, phase)
        if (in_state := self._by_state.get(key)) is None:
            if len(self._by_state) >= _REMEMBERED_STATES:
                self._by_state.clear()
            now = state_form(signature), settings_of(signature), phase
            in_state = self._by_state[key] = {v for v in self._variants if not _state_differences(v, *now)}
        ready = [variant for variant in variants if variant in in_state]
        if not ready:
            now = state_form(signature), settings_of(signature), phase
            nearest = min((_state_differences(variant, *now) for variant in variants), key=len)
            raise Error(
                f"{self.name} has no code for its state as it is now: {_listed(nearest)}. Export it again, with the "
                "optimizer set as it should be."
            )
        fitting = []
        for variant in ready:
            if all(_is_same(leaves.values[path], value) for path, value in variant.fixed_floats.items()):
                numbers = variant.trace.captured.arithmetic.evaluate(_numbers(variant, leaves, signature))
                fitting += [] if numbers is None else [(variant, numbers)]
        if not fitting:
            raise ValueError(self._changed_numbers(ready[0], leaves, signature))
        return fitting

    def _mismatch(self, described: dict[str, str]) -> str:
        kinds = [dict(arguments) for arguments in self._by_arguments]
        nearest = min((_differences(described, kind) for kind in kinds), key=len)
        if len(kinds) == 1:
            return (
                f"{self.name} was not exported for these arguments: {_listed(nearest)}. Convert or pad them, or put "
                "this call in the package too, with export_many."
            )
        paths = [
            path
            for path in dict.fromkeys(path for kind in [described, *kinds] for path in sorted(kind))
            if any(kind.get(path) != described.get(path) for kind in kinds)
        ][:_MOST_SHOWN]
        lines = [", ".join(f"{path}: {kind.get(path, 'nothing')}" for path in paths) for kind in [described, *kinds]]
        return "\n  ".join([f"{self.name} was not exported for {lines[0]}. Convert or pad to one of:", *lines[1:]])

    def _changed_numbers(self, variant: Variant, leaves: Leaves, signature: Signature) -> str:
        now = _numbers(variant, leaves, signature)
        pairs = {path: (leaves.values[path], value) for path, value in variant.fixed_floats.items()}
        pairs |= {n: (now[n], variant.numbers[n]) for n in variant.trace.captured.arithmetic.guarded_inputs()}
        changes = [f"{name} is {new!r}, not {old!r}" for name, (new, old) in pairs.items() if not _is_same(new, old)]
        return (
            f"{self.name} has no code for these numbers: {_listed(changes)}. The step branched on such a number, or "
            "its value was compiled in. Export for the new value, or pass the number as a tensor."
        )


def _numbers(variant: Variant, leaves: Leaves, signature: Signature) -> dict[str, float]:
    passed = {name: leaves.values[path] for path, name in variant.floats.items()}
    passed |= {size_name(symbol): size for symbol, size in variant.sizes_in(leaves.values).items()}
    return variant.numbers | signature.call.numbers | passed


def _state_differences(variant: Variant, form: dict[str, str], settings: dict[str, str], phase: int) -> list[str]:
    """Schedulers add settings of their own, so only those on both sides count."""
    shared = [name for name in settings if name in variant.settings]
    return [
        *_differences({name: settings[name] for name in shared}, {name: variant.settings[name] for name in shared}),
        *_differences(form, variant.state),
        *["the step's Python attributes differ"] * (phase != variant.phase),
    ]


def _differences(given: Mapping[str, str], wanted: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is {given.get(name, 'missing')}, but was {wanted.get(name, 'absent')} at export"
        for name in dict.fromkeys([*given, *sorted(wanted)])
        if given.get(name) != wanted.get(name)
    ]


def _listed(items: list[str]) -> str:
    return "; ".join(items[:_MOST_SHOWN]) + (f"; and {len(items) - _MOST_SHOWN} more" * (len(items) > _MOST_SHOWN))


def _is_same(first: float, second: float) -> bool:
    return repr(float(first)) == repr(float(second))  # NaN is itself, and the two zeros differ.
