"""A mixture-of-experts layer with one expert on each rank, checked against the same layer on one device.

python examples/mixture_of_experts.py [--ranks 2] [--compile]

Each token goes to the rank of its best expert and comes back. The shared expert runs while the tokens travel, in
forward and in backward. Ranks have different numbers of tokens, and the router decides the splits anew in each call.
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

WIDTH = 32


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class OneDeviceLayer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, experts), feed_forward()
        self.experts = nn.ModuleList(feed_forward() for _ in range(experts))

    def forward(self, tokens):
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        answers = torch.stack([expert(tokens) for expert in self.experts])
        return self.shared(tokens) + gate[:, None] * answers[choice, torch.arange(len(tokens))]


class ExpertParallelLayer(nn.Module):
    """This rank's expert, and copies of the router and the shared expert."""

    def __init__(self, whole, rank):
        super().__init__()
        self.router, self.shared, self.expert = copy.deepcopy((whole.router, whole.shared, whole.experts[rank]))

    def forward(self, tokens):
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        counts = (choice[:, None] == torch.arange(self.router.out_features)).sum(0)
        send, recv = counts.tolist(), sw.comm.all_to_all(counts).wait().tolist()
        outbound = sw.comm.all_to_all(tokens[order], send, recv)
        shared = self.shared(tokens)
        answers = sw.comm.all_to_all(self.expert(outbound.wait()), recv, send).wait()
        return shared + gate[:, None] * answers[order.argsort()]


def compare(compiled):
    """This rank's number of tokens, and its largest errors in the output and in any gradient."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    whole = OneDeviceLayer(ranks).double()
    batches = [torch.randn(5 + 14 * each, WIDTH, dtype=torch.float64, requires_grad=True) for each in range(ranks)]
    layer, tokens = ExpertParallelLayer(whole, rank), batches[rank].detach().requires_grad_()

    output = (torch.compile(layer, fullgraph=True) if compiled else layer)(tokens)
    output.square().sum().backward()
    # Every rank has a copy of these, and each copy has seen only its own rank's tokens.
    copies = [*layer.router.parameters(), *layer.shared.parameters()]
    sums = [sw.comm.all_reduce(parameter.grad) for parameter in copies]
    for parameter, total in zip(copies, sums, strict=True):
        parameter.grad = total.wait()

    expected = whole(torch.cat(batches))
    expected.square().sum().backward()
    own_rows = expected.split([len(batch) for batch in batches])[rank]
    originals = [batches[rank], *nn.ModuleList([whole.router, whole.shared, whole.experts[rank]]).parameters()]
    errors = [(a.grad - b.grad).abs().max() for a, b in zip([tokens, *layer.parameters()], originals, strict=True)]
    return len(tokens), (output - own_rows).abs().max().item(), torch.stack(errors).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--compile", action="store_true", help="run the layer under torch.compile(fullgraph=True)")
    options = parser.parse_args()
    for rank, (tokens, value, gradient) in enumerate(sw.spawn(compare, options.ranks, options.compile)):
        print(f"rank {rank}: {tokens} tokens; largest error {value:.1e} in the output, {gradient:.1e} in a gradient")
        if not (value < 1e-10 and gradient < 1e-10):
            raise SystemExit("The layer does not match one device.")
    print("The layer matches one device.")


if __name__ == "__main__":
    main()
