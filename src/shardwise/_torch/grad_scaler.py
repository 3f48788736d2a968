"""Hooks on `torch.amp.GradScaler`, which has none of its own."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.patching import patch_for_process


def before_scaling(hook: Callable[[], None]) -> None:
    """From now on, call `hook` whenever an enabled scaler scales a loss."""
    scale = torch.amp.GradScaler.scale

    @wraps(scale)
    def scale_with_hook(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            hook()
        return scale(scaler, outputs)

    patch_for_process(torch.amp.GradScaler, "scale", scale_with_hook)


def after_overflow_check(hook: Callable[[torch.optim.Optimizer, list[Tensor]], None]) -> None:
    """From now on, call `hook` whenever a scaler has looked for overflow in an optimizer's gradients.

    It gets a flag for each device, which is not zero after an overflow. It may set them, and the step is then skipped.
    """
    unscale = torch.amp.GradScaler._unscale_grads_

    @wraps(unscale)
    def unscale_with_hook(scaler: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        flags = unscale(scaler, optimizer, *args, **kwargs)
        hook(optimizer, list(flags.values()))
        return flags

    patch_for_process(torch.amp.GradScaler, "_unscale_grads_", unscale_with_hook)
