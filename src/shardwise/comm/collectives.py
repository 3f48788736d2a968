"""The collectives of `sw.comm`. The package's docstring has the rules that all of them share.

Each function checks its arguments, describes the collective as a spec (see `spec.py`), and starts it with `launch`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import is_async_tensor, wraps_other_tensors
from shardwise._torch.library import constant_when_compiled, traced_line
from shardwise.comm.autograd import PLAIN_TYPES, launch
from shardwise.comm.job import current_job
from shardwise.comm.pending import Pending, adopt
from shardwise.comm.spec import collective_spec
from shardwise.source import user_line

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_OPS = ("sum", "mean", "avg", "max", "min", "prod")
Counts = Sequence[int] | Tensor
Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Sequence[int] | None"


def all_reduce(x: Tensor | Pending, op: str = "sum", *, group: Group = None) -> Pending:
    """Start reducing every rank's `x` elementwise. The result has the same bits on every rank.

    `op` is "sum", "mean", "max", "min" or "prod". `group` is a process group, a one-axis `DeviceMesh` or a list of
    ranks, and by default the whole job.
    """
    x = _plain_tensor(x)
    name = "all_reduce" if op == "sum" else f"all_reduce(op={op!r})"
    if _must_reduce_locally(x, op):
        spec, n = _spec_and_size("all_gather", name, group)
        return Pending(launch(x, spec), (n, *x.shape), x.dtype, op)
    return _start_reduction("all_reduce", name, x, x.shape, op, group)


def all_gather(x: Tensor | Pending, dim: int = 0, *, group: Group = None) -> Pending:
    """Start gathering every rank's `x`. The result joins them along `dim`, in rank order.

    All ranks must pass the same shape. Scalars give a vector. `group` is as for `all_reduce`.
    """
    x = _plain_tensor(x)
    dim = _normalize_dim(dim, max(x.dim(), 1))
    spec, n = _spec_and_size("all_gather", f"all_gather(dim={dim})", group)
    return Pending(launch(x, spec), (n, *x.shape), x.dtype, "concatenate" if x.dim() else "", dim)


def reduce_scatter(x: Tensor | Pending, dim: int = 0, op: str = "sum", *, group: Group = None) -> Pending:
    """Start reducing every rank's `x` elementwise. Each rank gets its own equal part, along `dim`, of the result.

    The size of `dim` must divide by the number of ranks. `op` and `group` are as for `all_reduce`.
    """
    x = _plain_tensor(x)
    dim = _normalize_dim(dim, x.dim())
    name = f"reduce_scatter(dim={dim})" if op == "sum" else f"reduce_scatter(dim={dim}, op={op!r})"
    spec, n = _spec_and_size("all_to_all", name, group)
    parts = x.unflatten(dim, (n, _equal_part_size(x, dim, n, "Pad it first"))).movedim(dim, 0)
    if _must_reduce_locally(x, op):
        return Pending(launch(parts, spec), parts.shape, x.dtype, op)
    return _start_reduction("reduce_scatter", name, parts, parts.shape[1:], op, group)


def all_to_all(
    x: Tensor | Pending, send: Counts | None = None, recv: Counts | None = None, *, group: Group = None
) -> Pending:
    """Start sending the next `send[i]` rows of `x` to the group's i-th rank. The result joins the rows in rank order.

    `recv[i]` is the number of rows that come from the i-th rank. Without `send`, the rows are split equally. With
    `send` but no `recv`, the call blocks while the ranks exchange their counts. `group` is as for `all_reduce`.
    """
    x = _plain_tensor(x)
    _normalize_dim(0, x.dim())
    spec, n = _spec_and_size("all_to_all", "all_to_all", group)
    sent = [_equal_part_size(x, 0, n, "Pass send=")] * n if send is None else _row_counts("send", send, n)
    if recv is not None:
        received = _row_counts("recv", recv, n)
    elif send is None:
        received = sent
    else:
        counts_spec, _ = _spec_and_size("all_to_all", "all_to_all's row counts", group)
        counts = torch.tensor(sent, dtype=torch.int64, device="cpu")
        received = Pending(launch(counts, counts_spec), (n,), torch.int64).wait().tolist()
    return Pending(launch(x, spec, sent + received), (sum(received), *x.shape[1:]), x.dtype)


def broadcast(x: Tensor | Pending, src: int, *, group: Group = None) -> Pending:
    """Start sending rank `src`'s `x` to every rank.

    The other ranks pass a tensor of the same shape and dtype, whose values are ignored. `src` is a rank of the job, and
    not a position in `group`, which is as for `all_reduce`.
    """
    x = _plain_tensor(x)
    spec, _ = _spec_and_size("broadcast", f"broadcast(src={int(src)})", group, src=int(src))
    return Pending(launch(x, spec), x.shape, x.dtype)


def permute(x: Tensor | Pending, pairs: Sequence[tuple[int, int]], *, group: Group = None) -> Pending:
    """Start sending `x` between pairs of ranks: for each (from, to) in `pairs`, rank `to` gets rank `from`'s `x`.

    A rank that is sent nothing gets zeros. The pairs name ranks of the job, and not positions in `group`, which is as
    for `all_reduce`.
    """
    x = _plain_tensor(x)
    spec, _ = _spec_and_size("permute", "permute", group, pairs=tuple((int(sender), int(to)) for sender, to in pairs))
    return Pending(launch(x, spec), x.shape, x.dtype)


def _start_reduction(kind: str, name: str, x: Tensor, shape: Sequence[int], op: str, group: Group) -> Pending:
    """Start a collective that reduces as the data arrives. A mean is a sum that is divided at the wait."""
    averages = op in ("mean", "avg")
    if averages and not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"op={op!r} needs a floating-point tensor, not {x.dtype}; convert it, or use op='sum'")
    spec, n = _spec_and_size(kind, name, group, op="sum" if averages else op)
    return Pending(launch(x, spec), shape, x.dtype, "divide" if averages else "", n)


def _must_reduce_locally(x: Tensor, op: str) -> bool:
    """Check `op`, and return whether every rank's part must be fetched first, and then reduced with torch's operators.

    Only a sum has a collective as its gradient, so for the others autograd needs to see all the parts. And the
    transports have no product.
    """
    if op not in _OPS:
        raise ValueError(f"op must be 'sum', 'mean', 'max', 'min' or 'prod', not {op!r}")
    return op == "prod" or (op in ("max", "min") and x.requires_grad and torch.is_grad_enabled())


def _plain_tensor(x: Tensor | Pending) -> Tensor:
    """Return the argument of a collective as a plain dense tensor. If it is still in flight, wait for it."""
    if isinstance(x, Pending):
        return x.wait()
    if not isinstance(x, Tensor):
        raise TypeError(f"a collective needs a tensor, not {type(x).__name__}; wrap it in torch.tensor()")
    if type(x) not in PLAIN_TYPES and not torch.compiler.is_compiling():
        if is_async_tensor(x):
            return adopt(x).wait()
        if wraps_other_tensors(x):
            raise TypeError(f"a collective needs a plain tensor, not {type(x).__name__}; pass this rank's local part")
        return x.as_subclass(Tensor)
    if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_meta:
        raise TypeError("a collective needs a dense tensor with data, not a sparse, nested, quantized or meta one")
    return x


def _normalize_dim(dim: int, dims: int) -> int:
    if not -dims <= dim < dims:
        raise ValueError(f"x has {dims} dimensions, so this collective cannot work along dimension {dim}")
    return dim % dims


def _equal_part_size(x: Tensor, dim: int, n: int, remedy: str) -> int:
    if x.shape[dim] % n:
        raise ValueError(f"dimension {dim} of shape {list(x.shape)} does not divide among {n} ranks. {remedy}.")
    return x.shape[dim] // n


def _row_counts(name: str, counts: Counts, n: int) -> list[int]:
    """Return the argument `send` or `recv` as a list of `n` integers, which may be symbolic."""
    listed = counts.tolist() if hasattr(counts, "tolist") else [_python_number(count) for count in counts]
    if not isinstance(listed, list) or len(listed) != n or not all(isinstance(c, int | torch.SymInt) for c in listed):
        raise ValueError(f"{name} must be {n} integers, a row count for each rank, but is {listed}")
    return listed


def _python_number(count: object) -> Any:
    return count.item() if isinstance(count, Tensor | numpy.generic) else count


@constant_when_compiled
def _spec_and_size(
    kind: str, name: str, group: Group, op: str = "sum", src: int | None = None, pairs: tuple[tuple[int, int], ...] = ()
) -> tuple[str, int]:
    """Return the spec of a collective that is called from the user's current line, and the size of its group."""
    job = current_job()
    members = job.everyone if group is None else _group_ranks(group)
    line = traced_line() if torch.compiler.is_compiling() else None
    return _spec_among(kind, name, members, op, src, pairs, line or user_line()), len(members)


@lru_cache(maxsize=4096)
def _spec_among(
    kind: str, name: str, members: tuple[int, ...], op: str, src: int | None, pairs: Sequence[Sequence[int]], line: str
) -> str:
    """Build the spec. The user names ranks of the job in `src` and `pairs`, but a spec holds positions in the group."""

    def position(rank: int) -> int:
        if rank not in members:
            raise ValueError(f"{kind} names rank {rank}, but its group has only ranks {list(members)}")
        return members.index(rank)

    return collective_spec(
        kind,
        (members,),
        op=op,
        source=line,
        src=0 if src is None else position(src),
        pairs=[(position(sender), position(receiver)) for sender, receiver in pairs],
        name=f"permute(pairs={sorted(pairs, key=tuple)})" if pairs else name,
    )


def _group_ranks(group: object) -> tuple[int, ...]:
    """Return the ranks that `group` names. A process group is also kept, for accelerator tensors to use."""
    if isinstance(group, list | tuple | range):
        return tuple(group)
    if hasattr(group, "get_group"):
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in this group; only its members may call")
        raise TypeError(f"group must be a process group, a one-axis DeviceMesh or a list of ranks, not {group!r}")
    members = tuple(dist.get_process_group_ranks(group))
    if (device_transport := current_job().device_transport) is not None:
        device_transport.groups.setdefault(members, group)
    return members
