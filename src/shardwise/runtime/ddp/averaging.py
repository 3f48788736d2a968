"""DDP's rule for gradients: at the end of a backward that synchronises, each `.grad` is the mean of the ranks'.

Programs average a sharded weight's gradient as soon as it exists, into `Weight.mean`. Any other gradient reaches
`.grad` through autograd, whole and the rank's own, as it does under `no_sync`. The end of backward averages those too,
and adds `Weight.mean` to `.grad`.
"""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch import autograd
from shardwise._torch.tracing import is_traced
from shardwise.comm import interrupts, ops
from shardwise.frontend.guards.kinds import grad_dtype_of
from shardwise.ir.execute import plain_operators
from shardwise.runtime.ddp.traffic import Traffic, Weight
from shardwise.tensor import alone
from shardwise.tensor.ledger import section
from shardwise.tensor.sharded import Sharded, ShardedTensor
from shardwise.tensor.shards import dense_strides, stack_shards, with_strides

_BUCKET_BYTES = 2**24
# What a rank has in a `.grad` that still needs averaging. The ranks go by the largest of these that any of them has.
_NOTHING, _DENSE, _SPARSE = range(3)


class Averaged(Protocol):
    """What averaging needs of a wrapped module's `Replica`, which this module cannot import."""

    traffic: Traffic
    number: int
    trained: list[Weight]
    is_armed: bool  # Whether the next backward that reaches it synchronises.
    divisor: int


class BackwardPass:
    """One backward pass, including any that run inside it. At its end, it averages the modules that it reached.

    Only autograd holds it, so it is dropped if the pass fails, and the means gathered so far are dropped with it.
    """

    _running: ClassVar["weakref.ref[BackwardPass] | None"] = None
    count: ClassVar[int] = 0  # How many there have been.

    def __init__(self) -> None:
        self.reached: dict[Averaged, None] = {}  # An ordered set.
        self.before: dict[GradientHook, object] = {}  # The state of each `.grad` when its gradient came.

    @classmethod
    def current(cls) -> "BackwardPass":
        """Return the pass that is running. The first call in a backward makes it."""
        found = None if cls._running is None else cls._running()
        if found is None:
            found = BackwardPass()
            cls._running = weakref.ref(found)
            cls.count += 1
            autograd.after_backward_pass(found._finish)
        return found

    def _finish(self) -> None:
        BackwardPass._running = None
        for hook, before in self.before.items():
            if _gradient_stamp(hook.weight.parameter) != before:
                hook.is_own = True
                self.reached.update(dict.fromkeys(hook.modules))
        armed = [module for module in self.reached if module.is_armed]
        if armed:
            average(sorted(armed, key=lambda module: module.number))

    def __del__(self) -> None:
        for module in self.reached:
            for weight in module.trained:
                weight.mean = None


class GradientHook:
    """A parameter's hook, which notices when autograd adds one of this rank's own gradients to its `.grad`.

    It also sees gradients that autograd only returns. So the pass compares `.grad` before and after.
    """

    is_local = sets_aside = False  # `tensor/gradients.py` reads these on any parameter's hook.

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.modules = weakref.WeakSet[Averaged]()  # The wrapped modules that have this parameter.
        self.is_own = False  # Whether `.grad` has a term that has not been averaged.

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or is_traced(grad):
            return None
        parameter = self.weight.parameter
        if isinstance(parameter.grad, Sharded):
            parameter.grad = parameter.grad.whole("a gradient that is added to")
        BackwardPass.current().before.setdefault(self, _gradient_stamp(parameter))
        return _GatherGradient.apply(grad) if isinstance(grad, Sharded) else None


def hook_of(weight: Weight) -> GradientHook | None:
    """Return the weight's `GradientHook`, if it has one."""
    hook = autograd.own_hook(weight.parameter)
    return hook if isinstance(hook, GradientHook) else None


def has_own_gradient(weight: Weight) -> bool:
    """Whether the weight's `.grad` may differ between the ranks."""
    grad, hook = weight.parameter.grad, hook_of(weight)
    if grad is None or isinstance(grad, Sharded):
        return False
    return weight.is_split or hook is None or hook.is_own


def average(modules: list[Averaged], has_joined: bool = False) -> None:
    """Make the modules' gradients the mean of the ranks'. Every rank must call this.

    A rank that `has_joined`, having run out of inputs, gives zeros and takes nothing.
    """
    what = "the averaging of gradients"
    traffic = modules[0].traffic
    job = traffic.job
    weights = list(dict.fromkeys(weight for module in modules for weight in module.trained))
    for module in modules:
        module.is_armed = False
    with interrupts.held(), torch.no_grad(), plain_operators():
        traffic.wait_for_all(what, [module.number for module in modules])
        with section(what, job):
            own = [_NOTHING if has_joined else _kind_of_gradient(weight) for weight in weights]
            spec = ops.collective_spec("all_reduce", (job.everyone,), op="max", name=what)
            (kinds,) = ops.exchange([torch.tensor(own, dtype=torch.uint8, device="cpu")], spec)
            by_kind = list(zip(weights, kinds.tolist(), strict=True))
            dense = [weight for weight, kind in by_kind if kind == _DENSE]
            # A rank whose gradient is sharded reads it whole, before any rank replaces its part.
            grads = {weight: None if has_joined else _whole_gradient(weight) for weight in dense}
            for weight, kind in by_kind:
                if kind == _SPARSE:
                    _average_sparse(weight.parameter, modules[0].divisor, has_joined)
            for bucket in _buckets(dense):
                means = _means(bucket, [grads.pop(weight) for weight in bucket], traffic, modules[0].divisor)
                if not has_joined:
                    for weight, mean in zip(bucket, means, strict=True):
                        _replace_gradient(weight, mean)
            for weight in weights:
                _add_mean(weight)


def _kind_of_gradient(weight: Weight) -> int:
    if not has_own_gradient(weight):
        return _NOTHING
    return _SPARSE if weight.parameter.grad.is_sparse else _DENSE


def _whole_gradient(weight: Weight) -> Tensor | None:
    grad: Tensor | None = weight.parameter.grad
    return alone.read_whole(grad) if type(grad) is ShardedTensor else grad


def _means(weights: list[Weight], grads: list[Tensor | None], traffic: Traffic, divisor: int) -> list[Tensor]:
    """Average one bucket of whole gradients, and return this rank's part of each mean. None counts as zeros."""
    terms = []
    for weight, grad in zip(weights, grads, strict=True):
        parameter = weight.parameter
        dtype = weight.reduce_dtype or grad_dtype_of(parameter)
        term = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device) if grad is None else grad.to(dtype)
        if dtype == torch.float16:  # Divide first, since the sum could overflow.
            term = term / divisor
        terms.append(stack_shards(term, parameter.placement) if weight.is_split else term)
    kind = "reduce_scatter" if weights[0].is_split else "all_reduce"
    totals = ops.exchange(terms, ops.collective_spec(kind, (traffic.job.everyone,), name="the averaging of gradients"))
    means = [total if total.dtype == torch.float16 else total.div_(divisor) for total in totals]
    return [mean.to(grad_dtype_of(weight.parameter)) for weight, mean in zip(weights, means, strict=True)]


def _replace_gradient(weight: Weight, mean: Tensor) -> None:
    parameter = weight.parameter
    if weight.is_split or parameter.grad is None or isinstance(parameter.grad, Sharded):
        parameter.grad = _laid_out_like(parameter, mean)
    else:
        parameter.grad.copy_(mean)


def _add_mean(weight: Weight) -> None:
    """Add what programs have averaged in this backward to `.grad`, which is then equal on all ranks."""
    parameter, mean = weight.parameter, weight.mean
    weight.mean = None
    if (hook := hook_of(weight)) is not None:
        hook.is_own = False
    if mean is None:
        return
    if parameter.grad is None:
        parameter.grad = _laid_out_like(parameter, mean)
    else:
        parameter.grad.add_(_laid_out_like(parameter, mean))


def _laid_out_like(parameter: Any, own_part: Tensor) -> Tensor:
    """Turn this rank's part of a gradient into a tensor with the parameter's layout and strides."""
    if type(parameter) is ShardedTensor:
        return parameter.with_local(own_part)
    return with_strides(own_part, None if parameter.is_contiguous() else dense_strides(parameter))


def _average_sparse(parameter: Tensor, divisor: int, has_joined: bool) -> None:
    """Average a sparse gradient through the script's own process group, as DDP does."""
    if parameter.grad is None or has_joined:
        total = torch.zeros_like(parameter).to_sparse(1)
    else:
        total = parameter.grad / divisor
    dist.all_reduce(total)
    if not has_joined:
        parameter.grad = total


def _buckets(weights: list[Weight]) -> Iterator[list[Weight]]:
    """Group the weights for collectives. A bucket has one device, and is all sharded or all whole."""
    by_kind: dict[object, list[Weight]] = {}
    for weight in weights:
        by_kind.setdefault((weight.is_split, weight.parameter.device), []).append(weight)
    for alike in by_kind.values():
        start = size = 0
        for place, weight in enumerate(alike):
            if size and size + weight.parameter.nbytes > _BUCKET_BYTES:
                yield alike[start:place]
                start, size = place, 0
            size += weight.parameter.nbytes
        yield alike[start:]


def _gradient_stamp(parameter: Tensor) -> object:
    """Return a value that changes when autograd adds to the parameter's gradient, in place or not."""
    return None if parameter.grad is None else autograd.stamp_of(parameter.grad)


class _GatherGradient(torch.autograd.Function):
    """Gathers a sharded gradient into a plain tensor, differentiably."""

    @staticmethod
    def forward(ctx: Any, tensor: Sharded) -> Tensor:
        return tensor.whole("a gradient")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
