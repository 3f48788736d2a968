"""Accelerator tensors, over the backend that the job's process group has for their device.

With NCCL, starting and waiting only order streams: the host does not wait for the device.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.comm.call import CollectiveCall
from shardwise.comm.transports import Transport
from shardwise.comm.transports.packing import deliver, flatten, pack_into, packed_bytes, pieces
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog
from shardwise.errors import RankError
from shardwise.source import user_line

_NATIVE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_Launched = tuple[dist.Work, Callable[[], None]]  # And what puts its results in place.


class _Transfer(NamedTuple):
    work: dist.Work
    finish: Callable[[], None]
    check: Any


def backend_name(device_type: str) -> str | None:
    """The default process group's backend for this kind of device."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(",")).get(device_type)


class DeviceTransport:
    def __init__(self, watchdog: Watchdog, host_transport: Callable[[tuple[int, ...]], Transport]) -> None:
        self._watchdog = watchdog
        self._host_transport = host_transport
        self.groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {tuple(range(dist.get_world_size())): None}

    def prepare(self, groups: Sequence[tuple[int, ...]]) -> None:
        for members in groups:
            if len(members) > 1 and members not in self.groups:
                self.groups[members] = dist.new_group(list(members))

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> _Transfer:
        if call.members not in self.groups:
            raise ValueError(
                f"{call.device.type} tensors need a process group of ranks {list(call.members)}; "
                "make one with torch.distributed.new_group, and pass it as group="
            )
        check = None
        if call.spec.name:
            # A call made by hand has no agreed program behind it, so an empty twin on the host compares the ranks.
            call.prepared = call.prepared or _empty_twin(call)
            check = self._host_transport(call.members).start(call.prepared, _twin_buffers(call.prepared))
        launch = _launch_native if _is_native(call, buffers) else _launch_all_to_all
        return _Transfer(*launch(call, flatten(buffers), self.groups[call.members]), check)

    def wait(self, call: CollectiveCall, transfer: _Transfer) -> None:
        if call.spec.name:
            self._host_transport(call.members).wait(call.prepared, transfer.check)
        wait_for_torch(transfer.work.wait, call.text, self._watchdog)
        transfer.finish()


def wait_for_torch(wait: Callable[[], Any], call: str, watchdog: Watchdog | None) -> Any:
    """Run one of torch.distributed's waits. Its failure becomes a `RankError`, which names any rank that has gone."""
    try:
        return wait()
    except RuntimeError as error:
        if watchdog is None:
            raise RankError(f"torch.distributed failed in {call} at {user_line()}: {error}") from error
        time.sleep(SLICE_SECONDS)  # The watchdog may hear of a death just after the backend.
        fates = "".join(f"rank {peer} {fate}; " for peer, fate in sorted(watchdog.gone.items()))
        watchdog.fail(f"{fates}rank {watchdog.rank} failed in {call} at {user_line()}: {error}")


def _empty_twin(call: CollectiveCall) -> CollectiveCall:
    """A call that moves a byte for each row of an uneven all-to-all, or nothing, and passes for this one."""
    shapes = [call.shapes[0][:1]] if call.splits else []
    spec = call.spec if call.splits else replace(call.spec, kind="all_gather")
    twin = CollectiveCall(spec, call.members[call.own], shapes, [torch.uint8] * len(shapes), call.splits)
    twin.digest, twin.text = call.digest, call.text
    return twin


def _twin_buffers(twin: CollectiveCall) -> list[Tensor]:
    return [torch.empty(shape, dtype=torch.uint8, device="cpu") for shape in twin.shapes + twin.result_shapes]


def _is_native(call: CollectiveCall, buffers: list[Tensor]) -> bool:
    """Whether the backend's own collective fits. Its max and min need not carry NaN, so they do not."""
    return (
        call.spec.kind in ("all_reduce", "all_gather", "reduce_scatter")
        and call.spec.op == "sum"
        and len(set(call.wire_dtypes)) == 1
        and call.wire_dtypes[0] in _NATIVE_DTYPES
        and any(buffer.numel() for buffer in buffers)
    )


def _launch_native(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> _Launched:
    kind, n, count = call.spec.kind, len(call.members), len(call.shapes)
    rows_in, rows_out = n if kind == "reduce_scatter" else 1, n if kind == "all_gather" else 1
    inputs = [part.view(rows_in, len(part) // rows_in) for part in flat[:count]]
    results = [part.view(rows_out, len(part) // rows_out) for part in flat[count:]]
    widths = [result.shape[1] for result in results]
    received = results[0] if count == 1 else results[0].new_empty(rows_out, sum(widths))
    if kind == "all_reduce":
        work = dist.all_reduce(torch.cat(inputs, 1, out=received), group=group, async_op=True)
    else:
        sent = inputs[0] if count == 1 else torch.cat(inputs, 1)
        collective = dist.all_gather_into_tensor if kind == "all_gather" else dist.reduce_scatter_tensor
        work = collective(received.view(-1), sent.view(-1), group=group, async_op=True)

    def finish() -> None:
        if count > 1:
            torch.split_with_sizes_copy(received, widths, 1, out=results)

    return work, finish


def _launch_all_to_all(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> _Launched:
    step, own = call.direct_round, call.own
    outgoing = [pieces(flat, spans) if member != own else [] for member, spans in enumerate(step.sends)]
    incoming = [pieces(flat, spans) if member != own else [] for member, spans in enumerate(step.receives)]
    sent_sizes, received_sizes = list(map(packed_bytes, outgoing)), list(map(packed_bytes, incoming))
    sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=call.device)
    received = torch.empty(sum(received_sizes), dtype=torch.uint8, device=call.device)
    for message, parts in zip(sent.split(sent_sizes), outgoing, strict=True):
        pack_into(message, parts)
    work = dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group, async_op=True)
    messages = {member: message for member, message in enumerate(received.split(received_sizes)) if member != own}
    return work, lambda: deliver(flat, step, own, messages)
