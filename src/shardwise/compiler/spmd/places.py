"""Turning a patch, a write to part of an input, into the arguments of one `index_put` on the whole input.

A patch may be nested slices and selects around a scatter or an indexed write. The result has one index tensor for each
of the input's leading dimensions. These broadcast against each other to the shape of the written region.
"""

from typing import NamedTuple

import torch

from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.patches import VIEW_OF, Patch

aten = torch.ops.aten

_ADDING = (aten.index_add.default, aten.scatter_add.default)


class _WrittenPart(NamedTuple):
    """What the innermost node of a patch writes, within the view that it writes to."""

    shape: list[int]
    indices: list[Value | int]  # For each dimension of the view: an index tensor, or the region's dimension that it is.
    values: Value


class PatchIndexer(Builder):
    """A builder that adds the nodes which compute patches' indices. Patches share any that are equal."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[object, Value] = {}

    def arguments_for(self, patch: Patch) -> tuple[list[Value], Value, bool] | None:
        """Return the indices, the values and whether they are added, for `ops.patch`. None if it cannot take them."""
        root, innermost = patch.nodes[0].values[0], patch.nodes[-1]
        self.source = innermost.source
        self._device = root.device
        starts, steps, view_dims = _compose_views(patch)
        region, indices, values = self._region(innermost)
        if values.ndim > len(region) or values.dtype != root.dtype:
            return None
        by_dim = dict(zip(view_dims, indices, strict=True))
        tensors = [index for index in indices if isinstance(index, Value)]

        # Last dimensions that are written whole need no index.
        count, shape = root.ndim, region
        while count - 1 not in patch.dims and by_dim[count - 1] == len(shape) - 1:
            if shape[-1] != root.shape[count - 1] or any(index.shape[len(shape) - 1] != 1 for index in tensors):
                break
            count, shape = count - 1, shape[:-1]
        root_indices = [self._root_index(by_dim.get(dim), starts[dim], steps[dim], shape) for dim in range(count)]

        values = self.reshape(values, [1] * (len(region) - values.ndim) + list(values.shape))
        values = self.expand(values, region)
        accumulates = innermost.op is aten.index_put.default and any(innermost.args[3:])
        return root_indices, values, innermost.op in _ADDING or accumulates

    def _region(self, node: Node) -> _WrittenPart:
        if node.op in VIEW_OF:
            values = node.args[1]
            return _WrittenPart(list(values.shape), list(range(values.ndim)), values)
        if node.op in (aten.scatter.src, aten.scatter_add.default):
            return self._scattered_region(node)
        return self._indexed_region(node)

    def _scattered_region(self, node: Node) -> _WrittenPart:
        tensor, along, index, values = node.args
        for dim, size in enumerate(index.shape):
            if values.shape[dim] != size:  # A scatter ignores the values beyond its index.
                cut = values.type.reshaped([*values.shape[:dim], size, *values.shape[dim + 1 :]])
                values = self.emit(aten.slice.Tensor, cut, values, dim, 0, size, 1)
        indices = [index if dim == along % tensor.ndim else dim for dim in range(tensor.ndim)]
        return _WrittenPart(list(index.shape), indices, values)

    def _indexed_region(self, node: Node) -> _WrittenPart:
        """For `index_put`, `index_copy` and `index_add`, by the rules of advanced indexing."""
        tensor = node.args[0]
        if node.op is aten.index_put.default:
            _, given, values, *_ = node.args
            indexed = {dim: index for dim, index in enumerate(given) if index is not None}
        else:
            _, along, index, values, *_ = node.args
            indexed = {along % tensor.ndim: self.reshape(index, [index.numel()])}

        # The indices broadcast against each other.
        width = max(index.ndim for index in indexed.values())
        padded = [[1] * (width - index.ndim) + list(index.shape) for index in indexed.values()]
        broadcast = [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True)]
        # Their dimensions take the place of the indexed ones if those are adjacent, and otherwise come first.
        are_adjacent = max(indexed) - min(indexed) < len(indexed)
        at = min(indexed) if are_adjacent else 0

        rest = [dim for dim in range(tensor.ndim) if dim not in indexed]
        by_dim: dict[int, Value | int] = {dim: n if n < at else n + width for n, dim in enumerate(rest)}
        for (dim, index), sizes in zip(indexed.items(), padded, strict=True):
            not_negative = self._emit_once(aten.remainder.Scalar, index.type, index, tensor.shape[dim])
            by_dim[dim] = self.reshape(not_negative, [1] * at + sizes + [1] * (len(rest) - at))
        shape = [tensor.shape[dim] for dim in rest]
        return _WrittenPart(shape[:at] + broadcast + shape[at:], [by_dim[dim] for dim in range(tensor.ndim)], values)

    def _root_index(self, index: Value | int | None, start: int, step: int, shape: list[int]) -> Value:
        """Make the index tensor for one dimension of the input, from its entry in `_WrittenPart.indices`.

        `index` is None if a select has dropped the dimension.
        """
        if isinstance(index, Value):
            found = self.reshape(index, index.shape[: len(shape)])
        else:
            length = 1 if index is None else shape[index]
            vector = TensorType((length,), torch.int64, self._device)
            found = self._emit_once(aten.arange.default, vector, length, dtype=vector.dtype, device=vector.device)
            found = self.reshape(found, [length if dim == index else 1 for dim in range(len(shape))])
        if step != 1:
            found = self._emit_once(aten.mul.Tensor, found.type, found, step)
        if start != 0:
            found = self._emit_once(aten.add.Tensor, found.type, found, start)
        return found

    def _emit_once(self, op: object, result: TensorType, *args: object, **kwargs: object) -> Value:
        key = op, result, args
        if key not in self._made:
            self._made[key] = self.emit(op, result, *args, **kwargs)
        return self._made[key]


def _compose_views(patch: Patch) -> tuple[list[int], list[int], list[int]]:
    """Compose a patch's slices and selects into one view of the input.

    Returns a start and a step for each dimension of the input, and those of its dimensions that the view still has.
    """
    ndim = patch.nodes[0].values[0].ndim
    starts, steps, view_dims = [0] * ndim, [1] * ndim, list(range(ndim))
    for node in patch.nodes:
        if node.op not in VIEW_OF:
            continue
        dim, start, *end_and_step = node.args[2:]
        if type(start) is int and start < 0:
            start += node.args[0].shape[dim]
        starts[view_dims[dim]] += steps[view_dims[dim]] * start
        if node.op is aten.select_scatter.default:
            del view_dims[dim]
        else:
            steps[view_dims[dim]] *= end_and_step[1]
    return starts, steps, view_dims
