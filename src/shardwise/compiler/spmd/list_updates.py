"""Joining a GPU's updates into kernels that each take a list of tensors, as torch's `foreach` optimizers do.

An update is the element-wise work that writes one parameter and its optimizer state (see `updates.py`). Launching a
kernel for each would take longer than the work.
"""

from collections.abc import Iterator

import torch

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.spmd.program import Update
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.trees import map_leaves

_MOST_TENSORS = 32  # A kernel's arguments are limited, and lists of equal sizes share their code.
_MOST_ELEMENTS = 2**26  # Without fusion, each temporary is this large.
_UNARY = {"neg", "abs", "sqrt", "rsqrt", "reciprocal", "sign"}
_TAKE_A_TENSOR = {"add", "mul", "div"}
_BINARY = {*_TAKE_A_TENSOR, "sub", "pow", "maximum", "minimum"}


def join_updates(updates: list[Update], border: list[Value]) -> list[Update]:
    """Join the GPU's updates that do the same work. The CPU's stay as they are.

    `border` has the main graph's inputs followed by its outputs, which the updates' operands are indices into.
    """
    alike: dict[tuple[object, ...], list[Update]] = {}
    for update in updates:
        kernel = update.kernel
        if not update.takes_any_length and _length(update, border):
            shared = [at for value, at in zip(kernel.inputs, update.operands, strict=True) if _is_shared(value, kernel)]
            alike.setdefault((kernel.fingerprint, kernel.device, *shared), []).append(update)
    joined = [_join(chunk, border) for members in alike.values() for chunk in _chunks(members, border)]
    return [update for update in updates if update.takes_any_length] + joined


def _length(update: Update, border: list[Value]) -> int:
    """The number of elements in the tensor that the update writes."""
    return border[update.operands[update.kernel.written_inputs()[0]]].numel()


def _is_shared(value: Value, kernel: Graph) -> bool:
    """Whether the input is a scalar that all tensors of a list share, such as a learning rate."""
    return not value.ndim and any(other.ndim for other in kernel.inputs)


def _chunks(updates: list[Update], border: list[Value]) -> Iterator[list[Update]]:
    """Divide the updates, the largest first, into lists that are within the limits for one kernel."""
    chunk: list[Update] = []
    elements = 0
    for update in sorted(updates, key=lambda update: -_length(update, border)):
        if chunk and (len(chunk) == _MOST_TENSORS or elements + _length(update, border) > _MOST_ELEMENTS):
            yield chunk
            chunk, elements = [], 0
        chunk.append(update)
        elements += _length(update, border)
    yield chunk


def _join(updates: list[Update], border: list[Value]) -> Update:
    """Make one update that does the work of several, whose kernels are equal."""
    single = updates[0].kernel
    lengths = [_length(update, border) for update in updates]
    kernel = Graph()
    operands: list[int] = []
    lists: dict[Value, list[Value]] = {}  # For each value of a single update, that of every member.
    for index, value in sorted(enumerate(single.inputs), key=lambda entry: _is_shared(entry[1], single)):
        count = 1 if _is_shared(value, single) else len(updates)
        inputs = [Value(value.type.reshaped([length] if value.ndim else [])) for length in lengths[:count]]
        lists[value] = inputs * (len(updates) // count)
        kernel.inputs += inputs
        operands += [update.operands[index] for update in updates[:count]]

    def list_or_scalar(value: Value) -> list[Value] | Value:
        return lists[value] if value.ndim else lists[value][0]

    for node in single.nodes:
        types = [node.values[0].type.reshaped([length]) for length in lengths]
        if form := _foreach_form(node):
            op, args = form
            made = [Node(op, map_leaves(args, Value, list_or_scalar), {}, types)]
        else:
            made = [_for_member(node, lists, member, [type]) for member, type in enumerate(types)]
        kernel.nodes += made
        lists[node.values[0]] = [value for each in made for value in each.values]
    for target, value in single.writes.items():
        kernel.writes.update(zip(lists[target], lists[value], strict=True))
    return Update(kernel, operands)


def _for_member(node: Node, lists: dict[Value, list[Value]], member: int, types: list[TensorType]) -> Node:
    return Node(node.op, *node.arguments(lambda value: lists[value][member]), types)


def _foreach_form(node: Node) -> tuple[OpOverload, tuple[object, ...]] | None:
    """Find the `foreach` operator that does the node's work, and put the node's arguments in its order."""
    name, args = schema_of(node.op).name, node.args
    if name in ("add", "mul") and not args[0].ndim:  # The list must come first.
        args = args[::-1]
    is_plain = not node.kwargs and all(operand.dtype == node.values[0].dtype for operand in node.operands)
    if not (is_plain and isinstance(args[0], Value) and args[0].ndim):
        return None
    if len(args) == 1 and name in _UNARY:
        overload = "default"
    elif len(args) != 2 or name not in _BINARY:
        return None
    elif not isinstance(args[1], Value):
        overload = "Scalar"
    elif args[1].ndim:
        overload = "List"
    elif name in _TAKE_A_TENSOR:
        overload = "Tensor"
    else:
        return None
    return getattr(getattr(torch.ops.aten, f"_foreach_{name}"), overload), args
