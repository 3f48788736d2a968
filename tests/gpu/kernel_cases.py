"""More cases for gpu_cases.py: attention kernels, kernels that users bring, and tensors of few bits."""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu_cases import IS_IMITATED, assert_splits, case, compiled, data, gradients, own_rows, twins
from plans import FREE_LINKS
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.comm.job import leave_job

IN_16_BITS = {"rtol": 1e-2, "atol": 1e-2}
SLOW_CHIPS = sw.Hardware(1e6, 1e12, 1e12, 0)


class Attending(nn.Module):
    """`attend` gets [batch, positions, heads, features]: four heads of queries, and two of keys and values."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(16, 8 * 16), nn.Linear(4 * 16, 16)

    def forward(self, x, *more):
        return self.out(self.attend(*self.qkv(x).unflatten(-1, (8, 16)).split([4, 2, 2], 2), *more).flatten(2))


def by_heads(attend):
    return lambda *given: attend(*(x.transpose(1, 2) for x in given[:3]), *given[3:]).transpose(1, 2)


def backward(model, *inputs):
    (out := model(*inputs)).float().square().mean(0).sum().backward()
    return out.detach()


def assert_all_work_is_split(step, *args):
    plan = step.plan(*args)
    assert not plan.repeated, str(plan)
    assert_splits(plan)


@case
def cudnn_with_a_checkpointed_layer(backend):
    def step(model, x):
        model[1](checkpoint(model[0], x, use_reentrant=False)).float().square().sum().backward()

    attend = by_heads(partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True))
    (model, plain), x = (
        twins(lambda: nn.Sequential(Attending(attend), Attending(attend)).half()),
        data(4, 24, 16).half(),
    )
    compiled(step, backend)(model, own_rows(x)), step(plain, x)
    assert_close(gradients(model), gradients(plain), **IN_16_BITS)


@case
def variable_lengths_need_no_plans_from_cudnn(backend):
    attend = by_heads(partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True))
    (model, plain), step = twins(lambda: Attending(attend).half()), compiled(backward, backend, dynamic=True)
    batches = [data(4, length, 16).half() for length in (9, 12, 17)]
    plans = sys.modules["hostcuda.attention"].cudnn_plans if IS_IMITATED else set()
    plans.clear()
    found = [step(model, own_rows(x)) for x in batches]
    assert not plans and sw.stats(step).programs == 1
    assert_close(found, [backward(plain, x) for x in batches], **IN_16_BITS)


@case
def causal_attention_on_runs_of_one_key(backend):
    """With three positions on two ranks, a rank's call would have a single key."""

    def gradients_of(*qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        out = torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True)[0]
        return out.detach(), torch.autograd.grad(out.square().sum(), qkv)

    qkv = [data(1, 1, 3, 16, seed=seed).half() for seed in range(3)]
    step = sw.compile(gradients_of, backend=backend, hardware=SLOW_CHIPS)
    assert_close(step(*qkv), gradients_of(*qkv), **IN_16_BITS)
    assert_all_work_is_split(step, *qkv)


@case
def attention_dropout_in_the_wrapper_is_fused_and_draws_as_under_ddp(backend):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, dropout_p=0.3, enable_gqa=True)

    def make():
        return nn.Sequential(Attending(by_heads(attend)), nn.Dropout(0.2), Attending(by_heads(attend))).half()

    rank, size = dist.get_rank(), dist.get_world_size()
    module, plain = twins(make)
    model = sw.DistributedDataParallel(module, backend=backend, hardware=FREE_LINKS, pins={"*.weight": "S0"})
    for rows in (2, 2 + rank):  # One program for all ranks, and then each rank's own.
        x, outcomes = data(rows, 8, 16, seed=rank).half(), []
        for each in (model, plain):
            each.zero_grad()
            torch.manual_seed(rank)
            outcomes.append([backward(each, x), torch.rand(2, device=x.device), gradients(each)])
        outcomes[1][2] = [sw.comm.all_reduce(grad).wait() / size for grad in outcomes[1][2]]
        assert_close(*outcomes, **IN_16_BITS)
    assert not sw.stats(model).eager
    dist.barrier()
    leave_job()


@case
def flex_attention(backend):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    class Biased(Attending):
        def __init__(self):
            super().__init__(None)
            self.slopes = nn.Parameter(torch.rand(4))

        def forward(self, x, documents):
            def score_mod(score, row, head, query, key):
                return (score / 4).tanh() * 4 - self.slopes[head] * (query - key)

            def mask_mod(row, head, query, key):
                return (query >= key) & (documents[row, query] == documents[row, key])

            mask = create_block_mask(mask_mod, len(x), None, x.shape[1], x.shape[1], x.device)
            qkv = (each.transpose(1, 2) for each in self.qkv(x).unflatten(-1, (8, 16)).split([4, 2, 2], 2))
            return self.out(flex_attention(*qkv, score_mod, mask, enable_gqa=True).transpose(1, 2).flatten(2))

    # The imitated GPUs cannot run the fused kernel, but Dynamo can show that it would take our functions.
    without_triton = mock.patch("torch.compile", partial(torch.compile, backend="aot_eager"))
    for rows in (3, 1):  # By rows, of which a rank has one of padding; and by heads.
        (model, plain), x = twins(Biased), data(rows, 130, 16)
        documents = (data(rows, 130) > 1.5).cumsum(1)
        step = sw.compile(backward, backend=backend, hardware=SLOW_CHIPS, fullgraph=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flex_attention called without")
            expected = backward(plain, x, documents)
        with without_triton if IS_IMITATED else nullcontext():
            assert_close(step(model, x, documents), expected, rtol=1e-3, atol=1e-3)
        assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-3)
        assert_all_work_is_split(step, model, x, documents)


@case
def varlen_attention(backend):
    from torch.nn.attention.varlen import varlen_attn

    def attend(query, key, value, bounds, longest):
        key, value = (x.repeat_interleave(2, 2) for x in (key, value))
        return varlen_attn(query[0], key[0], value[0], bounds, bounds, longest, longest, window_size=(-1, 0))[None]

    (model, plain), x = twins(lambda: Attending(attend).half()), data(1, 24, 16).half()
    step = sw.compile(backward, backend=backend, hardware=SLOW_CHIPS, fullgraph=True)
    for ends in ([0, 5, 13, 24], [0, 14, 20, 24], [0, 1, 3, 24], [0, 17, 20, 24]):
        bounds = torch.tensor(ends, dtype=torch.int32, device=x.device)
        given = x, bounds, int(bounds.diff().max())
        model.zero_grad(), plain.zero_grad()
        assert_close(step(model, *given), backward(plain, *given), **IN_16_BITS)
        assert_close(gradients(model), gradients(plain), **IN_16_BITS)
    assert sw.stats(step).programs == 1, sw.stats(step).reasons
    assert_all_work_is_split(step, model, *given)


@case
def transformers_flash_attention_2(backend):
    """The reference is the model with torch's attention, so this needs no `flash_attn` package."""
    if find_spec("transformers") is None:
        return
    from transformers import DataCollatorWithFlattening, MistralConfig, MistralForCausalLM

    def step(model, batch):
        (loss := model(**batch, use_cache=False).loss).backward()
        return loss

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = MistralConfig(**sizes, num_key_value_heads=2, vocab_size=32, sliding_window=5, initializer_range=0.2)
    model, plain = twins(lambda: MistralForCausalLM(config).half())
    model.config._attn_implementation_internal = "flash_attention_2"
    ids = torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    examples = [{"input_ids": row[kept == 1].tolist()} for row, kept in zip(ids, mask, strict=True)]
    labels = torch.where(F.pad(mask[:, :-1], (1, 0)) == 1, ids, -100)
    padded = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    batches = [padded, *(DataCollatorWithFlattening(return_flash_attn_kwargs=x)(examples) for x in (False, True))]
    batches = [{name: x.to(sw.device()) if torch.is_tensor(x) else x for name, x in each.items()} for each in batches]
    expected = step(plain, batches[0])
    compiled_step = sw.compile(step, backend=backend, hardware=SLOW_CHIPS, fullgraph=True)
    for batch in batches:
        model.zero_grad()
        assert_close(compiled_step(model, batch), expected, **IN_16_BITS)
        assert_close(gradients(model), gradients(plain), **IN_16_BITS)
        assert_all_work_is_split(compiled_step, model, batch)
    prompts = {name: batches[0][name] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 3, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    generated = [each.generate(**prompts, **options) for each in (compiled(model, backend, fullgraph=True), plain)]
    assert_close(generated[0].logits, generated[1].logits, **IN_16_BITS)


@case
def grid_sample(backend):
    def step(images, grid):
        images = images.detach().requires_grad_()
        out = F.grid_sample(images, grid, align_corners=True)
        return out.detach(), torch.autograd.grad(out.square().sum(), images)

    images, grid = data(4, 2, 5, 5), data(4, 3, 3, 2).tanh()
    assert_close(compiled(step, backend, fullgraph=True)(own_rows(images), own_rows(grid)), step(images, grid))


def shares_of(tensor):
    """How many ranks divide it."""
    return tensor.numel() // getattr(tensor, "local", tensor).numel()


def train_beside_one_device(backend, make, pins, make_optimizer=None, **tolerances):
    """Three steps. Gives our model and optimizer."""

    def step(model, optimizer, x):
        (loss := model(x).float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    sides = []
    for _ in range(2):
        torch.manual_seed(0)
        model = make()
        trained = [p for p in model.parameters() if p.requires_grad]
        sides.append((model, (make_optimizer or partial(torch.optim.SGD, lr=0.1))(trained)))
    compiled_step = compiled(step, backend, pins=pins, fullgraph=True)
    for seed in range(3):
        x = data(32 * dist.get_world_size(), 128, seed=seed)
        with torch.compiler.set_stance("force_eager"):
            expected = step(*sides[1], x)
        assert_close(compiled_step(*sides[0], own_rows(x)), expected, **tolerances)
    assert_splits(compiled_step.plan(*sides[0], own_rows(x)))
    return sides[0]


@case
def torchaos_weights_and_optimizer(backend):
    if find_spec("torchao") is None:
        return
    from torchao.optim import AdamW8bit
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make():
        model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64)).to(sw.device())
        quantize_(model[2], Int8WeightOnlyConfig(set_inductor_config=False))
        return model

    model, optimizer = train_beside_one_device(backend, make, {"*.weight": "S0"}, AdamW8bit, rtol=1e-4, atol=1e-5)
    codes = optimizer.state[model[0].weight]["exp_avg"].codes
    assert shares_of(model[2].weight.qdata) == shares_of(codes) == dist.get_world_size()


@case
def float8_training(backend):
    if find_spec("torchao") is None or torch.cuda.get_device_capability() < (8, 9):
        return
    from torchao.float8 import convert_to_float8_training

    def make():
        layers = nn.Linear(128, 64, bias=False), nn.Tanh(), nn.Linear(64, 32, bias=False)
        return convert_to_float8_training(nn.Sequential(*layers).to(sw.device()))

    train_beside_one_device(backend, make, {"model.0.weight": "S0"}, rtol=1e-3, atol=1e-4)


@case
def bitsandbytes_weights_and_optimizer(backend):
    """The library has no kernels for the imitated GPUs. tests/quantised runs it on the CPU."""
    if IS_IMITATED or find_spec("bitsandbytes") is None:
        return
    import bitsandbytes as bnb

    def make():
        layers = bnb.nn.Linear4bit(128, 128, False, quant_type="nf4"), bnb.nn.Linear8bitLt(128, 64, False, False)
        return nn.Sequential(nn.Linear(128, 128), layers[0], nn.Tanh(), layers[1]).to(sw.device())

    model, optimizer = train_beside_one_device(backend, make, {"*.weight": "S0"}, bnb.optim.AdamW8bit, **IN_16_BITS)
    held = model[1].weight.data, model[3].weight.data, optimizer.state[model[0].weight]["state1"]
    assert set(map(shares_of, held)) == {dist.get_world_size()}


@case
def ligers_kernels_in_the_wrapper(backend):
    """Each rank has another number of rows, and Triton's kernels run on those."""
    if find_spec("liger_kernel") is None:
        return
    if IS_IMITATED:  # Triton's interpreter has none of CUDA's library of functions.
        import triton.language as tl
        from liger_kernel.ops import rms_norm

        rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerRMSNorm

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.head = nn.Linear(16, 16), LigerRMSNorm(16), nn.Linear(16, 32, bias=False)
            self.loss = LigerFusedLinearCrossEntropyLoss()

        def forward(self, x, labels):
            return self.loss(self.head.weight, self.norm(self.first(x)), labels)

    rank, size = dist.get_rank(), dist.get_world_size()
    module, plain = twins(Model)
    model = sw.DistributedDataParallel(module, backend=backend, hardware=FREE_LINKS, pins={"*.weight": "S0"})
    batches = [(data(3 + other, 16, seed=other), torch.arange(3 + other, device=sw.device())) for other in range(size)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shardwise runs")
        (loss := model(*batches[rank])).backward()
    losses = [plain(*batch) for batch in batches]
    (sum(losses) / size).backward()
    assert_close((loss, gradients(module)), (losses[rank], gradients(plain)))
    assert {shares_of(module.norm.weight), shares_of(module.head.weight)} == {size} and sw.stats(model).programs
    dist.barrier()
    leave_job()


@case
def experts_follow_autocast(backend):
    if find_spec("transformers") is None:
        return
    from plans import program_of
    from transformers import MixtralConfig, MixtralForCausalLM

    def step(model, ids):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = MixtralConfig(**sizes, num_key_value_heads=2, vocab_size=32, num_local_experts=4)
    (model, plain), ids = twins(lambda: MixtralForCausalLM(config)), torch.arange(32, device=sw.device()).view(4, 8)
    plain.set_experts_implementation("eager")  # Its products follow autocast.
    compiled_step = compiled(step, backend, fullgraph=True, pins={"*experts*": "S0"})
    nodes = program_of(compiled_step, model, ids).graph.nodes
    assert {x.values[0].dtype for x in nodes if "grouped" in str(x.op) or "routed" in str(x.op)} == {torch.bfloat16}
    assert_close(compiled_step(model, ids), step(plain, ids), **IN_16_BITS)
    assert_close(gradients(model), gradients(plain), **IN_16_BITS)
