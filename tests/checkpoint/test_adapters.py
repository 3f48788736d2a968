"""PEFT's adapters on the meta device get the values that PEFT would give them, or are refused."""

import copy

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"vocab_size": 515, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
LAYERS = ["q_proj", "down_proj"]
CONFIGS = {
    "lora": peft.LoraConfig(target_modules=[*LAYERS, "embed_tokens"]),
    "gaussian": peft.LoraConfig(target_modules=LAYERS, init_lora_weights="gaussian"),
    "random": peft.LoraConfig(target_modules=LAYERS, init_lora_weights=False),
    "dora": peft.LoraConfig(target_modules=[*LAYERS, "embed_tokens"], use_dora=True),
    "trained head": peft.LoraConfig(target_modules=LAYERS, modules_to_save=["lm_head", "norm"]),
    "ia3": peft.IA3Config(target_modules=LAYERS, feedforward_modules=["down_proj"]),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|eva)")


def base(device="cpu", kind=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    with torch.device(device):
        return kind(transformers.LlamaConfig(**SIZES, num_attention_heads=2, tie_word_embeddings=True))


def adapted(model, config, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, copy.deepcopy(config), **options)


def assert_same(ours, theirs):
    assert_close(sw.gather(ours), theirs.state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in theirs.parameters()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    base().save_pretrained(folder)
    return folder


def loaded_like_peft(folder, name):
    model = adapted(base("meta"), CONFIGS[name])
    parameters = list(model.parameters())
    torch.manual_seed(1)
    sw.load(folder, model=model)
    assert_same(model, adapted(base(), CONFIGS[name]))
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    return any(isinstance(parameter, ShardedTensor) for parameter in parameters)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_base_models_folder_fills_an_adapted_meta_model(folder, name):
    assert not loaded_like_peft(folder, name)


def test_on_ranks_too(ranks, folder):
    assert ranks(2, lambda: [loaded_like_peft(folder, name) for name in CONFIGS]) == [[True] * len(CONFIGS)] * 2


@pytest.mark.parametrize("name", ["lora", "gaussian", "dora", "ia3"])
def test_adapters_that_were_left_on_the_meta_device_are_initialised(name):
    model = adapted(base(), CONFIGS[name], low_cpu_mem_usage=True)
    assert any(parameter.is_meta for parameter in model.parameters())
    torch.manual_seed(1)
    assert_same(sw.materialize(model), adapted(base(), CONFIGS[name]))


@pytest.mark.parametrize("name", ["dora", "trained head"])
def test_a_new_adapter_changes_nothing_in_a_model_that_is_initialised_with_it(name):
    model, ids = sw.materialize(adapted(base("meta"), CONFIGS[name])), torch.arange(6)[None]
    with model.disable_adapter():
        expected = model(ids).logits
    assert_close(model(ids).logits, expected)


def test_a_new_head_is_initialised(folder):
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=LAYERS)
    model = adapted(base("meta", transformers.LlamaForSequenceClassification), config)
    sw.load(folder, model=model)
    head = model.base_model.score
    assert torch.equal(head.modules_to_save["default"].weight, head.original_module.weight)
    assert 0.01 < head.original_module.weight.std() < 0.03


def test_what_only_peft_can_initialise_is_refused(folder):
    loha = peft.LoHaConfig(target_modules=LAYERS)
    for model in (adapted(base("meta"), loha), adapted(base(), CONFIGS["dora"])):
        with pytest.raises(sw.FormatError, match=r"Load the base model with sw\.load first"):
            sw.load(folder, model=model)
    model = adapted(base("meta"), peft.LoraConfig(target_modules=LAYERS, init_lora_weights="eva"))
    with pytest.raises(sw.CaptureError, match=r"lora_A\.default\.weight .* only PEFT can"):
        sw.materialize(model)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_trained_adapter_that_the_meta_device_swallowed_is_not_replaced_by_a_new_one(folder, tmp_path):
    adapted(base(), CONFIGS["gaussian"]).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no-op"):
        model = peft.PeftModel.from_pretrained(base("meta"), tmp_path)
    sw.load(folder, model=model)
    with pytest.raises(sw.CaptureError, match=r"lora_A\.default\.weight was written to on the meta device"):
        sw.materialize(model)
