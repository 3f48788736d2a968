"""Repeated layers are compiled once."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from plans import FREE_LINKS, is_split, program_of
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state

import shardwise as sw
from shardwise import cache
from shardwise.backends import repeats
from shardwise.backends.script import script_of
from shardwise.compiler.spmd.liveness import held_bytes
from shardwise.ir.execute import memory_owner


class Tower(nn.Module):
    def __init__(self, depth, dropout=0.0):
        super().__init__()
        layer = [nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 8)]
        self.layers = nn.ModuleList(copy.deepcopy(nn.Sequential(*layer)) for _ in range(depth))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def train(model, optimizer, x):
    loss = F.mse_loss(model(x), x.flip(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def state(depth, dropout=0.0):
    torch.manual_seed(0)
    model = Tower(depth, dropout)
    return model, torch.optim.SGD(model.parameters(), 0.01, 0.9)


COLUMNS = {"model.layers.*.1.weight": "S0", "model.layers.*.4.weight": "S1"}
ROWS = {"model.*": "R", "x": "S0"}


def compiled_nodes(depth, pins, dropout):
    step = sw.compile(train, 2, hardware=FREE_LINKS, pins=pins)
    graph = program_of(step, *state(depth, dropout), torch.ones(6, 8)).graph
    parts = {part.fingerprint: part for part in script_of(graph, repeats.CompileCosts()).graphs()}
    return sum(len(part.nodes) for part in parts.values()), len(graph.nodes)


@pytest.mark.full
@pytest.mark.parametrize(("pins", "dropout"), [(COLUMNS, 0), (ROWS, 0), (ROWS, 0.1)])
def test_what_is_compiled_hardly_grows_with_depth(pins, dropout):
    (shallow, shallow_whole), (deep, deep_whole) = (compiled_nodes(depth, pins, dropout) for depth in (24, 48))
    assert deep - shallow < 0.1 * (deep_whole - shallow_whole)


@pytest.mark.full
@pytest.mark.parametrize("pins", [COLUMNS, ROWS, {"model.*": "S0", "x": "S0"}])
def test_no_part_has_to_copy_a_gradient_that_an_earlier_one_made(pins):
    step = sw.compile(train, 2, hardware=FREE_LINKS, pins=pins)
    parts = list(script_of(program_of(step, *state(24), torch.ones(6, 8)).graph, repeats.CompileCosts()).graphs())
    assert len(parts) > 24
    assert not [value for part in parts for value in part.outputs if memory_owner(value).node is None]


def test_a_shallow_model_stays_one_graph():
    graph = program_of(sw.compile(train, 2, hardware=FREE_LINKS), *state(3), torch.ones(6, 8)).graph
    assert script_of(graph, repeats.CompileCosts()).is_one_graph


def test_layers_are_found_among_collectives_that_fall_anywhere():
    layers = [[0, 1, 2, 3, 4, 5] for _ in range(30)]
    for index, place in [(3, 2), (10, 2), (17, 4), (25, 4)]:
        layers[index].insert(place, 6)
    pieces = [7, *(piece for layer in layers for piece in layer), 8]
    parts = repeats._joined(pieces, dict.fromkeys(range(9), 40) | {6: 1}, 40)
    assert sum(length for _, _, length in parts) == len(pieces)
    assert sum({kind: size for kind, size, _ in parts}.values()) < 9 * 40 and len(parts) < 4 * 30


@pytest.mark.full
@pytest.mark.parametrize(("pins", "dropout", "dynamic"), [(COLUMNS, 0.2, False), (ROWS, 0, True)])
def test_real_ranks_give_one_devices_answer_from_shared_parts(ranks, pins, dropout, dynamic):
    def run():
        step = sw.compile(train, pins=pins, hardware=FREE_LINKS, dynamic=dynamic and {"x": {0: 16}})
        reference = sw.compile(train, pins={"model.*": "R", "x": "R"}, backend="eager") if dropout else train
        ours, theirs = state(20, dropout), state(20, dropout)
        for rows in (6, 7 if dynamic else 6):
            x, losses = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows)), []
            for function, own in (step, ours), (reference, theirs):
                torch.manual_seed(rows)
                losses.append(function(*own, x))
            assert_close(*losses)
        with sw.gathered(theirs[0]) if dropout else torch.no_grad():
            assert_same_state(ours[:1], theirs[:1])
        graphs = script_of(program_of(step, *ours, x).graph, repeats.CompileCosts()).graphs()
        return is_split(step.plan(*ours, x)), max(Counter(graph.fingerprint for graph in graphs).values()) >= 18

    assert ranks(2, run) == [(True, True)] * 2


def test_entries_that_another_process_is_making_are_left_to_it(tmp_path):
    from filelock import FileLock

    claimed, done, *free = (tmp_path / name for name in "abcd")
    cache.write(done, b"old")
    with FileLock(claimed.with_suffix(".lock")):
        makers = {path: lambda: b"new" for path in (claimed, done, *free)}
        cache.make_unclaimed(makers, lambda begun: {path: text * len(begun) for path, text in begun.items()})
    assert [cache.read(path) for path in makers] == [None, b"old", b"newnew", b"newnew"]


def test_a_graph_with_few_repeats_is_divided_among_the_ranks():
    step, arguments = sw.compile(train, 2, hardware=FREE_LINKS, pins=ROWS), (*state(8), torch.ones(6, 8))
    assert is_split(step.plan(*arguments))
    graph = program_of(step, *arguments).graph
    costs = repeats.CompileCosts(least_saved=10**6)
    assert script_of(graph, costs).is_one_graph
    halves = [len(part.nodes) for part in script_of(graph, costs._replace(ranks=2)).graphs()]
    assert len(halves) == 2 and max(halves) < 0.65 * len(graph.nodes)


class Remembering(nn.Module):
    """Each layer writes one position of its own slot in a cache, and reads that slot before and after."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        self.register_buffer("cache", torch.rand(depth, 5, 8))

    def forward(self, x, position):
        for slot, layer in enumerate(self.layers):
            before = self.cache[slot] * 0.5  # Cheap enough to be computed again, but the write would spoil that.
            self.cache[slot].index_copy_(0, position, x)
            x = (layer(self.cache[slot].mean(0, keepdim=True)) + before).mean(0, keepdim=True).tanh()
        return x


def test_layers_that_share_one_cache_share_their_code():
    torch.manual_seed(0)
    ours, x = Remembering(48), torch.randn(1, 8)
    theirs, step = copy.deepcopy(ours), sw.compile(lambda model, *inputs: model(*inputs), 1, fullgraph=True)
    with torch.no_grad():
        for position in torch.tensor([[1], [3], [1]]):
            assert_close(step(ours, x, position), theirs(x, position))
            assert_close(ours.cache, theirs.cache)
        program = program_of(step, ours, x, position)
    script = script_of(program.graph, repeats.CompileCosts())
    assert program.patched and max(Counter(graph.fingerprint for graph in script.graphs()).values()) >= 44
    assert len({tuple(step.numbers.values()) for step in script.steps}) >= 44
    assert sw.stats(step).programs == 1


def test_a_backward_repeats_cheap_work_only_where_it_needs_the_result():
    def peak_of_backward(depth):
        layers = (nn.Sequential(nn.Linear(64, 64), nn.SiLU()) for _ in range(depth))
        step = sw.compile(nn.Sequential(*layers).requires_grad_(), 1, backend="eager")
        step(torch.ones(4096, 64)).sum().backward()
        (program,) = step._compiled._programs._compilations[0].backward_programs.values()
        return held_bytes(program.graph, fuses=True)

    assert peak_of_backward(12) < 1.2 * peak_of_backward(4)


def test_a_mask_of_padding_is_made_once_for_all_layers():
    def aranges(depth):
        step = sw.compile(train, 2, hardware=FREE_LINKS, pins=ROWS)
        arguments = *state(depth), torch.ones(7, 8)
        assert is_split(step.plan(*arguments))
        graph = program_of(step, *arguments).graph
        return sum("arange" in str(node.op) for node in graph.nodes)

    assert 0 < aranges(2) == aranges(6)


def test_a_long_chain_of_fused_operators_can_be_in_a_part():
    def chained(model, x):
        x = model(x)
        for _ in range(400):
            x = x.sin()
        return x

    with torch.no_grad():
        graph = program_of(sw.compile(chained, 1, hardware=FREE_LINKS), Tower(40), torch.ones(6, 8)).graph
    parts = list(script_of(graph, repeats.CompileCosts()).graphs())
    assert len(parts) > 1
    assert sum(node.op is torch.ops.aten.sin.default for part in parts for node in part.nodes) == 400
