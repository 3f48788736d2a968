"""What every rank checks on its GPU, real or imitated. Each case takes the back end. Add a new feature's cases here."""

import copy
import io
import itertools
import sys
import tempfile
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from expert_layers import TopK
from plans import FREE_LINKS, is_split
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import Decoder, Workload, tokens_for, train_step

import shardwise as sw
from shardwise.comm.job import current_job, leave_job
from shardwise.comm.transports.alone import AloneTransport
from shardwise.comm.transports.device import DeviceTransport

aten = torch.ops.aten

IS_IMITATED = "hostcuda" in sys.modules
SMALL = Workload(dim=32, layers=1, batch=4, seq=8, vocab=50, head_dim=8)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def compiled(function, backend, **options):
    return sw.compile(function, backend=backend, hardware=FREE_LINKS, **options)


def twins(make):
    torch.manual_seed(0)
    model = make().to(sw.device())
    return model, copy.deepcopy(model)


def data(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(sw.device())


def own_rows(x):
    return sw.from_local(x.tensor_split(dist.get_world_size())[dist.get_rank()])


def assert_splits(plan):
    assert is_split(plan) or dist.get_world_size() == 1


def assert_same_on_all_ranks(tensors):
    first, *others = current_job().collect(lambda: [tensor.detach().cpu() for tensor in tensors])
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


def gradients(model):
    return sw.gather([parameter.grad for parameter in model.parameters()])


@case
def training_steps(backend):
    def clipped_step(model, optimizer, tokens):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    ours, theirs = ((m, torch.optim.AdamW(m.parameters(), eps=1e-3)) for m in twins(lambda: Decoder(SMALL)))
    step, tokens = compiled(clipped_step, backend, pins={"model.head.weight": "S0"}), tokens_for(SMALL).to(sw.device())
    for _ in range(3):
        assert_close(step(*ours, own_rows(tokens)), clipped_step(*theirs, tokens))
    assert_close(sw.gather(ours[0]), theirs[0].state_dict())
    assert_splits(step.plan(*ours, own_rows(tokens)))
    try:
        step(*ours, own_rows(tokens + SMALL.vocab))
        raise AssertionError("a token that is out of range was taken")
    except IndexError:
        assert_close(sw.gather(ours[0]), theirs[0].state_dict())


@case
def values_and_a_grad_scaler(backend):
    def step(model, optimizer, scaler, x):
        y = model(x)
        scaler.scale(loss := y.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item(), scaler.get_scale(), y.detach() / max(loss.item(), 1.0)

    sides = [(m, torch.optim.SGD(m.parameters(), 0.1), torch.amp.GradScaler()) for m in twins(lambda: nn.Linear(8, 8))]
    compiled_step, x = compiled(step, backend, pins={"model.weight": "S0"}), data(8, 8)
    for batch in (x, x * torch.nan, x):
        assert_close(
            compiled_step(*sides[0], own_rows(batch)), step(*sides[1], batch), equal_nan=True, rtol=1e-5, atol=1e-5
        )
    assert_close(sw.gather(sides[0][0]), sides[1][0].state_dict())
    assert_splits(compiled_step.plan(*sides[0], own_rows(x)))


@case
def own_loop(backend):
    def make():
        return nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 8))

    (model, plain), x = twins(make), data(8, 4, 8)
    module = compiled(model, backend, outputs="local", pins={"4.weight": "S0"})
    for each, forward in ((model, lambda: module(own_rows(x))), (plain, lambda: plain(x))):
        optimizer = torch.optim.SGD(each.parameters(), 0.001, momentum=0.9)
        for _ in range(2):
            forward().square().sum().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(sw.gather(model), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert_splits(module.plan(own_rows(x)))


class Attention(nn.Module):
    """Calls one kernel as torch's own choice would. The length is no multiple of any kernel's tile."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.qkv, self.out = kernel, nn.Linear(16, 3 * 4 * 16), nn.Linear(4 * 16, 16)
        self.register_buffer("bias", torch.randn(1, 1, 24, 24))

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        attend = getattr(aten, f"_scaled_dot_product_{self.kernel}_attention")
        bias = self.bias[..., : x.shape[1], : x.shape[1]].expand(x.shape[0], 4, -1, -1)
        options = {"efficient": (bias, True), "cudnn": (None, True, 0.0, True)}
        heads = attend(query, key, value, *options.get(self.kernel, (0.0, True)))[0]
        return self.out(heads.transpose(1, 2).flatten(2))


def attention(kernel, backend):
    dtype, tolerance = (torch.float32, 1e-4) if IS_IMITATED else (torch.float16, 1e-2)  # The real ones need 16 bits.
    (model, plain), x = twins(lambda: Attention(kernel).to(dtype)), data(4, 24, 16).to(dtype)

    def backward(forward, x):
        forward(x).square().mean(0).sum().backward()

    step, module = compiled(backward, backend), compiled(model, backend, outputs="whole")
    if backend == "eager":
        assert_splits(step.check(model, own_rows(x)).plan)
    for run in (partial(step, model), partial(backward, module)):
        run(own_rows(x))
        backward(plain, x)
        assert_close(gradients(model), gradients(plain), rtol=tolerance, atol=tolerance)
    assert_splits(plan := module.plan(own_rows(x)))
    assert not plan.repeated, str(plan)


def attention_at_every_length(kernel, backend):
    def backward(model, x):
        model(x).square().mean(0).sum().backward()

    dtype, tolerance = (torch.float32, 1e-4) if IS_IMITATED else (torch.float16, 1e-2)
    model, plain = twins(lambda: Attention(kernel).to(dtype))
    step, ranks = compiled(backward, backend, dynamic={"x": {0: None, 1: 23}}), dist.get_world_size()
    for rows, length in [(2, 9), (3, 16), (2, 23)]:
        x = data(rows * ranks, length, 16).to(dtype)
        x[:rows, -1] = 0  # The first rank's part is shorter.
        own = x.tensor_split(ranks)[dist.get_rank()][:, : length - (dist.get_rank() == 0 < ranks - 1)]
        step(model, part := sw.from_local(own, pad=0))
        backward(plain, x)
        assert_close(gradients(model), gradients(plain), rtol=tolerance, atol=tolerance)
    assert sw.stats(step).programs == 1, sw.stats(step).reasons
    assert_splits(step.plan(model, part))


def attention_by_position(kernel, is_causal, backend):
    """One row with one head, and a length that neither the ranks nor the kernels' tiles divide."""

    def gradients_of(*qkv):
        qkv, length = [x.detach().requires_grad_() for x in qkv], qkv[0].shape[2]
        bias = None if is_causal else bias_data[..., :length, :length]
        options = (0.0, is_causal) if kernel == "flash" else (bias, True, 0.0, is_causal)
        out = getattr(aten, f"_scaled_dot_product_{kernel}_attention")(*qkv, *options)[0]
        return out.detach(), torch.autograd.grad(out.square().sum(), qkv)

    dtype, tolerance = (torch.float32, 1e-4) if IS_IMITATED else (torch.float16, 1e-2)
    bias_data = data(1, 1, 48, 48).to(dtype)
    qkv = [data(1, 1, 41, 16, seed=seed).to(dtype) for seed in range(3)]
    step = sw.compile(gradients_of, backend=backend, hardware=sw.Hardware(1e6, 1e12, 1e12, 0))
    assert_close(step(*qkv), gradients_of(*qkv), rtol=tolerance, atol=tolerance)
    assert not (plan := step.plan(*qkv)).repeated, str(plan)


def micro_batches(kernel, backend):
    def backward(model, x):
        model(x).square().mean(0).sum().backward()

    dtype, tolerance = (torch.float32, 1e-4) if IS_IMITATED else (torch.float16, 1e-2)
    model, plain = twins(lambda: nn.Sequential(Attention(kernel), Attention(kernel)).to(dtype))
    x, hardware = data(16 * dist.get_world_size(), 24, 16).to(dtype), sw.Hardware(1e9, 1e11, 1e9, 0)
    memory = sw.compile(backward, backend=backend, hardware=hardware).plan(model, own_rows(x)).peak_bytes // 3
    step = sw.compile(backward, backend=backend, hardware=hardware, memory=memory)
    plan = step.plan(model, own_rows(x))
    step(model, own_rows(x)), backward(plain, x)
    assert_close(gradients(model), gradients(plain), rtol=tolerance, atol=tolerance)
    assert len(plan.loops) == 1 and plan.loops[0].flops == plan.flops, str(plan)


@case
def experts(backend):
    def backward(model, x):
        model(x).float().square().sum().backward()

    # In bfloat16 a real GPU has a kernel for all experts at once.
    dtype, tolerance = (torch.float32, 1e-4) if IS_IMITATED else (torch.bfloat16, 5e-2)
    ranks, hardware = dist.get_world_size(), sw.Hardware(1e7, 1e10, 1e8, 0)
    (model, plain), x = (
        twins(lambda: TopK("einsum", hidden=64, experts=2 * ranks).to(dtype)),
        data(4 * ranks, 8).to(dtype),
    )
    step = sw.compile(backward, backend=backend, hardware=hardware, pins={"model.up": "S0", "model.down": "S0"})
    step(model, own_rows(x)), backward(plain, x)
    for ours, theirs in zip(gradients(model), gradients(plain), strict=True):
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance * float(theirs.abs().max()))
    assert ranks == 1 or any("experts" in each.reason for each in step.plan(model, own_rows(x)).collectives)


for _kernel in ("flash", "efficient", "cudnn"):
    CASES[f"{_kernel}_micro_batches"] = partial(micro_batches, _kernel)
    CASES[f"{_kernel}_attention_by_position"] = partial(attention_by_position, _kernel, False)
    CASES[f"{_kernel}_causal_attention_by_position"] = partial(attention_by_position, _kernel, True)
    CASES[f"{_kernel}_attention_at_every_length"] = partial(attention_at_every_length, _kernel)
    CASES[f"{_kernel}_attention"] = partial(attention, _kernel)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=2)
        self.gru, self.rnn = nn.GRU(4, 4, bias=False), nn.RNN(4, 4, nonlinearity="relu")
        self.gru_cell, self.lstm_cell = nn.GRUCell(4, 4), nn.LSTMCell(4, 4)

    def forward(self, x):
        outputs, (hidden, cell) = self.lstm(x)
        last = self.rnn(self.gru(outputs.transpose(0, 1))[0])[1][0]
        return sum(self.lstm_cell(self.gru_cell(last))).sum() + hidden.sum() + cell.sum()


@case
def recurrent_layers(backend):
    (model, plain), x = twins(Recurrent), data(4, 2, 4)
    module, plain = compiled(model, backend), plain.cpu()
    losses = module(own_rows(x)), plain(x.cpu())
    torch.autograd.backward(losses)
    assert_close((losses[0], gradients(model)), (losses[1], gradients(plain)), check_device=False)
    assert_splits(module.plan(own_rows(x)))


@case
def dropout_under_autocast(backend):
    def step(model, x):
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        y.float().sum().backward()
        return y

    (model, _), x = twins(lambda: nn.Sequential(nn.Linear(16, 64), nn.Dropout())), data(8, 16)
    sharded = compiled(step, backend, pins={"model.0.weight": "S0"})
    assert_splits(sharded.check(model, x).plan)
    y = sharded(model, x)
    assert y.dtype == torch.bfloat16 and 0.3 < (y == 0).float().mean() < 0.7
    assert_close(gradients(model)[1], 2.0 * (y != 0).sum(0))


class Work(TorchDispatchMode):
    """Counts reads of the device, and operators that write a parameter."""

    def __init__(self, parameters):
        super().__init__()
        self.reads, self.updates, self._memory = 0, 0, {parameter.data_ptr() for parameter in parameters}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        first = [
            x for x in itertools.chain(*(x if isinstance(x, list) else [x] for x in args[:1])) if torch.is_tensor(x)
        ]
        if op.namespace == "aten" and any(x.is_cuda for x in first):
            self.reads += op is aten._local_scalar_dense.default or (torch.is_tensor(result) and result.is_cpu)
            self.updates += op._schema.is_mutable and first[0].data_ptr() in self._memory
        return result


@case
def a_steady_step_reads_once_and_updates_by_the_list(backend):
    def step(model, optimizer, ids):
        model(ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def make():
        return nn.Sequential(nn.Embedding(9, 4), *(nn.Linear(4, 4) for _ in range(20)))

    ours, theirs = ((m, torch.optim.AdamW(m.parameters(), eps=1e-3, fused=True)) for m in twins(make))
    sharded = sw.compile(step, backend=backend, hardware="h100", pins={"model.*": "R"})
    ids = torch.arange(8, device=sw.device())
    for work in (nullcontext(), nullcontext(), Work(ours[0].parameters())):
        with work:
            sharded(*ours, own_rows(ids))
        step(*theirs, ids)
    assert work.reads == 1 and work.updates == (2 if backend == "eager" else 0), (work.reads, work.updates)
    assert_close(sw.gather(ours[1])["state"], theirs[1].state_dict()["state"])
    assert_close(sw.gather(ours[0]), theirs[0].state_dict())


@torch.library.custom_op("gpu_cases::in_any_order", mutates_args=())
def in_any_order(x: torch.Tensor) -> torch.Tensor:
    """Rounds differently on each rank, as a sum by atomic adds may."""
    return x * (1 + dist.get_rank() * 2**-22)


in_any_order.register_fake(torch.empty_like)
in_any_order.register_autograd(lambda ctx, grad: in_any_order(grad))


class Inexact(nn.Linear):
    def forward(self, x):
        return in_any_order(super().forward(x))


@case
def replicas_stay_identical(backend):
    def step(forward, optimizer, x):
        y = forward(x)
        (in_any_order(y).square().sum() + in_any_order(forward.bias).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    for is_whole_step in (True, False):
        ours, theirs = ((m, torch.optim.SGD(m.parameters(), 0.01)) for m in twins(lambda: Inexact(6, 6)))
        if is_whole_step:
            run = partial(compiled(step, backend, pins={"forward.*": "R"}), *ours)
        else:
            run = partial(step, compiled(ours[0], backend, pins={"weight": "R", "bias": "R"}), ours[1])
        for seed in range(3):
            assert_close(y := run(data(1, 6, seed=seed)), step(*theirs, data(1, 6, seed=seed)))
            assert_same_on_all_ranks([y, *ours[0].parameters()])


@case
@torch.no_grad()
def a_cache_is_written_in_place(backend):
    def step(layer, cache, x, at):
        cache[:, at] = layer(x)[:, None]
        return (cache @ x[:, :, None]).squeeze(2).index_select(1, at + 1)

    (layer, _), x = twins(lambda: nn.Linear(8, 8)), data(4, 8)
    for pin in ("S0", "R"):
        compiled_step, ours, theirs = compiled(step, backend, pins={"cache": pin}), data(4, 6, 8), data(4, 6, 8)
        own = copy.deepcopy(layer)
        for at in torch.arange(2, device=x.device)[:, None]:
            assert_close(compiled_step(own, ours, x, at), step(layer, theirs, x, at))
        with suppress(IndexError):
            compiled_step(own, ours, x, at + 4)
        assert_close(sw.gather(ours), theirs)
        assert hasattr(ours, "local") == (pin == "S0" and dist.get_world_size() > 1)


@case
def generate(backend):
    if find_spec("transformers") is None:
        return
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    ours, theirs = twins(lambda: LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=32, initializer_range=0.5)))
    ids = torch.arange(3, 11, device=sw.device()).view(2, 4)
    options = {"attention_mask": (ids > 3).long(), "max_new_tokens": 4, "pad_token_id": 0, "num_beams": 2}
    assert_close(compiled(ours, backend).generate(ids, **options), theirs.generate(ids, **options))
    assert any(hasattr(weight, "local") for weight in ours.parameters()) or dist.get_world_size() == 1


@case
def checkpoints(backend):
    def state():
        model = twins(lambda: Decoder(SMALL))[0]
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    saved, loaded, tokens = state(), state(), tokens_for(SMALL).to(sw.device())
    step = compiled(train_step, "eager", pins={"model.head.weight": "S0"})
    step(*saved.values(), tokens)
    with tempfile.TemporaryDirectory() as own:
        folder = current_job().share(lambda: own)
        saving = sw.save_async(folder, **saved)
        expected = [step(*saved.values(), tokens) for _ in range(2)]
        saving.result()
        sw.load(folder, **loaded)
    assert_close([step(*loaded.values(), tokens) for _ in range(2)], expected)
    assert {parameter.device for parameter in loaded["model"].parameters()} == {sw.device()}
    assert_splits(step.plan(*loaded.values(), tokens))


@case
def embedding_tables(backend):
    tables = {name: sw.embedding.Table(20, 8, sharding=name) for name in ("table", "row", "column")}
    bags = sw.embedding.EmbeddingBags(tables, device=sw.device())
    before = list(sw.gather(bags).values())
    ids = torch.randint(20, (2 * dist.get_world_size(), 3), generator=torch.Generator().manual_seed(0)).to(sw.device())
    own = own_rows(ids).tensor
    batch = dict.fromkeys(tables, sw.embedding.Jagged(own.flatten(), torch.full((2,), 3, device=sw.device())))
    pooled = bags(batch).wait()
    assert_close(pooled, torch.cat([weight[own].sum(1) for weight in before], 1))
    bags.update_in_backward(torch.optim.SGD(bags.parameters(), 0.5))
    compiled(lambda pooled: pooled.sum().backward(), backend)(sw.from_local(bags(batch)))
    uses = F.one_hot(ids.flatten(), 20).sum(0)[:, None]
    assert_close(list(sw.gather(bags).values()), [weight - 0.5 * uses for weight in before])


@case
def python_around_compiled_modules(backend):
    def step(model, x):
        hidden = model[0](x)
        (loss := model[1](hidden * float(hidden.detach().cpu().numpy().max())).square().mean()).backward()
        return loss

    ours, theirs = twins(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sw.compile runs")
        assert_close(compiled(step, backend, pins={"*.weight": "S0"})(ours, data(8, 8)), step(theirs, data(8, 8)))
    assert_close(sw.gather(ours[0].weight.grad), theirs[0].weight.grad)


@case
def the_wrapper_and_reading_alone(backend):
    """First with equal shapes, which is one program for all ranks, and then with each rank's own."""
    rank, size = dist.get_rank(), dist.get_world_size()
    module, plain = twins(lambda: nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)))
    options = {"backend": backend, "hardware": FREE_LINKS, "pins": {"0.weight": "S0", "2.weight": "S1"}}
    model = sw.DistributedDataParallel(module, device_ids=[sw.device()], **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, plain)]
    for step in range(4):
        batches = [data(4 + other * (step > 1), 8, seed=step * size + other) for other in range(size)]
        model(batches[rank].cpu()).sin().mean().backward()
        (sum(plain(x).sin().mean() for x in batches) / size).backward()
        if rank == 0:
            assert_close(module[0].weight.grad.norm(), plain[0].weight.grad.norm())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if rank == size - 1:
        torch.save(module.state_dict(), file := io.BytesIO())
        assert_close(torch.load(io.BytesIO(file.getvalue()), "cpu"), plain.state_dict(), check_device=False)
        with torch.no_grad():
            assert_close(model(batches[0]), plain(batches[0]))
    assert size == 1 or type(module[0].weight) is not nn.Parameter
    dist.barrier()
    leave_job()  # A job with a wrapped module treats eager code differently.


@case
def sync_batch_norm_in_the_wrapper(backend):
    """The ranks have other numbers of rows. The model is sharded on the host, and then moved."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    with sw.build_sharded():
        module = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Tanh())
    plain = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Tanh())
    plain.load_state_dict(sw.gather(module))
    module = nn.SyncBatchNorm.convert_sync_batchnorm(module).to(sw.device())
    model = sw.DistributedDataParallel(module, broadcast_buffers=False, backend=backend, hardware=FREE_LINKS)
    batches = [data(3 + other, 128, seed=other) for other in range(size)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shardwise runs")
        model(batches[rank]).sin().sum().backward()
    (plain(torch.cat(batches).cpu()).sin().sum() / size).backward()
    found, expected = (sw.gather([gradients(each), dict(each.named_buffers())]) for each in (module, plain))
    assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)
    assert size == 1 or type(module[0].weight) is not nn.Parameter
    dist.barrier()
    leave_job()


@case
def collectives(backend):
    """One rank would skip the process group, so it is sent there."""
    job = current_job()
    job.calls.clear()
    transport = job.device_transport or DeviceTransport(job.watchdog, lambda members: AloneTransport())
    with mock.patch.object(job, "transport_for", return_value=transport):
        _check_collectives()
    job.calls.clear()


def _check_collectives():
    rank, size, device = dist.get_rank(), dist.get_world_size(), sw.device()
    everyones = torch.arange(2 * size * size, device=device).reshape(size, 2 * size) % 5
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.bool):
        parts = everyones.to(dtype)
        assert_close(sw.comm.all_reduce(parts[rank]).wait(), parts.sum(0).to(dtype))
        assert_close(sw.comm.all_reduce(parts[rank], "max").wait(), parts.amax(0))
        assert_close(sw.comm.reduce_scatter(parts[rank], op="min").wait(), parts.amin(0).chunk(size)[rank])
        assert_close(sw.comm.all_gather(parts[rank]).wait(), parts.flatten())
        assert_close(sw.comm.broadcast(parts[rank], size - 1).wait(), parts[-1])
        assert_close(sw.comm.all_to_all(parts[rank]).wait(), parts.chunk(size, 1)[rank].flatten())
    with_nan = torch.tensor([torch.nan if rank == size - 1 else 0.0, rank], device=device)
    assert_close(sw.comm.all_reduce(with_nan, "max").wait().cpu(), torch.tensor([torch.nan, size - 1]), equal_nan=True)
