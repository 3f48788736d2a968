"""Judging one entry of PyTorch's OpInfo database against eager."""

import copy
import functools
import itertools
import random
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

FREE_LINKS = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e18, link_latency=0)
SLOW_LINKS = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e3, link_latency=0)
VERDICTS = ("right", "refused", "crashed", "wrong", "skipped")  # An entry gets the worst verdict of its runs.
RELATIVE_TOLERANCE = 1e-4  # Of each element; and a tenth of this, of the tensor's largest.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class Result(NamedTuple):
    name: str
    verdict: str
    runs: int
    has_gradients: bool
    has_rules: bool  # No run had a fallback.
    stays_split: bool
    detail: str


COUNTED = "runs", "has_gradients", "has_rules", "stays_split"


class Wrong(Exception):
    pass


@functools.cache
def entries():
    return {op.full_name: op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu")}


def judge(name, sample_count):
    """Run the entry's largest sample, and a seeded choice of the others."""
    if name.startswith("jiterator"):
        return Result(name, "skipped", 0, False, False, False, "eager runs it only on a GPU")
    with warnings.catch_warnings(), _unseeded():
        warnings.simplefilter("ignore")
        cases = cases_of(entries()[name], sample_count)
        verdict, detail, runs, fallbacks = "right", "", 0, set()
        for case in cases:
            for ranks, dim in case.splits():
                runs += 1
                try:
                    fallbacks.update(case.compare(ranks, dim).fallbacks)
                except Exception as error:
                    found = verdict_of(error)
                    if VERDICTS.index(found) > VERDICTS.index(verdict):
                        verdict, detail = found, f"{case} split on {dim} over {ranks}: {type(error).__name__}: {error}"
                    break
        try:
            stays_split = verdict == "right" and cases[0].stays_split()
        except Exception as error:
            stays_split, verdict, detail = False, verdict_of(error), f"{cases[0]} left split: {error!r}"
    detail = detail or " ".join(sorted(fallbacks))
    has_gradients = any(case.cotangents for case in cases)
    return Result(name, verdict, runs, has_gradients, verdict == "right" and not fallbacks, stays_split, detail)


def judge_descent(name, sample_count):
    """On each rank of a job of two, for an entry that no graph can hold. Gives how many runs had a split tensor."""
    with warnings.catch_warnings(), _unseeded():
        warnings.simplefilter("ignore")
        cases = cases_of(entries()[name], sample_count)
        return sum(case.compare_by_descent(dim) for case in cases for dim in range(len(case.shape)) or [None])


def _unseeded():
    """Random entries seed inside the operator, which one graph may not. They are seeded outside instead."""
    return mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))


def verdict_of(error):
    if isinstance(error, sw.CaptureError):
        return "refused"
    return "wrong" if isinstance(error, (Wrong, sw.MismatchError)) else "crashed"


def cases_of(op, count):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    largest = max(samples, key=_size)
    others = [sample for sample in samples if sample is not largest]
    random.Random(op.full_name).shuffle(others)
    return [Case(op, sample) for sample in [largest, *others][:count]]


def _size(sample):
    tensors = [leaf for leaf in pytree.tree_leaves((sample.input, sample.args)) if torch.is_tensor(leaf)]
    return (
        (sum(size > 1 for size in tensors[0].shape) * bool(tensors[0].numel()), tensors[0].numel())
        if tensors
        else (0, 0)
    )


class Case:
    """One sample. Its first tensor is a module's state, so that the simulator fills its padding with NaN."""

    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda leaf: isinstance(leaf, torch.Size)
        )
        self.first = next((index for index, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)), None)
        self.shape = () if self.first is None else self.leaves[self.first].shape
        self.cotangents = []
        before = torch.get_rng_state()
        outputs = self.step()(*self.arguments())[0]
        self.is_random = not torch.equal(before, torch.get_rng_state())
        self.cotangents = [torch.randn(o.shape, dtype=o.dtype) for o in _differentiable(sample, outputs)]
        self.expected = self.outcome(self.step())

    def __str__(self):
        return " ".join(self.sample.summary().split())

    def splits(self):
        """Each dimension, over the fewest ranks that divide it and the fewest that do not."""
        if not self.shape:
            yield 2, None
        for dim, size in enumerate(self.shape):
            if size > 1:
                yield next(ranks for ranks in itertools.count(2) if size % ranks == 0), dim
            yield next((ranks for ranks in range(2, 8) if size % ranks), 2), dim

    def arguments(self):
        state, leaves = torch.nn.Module(), [_copy(leaf) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        if self.first is not None:
            tensor, leaves[self.first] = leaves[self.first], None
            state.first = torch.nn.Parameter(tensor, tensor.requires_grad)
        return state, leaves, self.cotangents

    def step(self):
        return functools.partial(_step, self.op.op, self.structure, self.first, self.sample.output_process_fn_grad)

    def outcome(self, step):
        state, leaves, cotangents = self.arguments()
        torch.manual_seed(0)
        outputs, gradients = step(state, leaves, cotangents)
        return {"outputs": outputs, "gradients": gradients, "arguments": [*state.parameters(), *leaves]}

    def compiled(self, ranks, dim, backend="simulator", fullgraph=True, **options):
        pins = {} if dim is None else {"state.first": f"S{dim}"}
        call = self.step()

        def step(state, leaves, cotangents):
            return call(state, leaves, cotangents)

        return sw.compile(step, sw.Mesh(ranks), backend=backend, pins=pins, fullgraph=fullgraph, **options)

    def compare(self, ranks, dim):
        step = self.compiled(ranks, dim, hardware=FREE_LINKS)
        found = self.outcome(step)
        if self.is_random:  # Eager is given our numbers; and they are the same on one rank.
            step.check(*self.arguments())
            self.expected = self.outcome(self.compiled(1, None, hardware=FREE_LINKS))
        self.assert_close_to_eager(found)
        plan = step.plan(*self.arguments())
        assert dim is None or 0 in self.shape or plan.layouts["state.first"] == f"S{dim}"
        return plan

    def compare_by_descent(self, dim):
        """On each rank of a job of two. Gives whether the first tensor was split."""
        if self.first is not None and self.leaves[self.first].layout != torch.strided:
            dim = None
        step, arguments = self.compiled(2, dim, "eager", fullgraph=False, hardware=FREE_LINKS), self.arguments()
        torch.manual_seed(0)
        outputs, gradients = step(*arguments)
        found = {"outputs": outputs, "gradients": gradients, "arguments": [*arguments[0].parameters(), *arguments[1]]}
        if not self.is_random or sw.stats(step).eager:  # One graph has other random numbers than eager.
            self.assert_close_to_eager(pytree.tree_map_only(ShardedTensor, sw.gather, found))
        return type(arguments[0].first) is ShardedTensor

    def assert_close_to_eager(self, found):
        try:
            self.assert_same(found, self.expected)
        except Wrong as error:
            try:  # Eager's own rounding may be the larger error.
                self.assert_same(found, self.in_double_precision())
            except Exception:
                raise error from None

    def in_double_precision(self):
        def converted(tree, before, after):
            return pytree.tree_map_only(torch.Tensor, lambda t: _copy(t, after if t.dtype == before else None), tree)

        state, *others = self.arguments()
        outputs, gradients = self.step()(state.double(), *converted(others, torch.float32, torch.float64))
        return self.expected | converted({"outputs": outputs, "gradients": gradients}, torch.float64, torch.float32)

    def assert_same(self, found, expected):
        (found, structure), (expected, expected_structure) = map(pytree.tree_flatten_with_path, (found, expected))
        if structure != expected_structure:
            raise Wrong(f"the results are {structure}, not {expected_structure}")
        for (path, ours), (_, theirs) in zip(found, expected, strict=True):
            try:
                if not torch.is_tensor(theirs):
                    assert ours is theirs or ours == theirs, f"{ours} is not {theirs}"
                elif path[0].key == "outputs" and self.op.name in UNINITIALISED:
                    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "another shape or dtype"
                else:
                    _assert_close(ours.detach(), theirs.detach())
            except AssertionError as error:
                raise Wrong(f"{pytree.keystr(path)}: {' '.join(str(error).split())}") from None

    def stays_split(self):
        """Whether, split on some dimension, the forward runs rightly without a fallback, a gather or an all-to-all."""
        for dim in (dim for dim, size in enumerate(self.shape) if size > 1 and 0 not in self.shape):
            step = self.compiled(2, dim, "eager", hardware=SLOW_LINKS, outputs="dtensor")
            state, leaves, _ = self.arguments()
            plan = step.plan(state, leaves, [])
            # The exchange of checksums and failed checks comes from no line of the step.
            moves = [c for c in plan.collectives if c.kind in ("all_gather", "all_to_all") and c.source]
            if not moves and not plan.fallbacks:
                if self.op.name not in UNINITIALISED:
                    step.check(state, leaves, [])
                return True
        return False


def _step(function, structure, first, process, state, leaves, cotangents):
    leaves = [state.first if index == first else leaf for index, leaf in enumerate(leaves)]
    input, args, kwargs = pytree.tree_unflatten(leaves, structure)
    outputs = function(input, *args, **kwargs)
    if not cotangents:
        return outputs, []
    sources = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    roots = [leaf for leaf in pytree.tree_leaves(process(outputs)) if torch.is_tensor(leaf) and leaf.requires_grad]
    gradients = torch.autograd.grad(roots, sources, cotangents, allow_unused=True)
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs), gradients


def _differentiable(sample, outputs):
    if not any(
        torch.is_tensor(leaf) and leaf.requires_grad for leaf in pytree.tree_leaves((sample.input, sample.args))
    ):
        return []
    leaves = pytree.tree_leaves(sample.output_process_fn_grad(outputs))
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]


def _copy(tensor, dtype=None):
    """A copy that lies in its memory as the original does, which as_strided can see."""
    duplicate = copy.deepcopy(tensor.detach()) if tensor.layout == torch.strided else tensor.detach()
    return duplicate.to(dtype or tensor.dtype).requires_grad_(tensor.requires_grad)


def _assert_close(ours, theirs):
    inexact = theirs.numel() and (theirs.is_floating_point() or theirs.is_complex())
    if not inexact:
        return torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    wide = theirs.to_dense().to(torch.complex128 if theirs.is_complex() else torch.float64)
    rtol = max(RELATIVE_TOLERANCE, 2 * torch.finfo(theirs.dtype).eps)
    atol = rtol / 10 * max(float(wide.abs().nan_to_num(0, 0, 0).max()), 1)
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
