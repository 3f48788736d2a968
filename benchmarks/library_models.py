"""Workloads on models from transformers, as users have them. Dropout is off, so that all systems must agree."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Encoder:
    """ViT-Small at half its depth, classifying images of 64 patches."""

    batch: int = 8
    train = True

    def new_model(self):
        from transformers import ViTConfig, ViTForImageClassification

        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_hidden_layers": 6}
        return ViTForImageClassification(ViTConfig(**sizes, image_size=128, num_labels=100)).train()

    def new_batch(self):
        generator = torch.Generator().manual_seed(1)
        images = torch.randn(self.batch, 3, 128, 128, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(100, (self.batch,), generator=generator)}

    def result(self, model, **batch):
        return model(**batch).loss

    def blocks(self, model):
        return model.vit.layers

    def parallel_layers(self):
        columns = ["attention.q_proj", "attention.k_proj", "attention.v_proj", "mlp.fc1"]
        return [[f"vit.layers.*.{name}" for name in names] for names in (columns, ["attention.o_proj", "mlp.fc2"], [])]


@dataclass(frozen=True)
class DistilGPT2:
    """Fine-tuning the pretrained model, which is downloaded once."""

    batch: int = 2
    seq: int = 128
    train = True
    parallel_layers = None  # DTensor's styles take neither its Conv1D layers nor its fused QKV weight.

    def new_model(self):
        from transformers import AutoModelForCausalLM

        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **dropouts).train()

    def new_batch(self):
        return {"tokens": torch.randint(50257, (self.batch, self.seq), generator=torch.Generator().manual_seed(1))}

    def result(self, model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def blocks(self, model):
        return model.transformer.h


@dataclass(frozen=True)
class LanguageModel:
    """SmolLM2-135M, or a small Qwen3-MoE."""

    batch: int
    seq: int
    has_experts: bool = False
    train = True
    parallel_layers = None  # Two ranks cannot divide SmolLM2's three key heads.

    def new_model(self):
        import transformers

        if not self.has_experts:
            name = "HuggingFaceTB/SmolLM2-135M-Instruct"
            return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
        experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts, vocab_size=4096))

    def new_batch(self):
        return {"tokens": torch.randint(4096, (self.batch, self.seq), generator=torch.Generator().manual_seed(1))}

    def result(self, model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def blocks(self, model):
        return model.model.layers


LIBRARY_WORKLOADS = {"encoder": Encoder(), "distilgpt2": DistilGPT2(), "smollm2": LanguageModel(2, 128)}
