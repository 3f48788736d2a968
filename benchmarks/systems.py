"""Each way to run a workload. A system's `build` gives a step that returns the loss, or for inference the logits."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import nn
from workloads import Workload

import shardwise as sw


@dataclass(frozen=True)
class System:
    name: str
    build: Callable
    ranks: int = 2
    is_peer: bool = True
    takes: Callable = bool  # Whether it can run a workload.
    environment: dict = field(default_factory=dict)
    agrees: bool = True  # Whether it takes the same steps as the others.


class WithLoss(nn.Module):
    """The loss is part of the model, so that the peers compile it too."""

    def __init__(self, model, workload):
        super().__init__()
        self.model, self.workload = model, workload

    def forward(self, **batch):
        return self.workload.result(self.model, **batch)


def new_model(workload):
    torch.manual_seed(0)
    return workload.new_model()


def varies(workload):
    return getattr(workload, "shortest", None) is not None


def batches_of(workload):
    return workload.new_batches() if varies(workload) else [workload.new_batch()]


def by_hand(module, workload, batches):
    batches = itertools.cycle(batches)
    if not workload.train:
        return torch.no_grad()(lambda: module(**next(batches)))
    # The fused kernel cannot mix DTensors with plain tensors in one group.
    kinds = dict.fromkeys(map(type, module.parameters()))
    groups = [{"params": [p for p in module.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def step():
        loss = module(**next(batches))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def own_rows(workload):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    return [{name: x.chunk(ranks)[rank] for name, x in batch.items()} for batch in batches_of(workload)]


def device_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def one_rank(workload, compiled):
    module = WithLoss(new_model(workload), workload)
    return by_hand(torch.compile(module) if compiled else module, workload, batches_of(workload))


def ddp(workload, compiled):
    module = WithLoss(new_model(workload), workload)
    module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    return by_hand(torch.compile(module) if compiled else module, workload, own_rows(workload))


def wrapped(workload, **options):
    """The script of the DDP peer, with the class that `shardwise run` gives it."""
    module = WithLoss(new_model(workload), workload)
    return sw.DistributedDataParallel(module, gradient_as_bucket_view=True, fullgraph=True, **options)


def script(workload, **options):
    return by_hand(wrapped(workload, **options), workload, own_rows(workload))


def fsdp2(workload, compiled, gathers_again=False):
    from torch.distributed.fsdp import fully_shard

    module = WithLoss(new_model(workload), workload)
    shard = partial(fully_shard, mesh=device_mesh(), reshard_after_forward=gathers_again)
    for block in workload.blocks(module.model):
        if compiled:
            block.compile()
        shard(block)
    return by_hand(shard(module), workload, own_rows(workload))


def tensor_parallel(workload, compiled):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    kinds = ColwiseParallel, RowwiseParallel, partial(ColwiseParallel, output_layouts=Replicate())
    styles = {name: kind() for kind, names in zip(kinds, workload.parallel_layers(), strict=True) for name in names}
    module = WithLoss(parallelize_module(new_model(workload), device_mesh(), styles), workload)
    return by_hand(torch.compile(module) if compiled else module, workload, batches_of(workload))


def pipeline(workload, compiled, most_micro_batches):
    """Two stages, cut by hand where the products are most even, on the 1F1B schedule."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, rank = new_model(workload), dist.get_rank()
    block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
    cut = round((workload.layers + model.head.weight.numel() / block) / 2)
    stages = [model.embed, *model.blocks[:cut]], [*model.blocks[cut:], model.norm, model.head]
    module = nn.Sequential(*stages[rank])
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)

    def loss_of(logits, labels):
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    if compiled:
        module, loss_of = torch.compile(module), torch.compile(loss_of)
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, min(workload.batch, most_micro_batches), loss_of)
    tokens = workload.new_batch()["tokens"]

    def step():
        losses = []
        if rank == 0:
            schedule.step(tokens[:, :-1].contiguous())
        else:
            schedule.step(target=tokens[:, 1:].contiguous(), losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        loss = torch.stack(losses).mean().detach() if losses else torch.zeros(())
        dist.broadcast(loss, 1)
        return loss

    return step


def shardwise(workload, fullgraph=True, **options):
    def train_step(model, optimizer, **batch):
        loss = workload.result(model, **batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model, batches = new_model(workload), itertools.cycle(batches_of(workload))
    torch.set_grad_enabled(workload.train)
    compiled = sw.compile(train_step if workload.train else workload.result, fullgraph=fullgraph, **options)
    state = (model, torch.optim.AdamW(model.parameters(), fused=True)) if workload.train else (model,)

    def step():
        return compiled(*state, **next(batches))

    step.plan = partial(compiled.plan, *state, **workload.new_batch())
    return step


def at_mean_length(workload):
    return shardwise(workload.at_mean_length())


def jax(workload, split):
    from jax_decoder import jax_step

    return jax_step(new_model(workload), workload, split)


def own_loop(workload):
    module = sw.compile(WithLoss(new_model(workload), workload), fullgraph=True)
    return by_hand(module, workload, batches_of(workload))


def ours(name, **options):
    return System(name, partial(shardwise, **options), is_peer=False)


def _both(name, build, **options):
    modes = {"eager": False, "compiled": True}
    return [System(f"{name}, {mode}", partial(build, compiled=on), **options) for mode, on in modes.items()]


def trains(workload):
    return workload.train


def splits_layers(workload):
    return workload.parallel_layers is not None


def is_decoder(workload):
    return isinstance(workload, Workload)


def trains_decoder(workload):
    return is_decoder(workload) and workload.train


def _in_one_shape_and_float32(takes, workload):
    return takes(workload) and not varies(workload) and not workload.in_bfloat16


def _can_pipeline(workload):
    return _in_one_shape_and_float32(trains_decoder, workload)


def _has_16_rows(workload):
    return _can_pipeline(workload) and workload.batch >= 16


def _jax(name, split, takes):
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    options = {"is_peer": False, "takes": partial(_in_one_shape_and_float32, takes), "environment": two_devices}
    return System(f"JAX, {name}", partial(jax, split=split), 1, **options)


JAX_SYSTEMS = [_jax("data parallel", "batch", trains_decoder), _jax("tensor parallel", "weights", is_decoder)]
SYSTEMS = [
    *_both("One rank", one_rank, ranks=1),
    *_both("DDP", ddp, takes=trains),
    *_both("FSDP2", fsdp2, takes=trains),
    *_both("DTensor tensor parallel", tensor_parallel, takes=splits_layers),
    *_both("Pipeline, up to 4 micro-batches", partial(pipeline, most_micro_batches=4), takes=_can_pipeline),
    *_both("Pipeline, 16 micro-batches", partial(pipeline, most_micro_batches=16), takes=_has_16_rows),
    *(JAX_SYSTEMS if find_spec("jax") else []),
    replace(ours("shardwise over gloo"), takes=is_decoder, environment={"SHARDWISE_TRANSPORT": "c10d"}),
    System("shardwise, own loop", own_loop, is_peer=False, takes=trains_decoder),
    System("shardwise at the mean length", at_mean_length, is_peer=False, takes=varies, agrees=False),
    replace(ours("shardwise, dynamic=True", dynamic=True), takes=varies),
    ours("shardwise"),
]
