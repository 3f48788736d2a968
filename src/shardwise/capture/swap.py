"""Putting substitutes wherever a survey found a tensor or a live number, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwise._torch.tracing import tensor_hooks
from shardwise.capture.holders import restore
from shardwise.capture.survey import Survey
from shardwise.capture.walk import TensorLike, join

Contents = list[dict[Any, Any]]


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
        return value

    @contextmanager
    def in_place(self) -> Iterator[Contents]:
        """Yields the holders' contents with the substitutes. Afterwards they hold exactly what they held before."""
        holders = self._survey.holders
        real = [dict(holder.items()) for _, holder in holders]
        try:
            for index, ((name, holder), contents) in enumerate(zip(holders, real, strict=True)):
                is_argument = index < len(self._survey.call.holders)
                for key, value in contents.items():
                    substitute = self.substitute(value, join(name, key) if is_argument else None)
                    if substitute is not value:
                        holder[key] = substitute
            yield [dict(holder.items()) for _, holder in holders]
        finally:
            for (_, holder), contents in zip(holders, real, strict=True):
                restore(holder, contents)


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
