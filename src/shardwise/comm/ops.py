"""Starting a collective and waiting for it. Compiled programs call these functions, and `sw.comm` is built on them.

There are two pairs. `begin` returns a Python object, which `finish` takes. `start` and `wait` wrap that object in a
*ticket*, a tensor of one element, so that they can be operators in a graph: they are the kernels of
`torch.ops.shardwise.start` and `torch.ops.shardwise.wait`. A collective is described by a *spec*, the string that
`collective_spec` returns. Nothing here is differentiable.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.profiler import named
from shardwise.comm.call import CollectiveCall
from shardwise.comm.job import Job, current_job
from shardwise.comm.spec import collective_spec as collective_spec  # Callers of `start` take it from here too.
from shardwise.comm.spec import parse_spec
from shardwise.comm.transports import Transport
from shardwise.comm.transports.shm import prefer_huge_pages

_MAX_CACHED_CALLS = 4096  # Data-dependent splits would otherwise grow the cache for ever.
_TICKET = torch.empty(1, dtype=torch.float32, device="cpu")

# A call, its transport, the transport's handle and the results being filled.
InFlight = tuple[CollectiveCall, Transport, Any, list[Tensor]]


def start(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> Tensor:
    """Start a collective on a bucket of tensors, without blocking, and return the ticket for `wait`.

    Among n ranks, each tensor goes from `shape` to `[n, *shape]` in all_gather, and the other way in reduce_scatter.
    Otherwise it keeps its shape, whose first dimension must be n in all_to_all. With `splits` (the n row counts to
    send, then the n to receive), all_to_all is uneven instead. A rank that receives nothing, in permute or reduce, gets
    zeros.
    """
    return ticket_for(begin(inputs, spec, splits))


def ticket_for(in_flight: object) -> Tensor:
    """Return a new ticket that carries a running collective."""
    ticket = torch.empty_like(_TICKET)
    # As an attribute of the storage, it is reachable from every alias of the ticket, and is freed with the last one.
    ticket.untyped_storage().__dict__["in_flight"] = in_flight
    return ticket


def take_from_ticket(ticket: Tensor) -> Any:
    """Remove the running collective from a ticket that `ticket_for` made, and return it."""
    return ticket.untyped_storage().__dict__.pop("in_flight")


def wait(ticket: Tensor, inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> list[Tensor]:
    """Wait for a collective from `start`, and return its results, which are new contiguous tensors.

    A ticket can be waited for only once. `inputs` is passed only to keep a compiler from reusing their memory.
    """
    in_flight = ticket.untyped_storage().__dict__
    if "in_flight" not in in_flight:
        raise RuntimeError(f"this ticket for {parse_spec(spec).kind} was waited for already, or is a copy")
    results = finish(in_flight["in_flight"])
    del in_flight["in_flight"]
    return results


def exchange(inputs: Sequence[Tensor], spec: str) -> list[Tensor]:
    """Run a collective from start to end, and return its results."""
    return finish(begin(inputs, spec))


def start_rows(rows: Tensor, counts: Tensor, spec: str, back: bool) -> Tensor:
    """Start an uneven all-to-all whose splits are data-dependent. `row_splits` explains `counts` and `back`."""
    return start(*rows_call(rows, counts, spec, back))


def rows_call(rows: Tensor, counts: Tensor, spec: str, back: bool) -> tuple[list[Tensor], str, list[int]]:
    """Turn the arguments of `start_rows` into those of `start` or `begin`. Only the counted rows are sent."""
    splits = row_splits(counts, back)
    return [rows[: sum(splits[: len(splits) // 2])]], spec, splits


def wait_rows(ticket: Tensor, rows: Tensor, spec: str, length: int) -> Tensor:
    """Wait for `start_rows`, and return the rows that arrived, padded with zeros to `length` rows."""
    return padded(wait(ticket, [rows], spec)[0], length)


def row_splits(counts: Tensor, back: bool) -> list[int]:
    """Return the `splits` of an uneven all-to-all, which sends `counts[0]` rows to the members and gets `counts[1]`.

    With `back`, the rows travel the other way.
    """
    sent, received = counts.tolist()
    return [*received, *sent] if back else [*sent, *received]


def padded(rows: Tensor, length: int) -> Tensor:
    """Append rows of zeros until there are `length` rows."""
    return rows if len(rows) == length else torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])


def begin(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> InFlight:
    """Start a collective as `start` does, but return a Python object for `finish` in place of a ticket."""
    job = current_job()
    key: list[object] = [spec, *splits]
    buffers = []
    for x in inputs:
        key += x.shape, x.dtype, None if x.is_cpu else x.device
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
    """Wait for a collective from `begin`, and return its results."""
    call, transport, handle, results = in_flight
    with named("wait for", call.text):
        transport.wait(call, handle)
    if call.converts:
        return [result.to(dtype) for result, dtype in zip(results, call.dtypes, strict=True)]
    return results


def _plain_copy(x: Tensor) -> Tensor:
    """Return a contiguous copy, in which any lazy conjugation or negation has been carried out."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def _new_call(
    job: Job, key: tuple[object, ...], inputs: Sequence[Tensor], spec: str, splits: Sequence[int]
) -> tuple[CollectiveCall, Transport]:
    """Work out a collective's messages and its transport, and cache them in the job under `key`."""
    devices = {x.device for x in inputs} or {torch.device("cpu")}
    if len(devices) > 1:
        raise ValueError(f"the tensors of one collective must share a device, but are on {sorted(map(str, devices))}")
    shapes, dtypes = [x.shape for x in inputs], [x.dtype for x in inputs]
    call = CollectiveCall(parse_spec(spec), job.rank, shapes, dtypes, splits, devices.pop())
    if len(job.calls) >= _MAX_CACHED_CALLS:
        job.calls.clear()
    entry = job.calls[key] = call, job.transport_for(call)
    return entry


def _fake_start(inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> Tensor:
    return torch.empty(1, dtype=torch.float32, device="cpu")


def _fake_wait(ticket: Tensor, inputs: Sequence[Tensor], spec: str, splits: Sequence[int] = ()) -> list[Tensor]:
    return [x.new_empty(parse_spec(spec).result_shape(x.shape, splits)) for x in inputs]


def _fake_exchange(inputs: Sequence[Tensor], spec: str) -> list[Tensor]:
    return _fake_wait(inputs[0], inputs, spec)


def _fake_start_rows(rows: Tensor, counts: Tensor, spec: str, back: bool) -> Tensor:
    return _fake_start([rows], spec)


def _fake_wait_rows(ticket: Tensor, rows: Tensor, spec: str, length: int) -> Tensor:
    return rows.new_empty(length, *rows.shape[1:])


_library = torch.library.Library("shardwise", "FRAGMENT")
for _schema, _kernel, _fake in (
    ("start(Tensor[] inputs, str spec, SymInt[] splits=[]) -> Tensor", start, _fake_start),
    ("wait(Tensor ticket, Tensor[] inputs, str spec, SymInt[] splits=[]) -> Tensor[]", wait, _fake_wait),
    ("exchange(Tensor[] inputs, str spec) -> Tensor[]", exchange, _fake_exchange),
    ("start_rows(Tensor rows, Tensor counts, str spec, bool back) -> Tensor", start_rows, _fake_start_rows),
    ("wait_rows(Tensor ticket, Tensor rows, str spec, SymInt length) -> Tensor", wait_rows, _fake_wait_rows),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)
