"""The calls that are given to `.export`: which arguments the package will hold, and which it will be passed."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from shardwise.comm import adopt
from shardwise.errors import CaptureError
from shardwise.frontend.call import signatures_of
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.io.package.arguments import STATE_OBJECTS, FunctionParameters, describe, is_tensor
from shardwise.runtime.arguments.parts import Part
from shardwise.trees import KeyPath, map_tree

_STATE_DEPTH = 3  # How far into an argument a module or optimizer is looked for.


class Example:
    """One call that a package is exported for.

    `leading` are the first arguments, which the package holds whatever they are: a method's `self`. With
    `makes_contiguous`, the tensors are made contiguous, so that no trace depends on their strides.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        leading: tuple[Any, ...],
        args: Iterable[Any],
        kwargs: dict[str, Any],
        makes_contiguous: bool = False,
    ):
        self._function = function
        self._leading = leading
        self._makes_contiguous = makes_contiguous
        self.floats: dict[int, float] = {}  # Copies of the float arguments, by id. The id shows which one a trace uses.
        self._tensor_ids: set[int] = set()
        make_distinct = partial(map_tree, change=self._make_distinct, is_branch=_is_passed_container)
        self.args = (*leading, *map(make_distinct, args))
        self.kwargs = {name: make_distinct(value) for name, value in kwargs.items()}
        signature = _signature_for(function, self.args, self.kwargs)

        def is_passed(value: object) -> bool:
            return not any(value is first for first in leading) and not _is_held(value)

        passed: dict[str, Any] = {}
        held = set()
        for name, value in signature.bind(*self.args, **self.kwargs).arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                if items := tuple(filter(is_passed, value)):
                    passed[name] = items
            elif kind is inspect.Parameter.VAR_KEYWORD:
                passed[name] = {key: item for key, item in value.items() if is_passed(item)}
            elif is_passed(value):
                passed[name] = value
            else:
                held.add(name)
        self.parameters = FunctionParameters.of([p for name, p in signature.parameters.items() if name not in held])
        self.leaves = self.parameters.leaves_of(passed)
        self._check_leaves()

    def map_arguments(self, change: Callable[[Any], Any]) -> "Example":
        """Return an example of the same function, with `change` applied to each leaf of the arguments."""
        mapped = partial(map_tree, change=lambda _, value: change(value), is_branch=_is_passed_container)
        args = [mapped(value) for value in self.args[len(self._leading) :]]
        kwargs = {name: mapped(value) for name, value in self.kwargs.items()}
        return Example(self._function, self._leading, args, kwargs, self._makes_contiguous)

    def _make_distinct(self, _: KeyPath, value: object) -> Any:
        """Give a float or a tensor an identity of its own. Where the example passes one twice, calls may pass two."""
        if type(value) is float:
            value = value * 1.0  # A new object with the same value.
            self.floats[id(value)] = value
        elif is_tensor(value):
            if self._makes_contiguous and type(value) is torch.Tensor and not value.is_contiguous():
                if value.is_leaf:
                    return _copy_tensor(value.detach().contiguous().requires_grad_(value.requires_grad))
                return _copy_tensor(value.contiguous())
            if id(value) in self._tensor_ids:
                return _copy_tensor(value)
            self._tensor_ids.add(id(value))
        return value

    def _check_leaves(self) -> None:
        """Raise for an argument that a loaded program could not match with the argument of a later call."""
        paths: dict[int, str] = {}
        for path, value in self.leaves.values.items():
            if is_tensor(value) and paths.setdefault(id(value), path) != path:
                reason = f"{paths[id(value)]} and {path} are one tensor. Pass a clone as one of them."
            elif isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
                reason = f"{path} has a gradient already. Set its .grad to None."
            elif isinstance(value, STATE_OBJECTS) or _is_known_by_address(value):
                reason = (
                    f"{path} is a {type(value).__name__}, which a loaded program could not recognise. Pass tensors, "
                    "numbers and strings, and pass modules and optimizers as arguments of their own."
                )
            else:
                continue
            raise CaptureError(f"cannot export the step: {reason}")


def _is_known_by_address(value: object) -> bool:
    """Whether a leaf's description has its address, as the default `repr` does. That differs in another process."""
    return not isinstance(value, str) and " at 0x" in describe(value)


def _signature_for(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> inspect.Signature:
    """Return the signature by which a trace names these arguments: that inside any decorators, if it fits them."""
    (inner, _), (outer, _) = signatures_of(function.forward if isinstance(function, torch.nn.Module) else function)
    try:
        inner.bind(*args, **kwargs)
    except TypeError:
        return outer
    return inner


def _is_passed_container(value: object) -> bool:
    """Whether it is a mapping, list or tuple that a loaded program will be passed."""
    is_container = isinstance(value, MutableMapping) or type(value) in (list, tuple) or hasattr(value, "_make")
    return is_container and not _is_held(value)


def _is_held(value: object) -> bool:
    """Whether the package holds this argument: it is callable, or it is or contains a module or an optimizer."""
    return (callable(value) and not is_tensor(value)) or _contains_state(value, _STATE_DEPTH)


def _contains_state(value: object, depth: int) -> bool:
    if isinstance(value, STATE_OBJECTS):
        return True
    if depth == 0 or is_tensor(value) or callable(value):
        return False
    items = list(attributes_of(value).values())
    if isinstance(value, Mapping):
        items += value.values()
    elif isinstance(value, (list, tuple)):
        items += value
    return any(_contains_state(item, depth - 1) for item in items)


def _copy_tensor(tensor: Any) -> Any:
    """Return another argument of the same kind. One that is in flight is copied without its values."""
    if type(tensor) is Part:
        return copy.copy(tensor)
    if not isinstance(tensor, torch.Tensor):
        return adopt(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    if tensor.is_leaf:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.clone()
