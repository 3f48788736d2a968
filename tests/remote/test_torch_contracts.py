"""What `_torch/ownership.py` takes torch's private names to do."""

import numpy as np
import pytest
import torch

from shardwise._torch.ownership import owns_its_memory


def as_gradient(tensor):
    leaf = torch.ones(2, requires_grad=True)
    leaf.grad = tensor
    return leaf


def saved(tensor):
    return torch.ones(2, requires_grad=True) * tensor


@pytest.mark.parametrize("hold", [torch.Tensor.detach, torch.Tensor.numpy, lambda t: t[:1], as_gradient, saved])
def test_a_tensor_owns_its_memory_until_something_else_can_reach_it(hold):
    tensor = torch.ones(2)
    assert owns_its_memory(tensor)
    holder = hold(tensor)
    assert holder is not None and not owns_its_memory(tensor)


def test_borrowed_memory_is_not_owned():
    assert not owns_its_memory(torch.from_numpy(np.ones(2)))
