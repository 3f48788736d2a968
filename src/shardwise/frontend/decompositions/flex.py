"""Tracing a call of `flex_attention`: its two functions become text, for the operator in ir/kernels/flex.py."""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._torch.tracing import TorchDispatchMode, outside_tracing, schema_of
from shardwise.ir.call_text import encoded
from shardwise.ir.kernels.flex import FlexAttention
from shardwise.ir.recorder import Untraceable
from shardwise.trees import instances_in, map_leaves

aten = torch.ops.aten

_SET_BY_TORCH = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")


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
    tables, (*block_size, mask_mod) = block_mask[2:10], block_mask[-3:]
    if kernel_options.get("OUTPUT_MAX") or any(extra is not None for extra in block_mask[10:-3]):
        raise Untraceable("it asks flex_attention for the largest scores, or gives it an order for its gradients.")
    captured: list[Tensor] = []
    with outside_tracing(), query.fake_mode:  # type: ignore[attr-defined]
        score = torch.empty((), dtype=torch.promote_types(query.dtype, torch.float32), device=query.device)
        places = [torch.empty((), dtype=torch.int32, device=query.device) for _ in range(4)]
    recorded = _Recording([score, *places], captured).of(score_mod), _Recording(places, captured).of(mask_mod)
    blocks = [table for table in tables if table is not None]
    numbers = iter(range(len(blocks)))
    settings = {
        "score_mod": recorded[0].description(),
        "mask_mod": recorded[1].description(),
        "blocks": [None if table is None else next(numbers) for table in tables],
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


class _Recording(TorchDispatchMode):
    """Notes the operators that depend on a function's arguments. Any others go into the step's graph as usual."""

    def __init__(self, arguments: list[Tensor], captured: list[Tensor]) -> None:
        super().__init__()
        self._arguments, self._captured = arguments, captured
        self._calls: list[tuple[Any, Any, Tensor]] = []  # Each operator, its arguments and its result.
        self._own = set(map(id, arguments))
        self._result: Tensor

    def of(self, function: Callable[..., Tensor]) -> "_Recording":
        with _IndexingByTensors(), self:
            self._result = function(*self._arguments)
        if not isinstance(self._result, Tensor) or self._result.ndim:
            raise Untraceable("a score_mod or mask_mod of flex_attention must give a tensor with no dimensions.")
        self._capture([self._result])
        return self

    def description(self) -> dict[str, Any]:
        """Once both functions have been recorded, since they share the captured tensors."""
        inputs = [*self._arguments, *self._captured]
        places = {id(x): place for place, x in enumerate([*inputs, *(result for *_, result in self._calls)])}
        calls = [(str(op), encoded(arguments, lambda x: places[id(x)])) for op, arguments, _ in self._calls]
        return {"inputs": len(inputs), "calls": calls, "result": places[id(self._result)]}

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tensors = instances_in((args, kwargs or {}), Tensor)
        if op is torch.ops.prim.device.default or self._own.isdisjoint(map(id, tensors)):
            return op(*args, **(kwargs or {}))
        if schema_of(op).returns != ("Tensor",) or schema_of(op).is_mutating:
            raise Untraceable(f"a score_mod or mask_mod of flex_attention calls {op}, which is not element-wise.")
        fake_mode = self._arguments[0].fake_mode  # type: ignore[attr-defined]
        with outside_tracing(), fake_mode:
            blanks = map_leaves((args, kwargs or {}), Tensor, _blank)
            result = op(*blanks[0], **blanks[1])
        self._capture(tensors)
        self._calls.append((op, (args, kwargs or {}), result))
        self._own.add(id(result))
        return result

    def _capture(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._own and not any(tensor is known for known in self._captured):
                self._captured.append(tensor)


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


class _IndexingByTensors(TorchFunctionMode):
    """Torch would read an index that has no dimensions as a Python int."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any(isinstance(index, Tensor) for index in indices):
            return function(*args)
        if not all(isinstance(index, (Tensor, int)) for index in indices):
            raise Untraceable("a score_mod or mask_mod of flex_attention takes a slice. Index every dimension.")
        return aten.index.Tensor(table, [torch.as_tensor(index, device=table.device) for index in indices])
