"""`sw.hf.from_pretrained`, `sw.load` and `sw.hf.save_pretrained`, beside transformers' own loading and saving."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from frameworks.tiny import is_sharded, llama
from torch.testing import assert_close

import shardwise as sw
from shardwise.io import stored
from shardwise.io.checkpoint import conversions
from shardwise.tensor import unplanned as unplanned
from shardwise.tensor.sharded import ShardedTensor

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

ENCODER = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 24}
DECODER = ENCODER | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = DECODER | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
SEQ2SEQ = {"vocab_size": 67, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 16}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}

# By what is special about each: its class, and its config.
MODELS = {
    "tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "conv1d": ("GPT2LMHeadModel", ENCODER | {"bos_token_id": 0, "eos_token_id": 0, "n_positions": 16}),
    "scaled embedding": ("Gemma3ForCausalLM", DECODER | {"head_dim": 8}),
    "renamed head": ("GPTNeoXForCausalLM", ENCODER),
    "renamed experts": ("MixtralForCausalLM", DECODER | {"num_local_experts": 11}),
    "experts": ("Qwen3MoeForCausalLM", EXPERTS | {"num_experts": 3}),
    "float32 router": ("Glm4MoeForCausalLM", EXPERTS | {"n_routed_experts": 4, "head_dim": 8}),
    "tied bias": ("BertForMaskedLM", ENCODER),
    "split qkv": ("NomicBertModel", ENCODER),
    "float32 modules": ("T5ForConditionalGeneration", {"vocab_size": 67, "d_model": 16, "d_ff": 24, "num_layers": 1}),
    "unsaved positions": ("MarianMTModel", SEQ2SEQ | {"pad_token_id": 0, "decoder_start_token_id": 0}),
    "vision": ("ViTForImageClassification", VISION),
    "batch norm": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
    "renamed towers": ("LlavaForConditionalGeneration", {"text_config": DECODER, "vision_config": VISION}),
    "transposed experts": (
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": EXPERTS | {"num_experts": 3}, "vision_config": QWEN_VISION | {"intermediate_size": 24}},
    ),
}
EXACT = {"rtol": 0, "atol": 0}


def build(name, **changes):
    """With no two tensors alike, so that a mix-up of norms or biases shows."""
    kind, settings = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(settings | changes))))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.01 * torch.randn_like(parameter)
    return model


def splitting_small_tensors():
    return mock.patch.object(unplanned, "SMALL", 64)


def tensors_of(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert_close(sw.gather(tensors_of(ours)), tensors_of(theirs), **EXACT)  # This compares dtypes too.
    assert [(key, p.requires_grad) for key, p in ours.named_parameters()] == [
        (key, p.requires_grad) for key, p in theirs.named_parameters()
    ]
    assert [module.training for module in ours.modules()] == [module.training for module in theirs.modules()]
    assert ours.config.to_dict() == theirs.config.to_dict() and ours.name_or_path == theirs.name_or_path
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)


def assert_split(model):
    large = [parameter for parameter in model.parameters() if parameter.numel() >= 64]
    assert large and all(type(p) is ShardedTensor and p.local.numel() < p.numel() for p in large)


def contents(folder):
    def read(file):
        return safetensors.load_file(file) if file.suffix == ".safetensors" else json.loads(file.read_text())

    return {file.name: read(file) for file in folder.iterdir() if file.is_file()}


def assert_same_folder(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        if name.endswith(".json"):
            assert ours[name] == theirs[name], name
        else:
            assert_close(ours[name], theirs[name], **EXACT)


@pytest.mark.parametrize("name", MODELS)
def test_loading_and_saving_give_what_transformers_gives(ranks, tmp_path, name):
    saved = build(name)
    if saved.can_generate():
        saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path / "first", max_shard_size="4KB")
    kind, dtype = type(saved), torch.float16 if name == "float32 modules" else torch.bfloat16
    kind.from_pretrained(tmp_path / "first", dtype=dtype).save_pretrained(tmp_path / "theirs", max_shard_size="2KB")

    def run():
        with splitting_small_tensors():
            model = sw.hf.from_pretrained(tmp_path / "first", dtype=dtype)
            assert_split(model)
            assert_same_model(model, kind.from_pretrained(tmp_path / "first", dtype=dtype))
            sw.hf.save_pretrained(model, tmp_path / "ours", max_shard_size="2KB")
            for ours, theirs in [("auto", "auto"), (None, torch.float32)]:  # The files may have several dtypes.
                model = sw.hf.from_pretrained(tmp_path / "ours", dtype=ours)
                assert_same_model(model, kind.from_pretrained(tmp_path / "ours", dtype=theirs))

            expected = kind.from_pretrained(tmp_path / "first")
            with torch.device("meta"):
                model = kind(expected.config)
            sw.load(tmp_path / "first", model=model)
            assert_split(model)
            assert_close(sw.gather(tensors_of(model)), tensors_of(expected), **EXACT)

    ranks(2, run)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert not list((tmp_path / "ours").glob(".*"))


@pytest.mark.parametrize("name", ["experts", "renamed towers", "split qkv"])
def test_a_model_that_was_never_loaded_is_saved_with_the_published_keys(tmp_path, name):
    model = build(name)
    sw.hf.save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert not contents(tmp_path / "ours")["model.safetensors"].keys() <= model.state_dict().keys()


def test_llama_in_bfloat16_keeps_its_rotary_frequencies_at_4096_positions(ranks, tmp_path):
    build("tied", num_hidden_layers=1, initializer_range=0.3, max_position_embeddings=4096).save_pretrained(tmp_path)
    ids = torch.randint(67, (1, 4096), generator=torch.Generator().manual_seed(0))

    def run():
        with splitting_small_tensors():
            model = sw.hf.from_pretrained(tmp_path, dtype=torch.bfloat16)
        assert_split(model)
        assert model.model.rotary_emb.inv_freq.dtype == torch.float32
        with torch.no_grad():
            return model(ids).logits

    with torch.no_grad():
        exact, expected = (
            transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=dtype)(ids).logits
            for dtype in (torch.float32, torch.bfloat16)
        )
    for logits in ranks(2, run):
        assert_close(logits, expected)
        assert (logits - exact).norm() < 0.02 * exact.norm()


NEW_WEIGHTS = {
    "a classifier on a masked LM": ("tied bias", "AutoModelForSequenceClassification", {"num_labels": 5}),
    "a classifier on a decoder": ("experts", "Qwen3MoeForTokenClassification", {"num_labels": 5}),
    "other labels": ("vision", "AutoModelForImageClassification", {"num_labels": 5, "ignore_mismatched_sizes": True}),
    "a larger tied vocabulary": ("tied", "AutoModelForCausalLM", {"vocab_size": 70, "ignore_mismatched_sizes": True}),
    "a tied head on a base model": ("split qkv", "AutoModelForMaskedLM", {}),
    "an argument of the constructor": ("tied bias", "BertModel", {"add_pooling_layer": False}),
}


@pytest.mark.parametrize("case", NEW_WEIGHTS)
def test_new_weights_are_those_that_transformers_draws_from_rank_0s_seed(ranks, tmp_path, case):
    name, kind, options = NEW_WEIGHTS[case]
    build(name).save_pretrained(tmp_path)

    def run():
        torch.manual_seed(0)
        theirs, expected = getattr(transformers, kind).from_pretrained(tmp_path, output_loading_info=True, **options)
        torch.manual_seed(dist.get_rank())
        with splitting_small_tensors():
            ours, report = sw.hf.from_pretrained(
                tmp_path, getattr(transformers, kind), output_loading_info=True, **options
            )
        assert_split(ours)
        assert_same_model(ours, theirs)
        assert report == expected and any(report.values())

    ranks(2, run)


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_tied_weights_follow_what_the_files_hold(ranks, tmp_path, head):
    build("tied").save_pretrained(tmp_path)
    weights = safetensors.load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + (1 if head == "different" else 0)
    if head == "alone":
        del weights["model.embed_tokens.weight"]
    safetensors.save_file(weights, tmp_path / "model.safetensors")

    def run():
        with splitting_small_tensors():
            model = sw.hf.from_pretrained(tmp_path)
        assert_split(model)
        assert_same_model(model, transformers.LlamaForCausalLM.from_pretrained(tmp_path))
        return model.lm_head.weight is model.model.embed_tokens.weight

    assert ranks(2, run) == [head != "different"] * 2


def test_with_no_dtype_in_the_config_the_files_decide(tmp_path):
    build("tied").bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    model = sw.hf.from_pretrained(tmp_path, dtype="auto")
    assert model.dtype == torch.bfloat16
    assert_same_model(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_what_cannot_be_loaded_is_refused(tmp_path):
    build("experts").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        sw.hf.from_pretrained(tmp_path, vocab_size=70)
    weights = safetensors.load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(sw.FormatError, match=r"cannot make model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        sw.load(tmp_path, model=build("experts"))


@pytest.mark.parametrize("options", [{}, {"variant": "other", "device_map": "cpu"}], ids=["pickled", "a variant"])
def test_what_only_transformers_can_read_is_cut_as_it_loads(ranks, tmp_path, options):
    model = llama(intermediate_size=1024)
    model.save_pretrained(tmp_path, variant="other")
    if not options:
        (tmp_path / "model.other.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    def run():
        loaded = sw.hf.from_pretrained(tmp_path, **options)
        assert is_sharded(loaded) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
        return sw.gather(loaded)

    assert_close(ranks(2, run)[1], model.state_dict(), rtol=0, atol=0)


def test_a_rank_reads_only_its_share_of_the_experts_and_converts_each_group_once(ranks, tmp_path):
    build("experts", num_experts=4).save_pretrained(tmp_path / "experts")
    build("split qkv").save_pretrained(tmp_path / "qkv")

    def run():
        with (
            splitting_small_tensors(),
            mock.patch.object(stored, "_read_exactly", wraps=stored._read_exactly) as reads,
            mock.patch.object(conversions, "_read_whole", wraps=conversions._read_whole) as whole_reads,
        ):
            sw.hf.from_pretrained(tmp_path / "experts")
            read = sum(len(call.args[2]) for call in reads.call_args_list)
            assert read < 0.6 * (tmp_path / "experts" / "model.safetensors").stat().st_size and not whole_reads.called
            sw.hf.from_pretrained(tmp_path / "qkv")
            assert whole_reads.call_count == 2  # One for each layer.

    ranks(2, run)


def test_a_folder_with_the_keys_of_the_model_in_memory_loads(tmp_path):
    """Version 0.1.0 of `sw.hf.save_pretrained` wrote it, from a model whose n-th tensor counts up from n."""
    folder = Path(__file__).parent / "saved-by-0.1.0"
    with torch.device("meta"):
        filled = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    sw.load(folder, model=filled)
    for model in (filled, sw.hf.from_pretrained(folder)):
        for n, (_, tensor) in enumerate(sorted(model.state_dict().items())):
            assert torch.equal(tensor.flatten(), n + torch.arange(tensor.numel()))
    sw.hf.save_pretrained(model, tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in contents(tmp_path)["model.safetensors"]


def test_a_conversion_that_keeps_the_name_is_applied_once(tmp_path):
    from transformers.core_model_loading import Transpose, WeightConverter

    from shardwise.integrations.hf.saving import write_weights

    def mapping(*_, **__):
        return [WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])]

    model = build("tied")
    with mock.patch("transformers.conversion_mapping.get_model_conversion_mapping", mapping):
        for save, is_transposed in [(sw.hf.save_pretrained, True), (write_weights, False)]:
            save(model, tmp_path)
            weight = contents(tmp_path)["model.safetensors"]["model.layers.0.self_attn.q_proj.weight"]
            assert torch.equal(weight.T if is_transposed else weight, model.model.layers[0].self_attn.q_proj.weight)
            other = build("tied", initializer_range=1.0)
            sw.load(tmp_path, model=other)
            assert_close(other.state_dict(), model.state_dict(), **EXACT)


@pytest.mark.parametrize(("old_size", "new_size"), [("4KB", "4KB"), ("4KB", "1GB"), ("1GB", "4KB"), ("1GB", "1GB")])
def test_a_save_replaces_all_of_the_old_weights_or_none(tmp_path, old_size, new_size):
    folder, new = tmp_path / "folder", build("tied", initializer_range=1.0)
    build("tied").save_pretrained(folder, max_shard_size=old_size)
    shutil.copytree(folder, tmp_path / "old")

    def replace_all_but_the_last(source, target, replace=os.replace):
        if Path(source).parent.name == ".saving" and Path(target).name.startswith("model.safetensors"):
            raise OSError("the disk failed")
        replace(source, target)

    for function, failure in [("os.fsync", OSError("the disk failed")), ("os.replace", replace_all_but_the_last)]:
        with mock.patch(function, side_effect=failure), pytest.raises(OSError, match="the disk failed"):
            sw.hf.save_pretrained(new, folder, max_shard_size=new_size)
        assert_same_folder(folder, tmp_path / "old")
    sw.hf.save_pretrained(new, folder, max_shard_size=new_size)
    new.save_pretrained(tmp_path / "new", max_shard_size=new_size)
    assert_same_folder(folder, tmp_path / "new")


def test_a_weight_that_was_tied_by_hand_is_saved_under_both_names(tmp_path):
    model = build("tied", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    sw.hf.save_pretrained(model, tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), **EXACT)


def test_an_adapter_that_transformers_added_is_saved_as_it_saves_it(ranks, tmp_path):
    peft = pytest.importorskip("peft")
    build("tied").save_pretrained(tmp_path / "base")

    def adapted(model):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        return model

    def run():
        with splitting_small_tensors():
            model = sw.hf.from_pretrained(tmp_path / "base")
        assert_split(model)
        sw.hf.save_pretrained(adapted(model), tmp_path / "ours")

    ranks(2, run)
    adapted(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
