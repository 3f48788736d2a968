import json
import subprocess
import sys

import pytest
import torch

import shardwise as sw
from shardwise.cli.main import main

LLAMA = {"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 4}
T5 = {"model_type": "t5", "vocab_size": 64, "d_model": 16, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
SMALL = ["--ranks", "2", "--seq", "32", "--hardware", "h100"]


def config(folder, settings=LLAMA, encoding="utf-8"):
    (folder / "config.json").write_bytes(json.dumps(settings, indent=2).replace("\n", "\r\n").encode(encoding))
    return str(folder / "config.json")


def test_plan_and_then_explain(tmp_path, capsys):
    config(tmp_path, encoding="utf-8-sig")
    saved, page = tmp_path / "plan.json", tmp_path / "plan.html"
    options = ["--mesh", "2x2", "--batch", "8", "--seq", "64", "--memory", "80GiB", "--hardware", "H100"]
    main(["plan", str(tmp_path), *options, "--pin", "*q_proj.weight=S0,S1", "--json", str(saved), "--html", str(page)])
    plan = sw.Plan.load(saved)
    assert (plan.mesh, plan.memory, plan._types["tokens"]) == (sw.Mesh(2, 2), 80 * 2**30, "int64[8, 64]")
    assert plan.layouts["model.model.layers.0.self_attn.q_proj.weight"] == "S0,S1" and plan.fallbacks == []
    assert capsys.readouterr().out.startswith(str(plan))

    command = [sys.executable, "-m", "shardwise", "explain", saved, "--html", tmp_path / "again.html"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.startswith(str(plan))
    assert (tmp_path / "again.html").read_text() == page.read_text()


@pytest.mark.full
def test_an_encoder_decoder_is_planned(tmp_path, capsys):
    main(["plan", config(tmp_path, T5, "utf-16"), *SMALL, "--pin", "*.wi.weight=S0"])
    assert "DenseReluDense.wi.weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"hidden_size": 8}, [], 'needs a "model_type"'),
        ([1], [], 'needs a "model_type"'),
        (LLAMA | {"hidden_size": "wide"}, [], "config"),
        (LLAMA | {"num_hidden_layers": 10**6}, [], "at most 1024"),
        (LLAMA | {"num_hidden_layers": -1}, [], "num_hidden_layers = -1, but at least 1"),
        (LLAMA | {"model_type": "qwen2", "num_hidden_layers": 10**9}, [], "at most 1024"),
        ({"model_type": "gpt2", "n_layer": 0}, [], "n_layer = 0"),
        (T5 | {"num_decoder_layers": 10**9}, [], "num_decoder_layers = 1000000000"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, [], "text_config.num_hidden_layers"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], 10**9]]}, [], "attention_types"),
        (LLAMA | {"model_type": "mixtral", "num_local_experts": 10**9}, [], "at most 65536"),
        (LLAMA | {"num_labels": 10**9}, [], "num_labels"),
        (LLAMA | {"vocab_size": 0}, [], "vocab_size = 0"),
        (LLAMA, ["--batch", "999999999"], "Lower --batch or --seq"),
        (LLAMA, ["--ranks", "55440"], "Choose one with --mesh"),
        (LLAMA, ["--pin", "*.weight=R,R,R,R"], "at most 3 axes"),
        ({"model_type": "resnet"}, [], "not a language model"),
        (LLAMA, ["--memory", "1MB"], "no plan fits"),
        (LLAMA, ["--pin", "wieght=S0"], "matches no tensor"),
    ],
)
def test_a_bad_model_is_explained(tmp_path, settings, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", config(tmp_path, settings), *SMALL, *options])


def test_a_count_that_no_limit_names_cannot_make_endless_modules(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.cli.language_model.MAX_MODULES", 100)
    with pytest.raises(SystemExit, match="over 100 modules"):
        main(["plan", config(tmp_path, {"model_type": "albert", "inner_group_num": 10**9}), *SMALL])


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--ranks", "0", "whole number"),
        ("--ranks", "10000000", "at most"),
        ("--memory", "lots", "not an amount of memory"),
        ("--hardware", "tpu", "choose from a100, h100"),
        ("--html", "no/such/folder/plan.html", "cannot be written"),
        ("--pin", "S0", "GLOB=LAYOUT"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(capsys, option, value, message):
    with pytest.raises(SystemExit):
        main(["plan", "unread.json", *SMALL, option, value])
    assert message in capsys.readouterr().err


def test_missing_and_damaged_files_are_named(tmp_path):
    (tmp_path / "cut.json").write_text('{"format": "shardwise plan", "model_type')
    for command, name, message in [
        (["explain"], "absent.json", "No such file"),
        (["explain"], "cut.json", "damaged"),
        (["plan", *SMALL], "absent.json", "No such file"),
        (["plan", *SMALL], "cut.json", "is not JSON: .* line 1"),
    ]:
        with pytest.raises(SystemExit, match=f"{name}.*{message}"):
            main([*command, str(tmp_path / name)])


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    step = sw.compile(lambda batch: batch["\x1b[2J"].sum(), 2, hardware="a100")
    step.plan({"\x1b[2J": torch.ones(4)}).save(tmp_path / "plan.json")
    main(["explain", str(tmp_path / "plan.json")])
    assert "batch.\\x1b[2J" in capsys.readouterr().out
