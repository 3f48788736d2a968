"""Rules and rewrites for operators that work element by element, that fill a tensor, or that check values.

A kernel that raised on one rank's data would leave the other ranks waiting. So operators that can fail on their values
are rewritten to count their faults with `require`, which fails the step on all ranks together.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import decomposition_of
from shardwise.compiler.rules.rule import Rule, aligned, equation, letters, rewrite, rule
from shardwise.ir import ops
from shardwise.ir.checked import CHECKED_DIVISIONS
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten

# Torch tags most pointwise operators, but not these.
_UNTAGGED = named_overloads(
    "_to_copy _conj_physical floor_divide masked_fill complex polar hardswish hardswish_backward hardsigmoid_backward "
    "hardtanh_backward leaky_relu_backward elu_backward softplus_backward mish_backward softshrink_backward "
    "hardshrink_backward rsub __and__ __or__ __xor__"
)
_DIVISIONS = named_overloads("div floor_divide remainder fmod")
_SUMS = {aten.add.Tensor, aten.sub.Tensor}
_SCALINGS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}


def general_rule(node: Node) -> Rule | None:
    """Return the rule for an operator that has no registered one: the broadcasting rule if it is pointwise, or None."""
    if not node.values or not (torch.Tag.pointwise in node.op.tags or node.op in _UNTAGGED):
        return None
    result = node.values[0]
    term = letters(result.ndim)
    is_integer_division = node.op in _DIVISIONS and not result.dtype.is_floating_point
    return Rule(
        equation([aligned(term, operand.ndim) for operand in node.operands], [term] * len(node.values)),
        linear=all(operand.dtype == result.dtype != torch.bool for operand in node.operands) and _is_linear(node),
        fill=1 if is_integer_division else None,  # A zero in the divisor's padding would trap.
    )


def _is_linear(node: Node) -> bool:
    """Whether a partial sum may pass through a pointwise node."""
    # Scaling by a tensor is left out: it may be infinite, and terms of mixed sign would then add up to NaN.
    if node.op in _SCALINGS:
        return isinstance(node.args[1], (int, float)) and 0 < abs(node.args[1]) < torch.inf
    return node.op is aten.neg.default or (node.op in _SUMS and len(node.operands) == 2)


@rule(ops.check)
def _check(faults: Value, *_: object) -> Rule:
    """The count of faults may be a partial sum, since every rank's count is gathered anyway."""
    return Rule("->", linear=True)


@rule(ops.read)
def _read(numbers: Value) -> Rule:
    return Rule("_->")


def require(holds: Tensor, error: type[Exception], message: str) -> None:
    """Make the step fail, before it changes any state, unless all of `holds` is true."""
    ops.check((~holds).sum(), error.__name__, message)


@rewrite(aten._assert_async)
def _assert(condition: Tensor, message: str = "an assertion on a tensor failed") -> None:
    require(condition.bool(), RuntimeError, message)


@rewrite(aten._linalg_check_errors)
def _check_linalg(info: Tensor, name: str, **_: object) -> None:
    require(info == 0, torch.linalg.LinAlgError, f"{name}: a matrix is singular, or not positive definite")


@rewrite(aten.binary_cross_entropy.default)
def _checked_binary_cross_entropy(probabilities: Tensor, target: Tensor, *options: Any) -> Any:
    for name, tensor in (("input", probabilities), ("target", target)):
        require((tensor >= 0) & (tensor <= 1), RuntimeError, f"all elements of {name} should be between 0 and 1")
    return decomposition_of(aten.binary_cross_entropy.default)(probabilities, target, *options)  # type: ignore[misc]


def _register_divisor_check(op: Any) -> None:
    """Rewrite an integer division to check its divisor. Otherwise one rank would raise or trap, and the rest wait."""

    @rewrite(op)
    def checked(dividend: Any, divisor: Any, **options: Any) -> Any:
        if not isinstance(divisor, Tensor) or op(dividend, divisor, **options).is_floating_point():
            return NotImplemented
        require(divisor != 0, RuntimeError, "an integer is divided by zero")
        return op(dividend, divisor.masked_fill(divisor == 0, 1), **options)


for _op in CHECKED_DIVISIONS:
    _register_divisor_check(_op)


@rewrite(aten._assert_tensor_metadata)
def _known_at_trace(*_: object, **__: Any) -> None:
    """Drop the assertion, since tracing has already checked it."""
    return None


@rewrite(aten.clone.default, aten.lift_fresh_copy.default)
def _copy(tensor: Tensor, **_: object) -> Tensor:
    """A graph's values are never changed in place and have no strides, so a copy is the value itself."""
    return tensor


@rewrite(aten._to_copy.default)
def _convert(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor:
    return tensor.to(device or tensor.device, dtype or tensor.dtype)


@rewrite(torch.ops.prims.convert_element_type.default)
def _convert_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


@rewrite(aten.fill.Tensor)
def _fill_from_tensor(tensor: Tensor, value: Tensor) -> Tensor:
    return value.to(tensor.device, tensor.dtype).expand(tensor.shape)


@rewrite(aten.copy.default)
def _copy_from(tensor: Tensor, source: Tensor, *_: object) -> Tensor:
    return _fill_from_tensor(tensor, source)


@rule(aten.full.default)
def _full(shape: list[int], value: Any, **_: object) -> Rule:
    full = aten.full.default  # Choosing among the overloads would fix a symbolic size, in torch 2.11.
    return Rule(f"->{letters(len(shape))}", local=lambda shard, _, *args, **kwargs: full(shard.shape, *args, **kwargs))
