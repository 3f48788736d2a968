import itertools

import pytest
import torch

from shardwise import Mesh
from shardwise.compiler.rules.shard import whole_positions
from shardwise.compiler.search.cuts import layouts_from
from shardwise.compiler.spmd import reshard
from shardwise.ir.graph import TensorType
from shardwise.ir.layout.layout import Layout
from shardwise.ir.layout.mesh import position, rank_groups
from shardwise.ir.layout.route import route
from shardwise.ir.layout.text import format_layout, parse_layout
from shardwise.tensor.shards import Placement, assemble, take_shard

CUTS = [(0, (1, 1)), (0, (5, 1)), (1, (1, 1)), (1, (3, 1)), (1, (1, 4))]
SHAPE = (10, 12)
WHOLE = TensorType(SHAPE, torch.float32, torch.device("cpu"))
MESHES = [Mesh(2), Mesh(3), Mesh(2, 2), Mesh(3, 2)]


def holds(layout, mesh, rank, index):
    return all(
        index[split.dim] % split.period(SHAPE) // split.inner == position(mesh, split.axes, rank)
        for split in layout.splits
    )


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_boxes_and_positions_match_the_definition(mesh):
    whole = torch.arange(120).reshape(SHAPE)
    for layout, rank in itertools.product(layouts_from(CUTS, SHAPE, mesh, False), range(mesh.size)):
        expected = [int(whole[i]) for i in itertools.product(*map(range, SHAPE)) if holds(layout, mesh, rank, i)]
        shard = take_shard(whole, Placement(mesh, layout), rank, -1)
        assert shard[shard >= 0].tolist() == expected
        (rows, real_rows), (columns, real_columns) = (
            whole_positions(layout, SHAPE, dim, mesh, torch.tensor(rank)) for dim in range(2)
        )
        assert torch.equal(torch.where(real_rows[:, None] & real_columns, rows[:, None] * 12 + columns, -1), shard)


def apply(move, mesh, shards):
    if move.kind == "slice":
        return [reshard.take_slice(move, WHOLE, mesh, shard, torch.tensor(r)) for r, shard in enumerate(shards)]
    given, moved = [reshard.before_collective(move, WHOLE, mesh, shard) for shard in shards], {}
    for group in rank_groups(mesh, move.axes):
        for place, rank in enumerate(group):
            scatters = move.kind in ("reduce_scatter", "all_to_all")
            parts = torch.stack([given[other][place] if scatters else given[other] for other in group])
            moved[rank] = reshard.after_collective(move, WHOLE, mesh, parts.sum(0) if "reduce" in move.kind else parts)
    return [moved[rank] for rank in range(mesh.size)]


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_route_keeps_the_values(mesh):
    torch.manual_seed(0)
    kinds = set()
    for source in layouts_from(CUTS, SHAPE, mesh, True):
        terms = torch.randint(-9, 9, (len(rank_groups(mesh, source.pending)[0]), *SHAPE))
        start = [
            take_shard(terms[position(mesh, source.pending, rank)], Placement(mesh, source), rank, 1000)
            for rank in range(mesh.size)
        ]
        for target in layouts_from(CUTS, SHAPE, mesh, False):
            shards = start
            for move in route(source, target, SHAPE, mesh):
                shards = apply(move, mesh, shards)
                kinds.add(move.kind)
            expected = [take_shard(terms.sum(0), Placement(mesh, target), r, 1000) for r in range(mesh.size)]
            assert torch.equal(assemble(dict(enumerate(shards)), SHAPE, Placement(mesh, target)), terms.sum(0))
            assert all(torch.equal(a[b != 1000], b[b != 1000]) for a, b in zip(shards, expected, strict=True))
    assert kinds == {"slice", "all_gather", "all_reduce", "reduce_scatter", "all_to_all"}


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ("S0,R", "S1,R", ["all_to_all"]),
        ("S0,S0", "R,R", ["all_gather"]),
        ("R,R", "S1,S1", ["slice"]),
        ("S1,S1", "S1,R", ["all_gather"]),
        ("S0,R", "R,S1", ["slice", "all_gather"]),
    ],
)
def test_routes_are_the_cheapest(source, target, kinds):
    mesh = Mesh(2, 2)
    moves = route(parse_layout(source, SHAPE, mesh), parse_layout(target, SHAPE, mesh), SHAPE, mesh)
    assert [move.kind for move in moves] == kinds


def test_no_route_makes_a_partial_sum():
    assert route(Layout(), Layout((), (0,)), SHAPE, Mesh(2)) is None


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_text_round_trips(mesh):
    for layout in layouts_from(CUTS, SHAPE, mesh, False):
        assert parse_layout(format_layout(layout, SHAPE, mesh), SHAPE, mesh) == layout


def test_nine_heads_split_five_and_four():
    layout = parse_layout("S0:320", (576,), Mesh(2))
    assert [box.size for rank in range(2) for box in layout.boxes((576,), Mesh(2), rank)] == [(320,), (256,)]


def test_the_earlier_axis_is_outermost():
    layout = parse_layout(" s1 , S-1", SHAPE, Mesh(2, 2))
    assert [next(layout.boxes(SHAPE, Mesh(2, 2), rank)).offset[1] for rank in range(4)] == [0, 3, 6, 9]


@pytest.mark.parametrize("sizes", [(), (0,), (2, -1), (2.0,), (True,), ((2, 2),)])
def test_a_bad_mesh_is_refused(sizes):
    with pytest.raises(ValueError, match="positive int"):
        Mesh(*sizes)
