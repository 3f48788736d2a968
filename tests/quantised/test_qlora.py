"""QLoRA with transformers and PEFT: loading, training, saving, resuming, merging and generating."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from plans import FREE_LINKS
from quantised.formats import sgd
from safetensors.torch import load_file
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig

import shardwise as sw
from shardwise.quantised.parts import is_composite, named_weights, parts_of

OPTIONS = {"hardware": FREE_LINKS, "backend": "eager", "fullgraph": True}
CONFIGS = {
    "nf4": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False)),
}
IDS = torch.randint(3, 32, (6, 5), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 6}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32, initializer_range=0.1))
    model.save_pretrained(folder := tmp_path_factory.mktemp("published"))
    return folder


def plain_model(folder, **options):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    for layer in model.modules():  # Else a CPU with AVX-512 evaluates in bfloat16.
        layer.support_avx512bf16_for_cpu = False
    return model


def with_adapter(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).train()


def step(model, optimizer, ids):
    (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def share_held(model):
    """The fraction of the quantised weights' bytes that this rank holds."""
    named_weights(model)
    parts = [part for weight in model.parameters() if is_composite(weight) for part in parts_of(weight).values()]
    return sum(getattr(part, "local", part).nbytes for part in parts) / sum(part.nbytes for part in parts)


@pytest.mark.full(but=["nf4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_from_a_name_to_a_merged_model(ranks, published, tmp_path, kind):
    def begin():
        model = with_adapter(sw.hf.from_pretrained(published, quantization_config=CONFIGS[kind]()))
        shares = [share_held(model)]
        loss = sw.compile(step, **OPTIONS)(model, optimizer := sgd(model), IDS)
        sw.save(tmp_path / "checkpoint", model=model, optimizer=optimizer)
        return loss, [*shares, share_held(model)]

    def resume():
        model = with_adapter(sw.hf.from_pretrained(published, quantization_config=CONFIGS[kind]()))
        sw.load(tmp_path / "checkpoint", model=model, optimizer=(optimizer := sgd(model)))
        loss = step(sw.compile(model, **OPTIONS), optimizer, IDS)
        sw.hf.save_pretrained(model, tmp_path / "adapter")
        merged = model.merge_and_unload().eval()
        share = share_held(merged)
        tokens = sw.compile(merged, **OPTIONS).generate(IDS[:2], max_new_tokens=3)
        sw.hf.save_pretrained(merged, tmp_path / "merged")
        return loss, [share, share_held(merged)], tokens

    plain = with_adapter(plain_model(published, quantization_config=CONFIGS[kind]()))
    optimizer = sgd(plain)
    loss, shares = ranks(2, begin)[-1]
    assert shares[0] < 0.55 and shares[1] < 0.65  # A plan may keep small scales whole.
    assert_close(loss, step(plain, optimizer, IDS))
    loss, shares, tokens = ranks(3, resume)[-1]
    assert shares[0] < 0.4 and shares[1] < 0.5
    assert_close(loss, step(plain, optimizer, IDS))
    assert_close(load_file(tmp_path / "adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(plain))

    # Rounding in the adapter could give an element another code, so the reference merges the very same one.
    base = plain_model(published, quantization_config=CONFIGS[kind]())
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().eval()
    assert_close(tokens, merged.generate(IDS[:2], max_new_tokens=3))
    merged.save_pretrained(tmp_path / "expected")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("merged", "expected")), rtol=0, atol=0)


@pytest.mark.full(but=["nf4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_quantised_folder_is_read_and_written_in_shares(ranks, published, tmp_path, kind):
    def run():
        whole_bytes, model = [], None

        def note_what_is_whole(layer, name, weight):
            if weight is not None and not weight.is_meta:
                layers.add(layer)
            held = [x for each in layers for x in each.parameters(recurse=False) if is_composite(x) and not x.is_meta]
            whole_bytes.append(
                sum(x.nbytes for each in held for x in parts_of(each).values() if type(x) is torch.Tensor)
            )

        layers = set()
        with torch.nn.modules.module.register_module_parameter_registration_hook(note_what_is_whole):
            model = sw.hf.from_pretrained(tmp_path / "quantised")
        sw.hf.save_pretrained(model, tmp_path / "again")
        dist.barrier()
        with torch.no_grad():
            logits = sw.compile(model, **OPTIONS)(IDS, use_cache=False).logits
        return logits, share_held(model), max(whole_bytes)

    plain_model(published, quantization_config=CONFIGS[kind]()).save_pretrained(tmp_path / "quantised")
    for logits, share, whole_bytes in ranks(2, run):
        assert share < 0.65 and whole_bytes < 192 * 384 / 2
        for name in ("quantised", "again"):
            with torch.no_grad():
                assert_close(logits, plain_model(tmp_path / name)(IDS).logits, rtol=1e-4, atol=1e-4)
