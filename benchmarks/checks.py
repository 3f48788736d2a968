"""An upper bound on what the checks of a call cost: the whole time of a step that has all of them, and little else.

Ranks agree on the call, checksum the `long` batch, check its indices, and exchange a verdict.
"""

import statistics
import timeit

import torch
from workloads import WORKLOADS, tokens_for

import shardwise as sw


def microseconds():
    table, tokens = torch.nn.Embedding(WORKLOADS["long"].vocab, 1).requires_grad_(False), tokens_for(WORKLOADS["long"])
    step = sw.compile(lambda table, tokens: table(tokens).sum())
    return 1e6 * statistics.median(timeit.repeat(lambda: step(table, tokens), number=1, repeat=2000))


if __name__ == "__main__":
    print(f"A call with every check takes {max(sw.spawn(microseconds, 2)):.0f} us on two ranks.")
