"""Tiny models and data for the real trainers."""

import os
import random

import torch
import torch.distributed as dist
from plans import FREE_LINKS

OPTIONS = {"hardware": FREE_LINKS, "backend": "eager"}
WORDS = ["<pad>", "</s>", "<unk>", *"abcdefghijklmnopqrstu"]


def as_launched():
    """Gives the number of ranks. Accelerate keeps its state in its classes, and reads a launcher's variables."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if not dist.is_initialized():
        return 1
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    return dist.get_world_size()


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def llama(seed=0, **settings):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | tokens | settings, tie_word_embeddings=True)
    )


def t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))


def texts(count, seed=0):
    """No two neighbours have one length."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS[3:], k=3 + 3 * index % 11)) for index in range(count)]


def tokenised(count, seed=0):
    return [{"input_ids": ids} for ids in tokenizer()(texts(count, seed)).input_ids]


def is_sharded(model):
    return any(hasattr(parameter, "local") for parameter in model.parameters())
