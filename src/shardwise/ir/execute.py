"""Running a graph's nodes on real tensors, which have strides although its values do not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from shardwise._torch.symbols import always_holds
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import FIXED, Sizes, at
from shardwise.trees import leaves, map_leaves

aten = torch.ops.aten

ATTENTION_KERNELS = [
    getattr(aten, f"_scaled_dot_product_{kernel}{direction}").default
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
]
_ANY_STRIDES = frozenset(
    [
        *("mm", "bmm", "sum", "amax", "amin", "cat", "_to_copy", "gather", "index", "embedding", "constant_pad_nd"),
        *("slice_scatter", "select_scatter", "convolution", "convolution_backward"),
        *("fold", "grouped_mm", "grouped_outer", "attend_rows", "attend_rows_backward"),
    ]
)
_ROW_ALIGNMENT = 16  # GPU attention kernels want each row of a mask to start at a multiple of this.


@cache
def kernel(op: Any) -> Callable[..., Any]:
    """The operator, behind whatever copies it needs to accept any strides. Some misread them silently."""
    if not isinstance(op, OpOverload):
        return op
    if op is ops.patch:
        return aten.index_put_.default
    schema = schema_of(op)
    prepare: Callable[[torch.Tensor], torch.Tensor]
    if op in ATTENTION_KERNELS:
        return _attention_kernel(op)
    if op is aten._scaled_mm.default:
        return _float8_product
    if op in (aten.view_as_complex.default, aten.view.dtype):
        prepare = _fresh
    elif schema.is_view or schema.name in _ANY_STRIDES or torch.Tag.pointwise in op.tags:
        return op
    else:
        prepare = torch.Tensor.contiguous

    def run(*args: object, **kwargs: object) -> Any:
        args, kwargs = map_leaves((args, kwargs), torch.Tensor, prepare)
        return op(*args, **kwargs)

    return run


def _attention_kernel(op: OpOverload) -> Callable[..., Any]:
    """The GPU's backward kernels take some operands to be laid out as their forward left them, and do not check."""
    schema = schema_of(op)
    names, special = [parameter.name for parameter in schema.parameters], dict[str, Callable[..., torch.Tensor]]()
    if "for_cpu" not in schema.name:
        special = {"logsumexp": torch.Tensor.contiguous} | ({"out": _by_position} if "efficient" in schema.name else {})
    if "cudnn" in schema.name and "backward" in schema.name:
        # Torch keeps one plan for each layout of the query, and that plan has the strides of an earlier call's `out`.
        special |= dict.fromkeys(("grad_out", "query", "out"), _by_position)

    def prepared(name: str, given: object) -> object:
        return special.get(name, _dense_rows)(given) if isinstance(given, torch.Tensor) else given

    def run(*args: object, **kwargs: object) -> Any:
        return op(*map(prepared, names, args), **{name: prepared(name, given) for name, given in kwargs.items()})

    return run


def _float8_product(a: torch.Tensor, b: torch.Tensor, *args: object, **kwargs: object) -> Any:
    """The kernel wants its second matrix by columns."""
    args, kwargs = map_leaves((args, kwargs), torch.Tensor, torch.Tensor.contiguous)
    return aten._scaled_mm.default(a.contiguous(), b.T.contiguous().T, *args, **kwargs)


def _by_position(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim not in (2, 4):
        return tensor
    if tensor.device.type != "cpu" and tensor.ndim == 4 and not all(map(_is_aligned, tensor.stride()[:-1])):
        width = tensor.shape[-1]
        return torch.constant_pad_nd(tensor, (0, -width % _ROW_ALIGNMENT)).contiguous()[..., :width]
    return tensor if tensor.stride(-1) == 1 else _fresh(tensor)


def _is_aligned(stride: int) -> bool:
    return always_holds(stride % 8 == 0)


def run_node(node: Node, tensors: dict[Value, Any], sizes: Sizes = FIXED, run: Any = None) -> None:
    args, kwargs = at(node.arguments(tensors.__getitem__), sizes)
    store_results(node, (run or kernel(node.op))(*args, **kwargs), tensors)


def store_results(node: Node, returned: object, tensors: dict[Value, Any]) -> None:
    for value, tensor in zip(node.results, leaves(returned), strict=False):
        if value is not None:
            tensors[value] = tensor


def memory_owner(value: Value) -> Value:
    """The value whose memory this one may share."""
    while value.node is not None and shares_memory(value.node):
        value = value.node.operands[0]
    return value


def shares_memory(node: Node) -> bool:
    """Whether its result lies in its first operand."""
    return node.op is ops.patch or (isinstance(node.op, OpOverload) and schema_of(node.op).is_view)


def last_uses(graph: Graph) -> dict[Node, list[Value]]:
    """For each node, the values that nothing needs after it."""
    seen = {*graph.outputs, *graph.writes.values(), *graph.writes}
    dying: dict[Node, list[Value]] = {}
    for node in reversed(graph.nodes):
        dying[node] = [value for value in dict.fromkeys(node.operands + node.values) if value not in seen]
        seen.update(dying[node])
    return dying


@contextmanager
def plain_operators() -> Iterator[None]:
    """Autograd and autocast did their work during the trace."""
    had_grad, autocasting = torch.is_grad_enabled(), list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    try:
        torch.set_grad_enabled(False)
        for kind in autocasting:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind in autocasting:
            torch.set_autocast_enabled(kind, True)
        torch.set_grad_enabled(had_grad)
