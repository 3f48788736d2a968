"""A Hugging Face language model's training step, on the meta device."""

import json
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import Error, FormatError

MOST_CONFIG_BYTES = 2**24
MOST_LAYERS = 1024
_USUAL_SEQUENCE = 2048


def train_step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> Any:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def step_arguments(name: str, dtype: torch.dtype, batch: int, seq: int | None) -> tuple[Any, Any, torch.Tensor]:
    try:
        import transformers
    except ImportError:
        raise Error("planning a Hugging Face model needs transformers. Run: pip install transformers") from None
    config = _config(transformers, name)
    if (getattr(config, "num_hidden_layers", None) or 0) > MOST_LAYERS:
        raise Error(f"{name} has {config.num_hidden_layers} layers, and at most {MOST_LAYERS} can be planned.")
    config.use_cache = False
    seq = seq or min(getattr(config, "max_position_embeddings", None) or _USUAL_SEQUENCE, _USUAL_SEQUENCE)
    kind = _model_class(transformers, config, name)
    with torch.device("meta"):
        try:
            model = kind.from_config(config, dtype=dtype, trust_remote_code=False).train()
        except Exception as error:
            raise FormatError(f"transformers cannot build the model of {name}: {error}. Correct its config.") from error
        return model, torch.optim.AdamW(model.parameters()), torch.zeros(batch, seq, dtype=torch.int64)


def _model_class(transformers: Any, config: Any, name: str) -> Any:
    """An encoder also has a causal form, which is not how it is trained."""
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise Error(f"{name} is not a language model. For any other step, call sw.compile(step, ...).plan(...) in Python.")


def _config(transformers: Any, name: str) -> Any:
    path = Path(name).expanduser()
    if not path.exists() and path.suffix.lower() != ".json":
        try:
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            reason = str(error).splitlines()[0]
            raise Error(f"{name} is no file or folder, and Hugging Face does not give its config: {reason}") from error
    path = path / "config.json" if path.is_dir() else path
    if path.stat().st_size > MOST_CONFIG_BYTES:
        raise FormatError(f"{path} is over {MOST_CONFIG_BYTES >> 20} MiB. Pass the model's config.json or its folder.")
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}. Correct it, or pass the model's config.json.") from None
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise FormatError(
            f'{path} needs a "model_type" that transformers {transformers.__version__} knows, such as "llama", and has '
            f"{kind!r}. Pass the model's config.json, or upgrade transformers."
        )
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:
        raise FormatError(f"{path} is not a valid {kind} config: {error}. Correct it.") from error
