"""The calls that are given to `.export`: which arguments the package will hold, and which it will be passed."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from shardwise.comm import adopt
from shardwise.errors import CaptureError
from shardwise.frontend.call import signatures_of
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.io.package.arguments import STATE_OBJECTS, Parameters, describe, is_tensor
from shardwise.runtime.arguments.parts import Part
from shardwise.trees import KeyPath, map_tree

_STATE_DEPTH = 3  # How far into an argument a module or optimizer is looked for.


class Example:
    """One call. `leading` are arguments that the package holds whatever they are: a method's `self`.

    If it `is_dense`, its tensors are made contiguous, so that no trace depends on their strides.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        leading: tuple[Any, ...],
        args: Any,
        kwargs: dict[str, Any],
        is_dense: bool = False,
    ):
        self._made_from, self._is_dense = (function, leading), is_dense
        self.floats: dict[int, float] = {}  # Made here, so that each can be recognised in the trace by its id.
        self._tensors: set[int] = set()
        separated = partial(map_tree, change=self._separated, is_branch=_is_passed_container)
        self.args = (*leading, *map(separated, args))
        self.kwargs = {name: separated(value) for name, value in kwargs.items()}
        signature = _signature(function, self.args, self.kwargs)

        def is_passed(value: object) -> bool:
            return not any(value is first for first in leading) and not _is_held(value)

        passed: dict[str, Any] = {}
        held = set()
        for name, value in signature.bind(*self.args, **self.kwargs).arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                passed |= {name: rest} if (rest := tuple(filter(is_passed, value))) else {}
            elif kind is inspect.Parameter.VAR_KEYWORD:
                passed[name] = {key: item for key, item in value.items() if is_passed(item)}
            elif is_passed(value):
                passed[name] = value
            else:
                held.add(name)
        self.parameters = Parameters.of([p for name, p in signature.parameters.items() if name not in held])
        self.leaves = self.parameters.leaves_of(passed)
        self._refuse_unknowable()

    def mapped(self, change: Callable[[Any], Any]) -> "Example":
        function, leading = self._made_from
        mapped = partial(map_tree, change=lambda _, value: change(value), is_branch=_is_passed_container)
        args, kwargs = map(mapped, self.args[len(leading) :]), {name: mapped(x) for name, x in self.kwargs.items()}
        return Example(function, leading, args, kwargs, self._is_dense)

    def _separated(self, _: KeyPath, value: object) -> Any:
        """A tensor that is passed twice becomes two, since later calls may well pass two."""
        if type(value) is float:
            value = value * 1.0
            self.floats[id(value)] = value
        elif is_tensor(value):
            if self._is_dense and type(value) is torch.Tensor and not value.is_contiguous():
                return _twin(
                    value.detach().contiguous().requires_grad_(value.requires_grad)
                    if value.is_leaf
                    else value.contiguous()
                )
            if id(value) in self._tensors:
                return _twin(value)
            self._tensors.add(id(value))
        return value

    def _refuse_unknowable(self) -> None:
        paths: dict[int, str] = {}
        for path, value in self.leaves.values.items():
            if is_tensor(value) and paths.setdefault(id(value), path) != path:
                reason = f"{paths[id(value)]} and {path} are one tensor. Pass a clone as one of them."
            elif isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
                reason = f"{path} has a gradient already. Set its .grad to None."
            elif isinstance(value, STATE_OBJECTS) or (not isinstance(value, str) and " at 0x" in describe(value)):
                reason = (
                    f"{path} is a {type(value).__name__}, which a loaded program could not recognise. Pass tensors, "
                    "numbers and strings, and pass modules and optimizers as arguments of their own."
                )
            else:
                continue
            raise CaptureError(f"cannot export the step: {reason}")


def _signature(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> inspect.Signature:
    """The one by which a trace names these arguments."""
    (inner, _), (outer, _) = signatures_of(function.forward if isinstance(function, torch.nn.Module) else function)
    try:
        inner.bind(*args, **kwargs)
    except TypeError:
        return outer
    return inner


def _is_passed_container(value: object) -> bool:
    is_plain = isinstance(value, MutableMapping) or type(value) in (list, tuple) or hasattr(value, "_make")
    return is_plain and not _is_held(value)


def _is_held(value: object) -> bool:
    return (callable(value) and not is_tensor(value)) or _holds_state(value, _STATE_DEPTH)


def _holds_state(value: object, depth: int) -> bool:
    if isinstance(value, STATE_OBJECTS):
        return True
    if not depth or is_tensor(value) or callable(value):
        return False
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return any(_holds_state(item, depth - 1) for item in [*items, *attributes_of(value).values()])


def _twin(tensor: Any) -> Any:
    if type(tensor) is Part:
        return copy.copy(tensor)
    if not isinstance(tensor, torch.Tensor):
        return adopt(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.clone()
