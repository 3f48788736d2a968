"""A seeded slice of the conformance run. `make test-conformance` runs it all."""

import random

import pytest
from conformance import degenerate, opinfo, symbolic

from shardwise.compiler.rules.rule import RULES, Rule

pytestmark = pytest.mark.full

SLICE = 60
# Their shapes depend on data, they are sparse, they depend on memory, or torch has no fake kernel for them.
REFUSED = set(
    """argwhere as_strided as_strided.partial_views as_strided_copy as_strided_scatter cov geqrf
    histogram histogramdd linalg.lstsq linalg.lstsq.grad_oriented masked_select nn.functional.ctc_loss
    nn.functional.fractional_max_pool3d nonzero resize_ resize_as_ sparse.mm.reduce
    sparse.sampled_addmm to_sparse unique unique_consecutive combinations""".split()  # noqa: SIM905
)


def test_a_slice_is_right_or_refused_and_mostly_stays_split():
    names = random.Random(0).sample(sorted(opinfo.entries()), SLICE)
    results = [opinfo.judge(name, sample_count=1) for name in names]
    allowed = {name: ("right", "skipped", "refused" * (name in REFUSED)) for name in names}
    assert [result for result in results if result.verdict not in allowed[result.name]] == []
    assert sum(result.stays_split for result in results) > 0.7 * SLICE


# These need a tensor's own memory, or what lies around it, which a sharded tensor does not have.
NEED_MEMORY = {"as_strided.partial_views": "out of bounds for storage", "resize_as_": "needs the whole of a tensor"}


@pytest.mark.parametrize("name", sorted(REFUSED - NEED_MEMORY.keys()))
def test_what_no_graph_can_hold_is_right_by_descent(ranks, name):
    split_runs = min(ranks(2, opinfo.judge_descent, name, 3))
    assert (split_runs > 0) != name.startswith("sparse.")  # A sparse tensor stays whole.


@pytest.mark.parametrize("name", NEED_MEMORY)
def test_what_needs_a_sharded_tensors_memory_is_an_error(ranks, name):
    with pytest.raises(Exception, match=NEED_MEMORY[name]):
        ranks(2, opinfo.judge_descent, name, 3)


def test_a_slice_with_symbolic_sizes_is_right_or_refused_and_mostly_needs_no_new_trace():
    names = random.Random(1).sample(sorted(opinfo.entries().keys() - REFUSED), SLICE // 3)
    results = [symbolic.judge(name, sample_count=1) for name in names]
    assert [result for result in results if result.verdict not in ("right", "skipped")] == []
    assert sum(result.reuses > 0 for result in results) > 0.6 * len(names)


def test_a_slice_of_the_empty_and_one_element_samples_is_right():
    names = random.Random(2).sample(sorted(opinfo.entries().keys() - REFUSED), SLICE // 2)
    results = [degenerate.judge(name, sample_count=1) for name in names]
    assert [result for result in results if result.verdict not in ("right", "skipped")] == []
    assert sum(result.runs for result in results) > len(names) / 2


@pytest.mark.parametrize("rule", [Rule("abc->abc"), Rule("abc->abc", local=lambda shard, *args: 1 / 0)])
def test_the_run_notices_a_bad_rule(monkeypatch, rule):
    monkeypatch.setitem(RULES, "aten.cumsum.default", lambda *args, **kwargs: rule)
    assert opinfo.judge("cumsum", sample_count=1).verdict == ("crashed" if rule.local else "wrong")
