"""Putting substitutes wherever a survey found a tensor or a live number, for a while."""

import functools
import io
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from shardwise._torch.tracing import outside_tracing, tensor_hooks
from shardwise.capture.holders import Holder, TensorAttributes, restore
from shardwise.capture.live import Live
from shardwise.capture.survey import Survey
from shardwise.capture.walk import TensorLike, is_own_class, join
from shardwise.graph.ir import leaves
from shardwise.graph.recorder import Untraceable

Contents = list[dict[Any, Any]]

_ADVANCING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_CACHED = type(functools.cache(abs))


class Swap:
    """`tensor` gives a tensor's substitute, and `number` that of the live number of a name."""

    def __init__(self, survey: Survey, tensor: Callable[[Any], Any], number: Callable[[str], Any]) -> None:
        self._survey, self._tensor, self._number = survey, tensor, number

    def substitute(self, value: Any, name: str | None = None) -> Any:
        if isinstance(value, (torch.Tensor, TensorLike)):
            return self._tensor(value)
        if type(value) is float and name in self._survey.call.numbers:
            return self._number(name)
        if isinstance(value, tuple):
            items = [self.substitute(item, name and join(name, index)) for index, item in enumerate(value)]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(type(value), "_make", type(value))(items)
        if isinstance(value, (set, frozenset)) and any(map(torch.is_tensor, value)):
            return frozenset(map(self.substitute, value))
        if isinstance(value, _ADVANCING) and not isinstance(value, io.IOBase) and not is_own_class(type(value)):
            return _Withheld(name or type(value).__name__)
        if type(value) is _CACHED:
            return _filled_for_real(value)
        return value

    @contextmanager
    def in_place(self) -> Iterator[Contents]:
        """Yields the holders' contents with the substitutes. Afterwards they hold exactly what they held before."""
        holders = self._survey.holders
        with ExitStack() as undo:
            for index, (name, holder) in enumerate(holders):
                if isinstance(holder, TensorAttributes):
                    undo.enter_context(holder.lent_to(self._tensor(holder.tensor)))
                undo.callback(restore, holder, contents := dict(holder.items()))
                is_argument = index < len(self._survey.call.holders)
                if any(map(torch.is_tensor, contents)):
                    undo.enter_context(self._with_other_keys(name, holder, contents))
                    continue
                for key, value in contents.items():
                    substitute = self.substitute(value, join(name, key) if is_argument else None)
                    if substitute is not value:
                        holder[key] = substitute
            yield [dict(holder.items()) for _, holder in holders]

    @contextmanager
    def _with_other_keys(self, name: str, holder: Holder, contents: dict[Any, Any]) -> Iterator[None]:
        """A dict that is keyed by tensors, such as a moving average for each parameter."""
        swapped = {self.substitute(key): self.substitute(value) for key, value in contents.items()}
        holder.clear()
        holder.update(swapped)
        try:
            yield
            if list(map(id, leaves(list(holder.items())))) != list(map(id, leaves(list(swapped.items())))):
                raise Untraceable(f"it assigns to {name}, whose keys are tensors. Change its values in place instead.")
        finally:
            holder.clear()


def _filled_for_real(cached: Any) -> Callable[..., Any]:
    """A function under `functools.cache`, which must not be left holding a trace's tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, (torch.Tensor, torch.nn.Module, Live)) for leaf in leaves((args, kwargs))):
            return cached.__wrapped__(*args, **kwargs)
        with outside_tracing():
            return cached(*args, **kwargs)

    return call


class _Withheld:
    """Stands in for an iterator or a generator of random numbers, which would advance only while it is traced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __next__(self) -> Any:
        raise Untraceable(
            f"it draws from {self._name}, which would happen only once. Draw outside, and pass the result in."
        )

    __iter__ = __next__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return next(self)


@contextmanager
def lent_attributes(owner: Any, lent: dict[str, Any]) -> Iterator[None]:
    attributes = vars(owner)
    real = {key: attributes[key] for key in lent if key in attributes}
    attributes.update(lent)
    try:
        yield
    finally:
        for key in lent.keys() - real.keys():
            del attributes[key]
        attributes.update(real)


def copy_hooks(original: torch.Tensor, substitute: torch.Tensor) -> None:
    """Those of a tensor with a history are left: they run when backward continues into it."""
    before, after = tensor_hooks(original) if original.is_leaf and original.requires_grad else (None, None)
    for hook in (before or {}).values():
        substitute.register_hook(hook)
    for hook in (after or {}).values():
        substitute.register_post_accumulate_grad_hook(hook)
