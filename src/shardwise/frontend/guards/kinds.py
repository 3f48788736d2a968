"""The kinds of values that a signature tells apart, and the forms in which it guards them."""

import abc
import argparse
import array
import collections
import ctypes
import functools
import hashlib
import mmap
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise.source import is_user_file

# Longer lists and dicts are data sets and vocabularies. Only a trace that reads one guards its items.
MAX_ITEMS = 20_000

# Immutable types that are guarded by their value. Floats are not among them, since they may be traced scalars.
PLAIN = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, type(...)}

# Classes of Python and torch whose instances are walked attribute by attribute, like those of the user's classes.
TRANSPARENT_CLASSES: tuple[type, ...] = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)

_C_DATA: Any = ctypes.c_int.__base__  # The base of all of ctypes' numbers.
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview, mmap.mmap, ctypes.Array, _C_DATA)
# Containers that are not walked item by item. They are guarded by a `Digest`.
DIGESTED: tuple[Any, ...] = (set, frozenset, collections.deque, *_BUFFERS)


class TensorLike(abc.ABC):  # noqa: B024
    """Base of the objects that stand for a tensor among a step's arguments."""


class EagerOnly:
    """Base of the modules that no trace may reach. The error is the module's name, followed by `refusal`."""

    refusal: str


class Identity:
    """A guard that is equal only for the same object. It keeps that alive, so that the address is not reused."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.held is self.held

    def __repr__(self) -> str:
        return f"{type(self.held).__name__} at {id(self.held):#x}"


class Digest(NamedTuple):
    """A hashable summary of a container that can change in place, such as a set or a NumPy array."""

    form: object  # Its length, or an array's shape and dtype.
    contents: Any  # A hash of its bytes, or its members. For one that is too long, only its `Identity`.


def digest(value: Any) -> Digest:
    """Summarise what a container holds now. Two digests differ if it has changed in between."""
    if isinstance(value, _BUFFERS):
        data = np.asarray(value)
        return Digest((data.shape, data.dtype.str), hashlib.blake2b(data.tobytes()).digest())
    if isinstance(value, (set, frozenset)) and len(value) <= MAX_ITEMS:
        return Digest(len(value), frozenset(value))
    if isinstance(value, collections.deque) and len(value) <= MAX_ITEMS:
        return Digest(len(value), tuple(map(Identity, value.copy())))
    return Digest(len(value), Identity(value))


def join(name: str, key: object) -> str:
    """Return the dotted name of an attribute or item, such as `model.weight` or `batch.0`."""
    return f"{name}.{key}" if name else str(key)


def grad_dtype_of(tensor: torch.Tensor) -> torch.dtype | None:
    """Return the dtype of a tensor's gradient. Only leaves can set their own, and only in recent versions of torch."""
    return getattr(tensor, "grad_dtype", tensor.dtype) if tensor.is_leaf else tensor.dtype


def why_untraceable(tensor: Any) -> str | None:
    """Return why a fake tensor cannot represent this one, or None if it can. The text follows the tensor's name."""
    kind = type(tensor)
    if not issubclass(kind, torch.Tensor):
        return None
    if torch.nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module and has no shape yet. Call the model once first."
    if reason := vars(kind).get("why_untraceable"):
        return str(reason)
    if not _is_traceable_class(kind):
        return f"is a {kind.__name__}, a subclass of tensor that may change what operators do. Pass a plain one."
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is a sparse, nested or quantised tensor. Pass a dense one."
    return None


@functools.cache
def _is_traceable_class(kind: Any) -> bool:
    """Whether a tensor class is ours or torch.distributed's, or overrides no more than `nn.Parameter` does."""
    if kind is torch.Tensor or kind.__module__.startswith(("shardwise.", "torch.distributed.")):
        return True
    hooks = "__torch_function__", "__torch_dispatch__"
    return all(getattr(kind, hook) == getattr(torch.nn.Parameter, hook) for hook in hooks)


def referent_of(proxy: Any) -> object:
    """Return what a `weakref.proxy` stands for, or None if that is gone."""
    try:
        return proxy.__getattribute__.__self__
    except (ReferenceError, AttributeError):
        return None


def is_nearby(scope: dict[str, Any], home_package: str) -> bool:
    """Whether these are the globals of a script, or of a module in the same package as the compiled function."""
    if "__file__" not in scope and scope.get("__name__") in sys.builtin_module_names:
        return False
    if not is_user_file(scope.get("__file__") or ""):
        return False
    package = scope.get("__package__")
    return not package or package.partition(".")[0] == home_package


def is_users_class(kind: type) -> bool:
    """Whether a class is defined outside torch, shardwise and Python's own library."""
    return is_user_file(_file_of(kind))


@functools.cache
def _file_of(kind: object) -> str:
    """Return where a class was defined. Notebooks have no file, and count as the user's; built-in modules do not."""
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "__main__":
        return "<notebook>"
    return getattr(module, "__file__", None) or "<frozen >"
