"""Adafactor's step with its two data-dependent `max` calls on tensors, where torch's takes them in Python."""

from collections.abc import Callable
from typing import Any

import torch


def traceable_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    @torch.no_grad()
    def step(self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, -parameter.grad if group["maximize"] else parameter.grad, self.state, group)
        return loss

    def step_with_hooks(closure: Callable[[], Any] | None = None) -> Any:
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return torch.optim.Optimizer.profile_hook_step(step)(optimizer, closure)

    return step_with_hooks


def _update(parameter: torch.Tensor, grad: torch.Tensor, states: Any, group: dict[str, Any]) -> None:
    state = states[parameter]
    if not state:
        state["step"] = torch.tensor(0.0, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32))
        if grad.ndim > 1:
            state["row_var"] = grad.new_zeros((*grad.shape[:-1], 1))
            state["col_var"] = grad.new_zeros((*grad.shape[:-2], 1, grad.shape[-1]))
        else:
            state["variance"] = torch.zeros_like(grad)
    state["step"] += 1
    count, lr = state["step"].item(), group["lr"]
    floor, scale_floor = group["eps"]
    floor = torch.finfo(parameter.dtype).eps if floor is None else floor
    limit = count**-0.5
    rate = lr.clamp(max=limit) if isinstance(lr, torch.Tensor) else count.arithmetic.apply(min, lr, limit)
    size = _root_mean_square(parameter).clamp(min=scale_floor) * rate
    if group["weight_decay"] != 0:
        parameter.mul_(1 - lr * group["weight_decay"])

    weight = count ** group["beta2_decay"]
    if grad.ndim > 1:
        rows = state["row_var"].lerp_(grad.square().mean(-1, keepdim=True), weight)
        columns = state["col_var"].lerp_(grad.square().mean(-2, keepdim=True), weight)
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
    else:
        variance = state["variance"].lerp_(grad.square(), weight)
    update = variance.clamp(min=floor * floor).rsqrt() * grad
    parameter.sub_(update * (size / (_root_mean_square(update) / group["d"]).clamp(min=1.0)))


def _root_mean_square(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).square().mean().sqrt()
