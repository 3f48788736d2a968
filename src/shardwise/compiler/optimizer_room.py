"""How much room to leave for an optimizer that runs outside the compiled code."""

import inspect
from typing import Any

import torch

_PROBE = 64, 64


def copies_held_by(optimizer: Any) -> float:
    """Its state, in copies of the parameters. It takes a step on a small weight of its own, to show that."""
    if optimizer is None or (type(optimizer) in (int, float) and 0 <= optimizer < 1000):
        return float(optimizer or 0)
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            weight = torch.nn.Parameter(torch.ones(_PROBE, device="cpu"))
            weight.grad, probe = torch.ones_like(weight), _alike(optimizer, weight)
            probe.step(lambda: torch.ones(()))
    except Exception as error:
        raise TypeError(
            "optimizer must be an optimizer, its class, or the number of copies of the parameters that it holds, such "
            f"as 2 for Adam. {optimizer!r} does not show that number ({type(error).__name__}: {error}), so pass it."
        ) from error
    return sum(x.nbytes for x in probe.state[weight].values() if torch.is_tensor(x) and x.ndim) / weight.nbytes


def _alike(optimizer: Any, weight: torch.Tensor) -> Any:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer([weight])
    taken = inspect.signature(type(optimizer)).parameters.keys() - {"params", "fused", "capturable"}
    return type(optimizer)([weight], **{name: x for name, x in optimizer.param_groups[0].items() if name in taken})
