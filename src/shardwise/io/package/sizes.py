"""Exporting with variable sizes: the further calls that small or odd sizes need, and what a variant leaves open."""

import copy
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from shardwise.io.package.masks import Selections
from shardwise.ir.layout.conditions import Condition, distinct
from shardwise.ir.layout.sizes import Size, Sizes, applied, at
from shardwise.runtime.arguments.parts import Part, count_as_equal
from shardwise.runtime.traces import Traces

MOST_FURTHER_CALLS = 15
_EACH_SIZE_UP_TO = 32  # Beyond, a quarter more at each try.
_UNBOUNDED = 2**16


def for_other_sizes(
    function: Callable[..., Any], options: Options, examples: list[Example], most: int
) -> list[Example]:
    """A trace holds only while no dimension has under 2 elements, and every branch on a size goes the same way.

    So each variable is swept, down to 1 and up to its bound, until the function itself fails.
    """
    traces = Traces(function, Stats(), dynamic=options.variables, in_package=Selections)
    count_rows = _counting(options)

    def find(example: Example) -> Call:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sw.compile has traced")
            before = logging.root.manager.disable
            logging.disable(logging.ERROR)  # Torch logs each size at which the function fails.
            try:
                return traces.find(example.args, example.kwargs, count_rows, nullcontext)
            finally:
                logging.disable(before)

    calls, further = list(map(find, examples)), list[Example]()
    known = {call.trace for call in calls}
    for example, call in zip(examples, calls, strict=True):
        symbols = call.trace.graph.symbols()
        starts = [{name: symbol.seen for name, symbol in symbols.items()}]
        for start, name in ((start, name) for start in starts for name in symbols):  # `starts` grows.
            for sweep in _sweeps(start[name], call.signature.bounds.get(name, _UNBOUNDED)):
                for sizes in (start | {name: value} for value in sweep):
                    try:
                        trace = find(other := _resized(example, call, sizes)).trace
                    except (CaptureError, ValueError):
                        break
                    if trace not in known and len(further) == min(most, MOST_FURTHER_CALLS):
                        message = f"the package holds {len(further)} programs for other sizes, and refuses the rest"
                        warnings.warn(f"{message}, such as {sizes}. Make fewer sizes variable.", stacklevel=5)
                        return further
                    if trace not in known:
                        known.add(trace)
                        further.append(other)
                        starts.append(sizes)
    return further


def variables_to_json(found: Explored, assumed: Sequence[Condition]) -> dict[str, Any]:
    """Nothing for a variant of fixed sizes and ints. `assumed` is what its program and its code assume."""
    signature, leaves = found.signature, found.example.leaves.values
    patterns = {path: signature.patterns.get(name) for path, name in found.python["tensors"].items()}
    variables: dict[str, Any] = {path: pattern.shape for path, pattern in patterns.items() if pattern}
    variables |= {path: () for path, value in leaves.items() if type(value) is int and path in signature.call.numbers}
    if not variables:
        return {}
    conditions = distinct([*_limits(signature), *found.trace.graph.conditions, *assumed])
    return {"variables": variables, "conditions": [[c.test, condition_text(c, signature)] for c in conditions]}


def _limits(signature: Signature) -> Iterator[Condition]:
    for name, symbol in signature.symbols().items():
        yield Condition(applied("<=", 2, Size.of(symbol)))
        if name in signature.bounds:
            yield Condition(applied("<=", Size.of(symbol), signature.bounds[name]), "dynamic=")


def _counting(options: Options) -> Callable[[dict[str, Part]], None]:
    return partial(count_as_equal, ranks=options.ranks(job_size()))


def _sweeps(start: int, bound: int) -> tuple[list[int], list[int]]:
    growing = (int(_EACH_SIZE_UP_TO * 1.25**power) for power in itertools.count(1))
    values = sorted({*range(1, _EACH_SIZE_UP_TO + 1), *itertools.takewhile(bound.__gt__, growing), bound - 1, bound})
    return [n for n in reversed(values) if 0 < n < start], [n for n in values if start < n <= bound]


def _resized(example: Example, call: Call, sizes: Sizes) -> Example:
    """Only shapes count in an export, so the tensors are left empty."""
    inputs = zip(call.trace.inputs, call.trace.graph.inputs, call.inputs(), strict=True)
    shapes = {id(x): at(value.shape, sizes) for input, value, x in inputs if input.name in call.signature.patterns}

    def resized(value: Any) -> Any:
        if (shape := shapes.get(id(value))) is None:
            return value
        tensor = torch.empty(shape, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad)
        tensor = tensor if getattr(value, "is_leaf", True) else tensor.clone()
        if type(value) is not Part:
            return tensor
        part = copy.copy(value)
        part.tensor, part.unpadded, part.is_all_rows = tensor, tensor, True
        return part

    return example.mapped(resized)
