"""Exporting with variable sizes: the further calls that other sizes need, and the sizes that a variant accepts."""

import copy
import itertools
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from shardwise.comm.job import job_size
from shardwise.compiler.options import Options
from shardwise.errors import CaptureError
from shardwise.frontend.call import Call
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.reasons import condition_text
from shardwise.frontend.stats import Stats
from shardwise.io.package.examples import Example
from shardwise.io.package.explore import Explored
from shardwise.io.package.masks import SelectionRewriter
from shardwise.ir.layout.conditions import Condition, distinct
from shardwise.ir.layout.sizes import Size, Sizes, applied, at
from shardwise.runtime.arguments.parts import Part, count_as_equal
from shardwise.runtime.traces import Traces

MOST_FURTHER_CALLS = 15
_EACH_SIZE_UP_TO = 32  # Beyond this, each size that is tried is a quarter larger than the last.
_LARGEST_TRIED = 2**16  # For a variable that has no bound.


def for_other_sizes(
    function: Callable[..., Any], options: Options, examples: list[Example], most: int
) -> list[Example]:
    """Return further examples, at most `most`, for the sizes that the traces of the given ones do not serve.

    A trace holds only while every variable size is at least 2, and every branch on a size goes the same way. So each
    variable is swept, down to 1 and up to its bound, until the function itself fails. From the sizes of each new trace,
    the variables are swept again.
    """
    traces = Traces(function, Stats(), dynamic=options.variables, in_package=SelectionRewriter)
    count_rows = partial(count_as_equal, ranks=options.ranks(job_size()))

    def find(example: Example) -> Call:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sw.compile has traced")
            before = logging.root.manager.disable
            logging.disable(logging.ERROR)  # Torch logs each size at which the function fails.
            try:
                return traces.find(example.args, example.kwargs, count_rows, nullcontext)
            finally:
                logging.disable(before)

    calls = list(map(find, examples))
    known = {call.trace for call in calls}
    further: list[Example] = []
    for example, call in zip(examples, calls, strict=True):
        starts = [{name: symbol.seen for name, symbol in call.trace.graph.symbols().items()}]
        for start in starts:  # The list grows during this loop.
            for sweep in _sweeps(start, call.signature.bounds):
                for sizes in sweep:
                    try:
                        resized = _resize(example, call, sizes)
                        trace = find(resized).trace
                    except (CaptureError, ValueError):
                        break
                    if trace in known:
                        continue
                    if len(further) == min(most, MOST_FURTHER_CALLS):
                        message = f"the package holds {len(further)} programs for other sizes, and refuses the rest"
                        warnings.warn(f"{message}, such as {sizes}. Make fewer sizes variable.", stacklevel=5)
                        return further
                    known.add(trace)
                    further.append(resized)
                    starts.append(sizes)
    return further


def variables_to_json(found: Explored, assumed: Sequence[Condition]) -> dict[str, Any]:
    """Return a variant's variable sizes and ints, and the conditions on them. It is empty if all are fixed.

    `assumed` are the conditions that lowering and the native code have added to those of the trace.
    """
    signature = found.signature
    variables: dict[str, Any] = {}
    for path, name in found.data["tensors"].items():
        if pattern := signature.patterns.get(name):
            variables[path] = pattern.shape
    for path, value in found.example.leaves.values.items():
        if type(value) is int and path in signature.call.numbers:
            variables[path] = ()
    if not variables:
        return {}
    conditions = distinct([*_range_conditions(signature), *found.trace.graph.conditions, *assumed])
    return {"variables": variables, "conditions": [[c.test, condition_text(c, signature)] for c in conditions]}


def _range_conditions(signature: Signature) -> Iterator[Condition]:
    """Yield the conditions that each variable size is at least 2, and at most its bound."""
    for name, symbol in signature.symbols().items():
        yield Condition(applied("<=", 2, Size.of(symbol)))
        if name in signature.bounds:
            yield Condition(applied("<=", Size.of(symbol), signature.bounds[name]), "dynamic=")


def _sweeps(start: dict[str, int], bounds: Mapping[str, int]) -> Iterator[list[dict[str, int]]]:
    """Yield two series of sizes for each variable: in one it falls from its value in `start`, in the other it rises."""
    for name, size in start.items():
        bound = bounds.get(name, _LARGEST_TRIED)
        growing = (int(_EACH_SIZE_UP_TO * 1.25**power) for power in itertools.count(1))
        large = itertools.takewhile(partial(operator.gt, bound), growing)  # Those below the bound.
        values = sorted({*range(1, _EACH_SIZE_UP_TO + 1), *large, bound - 1, bound})
        yield [start | {name: value} for value in reversed(values) if 0 < value < size]
        yield [start | {name: value} for value in values if size < value <= bound]


def _resize(example: Example, call: Call, sizes: Sizes) -> Example:
    """Return the example with other variable sizes. Only shapes count in an export, so the tensors are left empty."""
    inputs = zip(call.trace.inputs, call.trace.graph.inputs, call.inputs(), strict=True)
    shapes = {id(x): at(value.shape, sizes) for input, value, x in inputs if input.name in call.signature.patterns}

    def resize(value: Any) -> Any:
        if (shape := shapes.get(id(value))) is None:
            return value
        tensor = torch.empty(shape, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad)
        if not getattr(value, "is_leaf", True):
            tensor = tensor.clone()  # Then it has an autograd history, as the original has.
        if type(value) is not Part:
            return tensor
        part = copy.copy(value)
        part.tensor = part.unpadded = tensor
        part.is_all_rows = True
        return part

    return example.map_arguments(resize)
