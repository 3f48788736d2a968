"""The inference fast paths of nn.MultiheadAttention, nn.TransformerEncoderLayer and nn.TransformerEncoder.

Each module leaves its fast path if a torch function mode is active, and the tracer is such a mode.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

from shardwise._torch.patching import replaced_attribute

FUSED_ATTENTION = torch._native_multi_head_attention
FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd

_CALL_FUSED_KERNELS = [
    inspect.unwrap(module.forward).__code__ for module in (nn.MultiheadAttention, nn.TransformerEncoderLayer)
]
_ENCODER_FORWARD: Any = inspect.unwrap(nn.TransformerEncoder.forward)

# A copy, which stays torch's own while `replacing_encoder_forward` is in effect.
torch_encoder_forward = FunctionType(
    _ENCODER_FORWARD.__code__,
    _ENCODER_FORWARD.__globals__,
    argdefs=_ENCODER_FORWARD.__defaults__,
    closure=_ENCODER_FORWARD.__closure__,
)


def is_only_mode(mode: object) -> bool:
    """Whether this thread has `mode` active, and would have no torch function mode without it."""
    stack = torch.overrides._get_current_function_mode_stack()
    return bool(stack) and all(active is mode for active in stack)


@contextmanager
def allowing_fused_kernels(mode: object) -> Iterator[None]:
    """Let the two modules that have a fused kernel choose it as they would without `mode`, which then gets the call."""
    original = torch.overrides.has_torch_function

    def has_torch_function(args: Any) -> bool:
        if sys._getframe(1).f_code in _CALL_FUSED_KERNELS and is_only_mode(mode):
            return False
        return original(args)

    with replaced_attribute(torch.overrides, "has_torch_function", has_torch_function):
        yield


def _redirected(self, src, mask=None, src_key_padding_mask=None, is_causal=None, *, replacement):  # type: ignore[no-untyped-def]
    """The code that `replacing_encoder_forward` gives to the encoder's forward."""
    return replacement(self, src, mask, src_key_padding_mask, is_causal)


@contextmanager
def replacing_encoder_forward(replacement: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Send every thread's calls of nn.TransformerEncoder.forward to `replacement`, with all arguments by position.

    The function gets other code, rather than the class another function, so that stored bound methods follow too.
    """
    if _ENCODER_FORWARD.__module__ != nn.TransformerEncoder.__module__:  # The program has put its own there.
        yield
        return
    code, keyword_defaults = _ENCODER_FORWARD.__code__, _ENCODER_FORWARD.__kwdefaults__
    _ENCODER_FORWARD.__kwdefaults__ = {"replacement": replacement}
    _ENCODER_FORWARD.__code__ = _redirected.__code__
    try:
        yield
    finally:
        _ENCODER_FORWARD.__code__ = code
        _ENCODER_FORWARD.__kwdefaults__ = keyword_defaults
