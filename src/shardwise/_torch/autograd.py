"""Private names of the autograd engine."""

import inspect
import operator
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils import checkpoint

OWN_HOOK: Any = "shardwise"  # The key of our hook among a tensor's hooks.
# Activation checkpointing raises this to stop recomputing once it has all that it needs. It is not a failure.
EndOfRecomputation = checkpoint._StopRecomputationError


version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def stamp_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return a value that changes when the tensor is written to in place, or `become` gives it other contents."""
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def take_saved_tensors(ctx: Any) -> list[torch.Tensor]:
    """Return the tensors that a custom function has saved, and have autograd let go of them.

    Call it in backward. Unless the graph is retained, the list then holds the only references, so each can be freed
    early.
    """
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def run_after(node: Any, other: Any) -> None:
    """Make autograd run `other` before `node`, whenever both are ready."""
    node._set_sequence_nr(max(min(node._sequence_nr(), other._sequence_nr() - 1), 0))


def backward_pass() -> int | None:
    """Return the number of the backward pass that this thread is in, or None outside backward."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass. A pass that fails drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_transformed() -> bool:
    """Whether this runs under forward-mode differentiation, or a transform of `torch.func`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def no_gradient_yet(like: torch.Tensor) -> torch.Tensor:
    """Return zeros that take no memory. `is_no_gradient` recognises them until something is added to them."""
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def is_no_gradient(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def own_hook(tensor: torch.Tensor) -> Any:
    """Return the hook that `set_own_hook` has put on the tensor, or None."""
    return (tensor._backward_hooks or {}).get(OWN_HOOK)


def has_users_hooks(tensor: torch.Tensor) -> bool:
    """Whether the tensor has any hook on its gradient besides ours."""
    return bool((tensor._backward_hooks or {}).keys() - {OWN_HOOK} or tensor._post_accumulate_grad_hooks)


def set_own_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """Put a hook on the tensor's gradient that runs before the user's hooks. Their handles go on working."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    hooks = tensor._backward_hooks
    others = dict(hooks)
    hooks.clear()  # The engine ignores `move_to_end`.
    hooks.update({OWN_HOOK: torch.utils.hooks.unserializable_hook(hook), **others})


def is_node_of(node: Node, function: type[torch.autograd.Function]) -> bool:
    """Whether an autograd node is the backward of this custom function."""
    return isinstance(node, function._backward_cls)


def next_node_number() -> int:
    """Return the sequence number of the next autograd node. Each thread numbers its nodes from zero."""
    return int(torch._C._autograd._get_sequence_nr())


def nodes_since(number: int, outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yield the autograd nodes behind `outputs` that were made since `next_node_number` returned `number`."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions and node._sequence_nr() >= number:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def saved_by(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yield each tensor that a node has saved for backward, as a pair of torch's `SavedTensor` and the tensor.

    The first takes hooks. Tensors that have hooks already are left out, and so are those that backward has freed or
    will refuse.
    """
    for raw_name, name in _saved_names(node.__class__):
        try:
            raws = getattr(node, raw_name)
            if not isinstance(raws, tuple):
                pairs = [(raws, getattr(node, name))] if raws.unpack_hook is None else []
            elif all(raw.unpack_hook is None for raw in raws):
                pairs = list(zip(raws, getattr(node, name), strict=True))
            else:
                continue
        except RuntimeError:
            continue
        yield from ((raw, tensor) for raw, tensor in pairs if tensor is not None)


@cache
def _saved_names(kind: type) -> list[tuple[str, str]]:
    """Return the attributes in which nodes of this class keep saved tensors: pairs of raw and unpacked."""
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return [("_raw_saved_tensors", "saved_tensors")]
    return [(name, name.removeprefix("_raw")) for name in dir(kind) if name.startswith("_raw_saved_")]


def is_in_a_graph(leaf: Any) -> bool:
    """Whether a live autograd graph may be about to send this tensor a gradient."""
    return bool(leaf.requires_grad and leaf._use_count() > 1)


def has_saved_tensor_hooks() -> bool:
    """Whether the caller is inside `saved_tensors_hooks`, as it is under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Suspend the caller's saved-tensor hooks, for work that is no part of the caller's forward.

    Activation checkpointing counts every saved tensor, and would fail if its recomputation saved fewer.
    """
    suspended = []
    while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        suspended.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@contextmanager
def closing_checkpoints(caught: Iterable[BaseException]) -> Iterator[None]:
    """At the end, close the checkpointed blocks that were left by an error: the block's own, or one of the `caught`.

    Torch 2.11 keeps such a block's saved-tensor hooks on for as long as the error's traceback lives.
    """

    def close(error: BaseException) -> None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals is vars(checkpoint) and inspect.isgenerator(block := frame.f_locals.get("gen")):
                block.close()

    try:
        yield
    except BaseException as error:
        close(error)
        raise
    finally:
        for earlier in caught:
            close(earlier)


def leaves_that_accumulate() -> set[int]:
    """Return the ids of the running backward node's inputs whose `.grad` this pass will add to."""
    found = set()
    node: Any
    for node, _ in torch._C._current_autograd_node().next_functions:
        with suppress(RuntimeError):  # It refuses to answer for a leaf whose gradient is to be returned.
            if hasattr(node, "variable") and torch._C._will_engine_execute_node(node):
                found.add(id(node.variable))
    return found


@contextmanager
def recording_in_a_kernel() -> Iterator[None]:
    """Let a custom operator's kernel use autograd, which the dispatcher has switched off on the way there."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
