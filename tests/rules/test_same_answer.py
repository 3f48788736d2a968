"""Small cases on which other ways of sharding give another answer than one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from plans import FREE_LINKS, is_split, program_of
from torch import nn
from torch.testing import assert_close
from toys import batch, regression_step, simulated, train_both

import shardwise as sw


def run(function, *args, mesh=2, **pins):
    step = simulated(function, mesh, pins=pins)
    plan = step.plan(*args)
    assert is_split(plan) and not plan.fallbacks and pins.items() <= plan.layouts.items()
    return step(*args)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_a_mean_divides_by_the_global_count():
    assert run(lambda x: x.mean(), torch.arange(12.0).reshape(3, 4), x="S0") == 5.5
    assert simulated(lambda x: x.mean(), pins={"x": "S0"})(torch.arange(4.0)[None]) == 1.5  # Rank 1 has nothing.


@pytest.mark.parametrize("second_rank", [[2, -100, -100, -100], [-100] * 4])
def test_cross_entropy_divides_by_the_labels_that_all_ranks_keep(second_rank):
    def function(x, labels):
        loss = F.cross_entropy(x, labels)
        return loss.detach(), torch.autograd.grad(loss, x)

    args = batch(0).requires_grad_(), torch.tensor([0, 1, 5, 3, *second_rank])
    assert_close(run(function, *args, x="S0", labels="S0"), function(*args))


def test_a_number_is_added_to_a_sum_once():
    assert run(lambda x: x.sum() + 10, torch.arange(10), x="S0") == 55


@pytest.mark.parametrize("make", [torch.empty_like, lambda x: torch.empty_permuted(x.shape, (1, 0))])
def test_uninitialised_memory_is_the_same_on_every_rank(make):
    assert run(lambda x: x * 0 + make(x), batch(0), x="S0").eq(0).all()


def test_flattening_padded_rows_keeps_their_order():
    x = torch.arange(1536.0).reshape(6, 256)
    assert torch.equal(run(lambda x: (x + 0).flatten(), x, mesh=4, x="S0"), x.flatten())


class FusedAttention(nn.Linear):
    def __init__(self, widths):
        super().__init__(8, sum(widths))
        self.widths = widths

    def forward(self, x):
        parts = super().forward(x).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _train_fused(widths, pin):
    torch.manual_seed(0)
    model, x = FusedAttention(widths), torch.randn(2, 5, 8)
    step = sw.compile(regression_step, backend="eager", pins={"model.weight": pin}, fullgraph=True)
    train_both(step, regression_step, model, sgd, [x, x.flip(1)])
    return model.weight.local.shape[0]


@pytest.mark.parametrize(
    ("widths", "pin"), [((8, 8, 8), "S0/3"), ((8, 8, 8), "S0"), ((8, 4, 4), "S0/4"), ((8, 4, 4), "S0")]
)
def test_a_fused_projection_is_gathered_in_its_own_order(ranks, widths, pin):
    assert ranks(2, _train_fused, widths, pin) == [sum(widths) // 2] * 2


def test_layer_norm_split_by_sequence_keeps_one_weight():
    # The simulator raises if replicas differ by a bit.
    step = simulated(regression_step, pins={"x": "S1", "model.*": "R"})
    train_both(step, regression_step, nn.LayerNorm(8), sgd, list(torch.randn(3, 2, 6, 8)))


@pytest.mark.parametrize("rows", [8, 5])
def test_batch_norm_uses_the_statistics_of_the_whole_batch(rows):
    model, batches = nn.BatchNorm1d(6), [batch(seed, rows) + torch.arange(rows)[:, None] for seed in range(3)]
    train_both(simulated(regression_step, pins={"x": "S0"}), regression_step, model, sgd, batches)
    assert model.num_batches_tracked == 3 and model.running_mean.min() > 0.1


def test_a_vocabulary_of_50257_is_split():
    def function(model, optimizer, ids):
        loss = F.cross_entropy(model(ids), ids.roll(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model = nn.Sequential(nn.Embedding(50257, 4), nn.Linear(4, 50257, bias=False))
    model[1].weight = model[0].weight
    step, ids = simulated(function, pins={"model.0.weight": "S0"}), torch.tensor([0, 25128, 25129, 50256, 7])
    plan = step.plan(*train_both(step, function, model, sgd, [ids] * 2), ids)
    assert plan.layouts["model.0.weight"] == "S0"


def _train_with_inductor():
    def function(model, ids):
        F.cross_entropy(model(ids), ids.roll(1)).backward()

    runs = []
    pins = {"model.0.weight": "S0", "ids": "S0"}
    for step in (sw.compile(function, hardware=FREE_LINKS, pins=pins, fullgraph=True), simulated(function, 1)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(11, 5), nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 11))
        step(model, torch.tensor([0, 10, 5, 6, 5]))
        runs.append(sw.gather([parameter.grad for parameter in model.parameters()]))
    assert_close(*runs)


@pytest.mark.full
def test_inductor_gives_one_ranks_dropout_with_sizes_that_do_not_divide(ranks):
    ranks(2, _train_with_inductor)


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "cross entropy": lambda x, i: F.cross_entropy(x, i),
    "smoothed labels": lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1),
    "one hot": lambda x, i: F.one_hot(i, 5),
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1),
    "index_put": lambda x, i: x.index_put((i,), x, accumulate=True),
    "take": lambda x, i: x[0].take(i),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "margin": lambda x, i: F.multi_margin_loss(x, i),
    "margins": lambda x, i: F.multilabel_margin_loss(x[0], i),
    "unpool": lambda x, i: F.max_unpool1d(x[:, None, :1], i[:, None, None], 5),
    "divisor": lambda x, i: i % ((i - 5) * (i + 1)),
    "probability": lambda x, i: F.binary_cross_entropy(i / 4, x[0].sigmoid()),
    "distribution": lambda x, i: torch.distributions.Categorical(logits=x).log_prob(i),
}


@pytest.mark.parametrize("is_used", [True, False], ids=["used", "unused"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_is_an_error_exactly_when_it_is_one_in_eager(name, is_used):
    def function(model, i):
        model.weight.add_(1)
        result = LOOKUPS[name](model.weight, i)
        return result if is_used else None

    model = nn.Linear(5, 5).requires_grad_(False)
    step = simulated(function, pins={"model.weight": "S0", "i": "S0"})
    failures = 0
    for last in (4, 5, -1, -6):  # 5 is a row of padding.
        ids, plain = torch.tensor([0, 1, 2, 3, last]), copy.deepcopy(model)
        try:
            expected = function(plain, ids)
        except (IndexError, RuntimeError, ValueError):
            failures, before = failures + 1, model.weight.clone()
            with pytest.raises((IndexError, RuntimeError, ValueError), match=r"test_same_answer\.py.*No state"):
                step(model, ids)
            assert torch.equal(model.weight, before)
        else:
            assert_close(step(model, ids), expected)
    assert failures >= 2


def test_ids_are_checked_when_only_the_backward_uses_them():
    def function(table, ids):
        table(ids).sum().backward()

    table, step = nn.Embedding(5, 4), simulated(function, pins={"ids": "S0"})
    for _ in range(3):  # Later calls add to the gradient.
        step(table, torch.tensor([0, 4]))
        with pytest.raises(IndexError, match="out of range"):
            step(table, torch.tensor([0, 5]))
    assert table.weight.grad[:, 0].tolist() == [3, 0, 0, 0, 3]


def test_only_the_check_of_an_unused_operator_runs():
    def function(x, labels):
        F.cross_entropy(x @ x.T, labels)

    program = program_of(simulated(function), batch(0), torch.arange(8))
    assert program.checks.assertions
    assert not {torch.ops.aten.mm.default, torch.ops.aten.exp.default} & {node.op for node in program.graph.nodes}


@pytest.mark.parametrize(("mesh", "batch_dims"), [(2, ()), (3, (2,))])
def test_a_product_over_an_odd_dimension_masks_only_its_end(mesh, batch_dims):
    a, b = torch.randn(*batch_dims, 5, 101), torch.randn(*batch_dims, 101, 7)
    step = simulated(lambda a, b: a @ b, mesh, pins={"a": f"S{a.ndim - 1}", "b": f"S{b.ndim - 2}"})
    graph = program_of(step, a, b).graph
    masked = [node.values[0].numel() for node in graph.nodes if node.op is torch.ops.aten.where.self]
    assert len(masked) == 2 and max(masked) <= 14
    assert_close(step(a, b), a @ b)  # The simulator's padding is NaN.


@pytest.mark.parametrize("layout", ["S0", "S1"])
def test_a_tied_embeddings_gradient_is_added_without_a_table_of_zeros(layout):
    def function(table, ids):
        return torch.autograd.grad((table(ids) @ table.weight.t()).sin().sum(), table.weight)

    args = nn.Embedding(11, 8, padding_idx=3), torch.tensor([[0, 3, 10], [10, 5, 10]])
    step = simulated(function, pins={"table.weight": layout})
    operators = {node.op for node in program_of(step, *args).graph.nodes}
    assert torch.ops.aten.embedding_dense_backward.default not in operators and is_split(step.plan(*args))
    assert_close(step(*args), function(*args))
