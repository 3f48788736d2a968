"""Joining a GPU's updates into kernels that each take a list of tensors. Launching one for each would take longer."""

from collections.abc import Iterator

import torch

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.spmd.program import Update
from shardwise.ir.graph import Graph, Node, TensorType, Value

_MOST_TENSORS = 32  # A kernel's arguments are limited, and lists of equal sizes share their code.
_MOST_ELEMENTS = 2**26  # Without fusion, each temporary is this large.
_UNARY = {"neg", "abs", "sqrt", "rsqrt", "reciprocal", "sign"}
_TAKE_A_TENSOR = {"add", "mul", "div"}
_BINARY = {*_TAKE_A_TENSOR, "sub", "pow", "maximum", "minimum"}


def in_lists(updates: list[Update], border: list[Value]) -> list[Update]:
    """`border` has the values that the operands' places stand for. The CPU's updates stay as they are."""
    alike: dict[tuple[object, ...], list[Update]] = {}
    for update in updates:
        kernel = update.kernel
        if not update.takes_any_length and _size(update, border):
            shared = [at for value, at in zip(kernel.inputs, update.operands, strict=True) if _is_shared(value, kernel)]
            alike.setdefault((kernel.fingerprint, kernel.device, *shared), []).append(update)
    joined = [_joined(chunk, border) for members in alike.values() for chunk in _chunks(members, border)]
    return [update for update in updates if update.takes_any_length] + joined


def _size(update: Update, border: list[Value]) -> int:
    return border[update.operands[update.kernel.written_inputs()[0]]].numel()


def _is_shared(value: Value, kernel: Graph) -> bool:
    """As a learning rate is."""
    return not value.ndim and any(other.ndim for other in kernel.inputs)


def _chunks(updates: list[Update], border: list[Value]) -> Iterator[list[Update]]:
    chunk, elements = list[Update](), 0
    for update in sorted(updates, key=lambda update: -_size(update, border)):
        if chunk and (len(chunk) == _MOST_TENSORS or elements + _size(update, border) > _MOST_ELEMENTS):
            yield chunk
            chunk, elements = [], 0
        chunk.append(update)
        elements += _size(update, border)
    yield chunk


def _joined(updates: list[Update], border: list[Value]) -> Update:
    single, kernel, operands = updates[0].kernel, Graph(), list[int]()
    sizes = [_size(update, border) for update in updates]
    lists: dict[Value, list[Value]] = {}  # For each value of a single update, every member's.
    for index, value in sorted(enumerate(single.inputs), key=lambda entry: _is_shared(entry[1], single)):
        count = 1 if _is_shared(value, single) else len(updates)
        own = [Value(value.type.reshaped([size] * value.ndim)) for size in sizes[:count]]
        lists[value] = own * (len(updates) // count)
        kernel.inputs += own
        operands += [update.operands[index] for update in updates[:count]]
    for node in single.nodes:
        types = [node.values[0].type.reshaped([size]) for size in sizes]
        if form := _list_form(node):
            args = [(lists[x] if x.ndim else lists[x][0]) if isinstance(x, Value) else x for x in form[1]]
            made = [Node(form[0], args, {}, types)]
        else:
            made = [_for_member(node, lists, member, [type]) for member, type in enumerate(types)]
        kernel.nodes += made
        lists[node.values[0]] = [value for each in made for value in each.values]
    kernel.writes = {old: new for x, y in single.writes.items() for old, new in zip(lists[x], lists[y], strict=True)}
    return Update(kernel, operands)


def _for_member(node: Node, lists: dict[Value, list[Value]], member: int, types: list[TensorType]) -> Node:
    return Node(node.op, *node.arguments(lambda value: lists[value][member]), types)


def _list_form(node: Node) -> tuple[OpOverload, tuple[object, ...]] | None:
    """The `foreach` operator that does the same, and the node's arguments in its order."""
    name, args = schema_of(node.op).name, node.args
    if name in ("add", "mul") and not args[0].ndim:
        args = args[::-1]
    is_plain = not node.kwargs and all(operand.dtype == node.values[0].dtype for operand in node.operands)
    if not (is_plain and isinstance(args[0], Value) and args[0].ndim and name in (_BINARY if args[1:] else _UNARY)):
        return None
    other = args[-1]
    overload = "Scalar" if not isinstance(other, Value) else "List" if other.ndim else "Tensor"
    if len(args) > 2 or (overload == "Tensor" and name not in _TAKE_A_TENSOR):
        return None
    return getattr(getattr(torch.ops.aten, f"_foreach_{name}"), overload if args[1:] else "default"), args
