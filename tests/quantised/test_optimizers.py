"""Optimizers with 8-bit state, and others that are not element-wise, inside a step and beside a module."""

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torchao.optim
from ddp.twins import beside_ddp
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks

import shardwise as sw
from shardwise.io.checkpoint.composites import flatten_composites
from shardwise.tensor.gathered_ops import GatherCost
from shardwise.trees import leaves

OPTIMIZERS = {
    "bnb_adamw": bnb.optim.AdamW8bit,
    "bnb_paged_adamw": bnb.optim.PagedAdamW8bit,
    "bnb_lion": bnb.optim.Lion8bit,
    "bnb_ademamix": bnb.optim.AdEMAMix8bit,
    "ao_adamw": torchao.optim.AdamW8bit,
    "muon": torch.optim.Muon,
    "adafactor": torch.optim.Adafactor,
}
# Whole blocks by rows and by columns; blocks that the split cuts through; a last block that is short; 32-bit state.
SHAPES = {"rows": (32, 256), "columns": (16, 512), "across": (64, 96), "odd": (67, 67), "small": (4, 8)}
PINS = {f"*{name}": "S1" if name in ("columns", "across") else "S0" for name in SHAPES}


class Weights(nn.Module):
    """Its gradients are the same to the bit under any plan, so that no element gets another 8-bit code."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    def forward(self, factors):
        return sum((weight * factors[name]).sum() for name, weight in self.weights.items())


def factors(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def step(model, optimizer, x):
    model(x).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, steps, run=step):
    for index in steps:
        group = optimizer.param_groups[0]
        lr = 0.01 / (1 + index)
        group["lr"] = group["lr"].fill_(lr) if torch.is_tensor(group["lr"]) else lr
        with torch.compiler.set_stance("force_eager" if not hasattr(model.weights["rows"], "local") else "default"):
            run(model, optimizer, factors(index))


def state_of(model, optimizer):
    """The gathered tensors of the model's and the optimizer's state."""
    found = leaves(flatten_composites([model.state_dict(), optimizer.state_dict()["state"]]))
    return sw.gather([leaf for leaf in found if torch.is_tensor(leaf)])


def share_of_state(optimizer):
    tensors = [leaf for leaf in leaves(flatten_composites(list(optimizer.state.values()))) if torch.is_tensor(leaf)]
    large = [tensor for tensor in tensors if tensor.numel() > 1024]
    return sum(getattr(x, "local", x).numel() for x in large) / sum(x.numel() for x in large) if large else 0


def compiled_step(model, kind):
    if kind == "step":
        return eager_ranks(step, pins=PINS)
    module = eager_ranks(model, pins=PINS)
    return lambda model, optimizer, x: step(module, optimizer, x)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.full(but=["bnb_adamw-step", "bnb_adamw-module", "ao_adamw-step", "ao_adamw-module"])
@pytest.mark.parametrize("kind", ["step", "module"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_sharded_and_is_that_of_one_device(ranks, name, kind):
    def run():
        ours, theirs = ((model, OPTIMIZERS[name](model.parameters())) for model in (Weights(), Weights()))
        train(*ours, range(1), run_step := compiled_step(ours[0], kind))
        first_share = share_of_state(ours[1])
        train(*ours, range(1, 5), run_step)
        train(*theirs, range(5))
        # Muon multiplies in bfloat16, where the order of a sum shows.
        assert_close(state_of(*ours), state_of(*theirs), **({"rtol": 0, "atol": 2e-3} if name == "muon" else {}))
        assert kind == "module" or sw.stats(run_step).programs <= 2, sw.stats(run_step).reasons
        return max(first_share, share_of_state(ours[1]))

    # AdEMAMix stacks two of its three states in a tensor of another shape, which stays whole beside a module.
    assert max(ranks(2, run)) < (0.85 if name == "bnb_ademamix" else 0.52)


def test_bitsandbytes_updates_whole_blocks_without_gathering(ranks):
    def run():
        model = Weights({name: SHAPES[name] for name in ("rows", "columns", "small")})
        module = eager_ranks(model, pins={"*rows": "S0", "*columns": "S1", "*small": "S0"})
        optimizer, before = bnb.optim.AdamW8bit(model.parameters()), GatherCost.count
        for seed in range(2):
            step(module, optimizer, factors(seed))
        return GatherCost.count - before, optimizer.state[model.weights["columns"]]["absmax1"].local.numel()

    assert ranks(2, run) == [(0, 16)] * 2


def test_an_override_for_one_parameter_counts_inside_a_step(ranks):
    def run():
        manager, sides = bnb.optim.GlobalOptimManager.get_instance(), []
        for model in (Weights(), Weights()):
            manager.override_config(model.weights["rows"], "optim_bits", 32)
            sides.append((model, bnb.optim.AdamW8bit(model.parameters())))
        with pytest.warns(match=r"looks a tensor up by its id\(\)"):
            train(*sides[0], range(2), eager_ranks(step, fullgraph=False, pins=PINS))
        train(*sides[1], range(2))
        manager.initialize()
        assert_close(state_of(*sides[0]), state_of(*sides[1]))

    ranks(2, run)


@pytest.mark.full(but=["ao_adamw-module"])
@pytest.mark.parametrize("kind", ["step", "module"])
@pytest.mark.parametrize("name", ["bnb_adamw", "ao_adamw"])
def test_a_checkpoint_resumes_on_other_ranks(ranks, tmp_path, name, kind):
    def run(steps):
        model = Weights()
        optimizer = OPTIMIZERS[name](model.parameters())
        if steps[0]:
            sw.load(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, steps, compiled_step(model, kind))
        sw.save(tmp_path, model=model, optimizer=optimizer)
        return state_of(model, optimizer), share_of_state(optimizer)

    ranks(2, run, range(2))
    plain = Weights()
    train(plain, optimizer := OPTIMIZERS[name](plain.parameters()), range(4))
    for state, share in ranks(3, run, range(2, 4)):
        assert_close(state, state_of(plain, optimizer))
        assert share < 0.4


@pytest.mark.full(but=["bnb_adamw"])
@pytest.mark.parametrize("name", ["bnb_adamw", "ao_adamw"])
def test_the_wrapper(ranks, name):
    def script(wrap):
        model = wrap(Weights())
        optimizer = OPTIMIZERS[name](model.parameters())
        for index in range(3):
            with torch.compiler.set_stance("force_eager"):
                step(model, optimizer, factors(2 * index + dist.get_rank()))
        assert not isinstance(model, sw.DistributedDataParallel) or share_of_state(optimizer) < 0.52
        return state_of(model, optimizer)

    beside_ddp(ranks, 2, script, pins=PINS)
