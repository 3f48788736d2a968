"""`shardwise.extend`, used without any of the libraries that shardwise adapts."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from shardwise import extend

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()


def build():
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 2))


def test_the_page_lists_every_function():
    assert sorted(re.findall(r"^\| `(\w+)`", PAGE, re.M)) == sorted(extend.__all__)


def test_the_pages_trainer_loads_trains_and_saves(ranks, tmp_path):
    model, inputs, targets = build(), torch.randn(2, 4, 128), torch.randn(2, 4, 2)
    save_file(model[:1].state_dict(), tmp_path / "body.safetensors")
    code = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]

    def run():
        names = {}
        exec(code, names)
        with pytest.raises(TypeError, match="Trainer takes the keywords"):
            names["Trainer"](build, tmp_path / "body.safetensors", bakend="eager")
        trainer = names["Trainer"](build, tmp_path / "body.safetensors", backend="eager")
        assert trainer.new_keys == {"2.weight", "2.bias"}
        first = sw.gather(trainer.model)
        trainer.step(inputs[dist.get_rank()], targets[dist.get_rank()])
        trainer.save(tmp_path / "trained.safetensors")
        return first

    first = ranks(2, run)[0]
    assert_close(first["0.weight"], model[0].weight, rtol=0, atol=0)
    model.load_state_dict(first)
    nn.functional.mse_loss(model(inputs), targets).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(load_file(tmp_path / "trained.safetensors"), model.state_dict())


def test_a_librarys_own_loading_leaves_shards(ranks, tmp_path):
    model = build()
    model.append(nn.Linear(128, 256))
    model[3].weight = model[0].weight

    def run():
        loaded, report = extend.load_sharded(lambda: (copy.deepcopy(model), "report"))
        state = loaded.state_dict()
        assert report == "report" and extend.is_sharded(state["0.weight"]) and not extend.is_sharded(state["0.bias"])
        assert extend.are_tied(state["0.weight"], state["3.weight"])
        assert not extend.are_tied(state["0.bias"], state["3.bias"])
        assert extend.is_too_large_to_gather(loaded) and not extend.is_too_large_to_gather(model)
        extend.run_on_rank_0(lambda: extend.save_state_dict(state, tmp_path / "model.safetensors"), "the save")

        small = extend.load_maybe_sharded(build, key="small", only_if_large=True)
        assert not extend.is_sharded(small[0].weight)

    ranks(2, run)
    expected = {key: tensor for key, tensor in model.state_dict().items() if key != "3.weight"}
    assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)
    assert list(extend.peek_weights(tmp_path)) == sorted(expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu])
def test_files_are_written_from_tensors_in_any_order(tmp_path, dtype):
    tensors = {"a": torch.ones(3).to(dtype), "b": torch.arange(4), "c": torch.rand(2, 2)}
    metas = {key: tensor.to("meta") for key, tensor in tensors.items()}
    files = {tmp_path / "1": {"a": metas["a"], "b": metas["b"]}, tmp_path / "2": {"c": metas["c"]}}
    extend.write_safetensors(files, ({key: tensors[key]} for key in "cab"))
    found = load_file(tmp_path / "1") | load_file(tmp_path / "2")
    assert all(found[key].dtype == x.dtype and torch.equal(found[key].float(), x.float()) for key, x in tensors.items())
    with pytest.raises(sw.FormatError, match="b was declared, but never written"):
        extend.write_safetensors(files, [{"a": tensors["a"], "c": tensors["c"]}])
