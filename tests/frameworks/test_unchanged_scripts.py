"""The libraries give the same logs, weights and files under `shardwise run` as under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ddp.launching import LAUNCHERS, succeeds
from frameworks.tiny import llama
from safetensors.torch import load_file
from torch.testing import assert_close

pytest.importorskip("trl")
pytestmark = pytest.mark.timeout(900)

SCRIPTS = Path(__file__).with_name("scripts")
ADAPTERS = [f"sft_{name}" for name in ("lora", "dora", "ia3", "prompt_tuning", "prefix_tuning")]
GROUPS = {
    "trainer": ("trainer", []),
    "sft": ("trl", ["sft", "sft_packed", *ADAPTERS]),
    "quantised": ("trl", ["sft_quantised"]),
    "preferences": ("trl", ["dpo", "dpo_lora", "kto", "reward_model"]),
    "generating": ("trl", ["grpo", "grpo_lora", "rloo", "distillation"]),
    "accelerate": ("accelerate", []),
    "lightning": ("lightning", []),
    "quick": ("trl", ["sft"]),
}
# These hand other methods than `forward` to the wrapper, which runs them as Python.
REDIRECTED = ("distillation", "accumulation_clipping_and_resuming", "manual_optimisation_on_a_stream_and_an_own_loader")


def contents(path):
    """Of the files that hold weights, optimizers and results. Others name times and folders."""
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.name == "config.json":
        return json.loads(path.read_text())
    if path.suffix not in (".pt", ".ckpt") and path.name != "optimizer.bin":
        return None
    found = torch.load(path, weights_only=False)
    return [found["state_dict"], found["optimizer_states"]] if path.suffix == ".ckpt" else found


def assert_same(found, expected, where):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected.keys() - {"kinds"}:
            assert_same(found[key], expected[key], f"{where}, {key}")
    elif isinstance(expected, (list, tuple)):
        for place, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}, {place}")
    elif isinstance(expected, (torch.Tensor, float)):
        assert type(found) is type(expected), where
        assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text: f"{where}: {text}")
    else:
        assert found == expected, where


def assert_same_folders(ours, theirs):
    names = sorted(path.relative_to(theirs) for path in theirs.rglob("*"))
    assert sorted(path.relative_to(ours) for path in ours.rglob("*")) == names
    for name in names:
        assert_same(contents(ours / name), contents(theirs / name), name)


@pytest.mark.full(but=["quick"])
@pytest.mark.parametrize("group", GROUPS)
def test_both_launchers_agree(tmp_path, group):
    library, cases = GROUPS[group]
    for launcher in LAUNCHERS:
        (folder := tmp_path / launcher).mkdir()
        own = ["--backend", "eager", "--pin", "*.weight=S0"] if launcher == "shardwise" else []
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
        succeeds(launcher, *own, SCRIPTS / f"with_{library}.py", *cases, folder=folder, **variables)
    assert_same_folders(tmp_path / "shardwise", tmp_path / "torchrun")
    results = list((tmp_path / "shardwise").glob("*/rank*.pt"))
    assert len(results) >= 2 * max(len(cases), 2 * (not cases))
    for path in results:
        kinds = contents(path)["kinds"]
        assert "ShardedTensor" in kinds["parameters"] and kinds["programs"], path
        assert len(kinds["eager"]) == (path.parent.name in REDIRECTED), (path, kinds["eager"])


@pytest.mark.full
@pytest.mark.parametrize("library", ["trainer", "accelerate"])
def test_a_large_model_is_never_whole_and_resumes_on_more_ranks(tmp_path, library):
    model = llama(hidden_size=512, intermediate_size=4096, num_hidden_layers=4)
    model.bfloat16().save_pretrained(tmp_path / "model")
    whole = 4 * model.num_parameters()
    counter = Path(__file__).parents[2] / "benchmarks/tensor_memory.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", counter, "-o", tmp_path / "counter.so"], check=True)
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "LD_PRELOAD": str(tmp_path / "counter.so")}
    script = SCRIPTS / "with_a_large_model.py", library, tmp_path / "model"
    own = "--backend", "eager", "--memory", 3 * whole
    for folder in ("ddp", "first", "resumed"):
        (tmp_path / folder).mkdir()
    succeeds("torchrun", *script, folder=tmp_path / "ddp", **variables)
    succeeds("shardwise", *own, *script, folder=tmp_path / "first", **variables)
    checkpoint = tmp_path / "first/output/checkpoint-1"
    succeeds("shardwise", *own, *script, checkpoint, ranks=3, folder=tmp_path / "resumed", **variables)

    assert_same_folders(tmp_path / "first/output", tmp_path / "ddp/output")
    assert_same_folders(tmp_path / "resumed/final", tmp_path / "ddp/final")
    for path in [*tmp_path.glob("first/rank*.pt"), *tmp_path.glob("resumed/rank*.pt")]:
        found = contents(path)
        assert found["held"] < 0.6 * whole and max(found["extra"].values()) < 0.45 * whole, (path, found, whole)
