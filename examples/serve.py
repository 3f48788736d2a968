"""Export a pretrained language model for two ranks, generate text from the package, and compare with eager PyTorch.

The package holds the weights, a key-value cache that is split by head, and programs for a prompt of any length and for
one token. The ranks that serve it import neither transformers nor a compiler. Needs `pip install shardwise[hf]`.
"""

import argparse
import sys
import time

import torch
from torch import nn

import shardwise as sw

RANKS, CONTEXT = 2, 512


class Cache:
    """What a Hugging Face decoder needs of its cache. The new positions are the last of the first `length`."""

    def __init__(self, layers, length):
        self.layers, self.length = layers, length

    def update(self, keys, values, layer, *args, **kwargs):
        for kept, new in zip(self.layers[layer], (keys, values), strict=True):
            kept[:, :, self.length - new.shape[2] : self.length] = new
        return [kept[:, :, : self.length] for kept in self.layers[layer]]

    def get_seq_length(self, layer=0):
        return 0


class CachedDecoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = 1, heads, CONTEXT + 1, getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.cache = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.num_hidden_layers)]

    def forward(self, tokens, positions):
        """The logits after the new `tokens`. `positions` counts all so far, so its size says how full the cache is."""
        length = positions.shape[0]
        new = positions[length - tokens.shape[0] :]
        return self.model(
            input_ids=tokens[None],
            position_ids=new[None],
            attention_mask=torch.where(positions <= new[:, None], 0.0, -torch.inf)[None, None],
            past_key_values=Cache(self.cache, length),
            logits_to_keep=1,
        ).logits[0, 0]


def serve(path, prompt, count):
    """Runs on each rank. Gives the logits of each new token, and the seconds to the first and for each later one."""
    began = time.perf_counter()
    program = sw.load_program(path)
    logits = [program(torch.tensor(prompt), torch.arange(len(prompt)))]
    first = time.perf_counter()
    for length in range(len(prompt) + 1, len(prompt) + count):
        logits.append(program(logits[-1].argmax()[None], torch.arange(length)))
    assert "transformers" not in sys.modules
    return torch.stack(logits), first - began, (time.perf_counter() - first) / max(count - 1, 1)


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--package", default="model.swpkg", help="the file to write")
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door, and found that the sea had")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt).input_ids
    if not prompt or arguments.tokens < 1 or len(prompt) + arguments.tokens > CONTEXT:
        parser.error(f"give a prompt and at least one new token, and at most {CONTEXT} tokens in all")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()

    decoder = sw.compile(CachedDecoder(model), RANKS, dynamic={"tokens": {0: CONTEXT}, "positions": {0: CONTEXT}})
    with torch.no_grad():  # The first call decides the weights' layouts, so it is the one that runs most.
        decoder.export_many(arguments.package, [(torch.arange(count), torch.arange(8)) for count in (1, 4)])
    (logits, first_seconds, token_seconds), *_ = sw.spawn(serve, RANKS, arguments.package, prompt, arguments.tokens)

    tokens = prompt + logits.argmax(1).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:-1]])).logits[0, len(prompt) - 1 :]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-3)
    print(tokenizer.decode(tokens))
    print(f"First token {first_seconds:.2f} s after load_program, then {token_seconds * 1e3:.1f} ms a token.")
    print(f"The logits are within {(logits - expected).abs().max():.1e} of eager PyTorch's.")


if __name__ == "__main__":
    main()
