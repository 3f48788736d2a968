"""The training step that `shardwise plan` plans, and a Hugging Face language model on the meta device to run it on."""

import itertools
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardwise.cli.model_config import read_config
from shardwise.errors import Error, FormatError

MAX_MODULES = 2**15
MAX_TOKENS = 2**27  # Transformers looks at the position of every token in a batch, so tracing computes them all.
_DEFAULT_SEQUENCE = 2048


def train_step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> Any:
    """Take one optimizer step on the language model's own loss, with the gradients clipped."""
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def step_arguments(name: str, dtype: torch.dtype, batch: int, seq: int | None) -> tuple[Any, Any, torch.Tensor]:
    """Build the model, its AdamW optimizer and a batch of tokens on the meta device, for `train_step`."""
    try:
        import transformers
    except ImportError:
        raise Error("planning a Hugging Face model needs transformers. Run: pip install transformers") from None
    config = read_config(name)
    config.use_cache = False
    if seq is None:
        longest = getattr(config, "max_position_embeddings", None) or 0  # Some models say -1 for no limit.
        seq = longest if 0 < longest < _DEFAULT_SEQUENCE else _DEFAULT_SEQUENCE
    if batch * seq > MAX_TOKENS:
        raise Error(
            f"a step of {batch:,} sequences of {seq:,} tokens is too large: at most {MAX_TOKENS:,} tokens can be "
            "planned. Lower --batch or --seq."
        )
    kind = _model_class(transformers, config, name)
    with torch.device("meta"):
        try:
            with _limit_modules(name):
                model = kind.from_config(config, dtype=dtype, trust_remote_code=False).train()
        except Error:
            raise
        except Exception as error:
            raise FormatError(f"transformers cannot build the model of {name}: {error}. Correct its config.") from error
        return model, torch.optim.AdamW(model.parameters()), torch.zeros(batch, seq, dtype=torch.int64)


def _limit_modules(name: str) -> RemovableHandle:
    """Return a context manager that stops a constructor from making too many modules, whatever setting is the cause."""
    count = itertools.count(1)

    def on_registration(*_: object) -> None:
        if next(count) > MAX_MODULES:
            raise Error(f"{name} has over {MAX_MODULES:,} modules, too many to plan. Check its config's counts.")

    return torch.nn.modules.module.register_module_module_registration_hook(on_registration)


def _model_class(transformers: Any, config: Any, name: str) -> Any:
    """Return the auto class with which this kind of model is trained.

    The causal class is tried last, since an encoder has a causal form too, which is not how it is trained.
    """
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise Error(f"{name} is not a language model. For any other step, call sw.compile(step, ...).plan(...) in Python.")
