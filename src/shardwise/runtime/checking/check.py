"""`.check`: running a plan on simulated ranks, and comparing what it gives with plain eager PyTorch.

How much rounding may change a value depends on the computation: Adam turns the noise in a gradient that should be zero
into a full-sized step. So the tolerance is measured, by running the graph again with rounding-sized noise in it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce

import torch
from torch import Tensor

from shardwise._torch.tracing import schema_of
from shardwise.backends.eager import bound_inputs, placed_constants
from shardwise.backends.executable import NO_HOOKS, Hooks
from shardwise.backends.inductor import can_compile
from shardwise.backends.simulator import simulate
from shardwise.backends.threaded import run_compiled
from shardwise.compiler.planning import Planned
from shardwise.compiler.rules.factors import rule_of
from shardwise.compiler.search.plan import Plan
from shardwise.compiler.search.task import Task
from shardwise.compiler.spmd.program import Program
from shardwise.errors import MismatchError
from shardwise.frontend.call import Call
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.signature import state_name
from shardwise.frontend.trace.captured import Target
from shardwise.ir.execute import last_uses, plain_operators
from shardwise.ir.graph import Node, Value
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.mesh import rank_groups
from shardwise.ir.layout.sizes import Sizes, at, elements
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.simulated import cut, joined, whole_inputs
from shardwise.runtime.checking.reference import Outcome, eager_outcome, named_tensors
from shardwise.source import quoted_line
from shardwise.tensor.shards import Placement, assemble

# Each noise is tried with both signs, so that one of them takes a value at a kink, as ReLU's, to the other side.
_SEEDS = (1, -1, 2, -2, 3, -3)
_SHORT_SUM = 1024  # A sum of up to this many terms counts as one operator's rounding.
_SPREAD_FACTOR = 8  # A difference may be this many times the largest that the noise made.
_INDUCTORS_FAULT = (
    "The plan is right when it runs operator by operator, so the fault is in Inductor's code. Pass "
    'backend="eager" to avoid it, and check the fake kernels of any custom operators.'
)


# Runs a program for all ranks in this process. It takes each rank's inputs, and returns each rank's outputs.
RunRanks = Callable[[Program, list[list[Tensor]], Sizes, Hooks], list[Sequence[Tensor]]]


@dataclass(frozen=True)
class CheckReport:
    """The result of a check that passed: the plan that was checked, and how far it was from eager."""

    plan: Plan | None
    """The step's plan. If the step runs as Python, that of the largest module it calls, or None if none is compiled."""
    errors: dict[str, float]
    """For each output, gradient and piece of state: the largest absolute difference from eager."""

    def __str__(self) -> str:
        if self.plan is None:
            return "The whole step runs as Python, so there is no plan to check."
        text = f"{len(self.errors)} tensors agree with eager on {self.plan.mesh}"
        if worst := max(self.errors, key=self.errors.__getitem__, default=None):
            text += f"; the largest difference is {self.errors[worst]:.2g}, in {worst}"
        return f"{text}. The plan has {len(self.plan.collectives)} collectives."


def check(call: Call, planned: Planned, backend: str) -> CheckReport:
    """Compare the plan with eager, and raise `MismatchError` if they differ by more than rounding explains.

    The plan first runs operator by operator, which can tell where it goes wrong, and then with the code that a real
    call would run.
    """
    with torch.random.fork_rng(devices=[]):
        wholes = whole_inputs(call)
        expected = eager_outcome(call, wholes)
    before = {input.name: whole for input, whole in zip(call.trace.inputs, wholes, strict=True)}
    unsharded_outcome = cache(partial(_whole_outcome, call, planned.spec.task, wholes))
    errors: dict[str, float] = {}
    hooks = Hooks(partial(call.trace.captured.scalar_program.verify_path, call.numbers, known=call.call_state.known))

    def compare(run_ranks: RunRanks, diagnosis: Callable[[], str]) -> None:
        try:
            found = _outcome(call, wholes, *_run_sharded(planned, wholes, call.sizes, run_ranks, hooks))
        except MismatchError as error:
            raise MismatchError(f"{error}. {diagnosis()}") from None
        for name in expected | found:
            if name not in expected or name not in found:
                raise MismatchError(f"{name} exists only {'in eager' if name in expected else 'when compiled'}")
            difference = _difference(found[name], expected[name])
            # State that is overwritten by a far smaller value still carries the rounding of what it held.
            allowed = least = max(_rounding_of(expected[name]), _rounding_of(before.get(name)))
            for seed in _SEEDS:  # Noisy runs are made only while the difference is unexplained.
                if difference > allowed:
                    allowed = max(allowed, least + _spread(unsharded_outcome(0)[name], unsharded_outcome(seed)[name]))
            if difference > allowed:
                raise MismatchError(
                    f"{name} differs from eager by {difference:.3g} on {planned.plan.mesh}, where rounding explains "
                    f"{allowed:.3g}. {diagnosis()}"
                )
            errors[name] = max(difference, errors.get(name, 0.0))

    compare(simulate, lambda: _first_difference(planned, wholes, call.sizes))
    if backend == "inductor" and can_compile(planned.spec.device.type):
        compare(run_compiled, lambda: _INDUCTORS_FAULT)
    return CheckReport(planned.plan, errors)


def _run_sharded(
    planned: Planned, wholes: list[Tensor], sizes: Sizes, run_ranks: RunRanks, hooks: Hooks = NO_HOOKS
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Run the plan on all ranks. Returns its whole outputs, and the new value of each input that it writes.

    `wholes` are left as they are.
    """
    graph, mesh = planned.spec.task.graph, planned.plan.mesh
    arriving, leaving = at((planned.sharding.arriving, planned.sharding.outputs), sizes)
    shapes = at([value.shape for value in graph.outputs], sizes)
    with plain_operators():
        inputs = [cut(whole, mesh, layout) for whole, layout in zip(wholes, arriving, strict=True)]
        inputs_by_rank = [[shards[rank] for shards in inputs] for rank in range(mesh.size)]
        results = run_ranks(planned.program, inputs_by_rank, sizes, hooks)
        outputs = [joined([own[i] for own in results], shape, mesh, leaving[i]) for i, shape in enumerate(shapes)]
        return outputs, {i: joined(inputs[i], wholes[i].shape, mesh, arriving[i]) for i in graph.written_inputs()}


def _outcome(call: Call, wholes: list[Tensor], outputs: list[Tensor], written: dict[int, Tensor]) -> Outcome:
    """Name every tensor that a run of the graph gives or leaves behind, as `eager_outcome` names eager's."""
    captured, numbers = call.trace.captured, call.numbers
    outcome = {
        input.name: written.get(index, wholes[index]).detach()
        for index, input in enumerate(call.trace.inputs)
        if input.role not in (Role.NUMBER, Role.RANDOM_KEY) and input.name not in captured.adopted
    }
    tensors = outputs + [outcome[name] for name in reversed(captured.fills)]
    for name, register in captured.counters.items():
        outcome[name] = torch.full_like(call.signature.persistent.counters[name], numbers[register])
    for target, place, key, build in captured.effects:
        if target in (Target.CALL, Target.OPTIMIZER_SETTING):
            continue
        if target is Target.HOLDER:
            name = f"the new {join(call.signature.namespaces[place][0], key)}"
        elif target is Target.OPTIMIZER_STATE:
            optimizer, parameter = place
            name = state_name(optimizer, parameter, key)
        else:
            name = f"{place}.grad"
        outcome.pop(name, None)
        if build is not None:
            outcome |= named_tensors(name, build(tensors, numbers), call)
    return outcome | named_tensors("the result", captured.result(tensors, numbers), call)


def _whole_outcome(call: Call, task: Task, wholes: list[Tensor], seed: int) -> Outcome:
    """Return the outcome of the unsharded graph, with noise unless `seed` is 0."""
    graph = task.graph
    values = _run_whole(task, wholes, call.sizes, seed, last_uses(graph))
    written = {index: values[graph.writes[graph.inputs[index]]] for index in graph.written_inputs()}
    return _outcome(call, wholes, [values[value] for value in graph.outputs], written)


def _run_whole(
    task: Task, wholes: list[Tensor], sizes: Sizes, seed: int, free_after: dict[Node, list[Value]] | None = None
) -> dict[Value, Tensor]:
    """Run the unsharded graph, and return its values, except those that `free_after` drops.

    Any seed but 0 disturbs each result about as much as rounding does. Opposite seeds give opposite noise.
    """
    graph = task.graph
    generator = torch.Generator().manual_seed(abs(seed))
    sign = math.copysign(1, seed)

    def add_noise(node: Node) -> None:
        if schema_of(node.op).is_view or not _reads_floats(node):  # Made tensors and random numbers are exact.
            return
        for value in node.values:
            if not _is_inexact(value.dtype):
                continue
            exact = values[value]
            noise = sign * torch.randn(exact.shape, generator=generator, device="cpu").to(value.device)
            shaken = exact + exact * noise * (_rounding(value.dtype) / 8 * _growth(node, value))
            if task.reduce_dtype and value in task.sum_dtypes and value.numel():  # Its terms may be larger than it.
                shaken += noise * exact.abs().max() * torch.finfo(task.reduce_dtype).eps / 2
            values[value] = torch.where(shaken.isfinite(), shaken.to(value.dtype), exact)

    with plain_operators():
        values = bound_inputs(graph, [whole.detach() for whole in wholes] + placed_constants(graph))
        nodes = [node for node in graph.nodes if node.results]
        interpret(nodes, values, sizes, after=add_noise if seed else None, free_after=free_after)
    return values


def _growth(node: Node, value: Value) -> float:
    """Return how much more than one operator a product rounds. It grows with its sums, unless those are kept wider."""
    rule = rule_of(node)
    terms = rule.flops / 2 / max(elements(value.shape), 1) if rule and value.dtype.itemsize >= 4 else 0
    return max(1.0, math.sqrt(terms / _SHORT_SUM))


def _reads_floats(node: Node) -> bool:
    return any(_is_inexact(operand.dtype) for operand in node.operands)


def _rounding(dtype: torch.dtype) -> float:
    """Return the relative error of one operator. Kernels accumulate short types in float32, so those round once."""
    return torch.finfo(dtype).eps * (4 if dtype.itemsize < 4 else 32)


@torch.no_grad()
def _difference(first: Tensor, second: Tensor) -> float:
    """Return the largest absolute difference. Two NaNs are equal; another shape or dtype is infinitely far."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return math.inf
    same = (first == second.to(first.device)) | (first.isnan() & second.isnan().to(first.device))
    if same.all():
        return 0.0
    wide = torch.complex128 if first.is_complex() else torch.float64
    return float((first.to("cpu", wide) - second.to("cpu", wide)).abs()[~same.cpu()].nan_to_num(math.inf).max())


def _spread(plain: Tensor, *noisy: Tensor) -> float:
    """Return the difference to allow, given how far the noisy runs are from the plain one."""
    return _SPREAD_FACTOR * max(_difference(_finite(other), _finite(plain)) for other in noisy)


def _rounding_of(tensor: Tensor | None) -> float:
    """Return the absolute error that one operator may leave in the tensor's largest element."""
    if tensor is None or not tensor.numel() or not _is_inexact(tensor.dtype):
        return 0.0
    return float(_finite(tensor).abs().max()) * _rounding(tensor.dtype)


def _finite(tensor: Tensor) -> Tensor:
    """Return a copy with zeros for NaNs and infinities, in a type that has every kernel, unlike complex32 or fp8."""
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64).nan_to_num(0, 0, 0)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _first_difference(planned: Planned, wholes: list[Tensor], sizes: Sizes) -> str:
    """Run the plan again, comparing every value with the unsharded graph's. Returns a diagnosis for the error."""
    graph, mesh = planned.spec.task.graph, planned.plan.mesh
    plain, *noisy = (_run_whole(planned.spec.task, wholes, sizes, seed) for seed in (0, 1, 2))
    wrong: set[Value] = set()

    def compare(node: Node, tensors: list[dict[Value, Tensor]]) -> None:
        for local in node.values:
            for value, layout in planned.program.origins.get(local, ()):
                groups = {rank: group for group in rank_groups(mesh, layout.pending) for rank in group}
                # Add up the terms of a partial sum.
                shards = [reduce(torch.add, (tensors[o][local] for o in groups[rank])) for rank in range(mesh.size)]
                allowed = _rounding_of(plain[value]) + _spread(plain[value], *(run[value] for run in noisy))
                whole = assemble(dict(enumerate(shards)), *at((value.shape, Placement(mesh, layout)), sizes))
                whole = whole.to(value.dtype)
                if _difference(whole, plain[value]) > allowed:
                    wrong.add(value)

    with suppress(MismatchError):
        _run_sharded(planned, wholes, sizes, partial(simulate, observe=compare))
    for node in graph.nodes:
        if not wrong.isdisjoint(node.values):
            return (
                f"The first operator that differs when sharded is {node}. If it has a rule from sw.rule, try that "
                f"with sw.testing.check_rule.\n{quoted_line(node.source)}"
            )
    return (
        "No operator differs when sharded, so the traced graph itself does not do what eager does. Look for code that "
        "depends on torch.compiler.is_compiling(), or for a custom operator whose fake kernel or schema is wrong."
    )
