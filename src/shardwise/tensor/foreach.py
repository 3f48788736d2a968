"""Operators on lists of tensors in eager code: the `foreach` family, fused optimizers, and `GradScaler`'s check.

A row is the tensors at one index of all the lists, such as a parameter with its gradient and its moments. The rows
whose tensors are split alike, or are all plain, share one call of the kernel on the shards. Any other row is gathered
alone, so that a whole model is never gathered at once.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import allow_foreach_kernels
from shardwise._torch.tracing import OpOverload, overloads_of, schema_of
from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.source import user_line
from shardwise.tensor import reductions
from shardwise.tensor.elementwise import is_element_wise, lines_up, matching_part, on_shards
from shardwise.tensor.gathered_ops import run_gathered
from shardwise.tensor.ledger import section
from shardwise.tensor.sharded import Sharded, ShardedTensor, ShardedView

aten = torch.ops.aten

_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")

allow_foreach_kernels(ShardedTensor)


@cache
def takes_lists(op: OpOverload) -> bool:
    """Whether `run` is the way to run this operator."""
    name = schema_of(op).name
    if name.startswith(_FUSED_OPTIMIZERS):
        return name.endswith("_")  # The functional forms, which no optimizer calls, return several lists.
    return op is _UNSCALE or name.startswith("_foreach_")


def run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on lists: on the shards for as many rows as possible, and on gathered tensors for the rest."""
    if op is _UNSCALE:
        with section("GradScaler's check for infinities"):
            return _unscale(*args, **kwargs)
    call = _ListCall(op, args, kwargs)
    rows = range(call.length)
    results: dict[int, Tensor | None]
    if op in reductions.OF_LISTS:
        sharded = [index for index in rows if type(args[0][index]) is ShardedTensor]
        numbers = reductions.OF_LISTS[op]([args[0][index] for index in sharded], *args[1:], **kwargs)
        results = dict(zip(sharded, numbers, strict=True))
        results |= call.on_shards({index: None for index in rows if not isinstance(args[0][index], Sharded)})
    else:
        results = call.on_shards(call.rows_that_line_up())
    for index in rows:
        if index not in results:
            results[index] = call.gathered(index)
    return [results[index] for index in rows] if schema_of(op).returns else None


class _ListCall:
    """One call of an operator on lists, which can be made for any of its rows."""

    def __init__(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        self._op = op
        parameters = schema_of(op).parameters
        self._positional = [parameter.name for parameter in parameters[: len(args)]]
        self._given = dict(zip(self._positional, args, strict=True)) | kwargs
        for name, argument in self._given.items():
            if isinstance(argument, Sharded):  # One factor for all rows, such as an element of a sharded tensor.
                self._given[name] = argument.whole(f"the gathering for eager {op}, which every rank must run")
        self._lists = {name: argument for name, argument in self._given.items() if _is_tensor_list(argument)}
        # Fused Adagrad marks its step counts as written. They are plain numbers, the same on every rank.
        self._written = [
            self._lists[parameter.name]
            for parameter in parameters
            if parameter.is_written and parameter.name in self._lists and parameter.name != "state_steps"
        ]
        lengths = {len(argument) for argument in self._given.values() if isinstance(argument, (list, tuple))} - {0}
        if len(lengths) > 1:
            raise RuntimeError(f"the lists of {op} must have the same number of tensors, not {sorted(lengths)}")
        (self.length,) = lengths

    def rows_that_line_up(self) -> dict[int, ShardedTensor | None]:
        """Find the rows that need no gathering. Map each to its first sharded tensor, or to None if all are plain."""
        leaders: dict[int, ShardedTensor | None] = {}
        is_element_wise = _is_element_wise(self._op)
        for index, row in enumerate(zip(*self._lists.values(), strict=True)):
            leader = next((tensor for tensor in row if isinstance(tensor, Sharded)), None)
            if leader is None:
                leaders[index] = None
            elif is_element_wise and type(leader) is ShardedTensor:
                written = [tensors[index] for tensors in self._written]
                if lines_up(leader, list(row), written):
                    leaders[index] = leader
        return leaders

    def on_shards(self, leaders: dict[int, ShardedTensor | None]) -> dict[int, Tensor | None]:
        """Run the kernel once for these rows, and give the result of each."""
        if not leaders:
            return {}
        sharded = [index for index, leader in leaders.items() if leader is not None]
        found: dict[int, Tensor | None] = dict.fromkeys(leaders)

        def run() -> list[list[Any]]:
            given = self._rows(list(leaders))
            for name in self._lists:
                given[name] = list(map(matching_part, leaders.values(), given[name]))
            results = self._op(*[given.pop(name) for name in self._positional], **given)
            for (index, leader), result in zip(leaders.items(), results or (), strict=False):
                found[index] = result if leader is None else leader.with_local(result)
            return [[found[index]] for index in sharded]

        on_shards(map(self._call_for, sharded), run)
        return found

    def _call_for(self, index: int) -> tuple[Any, list[Any], dict[str, Any]]:
        """Return the operator and its arguments for one row."""
        given = self._rows([index])
        return self._op, [given.pop(name) for name in self._positional], given

    def gathered(self, index: int) -> Tensor | None:
        """Run the operator on the gathered tensors of one row, and return its result."""
        results = run_gathered(*self._call_for(index))
        return results[0] if results else None

    def _rows(self, indices: list[int]) -> dict[str, Any]:
        """Return the arguments by name, with only these rows."""
        given = dict(self._given)
        if len(indices) == self.length:
            return given
        for name, argument in given.items():
            if isinstance(argument, (list, tuple)) and argument:
                given[name] = [argument[index] for index in indices]
            elif name == "scalars":  # A tensor with a factor for each row.
                given[name] = argument[indices]
        return given


def _is_tensor_list(argument: object) -> bool:
    return isinstance(argument, (list, tuple)) and bool(argument) and isinstance(argument[0], Tensor)


@cache
def _is_element_wise(op: OpOverload) -> bool:
    """Whether an operator on lists is element-wise, judged by its counterpart for one tensor.

    Not all `foreach` operators are: one multiplies matrices.
    """
    name = schema_of(op).name
    if name.startswith(_FUSED_OPTIMIZERS):
        return True
    name = name.removeprefix("_foreach_").removesuffix("_")
    if name == "max":  # It reduces, though another overload of `max` compares two tensors.
        return False
    singles = [getattr(aten, each) for each in (name, f"{name}_") if hasattr(aten, each)]
    return any(is_element_wise(overload) for single in singles for overload in overloads_of(single))


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Unscale each rank's parts. Then `found_inf` is set on every rank if any of them found an infinity or a NaN."""
    parts: list[Tensor] = []
    for grad in grads:
        if type(grad) is ShardedView:
            run_gathered(_UNSCALE, ([grad], found_inf, inv_scale), {})
        elif type(grad) is ShardedTensor:
            parts += grad.without_padding()  # Padding may hold infinities of its own.
        else:
            parts.append(grad)
    if parts:
        _UNSCALE(parts, found_inf, inv_scale)
    (job,) = {grad.job() for grad in grads if type(grad) is ShardedTensor} or {current_job()}
    name = "GradScaler's check for infinities, which every rank must make"
    spec = ops.collective_spec("all_reduce", (job.everyone,), op="max", source=user_line(), name=name)
    found_inf.copy_(ops.exchange([found_inf], spec)[0])
