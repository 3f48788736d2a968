"""A small model whose large layers are frozen and quantised by each library, with a trained layer before and after."""

import copy

import bitsandbytes as bnb
import torch
import torchao.quantization as ao
from torch import nn
from torch.testing import assert_close
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import shardwise as sw
from shardwise.quantised.parts import named_weights

WIDTH, HIDDEN = 128, 384


def with_bitsandbytes(kind, **options):
    def convert(linear):
        layer = kind(linear.in_features, linear.out_features, **options)
        layer.load_state_dict(linear.state_dict())
        return layer.to("cpu")

    return convert


def with_torchao(config):
    def convert(linear):
        ao.quantize_(linear, config)
        return linear

    return convert


def torchaos_nf4(linear):
    linear.weight = nn.Parameter(to_nf4(linear.weight.detach()), requires_grad=False)
    return linear


FORMATS = {
    "bnb_nf4": with_bitsandbytes(bnb.nn.Linear4bit, quant_type="nf4"),
    "bnb_fp4_plain_scales": with_bitsandbytes(bnb.nn.Linear4bit, compress_statistics=False),
    "bnb_int8": with_bitsandbytes(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    "ao_int8": with_torchao(ao.Int8WeightOnlyConfig(set_inductor_config=False)),
    "ao_int8_groups": with_torchao(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False)),
    "ao_nf4": torchaos_nf4,
}


class Model(nn.Module):
    def __init__(self, format, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8)
        self.up = FORMATS[format](nn.Linear(WIDTH, HIDDEN).requires_grad_(False)).requires_grad_(False)
        self.down = FORMATS[format](nn.Linear(HIDDEN, WIDTH).requires_grad_(False)).requires_grad_(False)
        for layer in (self.up, self.down):  # Else a CPU with AVX-512 evaluates them in bfloat16.
            layer.support_avx512bf16_for_cpu = False

    def forward(self, x):
        return self.last(self.down(self.up(self.first(x)).tanh()))


def rows(seed, count=6):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def share_held(model):
    """How much of the quantised layers' bytes this rank has."""
    parts = [x for layer in (model.up, model.down) for name, x in named_weights(layer).items() if name != "bias"]
    return sum(getattr(x, "local", x).nbytes for x in parts) / sum(x.nbytes for x in parts)


def assert_same_weights(model, plain):
    """This looks only at a copy of `plain`, whose weights so stay the library's own."""
    assert_close(sw.gather(named_weights(model)), named_weights(copy.deepcopy(plain)))
