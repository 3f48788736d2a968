"""The gradients that eager code gives a parameter: summed over the ranks if the loss is local, and cut to its shard.

A compiled backward gives the whole job's gradient, and an eager use in a local loss only this rank's term. Autograd
would add the two up. So the first is set aside until the parameter's hook has summed the second. On GPUs the hook
also makes the eager terms of a replica identical.
"""

import weakref
from typing import ClassVar

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise._torch.tracing import is_traced
from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.compiler.spmd.runtime_checks import sketch
from shardwise.errors import RankError
from shardwise.source import user_line
from shardwise.tensor.ledger import ledger
from shardwise.tensor.sharded import Sharded, ShardedTensor

_ROUNDING = 1e-3  # Of a gradient's norm. Kernels that are not deterministic differ by far less.


class _Pass:
    """One backward pass."""

    running: ClassVar["weakref.WeakValueDictionary[int | None, _Pass]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.is_local = False
        self.set_aside: dict[_Hook, Tensor] = {}

    @classmethod
    def current(cls) -> "_Pass":
        if (found := cls.running.get(number := autograd.backward_pass())) is None:
            found = cls.running[number] = _Pass()
            autograd.after_backward_pass(lambda: found.set_aside.clear())  # This keeps it alive for just that long.
        return found


class _Hook:
    any_is_local = False

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self.is_local = False  # Whether its module has local outputs.
        self.sets_aside = False  # Whether it sees only the terms from eager code.

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or is_traced(grad) or torch.is_grad_enabled():
            return None
        if not ledger.in_section and type(self._parameter()) is ShardedTensor:
            ledger.enter_for_backward(current_job(), "the gradient from an eager use of a parameter")
        summed = _Pass.current().set_aside.pop(self, None) if self.sets_aside else None
        if autograd.is_no_gradient(grad):
            return summed
        if self.is_local or not isinstance(grad, Sharded):
            grad = self._of_all_ranks(grad.whole("a gradient") if isinstance(grad, Sharded) else grad)
        grad = _cut_like(self._parameter(), grad)
        return grad if summed is None else summed + grad

    def _of_all_ranks(self, grad: Tensor) -> Tensor:
        """A loss is local if backward has passed through local outputs, or else if the ranks' gradients show it."""
        if current_job().size == 1:
            return grad
        if not (self.is_local and _Pass.current().is_local) and _is_alike(grad):
            return grad if grad.is_cpu or grad.is_sparse else _transfer("broadcast", grad)  # GPUs round differently.
        if not self.is_local:
            raise RankError(
                f"the ranks' gradients of {self._parameter()!r} differ, in the backward at {user_line()}. Every rank "
                'must compute the same loss. If each computes that of its own rows, compile with outputs="local".'
            )
        wide = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32))
        return _transfer("all_reduce", wide).to(grad.dtype)


def _cut_like(parameter: Tensor | None, grad: Tensor) -> Tensor:
    if type(parameter) is ShardedTensor and type(grad) is not ShardedTensor and not grad.is_sparse:
        return parameter.with_local(parameter.cut(grad).local)
    return grad


def _is_alike(grad: Tensor) -> bool:
    sketches = _transfer("all_gather", sketch(grad.to_dense()))
    return not ((sketches - sketches[0]).abs() > _ROUNDING * sketches[0, 0]).any()


def _transfer(kind: str, tensor: Tensor) -> Tensor:
    name = "the gradient from an eager use of a parameter"
    spec = ops.transfer_spec(kind, (current_job().everyone,), source=user_line(), name=name)
    return ops.finish(ops.begin([tensor], spec))[0]


def watch(parameter: Tensor, is_local: bool = False, sets_aside: bool = False) -> None:
    if (hook := autograd.own_hook(parameter)) is None:
        autograd.set_own_hook(parameter, hook := _Hook(parameter))
    hook.sets_aside |= is_local or sets_aside
    if is_local:
        hook.is_local = _Hook.any_is_local = True


def has_local_losses() -> bool:
    return _Hook.any_is_local


def note_local_loss() -> None:
    _Pass.current().is_local = True


def past_the_sum(source: object, grad: Tensor | None) -> Tensor | None:
    """What a compiled backward hands to autograd, for a gradient that is the whole job's already."""
    hook = autograd.own_hook(source) if isinstance(source, Tensor) else None
    if grad is None or hook is None or not hook.sets_aside:
        return grad
    waiting = _Pass.current().set_aside
    waiting[hook] = waiting[hook] + grad if hook in waiting else grad
    return autograd.no_gradient_yet(grad)


def of_the_whole_job(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
    """As `past_the_sum`, for a term from eager code that every rank has run on the whole batch."""
    is_a_replicas = not isinstance(autograd.own_hook(parameter), (_Hook, type(None)))  # Its gradient is the rank's own.
    if grad is None or torch.is_grad_enabled() or is_a_replicas:
        return grad
    if isinstance(grad, Sharded) and type(grad) is not ShardedTensor:
        grad = grad.whole("a gradient")
    return past_the_sum(parameter, _cut_like(parameter, grad))
