"""Judging one OpInfo entry with its tensors' sizes as symbols: at a sample's own sizes, and then at others."""

import functools
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from conformance import opinfo
from torch.testing._internal.common_methods_invocations import SampleInput
from torch.utils import _pytree as pytree

import shardwise as sw


class Result(NamedTuple):
    name: str
    verdict: str
    is_variable: bool  # Some size of the first input stayed a symbol.
    reuses: int  # Calls at other sizes that needed no trace.
    detail: str


COUNTED = "is_variable", "reuses"


def judge(name, sample_count):
    if name.startswith("jiterator"):
        return Result(name, "skipped", False, 0, "eager runs it only on a GPU")
    unseeded = mock.patch.object(opinfo.database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with warnings.catch_warnings(), unseeded:
        warnings.simplefilter("ignore")
        is_variable, reuses, detail = False, 0, ""
        for case in opinfo.cases_of(opinfo.entries()[name], sample_count):
            step = _compiled(case)
            for each in [case, *_at_other_sizes(case)]:
                traces = sw.stats(step).traces
                try:
                    plan = _compare(step, each)
                except Exception as error:
                    return Result(name, opinfo.verdict_of(error), False, 0, f"{each}: {type(error).__name__}: {error}")
                is_variable |= "s" in plan._types.get("first", "").partition("[")[2]
                reuses += sw.stats(step).traces == traces
            detail = detail or " ".join(sw.stats(step).reasons[:1])
    return Result(name, "right", is_variable, reuses, detail)


def _compiled(case):
    call, dims = case.step(), [dim for dim, size in enumerate(case.shape) if size > 1]

    def step(first, leaves, cotangents):
        return call(_Holder(first), leaves, cotangents)

    pins = {"first": f"S{dims[0]}"} if dims else {}
    return sw.compile(
        step, sw.Mesh(3), backend="simulator", hardware=opinfo.FREE_LINKS, pins=pins, dynamic=True, fullgraph=True
    )


class _Holder(NamedTuple):
    first: torch.Tensor


def _compare(step, case):
    def with_first_as_data(method):
        return lambda state, *others: method(getattr(state, "first", None), *others)

    found = case.outcome(with_first_as_data(step))
    if case.is_random:
        with_first_as_data(step.check)(*case.arguments())
    else:
        try:
            case.assert_close_to_eager(found)
        except opinfo.Wrong:  # Growing a matrix can leave it too ill-conditioned for float32.
            wide = _changed(case, lambda x: x.detach().double().requires_grad_(x.requires_grad) if _is_float(x) else x)
            wide.assert_same(wide.outcome(with_first_as_data(step)), wide.expected)
    return with_first_as_data(step.plan)(*case.arguments())


def _at_other_sizes(case):
    """All dimensions of one size grow together, in every tensor. Eager refuses many such calls."""
    for size in sorted({size for size in case.shape if size > 1})[:3]:
        try:
            yield _changed(case, functools.partial(_grown, size=size))
        except Exception:
            continue


def _changed(case, change):
    leaves = [change(leaf) if torch.is_tensor(leaf) else leaf for leaf in case.leaves]
    input, args, kwargs = pytree.tree_unflatten(leaves, case.structure)
    process = case.sample.output_process_fn_grad
    return opinfo.Case(case.op, SampleInput(input, args=args, kwargs=kwargs, output_process_fn_grad=process))


def _is_float(tensor):
    return tensor.dtype == torch.float32


def _grown(tensor, size):
    """The new floats are a little less than others, so that they stay in the operator's domain and make no ties."""
    if tensor.layout != torch.strided:
        return tensor
    grown = tensor.detach()
    for dim in (dim for dim in range(tensor.ndim) if tensor.shape[dim] == size):
        more = grown.narrow(dim, 0, 1)
        grown = torch.cat(
            [grown, more * (1 - torch.rand(more.shape) / 4).to(more.dtype) if more.is_floating_point() else more], dim
        )
    return grown.requires_grad_(tensor.requires_grad)
