"""Tracing a call of `flex_attention`, as the operator in ir/kernels/flex.py.

That operator cannot take Python functions. So `score_mod` and `mask_mod` are each run on 0-d fake tensors, and the
operators that they call are written down as JSON. The tensors that they close over become further operands.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._torch.tracing import TorchDispatchMode, outside_tracing, schema_of
from shardwise.ir.call_text import encode_arguments
from shardwise.ir.kernels.flex import FlexAttention
from shardwise.ir.recorder import Untraceable
from shardwise.trees import instances_in, map_leaves

aten = torch.ops.aten

_SET_BY_TORCH = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")  # Kernel options that torch adds by itself.


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the arguments of torch's higher-order operator, and gives its results."""
    # `block_mask` is `BlockMask.as_tuple()`: two lengths, eight tables of blocks, and at its end these three.
    tables = block_mask[2:10]
    *block_size, mask_mod = block_mask[-3:]
    if kernel_options.get("OUTPUT_MAX") or any(extra is not None for extra in block_mask[10:-3]):
        raise Untraceable("it asks flex_attention for the largest scores, or gives it an order for its gradients.")
    captured: list[Tensor] = []
    with outside_tracing(), query.fake_mode:  # type: ignore[attr-defined]
        score = torch.empty((), dtype=torch.promote_types(query.dtype, torch.float32), device=query.device)
        # The batch index, the head, and the positions of the query and of the key.
        indices = [torch.empty((), dtype=torch.int32, device=query.device) for _ in range(4)]
    score_recorder = _ModRecorder([score, *indices], captured)
    score_recorder.record(score_mod)
    mask_recorder = _ModRecorder(indices, captured)
    mask_recorder.record(mask_mod)
    blocks = [table for table in tables if table is not None]
    block_indices = iter(range(len(blocks)))
    settings = {
        "score_mod": score_recorder.description(),
        "mask_mod": mask_recorder.description(),
        "blocks": [None if table is None else next(block_indices) for table in tables],
        "block_size": list(map(int, block_size)),
        "scale": float(scale),
        "kernel_options": {name: option for name, option in kernel_options.items() if name not in _SET_BY_TORCH},
    }
    rows, heads = (torch.arange(size, dtype=torch.int32, device=query.device) for size in query.shape[:2])
    key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    out, logsumexp = FlexAttention.apply(json.dumps(settings), blocks, query, key, value, rows, heads, *captured)
    if kernel_options.get("BACKEND") != "FLASH":  # The caller takes the logarithm to have base 2.
        logsumexp = logsumexp / math.log(2)
    return out, logsumexp, logsumexp.new_empty(0)


class _ModRecorder(TorchDispatchMode):
    """Records the operators of a `score_mod` or a `mask_mod` that depend on its `arguments`.

    Any others go into the step's graph as usual. The outside tensors that recorded ones take are added to `captured`.
    """

    def __init__(self, arguments: list[Tensor], captured: list[Tensor]) -> None:
        super().__init__()
        self._arguments = arguments
        self._captured = captured
        self._calls: list[tuple[Any, Any, Tensor]] = []  # Each operator, its arguments and its result.
        self._own = set(map(id, arguments))  # The ids of the arguments, and of the tensors computed from them.
        self._result: Tensor

    def record(self, function: Callable[..., Tensor]) -> None:
        with _IndexingByTensors(), self:
            self._result = function(*self._arguments)
        if not isinstance(self._result, Tensor) or self._result.ndim:
            raise Untraceable("a score_mod or mask_mod of flex_attention must give a tensor with no dimensions.")
        self._capture([self._result])

    def description(self) -> dict[str, Any]:
        """Return the function as JSON. Record both functions first, since they share the captured tensors."""
        inputs = [*self._arguments, *self._captured]
        places = {id(x): place for place, x in enumerate([*inputs, *(result for *_, result in self._calls)])}
        calls = [(str(op), encode_arguments(arguments, lambda x: places[id(x)])) for op, arguments, _ in self._calls]
        return {"inputs": len(inputs), "calls": calls, "result": places[id(self._result)]}

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tensors = instances_in((args, kwargs or {}), Tensor)
        if op is torch.ops.prim.device.default or self._own.isdisjoint(map(id, tensors)):
            return op(*args, **(kwargs or {}))
        if schema_of(op).returns != ("Tensor",) or schema_of(op).is_mutating:
            raise Untraceable(f"a score_mod or mask_mod of flex_attention calls {op}, which is not element-wise.")
        fake_mode = self._arguments[0].fake_mode  # type: ignore[attr-defined]
        with outside_tracing(), fake_mode:
            blank_args, blank_kwargs = map_leaves((args, kwargs or {}), Tensor, _blank)
            result = op(*blank_args, **blank_kwargs)
        self._capture(tensors)
        self._calls.append((op, (args, kwargs or {}), result))
        self._own.add(id(result))
        return result

    def _capture(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._own and not any(tensor is known for known in self._captured):
                self._captured.append(tensor)


def _blank(tensor: Tensor) -> Tensor:
    """Make a tensor of the same type that has no link to the step's graph."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


class _IndexingByTensors(TorchFunctionMode):
    """Makes `table[index]` call `aten.index`. Torch would read a 0-d index as a Python int, which needs its data."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        table, indices = args
        if not isinstance(indices, tuple):
            indices = (indices,)
        if not any(isinstance(index, Tensor) for index in indices):
            return function(*args)
        if not all(isinstance(index, (Tensor, int)) for index in indices):
            raise Untraceable("a score_mod or mask_mod of flex_attention takes a slice. Index every dimension.")
        return aten.index.Tensor(table, [torch.as_tensor(index, device=table.device) for index in indices])
