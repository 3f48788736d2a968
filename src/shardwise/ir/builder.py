"""Building a graph, either node by node or by inlining plain PyTorch functions.

To inline a function, we trace it on fake tensors. The trace is called a template, and is kept for other calls with
operands of the same types.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._torch.symbols import Symbols
from shardwise._torch.tracing import OpOverload, enable_python_dispatcher, schema_of
from shardwise.comm import interrupts
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph, Node, TensorType, Value, freeze
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, sizes_in
from shardwise.ir.recorder import Recorder
from shardwise.ir.views import reshape_view
from shardwise.trees import leaves, map_leaves

aten = torch.ops.aten

Template = tuple[Graph, Any]  # A function's graph, and what it returned, with a `Value` for each tensor.

_MOST_TEMPLATES = 4096
_templates: dict[Any, Template] = {}


def trace(function: Callable[..., Any], args: object, kwargs: dict[str, Any]) -> Template:
    """Trace a call of `function`. Each `Value` among the arguments becomes a fake tensor, and an input of the graph."""
    shapes = [leaf.shape for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
    symbols = Symbols() if any(sizes_in((shapes, args, kwargs))) else None
    recorder = Recorder(symbols=symbols)
    if symbols is not None:  # Cache entries with symbolic sizes are slow to make, and would serve only this trace.
        recorder.fake_mode.cache_enabled = False
    with interrupts.held():  # torch aborts if an exception leaves some of a fake tensor's callbacks.
        args, kwargs = map_leaves((args, kwargs), Value, lambda value: recorder.new_input(value.type))
        with torch.inference_mode(False), plain_operators(), enable_python_dispatcher(), recorder.fake_mode, recorder:
            returned = (
                function(*args, **kwargs)
                if symbols is None
                else _call_with_symbolic_sizes(symbols, function, args, kwargs)
            )
    returned = tuple(returned) if isinstance(returned, tuple) else returned
    returned = map_leaves(returned, torch.Tensor, recorder.value_of)
    recorder.graph.outputs = [leaf for leaf in leaves(returned) if isinstance(leaf, Value)]
    recorder.graph.conditions = symbols.conditions(only_for_values=True) if symbols else []
    return recorder.graph.pruned(), returned


def _call_with_symbolic_sizes(symbols: Symbols, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call with torch's symbolic sizes in place of ours, except inside layouts, which need exact arithmetic."""
    args, kwargs = map_leaves((args, kwargs), Size, symbols.traced)
    with symbols.current():
        return function(*args, **kwargs)


def template_of(function: Callable[..., Any], args: object, kwargs: dict[str, Any]) -> Template:
    """Like `trace`, for a pure function, with a cache of the latest traces. Repeated layers make many equal calls."""
    key = (function, freeze((args, kwargs)), torch.get_default_dtype())
    template = _templates.pop(key, None) or trace(function, args, kwargs)
    _templates[key] = template
    if len(_templates) > _MOST_TEMPLATES:
        _templates.pop(next(iter(_templates)), None)
    return template


def is_view_operator(op: object) -> bool:
    return isinstance(op, OpOverload) and schema_of(op).is_view


def is_zeros(value: Value) -> bool:
    """Whether the value was made by `full` with zeros."""
    return value.node is not None and value.node.op is aten.full.default and value.node.args[1] == 0


def only_reshapes(node: Node) -> bool:
    """Whether the node keeps its operand's elements in order: a reshape, or a permute of dimensions of size 1 only."""
    if node.op is not aten.permute.default:
        return node.op is aten.reshape.default
    order = [dim for dim in node.args[1] if node.args[0].shape[dim] != 1]
    return order == sorted(order)


def before_reshapes(value: Value) -> Value:
    """Follow reshapes backwards, to the first value that has these elements in this order."""
    while value.node is not None and only_reshapes(value.node):
        value = value.node.operands[0]
    return value


class Builder:
    """Appends nodes to `graph`, each with the current `source` as its source line.

    Views are simplified as they are added. Equal views of one value are made once, two reshapes or two permutes in a
    row become one, and either is dropped if it changes nothing.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.source = ""
        self._views: dict[Any, Value] = {}

    def new_input(self, type: TensorType) -> Value:
        self.graph.inputs.append(Value(type))
        return self.graph.inputs[-1]

    def constant(self, data: torch.Tensor, type: TensorType) -> Value:
        value = Value(type)
        self.graph.constants[value] = data
        return value

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], types: list[TensorType | None]) -> list[Value | None]:
        """Append a call whose results have these types, and return the results."""
        if is_view_operator(op) and types[0] is not None:
            return [self._add_view(op, args[0], tuple(args[1:]), types[0])]
        node = Node(op, args, kwargs, types, self.source)
        self.graph.nodes.append(node)
        return node.results

    def emit(self, op: object, result: TensorType, *args: object, **kwargs: object) -> Value:
        """Append a call that has one result, and return that."""
        (value,) = self.add(op, args, kwargs, [result])
        assert value is not None
        return value

    def reshape(self, value: Value, shape: Any) -> Value:
        return reshape_view(value.type.reshaped(shape)).read(self.emit, value)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.emit(aten._to_copy.default, value.type._replace(dtype=dtype), value, dtype=dtype)

    def permute(self, value: Value, order: list[int]) -> Value:
        return self.emit(aten.permute.default, value.type.reshaped(value.shape[dim] for dim in order), value, order)

    def expand(self, value: Value, shape: Any) -> Value:
        result = value.type.reshaped(shape)
        return value if result == value.type else self.emit(aten.expand.default, result, value, list(shape))

    def summed(self, value: Value, dims: list[int]) -> Value:
        """Sum over `dims`. With none, return the value itself."""
        result = value.type.reshaped(size for dim, size in enumerate(value.shape) if dim not in dims)
        return self.emit(aten.sum.dim_IntList, result, value, dims) if dims else value

    def added(self, base: Value, term: Value) -> Value:
        """Add two values, unless `base` is known to be all zeros."""
        return term if is_zeros(base) else self.emit(aten.add.Tensor, base.type, base, term)

    def inline(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Append the operators that `function` runs, and return what it returns, with a `Value` for each tensor.

        The function gets a tensor for each `Value` among the arguments. It must be pure, and the others hashable.
        """
        template, returned = template_of(function, args, kwargs)
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
        renamed = self.splice(template, operands, self.copy)
        return map_leaves(returned, Value, renamed.__getitem__)

    def splice(self, graph: Graph, inputs: list[Value], append: Callable[..., Any]) -> dict[Value, Value]:
        """Inline another graph, with `inputs` as its inputs. Return the new value for each of that graph's values.

        `append(node, args, kwargs)` adds each node, as `copy` does, and returns its new results.
        """
        renamed = dict(zip(graph.inputs, inputs, strict=True))
        self.graph.conditions += [Condition(test, source or self.source) for test, source in graph.conditions]
        renamed.update({value: self.constant(data, value.type) for value, data in graph.constants.items()})
        for node in graph.nodes:
            results = append(node, *node.arguments(renamed.__getitem__))
            renamed.update({old: new for old, new in zip(node.results, results, strict=True) if old and new})
        return renamed

    def copy(self, node: Node, args: object, kwargs: dict[str, Any]) -> list[Value | None]:
        """Append a call of the node's operator with other arguments, and results of the same types."""
        return self.add(node.op, args, kwargs, node.result_types)

    def _add_view(self, op: OpOverload, parent: Value, args: tuple[Any, ...], result: TensorType) -> Value:
        earlier = parent.node
        if earlier is not None and earlier.op is op and op in (aten.reshape.default, aten.permute.default):
            parent = earlier.args[0]
            if op is aten.permute.default:
                args = ([earlier.args[1][dim] for dim in args[0]],)
        if op is aten.reshape.default and parent.shape == result.shape:
            return parent
        if op is aten.permute.default and args[0] == sorted(args[0]):
            return parent
        key = (op, parent, freeze(args))
        if key not in self._views:
            self.graph.nodes.append(Node(op, (parent, *args), {}, [result], self.source))
            self._views[key] = self.graph.nodes[-1].values[0]
        return self._views[key]
