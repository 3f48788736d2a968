"""oneDNN's float32 matrix product, which torch ships but does not use for `mm`."""

import torch
from torch import Tensor


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, contiguous. No input is copied if `a` is contiguous, and either `b` or its transpose is."""
    weight = b.t()
    if not (b.is_contiguous() or weight.is_contiguous()):
        weight = weight.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(a, weight, None, "none", [], "")
    return result
