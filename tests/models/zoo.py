"""Tiny, unmodified models with a batch for each. Text has 5 rows, which no mesh here divides."""

import torch
import transformers as hf
from torch import nn

VOCABULARY = 53
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
_TWO_STACKS = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 4))},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}


def text(rows=5, length=8):
    """Padded to different lengths, so that ranks keep different numbers of labels."""
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = (torch.arange(length) < torch.tensor([length, 3, length - 1, 2, 5])[:rows, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(size=16):
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.tensor([0, 1, 1, 0])}


def speech():
    return {"input_features": torch.randn(4, 8, 16), "labels": text(4)["labels"]}


def _decoder(family, **options):
    config, model = getattr(hf, f"{family}Config"), getattr(hf, f"{family}ForCausalLM")
    return lambda: (model(config(**_DECODER | options)), text())


DECODERS = {
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=4, n_positions=16)),
        text(),
    ),
    "llama": _decoder("Llama"),
    "qwen3": _decoder("Qwen3", head_dim=8),
    "mixtral": _decoder("Mixtral", num_local_experts=4),
}
OTHERS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **_ENCODER)), text()),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0
            )
        ),
        text(),
    ),
    "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **_ENCODER)), images()),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(num_mel_bins=8, max_source_positions=8, max_target_positions=16, **_TWO_STACKS)
        ),
        speech(),
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])),
        images(32),
    ),
    "nn.Transformer": lambda: (_Translator(), {"source": torch.randn(4, 6, 16), "target": torch.randn(4, 5, 16)}),
    "nn.Conv1d": lambda: _layers(
        (4, 4, 16),
        nn.Conv1d(4, 8, 3, padding="same", padding_mode="reflect"),
        nn.BatchNorm1d(8),
        nn.MaxPool1d(2),
        nn.ConvTranspose1d(8, 6, 3, stride=2),
        nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        nn.AvgPool1d(2),
        nn.RMSNorm(8),
    ),
    "nn.Conv2d": lambda: _layers(
        (4, 4, 10, 10),
        nn.Conv2d(4, 8, 3, padding=1, groups=2),
        nn.GroupNorm(4, 8),
        nn.ReLU(inplace=True),
        nn.Dropout2d(0.2),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(8, 8, 3, dilation=2, groups=8),
        nn.PReLU(8),
        nn.AdaptiveAvgPool2d(4),
        nn.LocalResponseNorm(2),
        nn.PixelShuffle(2),
    ),
    "nn.Conv3d": lambda: _layers(
        (4, 2, 6, 6, 6),
        nn.Conv3d(2, 4, 3, padding=1),
        nn.BatchNorm3d(4),
        nn.MaxPool3d(2),
        nn.Upsample(scale_factor=2),
        nn.AvgPool3d(2),
        nn.AdaptiveMaxPool3d(2),
        nn.LayerNorm([2, 2]),
    ),
}


class _Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(16, 4, 1, 1, 32, batch_first=True)

    def forward(self, source, target):
        rows, length, _ = source.shape
        padding = torch.arange(length) > (length - 1 + 2 * torch.arange(rows))[:, None] % length
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        output = self.transformer(source, target, tgt_mask=causal, src_key_padding_mask=padding, tgt_is_causal=True)
        return {"loss": (output - target).square().mean()}


class _Layers(nn.Sequential):
    def forward(self, x):
        return {"loss": super().forward(x).sin().mean()}


def _layers(shape, *layers):
    return _Layers(*layers), {"x": torch.randn(shape)}


def train_step(model, optimizer, batch):
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
