"""A model in two stages on two workers, trained with micro-batches in flight, beside the same model in one process.

python examples/two_stages.py [--steps 20] [--micro-batches 4]

Each worker runs its calls in the order of submission. So all forwards are submitted first: worker 0 then starts the
next micro-batch while worker 1 has the last, and the backward passes overlap in the same way.
"""

import argparse

import torch
from torch import nn

import shardwise as sw

WIDTH, CLASSES, ROWS = 128, 10, 256


def loss_of(head, hidden, labels):
    return nn.functional.cross_entropy(head(hidden), labels, reduction="sum") / ROWS


def train(cluster, steps, micro_batches):
    torch.manual_seed(0)
    plain_body = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    plain_head = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, CLASSES))
    plain_optimizer = torch.optim.AdamW([*plain_body.parameters(), *plain_head.parameters()], lr=3e-3)

    body, head = cluster[0].put(plain_body), cluster[1].put(plain_head)
    optimizer = sw.remote.Optimizer(torch.optim.AdamW, [body, head], lr=3e-3)

    print("step  two workers  one process")
    for step in range(steps):
        inputs = torch.randn(ROWS, WIDTH)
        labels = inputs[:, :CLASSES].argmax(1)
        parts = zip(inputs.chunk(micro_batches), labels.chunk(micro_batches), strict=True)

        losses = [cluster[1].submit(loss_of, head, body(x), y) for x, y in parts]  # Nothing here waits.
        for backward in [loss.backward() for loss in losses]:
            backward.result()  # Raises before the step, if a pass failed.
        optimizer.step()
        optimizer.zero_grad()

        plain_loss = loss_of(plain_head, plain_body(inputs), labels)
        plain_loss.backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        print(f"{step:4}  {sum(loss.get().item() for loss in losses):11.4f}  {plain_loss.item():11.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--micro-batches", type=int, default=4)
    options = parser.parse_args()
    with sw.remote.Cluster(2) as cluster:
        train(cluster, options.steps, options.micro_batches)


if __name__ == "__main__":
    main()
