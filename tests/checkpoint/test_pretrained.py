"""Hugging Face models: built on the meta device, filled from safetensors, trained, and used afterwards."""

import json
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from toys import eager_ranks, mlp

import shardwise as sw
from shardwise.io import stored
from shardwise.io.safetensors import open_safetensors

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 515, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", SIZES | {"bos_token_id": 0, "eos_token_id": 0}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 11}),
    "bert": ("BertForMaskedLM", SIZES | {"intermediate_size": 24}),
}
IDS = torch.arange(12).view(2, 6) * 40
EXACT = {"rtol": 0, "atol": 0}


def build(name, device="cpu", kind=None, **changes):
    kind = getattr(transformers, kind or MODELS[name][0])
    torch.manual_seed(0)
    with torch.device(device):
        return kind(kind.config_class(**MODELS[name][1] | changes)).eval()


def everything(model):
    return sw.gather(dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()]))


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_fills_a_meta_model_as_from_pretrained_does(name, tmp_path):
    saved = build(name).bfloat16()
    saved.save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    expected, model = type(saved).from_pretrained(tmp_path, dtype=torch.float32), build(name, "meta")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sw.load(tmp_path, model=model)
    assert_close(everything(model), everything(expected), **EXACT)
    assert len(list(model.parameters())) == len(list(expected.parameters()))


@pytest.mark.parametrize("name", MODELS)
def test_a_meta_model_is_initialised_as_transformers_does(name):
    ours, theirs = everything(sw.materialize(build(name, "meta"))), everything(build(name))
    assert list(ours) == list(theirs)
    for key, tensor in theirs.items():
        if key.endswith(("bias", "_ids", "inv_freq")) or "norm" in key.lower() or "ln_" in key:
            assert torch.equal(ours[key], tensor), key
        else:
            assert 0.7 < ours[key].std() / tensor.std() < 1.4, key


def test_the_base_models_prefix_is_added_or_dropped(tmp_path):
    whole = build("gpt2")
    whole.transformer.save_pretrained(tmp_path / "base")
    model = build("gpt2", "meta")
    sw.load(tmp_path / "base" / "model.safetensors", model=model)
    assert_close(model(IDS).logits, whole(IDS).logits, **EXACT)

    build("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "whole")
    classifier = build("llama", "meta", "LlamaForSequenceClassification")
    with pytest.raises(sw.FormatError, match=r"lacks score\.weight\. To train a new head, load into model\.model"):
        sw.load(tmp_path / "whole", model=classifier)
    with pytest.warns(UserWarning, match="lm_head.weight, which the model does not use"):
        sw.load(tmp_path / "whole", model=classifier.model)
    sw.materialize(classifier)
    assert_close(everything(classifier.model), everything(build("llama", tie_word_embeddings=False).model), **EXACT)


def test_a_folder_for_another_model_is_refused(tmp_path):
    build("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    for changes, cause in [
        ({"num_hidden_layers": 1}, r"more layers, with model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2"),
        ({"intermediate_size": 8}, r"shape \[24, 32\], but has \[8, 32\]"),
        ({}, "differ there, but are one tied tensor here"),
    ]:
        model = build("llama", "meta", **changes)
        with pytest.raises(sw.FormatError, match=cause):
            sw.load(tmp_path, model=model)
        assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.raises(sw.FormatError, match="only a model's weights"):
        sw.load(tmp_path, model=model, step=0)


def write_index(folder, text):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(text)


def rewrite(file, change):
    safetensors.save_file({key: change(tensor) for key, tensor in safetensors.load_file(file).items()}, file)


DAMAGE = {
    "cut short: it ends before": lambda file: os.truncate(file, file.stat().st_size - 1),
    "cut short: it ends within": lambda file: os.truncate(file, 20),
    "Git LFS pointer": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "not a safetensors file": lambda file: file.write_text("<!DOCTYPE html>"),
    "do not suit its shape": lambda file: file.write_bytes(file.read_bytes().replace(b"[10,6]", b"[10,7]")),
    "weights are pickled": lambda file: file.rename(file.with_name("pytorch_model.bin")),
    "saved as torch.float8": lambda file: rewrite(file, lambda tensor: tensor.to(torch.float8_e4m3fn)),
    "not a readable safetensors index": lambda file: write_index(file.parent, "{"),
    "b.safetensors: No such file": lambda file: write_index(file.parent, '{"weight_map": {"a": "b.safetensors"}}'),
    "says that a is in": lambda file: write_index(file.parent, '{"weight_map": {"a": "part.safetensors"}}'),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_weights_are_refused(tmp_path, cause):
    safetensors.save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    DAMAGE[cause](tmp_path / "model.safetensors")
    model = mlp(1)
    with pytest.raises(sw.FormatError, match=cause):
        sw.load(tmp_path, model=model)
    assert_close(model.state_dict(), mlp(1).state_dict(), **EXACT)


def test_an_index_saved_on_windows_reads_the_same(tmp_path):
    weights, model = mlp().state_dict(), mlp(1)
    safetensors.save_file(weights, tmp_path / "a.safetensors")
    text = json.dumps({"weight_map": dict.fromkeys(weights, "a.safetensors")}, indent=2).replace("\n", "\r\n")
    (tmp_path / "model.safetensors.index.json").write_text(text, encoding="utf-8-sig")
    sw.load(tmp_path, model=model)
    assert_close(model.state_dict(), weights, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_box_is_read_in_small_blocks(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(stored, "_BLOCK_BYTES", 24)
    whole = torch.arange(5.0 * 7 * 9).view(5, 7, 9)
    safetensors.save_file({"x": whole}, tmp_path / "x")
    for offset, size in [
        ((0, 0, 0), (5, 7, 9)),
        ((1, 0, 0), (2, 7, 9)),
        ((1, 2, 1), (3, 4, 8)),
        ((4, 0, 8), (1, 7, 1)),
    ]:
        for out in (torch.zeros(size, dtype=dtype), torch.zeros(size[::-1], dtype=dtype).permute(2, 1, 0)):
            open_safetensors(tmp_path / "x")["x"].read_box(offset, out)
            assert torch.equal(out, whole[tuple(slice(a, a + n) for a, n in zip(offset, size, strict=True))].to(dtype))


def lm_step(model, optimizer, ids):
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.full
def test_from_a_folder_through_training_to_generate_and_save_pretrained(ranks, tmp_path):
    plain = build("llama", num_hidden_layers=1)
    plain.save_pretrained(tmp_path / "before")
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(2):
        lm_step(plain, optimizer, IDS)

    def run():
        model = build("llama", "meta", num_hidden_layers=1)
        sw.load(tmp_path / "before", model=model)
        assert model.lm_head.weight is model.model.embed_tokens.weight and len(model.lm_head.weight.local) == 258
        optimizer, step = torch.optim.SGD(model.parameters(), 0.5), eager_ranks(lm_step, pins={"*_tokens.weight": "S1"})
        step(model, optimizer, IDS)
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path / "alone")
            assert_close(type(model).from_pretrained(tmp_path / "alone").state_dict(), sw.gather(model))
        tokens = model.generate(IDS, max_new_tokens=2)
        with sw.gathered(model):
            assert torch.equal(model.generate(IDS, max_new_tokens=2), tokens)
        assert model.lm_head.weight.local.shape == (515, 16)
        step(model, optimizer, IDS)
        with sw.gathered(model):
            model.save_pretrained(tmp_path / "after")  # Transformers writes on rank 0 only.
            return model.generate(IDS, max_new_tokens=3)

    assert_close(ranks(2, run), [plain.generate(IDS, max_new_tokens=3)] * 2)
    assert_close(everything(type(plain).from_pretrained(tmp_path / "after")), everything(plain))
