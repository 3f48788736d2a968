"""Putting substitutes wherever a signature has a tensor or a live number, for a while."""

import array
import copy
import functools
import io
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np
import torch

from shardwise._torch.autograd import has_users_hooks
from shardwise._torch.tracing import outside_tracing, share_hooks
from shardwise.frontend.effects.mutations import Appending
from shardwise.frontend.guards.namespaces import Namespace, TensorAttributes, changed_keys, contents_of, restore
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.walk import Digest, TensorLike, digest, grad_dtype_of, join
from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite
from shardwise.source import is_user_file
from shardwise.trees import leaves, map_tree

Contents = list[dict[Any, Any]]

_ADVANCING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_RESIZABLE_BUFFERS = (bytearray, array.array)
CACHED_FUNCTION = type(functools.cache(abs))


class Swap:
    """`tensor` gives a tensor's substitute, and `number` that of the live number of a name."""

    def __init__(self, signature: Signature, tensor: Callable[[Any], Any], number: Callable[[str], Any]) -> None:
        self.on_append: Callable[[Any, Any], None] = lambda method, item: None
        self.appending: dict[int, Appending] = {}
        self._growing = signature.call.growing | signature.standing.walk.growing
        self._tensor_ids = set(map(id, signature.tensors.values()))
        self._signature, self._tensor, self._number = signature, tensor, number
        self.by_step: Callable[[Namespace, object], bool] = lambda namespace, key: True  # Only its changes are undone.
        self.changed_items_of: Callable[[object], bool] = lambda container: True
        self.left_alone: Container[int] = ()  # The ids of generators that the step may draw from.

    def substitute(self, value: object, name: str | None = None) -> Any:
        if type(value) in weakref.ProxyTypes:
            return value
        if is_composite(value):  # Its own attributes are a namespace.
            return value
        if isinstance(value, (torch.Tensor, TensorLike)):
            return self._tensor(value)
        if type(value) in (float, int) and name in self._signature.call.numbers:
            return self._number(name)
        if id(value) in self._growing:
            stand_in = Appending(self._growing[id(value)], value, lambda *call: self.on_append(*call))
            return self.appending.setdefault(id(value), stand_in)
        if type(value) is BuiltinMethodType and id(value.__self__) in self._growing:
            return getattr(self.substitute(value.__self__), value.__name__)
        if isinstance(value, tuple):
            return map_tree(
                value,
                lambda path, item: self.substitute(item, name and functools.reduce(join, path, name)),
                lambda item: isinstance(item, tuple),
                shares=True,
            )
        if isinstance(value, (set, frozenset)) and any(map(torch.is_tensor, value)):
            return frozenset(map(self.substitute, value))
        if type(value) is weakref.ref and id(value()) in self._tensor_ids:  # As a recurrent layer has to its weights.
            return weakref.ref(self._tensor(value()))
        if is_advancing(value) and id(value) not in self.left_alone:
            return _Withheld(name or type(value).__name__, value)
        if type(value) is CACHED_FUNCTION:
            return _filled_for_real(value)
        return value

    @contextmanager
    def in_place(self) -> Iterator[Contents]:
        """Yields the namespaces' contents with the substitutes. Afterwards only other threads' changes remain."""
        namespaces = self._signature.namespaces
        with ExitStack() as undo:
            for value, before in self._signature.call.volatile + self._signature.standing.walk.volatile:
                undo.callback(self._restore_items, Backup(value), before)
            for index, (name, namespace) in enumerate(namespaces):
                if isinstance(namespace, TensorAttributes):
                    undo.enter_context(namespace.lent_to(self._tensor(namespace.tensor)))
                contents = contents_of(namespace)
                if any(map(torch.is_tensor, contents)):
                    undo.enter_context(self._with_other_keys(name, namespace, contents))
                    continue
                undo.callback(self._restore, namespace, contents, swapped := dict(contents))
                is_argument = index < len(self._signature.call.namespaces)
                for key, value in contents.items():
                    own = self._signature.changing.get((id(namespace), key), join(name, key) if is_argument else None)
                    substitute = self.substitute(value, own)
                    if substitute is not value:
                        namespace[key] = swapped[key] = substitute
            yield [contents_of(namespace) for _, namespace in namespaces]

    def _restore_items(self, backup: "Backup", before: Digest) -> None:
        if digest(backup.value) != before and self.changed_items_of(backup.value):
            backup.restore()

    def _restore(self, namespace: Namespace, contents: dict[Any, Any], swapped: dict[Any, Any]) -> None:
        now = contents_of(namespace)
        kept = {key for key in changed_keys(swapped, now) if not self.by_step(namespace, key)}
        restore(namespace, contents, kept, now)

    @contextmanager
    def _with_other_keys(self, name: str, namespace: Namespace, contents: dict[Any, Any]) -> Iterator[None]:
        """A dict that is keyed by tensors, such as a moving average for each parameter."""
        swapped = {self.substitute(key): self.substitute(value) for key, value in contents.items()}
        namespace.clear()
        namespace.update(swapped)
        try:
            yield
            if list(map(id, leaves(list(namespace.items())))) != list(map(id, leaves(list(swapped.items())))):
                raise Untraceable(f"it assigns to {name}, whose keys are tensors. Change its values in place instead.")
        finally:
            namespace.clear()
            namespace.update(contents)


class Backup:
    """A copy of what a set, an array or another container holds, for undoing a change in place."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._items: Any
        if isinstance(value, (list, dict, set, frozenset, deque, *_RESIZABLE_BUFFERS)):
            self._items = copy.copy(value)
        else:
            self._items = np.array(value) if np.asarray(value).flags.writeable else None

    def restore(self) -> None:
        value, items = self.value, self._items
        if isinstance(value, (list, *_RESIZABLE_BUFFERS)):
            value[:] = items
        elif isinstance(value, (dict, set, deque)):
            value.clear()
            value.extend(items) if isinstance(value, deque) else value.update(items)
        elif isinstance(items, np.ndarray):
            np.asarray(value)[...] = items


def is_advancing(value: object) -> bool:
    """Whether it is an iterator or a generator of random numbers, whose place no signature can hold."""
    kind = type(value)
    if not issubclass(kind, _ADVANCING) or issubclass(kind, (io.IOBase, _Withheld, *weakref.ProxyTypes)):
        return False
    advance = getattr(kind, "__next__", None)  # One that is written in Python keeps its place in its attributes.
    return not (type(advance) is FunctionType and is_user_file(advance.__code__.co_filename))


def _filled_for_real(cached: Any) -> Callable[..., Any]:
    """A function under `functools.cache`, which must not be left holding a trace's tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, (torch.Tensor, torch.nn.Module, TracedScalar)) for leaf in leaves((args, kwargs))):
            return cached.__wrapped__(*args, **kwargs)
        with outside_tracing():
            return cached(*args, **kwargs)

    vars(call)["memoised"] = cached
    return call


class _Withheld:
    """Stands in for an iterator or a generator of random numbers, which would advance only while it is traced."""

    def __init__(self, name: str, real: object) -> None:
        self._name, self._real, self._thread = name, real, threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def _for_other_threads(self) -> Any:
        if threading.get_ident() == self._thread:
            raise Untraceable(
                f"it draws from {self._name}, which would happen only once. Draw outside, and pass the result in."
            )
        return self._real

    def __next__(self) -> Any:
        return next(self._for_other_threads())

    def __iter__(self) -> Any:
        return iter(self._for_other_threads())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._for_other_threads(), name)


@contextmanager
def lent_attributes(owner: object, lent: Mapping[str, object]) -> Iterator[None]:
    attributes = vars(owner)
    real = {key: attributes[key] for key in lent if key in attributes}
    attributes.update(lent)
    try:
        yield
    finally:
        for key in lent.keys() - real.keys():
            del attributes[key]
        attributes.update(real)


def copy_autograd_settings(original: torch.Tensor, substitute: torch.Tensor, with_hooks: bool = True) -> None:
    """The hooks of a tensor with a history are left: they run when backward continues into it."""
    if (dtype := grad_dtype_of(original)) != original.dtype:
        substitute.grad_dtype = dtype
    if with_hooks and original.is_leaf and has_users_hooks(original):
        share_hooks(original, substitute.requires_grad_())  # Even a frozen tensor's: the step may thaw it.
    substitute.requires_grad_(original.requires_grad)
