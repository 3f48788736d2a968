"""The least time that a workload could take on two cores: its products at full speed, and its state's traffic."""

import timeit

import torch
import torch.distributed as dist
from systems import new_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import shardwise as sw
from shardwise._torch import onednn

SIDE, STREAMED_BYTES = 1024, 2**28


def rank_speeds():
    """The best FLOP/s and bytes/s of one rank, while the other does the same."""

    def least_seconds(action):
        dist.barrier()
        return min(timeit.repeat(action, number=1, repeat=15))

    torch.set_num_threads(1)
    matrix, stream = torch.ones(SIDE, SIDE), torch.ones(STREAMED_BYTES // 4)
    kernels = [torch.mm, *([onednn.product] if onednn.is_available() else [])]
    product = min(least_seconds(lambda kernel=kernel: kernel(matrix, matrix)) for kernel in kernels)
    return 2 * SIDE**3 / product, STREAMED_BYTES / least_seconds(stream.sum)


def machine_speeds():
    return [sum(speeds) for speeds in zip(*sw.spawn(rank_speeds, 2), strict=True)]


def least_seconds(workload, flops, bandwidth):
    """Training adds AdamW, which reads and writes each weight and its two moments."""
    model = new_model(workload)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        result = workload.result(model, **workload.new_batch())
        if workload.train:
            result.backward()
    arithmetic = counter.get_total_flops() / flops
    if workload.train:
        return arithmetic + 6 * sum(weight.nbytes for weight in model.parameters()) / bandwidth
    read = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear))
    return max(arithmetic, read / bandwidth)
