"""`EmbeddingBags` and `EmbeddingSequences`, the modules that hold sharded tables.

Building one plans where the tables go (`planner.py`). A call sends ids to the ranks that hold their rows (`batch.py`),
and those send vectors back (`lookup.py`).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm.devices import device_sharers
from shardwise.comm.job import current_job
from shardwise.comm.pending import Pending
from shardwise.compiler.search.hardware import Hardware
from shardwise.embedding.batch import Prefetched, SentBatch
from shardwise.embedding.jagged import Jagged
from shardwise.embedding.lookup import look_up
from shardwise.embedding.optimizers import FusedUpdate
from shardwise.embedding.planner import DEFAULT_BATCH, plan_tables
from shardwise.embedding.replicas import guard_tables
from shardwise.embedding.table import Table, checked_tables
from shardwise.embedding.weights import TableWeight
from shardwise.embedding.wiring import Wiring
from shardwise.errors import CaptureError, Error
from shardwise.frontend.guards.kinds import EagerOnly
from shardwise.runtime.budget import reserve_memory
from shardwise.runtime.measure import job_hardware
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.optimizers import install_optimizer_hooks
from shardwise.tensor.unplanned import default_device

Batch = Mapping[str, Jagged]

# When no sharding has to be chosen, this is good enough for spreading the tables over ranks, so nothing is measured.
_NOMINAL_HARDWARE = Hardware(flops=1e11, memory_bandwidth=2e10, link_bandwidth=5e9, link_latency=2e-5)
_REFUSAL = (
    "holds sharded embedding tables, whose transfers depend on the ids. Compile only the dense part, call the "
    "tables outside it, and pass in the Pending that they return: as sw.from_local(pending) for sw.compile."
)
_stays_eager = torch.compiler.disable(reason=f"the module {_REFUSAL}")


class _ShardedTables(nn.Module, EagerOnly):
    """The base of `EmbeddingBags` and `EmbeddingSequences`. Each table is a submodule, under the table's name."""

    refusal = _REFUSAL

    def __init__(
        self,
        tables: Mapping[str, Table],
        pooled: bool,
        length: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        **planning: Any,
    ) -> None:
        super().__init__()
        self._tables = tables = checked_tables(tables)
        device = torch.device(device or default_device())
        dtype = dtype or torch.get_default_dtype()
        if dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            raise TypeError(f"tables hold float32, float64, bfloat16 or float16, not {dtype}")
        if device.type == "meta":
            raise ValueError("each rank builds only its share, so tables need no meta device. See plan_tables.")
        job = current_job()
        facts = {}
        for index, (name, table) in enumerate(tables.items()):
            facts[f"table {index}"] = f"{name!r}: {replace(table, init=None)}"  # A function's repr has its address.
        agree_on(facts | {"the dtype": str(dtype), "the length": str(length)}, "the embedding tables", job)
        sharers = device_sharers(job, device)
        if planning["hardware"] is None:
            has_choices = job.size > 1 and any(table.sharding is None for table in tables.values())
            planning["hardware"] = job_hardware(job, device, sharers) if has_choices else _NOMINAL_HARDWARE
        self.plan = job.share(lambda: plan_tables(tables, job.size, dtype=dtype, pooled=pooled, **planning))
        reserve_memory(self, device, max(self.plan.bytes))
        self._wiring = Wiring(tables, self.plan, job.rank, pooled, length)
        self._update: FusedUpdate | None = None
        for name in tables:  # `add_module` would refuse a table called "type" or "plan".
            self._modules[name] = TableWeight(self.plan[name], job.rank, job.size, device, dtype)
        self.reset_parameters()
        if job.size > 1:
            install_optimizer_hooks()
            guard_tables()

    def reset_parameters(self) -> None:
        """Initialise the tables again, with a seed from rank 0's random generator. Every rank must call it."""
        job = current_job()
        own_seed = int(torch.randint(2**32, (), device="cpu"))
        seed = job.share(lambda: own_seed)

        def fill() -> None:
            next_seed = seed
            for name, table in self._tables.items():
                next_seed = self[name].fill(table, next_seed)

        job.collect(fill)

    def __getitem__(self, table: str) -> TableWeight:
        """Return the submodule whose `weight` is this rank's part of a table. That part may be empty."""
        return self._modules[table]  # type: ignore[return-value]

    @_stays_eager
    def prefetch(self, batch: Batch) -> Prefetched:
        """Start sending a batch's ids, and return at once. Later, call the module with the result in place of the
        batch.

        Every rank must call it. If any rank's batch is invalid, that later call raises the error.
        """
        return Prefetched(SentBatch(batch, self._wiring, self._weights()[0]))

    @_stays_eager
    def forward(self, batch: Batch | Prefetched) -> Pending:
        """Start looking up this rank's samples, and return a `Pending` of their vectors.

        Every rank must call it, even one with no samples.
        """
        weights = self._weights()
        sent = batch._sent if isinstance(batch, Prefetched) else SentBatch(batch, self._wiring, weights[0])
        if sent.wiring is not self._wiring:
            raise ValueError("this batch was prefetched by other tables. Pass it to those, or pass the batch itself.")
        return look_up(sent, weights, self._update)

    def update_in_backward(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Make backward step `optimizer` on each table as its gradient arrives, and leave `.grad` alone.

        That saves time and memory, but gradients no longer add up: each lookup makes one update. Pass None to turn it
        off. A backward pass after `GradScaler.scale` is an error, since nothing could unscale the gradients.
        """
        if not (optimizer is None or isinstance(optimizer, torch.optim.Optimizer)):
            raise TypeError(f"pass an optimizer that was made on this module's parameters(), not {optimizer!r}")
        update = None if optimizer is None else FusedUpdate(optimizer)
        if update is not None and not any(map(update.group_of, self.parameters())):
            raise ValueError("this optimizer has none of the tables. Make it on this module's parameters().")
        self._update = update

    def _weights(self) -> list[Tensor]:
        """Return this rank's part of each table, after checking that a lookup is possible here."""
        if torch.compiler.is_compiling():
            raise CaptureError(f"{type(self).__name__} {self.refusal}")
        job, wiring = current_job(), self._wiring
        if (job.rank, job.size) != (wiring.rank, wiring.ranks):
            raise Error(
                f"these tables were built on rank {wiring.rank} of {wiring.ranks}, but this is rank {job.rank} of "
                f"{job.size}. Build them in this job, and fill them with sw.load."
            )
        weights: list[Tensor] = [self[name].weight for name in self._tables]
        if len(kinds := {f"{weight.dtype} on {weight.device}" for weight in weights}) > 1:
            raise TypeError(f"one module's tables travel together, so they cannot be {' and '.join(sorted(kinds))}")
        return weights


class EmbeddingBags(_ShardedTables):
    """Embedding tables that are spread over the job's ranks, and that pool bags of ids as `nn.EmbeddingBag` does.

    Every rank builds the module with the same `tables`, and holds only its share. `batch`, `memory` and `hardware`
    guide the planner: see `plan_tables`.

    A call takes this rank's samples as `{feature: Jagged}`, and returns a `Pending` of their pooled vectors: `[samples,
    sum of dims]`, in the order of the tables and of their features. Gradients are sparse, and are those of the sum of
    all ranks' losses.

    Attributes:
        plan: Where each table is, and why.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        *,
        batch: int = DEFAULT_BATCH,
        memory: int | str | None = None,
        hardware: Hardware | str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, True, None, device, dtype, batch=batch, memory=memory, hardware=hardware)

    @property
    def columns(self) -> dict[str, slice]:
        """The columns of the result that hold each feature. One that looks up several tables is `feature@table`."""
        return self._wiring.columns()


class EmbeddingSequences(_ShardedTables):
    """Like `EmbeddingBags`, but without pooling: every id gets its own vector. All tables must have the same `dim`.

    The result is `[ids, dim]`, feature after feature. With `length` it is `[samples, features, length, dim]`, where
    each sequence is padded with zeros, so that its shape does not depend on the ids. The zeros are not sent.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        *,
        length: int | None = None,
        batch: int = DEFAULT_BATCH,
        memory: int | str | None = None,
        hardware: Hardware | str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if len(dims := {table.dim for table in checked_tables(tables).values()}) > 1:
            raise ValueError(f"these tables must have one dim, not {sorted(dims)}. Use one module for each dim.")
        if any(table.pooling == "mean" for table in tables.values()):
            raise ValueError("EmbeddingSequences does not pool. Leave pooling= out, or use EmbeddingBags.")
        if not (length is None or (isinstance(length, int) and length > 0)):
            raise ValueError(f"length must be a whole number above zero, or None, not {length!r}")
        super().__init__(tables, False, length, device, dtype, batch=batch, memory=memory, hardware=hardware)
