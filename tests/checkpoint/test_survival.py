"""Everything about a tensor or a module survives a save and a load, and the ways of building a large model."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks, regression_step

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

EXACT = {"rtol": 0, "atol": 0}
WAYS = {"plain": contextlib.nullcontext, "meta": lambda: torch.device("meta"), "build_sharded": sw.build_sharded}


def built(build, way, seed=0):
    torch.manual_seed(seed)
    with WAYS[way]():
        return build()


def marked():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Conv2d(64, 2, 2), nn.Flatten(), nn.Linear(2, 2**13).bfloat16())
    model.to(memory_format=torch.channels_last)
    model[1].bias.requires_grad_(False)
    model[3].weight.grad_dtype = torch.float32
    model[0].weight.decays = model[1].weight.decays = False
    return model


def traits(model):
    return [
        (p.stride(), p.requires_grad, p.grad_dtype, getattr(p, "decays", None), isinstance(p, nn.Parameter))
        for p in model.parameters()
    ]


def fused_step(model, optimizer):
    for parameter in model[:2].parameters():
        values = torch.arange(parameter.numel()).view(parameter.shape).sin()
        parameter.grad = torch.empty_like(parameter.detach()).copy_(values) if parameter.requires_grad else None
    optimizer.step()


def with_adamw(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1, fused=True)}


@pytest.mark.parametrize("way", ["meta", "build_sharded"])
def test_a_large_model_is_built_with_the_same_tensors(ranks, way):
    def run():
        expected, model = built(marked, "plain"), built(marked, way)
        torch.manual_seed(0)
        sw.materialize(model)
        assert traits(model) == traits(expected)
        assert_close(sw.gather(model[:2]), expected[:2].state_dict(), **EXACT)
        return [isinstance(model[index].weight, ShardedTensor) for index in (0, 1, 3)]

    assert [run(), *ranks(2, run)] == [[False] * 3, *[[True, False, True]] * 2]


@pytest.mark.parametrize("way", WAYS)
def test_a_load_keeps_the_tensors_as_they_are_and_makes_optimizer_state_like_them(ranks, tmp_path, way):
    theirs = with_adamw(built(marked, "plain"))
    fused_step(**theirs)
    sw.save(tmp_path / "first", **theirs)
    fused_step(**theirs)
    expected = traits(theirs["model"]), theirs["model"].state_dict()

    def run(second):
        ours = with_adamw(built(marked, way, seed=1))
        sw.load(tmp_path / "first", **ours)
        sw.save(second, **ours)
        ours = with_adamw(built(marked, way, seed=2))
        sw.load(second, **ours)
        model, optimizer = ours.values()
        assert all(state["exp_avg"].stride() == p.stride() for p, state in optimizer.state.items())
        was_split = isinstance(optimizer.state[model[0].weight]["exp_avg"], ShardedTensor)
        fused_step(**ours)
        assert traits(model) == expected[0]
        assert_close(sw.gather(model), expected[1])
        return was_split

    assert [run(tmp_path / "alone"), *ranks(2, run, tmp_path / "ranks")] == [False, True, True]


def test_tensors_that_a_load_makes_are_like_the_saved_ones(tmp_path):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    image.grad_dtype, image.label, image.handler = torch.float64, "cat", lambda: None
    sw.save(tmp_path, values=[image, nn.Parameter(torch.ones(2), requires_grad=False), torch.ones(1).expand(3)])
    new, parameter, ones = sw.load(tmp_path, values=None)["values"]
    assert torch.equal(new, image) and ones.tolist() == [1, 1, 1]
    assert (new.stride(), new.requires_grad, new.grad_dtype, new.label) == (image.stride(), True, torch.float64, "cat")
    assert type(parameter) is nn.Parameter and not parameter.requires_grad


class Pair(nn.Module):
    """Nothing initialises `shift`, so on the meta device only a load can fill it."""

    def __init__(self):
        super().__init__()
        self.fc, self.shift = nn.Linear(130, 131), nn.Parameter(torch.randn(131))

    def forward(self, x):
        return self.fc(x) + self.shift


class WithoutOptions(Pair):
    def state_dict(self):
        return super().state_dict()


class Nested(Pair):
    def state_dict(self, **options):
        return {"weights": super().state_dict(**options), "format": 3}

    def load_state_dict(self, state):
        assert state["format"] == 3
        return super().load_state_dict(state["weights"])


class Hooked(Pair):
    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(lambda module, state, *_: module.pack(state))
        self.register_load_state_dict_pre_hook(lambda module, state, *_: module.unpack(state))


class Renamed(Hooked):
    def pack(self, state):
        state["kernel"] = state.pop("fc.weight")

    def unpack(self, state):
        state["fc.weight"] = state.pop("kernel")


class Transposed(Hooked):
    def pack(self, state):
        state["kernel"] = state.pop("fc.weight").t()

    def unpack(self, state):
        state["fc.weight"] = state.pop("kernel").t()


class Computed(Hooked):
    def pack(self, state):
        state["joined"] = torch.cat([state.pop("fc.bias"), state.pop("shift")])
        state["fc.weight"] = state["fc.weight"] * 2

    def unpack(self, state):
        state["fc.bias"], state["shift"] = state.pop("joined").chunk(2)
        state["fc.weight"] = state["fc.weight"] / 2


@pytest.mark.full
@pytest.mark.parametrize("kind", [WithoutOptions, Nested, Renamed, Transposed, Computed])
def test_a_modules_own_state_dict_and_hooks_are_followed(ranks, tmp_path, kind):
    def state(way, seed):
        model = built(kind, way, seed)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}

    def run():
        x, step = torch.ones(2, 130), eager_ranks(regression_step, pins={"*.fc.weight": "S1"})
        saved, plain = state("plain", 0), state("plain", 0)
        step(*saved.values(), x), regression_step(*plain.values(), x)
        assert saved["model"].fc.weight.local.shape == (131, 65)
        sw.save(tmp_path, **saved)
        expected = copy.deepcopy(plain["model"].state_dict())
        regression_step(*plain.values(), x)
        step(*saved.values(), x)
        for ours in (saved, *(state(way, 1) for way in WAYS)):
            sw.load(tmp_path, **ours)
            assert_close(sw.gather(ours["model"].state_dict()), expected)
            step(*ours.values(), x)
            assert_close(sw.gather(list(ours["model"].parameters())), list(plain["model"].parameters()))

    ranks(2, run)


def test_an_object_that_hides_a_meta_module_is_not_left_empty_in_silence(tmp_path):
    class Average:
        def __init__(self, device, copies=False):
            self.model, self._copies = nn.Linear(2, 2, device=device), copies
            self.load_state_dict = self.model.load_state_dict

        def state_dict(self):
            return {key: x.clone() if self._copies else x for key, x in self.model.state_dict().items()}

    sw.save(tmp_path, average=(saved := Average("cpu")))
    sw.load(tmp_path, average=(filled := Average("meta")))
    assert_close(filled.model.state_dict(), saved.model.state_dict())
    with pytest.warns(UserWarning, match="no-op"), pytest.raises(sw.Error, match="average is still on the meta device"):
        sw.load(tmp_path, average=Average("meta", copies=True))
