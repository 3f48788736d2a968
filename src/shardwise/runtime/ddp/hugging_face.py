"""Support for transformers' models inside a wrapped module. Nothing here imports that library unless it is in use."""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from shardwise._torch.modules import forward_hooks, is_being_recorded
from shardwise.frontend.call import runs_uncompiled
from shardwise.runtime.fallback.calls import calls_going_to
from shardwise.tensor.gather import is_gathered
from shardwise.tensor.ledger import ledger

_GRADIENT_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"

_owners = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[HuggingFaceModels]"]()


class HuggingFaceModels:
    """Takes over `generate` for the transformers models within one wrapped module, and tidies their hooks."""

    def __init__(self, module: nn.Module, replica: Any) -> None:
        self._replica, self._thread = replica, threading.local()
        self._generating: dict[nn.Module, Callable[..., Any]] = {}
        self._embeddings: list[nn.Module] = []
        library = sys.modules.get("transformers.generation.utils")
        if library is not None:
            self._embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
            for layer in module.modules():
                if isinstance(layer, library.GenerationMixin):
                    _owners[layer] = weakref.ref(self)
                    _take_over_generate(library.GenerationMixin)

    @property
    def is_generating(self) -> bool:
        """Whether this thread is inside `generate`."""
        return getattr(self._thread, "is_generating", False)

    def drop_repeated_hooks(self) -> None:
        """Remove all but the first of transformers' hooks that make an embedding's output require a gradient.

        It adds one whenever checkpointing is switched on, which TRL does at every step. Only the first has any effect,
        but each would need a new trace.
        """
        for hooks in map(forward_hooks, self._embeddings):
            repeated = [key for key, hook in hooks.items() if getattr(hook, "__qualname__", "") == _GRADIENT_HOOK]
            for key in repeated[1:]:
                del hooks[key]

    def generate(self, original: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run one call of `generate` on a model of the wrapped module. `original` is the library's function."""
        from shardwise.runtime.ddp.generating import Generating

        is_plain = self.is_generating or runs_uncompiled() or is_being_recorded() or is_gathered(model)
        if is_plain or self._replica.traffic.job is not ledger.job:
            return original(model, *args, **kwargs)
        if model not in self._generating:
            self._generating[model] = Generating(model, self._replica)
        self.drop_repeated_hooks()
        self._thread.is_generating = True
        try:
            with calls_going_to(None):
                return self._generating[model](original, args, kwargs)
        finally:
            self._thread.is_generating = False


@cache
def _take_over_generate(mixin: Any) -> None:
    """Replace `generate` on transformers' mixin, once. The replacement leaves models that are not wrapped alone.

    Libraries call `generate` on the unwrapped model, so only its class can tell us of the call.
    """
    original = mixin.generate

    @wraps(original)
    def generate(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        owner = _owners[self]() if self in _owners else None
        return original(self, *args, **kwargs) if owner is None else owner.generate(original, self, args, kwargs)

    mixin.generate = generate
