"""Random tables and batches, and the same tables on one device."""

import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.comm.job import current_job
from shardwise.embedding import EmbeddingBags, Jagged, Table

SHARDINGS = ["table", "row", "column", "replicate"]
HARDWARE = sw.Hardware(1e11, 2e10, 5e9, 1e-5, memory="8GiB", launch_latency=5e-6)


def rank():
    return current_job().rank


def bags_of(tables, **options):
    return EmbeddingBags(tables, **{"hardware": HARDWARE} | options)


def one_of_each(rows=11, dim=5, shardings=SHARDINGS, **options):
    return {f"t{index}": Table(rows, dim, sharding=each, **options) for index, each in enumerate(shardings)}


def features_of(tables):
    return [(name, key) for name, table in tables.items() for key in table.features or [name]]


def random_batches(tables, samples, seed, longest=3, weighted=(), dtype=torch.float32):
    """The batch of every rank."""
    generator = torch.Generator().manual_seed(seed)
    rows = {key: min(tables[n].rows for n, k in features_of(tables) if k == key) for _, key in features_of(tables)}

    def jagged(key, count):
        lengths = torch.randint(longest + 1, (count,), generator=generator) if longest else torch.ones(count).long()
        ids = torch.randint(rows[key], (int(lengths.sum()),), generator=generator)
        return Jagged(
            ids, lengths, torch.randn(len(ids), generator=generator, dtype=dtype) if key in weighted else None
        )

    return [{key: jagged(key, count) for key in rows} for count in samples]


def own_batch(tables, seed, **options):
    return random_batches(tables, [4] * current_job().size, seed, **options)[rank()]


class OneDevice(nn.ModuleDict):
    """Stock modules with the values that the sharded tables have."""

    def __init__(self, tables, sharded):
        super().__init__(
            {name: nn.EmbeddingBag(t.rows, t.dim, mode=t.pooling, sparse=True) for name, t in tables.items()}
        )
        self.tables = tables
        self.load_state_dict(sw.gather(sharded), assign=True)

    def forward(self, batch):
        return torch.cat([self.pooled(self[name], batch[key]) for name, key in features_of(self.tables)], 1)

    @staticmethod
    def pooled(table, jagged):
        offsets = jagged.lengths.cumsum(0) - jagged.lengths
        if not len(jagged.ids):
            return table(jagged.ids, offsets.new_zeros(1))[:0].sum(0).expand(len(offsets), -1)
        if table.mode == "sum" or jagged.weights is None:
            return table(jagged.ids, offsets, jagged.weights)
        sums = F.embedding_bag(
            jagged.ids, table.weight, offsets, mode="sum", sparse=True, per_sample_weights=jagged.weights
        )
        return sums / jagged.lengths.clamp(min=1)[:, None]


def loss_of(pooled):
    """Each column matters differently, and the gradient depends on the values."""
    return (pooled.sin() * torch.arange(1, pooled.shape[-1] + 1)).sum() / 4


def backward_both(bags, plain, batches):
    pooled, expected = bags(batches[rank()]).wait(), [plain(batch) for batch in batches]
    torch.testing.assert_close(pooled, expected[rank()])
    loss_of(pooled).backward()
    sum(map(loss_of, expected)).backward()


def assert_same_training(bags, optimizer, plain, plain_optimizer):
    def dense(state):
        return {
            i: {k: v.to_dense() if torch.is_tensor(v) else v for k, v in s.items()} for i, s in state["state"].items()
        }

    torch.testing.assert_close(sw.gather(bags), plain.state_dict())
    torch.testing.assert_close(dense(sw.gather(optimizer)), dense(plain_optimizer.state_dict()))


def train_both(state, plain_state, seeds):
    """Each state is a module and its optimizer."""
    for seed in seeds:
        samples = [(seed + each) % 4 * 2 for each in range(current_job().size)]
        backward_both(state[0], plain_state[0], random_batches(plain_state[0].tables, samples, seed))
        for _, optimizer in (state, plain_state):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_training(*state, *plain_state)
