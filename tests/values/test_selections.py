"""`x[mask]` and `nonzero`, which a call runs as Python and a package computes on all rows."""

import pytest
import torch
import torch.nn.functional as F
from package.interpreted import program_for
from torch.testing import assert_close

import shardwise as sw


def assigned(x, w, labels, mask):
    y = x.clone()
    y[mask] = y[mask].exp() * w[0]
    y[mask] += 1
    return y.sum()


def by_places(x, w, labels, mask):
    rows, columns = mask.nonzero(as_tuple=True)
    return (
        x[rows, columns].square().sum() + x.flatten(0, 1)[torch.where(mask.flatten())[0]].sum() + mask.nonzero().sum()
    )


def per_row(x, w, labels, mask):
    logits = F.linear(F.layer_norm(x[mask], (5,)), w).log_softmax(-1)
    return -logits.gather(1, labels[mask].unsqueeze(1)).squeeze(1).sum()


USES = {
    "a masked loss": lambda x, w, labels, mask: F.cross_entropy(x[labels != -100] @ w.T, labels[labels != -100]),
    "a weighted loss": lambda x, w, labels, mask: F.cross_entropy(
        x[mask].view(-1, 5), labels[mask].view(-1), w[0].detach().abs(), label_smoothing=0.1
    ),
    "other losses": lambda x, w, labels, mask: (
        F.mse_loss(x[mask], x[mask].sin()) + F.binary_cross_entropy_with_logits(x[mask][:, 0], labels[mask] / 5)
    ),
    "weights": lambda x, w, labels, mask: F.mse_loss(x[mask], x[mask].sin(), weight=x[mask].detach().exp()),
    "means and sums": lambda x, w, labels, mask: (x[mask] * w[0]).mean(0).sum() + x[mask].mean(1).sum(),
    "where it is defined": lambda x, w, labels, mask: (x[x > 0].log() * w[0, 0]).sum() + x[x > 0].sqrt().norm(),
    "moments": lambda x, w, labels, mask: (x[mask] - x[mask].mean()).square().sum() + x[mask].logsumexp(0).exp().sum(),
    "masked_select": lambda x, w, labels, mask: x.masked_select(mask[..., None]).sum() * w.sum(),
    "accuracy": lambda x, w, labels, mask: (x[mask].argmax(-1) == labels[mask]).float().sum() * x[mask].sum(),
    "its length": lambda x, w, labels, mask: x[mask].sum() / (len(x[mask]) + x[mask].numel() + x[mask].size(0) + 1),
    "a product": lambda x, w, labels, mask: x[..., 0][mask] @ x[..., 1][mask],
    "products over the rows": lambda x, w, labels, mask: (
        (x[mask].T @ x[mask] * w).sum() + torch.einsum("ni,ij,nj->n", x[mask], w, x[mask]).sum()
    ),
    "joined": lambda x, w, labels, mask: torch.cat([x[mask], w, x[labels > 2]]).square().mean(),
    "counted by label": lambda x, w, labels, mask: w.index_add(0, labels[mask], x[mask]).square().sum(),
    "twice": lambda x, w, labels, mask: x[mask][labels[mask] > 1].sum(),
    "assigned": assigned,
    "by places": by_places,
    "for each row": per_row,
}


def data(seed, share):
    generator = torch.Generator().manual_seed(seed)
    x, w = torch.randn(3, 4, 5, generator=generator), torch.randn(5, 5, generator=generator)
    mask = torch.rand(3, 4, generator=generator) < share
    labels = torch.randint(5, (3, 4), generator=generator).masked_fill(~mask, -100)
    return x, w, labels, mask


def with_gradients(use):
    def step(x, w, labels, mask):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        return (loss := use(x, w, labels, mask)).detach(), torch.autograd.grad(loss, (x, w), materialize_grads=True)

    return step


@pytest.mark.parametrize("name", USES)
def test_values_and_gradients_whatever_the_other_rows_hold(ranks, name):
    def run():
        function = with_gradients(USES[name])
        program = program_for(function, data(0, 0.5), pins={"x": "S1"})
        step = sw.compile(function, backend="eager")
        with pytest.warns(UserWarning, match="depends on the data"):
            for seed, share in enumerate((0.5, 1, 0.2, 0)):
                x, w, labels, mask = data(seed, share)
                x[~mask] = torch.nan
                for compiled in (program, step):
                    assert_close(compiled(x, w, labels, mask), function(x, w, labels, mask), equal_nan=True)
        assert program.plan.layouts["x"] == "S1"

    ranks(2, run)


def test_extremes_and_spread_with_variable_sizes():
    def step(x):
        kept = x[x > 0]
        return kept.max(), kept.amin(), kept.std(), kept.var(correction=0), kept.long().max(), (kept > 1).any()

    program = program_for(step, torch.randn(4, 5), dynamic={"x": {0: 8}})
    for rows in (4, 7):
        assert_close(program(x := torch.randn(rows, 5) * 3), step(x))
    with pytest.raises(RuntimeError, match="no elements"):
        program(-torch.ones(3, 5))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 2).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[x > 0].sort().values.sum(),
        lambda x: x[x > 0].cumsum(0).sum(),
        lambda x: x[x > 0].softmax(0).max(),
        lambda x: x[x > 0][0],
        lambda x: (x[x > 0][:, None] @ x[x > 0][:, None].T).sum(),
        lambda x: x[x > 0].argmax(),
        lambda x: (x[x > 0] + torch.ones(2)).sum(),
        lambda x: (x[x > 0] + x[x < 0]).sum(),
        lambda x: x[x > 0].view(-1, 2).sum(0),
        lambda x: Doubled.apply(x.requires_grad_()[x > 0]).backward(),
        lambda x: x.unique().sum(),
    ],
)
def test_a_package_refuses_other_uses(use):
    with pytest.raises(sw.CaptureError, match="depends on the data"):
        program_for(use, torch.tensor([1.0, -1, 2, -2]))
