"""What one rank does by itself between two steps changes no bit of the training."""

import io
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ddp.twins import PINS, WIDTH, alone_in_a_job, assert_split, mlp, ours, sgd

import shardwise as sw
from shardwise.runtime.ddp import joint


def save(model):
    torch.save(model.state_dict(), io.BytesIO())


def evaluate(model):
    with torch.no_grad():
        for _ in range(3):
            model(torch.ones(2, WIDTH))


def steps_with(chore, has_barrier, is_before_backward):
    """Trains while rank 0 does the chore in every step. Gives the losses and the weights."""

    def do_chore():
        if dist.get_rank() == 0:
            chore(model)
        if has_barrier:
            dist.barrier()
            time.sleep(0.05 * dist.get_rank())  # Rank 0 goes on before the others have seen that it gave up on them.

    torch.manual_seed(dist.get_rank())
    model = ours(mlp(), pins=PINS, dynamic=False)
    optimizer, losses, forwards = sgd(model), [], []
    run = model._replica.joint.run
    model._replica.joint.run = lambda *args: forwards.append(run(*args)) or forwards[-1]
    for x in torch.randn(3, 5, WIDTH):
        if not is_before_backward:
            do_chore()
        loss = (model(x) - x).square().mean()
        if is_before_backward:
            do_chore()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert_split(model)
    assert [type(result) for result in forwards] == [torch.Tensor] * 3  # Every step ran the joint program.
    return losses, [sw.gather(parameter).tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("chore", [save, evaluate])
@pytest.mark.parametrize(("has_barrier", "is_before_backward"), [(True, False), (False, False), (False, True)])
def test_a_rank_that_saves_or_evaluates_changes_no_bit(ranks, chore, has_barrier, is_before_backward):
    def compare():
        assert steps_with(chore, has_barrier, is_before_backward) == steps_with(lambda model: None, False, False)

    ranks(3, alone_in_a_job, compare)


def test_a_rank_that_calls_alone_with_gradients_on_waits_only_once(ranks):
    def script():
        model = ours(mlp(), pins=PINS, dynamic=False)
        meetings, waited = model._replica.traffic.job.meetings, []
        finish = meetings._finish_abandoned
        meetings._finish_abandoned = lambda deadline: waited.append(deadline > 0) or finish(deadline)
        if dist.get_rank() == 0:
            with mock.patch.object(joint, "FORWARD_SECONDS", 0.05):
                for _ in range(4):
                    model(torch.ones(2, WIDTH))
            assert waited.count(True) == 1

    ranks(2, alone_in_a_job, script)
