import pytest
import torch
import torch.nn.functional as F
from plans import is_split
from toys import simulated

import shardwise as sw

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "channel dropout": lambda x: F.dropout1d(x, 0.3),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "rand": torch.rand_like,
    "rand in bfloat16": lambda x: torch.rand(x.shape, dtype=torch.bfloat16) * x,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 9, x.shape) * x,
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, x * 2),
    "log normal": lambda x: x.clone().log_normal_(0, 0.5),
    "exponential": lambda x: x.clone().exponential_(2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x / 4),
    "multinomial": lambda x: torch.multinomial(x.cumsum(1), x.shape[1], True),
    "multinomial without replacement": lambda x: torch.multinomial(x.cumsum(1), 3),
    "randperm": lambda x: x * torch.randperm(x.numel()).reshape(x.shape),
    "distribution": lambda x: torch.distributions.Normal(x, x).rsample(),
}


def drawn(function, x, mesh, pin, calls=1):
    step = simulated(lambda x: function(x) + 0, mesh, pins={"x": pin})
    assert mesh == 1 or is_split(step.plan(x))
    torch.manual_seed(5)
    return [step(x) for _ in range(calls)]


def test_dropout_has_one_mask_on_every_mesh_and_a_new_one_at_each_call():
    x = torch.ones(8, 8)
    first, second = expected = drawn(F.dropout, x, 1, "R", calls=2)
    assert not torch.equal(first, second) and set(first.flatten().tolist()) == {0, 2}
    for mesh, pin in [(2, "S0"), (2, "S1"), (3, "S1"), (4, "S0"), (4, "S1"), (sw.Mesh(2, 2), "S1,S0")]:
        assert all(map(torch.equal, drawn(F.dropout, x, mesh, pin, calls=2), expected))


@pytest.mark.parametrize("name", DRAWS)
def test_numbers_have_eagers_distribution_on_any_mesh(name):
    x = torch.ones(2000, 10)
    (ours,), (split,) = drawn(DRAWS[name], x, 1, "R"), drawn(DRAWS[name], x, 3, "S0")
    torch.testing.assert_close(split, ours)
    theirs = DRAWS[name](x)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    # The largest gap between the two distribution functions, apart from rounding of the values.
    ours, theirs = (numbers.double().flatten().sort().values for numbers in (ours, theirs))
    gaps = torch.searchsorted(ours, theirs + 1e-5) - torch.searchsorted(theirs, theirs + 1e-5)
    assert gaps.abs().max() / len(ours) < (0.05 if name == "channel dropout" else 0.03)


@pytest.mark.parametrize("name", ["rrelu", "uniform", "multinomial", "distribution"])
def test_a_check_gives_eager_our_numbers(name):
    assert is_split(simulated(lambda x: DRAWS[name](x) + 0, pins={"x": "S0"}).check(torch.ones(5, 4)).plan)


def test_operators_calls_and_neighbours_are_uncorrelated():
    step = simulated(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), pins={"x": "S0"})
    torch.manual_seed(0)
    numbers = torch.cat([step(torch.ones(200, 200)) for _ in range(2)])
    shifted = torch.cat([numbers, numbers.roll(1, 1), numbers.roll(1, 2)]).flatten(1)
    assert (shifted.corrcoef() - torch.eye(12)).abs().max() < 0.025  # Five standard deviations.


def test_a_draw_with_no_such_form_is_refused():
    with pytest.raises(sw.CaptureError, match=r"poisson.*Draw outside"):
        simulated(lambda x: torch.poisson(x))(torch.ones(4))
