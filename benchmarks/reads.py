"""What it costs to read values in a step, and whether a library keeps its causal kernel."""

import argparse
import itertools
import random
from functools import partial

import torch
from contest import contest, print_times
from systems import System, new_model, one_rank, ours
from workloads import WORKLOADS, Workload

import shardwise as sw


def plain(model, optimizer, loss, mark):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def skipping(model, optimizer, loss, mark):
    loss.backward()
    if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def branching(model, optimizer, loss, mark):
    """The branch needs the forward, and its two sides cost the same."""
    return plain(model, optimizer, loss * 1.0001 if loss * mark > 0 else loss, mark)


def in_turn():
    return itertools.cycle((0.0, 1.0))


def at_random():
    return iter(partial(random.Random(0).choice, (0.0, 1.0)), None)


def build(workload, finish, marks=None):
    @sw.compile(fullgraph=True)
    def compiled(model, optimizer, mark, **batch):
        return finish(model, optimizer, workload.result(model, **batch), mark)

    model, batch = new_model(workload), workload.new_batch()
    optimizer, given = torch.optim.AdamW(model.parameters(), fused=True), marks() if marks else itertools.repeat(0.0)

    def step():
        return torch.as_tensor(compiled(model, optimizer, torch.tensor(next(given)), **batch))

    for _ in range(24 * bool(marks)):  # Until the pattern, or its lack, is known.
        step()
    return step


STEPS = [
    System("Clip and update", partial(build, finish=plain)),
    System("Skip if not finite, and return loss.item()", partial(build, finish=skipping), is_peer=False),
    *(
        System(f"Two paths {name}", partial(build, finish=branching, marks=marks), is_peer=False, agrees=False)
        for name, marks in {"in turn": in_turn, "at random": at_random}.items()
    ),
]


class LongLlama(Workload):
    """From transformers, with a mask of ones."""

    def new_model(self):
        import transformers

        sizes = {"hidden_size": self.dim, "intermediate_size": 2 * self.dim, "num_hidden_layers": self.layers}
        config = transformers.LlamaConfig(vocab_size=self.vocab, **sizes, num_attention_heads=self.dim // self.head_dim)
        return transformers.LlamaForCausalLM(config)

    def new_batch(self):
        ids = super().new_batch()["tokens"][:, 1:].contiguous()
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def result(self, model, **batch):
        return model(**batch, labels=batch["input_ids"], use_cache=False).loss


CAUSAL = [
    System("One rank, eager", partial(one_rank, compiled=False), ranks=1),
    System("shardwise, one rank", ours("").build, ranks=1, is_peer=False),
    ours("shardwise, two ranks"),
]


def measure(name, workload, systems, rounds, steps):
    with contest(workload) as turns:
        for system in systems:
            turns.enter(system)
        for _, contender in itertools.product(range(rounds), turns.contenders):
            contender.run(steps, as_mean=True)
    print_times(name, turns.contenders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["reads", "causal"], help="reads, causal, or both")
    parts = parser.parse_args().parts
    if "reads" in parts:
        measure("wide", WORKLOADS["wide"], STEPS, rounds=12, steps=10)
    if "causal" in parts:
        workload = LongLlama(dim=256, layers=2, batch=1, seq=4096, vocab=1000)
        measure("Llama at 4,096 positions", workload, CAUSAL, rounds=5, steps=2)
