"""What `_torch/autograd.py` and `_torch/subclass.py` take torch's private names to do."""

import weakref

import torch

from shardwise._torch.autograd import stamp_of, take_saved_tensors
from shardwise._torch.subclass import become


def test_a_stamp_changes_with_writes_and_with_new_contents():
    tensor = torch.ones(2)
    stamps = [stamp_of(tensor), stamp_of(tensor), stamp_of(tensor.add_(1))]
    become(tensor, torch.ones(3))
    assert stamps[0] == stamps[1] != stamps[2] and stamp_of(tensor)[0] != stamps[2][0]


def test_a_tensor_keeps_its_identity_and_hooks_when_it_becomes_another():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.register_hook(lambda grad: grad * 3)
    earlier = weight * 2
    become(weight, torch.full((2,), 5.0))
    weight.square().sum().backward()
    assert type(weight) is torch.nn.Parameter and weight.grad.tolist() == [30, 30] and earlier.tolist() == [2, 2]


def test_saved_tensors_can_be_freed_inside_backward_unless_the_graph_is_retained():
    alive = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            storage = weakref.ref(take_saved_tensors(ctx).pop().untyped_storage())
            alive.append(storage() is not None)
            return grad

    result = Function.apply(torch.ones((), requires_grad=True))
    result.backward(retain_graph=True)
    result.backward()
    assert alive == [True, False]
