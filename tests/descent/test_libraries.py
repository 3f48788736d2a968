"""Unmodified models of transformers that no single graph can hold."""

from contextlib import contextmanager

import pytest
import torch
import transformers as hf
from descent.pairs import eager_names, share_held, train_beside_eager
from models.zoo import VOCABULARY, text

import shardwise as sw

pytestmark = pytest.mark.full

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TWO_STACKS = {"d_model": 32, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}


def wav2vec2():
    dropouts = dict.fromkeys((f"{name}_dropout" for name in ("hidden", "activation", "attention", "final")), 0.0)
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4}
    masking = {"mask_time_prob": 0.3, "mask_time_length": 3, "layerdrop": 0.3, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(vocab_size=12, ctc_loss_reduction="mean", **_SIZES | dropouts | convolutions | masking)
    mask = (torch.arange(200) < torch.tensor([200, 150, 120, 200])[:, None]).long()
    labels = torch.randint(1, 12, (4, 5)).masked_fill(torch.arange(5) > torch.tensor([4, 2, 1, 3])[:, None], -100)
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(4, 200), "attention_mask": mask, "labels": labels}


def whisper():
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    masking = {"apply_spec_augment": True, "mask_time_prob": 0.3, "mask_time_length": 2}
    masking |= {"mask_feature_prob": 0.3, "mask_feature_length": 2}
    lengths = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16, "decoder_start_token_id": 1}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**tokens | masking | lengths | _TWO_STACKS))
    return model, {"input_features": torch.randn(4, 8, 16), "labels": text(4)["labels"]}


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config={"vocab_size": VOCABULARY, "num_key_value_heads": 2, "rope_parameters": rope, **_SIZES},
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        image_token_id=50,
        video_token_id=51,
        vision_start_token_id=52,
    )
    ids = torch.randint(3, 50, (2, 10))
    ids[:, 1], ids[0, 2:6], ids[1, 2:4] = 52, 50, 50
    images = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    batch = {"input_ids": ids, "mm_token_type_ids": (ids == 50).int(), "labels": ids.masked_fill(ids >= 50, -100)}
    return hf.Qwen2VLForConditionalGeneration(config), batch | images


def detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    model = hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, num_queries=5, num_labels=3, **_TWO_STACKS)
    )
    labels = [{"class_labels": torch.randint(3, (n,)), "boxes": torch.rand(n, 4) / 4 + 0.3} for n in (2, 1, 3, 1)]
    return model, {"pixel_values": torch.randn(4, 3, 32, 32), "labels": labels}


def switch():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
    experts = {"num_experts": 3, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    steady = {"dropout_rate": 0.0, "router_jitter_noise": 0.0}
    config = hf.SwitchTransformersConfig(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes | experts | steady)
    return hf.SwitchTransformersForConditionalGeneration(config), text()


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (wav2vec2, "*.q_proj.weight"),
        (whisper, "*.fc1.weight"),
        (qwen2_vl, "*.up_proj.weight"),
        (detr, "*.fc1.weight"),
        (switch, "*.wi.weight"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_trains_as_on_one_device(ranks, make, weights):
    def run():
        torch.manual_seed(0)
        with default_dtype(torch.float64):  # Tiny models hide a wrong mask within float32's rounding.
            model, batch = make()
            step, texts = train_beside_eager(model.train(), [batch] * 3, pins={weights: "S0"})
        assert len(texts) == 1 and sw.stats(step).programs and share_held(model) < 0.95
        return eager_names(step)

    first, second = ranks(2, run)
    assert first == second and first[0] == "train_step"
