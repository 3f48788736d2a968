"""Work that a loop does a piece at a time gives one device's answer, in less memory."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from plans import is_split, program_of, random_plans
from torch import nn
from torch.testing import assert_close
from toys import Decoder, Workload, tokens_for, train_both, train_step

import shardwise as sw
from shardwise.backends.script import script_of

HARDWARE = sw.Hardware(flops=1e9, memory_bandwidth=1e10, link_bandwidth=1e9, link_latency=1e-6)
WORDY = Workload(dim=16, layers=1, batch=4, seq=31, vocab=1021, head_dim=8)
MANY = Workload(dim=16, layers=2, batch=32, seq=12, vocab=23, head_dim=8)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def decoder(workload):
    torch.manual_seed(0)
    return Decoder(workload)


def squeezed(function, share, *arguments, mesh=2, **options):
    """Compile with a budget that is this share of the memory that the step takes without one."""
    options = {"backend": "simulator", "hardware": HARDWARE, **options}
    free = sw.compile(function, mesh, **options).plan(*arguments)
    return sw.compile(function, mesh, memory=int(free.peak_bytes * share), **options)


def assert_trains(function, share, model, batches, **options):
    step = squeezed(function, share, model, sgd(model), batches[0], **options)
    plan = step.plan(*train_both(step, function, model, sgd, batches), batches[0])
    assert plan.loops and plan.peak_bytes <= plan.memory
    return plan


def stepping(loss_of):
    def step(model, optimizer, tokens):
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def preference(logits, labels):
    chosen, rejected = logits.log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2)).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


LOSSES = {
    "masked mean": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.masked_fill(y % 3 == 0, -100).flatten()),
    "smoothed, with a z-loss": lambda x, y: (
        F.cross_entropy(x.transpose(1, 2), y, label_smoothing=0.1) + 1e-2 * x.logsumexp(-1).square().mean()
    ),
    "preference": preference,
    "distillation": lambda x, y: F.kl_div(x.log_softmax(-1), (x.detach() * 2).softmax(-1), reduction="batchmean"),
    "the largest logit": lambda x, y: x.amax() + x.square().mean(),
}


@pytest.mark.full(but=["masked mean"])
@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_holds_all_logits(name):
    plan = assert_trains(stepping(LOSSES[name]), 0.6, decoder(WORDY), [tokens_for(WORDY)] * 2, pins={"tokens": "S0"})
    assert any("1021" in loop.tensor or "511" in loop.tensor for loop in plan.loops)


@pytest.mark.full(but=["2-32"])
@pytest.mark.parametrize(("mesh", "rows"), [(2, 32), (3, 31)])
def test_micro_batches_repeat_no_arithmetic(mesh, rows):
    tokens = tokens_for(MANY)[:rows]
    plan = assert_trains(
        stepping(LOSSES["masked mean"]), 0.3, decoder(MANY), [tokens] * 2, mesh=mesh, pins={"tokens": "S0"}
    )
    assert plan.loops[0].flops > 0.99 * plan.flops and plan.recomputed_flops < 0.02 * plan.flops


@pytest.mark.full
def test_a_sharded_weight_is_gathered_in_each_pass_if_all_do_not_fit():
    workload = Workload(dim=64, layers=4, batch=64, seq=8, vocab=23, head_dim=8)
    pins = {"model.blocks.*.weight": "S0", "tokens": "S0"}
    plan = assert_trains(train_step, 0.2, decoder(workload), [tokens_for(workload)], mesh=4, pins=pins)
    loop = plan.loops[0]
    inside = {c.kind for c in plan.collectives if loop.begins_at < c.ends_at < loop.begins_at + loop.seconds / 2}
    assert {"all_gather", "reduce_scatter"} <= inside


class DroppedOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(-1, (3, 4, 2)).permute(2, 0, 3, 1, 4)
            x = x + F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.3).transpose(1, 2).flatten(2), 0.2)
        return x


def regression_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@pytest.mark.full
@pytest.mark.parametrize("shape", [(16, 24, 8), (1, 96, 8)], ids=["micro-batches", "attention"])
def test_pieces_draw_the_same_random_numbers(shape):
    torch.manual_seed(0)
    start, x, results = DroppedOut(), torch.randn(shape), []
    for share in (1, 0.25):
        model = copy.deepcopy(start)
        step = squeezed(regression_step, share, model, sgd(model), x)
        torch.manual_seed(1)
        results.append((step(model, sgd(model), x), model.state_dict()))
        plan = step.plan(model, sgd(model), x)
        assert bool(plan.loops) == (share < 1) and is_split(plan)
    assert_close(*results)


def test_statistics_stay_those_of_the_whole_batch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))
    assert_trains(regression_step, 0.4, model, [torch.randn(256, 8) + 1] * 2, pins={"x": "S0"})


def test_a_loss_that_needs_the_whole_batch_takes_two_loops():
    def contrastive_step(model, optimizer, x):
        left, right = model(x).chunk(2, 1)
        F.cross_entropy(left @ right.T, torch.arange(len(x))).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Tanh(), nn.Conv1d(8, 8, 3, padding=1))]
    model = nn.Sequential(nn.Conv1d(1, 8, 1), *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten())
    plan = assert_trains(contrastive_step, 0.3, model, [torch.randn(32, 1, 256)], pins={"x": "S0"})
    assert sum(loop.flops > 0.2 * plan.flops for loop in plan.loops) == 2


@pytest.mark.full(but=["3-2"])
@pytest.mark.parametrize(("mesh", "seed"), [(2, 0), (2, 1), (3, 2), (sw.Mesh(2, 2), 3)], ids=str)
def test_any_plan_is_right_in_pieces(mesh, seed):
    workload = Workload(dim=8, layers=1, batch=7, seq=13, vocab=301, head_dim=4)
    model, tokens = decoder(workload), tokens_for(workload)
    with random_plans(seed):
        free = sw.compile(train_step, mesh, backend="simulator", hardware=HARDWARE).plan(model, sgd(model), tokens)
    step = sw.compile(train_step, backend="simulator", plan=free, memory=int(free.peak_bytes * 0.75))
    assert step.plan(*train_both(step, train_step, model, sgd, [tokens]), tokens).loops


@pytest.mark.full
def test_one_program_with_loops_serves_every_size():
    model, tokens = decoder(MANY), tokens_for(MANY)
    step = squeezed(train_step, 0.3, model, sgd(model), tokens, dynamic={"tokens": {0: 32, 1: 13}})
    state = train_both(step, train_step, model, sgd, [tokens, tokens[:5, :7], tokens[:17], tokens[:2, :4]])
    assert step.plan(*state, tokens).loops and sw.stats(step).programs == 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(8, 512), nn.Linear(512, 2), nn.Linear(512, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.first(hidden), self.second(hidden)


def test_a_module_loops_in_both_directions_and_leaves_unused_weights_without_a_gradient():
    torch.manual_seed(0)
    plain, x = TwoHeads(), torch.randn(256, 8)
    module = squeezed(copy.deepcopy(plain), 0.3, x, pins={"x": "S0"})
    for each in (module, plain):
        each(x)[0].square().mean().backward()
    assert len(module.plan(x).loops) == 2 and module.second.weight.grad is None
    assert_close(*([p.grad for p in each.parameters()] for each in (module, plain)))


def test_narrow_gradients_add_up_in_float32():
    def step(weight, x):
        return x.T @ (x @ weight).tanh()

    weight, x = torch.full((2, 64), 0.5, dtype=torch.bfloat16), torch.ones(4096, 2, dtype=torch.bfloat16)
    compiled = squeezed(step, 0.04, weight, x, mesh=1)
    assert compiled.plan(weight, x).loops[0].passes > 32
    assert_close(compiled(weight, x), step(weight, x), rtol=0, atol=0)


def test_a_bad_label_in_one_pass_changes_nothing():
    model, tokens = decoder(MANY), tokens_for(MANY)
    step, before = squeezed(train_step, 0.3, model, sgd(model), tokens), copy.deepcopy(model.state_dict())
    tokens[19, 3] = MANY.vocab
    with pytest.raises(IndexError):
        step(model, sgd(model), tokens)
    assert step.plan(model, sgd(model), tokens).loops
    assert_close(model.state_dict(), before)


def test_the_code_does_not_grow_with_the_number_of_passes():
    found = []
    for rows in (32, 256):
        model, tokens = decoder(MANY), tokens_for(MANY).repeat(rows // 32, 1)
        step = sw.compile(train_step, 2, hardware=HARDWARE, memory="200KiB", pins={"tokens": "S0"})
        nodes = sum(len(graph.nodes) for graph in script_of(program_of(step, model, sgd(model), tokens).graph).graphs())
        found.append((step.plan(model, sgd(model), tokens).loops[0].passes, nodes))
    assert found[1][0] >= 8 * found[0][0] and found[1][1] <= 1.1 * found[0][1]


def test_the_plan_shows_its_loops_and_keeps_them_in_its_file(tmp_path):
    model, tokens = decoder(WORDY), tokens_for(WORDY)
    plan = squeezed(train_step, 0.6, model, sgd(model), tokens).plan(model, sgd(model), tokens)
    assert re.search(r"1 of \d+ passes +never holding all of float32.*workloads.py:", str(plan))
    for name in ("plan.json", "plan.html"):
        plan.save(tmp_path / name)
    assert sw.Plan.load(tmp_path / "plan.json") == plan and 'class="loop"' in (tmp_path / "plan.html").read_text()
    assert sw.compile(train_step, backend="simulator", plan=plan).plan(model, sgd(model), tokens).loops == plan.loops


def train_on_ranks(backend):
    model, tokens = decoder(MANY), tokens_for(MANY)
    step = squeezed(
        train_step, 0.25, model, sgd(model), tokens, backend=backend, pins={"model.blocks.*.up.weight": "S0"}
    )
    step.check(model, sgd(model), tokens)
    state = train_both(step, train_step, model, sgd, [tokens, tokens.flip(1)])
    plan = step.plan(*state, tokens)
    return is_split(plan) and bool(plan.loops)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_on_real_ranks(ranks, backend):
    assert ranks(2, train_on_ranks, backend) == [True, True]
