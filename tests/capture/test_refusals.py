import copy
import inspect
import random

import pytest
import torch
from plans import FREE_LINKS
from torch import nn
from toys import batch, mlp, regression_step, simulated

import shardwise as sw

SEEN = set()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda loss, _: loss.detach().numpy(), "needs a tensor's memory"),
        (lambda loss, _: loss.reshape(1).unique(), "depends on the data"),
        (lambda loss, _: loss.reshape(1).nonzero()[0], "depends on the data"),
        (lambda loss, _: copy.deepcopy(loss.detach()), "Use clone"),
        (lambda loss, _: loss.reshape(2), "raised RuntimeError"),
        (lambda loss, _: torch.rand(1, generator=torch.Generator()), "generator="),
        (lambda loss, _: sw.comm.all_reduce(loss).wait(), "written for one device"),
    ],
)
def test_a_refusal_names_the_line_and_changes_nothing(action, message):
    error = refused(action, message)
    line = action.__code__.co_firstlineno
    assert f"{__file__}:{line}: {inspect.getsource(action).strip()}" in str(error)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda loss, _: SEEN.add(1), "changes a Python set"),
        (lambda loss, _: random.random(), "random numbers"),
        (lambda loss, _: torch.manual_seed(1), "Seed before"),
        (lambda _, optimizer: optimizer.param_groups.append({}), "changes the groups"),
    ],
)
def test_side_effects_that_cannot_be_repeated_are_refused(action, message):
    assert __file__ in str(refused(action, message))
    SEEN.clear()


def refused(action, message):
    def step(model, optimizer, x):
        model.eval()
        return action(regression_step(model, optimizer, x), optimizer)

    model = mlp()
    optimizer, parameters = torch.optim.Adam(model.parameters()), list(model.parameters())
    before, generator = sw.gather(model), torch.get_rng_state()
    with pytest.raises(sw.CaptureError, match=message) as caught:
        simulated(step)(model, optimizer, batch(0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for held in (model.parameters(), optimizer.param_groups[0]["params"]):
        assert all(now is then and now.grad is None for now, then in zip(held, parameters, strict=True))
    assert model.training and not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3
    assert torch.equal(torch.get_rng_state(), generator)
    regression_step(model, optimizer, batch(0))
    return caught.value


def test_overlapping_arguments_are_refused_only_if_one_is_written():
    x = batch(0)
    assert simulated(lambda a, b: a + b)(x[:4], x[2:6]).shape == (4, 6)
    step = simulated(lambda a, b: a.add_(1) + b)
    torch.testing.assert_close(step(*[x.clone()] * 2), 2 * x + 2)
    with pytest.raises(sw.CaptureError, match="share memory"):
        step(x[:4], x[2:6])
    assert torch.equal(x, batch(0))


def test_backward_into_a_result_is_an_error_and_not_a_missing_gradient():
    output = simulated(lambda model, x: model(x))(mlp(), batch(0))
    with pytest.raises(sw.Error, match=r"loss\.backward\(\) inside"):
        (output.sum() + torch.ones((), requires_grad=True)).backward()


@pytest.mark.parametrize(
    ("argument", "message"), [(nn.LazyLinear(2), "lazy module"), (torch.eye(2).to_sparse(), "sparse")]
)
def test_tensors_with_no_dense_shape_are_refused(argument, message):
    with pytest.raises(sw.CaptureError, match=message):
        simulated(lambda x: None)(argument)


def test_meta_data_can_be_planned_but_not_run():
    step, x = sw.compile(lambda x: x * 2, backend="eager", hardware=FREE_LINKS), batch(0).to("meta")
    assert step.plan(x).layouts == {"x": "R"}
    with pytest.raises(sw.CaptureError, match="meta device"):
        step(x)


def test_a_mesh_larger_than_the_job_is_explained():
    with pytest.raises(sw.PlanError, match=r"4 ranks, but this job has 1.*torchrun"):
        sw.compile(lambda x: x, 4)(batch(0))
