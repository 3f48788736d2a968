"""A hook for the gradients that eager code gives a parameter. It sums them over the ranks if need be, and shards them.

A loss is *local* if each rank computes it from its own rows of the batch, as with `outputs="local"`. An eager use of a
parameter in such a loss gives only this rank's term of the gradient, which must be summed over the ranks. A compiled
backward gives the whole job's gradient, which must not be. Autograd would add the two up before any hook runs. So the
compiled one is *set aside*, and the hook adds it back after it has summed the eager one.

On GPUs, the hook also makes the eager gradients of a replicated parameter identical on all ranks.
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


class _CheckedPass:
    """What the hooks share during one backward pass."""

    running: ClassVar["weakref.WeakValueDictionary[int | None, _CheckedPass]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.is_local = False  # Whether it has passed through local outputs.
        self.set_aside: dict[_SummingHook, Tensor] = {}  # For each parameter's hook, the whole job's gradient so far.

    @classmethod
    def current(cls) -> "_CheckedPass":
        """Return the state of the pass that this thread is in, which is created on first use."""
        number = autograd.backward_pass()
        found = cls.running.get(number)
        if found is None:
            found = cls.running[number] = _CheckedPass()
            autograd.after_backward_pass(lambda: found.set_aside.clear())  # This keeps it alive for just that long.
        return found


class _SummingHook:
    """The hook on one parameter. Autograd calls it with the parameter's gradient, before accumulating that."""

    any_is_local = False  # Whether any parameter's module has local outputs.

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self.is_local = False  # Whether its module has local outputs.
        self.sets_aside = False  # Whether compiled gradients are set aside, so that it sees only eager terms.

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or is_traced(grad) or torch.is_grad_enabled():
            return None
        if not ledger.in_section and type(self._parameter()) is ShardedTensor:
            ledger.enter_for_backward(current_job(), "the gradient from an eager use of a parameter")
        summed = _CheckedPass.current().set_aside.pop(self, None) if self.sets_aside else None
        if autograd.is_no_gradient(grad):
            return summed
        if self.is_local or not isinstance(grad, Sharded):
            grad = self._combine_ranks(grad.whole("a gradient") if isinstance(grad, Sharded) else grad)
        grad = _cut_like(self._parameter(), grad)
        return grad if summed is None else summed + grad

    def _combine_ranks(self, grad: Tensor) -> Tensor:
        """Turn this rank's eager gradient into the whole job's: sum it over the ranks if the loss is local.

        A loss is local if backward has passed through local outputs, or else if the ranks' gradients differ.
        """
        if current_job().size == 1:
            return grad
        if not (self.is_local and _CheckedPass.current().is_local) and _is_same_on_all_ranks(grad):
            return grad if grad.is_cpu or grad.is_sparse else _collective("broadcast", grad)  # GPUs round differently.
        if not self.is_local:
            raise RankError(
                f"the ranks' gradients of {self._parameter()!r} differ, in the backward at {user_line()}. Every rank "
                'must compute the same loss. If each computes that of its own rows, compile with outputs="local".'
            )
        wide = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32))
        return _collective("all_reduce", wide).to(grad.dtype)


def _cut_like(parameter: Tensor | None, grad: Tensor) -> Tensor:
    """Shard a whole, dense gradient like its parameter. Return any other gradient as it is."""
    if type(parameter) is ShardedTensor and type(grad) is not ShardedTensor and not grad.is_sparse:
        return parameter.with_local(parameter.cut(grad).local)
    return grad


def _is_same_on_all_ranks(grad: Tensor) -> bool:
    """Whether the ranks' gradients are equal but for rounding. Only a norm and a weighted sum of each are sent."""
    sketches = _collective("all_gather", sketch(grad.to_dense()))
    return not ((sketches - sketches[0]).abs() > _ROUNDING * sketches[0, 0]).any()


def _collective(kind: str, tensor: Tensor) -> Tensor:
    name = "the gradient from an eager use of a parameter"
    spec = ops.collective_spec(kind, (current_job().everyone,), source=user_line(), name=name)
    return ops.finish(ops.begin([tensor], spec))[0]


def watch(parameter: Tensor, is_local: bool = False, sets_aside: bool = False) -> None:
    """Give the parameter the hook, if it has none. A flag that is set stays set, and `is_local` implies the other."""
    hook = autograd.own_hook(parameter)
    if hook is None:
        hook = _SummingHook(parameter)
        autograd.set_own_hook(parameter, hook)
    if is_local or sets_aside:
        hook.sets_aside = True
    if is_local:
        hook.is_local = _SummingHook.any_is_local = True


def has_local_losses() -> bool:
    """Whether any parameter of this process belongs to a module with local outputs."""
    return _SummingHook.any_is_local


def note_local_loss() -> None:
    """Record that the running backward pass has gone through local outputs."""
    _CheckedPass.current().is_local = True


def set_aside_summed_gradient(source: object, grad: Tensor | None) -> Tensor | None:
    """Set aside a gradient that is the whole job's already, so that the hook of `source` does not sum it again.

    Return what a compiled backward should hand to autograd: a placeholder of zeros, or the gradient itself if `source`
    has no such hook.
    """
    hook = autograd.own_hook(source) if isinstance(source, Tensor) else None
    if grad is None or hook is None or not hook.sets_aside:
        return grad
    waiting = _CheckedPass.current().set_aside
    waiting[hook] = waiting[hook] + grad if hook in waiting else grad
    return autograd.no_gradient_yet(grad)


def set_aside_whole_batch_gradient(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
    """Like `set_aside_summed_gradient`, for a gradient from eager code that every rank has run on the whole batch."""
    hook = autograd.own_hook(parameter)
    is_under_ddp = hook is not None and not isinstance(hook, _SummingHook)  # Then the gradient is the rank's own.
    if grad is None or torch.is_grad_enabled() or is_under_ddp:
        return grad
    if isinstance(grad, Sharded) and type(grad) is not ShardedTensor:
        grad = grad.whole("a gradient")
    return set_aside_summed_gradient(parameter, _cut_like(parameter, grad))
