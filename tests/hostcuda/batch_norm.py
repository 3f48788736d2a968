"""The kernels of `SyncBatchNorm`, which only GPUs have. They take tensors of rows and channels."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _kernel(function):
    _library.impl(f"batch_norm_{function.__name__}", function, "CUDA")


@_kernel
def stats(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


@_kernel
def gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), counts[:, None] / counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.data.lerp_(mean, momentum)
    running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def elemt(x, weight, bias, mean, inverse, eps):
    return (x - mean) * inverse * weight + bias


@_kernel
def backward_reduce(grad, x, mean, inverse, weight, *wanted):
    centred = (grad * (x - mean)).sum(0)
    return grad.sum(0), centred, centred * inverse, grad.sum(0)


@_kernel
def backward_elemt(grad, x, mean, inverse, weight, summed, centred, counts):
    total = counts.sum()
    return (grad - summed / total - (x - mean) * inverse**2 * centred / total) * inverse * weight
