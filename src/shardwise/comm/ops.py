"""The one start and wait: what the compiler emits, and what `sw.comm` is built on.

`start` and `wait` are also the kernels of `torch.ops.shardwise.start` and `torch.ops.shardwise.wait`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.profiler import named
from shardwise.comm.call import CollectiveCall
from shardwise.comm.job import Job, current_job
from shardwise.comm.spec import parse_spec, transfer_spec
from shardwise.comm.transports import Transport
from shardwise.comm.transports.shm import prefer_huge_pages

__all__ = ["start", "transfer_spec", "wait"]

_CACHED_CALLS = 4096  # Data-dependent splits would otherwise grow the cache for ever.
_TICKET = torch.empty(1, dtype=torch.float32, device="cpu")

# A call, its transport, the transport's handle and the results being filled.
InFlight = tuple[CollectiveCall, Transport, Any, list[Tensor]]


def start(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> Tensor:
    """Begin a collective on a bucket of tensors, without blocking. Returns the ticket for `wait`.

    Among n ranks, each tensor goes from `shape` to `[n, *shape]` in all_gather, the other way in reduce_scatter, and
    otherwise keeps its shape, which is `[n, *shape]` in all_to_all. With `splits` (the n row counts to send, then the
    n to receive) all_to_all is uneven instead. A rank that receives nothing, in permute or reduce, gets zeros.
    """
    return ticket_for(begin(inputs, spec, splits))


def ticket_for(in_flight: object) -> Tensor:
    ticket = torch.empty_like(_TICKET)
    # On the storage, the transfer follows every alias of the ticket, and is freed with a dropped one.
    ticket.untyped_storage().__dict__["in_flight"] = in_flight
    return ticket


def redeemed(ticket: Tensor) -> Any:
    return ticket.untyped_storage().__dict__.pop("in_flight")


def wait(ticket: Tensor, inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> list[Tensor]:
    """The fresh, contiguous results of a `start`, once. `inputs` only keeps a compiler from reusing their memory."""
    in_flight = ticket.untyped_storage().__dict__
    if "in_flight" not in in_flight:
        raise RuntimeError(f"this ticket for {parse_spec(spec).kind} was waited for already, or is a copy")
    results = finish(in_flight["in_flight"])
    del in_flight["in_flight"]
    return results


def exchange(inputs: Sequence[Tensor], spec: str) -> list[Tensor]:
    """A start and its wait, with nothing between them."""
    return finish(begin(inputs, spec))


def start_rows(rows: Tensor, counts: Tensor, spec: str, back: bool) -> Tensor:
    """An uneven all-to-all whose splits are data."""
    return start(*rows_call(rows, counts, spec, back))


def rows_call(rows: Tensor, counts: Tensor, spec: str, back: bool) -> tuple[list[Tensor], str, list[int]]:
    """The arguments of `start` or `begin` for it. Rows beyond those that are counted are not sent."""
    splits = row_splits(counts, back)
    return [rows[: sum(splits[: len(splits) // 2])]], spec, splits


def wait_rows(ticket: Tensor, rows: Tensor, spec: str, length: int) -> Tensor:
    return padded(wait(ticket, [rows], spec)[0], length)


def row_splits(counts: Tensor, back: bool) -> list[int]:
    sent, received = counts.tolist()[:: -1 if back else 1]
    return [*sent, *received]


def padded(rows: Tensor, length: int) -> Tensor:
    return rows if len(rows) == length else torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])


def begin(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> InFlight:
    """`start`, for callers that need no tensor to stand for the transfer."""
    job = current_job()
    key: list[object] = [spec, *splits]
    buffers = []
    for x in inputs:
        key += x.shape, x.dtype, x.is_cpu or x.device
        buffers.append(x if x.is_contiguous() and not (x.is_conj() or x.is_neg()) else _plain_copy(x))
    call, transport = job.calls.get(tuple(key)) or _new_call(job, tuple(key), inputs, spec, splits)
    if job.watchdog.failure is not None:
        job.watchdog.refuse(call.text)
    if call.converts:
        buffers = [x.detach().to(dtype) for x, dtype in zip(buffers, call.wire_dtypes, strict=True)]
    allocate = torch.zeros if call.receives_nothing else torch.empty
    results = []
    for sizes, dtype in call.result_types:
        results.append(allocate(*sizes, dtype=dtype, device=call.device))
    for index in call.large_results:
        prefer_huge_pages(results[index])
    with named("start", call.text):
        return call, transport, transport.start(call, buffers + results), results


def finish(in_flight: InFlight) -> list[Tensor]:
    call, transport, transfer, results = in_flight
    with named("wait for", call.text):
        transport.wait(call, transfer)
    if call.converts:
        return [result.to(dtype) for result, dtype in zip(results, call.dtypes, strict=True)]
    return results


def _plain_copy(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def _new_call(
    job: Job, key: tuple[object, ...], inputs: Sequence[Tensor], spec: str, splits: Sequence[int]
) -> tuple[CollectiveCall, Transport]:
    devices = {x.device for x in inputs} or {torch.device("cpu")}
    if len(devices) > 1:
        raise ValueError(f"the tensors of one collective must share a device, but are on {sorted(map(str, devices))}")
    shapes, dtypes = [x.shape for x in inputs], [x.dtype for x in inputs]
    call = CollectiveCall(parse_spec(spec), job.rank, shapes, dtypes, splits, devices.pop())
    if len(job.calls) >= _CACHED_CALLS:
        job.calls.clear()
    entry = job.calls[key] = call, job.transport_for(call)
    return entry


def _fake_start(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> Tensor:
    return torch.empty(1, dtype=torch.float32, device="cpu")


def _fake_wait(ticket: Tensor, inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> list[Tensor]:
    return [x.new_empty(parse_spec(spec).result_shape(x.shape, splits)) for x in inputs]


def _fake_wait_rows(ticket: Tensor, rows: Tensor, spec: str, length: int) -> Tensor:
    return rows.new_empty(length, *rows.shape[1:])


_library = torch.library.Library("shardwise", "FRAGMENT")
for _schema, _kernel, _fake in (
    ("start(Tensor[] inputs, str spec, SymInt[] splits=[]) -> Tensor", start, _fake_start),
    ("wait(Tensor ticket, Tensor[] inputs, str spec, SymInt[] splits=[]) -> Tensor[]", wait, _fake_wait),
    (
        "exchange(Tensor[] inputs, str spec) -> Tensor[]",
        exchange,
        lambda inputs, spec: _fake_wait(inputs[0], inputs, spec),
    ),
    (
        "start_rows(Tensor rows, Tensor counts, str spec, bool back) -> Tensor",
        start_rows,
        lambda *_: _fake_start([], ""),
    ),
    ("wait_rows(Tensor ticket, Tensor rows, str spec, SymInt length) -> Tensor", wait_rows, _fake_wait_rows),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)
