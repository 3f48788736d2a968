"""Packs any value into a *payload*, a snapshot that can be sent to another process, and unpacks it there.

A payload is a pickle, with the snapshots of its tensors kept beside it so that large ones are not copied again. Each
Ref in the value becomes a numbered *slot*, which the receiver fills with that Ref's value.
"""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from torch import Tensor

from shardwise.comm.pickling import Pickler
from shardwise.remote.aliases import restore_one, share_storage, snapshot_all
from shardwise.remote.functions import fingerprint, is_pickled_by_name, is_unimportable
from shardwise.remote.tensors import LARGE_BYTES, is_dense, restore, snapshot

# A pickle and its tensors' snapshots. Simple values need no pickle: they have None, and then one part for each value.
Payload = tuple[Any, Sequence[Any]]

_NUMBERS = frozenset({type(None), bool, int, float})
_SIMPLE_LIMIT = 256  # Simple values are fewer than this, and simple strings are shorter.
_MAX_CACHED_FUNCTIONS = 1024
_function_pickles: dict[Any, bytes] = {}
# A class that the driver has sent by value comes back to it as a number. Unpickling it by value there would replace
# the original's methods with copies.
_sent_classes: dict[int, type] = {}  # On the driver.
_class_numbers: "WeakKeyDictionary[type, int]" = WeakKeyDictionary()  # On a worker.
_registering = threading.RLock()  # Guards cloudpickle's global registry of modules to pickle by value.
_loading = threading.local()  # During `unpack`, `parts` has the slots' values, the snapshots and the shared bytes.


class RefSlot:
    """The base class of `Ref`. An instance is not pickled: it stands for a value that the receiver supplies."""

    __slots__ = ()


class Packed:
    """Packs a tuple of values into a `payload` of about `nbytes` bytes.

    `slots` has the Refs that were found in the values, and `differentiable` the tensors that require grad.
    """

    __slots__ = ("differentiable", "nbytes", "payload", "slots")

    def __init__(self, values: tuple[Any, ...], *, from_driver: bool = False, to_driver: bool = False) -> None:
        self.slots: list[Any] = []
        self.differentiable: list[Tensor] = []
        self.nbytes = 0
        if _are_simple(values):
            self.payload: Payload = None, [self._pack_simple(value) for value in values]
            return
        file = io.BytesIO()
        packer = _Packer(file, from_driver, to_driver)
        packer.dump((values, packer.differentiable, packer.classes))  # The lists fill while the values are pickled.
        data = file.getvalue()
        self.slots, self.differentiable, self.nbytes = packer.slots, packer.differentiable, packer.nbytes + len(data)
        self.payload = data if len(data) < LARGE_BYTES else pickle.PickleBuffer(data), snapshot_all(packer.tensors)

    def _pack_simple(self, value: object) -> Any:
        """Return the part for a simple value: a tuple for a tensor, a list for a slot, and else the value itself."""
        if type(value) is Tensor:
            self.nbytes += value.nbytes
            return snapshot(value)
        if isinstance(value, RefSlot):
            self.slots.append(value)
            return [len(self.slots) - 1]
        return value


def _are_simple(values: tuple[Any, ...]) -> bool:
    """Return whether these are only a few numbers, short strings, Refs and plain tensors.

    Those need no pickler of their own, and most calls and results hold nothing else.
    """
    tensors = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            if value.requires_grad or value.__dict__ or not is_dense(value):
                return False
            tensors.append(value)
        elif not (kind in _NUMBERS or (kind is str and len(value) < _SIMPLE_LIMIT) or issubclass(kind, RefSlot)):
            return False
    return len(values) < _SIMPLE_LIMIT and (len(tensors) < 2 or not share_storage(tensors))


def unpack(payload: Payload, slots: Sequence[Any] = ()) -> tuple[Sequence[Any], Sequence[Tensor]]:
    """Return a payload's values, and the copies of `Packed.differentiable`. `slots` has the value of each Ref.

    The copies of leaves require grad. The others do not, until a link is attached to them.
    """
    data, parts = payload
    if data is None:
        values = []
        for part in parts:  # The reverse of `Packed._pack_simple`.
            if type(part) is tuple:
                values.append(restore(*part))
            elif type(part) is list:
                values.append(slots[part[0]])
            else:
                values.append(part)
        return values, ()
    outer = getattr(_loading, "parts", None)
    _loading.parts = slots, parts, {}
    try:
        values, differentiable, classes = pickle.loads(data)
    finally:
        _loading.parts = outer
    for kind, number in classes:
        _class_numbers[kind] = number
    return values, differentiable


def unpack_one(payload: Payload) -> Any:
    """Return the only value of a payload that has no slots."""
    return unpack(payload)[0][0]


def cached_pickle(function: Callable[..., Any]) -> bytes | None:
    """Return the function's pickle, for `cached_unpickle`. Return None if it refers to anything that can change."""
    if (key := fingerprint(function)) is None:
        return None
    if (data := _function_pickles.get(key)) is None:
        if len(_function_pickles) >= _MAX_CACHED_FUNCTIONS:
            _function_pickles.clear()
        data = _function_pickles[key] = bytes(Packed((function,), from_driver=True).payload[0])
    return data


@lru_cache(maxsize=_MAX_CACHED_FUNCTIONS)
def cached_unpickle(data: bytes) -> Any:
    return unpack_one((data, ()))


class _Packer(Pickler):
    """A pickler that takes tensors and Refs out of the pickle, and sends by value the code that cannot be imported."""

    def __init__(self, file: io.BytesIO, from_driver: bool, to_driver: bool) -> None:
        super().__init__(file, 5)
        self._from_driver, self._to_driver = from_driver, to_driver
        self.slots: list[RefSlot] = []
        self.tensors: list[Tensor] = []
        self.differentiable: list[Tensor] = []
        self.classes: list[tuple[type, int]] = []
        self.nbytes = 0

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and value.__module__ == __name__:
            return NotImplemented  # The loading functions below are pickled by name.
        if issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        if issubclass(kind, RefSlot):
            self.slots.append(value)
            return _load_slot, (len(self.slots) - 1,)
        if issubclass(kind, type):
            if self._from_driver and not is_pickled_by_name(value):
                _sent_classes[id(value)] = value
                self.classes.append((value, id(value)))
            elif (number := _class_numbers.get(value)) is not None:
                if self._to_driver:
                    return _load_sent_class, (number,)
                self.classes.append((value, number))
        elif kind not in (FunctionType, ModuleType):
            return super().reducer_override(value)
        module = value.__name__ if kind is ModuleType else value.__module__
        return self._reduce_by_value(value, module) if is_unimportable(module) else super().reducer_override(value)

    def _reduce_by_value(self, value: object, name: str) -> Any:
        """Pickle a function, class or module by value, by registering its module with cloudpickle for the moment."""
        with _registering:
            if name in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            module = ModuleType(name)  # The registry holds only names.
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor):
            self.differentiable.append(tensor)
        if not is_dense(tensor):  # Use torch's own pickle. Any dense tensors inside it come back to this method.
            return (tensor.detach() if tensor.grad_fn else tensor).__reduce_ex__(5)
        self.tensors.append(tensor)
        self.nbytes += tensor.nbytes
        is_trained = tensor.requires_grad and tensor.is_leaf
        attributes = dict(vars(tensor))
        if is_trained and self._to_driver:
            attributes["grad"] = tensor.grad
        is_parameter = type(tensor) is not Tensor
        arguments = len(self.tensors) - 1, is_parameter, is_trained
        return _load_tensor, arguments, attributes or None, None, None, _set_attributes


def _load_slot(index: int) -> Any:
    return _loading.parts[0][index]


def _load_tensor(index: int, is_parameter: bool, requires_grad: bool) -> Tensor:
    _, snapshots, restored = _loading.parts
    tensor = restore_one(snapshots, index, restored)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor.grad = attributes.pop("grad", None)
    vars(tensor).update(attributes)


def _load_sent_class(number: int) -> type:
    return _sent_classes[number]
