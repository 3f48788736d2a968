"""Swapping a call's tensors and numbers for substitutes, inside the user's own objects, and swapping them back.

A trace swaps in fake tensors and traced scalars. The runtime swaps in copies, to run a step's Python again without
changing the real state. A *namespace* is anything with entries that a step could assign to, such as an object's
`__dict__` or a list. The signature lists those that a call can reach.
"""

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
from shardwise.frontend.effects.mutations import AppendOnlyProxy
from shardwise.frontend.guards.kinds import Digest, TensorLike, digest, grad_dtype_of, join
from shardwise.frontend.guards.namespaces import Namespace, TensorAttributes, changed_keys, contents_of, restore
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite
from shardwise.source import is_user_file
from shardwise.trees import leaves, map_tree

Contents = list[dict[Any, Any]]  # A copy of each of a signature's namespaces.

_ADVANCING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_RESIZABLE_BUFFERS = (bytearray, array.array)
CACHED_FUNCTION = type(functools.cache(abs))  # The class of the functions that `functools.lru_cache` makes.


class Swap:
    """Puts substitutes in a signature's namespaces for a while, and then undoes that and the step's own changes.

    Args:
        tensor: Gives the substitute for a tensor.
        number: Gives the substitute for one of the signature's numbers, from its name.
    """

    def __init__(self, signature: Signature, tensor: Callable[[Any], Any], number: Callable[[str], Any]) -> None:
        self._signature = signature
        self._tensor = tensor
        self._number = number
        self._growing = signature.call.growing | signature.persistent.walk.growing
        self._tensor_ids = set(map(id, signature.tensors.values()))
        self.appending: dict[
            int, AppendOnlyProxy
        ] = {}  # The substitutes for lists that are only appended to, by their ids.

        # The caller may replace the rest. This one is told of each append to such a list.
        self.on_append: Callable[[Any, Any], None] = lambda method, item: None
        # These say whether the step, and not another thread, has changed an entry or a container. Only that is undone.
        self.by_step: Callable[[Namespace, object], bool] = lambda namespace, key: True
        self.changed_items_of: Callable[[object], bool] = lambda container: True
        self.left_alone: Container[int] = ()  # The ids of generators that the step may draw from.

    def substitute(self, value: object, name: str | None = None) -> Any:
        """Return what the step is to see in place of `value`, which is often itself. `name` is the signature's."""
        if type(value) in weakref.ProxyTypes:
            return value
        if is_composite(value):  # The tensors in this subclass are swapped through its own namespace.
            return value
        if isinstance(value, (torch.Tensor, TensorLike)):
            return self._tensor(value)
        if type(value) in (float, int) and name in self._signature.call.numbers:
            return self._number(name)
        if id(value) in self._growing:
            appending = AppendOnlyProxy(self._growing[id(value)], value, lambda *call: self.on_append(*call))
            return self.appending.setdefault(id(value), appending)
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
        if is_stateful_iterator(value) and id(value) not in self.left_alone:
            return _WithheldIterator(name or type(value).__name__, value)
        if type(value) is CACHED_FUNCTION:
            return _without_caching_fakes(value)
        return value

    @contextmanager
    def in_place(self) -> Iterator[Contents]:
        """Keep the substitutes in place for a `with` block, and yield the namespaces' contents with them.

        Afterwards, only the changes that other threads have made remain.
        """
        namespaces = self._signature.namespaces
        with ExitStack() as undo:
            for value, before in self._signature.call.volatile + self._signature.persistent.walk.volatile:
                undo.callback(self._restore_items, Backup(value), before)
            for index, (name, namespace) in enumerate(namespaces):
                if isinstance(namespace, TensorAttributes):
                    undo.enter_context(namespace.lent_to(self._tensor(namespace.tensor)))
                contents = contents_of(namespace)
                if any(map(torch.is_tensor, contents)):
                    undo.enter_context(self._with_substituted_keys(name, namespace, contents))
                    continue
                swapped = dict(contents)
                undo.callback(self._restore, namespace, contents, swapped)
                is_argument = index < len(self._signature.call.namespaces)
                for key, value in contents.items():
                    # Only an argument, or an entry that steps are known to change, can hold traced scalars.
                    argument_name = join(name, key) if is_argument else None
                    entry_name = self._signature.changing.get((id(namespace), key), argument_name)
                    substitute = self.substitute(value, entry_name)
                    if substitute is not value:
                        namespace[key] = swapped[key] = substitute
            yield [contents_of(namespace) for _, namespace in namespaces]

    def _restore_items(self, backup: "Backup", before: Digest) -> None:
        if digest(backup.value) != before and self.changed_items_of(backup.value):
            backup.restore()

    def _restore(self, namespace: Namespace, contents: dict[Any, Any], swapped: dict[Any, Any]) -> None:
        """Put back the original `contents`, except in the entries that another thread has changed since the swap."""
        now = contents_of(namespace)
        kept = {key for key in changed_keys(swapped, now) if not self.by_step(namespace, key)}
        restore(namespace, contents, kept, now)

    @contextmanager
    def _with_substituted_keys(self, name: str, namespace: Namespace, contents: dict[Any, Any]) -> Iterator[None]:
        """Swap a dict whose keys are tensors, such as one with a moving average for each parameter."""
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
        elif isinstance(value, deque):
            value.clear()
            value.extend(items)
        elif isinstance(value, (dict, set)):
            value.clear()
            value.update(items)
        elif isinstance(items, np.ndarray):
            np.asarray(value)[...] = items


def is_stateful_iterator(value: object) -> bool:
    """Whether it is an iterator or a generator of random numbers, whose position no signature can record."""
    kind = type(value)
    if not issubclass(kind, _ADVANCING) or issubclass(kind, (io.IOBase, _WithheldIterator, *weakref.ProxyTypes)):
        return False
    # The user's own iterator class keeps its position in attributes, which a signature does record.
    advance = getattr(kind, "__next__", None)
    return not (type(advance) is FunctionType and is_user_file(advance.__code__.co_filename))


def _without_caching_fakes(cached: Any) -> Callable[..., Any]:
    """Wrap a function under `functools.cache`, so that its cache is not left holding a trace's fake tensors.

    A call with tensors, modules or traced scalars bypasses the cache. Any other runs outside the trace, for real.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, (torch.Tensor, torch.nn.Module, TracedScalar)) for leaf in leaves((args, kwargs))):
            return cached.__wrapped__(*args, **kwargs)
        with outside_tracing():
            return cached(*args, **kwargs)

    vars(call)["memoised"] = cached
    return call


class _WithheldIterator:
    """Takes the place of an iterator or a generator of random numbers, and raises if the step uses it.

    The real one would advance once, during the trace, and not at every call. Other threads can still use it.
    """

    def __init__(self, name: str, real: object) -> None:
        self._name = name
        self._real = real
        self._thread = threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def _for_other_threads(self) -> Any:
        """Return the real object, or raise in the thread that runs the step."""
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
def swapped_attributes(owner: object, lent: Mapping[str, object]) -> Iterator[None]:
    """Give an object the attributes `lent` for a `with` block. They go straight into its `__dict__`."""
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
    """Give a substitute the original's `requires_grad`, `grad_dtype` and, if that is a leaf, its hooks.

    The hooks of a tensor with a history are not copied, since they run when backward continues into the original.
    """
    if (dtype := grad_dtype_of(original)) != original.dtype:
        substitute.grad_dtype = dtype
    if with_hooks and original.is_leaf and has_users_hooks(original):
        share_hooks(original, substitute.requires_grad_())  # Even if it is frozen: the step may unfreeze it.
    substitute.requires_grad_(original.requires_grad)
