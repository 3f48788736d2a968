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
from shardwise.comm.launch import group_timeout
from shardwise.comm.spec import REDUCING_KINDS
from shardwise.comm.topology import FAN, tree_groups
from shardwise.comm.transports import Transport
from shardwise.comm.transports.packing import deliver, flatten, pack_into, packed_bytes, pieces
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog
from shardwise.errors import RankError
from shardwise.source import user_line

_WIDENED = {torch.int16: torch.int32}  # NCCL has no such type.
_OLDER_NAMES = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}  # As in torch 2.11.
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}

_Launched = tuple[dist.Work, Callable[[], None]]  # And what puts its results in place.


class _Transfer(NamedTuple):
    launched: list[_Launched]
    checks: list[tuple[object, list[Tensor]]]  # The host's transfer for each twin, and its buffers.


def backend_name(device_type: str) -> str | None:
    """The default process group's backend for this kind of device."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(",")).get(device_type)


class DeviceTransport:
    def __init__(self, watchdog: Watchdog, host_transport: Callable[[tuple[int, ...]], Transport]) -> None:
        self._watchdog = watchdog
        self._host_transport = host_transport
        self.groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {tuple(range(dist.get_world_size())): None}

    def prepare(self, groups: Sequence[tuple[int, ...]], backend: str) -> None:
        for members in groups:
            if len(members) > 1 and members not in self.groups:
                self.groups[members] = dist.new_group(list(members), group_timeout(), backend)

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> _Transfer:
        if call.members not in self.groups:
            raise ValueError(
                f"{call.device.type} tensors need a process group of ranks {list(call.members)}; "
                "make one with torch.distributed.new_group, and pass it as group="
            )
        if call.prepared is None:
            # A call made by hand has no agreed program behind it, so small twins on the host compare the ranks.
            call.prepared = _host_twins(call) if call.spec.name else []
        checks = []
        for twin in call.prepared:
            buffers_of_twin = _row_count_buffers(call) if twin.shapes else []
            checks.append((self._host_transport(call.members).start(twin, buffers_of_twin), buffers_of_twin))
        launch = _launch_all_to_all if call.spec.kind in ("all_to_all", "permute") else _launch_by_type
        return _Transfer(launch(call, flatten(buffers), self.groups[call.members]), checks)

    def wait(self, call: CollectiveCall, transfer: _Transfer) -> None:
        for twin, (check, buffers) in zip(call.prepared, transfer.checks, strict=True):
            self._host_transport(call.members).wait(twin, check)
            if buffers:
                self._compare_row_counts(call, buffers[1].tolist())
        for work, finish in transfer.launched:
            wait_for_torch(work.wait, call.text, self._watchdog)
            finish()

    def _compare_row_counts(self, call: CollectiveCall, told: list[int]) -> None:
        """`told` has two numbers from each member: the rows that it sends this rank, and those that it expects."""
        size = len(call.members)
        for member, peer in enumerate(call.members):
            sends, expects = told[2 * member : 2 * member + 2]
            if (expects, sends) != (call.splits[member], call.splits[size + member]):
                rank = self._watchdog.rank
                peer_call = f"one that sends rank {rank} {sends} rows, and expects {expects} from it"
                self._watchdog.fail_disagreement(call.text, peer, peer_call)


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


def _host_twins(call: CollectiveCall) -> list[CollectiveCall]:
    """Calls on the host that pass for this one: empty ones in the groups of a tree, or an exchange of row counts."""
    size, rank = len(call.members), call.members[call.own]
    # Row counts take a message for each pair, which a large group spends only on counts that the user gave.
    if call.splits and (size <= FAN or not call.spec.is_internal):
        twins = [CollectiveCall(call.spec, rank, [(2 * size,)], [torch.int64], [2] * (2 * size))]
    else:
        groups = [tuple(call.members[at] for at in places) for places in tree_groups(call.own, size) if len(places) > 1]
        twins = [CollectiveCall(replace(call.spec, kind="all_gather", groups=(g,)), rank, [], []) for g in groups]
    for twin in twins:
        twin.digest, twin.text = call.digest, call.text
    return twins


def _row_count_buffers(call: CollectiveCall) -> list[Tensor]:
    """For each member, the rows that this rank sends it and expects from it; and room for the members' own."""
    counts = torch.tensor(call.splits, dtype=torch.int64, device="cpu").view(2, -1).t().flatten()
    return [counts, torch.empty_like(counts)]


def _launch_by_type(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> list[_Launched]:
    """The backend's own collective: once for what is only moved, as bytes, or once for each type that is reduced."""
    by_type: dict[torch.dtype, list[list[Tensor]]] = {}
    for pair in zip(flat[: len(call.shapes)], flat[len(call.shapes) :], strict=True):
        dtype = pair[0].dtype.to_real() if call.spec.kind in REDUCING_KINDS else torch.uint8
        if pair[0].numel():
            by_type.setdefault(dtype, []).append([x.view(torch.uint8 if dtype == torch.bool else dtype) for x in pair])
    ops = {dtype: "max" if (dtype, call.spec.op) == (torch.bool, "sum") else call.spec.op for dtype in by_type}
    return [_launch(call, ops[dtype], pairs, group) for dtype, pairs in by_type.items()]


def _launch(call: CollectiveCall, op: str, pairs: list[list[Tensor]], group: dist.ProcessGroup | None) -> _Launched:
    kind, n, dtype = call.spec.kind, len(call.members), pairs[0][0].dtype
    inputs = [given.view(n if kind == "reduce_scatter" else 1, -1).to(_WIDENED.get(dtype, dtype)) for given, _ in pairs]
    results = [result.view(n if kind == "all_gather" else 1, -1) for _, result in pairs]
    if flags_nan := op != "sum" and dtype.is_floating_point:  # The backend's max and min need not carry NaN.
        inputs += [given.isnan().to(dtype) * (1 if op == "max" else -1) for given in inputs]
    is_direct = len(inputs) == 1 and dtype not in _WIDENED and not call.receives_nothing
    received = results[0] if is_direct else inputs[0].new_empty(len(results[0]), sum(x.shape[1] for x in inputs))
    options: dict[str, Any] = {"group": group, "async_op": True} | ({"op": _OPS[op]} if kind in REDUCING_KINDS else {})
    if kind in ("all_gather", "reduce_scatter"):
        collective = getattr(dist, f"{kind}_single", None) or getattr(dist, _OLDER_NAMES[kind])
        work = collective(received.view(-1), (inputs[0] if is_direct else torch.cat(inputs, 1)).view(-1), **options)
    else:
        root = [] if kind == "all_reduce" else [call.members[call.spec.src]]
        work = getattr(dist, kind)(torch.cat(inputs, 1, out=received), *root, **options)

    def finish() -> None:
        values, *flags = received.chunk(2, 1) if flags_nan else [received]
        if not is_direct and not call.receives_nothing:
            values = values.masked_fill(flags[0] != 0, torch.nan) if flags else values.to(dtype)
            torch.split_with_sizes_copy(values, [result.shape[1] for result in results], 1, out=results)

    return work, finish


def _launch_all_to_all(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> list[_Launched]:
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
    return [(work, lambda: deliver(flat, step, own, messages))]
