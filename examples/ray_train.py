"""Train under Ray Train, which starts the workers and their process group.

pip install "ray[train]"
python examples/ray_train.py --workers 2 --output run   # add --gpus to give each worker a GPU

Run it again with more --steps, and it goes on from the checkpoint. All machines must share the output folder.
"""

import argparse
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer

import shardwise as sw

ROWS = 64


def train_step(model, optimizer, x):
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def work(config):
    """Runs on every worker. It needs no `prepare_model`, which would wrap the model in DDP."""
    context, device, folder = ray.train.get_context(), sw.device(), Path(config["output"], "checkpoint")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).to(device)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    done = sw.load(folder, **state)["done"] if folder.exists() else 0
    step = sw.compile(train_step, backend=config["backend"])
    for index in range(done, config["steps"]):
        rows = torch.randn(ROWS, 512, generator=torch.Generator().manual_seed(index % 2))
        own = rows.tensor_split(context.get_world_size())[context.get_world_rank()]
        loss = step(*state.values(), sw.from_local(own.to(device))).item()
        ray.train.report({"step": index + 1, "loss": loss})
        if context.get_world_rank() == 0:
            print(f"step {index + 1}: loss {loss:.5f}")
    sw.save(folder, **state, done=max(done, config["steps"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", action="store_true")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--output", required=True, type=lambda text: str(Path(text).expanduser().absolute()))
    options = parser.parse_args()
    TorchTrainer(
        work,
        train_loop_config=vars(options),
        scaling_config=ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpus),
        run_config=ray.train.RunConfig(storage_path=options.output),
    ).fit()
