"""The way into and out of a function that runs as Python: arguments become whole, and results take the wanted form."""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import nodes_since
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.spmd.runtime_checks import checksum
from shardwise.errors import Error, RankError
from shardwise.frontend.call import Args, Kwargs
from shardwise.frontend.trace.results import flatten_tensors
from shardwise.ir.layout.layout import REPLICATED
from shardwise.ir.layout.mesh import Mesh
from shardwise.runtime.arguments.parts import Part, even_split
from shardwise.runtime.arguments.whole import Division, made_whole, own_rows, with_shared_gradient
from shardwise.runtime.autograd.attach import is_compiled_node
from shardwise.runtime.fallback.state import DescentState
from shardwise.source import user_line
from shardwise.tensor import gradients
from shardwise.tensor.dtensors import to_dtensor
from shardwise.tensor.sharded import Sharded
from shardwise.trees import KeyPath, map_tree


def agree_on_arguments(name: str, args: Args, kwargs: Kwargs, job: Job) -> None:
    """Raise `RankError` unless all ranks are about to run this Python, on plain tensors with the same values."""
    if job.size == 1:
        return
    sums: dict[str, int] = {}

    def note(path: KeyPath, value: object) -> object:
        if type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta):
            sums["argument " + ".".join(map(str, path[1:]))] = _checksum(value)
        return value

    map_tree((args, kwargs), note, shares=True)
    number = int.from_bytes(token_of(sums)[:7], "little")
    if len(set(job.agree(token_of(name), lambda: {"this is": name}, f"the call of {name}", number))) > 1:
        first, *others = job.collect(lambda: sums)
        differing = [(rank, own) for rank, own in enumerate(others, 1) if list(own.items()) != list(first.items())]
        rank, other = differing[0]
        which = next((key for key in first | other if first.get(key) != other.get(key)), "an argument")
        raise RankError(
            f"{which} of {name} holds different data on rank {rank} than on rank 0, in {user_line()}. Every rank must "
            "pass the same batch, or mark its own part with sw.from_local. No state was changed."
        )


def whole_arguments(arguments: Any, job: Job) -> Any:
    """Return the arguments as plain, whole tensors, whose gradients will count once and not once for each rank."""

    def shared(_: KeyPath, value: object) -> object:
        return with_shared_gradient(value, job) if type(value) is Tensor else value

    return made_whole(map_tree(arguments, shared, shares=True), job)


def finish_outputs(result: Any, outputs: str, parts: list[Part], first: int, state: DescentState, job: Job) -> Any:
    """Give the tensors in a result the form that `outputs`, the option of `sw.compile`, asks for.

    `parts` are the call's `from_local` arguments, and `first` is the number of the first autograd node that it made.
    """
    tensors, rebuild = flatten_tensors(result, state.lasting)
    finished = [_gathered(x) if isinstance(x, Sharded) and id(x) not in state.lasting else x for x in tensors]
    if outputs == "local" and job.size > 1:
        _count_gradients_once(first, finished, state)
        finished = [_local_rows(tensor, parts, job) for tensor in finished]
    elif outputs == "dtensor" and torch.distributed.is_initialized():
        mesh = Mesh(job.size)
        finished = [to_dtensor(x, tuple(x.shape), mesh, REPLICATED, job.rank, None) for x in finished]
    return result if all(new is old for new, old in zip(finished, tensors, strict=True)) else rebuild(finished)


def _checksum(tensor: Tensor) -> int:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        return int(checksum(tensor))
    return zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _gathered(tensor: Sharded) -> Tensor:
    plain: Tensor = _GatherResult.apply(tensor)
    return plain


def _local_rows(tensor: Tensor, parts: list[Part], job: Job) -> Tensor:
    """Return this rank's rows of an output. No graph shows which dimension is the batch, so the sizes must."""
    if not tensor.ndim or not tensor.numel() or isinstance(tensor, Sharded):
        return tensor
    if not parts:
        division = Division(0, even_split(len(tensor), job.size))
    else:
        dim, counts = parts[0].dim, parts[0].counts
        total = sum(counts)
        dims = [each for each, size in enumerate(tensor.shape) if size == total]
        if dim not in dims and len(dims) > 1:
            raise Error(
                f"a function that runs as Python returns a tensor of shape {list(tensor.shape)}, in which several "
                f"dimensions could be the batch. Put the batch in dimension {dim}, as in the arguments, or use "
                'outputs="whole".'
            )
        if dims:
            division = Division(dim if dim in dims else dims[0], counts)
        elif dim < tensor.ndim and total and tensor.shape[dim] % total == 0:  # As after `flatten(0, 1)`.
            division = Division(dim, [count * tensor.shape[dim] // total for count in counts])
        else:
            return tensor
    rows = own_rows(tensor, division, job)
    if rows.grad_fn is not None:
        rows.grad_fn.register_prehook(lambda grads: gradients.note_local_loss())
    return rows


def _count_gradients_once(first: int, outputs: list[Tensor], state: DescentState) -> None:
    """Keep the gradients that the Python gives parameters directly from being summed over the ranks.

    With local outputs, an eager use of a parameter is taken to give this rank's term of a sum. But this Python ran on
    the whole batch, so its terms are those of the whole job already.
    """
    parameters = {id(parameter): parameter for parameter in state.parameters if parameter.requires_grad}
    if torch.is_grad_enabled():
        for parameter in parameters.values():
            gradients.watch(parameter, is_local=True)
    for node in nodes_since(first, outputs):
        leaves = [parameters.get(id(getattr(edge, "variable", None))) for edge, _ in node.next_functions]
        if not is_compiled_node(node) and any(leaf is not None for leaf in leaves):
            node.register_hook(partial(_as_whole_terms, leaves))


def _as_whole_terms(leaves: list[Tensor | None], grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    """A hook on an autograd node, which marks the gradients that go to parameters as the whole job's."""
    pairs = zip(leaves, grads, strict=True)
    return tuple(grad if leaf is None else gradients.set_aside_whole_batch_gradient(leaf, grad) for leaf, grad in pairs)


class _GatherResult(torch.autograd.Function):
    """Gathers a sharded result into a plain tensor, differentiably."""

    @staticmethod
    def forward(ctx: Any, tensor: Sharded) -> Tensor:
        return tensor.whole("a result of the step")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
