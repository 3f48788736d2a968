"""Inductor's code keeps our schedule, gives eager's answers, and is built only once."""

import re

import pytest
import torch
from plans import FREE_LINKS, program_of
from torch import nn
from toys import TINY, Decoder, Workload, batch, tokens_for, train_both, train_step

import shardwise as sw
from shardwise import cache
from shardwise._torch import inductor as torch_inductor
from shardwise._torch import kernels
from shardwise.backends import inductor
from shardwise.backends.allocator import empty_huge
from shardwise.compiler.spmd.program import START, WAIT

pytestmark = pytest.mark.timeout(900)

CPU = torch.device("cpu")


def test_the_schedule_survives_inductor():
    def function(x, a, b):
        early = x.sin()  # Could fuse with the last line, across both the start and the wait.
        return (x @ a).relu() + early @ b + early

    pins = {"x": "R", "a": "S0", "b": "R"}
    step = sw.compile(function, 2, pins=pins, hardware=sw.Hardware(1e9, 1e9, 1e7, 1e-4))
    program = program_of(step, *torch.ones(3, 64, 64))
    names = {START: "start", WAIT: "wait", torch.ops.aten.mm.default: "mm"}
    scheduled = [names[node.op] for node in program.graph.nodes if node.op in names]
    call = inductor.generated_code(program.graph, False).source.split("def call(")[1]
    code = "\n".join(line for line in call.splitlines() if not line.strip().startswith("#"))
    assert re.findall(r"(?:shardwise_|torch\.)(start|wait|mm)(?:_default)?\(", code) == scheduled
    assert "start mm wait" in " ".join(scheduled).replace("start start", "start")


def test_a_transformer_trains_in_a_long_loop(ranks):
    def run():
        torch.manual_seed(0)
        workload = Workload(**vars(TINY) | {"layers": 1})
        step, model = sw.compile(train_step, hardware=FREE_LINKS), Decoder(workload)
        tokens = tokens_for(workload)
        state = train_both(step, train_step, model, lambda m: torch.optim.AdamW(m.parameters()), [tokens] * 3)
        return [step(*state, tokens).item() for _ in range(300)]

    first, second = ranks(2, run, timeout=600)
    assert first == second and first[-1] < first[0] / 4


@pytest.mark.full
def test_one_rank_compiles_and_the_cache_serves_the_next_run_wherever_its_lines_are(ranks):
    def run(scale, file, blank_lines):
        calls, generate = [], torch_inductor.generate
        torch_inductor.generate = lambda *args: calls.append(1) or generate(*args)
        try:
            function = eval(compile("\n" * blank_lines + f"lambda x: (x * {scale}).sum()", file, "eval"))
            step = sw.compile(function, pins={"x": "S0"}, hardware=FREE_LINKS)
            with torch.profiler.profile() as profile:
                total = step(torch.arange(7.0)).item()
        finally:
            torch_inductor.generate = generate
        waits = [event.name for event in profile.events() if "wait for all_reduce" in event.name]
        assert len(waits) == 1 and waits[0].endswith(f" at {file}:{blank_lines + 1}")
        return total, len(calls)

    assert sorted(ranks(2, run, 2, "/model.py", 0, timeout=300)) == [(42, 0), (42, 1)]
    assert ranks(2, run, 2, "/moved/model.py", 5, timeout=300) == [(42, 0), (42, 0)]
    assert sorted(ranks(2, run, 3, "/model.py", 0, timeout=300)) == [(63, 0), (63, 1)]


@pytest.mark.full
def test_inductor_draws_the_same_random_numbers_and_checks_indices(ranks):
    def run():
        table, ids = nn.Embedding(7, 6), torch.tensor([0, 6, 3, 3, 1])
        results = []
        for backend in ("eager", "inductor"):
            pins = {"table.weight": "S0", "x": "S0"}
            step = sw.compile(lambda table, ids, x: nn.functional.dropout(table(ids) + x), backend=backend, pins=pins)
            with torch.no_grad():
                torch.manual_seed(0)
                results.append(step(table, ids, batch(0, rows=5)))
                with pytest.raises(IndexError, match="out of range"):
                    step(table, ids + 1, batch(0, rows=5))
        torch.testing.assert_close(*results)
        return (results[1] == 0).sum().item()

    assert 5 < ranks(2, run, timeout=300)[0] < 25


@pytest.mark.full
def test_without_a_compiler_steps_run_eagerly_and_say_so(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")

    def run():
        with pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
            report = sw.compile(lambda x: x.sum(), 2, hardware=FREE_LINKS).check(torch.ones(3))
            return sw.compile(lambda x: x.sum(), hardware=FREE_LINKS)(torch.ones(3)).item(), report.errors

    assert sw.spawn(run, 1) == [(3, {"x": 0, "the result": 0})]


def sum_of_square(x):
    return (x @ x).sum(0)


def graph_of(function, *args):
    return program_of(sw.compile(function, 1, hardware=FREE_LINKS), *args).graph


def test_cpu_code_loads_without_inductor_and_other_code_keeps_it():
    generated = inductor.generated_code(graph_of(sum_of_square, torch.eye(3)), False)
    assert "_inductor" not in generated.source and generated.cpp_kernels
    graph = torch.fx.Graph()  # Inductor itself defines some of the operators in `prims`.
    graph.output(
        (graph.call_function(lambda x: torch.ops.prims.svd(x, full_matrices=False)[1], (graph.placeholder("x"),)),)
    )
    generated = torch_inductor.generate(
        torch.fx.GraphModule(nn.Module(), graph), [((3, 3), torch.float32, CPU)], (), False
    )
    assert "from torch._inductor" in generated.source


@pytest.mark.full
def test_a_kernel_is_built_once_for_all_graphs_and_releases_and_again_if_its_library_is_dropped(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    built, build, x = [], kernels.build, torch.eye(3)
    monkeypatch.setattr(kernels, "build", lambda texts, *args: built.append(len(texts)) or build(texts, *args))

    def run(function):
        assert torch.equal(inductor.compiler(graph_of(function, x), False)([x, torch.tensor(0)])[0], function(x))

    run(sum_of_square)
    run(lambda x: (x @ x.t()).sum(0))
    monkeypatch.setattr(cache, "code_version", lambda: "edited")
    run(sum_of_square)
    assert built == [1]
    (library,) = (tmp_path / "libraries").iterdir()
    library.unlink()
    run(sum_of_square)
    assert built == [1, 1]


def test_only_large_buffers_come_from_the_large_allocator(monkeypatch):
    x, sizes = torch.eye(3), []
    monkeypatch.setattr(inductor, "LARGEST_KEPT_BLOCK", 36)
    monkeypatch.setattr(inductor, "empty_huge", lambda *arguments: sizes.append(arguments[0]) or empty_huge(*arguments))
    run = inductor.compiler(graph_of(sum_of_square, x), False)
    assert run([x, torch.tensor(0)])[0].tolist() == [1, 1, 1] and sizes == [(3, 3)]


def test_scratch_is_made_once_and_results_afresh():
    def function(x, w):
        return (x @ w.t()).tanh() @ w.t()

    w, rows = torch.randn(256, 256) / 16, torch.randn(2, 1, 256)
    graph = graph_of(function, rows[0], w)
    assert re.search(r"^buf\d+ = empty_strided_cpu", inductor.generated_code(graph, False).source, re.M)
    run = inductor.compiler(graph, False)
    torch.testing.assert_close([run([x, w, torch.tensor(0)])[0] for x in rows], [function(x, w) for x in rows])


def test_constants_that_inductor_makes_reach_its_code():
    values = [float(i * i) for i in range(20)]
    graph = torch.fx.Graph()
    graph.output((graph.call_function(lambda x: x + torch.tensor(values), (graph.placeholder("x"),)),))
    types = [((20,), torch.float32, CPU)]
    generated = torch_inductor.generate(torch.fx.GraphModule(nn.Module(), graph), types, (), False)
    assert generated.constants
    assert torch_inductor.load(generated, {})([torch.zeros(20)])[0].tolist() == values


def test_a_step_that_only_updates_has_no_main_graph_to_compile():
    def shrink(model):
        model.weight.data.mul_(0.5)

    model = nn.Linear(3, 3)
    expected = model.weight.detach() / 2
    sw.compile(shrink, hardware=FREE_LINKS)(model)
    assert torch.equal(model.weight, expected)


def test_a_lookup_by_blocks_fills_a_last_block_that_is_short():
    def scaled(x, scales):
        return x * scales[torch.arange(len(x)) // 256]

    x, scales = torch.rand(700), torch.rand(3)
    assert torch.equal(sw.compile(scaled, 1, hardware=FREE_LINKS)(x, scales), scaled(x, scales))
