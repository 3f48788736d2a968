"""Checks what `tensor/` assumes of torch's private names and of its optimizers' hooks."""

import pytest
import torch
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._foreach_utils import _has_foreach_support

import shardwise.tensor.foreach  # noqa: F401
from shardwise._torch import ownership
from shardwise._torch.subclass import has_history, passes_gradients_to
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Mesh
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement


def test_torch_chooses_foreach_kernels_by_two_lists_of_classes():
    tensor = ShardedTensor(torch.ones(2), (4,), Placement(Mesh(2), Layout((Split(0, 1, 2, (0,)),))), 0)
    assert _has_foreach_support([tensor], tensor.device) and ShardedTensor in _foreach_supported_types


def test_a_hook_can_have_a_step_run_on_another_optimizer():
    weights = [torch.ones(1, requires_grad=True) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones(1)
    first, second = (torch.optim.SGD([weight], 1) for weight in weights)
    first.register_step_pre_hook(lambda _, args, kwargs: ((second, *args[1:]), kwargs))
    first.step()
    assert [weight.item() for weight in weights] == [1, 0]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_tensors_on_a_storage_are_counted_and_found(device):
    tensor, other = torch.nn.Parameter(torch.ones(4, device=device)), torch.ones(4, device=device)
    assert ownership.storage_users(tensor) == 1 and ownership.tensors_on_storages([[tensor]]) == []
    aliases = [tensor.data, tensor[1:]]
    assert ownership.storage_users(tensor) == 3 and ownership.storage_id(other) != ownership.storage_id(tensor)
    assert set(map(id, ownership.tensors_on_storages([[tensor]]))) == set(map(id, [tensor, *aliases]))
    assert ownership.storage_id(torch.eye(2).to_sparse()) is None


def test_a_numpy_array_holds_a_tensor_that_nothing_else_does():
    tensor = torch.ones(4)
    alias, array = tensor.detach(), tensor.numpy()
    groups = {0: ownership.tensors_on_storages([[tensor]])}
    assert len(groups[0]) == 3 and id(alias) in map(id, groups[0])
    found = ownership.held_by_arrays(groups, {id(tensor)})
    assert found == {id(array.base)}


def test_which_views_pass_gradients_on():
    weight = torch.ones(4, requires_grad=True)
    with torch.no_grad():
        silent = weight[1:]
    views = [weight[1:], weight.chunk(2)[0], silent, weight.detach()[1:]]
    with torch.no_grad():
        weight.mul_(2)
    assert [has_history(view) for view in views] == [True, True, True, False]
    assert [passes_gradients_to(view, weight) for view in views] == [True, True, False, False]
