"""The CUDA path, on devices that are imitated in host memory."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import kernel_cases  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from gpu_cases import CASES, SMALL, compiled, data, twins
from torch import nn
from torch.testing import assert_close
from workloads import Decoder, tokens_for, train_step

import shardwise as sw

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="only the CPU build of torch can imitate GPUs")


@pytest.mark.full(
    but=[
        "training_steps",
        "own_loop",
        "flash_attention",
        "checkpoints",
        "embedding_tables",
        "collectives",
        "the_wrapper_and_reading_alone",
    ]
)
@pytest.mark.parametrize("name", CASES)
def test_a_case(gpu_ranks, name):
    assert gpu_ranks(lambda: CASES[name]("eager") or str(sw.device())) == ["cuda:0", "cuda:1"]


@pytest.mark.full
def test_the_readmes_example_runs_on_each_ranks_gpu(gpu_ranks):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]

    def run():
        scope = {}
        with (
            mock.patch("shardwise.runtime.measure._GPU_SCALE", 1),
            mock.patch("shardwise.runtime.measure.sample", lambda actions, *_: {name: [1e-3] for name in actions}),
        ):
            exec(example.replace("@sw.compile", '@sw.compile(backend="eager")'), scope)
        hardware = scope["train_step"].plan(scope["model"], scope["optimizer"], scope["batch"]).hardware
        return str(scope["model"][0].weight.device), hardware.memory / 2**33, hardware.float32_flops is not None

    assert gpu_ranks(run) == [(f"cuda:{rank}", pytest.approx(0.85), True) for rank in range(2)]


def test_the_users_choice_of_gpu_is_kept_and_a_shared_one_is_an_error(gpu_ranks):
    def run():
        from hostcuda import runtime

        from shardwise.comm.devices import device_sharers
        from shardwise.comm.job import current_job, leave_job

        def train():
            module = compiled(nn.Linear(4, 4).cuda(), "eager", pins={"weight": "S0"})
            for _ in range(2):
                module(torch.ones(2, 4).cuda()).sum().backward()
            return torch.cuda.current_device(), module.weight.grad.device.index

        own, chosen = sw.device(), 1 - dist.get_rank()
        try:
            leave_job()
            torch.cuda.set_device(chosen)
            assert train() == (chosen, chosen) and sw.device().index == chosen
            with pytest.raises(sw.CaptureError, match=r"weight is on cuda:3 and input is on cuda:2.*sw\.device\(\)"):
                compiled(nn.Linear(4, 4, bias=False).to("cuda:3"), "eager")(torch.ones(2, 4, device="cuda:2"))
            torch.cuda.set_device(0)
            with pytest.raises(sw.Error, match=r"ranks 0, 1 all have their tensors on the same GPU.*sw\.device\(\)"):
                train()
            with mock.patch.object(runtime, "visible", [2]):
                assert train() == (0, 0) and device_sharers(current_job(), sw.device()) == 2
            with mock.patch.object(runtime, "visible", [own.index]):
                assert train() == (0, 0) and device_sharers(current_job(), sw.device()) == 1
        finally:
            torch.cuda.set_device(own)

    gpu_ranks(run)


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({}, 0),
        ({"WORLD_SIZE": "8", "RANK": "6", "LOCAL_RANK": "1"}, 1),
        ({"WORLD_SIZE": "8", "RANK": "6"}, 2),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "3"}, 3),
    ],
)
def test_the_device_under_each_launcher(gpu_ranks, variables, index):
    def run():
        from concurrent.futures import ThreadPoolExecutor

        with (
            mock.patch.dict(os.environ, variables, clear=True),
            mock.patch.object(dist, "is_initialized", bool),
            ThreadPoolExecutor(1) as new_thread,
        ):
            return new_thread.submit(lambda: (sw.device().index, torch.cuda.current_device())).result()

    assert gpu_ranks(run) == [(index, index)] * 2


@pytest.mark.parametrize(("cards", "backend"), [([[0], [1]], "nccl"), ([[0, 1], [0, 1]], "nccl"), ([[3], [3]], "gloo")])
def test_nccl_is_chosen_if_each_rank_can_have_a_card(gpu_ranks, cards, backend):
    def run():
        from hostcuda import runtime

        from shardwise._torch.distributed import default_store
        from shardwise.comm.launch import init_process_group

        with (
            mock.patch.object(runtime, "visible", cards[dist.get_rank()]),
            mock.patch.object(dist, "is_nccl_available", return_value=True),
            mock.patch.object(dist, "init_process_group") as init,
        ):
            init_process_group(default_store(), dist.get_rank(), 2, True)
        return init.call_args.args[0].rpartition(":")[2]

    assert gpu_ranks(run) == [backend] * 2


def test_different_losses_are_still_told_from_rounding(gpu_ranks):
    def run():
        module = compiled(twins(lambda: nn.Linear(6, 6))[0], "eager", pins={"weight": "S0"})
        with pytest.raises(sw.RankError, match="must compute the same loss"):
            (module(data(4, 6)) * data(4, 6, seed=dist.get_rank())).sum().backward()

    gpu_ranks(run)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_replicas_agree_under_any_plan_on_two_axes(gpu_ranks, seed):
    def run():
        from plans import random_plans

        from shardwise.backends import simulator
        from shardwise.compiler.spmd.replicas import _is_exact
        from shardwise.ir.execute import run_node

        def inexactly(node, tensors, sizes):
            run_node(node, tensors, sizes)
            for value in node.values if not _is_exact(node) else ():
                if value.dtype.is_floating_point:
                    tensors[value] = tensors[value] * (1 + 2**-22 * torch.randn_like(tensors[value]))

        ours, theirs = ((m, torch.optim.SGD(m.parameters(), 0.1, momentum=0.9)) for m in twins(lambda: Decoder(SMALL)))
        step, tokens = compiled(train_step, "simulator", mesh=sw.Mesh(2, 2)), tokens_for(SMALL).to(sw.device())
        with random_plans(2 * seed + dist.get_rank()), mock.patch.object(simulator, "run_node", inexactly):
            assert_close(step(*ours, tokens), train_step(*theirs, tokens))  # The simulator compares replicas' bits.
        assert_close(ours[0].state_dict(), theirs[0].state_dict())
        return {collective.kind for collective in step.plan(*ours, tokens).collectives}

    assert all("broadcast" in kinds for kinds in gpu_ranks(run))


@pytest.mark.full
def test_a_plan_that_is_made_on_a_cpu_runs_on_gpus(gpu_ranks, tmp_path):
    model, pins = Decoder(SMALL), {"model.head.weight": "S0", "tokens": "S0"}
    plan = sw.compile(train_step, 2, hardware="h100", pins=pins).plan(
        model, torch.optim.SGD(model.parameters()), tokens_for(SMALL)
    )
    plan.save(tmp_path / "plan.json")

    def run():
        ours, theirs = ((m, torch.optim.SGD(m.parameters())) for m in twins(lambda: Decoder(SMALL)))
        step, tokens = sw.compile(train_step, plan=tmp_path / "plan.json", backend="eager"), tokens_for(SMALL).cuda()
        assert_close(step(*ours, tokens), train_step(*theirs, tokens))
        with pytest.raises(sw.PlanError, match="another graph"):
            step(*ours, tokens[:2])
        return step.plan(*ours, tokens).layouts, len(ours[0].head.weight.local)

    assert gpu_ranks(run) == [(plan.layouts, SMALL.vocab // 2)] * 2


def test_a_gpu_without_triton_runs_operator_by_operator(gpu_ranks):
    def run():
        from shardwise.backends.inductor import can_compile

        (model, plain), x = twins(lambda: nn.Linear(6, 6)), data(4, 6)
        can_compile.cache_clear()
        with mock.patch("torch.utils._triton.has_triton", return_value=False), pytest.warns(match="found no Triton"):
            assert_close(compiled(model, "inductor", pins={"weight": "S0"})(x), plain(x))
        can_compile.cache_clear()

    gpu_ranks(run)


def test_groups_of_some_ranks_wait_as_long_as_the_job_does(gpu_ranks):
    def run():
        from shardwise.comm.job import current_job
        from shardwise.comm.transports.device import DeviceTransport

        transport = DeviceTransport(current_job().watchdog, None)
        with mock.patch.dict(os.environ, SHARDWISE_TIMEOUT="7200"), mock.patch.object(dist, "new_group") as new_group:
            transport.prepare([(1, 0)], "nccl")
        return new_group.call_args.args[1].total_seconds()

    assert gpu_ranks(run) == [7200] * 2


def on_inductor(name):
    from hostcuda.triton_source import interpreting, launches

    with interpreting():
        launches.clear()
        CASES[name]("inductor")
    return launches


@pytest.mark.full
@pytest.mark.parametrize("name", CASES if os.environ.get("ALL_TRITON") else ["efficient_attention"])
def test_a_case_in_generated_triton(gpu_ranks, name):
    assert all(gpu_ranks(on_inductor, name)) or name in ("checkpoints", "collectives")


@pytest.mark.full
def test_generated_updates_take_a_launch_for_each_list_and_index_large_tensors_with_64_bits(gpu_ranks):
    def run():
        from hostcuda.triton_source import interpreting, launches
        from plans import program_of

        from shardwise.backends.inductor import generated_code

        def update(weights, grads, lr):
            for weight, grad in zip(weights, grads, strict=True):
                weight.sub_(lr * grad / (grad * grad + 1).sqrt())

        ours, theirs, grads = ([data(size, seed=size) for size in range(2, 12)] for _ in range(3))
        step = sw.compile(update, hardware="h100")
        huge = [torch.empty(2**31 + 8, device="meta") for _ in range(2)]
        with interpreting():
            launches.clear()
            step(ours, grads, 0.5), update(theirs, grads, 0.5)
            (large,) = program_of(sw.compile(update, 1, hardware="h100"), huge[:1], huge[1:], 0.5).updates
            source = generated_code(large.kernel, large.takes_any_length).source
        assert_close(ours, theirs)
        return [name for name in launches if "_for_" in name or "sqrt" in name], "tl.int64" in source

    for launched, has_64_bits in gpu_ranks(run):
        assert len(launched) == 1 and has_64_bits


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_make_test_gpu_fails_without_one():
    done = subprocess.run(
        ["make", "test-gpu", f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert done.returncode and "needs a GPU, and torch finds none" in done.stderr


def code_for(function, *args):
    from plans import program_of

    from shardwise.backends.inductor import generated_code

    return generated_code(program_of(sw.compile(function, 1, hardware="h100"), *args).graph, False).source


@pytest.mark.full
def test_ranks_share_generated_code_and_softmax_takes_one_pass(gpu_ranks, tmp_path):
    def run():
        from hostcuda.triton_source import interpreting

        from shardwise._torch import inductor

        def function(x):
            return x.log_softmax(-1) + torch.arange(x.shape[1], device=x.device)

        def code_on(index, cache):
            with torch.cuda.device(index), mock.patch.dict(os.environ, SHARDWISE_CACHE=str(tmp_path / cache)):
                source = code_for(function, torch.ones(512, 4096, device=f"cuda:{index}"))
            return re.sub(r"(?m)^\s*#.*|'(kernel_name|backend_hash)': '\w+'", "", source)

        if dist.get_rank() == 0:
            with interpreting(), mock.patch.object(inductor, "generate", wraps=inductor.generate) as generate:
                first, shared, own = code_on(0, "a"), code_on(3, "a"), code_on(3, "b")
            assert generate.call_count == 2 and shared == own != first
            assert "online_softmax" in own
        dist.barrier()

    gpu_ranks(run)


@pytest.mark.full
def test_generated_code_gets_aligned_inputs_where_torch_leaves_that_to_the_caller(gpu_ranks):
    def run():
        from hostcuda.triton_source import interpreting
        from plans import program_of

        from shardwise.backends import inductor

        def as_from_torch_2_11(*args):
            code = generated_code(*args)
            return code._replace(source=re.sub(r"(?m)^.*misaligned.*\n", "", code.source))

        generated_code, x = inductor.generated_code, data(65)[1:]
        with interpreting(), mock.patch.object(inductor, "generated_code", as_from_torch_2_11):
            graph = program_of(sw.compile(torch.sin, 1, hardware="h100"), x.clone()).graph
            assert_close(inductor.compiler(graph, False)([x, *[torch.zeros(())] * (len(graph.inputs) - 1)])[0], x.sin())

    gpu_ranks(run)


@pytest.mark.full
def test_no_rewrite_moves_a_product_behind_a_wait(gpu_ranks):
    def run():
        from hostcuda.triton_source import interpreting

        from shardwise._torch import inductor

        def step(x, weight):
            product = torch.mm(x, weight)
            return (torch.ops.shardwise.strided(x.flatten(), [8, 8], [8, 1], 0) + product,)

        types, border = [((8, 8), torch.float32, sw.device())] * 2, torch.ops.shardwise.strided.default
        with interpreting():
            fused, apart = (
                inductor.generate(torch.fx.symbolic_trace(step), types, borders, False).source
                for borders in ([], [border])
            )
        return "addmm(" in fused, "addmm(" not in apart

    assert gpu_ranks(run) == [(True, True)] * 2
