"""Finding how much memory to leave for an optimizer that runs outside the compiled code."""

import inspect
from typing import Any

import torch

_TRIAL_SHAPE = 64, 64


def copies_held_by(optimizer: Any) -> float:
    """Return the size of an optimizer's state, in copies of the parameters.

    `optimizer` is an optimizer, a class or function that makes one, that number itself, or None. The size is measured
    by letting a new optimizer of the same kind take one step on a small weight.
    """
    if optimizer is None or (type(optimizer) in (int, float) and 0 <= optimizer < 1000):
        return float(optimizer or 0)
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            weight = torch.nn.Parameter(torch.ones(_TRIAL_SHAPE, device="cpu"))
            weight.grad = torch.ones_like(weight)
            trial = _optimizer_like(optimizer, weight)
            trial.step(lambda: torch.ones(()))
    except Exception as error:
        raise TypeError(
            "optimizer must be an optimizer, its class, or the number of copies of the parameters that it holds, such "
            f"as 2 for Adam. {optimizer!r} does not show that number ({type(error).__name__}: {error}), so pass it."
        ) from error
    return sum(x.nbytes for x in trial.state[weight].values() if torch.is_tensor(x) and x.ndim) / weight.nbytes


def _optimizer_like(optimizer: Any, weight: torch.Tensor) -> Any:
    """Make an optimizer for `weight` alone, with the settings of the given one's first parameter group."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer([weight])
    taken = inspect.signature(type(optimizer)).parameters.keys() - {"params", "fused", "capturable"}
    return type(optimizer)([weight], **{name: x for name, x in optimizer.param_groups[0].items() if name in taken})
