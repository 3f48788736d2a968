import gc
import pickle
import weakref

import torch

from shardwise.tensor import applied_gradients, replicas
from shardwise.tensor.facts import Region, all_facts, ensure_facts, find_facts
from shardwise.tensor.place import agreed_until_written, is_agreed, mark_agreed
from shardwise.tensor.regions import mark_region, region_of


def test_facts_go_with_their_tensor():
    alone, in_a_cycle = torch.ones(2), torch.ones(2)
    in_a_cycle.itself = in_a_cycle
    records = [ensure_facts(alone), ensure_facts(in_a_cycle)]
    assert find_facts(alone) is ensure_facts(alone) is records[0]
    assert find_facts(pickle.loads(pickle.dumps(alone))) is None
    del alone, in_a_cycle
    gc.collect()
    assert not any(facts in records for _, facts in all_facts())
    assert not any(map(find_facts, [torch.ones(2) for _ in range(1000)]))  # Some reuse the ids.


def test_reading_facts_leaves_no_weak_reference():
    tensor = torch.ones(2)
    assert not is_agreed(tensor)
    assert not replicas.mark_synced([tensor])
    assert not applied_gradients.is_spent(tensor)
    assert region_of(tensor) is None
    assert not weakref.getweakrefs(tensor)


def test_one_fact_implies_no_other():
    tensor = torch.ones(2)
    mark_agreed(tensor)
    assert not replicas.is_tracked(tensor) and not replicas.mark_synced([tensor])
    assert region_of(tensor) is None
    applied_gradients.note_applied([tensor])
    assert applied_gradients.is_spent(tensor)
    applied_gradients.note_applied([tensor])
    assert not applied_gradients.is_spent(tensor)

    tensor.add_(1)
    watched = replicas.Replicas({"weight": tensor}, set())
    assert watched.touched() == [] and is_agreed(tensor)
    agreed_until_written(tensor)
    tensor.add_(1)
    assert watched.touched() == ["weight"] and not is_agreed(tensor)


def test_a_sparse_gradient_has_the_region_of_its_parameter():
    region = Region((4, 2), (2, 0), (2, 2))
    weight = mark_region(torch.nn.Parameter(torch.ones(2, 2)), region)
    weight.grad = torch.ones(2, 2).to_sparse()
    assert region_of(weight.grad) == region
    assert region_of(weight.grad.clone()) is None
