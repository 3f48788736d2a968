"""Packages with real native code. Compiling is slow, so three of them serve every test."""

import gc
import json
import os
import re
import subprocess
import sys
import time
import types
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from package.interpreted import interpreted
from plans import random_plans
from torch import nn
from torch.distributed._functional_collectives import all_reduce as functional_all_reduce
from toys import batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise import cache
from shardwise._torch import aot
from shardwise.comm.spec import parse_spec
from shardwise.io.package import native
from shardwise.io.package.file import open_package

pytestmark = pytest.mark.timeout(900)

HARDWARE = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e7, link_latency=1e-4)
KINDS = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
PINS = {"model.0.weight": "S0", "model.3.weight": "S1"}


def tangle(x, y, w, total):
    """Waits whose results are outputs, are viewed, or are changed in place."""
    hidden = x @ (w @ w.t())
    side = (w.t() @ w).sin() @ w.t()
    mixed = hidden.softmax(0).t() @ y + side.sum(1).mean()
    corner = {"corner": side.as_strided((), (), 1)}  # Its operator takes empty lists.
    total.add_(mixed.sum(0))
    return {
        "y": y,
        "x.t": x.t(),
        "mixed": mixed,
        "row": mixed[1],
        "top": hidden.amax(0),
        "y2": y.mul(2).relu_(),
    } | corner


def tangle_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) / 2 for shape in [(8, 4), (8, 5), (4, 7), (5,)]]


def assert_tangles(program, given, seed):
    plain = tangle_inputs(seed)
    torch.testing.assert_close(program(*given), tangle(*plain))
    torch.testing.assert_close([x.wait() if isinstance(x, sw.comm.Pending) else x + 0 for x in given], plain)


@pytest.fixture(scope="module")
def tangled(tmp_path_factory):
    """A package with every kind of collective, the order of its waits and products, its code, and its plan's seed."""

    def export(path, seed):
        with random_plans(seed), mock.patch.object(native, "compiled", wraps=native.compiled) as compiled:
            sw.compile(tangle, 2, hardware=HARDWARE).export(path, *tangle_inputs(0))
        nodes = [(node.op.name().partition("::")[2], node) for node in compiled.call_args_list[0].args[0].nodes]
        kinds = {parse_spec(node.args[1]).kind for name, node in nodes if name == "start"}
        return kinds, " ".join(name for name, _ in nodes if name in ("start", "wait", "await_input", "mm"))

    with interpreted() as path:
        for seed in range(500):
            kinds, order = export(path, seed)
            if kinds == KINDS and "start mm" in order and re.search("mm .*await_input", order):
                break
        else:
            pytest.fail("no random plan has every kind of collective, and products before its waits")
    path = tmp_path_factory.mktemp("packages") / "tangle.swpkg"
    with mock.patch.object(aot, "_build", wraps=aot._build) as built:
        assert export(path, seed) == (kinds, order)
    return path, order, built.call_args_list[0].args[3:6], seed


def dropping_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 11), nn.Tanh(), nn.Dropout(0.25), nn.Linear(11, 4))


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    model, path = dropping_model(), tmp_path_factory.mktemp("packages") / "train.swpkg"
    step = sw.compile(regression_step, 2, hardware=HARDWARE, pins=PINS)
    step.export(path, model, torch.optim.AdamW(model.parameters(), lr=0.01), batch(0))
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    class Secret(nn.Module):  # No other process can import it.
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            return self.layers(x) * torch.tensor([1.0, 2, 3, 4])

    path = tmp_path_factory.mktemp("packages") / "serve.swpkg"
    module = sw.compile(Secret(), 2, hardware=HARDWARE, pins={"layers.0.weight": "S0", "layers.2.weight": "S1"})
    module.export_many(path, [batch(0, 8), batch(0, 1)])
    return path


def grown_bytes(call, count):
    """How much memory `count` calls take, after a warm-up."""
    for index in range(200):
        call(index)
    gc.collect()
    before = psutil.Process().memory_info().rss
    for index in range(count):
        call(index)
    return psutil.Process().memory_info().rss - before


@pytest.mark.full
def test_a_library_outlives_a_move_of_its_source_and_names_the_new_lines(tangled, tmp_path):
    code = tangle.__code__.replace(co_filename="/moved/model.py", co_firstlineno=1000)
    with random_plans(tangled[3]), mock.patch.object(aot, "generate", side_effect=AssertionError("compiled again")):
        step = sw.compile(types.FunctionType(code, globals()), 2, hardware=HARDWARE)
        step.export(tmp_path / "moved.swpkg", *tangle_inputs(0))
    with open_package(tmp_path / "moved.swpkg") as package:
        calls = json.loads(package.content(f"{package.manifest()['variants'][0]['code']}.json"))
    given = [given for call in calls["nodes"] for given in call["node"]["inputs"] if given["name"] == "spec"]
    lines = {parse_spec(spec["arg"]["as_string"]).source for spec in given} - {""}
    assert len(lines) > 1 and lines <= {f"/moved/model.py:{line}" for line in range(1002, 1016)}


@pytest.mark.full
def test_a_library_outlives_a_change_to_shardwise(tangled, tmp_path):
    from torch._inductor.cpp_builder import CppBuilder

    with (
        random_plans(tangled[3]),
        mock.patch.object(cache, "code_version", lambda: "edited"),
        mock.patch.object(aot, "generate", wraps=aot.generate) as generate,
        mock.patch.object(CppBuilder, "build", side_effect=AssertionError("built again")),
    ):
        sw.compile(tangle, 2, hardware=HARDWARE).export(tmp_path / "again.swpkg", *tangle_inputs(0))
    with open_package(tmp_path / "again.swpkg") as again, open_package(tangled[0]) as first:
        code = first.manifest()["variants"][0]["code"]
        assert generate.called and again.manifest()["variants"][0]["code"] == code
        assert all(again.content(code + suffix) == first.content(code + suffix) for suffix in (".so", ".json"))


@pytest.mark.full
def test_2000_calls_with_every_kind_of_collective(ranks, transport, tangled):
    def run():
        program = sw.load_program(tangled[0])
        assert {collective.kind for collective in program.plan.collectives} == KINDS
        inputs = [tangle_inputs(seed) for seed in range(3)]
        expected = [tangle(*tangle_inputs(seed)) for seed in range(3)]

        def call(index):
            result = program(*inputs[index % 3])
            assert all(torch.allclose(result[key], value, atol=1e-5) for key, value in expected[index % 3].items())

        return grown_bytes(call, 2000)

    assert max(ranks(2, run)) < 2**20


def test_starts_and_waits_keep_their_places_among_the_products(tangled):
    _, order, (source, _, calls), _ = tangled
    called = [entry["node"]["target"].removeprefix("shardwise::") for entry in json.loads(calls)["nodes"]]
    found = re.findall(r"call_function\(proxy_executor, (\d+)|aoti_torch_cpu_mm_out\(", source)
    kept = " ".join(called[int(index)] if index else "mm" for index in found).replace(" strided", "")
    assert "exchange" in kept and kept.replace("exchange", "start wait") == order


@pytest.mark.full(but=["shm"])
def test_inputs_may_be_in_flight_while_a_rank_is_late(ranks, transport, tangled):
    def run():
        program, rank = sw.load_program(tangled[0]), dist.get_rank()
        for seed in range(20):
            x, y, w, total = tangle_inputs(seed)
            time.sleep(0.5 * (rank == 1 and seed == 0))
            halved = w / 2
            given = [
                sw.comm.all_gather(x.chunk(2)[rank]),
                functional_all_reduce(y / 2, "sum", dist.group.WORLD),
                sw.comm.adopt(halved, dist.all_reduce(halved, async_op=True)),
                sw.comm.all_reduce(total / 2),
            ]
            assert_tangles(program, given, seed)

    ranks(2, run)


def test_results_share_no_memory_with_inputs_or_later_results(ranks, tangled):
    def run():
        program, inputs = sw.load_program(tangled[0]), tangle_inputs(0)
        first = program(*inputs)
        for result in program(*inputs).values():
            result.zero_()
        torch.testing.assert_close(inputs[:3], tangle_inputs(0)[:3])
        torch.testing.assert_close(first, tangle(*tangle_inputs(0)))

    ranks(2, run)


def test_other_strides_work_and_wrong_inputs_are_refused_by_one_rank_alone(ranks, tangled):
    def run():
        program = sw.load_program(tangled[0])
        x, y, w, total = tangle_inputs(1)
        for wrong, message in [
            (x[:5], r"x is float32\[5, 4\], but was float32\[8, 4\] at export"),
            (x.t(), r"x is float32\[4, 8\]"),
            (x.double(), r"x is float64\[8, 4\]"),
            (x.to("meta"), "on meta"),
            (x.to_sparse(), "sparse"),
            (x.numpy(), "NumPy array"),
            (None, "x is None"),
        ][: 7 * dist.get_rank()]:
            with pytest.raises(ValueError, match=message):
                program(wrong, y, w, total)
        with pytest.raises(sw.CaptureError, match="share memory"):
            program(x, y, w, y[0])
        spaced = torch.stack([total, total], 1)[:, 1]
        negated = torch.complex(w, -w).conj().imag
        with torch.inference_mode():
            assert_tangles(program, [x.t().contiguous().t(), torch.cat([y[:1], y])[1:], negated, spaced], 1)

    ranks(2, run)


@pytest.mark.parametrize("kind", [sw.RankError, KeyboardInterrupt])
def test_an_error_in_a_wait_comes_through_the_native_code(ranks, tangled, kind):
    def run():
        program = sw.load_program(tangled[0])
        x, y, w, total = tangle_inputs(0)
        pending = sw.comm.adopt(y)
        with mock.patch.object(pending, "wait", side_effect=kind("the cause")), pytest.raises(kind, match="the cause"):
            program(x, pending, w, total)
        assert_tangles(program, [x, y, w, total], 0)

    ranks(2, run)


@pytest.mark.full
def test_a_training_package_matches_the_compiled_step_and_keeps_flat_memory(ranks, trainer):
    def run():
        program, model = sw.load_program(trainer), dropping_model()
        optimizer, step = torch.optim.AdamW(model.parameters(), lr=0.01), eager_ranks(regression_step, pins=PINS)
        for seed in range(5):
            program.optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.01 * seed
            torch.manual_seed(seed)
            loss = program(batch(seed))
            torch.manual_seed(seed)
            torch.testing.assert_close(loss, step(model, optimizer, batch(seed)))
        torch.testing.assert_close(sw.gather(program.model), sw.gather(model))
        torch.testing.assert_close(sw.gather(program.optimizer)["state"], sw.gather(optimizer)["state"])
        x = batch(0)
        grown = grown_bytes(lambda _: program(x), 2000)
        assert program(x) < loss / 4
        return grown

    assert max(ranks(2, run)) < 2**20


@pytest.mark.full
def test_a_checkpoint_resumes_a_package_or_plain_objects(ranks, trainer, tmp_path):
    def run():
        first, second, third = (sw.load_program(trainer) for _ in range(3))
        for steps in (0, 2):
            for seed in range(steps):
                first(batch(seed))
                first.optimizer.param_groups[0]["lr"] *= 3
            sw.save(tmp_path / "whole", program=first)
            sw.save(tmp_path / "parts", model=first.model, optimizer=first.optimizer)
            expected = [first(batch(7)), first(batch(8))]
            sw.load(tmp_path / "whole", program=second)
            torch.testing.assert_close([second(batch(7)), second(batch(8))], expected, rtol=0, atol=0)

        model = dropping_model()
        optimizer, step = torch.optim.AdamW(model.parameters()), eager_ranks(regression_step)
        sw.load(tmp_path / "parts", model=model, optimizer=optimizer)
        torch.testing.assert_close(step(model, optimizer, batch(7)), expected[0])
        sw.save(tmp_path / "parts", model=model, optimizer=optimizer)
        sw.load(tmp_path / "parts", model=third.model, optimizer=third.optimizer)
        torch.testing.assert_close(third(batch(8)), expected[1])
        torch.testing.assert_close(sw.gather(third.model), sw.gather(first.model))

    ranks(2, run)


SERVE = """
import sys, torch, torch.distributed as dist, shardwise as sw

dist.init_process_group("gloo")
others = [dist.new_group([0, 1]) for _ in range(3)]
program = sw.load_program(sys.argv[1])
results = [program(x) for x in torch.load(sys.argv[2] + "/inputs.pt")]
trainer = sw.load_program(sys.argv[3])
assert all(trainer(torch.ones(8, 6)).isfinite() for _ in range(2))
assert not {"torch._inductor", "torch._dynamo", "sympy"} & set(sys.modules)  # Each takes seconds to import.
torch.save(results, f"{sys.argv[2]}/{dist.get_rank()}.pt")
dist.barrier()
"""


@pytest.mark.full
def test_torchrun_serves_two_shapes_with_no_compiler_and_no_model(server, trainer, tmp_path):
    inputs = [batch(1, 1), batch(2, 8), batch(3, 1)]
    torch.save(inputs, tmp_path / "inputs.pt")
    (tmp_path / "serve.py").write_text(SERVE)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "serve.py", server, tmp_path, trainer]
    bare = {"PATH": "", "CXX": "/no/such/compiler", "SHARDWISE_CACHE": "none", "TORCHINDUCTOR_CACHE_DIR": "none"}
    subprocess.run(launch, cwd=tmp_path, env=os.environ | bare | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200)
    for rank in range(2):
        expected = [mlp()(x) * torch.tensor([1.0, 2, 3, 4]) for x in inputs]
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
    assert not (tmp_path / "none").exists()


@pytest.mark.full
def test_a_rank_that_dies_in_a_call_is_named(tangled, tmp_path, monkeypatch):
    def run():
        program = sw.load_program(tangled[0])
        x, y, w, total = tangle_inputs(0)
        pending = sw.comm.adopt(y)
        if dist.get_rank():
            pending.wait = lambda: os._exit(0)
        with pytest.raises(sw.RankError, match="rank 1") as caught:
            program(x, pending, w, total)
        (tmp_path / "error").write_text(str(caught.value))

    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(sw.RankError, match="rank 1"):
        sw.spawn(run, 2)
    assert "rank 1" in (tmp_path / "error").read_text()
