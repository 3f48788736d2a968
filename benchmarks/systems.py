"""Each way to run a workload. A system's `build` gives a step that returns the loss, or for inference the logits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from workloads import Decoder, tokens_for, train_step

import shardwise as sw


@dataclass(frozen=True)
class System:
    name: str
    build: Callable
    ranks: int = 2
    is_peer: bool = True
    only_trains: bool = False
    environment: dict = field(default_factory=dict)


class WithLoss(nn.Module):
    """The loss is part of the model, so that the peers compile it too."""

    def __init__(self, model, workload):
        super().__init__()
        self.model, self.trains = model, workload.train

    def forward(self, tokens):
        logits = self.model(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) if self.trains else logits


def new_model(workload):
    torch.manual_seed(0)
    return Decoder(workload)


def by_hand(module, workload, tokens):
    if not workload.train:
        return torch.no_grad()(lambda: module(tokens))
    # The fused kernel cannot mix DTensors with plain tensors in one group.
    kinds = dict.fromkeys(map(type, module.parameters()))
    groups = [{"params": [p for p in module.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def step():
        loss = module(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def own_rows(workload):
    return tokens_for(workload).chunk(dist.get_world_size())[dist.get_rank()]


def device_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def one_rank(workload, compiled):
    module = WithLoss(new_model(workload), workload)
    return by_hand(torch.compile(module) if compiled else module, workload, tokens_for(workload))


def ddp(workload, compiled):
    module = WithLoss(new_model(workload), workload)
    module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    return by_hand(torch.compile(module) if compiled else module, workload, own_rows(workload))


def fsdp2(workload, compiled, gathers_again=False):
    from torch.distributed.fsdp import fully_shard

    module = WithLoss(new_model(workload), workload)
    shard = partial(fully_shard, mesh=device_mesh(), reshard_after_forward=gathers_again)
    for block in module.model.blocks:
        if compiled:
            block.compile()
        shard(block)
    return by_hand(shard(module), workload, own_rows(workload))


def tensor_parallel(workload, compiled):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = new_model(workload)
    styles = {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    styles |= {f"blocks.*.{name}": RowwiseParallel() for name in ("o", "down")}
    styles["head"] = ColwiseParallel(output_layouts=Replicate())
    if workload.train:  # This halves the optimizer's work on the table; for inference it only adds a transfer.
        styles["embed"] = ColwiseParallel(output_layouts=Replicate())
    module = WithLoss(parallelize_module(model, device_mesh(), styles), workload)
    return by_hand(torch.compile(module) if compiled else module, workload, tokens_for(workload))


def shardwise(workload, onednn=True, **options):
    model, tokens = new_model(workload), tokens_for(workload)
    torch.backends.mkldnn.enabled = onednn
    torch.set_grad_enabled(workload.train)
    if workload.train:
        compiled = sw.compile(train_step, **options)
        arguments = model, torch.optim.AdamW(model.parameters(), fused=True), tokens
    else:
        compiled, arguments = sw.compile(model, **options), (tokens[:, :-1],)
    step = partial(compiled, *arguments)
    step.plan = partial(compiled.plan, *arguments)
    return step


def own_loop(workload):
    return by_hand(sw.compile(WithLoss(new_model(workload), workload)), workload, tokens_for(workload))


def ours(name, **options):
    return System(name, partial(shardwise, **options), is_peer=False)


def _both(name, build, **options):
    modes = {"eager": False, "compiled": True}
    return [System(f"{name}, {mode}", partial(build, compiled=on), **options) for mode, on in modes.items()]


SYSTEMS = [
    *_both("One rank", one_rank, ranks=1),
    *_both("DDP", ddp, only_trains=True),
    *_both("FSDP2", fsdp2, only_trains=True),
    *_both("DTensor tensor parallel", tensor_parallel),
    System("shardwise over gloo", shardwise, is_peer=False, environment={"SHARDWISE_TRANSPORT": "c10d"}),
    replace(ours("shardwise without oneDNN", onednn=False), only_trains=True),
    System("shardwise, own loop", own_loop, is_peer=False, only_trains=True),
    ours("shardwise"),
]
