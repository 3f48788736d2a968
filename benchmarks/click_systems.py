"""The click model of clicks.py, under shardwise and under TorchRec."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from systems import System
from torch import nn

import shardwise as sw

NAMES = [f"t{index}" for index in range(26)]
ROWS, DIM, LONGEST, BATCH, HIDDEN = 100_000, 64, 10, 4096, 256
BATCHES = 3  # Taken in turn. Fewer than the checked steps, so that the check sees the tables' updates.
DENSE_RATE, TABLE_RATE = 0.05, 100.0


@dataclass(frozen=True)
class Clicks:
    is_skewed: bool
    train = True

    def own_batches(self, spread=1):
        """This rank's ids and lengths, table after table, and its labels. Skewed ids follow Zipf's law."""
        scattered = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
        generator, samples = torch.Generator().manual_seed(1 + dist.get_rank()), BATCH // dist.get_world_size()
        for _ in range(BATCHES):
            lengths = torch.randint(LONGEST + 1, (len(NAMES) * samples,), generator=generator)
            draws = torch.rand(int(lengths.sum()), generator=generator, dtype=torch.float64)
            ids = scattered[(ROWS**draws - 1 if self.is_skewed else ROWS * draws).long()] * spread
            yield ids, lengths, torch.randint(2, (samples,), generator=generator).float()


def first_values(name):
    return torch.rand(ROWS, DIM, generator=torch.Generator().manual_seed(NAMES.index(name))).sub_(0.5)


class Top(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(len(NAMES) * DIM, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, pooled, labels):
        return F.binary_cross_entropy_with_logits(self.layers(pooled)[:, 0], labels)


def dense_step(top, optimizer, pooled, labels):
    loss = top(pooled, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def shardwise(workload, fused=True, spread=1):
    """With `spread`, the tables have that many times the rows, and the same ids lie that much further apart."""
    table = sw.embedding.Table(ROWS * spread, DIM, ids_per_bag=LONGEST / 2, init=nn.init.zeros_)
    bags, top = sw.embedding.EmbeddingBags(dict.fromkeys(NAMES, table), batch=BATCH // 2), Top()
    for name in NAMES:
        bags[name].load_state_dict({"weight": first_values(name).repeat_interleave(spread, 0)})
    table_optimizer = torch.optim.SGD(bags.parameters(), TABLE_RATE)
    bags.update_in_backward(table_optimizer if fused else None)
    compiled, optimizer = sw.compile(dense_step, fullgraph=True), torch.optim.SGD(top.parameters(), DENSE_RATE)
    batches = itertools.cycle(list(workload.own_batches(spread)))

    def prefetch():
        ids, lengths, labels = next(batches)
        return bags.prefetch(sw.embedding.Jagged.from_keyed(NAMES, ids, lengths)), labels

    upcoming = prefetch()

    def step():
        nonlocal upcoming
        (ahead, labels), upcoming = upcoming, prefetch()
        loss = compiled(top, optimizer, sw.from_local(bags(ahead)), sw.from_local(labels))
        table_optimizer.step()
        table_optimizer.zero_grad()
        return loss

    return step


def torchrec(workload, sharding="table", pipelined=False, compiled=False):
    import torchrec
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            configs = [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in NAMES]
            self.bags, self.top = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")), Top()

        def forward(self, batch):
            loss = self.top(self.bags(batch.sparse_features).values(), batch.labels)
            return loss, loss.detach()

    model, cpu = Model(), torch.device("cpu")
    apply_optimizer_in_backward(torch.optim.SGD, model.bags.parameters(), {"lr": TABLE_RATE})
    ways = {
        "table": lambda index: sharding_plan.table_wise(index % 2, compute_kernel="fused"),
        "row": lambda index: sharding_plan.row_wise(compute_kernel="fused"),
        "column": lambda index: sharding_plan.column_wise([0, 1], compute_kernel="fused"),
    }
    # Each rank's tables are neighbours, which spares TorchRec a reordering of the result.
    by_table = {name: ways[sharding](2 * index // len(NAMES)) for index, name in enumerate(NAMES)}
    plan = sharding_plan.construct_module_sharding_plan(model.bags, by_table, local_size=2, device_type="cpu")
    sharded = DistributedModelParallel(model, device=cpu, plan=ShardingPlan({"bags": plan}))
    for key, weight in model.bags.state_dict().items():
        for shard in weight.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(first_values(key.split(".")[1])[row : row + rows, column : column + columns])
    if compiled:
        model.top.compile()
    optimizer, given = torch.optim.SGD(model.top.parameters(), DENSE_RATE), list(workload.own_batches())
    batches = (
        Batch(torch.empty(0), torchrec.KeyedJaggedTensor(NAMES, ids.int(), lengths=lengths.int()), labels)
        for ids, lengths, labels in itertools.cycle(given)
    )
    if pipelined:
        return partial(TrainPipelineSparseDist(sharded, optimizer, cpu).progress, batches)

    def step():
        loss, _ = sharded(next(batches))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


# The peer too keeps freed memory, as sw.compile makes glibc do, and has its tables in huge pages.
TUNED = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30), "THP_MEM_ALLOC_ENABLE": "1"}
PEERS = [
    System(f"TorchRec, {name}", partial(torchrec, **options), environment=TUNED)
    for name, options in {
        "by table": {},
        "by table, pipelined": {"pipelined": True},
        "by table, compiled MLP": {"compiled": True},
        "by column": {"sharding": "column"},
        "by row": {"sharding": "row"},
    }.items()
]
OURS = [
    System("shardwise, update in backward", shardwise, is_peer=False),
    System("shardwise, optimizer.step()", partial(shardwise, fused=False), is_peer=False),
]


def tenfold(system):
    return replace(system, name=f"{system.name}, ten times the rows", build=partial(system.build, spread=10))
