"""Runs collectives on accelerator tensors, over the backend that the job's process group has for their device.

With NCCL, starting and waiting only order streams: the host does not wait for the device. The backend does not notice
when ranks disagree about a call. So a call with a name, which no agreed program stands behind, is accompanied by *host
checks*: tiny collectives on a CPU transport, which does notice.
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

_Launched = tuple[dist.Work, Callable[[], None]]  # The backend's work, and a function that puts its results in place.


class _DeviceHandle(NamedTuple):
    launched: list[_Launched]
    checks: list[tuple[object, list[Tensor]]]  # The handle and the buffers of each host check.


def backend_name(device_type: str) -> str | None:
    """Return the default process group's backend for this kind of device, or None if it has none."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(",")).get(device_type)


class DeviceTransport:
    """The transport for accelerator tensors. `groups` has the process group for each tuple of ranks."""

    def __init__(self, watchdog: Watchdog, host_transport: Callable[[tuple[int, ...]], Transport]) -> None:
        self._watchdog = watchdog
        self._host_transport = host_transport
        self.groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {tuple(range(dist.get_world_size())): None}

    def prepare(self, groups: Sequence[tuple[int, ...]], backend: str) -> None:
        """Make a process group for each of these groups that has none yet. Every rank of the job must call this."""
        for members in groups:
            if len(members) > 1 and members not in self.groups:
                self.groups[members] = dist.new_group(list(members), group_timeout(), backend)

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> _DeviceHandle:
        if call.members not in self.groups:
            raise ValueError(
                f"{call.device.type} tensors need a process group of ranks {list(call.members)}; "
                "make one with torch.distributed.new_group, and pass it as group="
            )
        if call.prepared is None:
            call.prepared = _host_checks(call) if call.spec.name else []
        checks = []
        for check_call in call.prepared:
            check_buffers = _row_count_buffers(call) if check_call.shapes else []
            checks.append((self._host_transport(call.members).start(check_call, check_buffers), check_buffers))
        launch = _launch_all_to_all if call.spec.kind in ("all_to_all", "permute") else _launch_by_type
        return _DeviceHandle(launch(call, flatten(buffers), self.groups[call.members]), checks)

    def wait(self, call: CollectiveCall, handle: _DeviceHandle) -> None:
        for check_call, (check_handle, buffers) in zip(call.prepared, handle.checks, strict=True):
            self._host_transport(call.members).wait(check_call, check_handle)
            if buffers:
                self._compare_row_counts(call, buffers[1].tolist())
        for work, finish in handle.launched:
            wait_for_torch(work.wait, call.text, self._watchdog)
            finish()

    def _compare_row_counts(self, call: CollectiveCall, counts: list[int]) -> None:
        """Fail the job unless the members' row counts match this rank's.

        `counts` has two numbers from each member: the rows that it sends this rank, and those that it expects from it.
        """
        size = len(call.members)
        for member, peer in enumerate(call.members):
            sends, expects = counts[2 * member : 2 * member + 2]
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


def _host_checks(call: CollectiveCall) -> list[CollectiveCall]:
    """Return the CPU collectives that check that all members are in this call. They carry its digest and its text.

    They are either one exchange of the row counts, or an empty collective in each of this rank's groups of a tree.
    """
    size, rank = len(call.members), call.members[call.own]
    # Row counts take a message for each pair, which a large group spends only on counts that the user gave.
    if call.splits and (size <= FAN or not call.spec.is_internal):
        checks = [CollectiveCall(call.spec, rank, [(2 * size,)], [torch.int64], [2] * (2 * size))]
    else:
        checks = []
        for positions in tree_groups(call.own, size):
            if len(positions) > 1:
                group = tuple(call.members[position] for position in positions)
                checks.append(CollectiveCall(replace(call.spec, kind="all_gather", groups=(group,)), rank, [], []))
    for check_call in checks:
        check_call.digest, check_call.text = call.digest, call.text
    return checks


def _row_count_buffers(call: CollectiveCall) -> list[Tensor]:
    """Return the input and the result of the check of row counts. The input has (sent, expected) for each member."""
    counts = torch.tensor(call.splits, dtype=torch.int64, device="cpu").view(2, -1).t().flatten()
    return [counts, torch.empty_like(counts)]


def _launch_by_type(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> list[_Launched]:
    """Start the backend's own collective: once for each dtype of a reduction, or else once for all tensors as bytes."""
    by_type: dict[torch.dtype, list[list[Tensor]]] = {}
    for given, result in zip(flat[: len(call.shapes)], flat[len(call.shapes) :], strict=True):
        dtype = given.dtype.to_real() if call.spec.kind in REDUCING_KINDS else torch.uint8
        if given.numel():
            sent_as = torch.uint8 if dtype == torch.bool else dtype
            by_type.setdefault(dtype, []).append([given.view(sent_as), result.view(sent_as)])
    launched = []
    for dtype, pairs in by_type.items():
        op = "max" if dtype == torch.bool and call.spec.op == "sum" else call.spec.op  # Booleans sum as `or`.
        launched.append(_launch(call, op, pairs, group))
    return launched


def _launch(call: CollectiveCall, op: str, pairs: list[list[Tensor]], group: dist.ProcessGroup | None) -> _Launched:
    """Start one backend collective on (input, result) pairs of one dtype. Several pairs go as one buffer."""
    kind, n, dtype = call.spec.kind, len(call.members), pairs[0][0].dtype
    inputs = [given.view(n if kind == "reduce_scatter" else 1, -1).to(_WIDENED.get(dtype, dtype)) for given, _ in pairs]
    results = [result.view(n if kind == "all_gather" else 1, -1) for _, result in pairs]
    # The backend's max and min may drop a NaN, so a flag that marks it travels beside each element.
    sends_nan_flags = op != "sum" and dtype.is_floating_point
    if sends_nan_flags:
        inputs += [given.isnan().to(dtype) * (1 if op == "max" else -1) for given in inputs]
    # A direct call receives straight into the result. Any other receives into a buffer, which `finish` unpacks.
    is_direct = len(inputs) == 1 and dtype not in _WIDENED and not call.receives_nothing
    received = results[0] if is_direct else inputs[0].new_empty(len(results[0]), sum(x.shape[1] for x in inputs))
    options: dict[str, Any] = {"group": group, "async_op": True}
    if kind in REDUCING_KINDS:
        options["op"] = _OPS[op]
    if kind in ("all_gather", "reduce_scatter"):
        collective = getattr(dist, f"{kind}_single", None) or getattr(dist, _OLDER_NAMES[kind])
        work = collective(received.view(-1), (inputs[0] if is_direct else torch.cat(inputs, 1)).view(-1), **options)
    else:
        root = [] if kind == "all_reduce" else [call.members[call.spec.src]]
        work = getattr(dist, kind)(torch.cat(inputs, 1, out=received), *root, **options)

    def finish() -> None:
        if is_direct or call.receives_nothing:
            return
        if sends_nan_flags:
            values, flags = received.chunk(2, 1)
            values = values.masked_fill(flags != 0, torch.nan)
        else:
            values = received.to(dtype)
        torch.split_with_sizes_copy(values, [result.shape[1] for result in results], 1, out=results)

    return work, finish


def _launch_all_to_all(call: CollectiveCall, flat: list[Tensor], group: dist.ProcessGroup | None) -> list[_Launched]:
    """Start an all-to-all or a permute as one all-to-all of bytes. This rank's own part is copied locally."""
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
