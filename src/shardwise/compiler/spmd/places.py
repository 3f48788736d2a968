"""Where a patch writes, as one index for each dimension of its input. The indices broadcast against each other."""

from typing import Any

import torch

from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.patches import VIEW_OF, Patch

aten = torch.ops.aten

_ADDING = (aten.index_add.default, aten.scatter_add.default)


class Places(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[object, Value] = {}

    def of(self, patch: Patch) -> tuple[list[Value], Value, bool] | None:
        """The arguments of `ops.patch` after the first."""
        root, last = patch.nodes[0].values[0], patch.nodes[-1]
        self.source, self._device = last.source, root.device
        starts, steps, own = [0] * root.ndim, [1] * root.ndim, list(range(root.ndim))
        for node in (node for node in patch.nodes if node.op in VIEW_OF):
            dim, start, *rest = node.args[2:]
            start = start + node.args[0].shape[dim] if type(start) is int and start < 0 else start
            starts[own[dim]] += steps[own[dim]] * start
            if node.op is aten.select_scatter.default:
                del own[dim]
            else:
                steps[own[dim]] *= rest[1]
        shape, indices, values = self._region(last)
        if values.ndim > len(shape) or values.dtype != root.dtype:
            return None
        by_dim, full = dict(zip(own, indices, strict=True)), shape
        count, tensors = root.ndim, [index for index in indices if isinstance(index, Value)]
        # Last dimensions that are written whole need no index.
        while count - 1 not in patch.dims and by_dim[count - 1] == len(shape) - 1:
            if shape[-1] != root.shape[count - 1] or any(index.shape[len(shape) - 1] != 1 for index in tensors):
                break
            count, shape = count - 1, shape[:-1]
        places = [self._place(by_dim.get(dim), starts[dim], steps[dim], shape) for dim in range(count)]
        values = self.reshape(values, [1] * (len(full) - values.ndim) + list(values.shape))
        if values.shape != tuple(full):
            values = self.emit(aten.expand.default, values.type.reshaped(full), values, list(full))
        return places, values, last.op in _ADDING or (last.op is aten.index_put.default and any(last.args[3:]))

    def _region(self, node: Node) -> tuple[list[int], list[Value | int], Value]:
        """The written region's shape; for each dimension of the view, an index or the region's own; the values."""
        if node.op in VIEW_OF:
            return list(node.args[1].shape), list(range(node.args[1].ndim)), node.args[1]
        tensor = node.args[0]
        if node.op in (aten.scatter.src, aten.scatter_add.default):
            _, along, index, values = node.args
            for dim, size in enumerate(index.shape):
                if values.shape[dim] != size:
                    cut = values.type.reshaped([*values.shape[:dim], size, *values.shape[dim + 1 :]])
                    values = self.emit(aten.slice.Tensor, cut, values, dim, 0, size, 1)
            dims = range(tensor.ndim)
            return list(index.shape), [index if dim == along % tensor.ndim else dim for dim in dims], values
        is_put = node.op is aten.index_put.default
        given = node.args[1] if is_put else [None] * (node.args[1] % tensor.ndim) + [node.args[2]]
        used = {
            dim: index if is_put else self.reshape(index, [index.numel()]) for dim, index in enumerate(given) if index
        }
        width = max(index.ndim for index in used.values())
        padded = [[1] * (width - index.ndim) + list(index.shape) for index in used.values()]
        picked = [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True)]
        at = min(used) if max(used) - min(used) < len(used) else 0  # Indices that stand apart move to the front.
        rest = [dim for dim in range(tensor.ndim) if dim not in used]
        found: dict[int, Value | int] = {dim: place + width * (place >= at) for place, dim in enumerate(rest)}
        for (dim, index), sizes in zip(used.items(), padded, strict=True):
            found[dim] = self.reshape(
                self._wrapped(index, tensor.shape[dim]), [1] * at + sizes + [1] * (len(rest) - at)
            )
        shape = [tensor.shape[dim] for dim in rest]
        return (
            shape[:at] + picked + shape[at:],
            [found[dim] for dim in range(tensor.ndim)],
            node.args[2 if is_put else 3],
        )

    def _wrapped(self, index: Value, size: int) -> Value:
        return self._once(aten.remainder.Scalar, index.type, index, size)

    def _place(self, index: Value | int | None, start: int, step: int, shape: list[int]) -> Value:
        if isinstance(index, Value):
            found = self.reshape(index, index.shape[: len(shape)])
        else:
            length = 1 if index is None else shape[index]
            vector = TensorType((length,), torch.int64, self._device)
            found = self._once(aten.arange.default, vector, length, dtype=vector.dtype, device=vector.device)
            found = self.reshape(found, [length if dim == index else 1 for dim in range(len(shape))])
        found = found if step == 1 else self._once(aten.mul.Tensor, found.type, found, step)
        return found if start == 0 else self._once(aten.add.Tensor, found.type, found, start)

    def _once(self, op: Any, result: TensorType, *args: object, **kwargs: object) -> Value:
        if (key := (op, result, args)) not in self._made:
            self._made[key] = self.emit(op, result, *args, **kwargs)
        return self._made[key]
