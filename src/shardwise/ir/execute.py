"""Running one of a graph's nodes on real tensors, and finding which values share memory. `interpret.py` runs many.

A graph's values have no strides, so an operator may get its operands in any layout in memory. `kernel` adds the copies
that some operators then need.
"""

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
# The operators, besides views and element-wise ones, that are right for operands with any strides.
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
    """Return the operator, wrapped in whatever copies it needs to accept any strides. Some misread them silently."""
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
        prepare = _contiguous_copy
    elif schema.is_view or schema.name in _ANY_STRIDES or torch.Tag.pointwise in op.tags:
        return op
    else:
        prepare = torch.Tensor.contiguous

    def run(*args: object, **kwargs: object) -> Any:
        args, kwargs = map_leaves((args, kwargs), torch.Tensor, prepare)
        return op(*args, **kwargs)

    return run


def _attention_kernel(op: OpOverload) -> Callable[..., Any]:
    """Wrap a fused attention kernel, so that each operand has the layout in memory that the kernel assumes.

    The GPU's backward kernels take some operands to be laid out as their forward left them, and do not check.
    """
    schema = schema_of(op)
    names = [parameter.name for parameter in schema.parameters]
    special: dict[str, Callable[..., torch.Tensor]] = {}
    if "for_cpu" not in schema.name:
        special["logsumexp"] = torch.Tensor.contiguous
    if "efficient" in schema.name:
        special["out"] = _positions_before_heads
    if "cudnn" in schema.name and "backward" in schema.name:
        # Torch keeps one plan for each layout of the query, and that plan has the strides of an earlier call's `out`.
        special |= dict.fromkeys(("grad_out", "query", "out"), _positions_before_heads)

    def prepare(name: str, given: object) -> object:
        return special.get(name, _with_dense_rows)(given) if isinstance(given, torch.Tensor) else given

    def run(*args: object, **kwargs: object) -> Any:
        return op(*map(prepare, names, args), **{name: prepare(name, given) for name, given in kwargs.items()})

    return run


def _float8_product(a: torch.Tensor, b: torch.Tensor, *args: object, **kwargs: object) -> Any:
    """Call `_scaled_mm`, which needs its second matrix in column-major order."""
    args, kwargs = map_leaves((args, kwargs), torch.Tensor, torch.Tensor.contiguous)
    return aten._scaled_mm.default(a.contiguous(), b.T.contiguous().T, *args, **kwargs)


def _positions_before_heads(heads: torch.Tensor) -> torch.Tensor:
    """Lay out a [batch, heads, positions, features] tensor so that the heads of one position are adjacent in memory."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Give an operand of attention a last stride of 1 and, on a GPU, rows that start at aligned addresses."""
    if tensor.ndim not in (2, 4):
        return tensor
    if tensor.device.type != "cpu" and tensor.ndim == 4 and not all(map(_is_aligned, tensor.stride()[:-1])):
        width = tensor.shape[-1]
        return torch.constant_pad_nd(tensor, (0, -width % _ROW_ALIGNMENT)).contiguous()[..., :width]
    return tensor if tensor.stride(-1) == 1 else _contiguous_copy(tensor)


def _is_aligned(stride: int) -> bool:
    return always_holds(stride % 8 == 0)


def run_node(
    node: Node, tensors: dict[Value, Any], sizes: Sizes = FIXED, run: Callable[..., Any] | None = None
) -> None:
    """Run a node on its operands in `tensors`, and add its results there. `run` replaces the node's operator."""
    args, kwargs = at(node.arguments(tensors.__getitem__), sizes)
    store_results(node, (run or kernel(node.op))(*args, **kwargs), tensors)


def store_results(node: Node, returned: object, tensors: dict[Value, Any]) -> None:
    """Put what a node's operator has returned in `tensors`, under the node's results."""
    for value, tensor in zip(node.results, leaves(returned), strict=False):
        if value is not None:
            tensors[value] = tensor


def memory_owner(value: Value) -> Value:
    """The value whose memory this one may share, through any views and patches. It may be the value itself."""
    while value.node is not None and shares_memory(value.node):
        value = value.node.operands[0]
    return value


def shares_memory(node: Node) -> bool:
    """Whether the node's result lies in its first operand's memory."""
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
    """Turn off autograd and autocast for a block that runs a graph. Both did their work during the trace."""
    had_grad = torch.is_grad_enabled()
    autocasting = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    try:
        torch.set_grad_enabled(False)
        for kind in autocasting:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind in autocasting:
            torch.set_autocast_enabled(kind, True)
        torch.set_grad_enabled(had_grad)
