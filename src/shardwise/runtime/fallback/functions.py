"""Compiling the large losses and attentions that untraceable Python calls as plain functions.

They belong to no module, so otherwise every rank would compute them on the whole batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._torch.autograd import has_saved_tensor_hooks, is_transformed
from shardwise._torch.modules import without_function_mode

_WORTH_COMPILING = (F.cross_entropy, F.scaled_dot_product_attention)
_SMALLEST_BYTES = 2**20  # A call whose first tensor is smaller is left to eager.


class FunctionModule(nn.Module):
    """Wraps one of torch's functions as a module, so that it is compiled like a layer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class LargeCalls(TorchFunctionMode):
    """A mode that passes each call that is worth compiling to `call`, as `call(function, *args, **kwargs)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call, self._is_on = call, False

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_on and function in _WORTH_COMPILING and _is_worth_compiling(function, args, kwargs):
            return self._call(function, *args, **kwargs)
        return function(*args, **kwargs)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Intercept calls in this block."""
        was_on, self._is_on = self._is_on, True
        try:
            with self:
                yield
        finally:
            self._is_on = was_on

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the mode for this block, as is needed around a call of a layer."""
        was_on, self._is_on = self._is_on, False
        try:
            with without_function_mode(self):
                yield
        finally:
            self._is_on = was_on


def _is_worth_compiling(function: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return False
    if function is F.scaled_dot_product_attention and kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
        return False
    # A checkpointed block runs again in backward, where no mode sees it, and must then save the same tensors.
    return tensors[0].nbytes >= _SMALLEST_BYTES and not has_saved_tensor_hooks() and not is_transformed()
