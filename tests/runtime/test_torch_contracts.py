"""What `_torch/autograd.py` and `_torch/subclass.py` take torch's private names to do."""

import weakref

import torch
import torch.distributed._functional_collectives as functional

import shardwise as sw
from shardwise._torch.autograd import is_node_of, stamp_of, take_saved_tensors
from shardwise._torch.distributed import is_collective_node
from shardwise._torch.subclass import become
from shardwise.runtime.arguments.in_flight import collective_behind, waited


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


def test_a_node_is_known_by_its_function():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    class Other(Double):
        pass

    x = torch.ones(2, requires_grad=True)
    assert [is_node_of(y.grad_fn, Double) for y in (Double.apply(x), Other.apply(x), x * 2)] == [True, False, False]


def test_the_nodes_of_torchs_collectives_and_of_our_waits_are_recognised(ranks):
    def run():
        x, group = torch.ones(2, requires_grad=True), torch.distributed.group.WORLD
        theirs = [
            functional.all_gather_tensor_autograd(x, 0, group),
            functional.reduce_scatter_tensor_autograd(x, "sum", 0, group),
            functional.all_to_all_single_autograd(x, None, None, group),
        ]
        results = [*map(waited, theirs), sw.comm.all_reduce(x).wait(), x * 2]
        return [collective_behind(result + 1) is not None for result in results], is_collective_node((x + 1).grad_fn)

    assert ranks(2, run) == [([True, True, True, True, False], False)] * 2
