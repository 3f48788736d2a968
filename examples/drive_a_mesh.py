"""A sharded training step, driven from one script, beside the same step in one process.

python examples/drive_a_mesh.py [--workers 2 | --connect HOST:PORT] [--steps 10] [--backend eager]

The model, its optimizer and the compiled step stay on the workers between calls. With --connect, the workers are those
of `torchrun ... -m shardwise worker`, and SHARDWISE_SECRET holds their secret.
"""

import argparse

import torch
from torch import nn

import shardwise as sw

WIDTH = 256


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_step(model, optimizer, x):
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def train(cluster, steps, backend):
    model = cluster.submit(make_model)
    optimizer = cluster.submit(make_optimizer, model)
    step = cluster.submit(sw.compile, train_step, backend=backend, pins={"model.0.weight": "S0"})

    plain_model = make_model()
    plain_optimizer = make_optimizer(plain_model)
    batches = torch.randn(steps, 64, WIDTH)
    losses = [step(model, optimizer, x) for x in batches]  # All are queued at once.

    print("step  workers  one process")
    for index, (loss, x) in enumerate(zip(losses, batches, strict=True)):
        plain_loss = train_step(plain_model, plain_optimizer, x)
        print(f"{index:4}  {loss.on(0).get().item():7.4f}  {plain_loss.item():11.4f}")

    print("On the workers:", cluster[0].submit(lambda model: repr(model[0].weight), model.on(0)).get())
    weights = cluster.submit(sw.gather, model).on(0).get()
    distance = max((weights[name] - plain).abs().max() for name, plain in plain_model.state_dict().items())
    print(f"The gathered weights are within {distance:.0e} of one process's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--connect", metavar="HOST:PORT")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    options = parser.parse_args()
    cluster = sw.remote.Cluster.connect(options.connect) if options.connect else sw.remote.Cluster(options.workers)
    with cluster:
        train(cluster, options.steps, options.backend)


if __name__ == "__main__":
    main()
