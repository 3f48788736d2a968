"""Recording the operators that run on fake tensors as a graph of pure operators.

The recorder is a dispatch mode, and removes mutation as it goes. Each fake tensor carries a `Tracked` with its current
value in the graph. A write to a tensor, or to a view of it, gives the tensor that owns the memory a new value. Its
other views are then out of date, and are taken again from that value when they are next read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch

from shardwise._torch.fake_results import FakeResults
from shardwise._torch.symbols import Symbols
from shardwise._torch.tracing import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    OpOverload,
    UncompiledDispatchMode,
    device_of,
    forget_constant,
    new_fake_mode,
    outside_tracing,
    schema_of,
    without_torch_functions,
)
from shardwise.ir import ops
from shardwise.ir.checked import checks_its_operands
from shardwise.ir.functional import pure_form
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.known import known_values, on_cpu, zeros_for
from shardwise.ir.layout.sizes import Size, map_sizes
from shardwise.ir.views import UNMARKED_VIEWS, ViewStep, memory_order, normal_views, strided_views
from shardwise.quantised.parts import is_composite_class
from shardwise.trees import leaves, map_leaves

aten = torch.ops.aten

_DEVICE_OF = torch.ops.prim.device.default
_TRACKED = "_shardwise_tracked"  # The attribute of a fake tensor that holds its `Tracked`.
_COLLECTIVES = ("start", "wait", "launch", "arrive")
_INDEXED = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# The operators that change a tensor's own shape or strides, each with the view that does the same.
_SELF_RESHAPES = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.detach_.default: aten.detach.default,
    aten.as_strided_.default: aten.as_strided.default,
}


# The random operators that have run, in order, by their `Node.draw`. Each comes with the order of its result's
# dimensions in memory, or None if that result is contiguous.
Draws = dict[int, tuple[Node, Sequence[int] | None]]


class Untraceable(BaseException):
    """The traced code did something that a graph cannot hold. The message says what, and what to do instead.

    It is not an `Exception`, so that it passes the step's own `except Exception`. If the step catches it all the same,
    the trace still fails, since `noting_failures` has seen it.
    """

    def __init__(self, reason: str, place: str | None = None) -> None:
        """`place` is the `file:line` to report, if the error is not raised from there."""
        super().__init__(reason)
        self.place = place
        _failures.get([]).append(self)


class ForOneDevice(Untraceable):
    """The code makes no sense on one device, so falling back to running it as Python would not help."""


_failures: ContextVar[list[BaseException]] = ContextVar("failures")


@contextmanager
def noting_failures(failures: list[BaseException]) -> Iterator[None]:
    """Append to `failures` each `Untraceable` that this thread creates in the block."""
    token = _failures.set(failures)
    try:
        yield
    finally:
        _failures.reset(token)


class Tracked:
    """What the recorder knows of one fake tensor.

    Attributes:
        value: Its contents in the graph. For a view, that is current only if `version` equals the owner's.
        parent: For a view, the tensor that it was taken from, by `view`.
        owner: The tensor that owns the memory, which may be this one.
        version: For an owner, the number of writes so far. For a view, the owner's version when it was last read.
    """

    def __init__(self, value: Value, parent: "Tracked | None" = None, view: ViewStep | None = None) -> None:
        self.value = value
        self.parent = parent
        self.view = view
        self.owner: Tracked = parent.owner if parent else self
        self.version: int = self.owner.version if parent else 0
        self.memory: tuple[TensorType, tuple[int, ...]] = value.type, ()  # An owner's type and strides, as traced.
        self.is_input = False


class Recorder(UncompiledDispatchMode):
    """A dispatch mode that appends each operator to `graph`. Enter `fake_mode` first, and then the recorder.

    Args:
        source: Gives the user's current `file:line`.
        draw: Gives the `Node.draw` of a random operator.
        adopt: Gives the fake tensor for a real one that the code uses. Without it, real tensors become constants.
        symbols: If given, sizes may be symbolic. The fake tensors have torch's symbolic sizes, and the graph has ours.
    """

    supports_higher_order_operators = True  # So that they arrive here, and get our own error message.

    def __init__(
        self,
        source: Callable[[], str] = str,
        draw: Callable[[], int] | None = None,
        adopt: Callable[[torch.Tensor], torch.Tensor] | None = None,
        symbols: Symbols | None = None,
    ) -> None:
        super().__init__()
        # Entered around the recording of each operator.
        self.around_operators: AbstractContextManager[object] = nullcontext()
        # Gives the number in a tensor, when an operator needs it and it is not a constant.
        self.read: Callable[[torch.Tensor], Any] | None = None
        # Gets the source line of each operator that may raise when the graph runs.
        self.on_check: Callable[[str], None] | None = None
        self.graph = Graph()
        self.draws: Draws = {}
        self.symbols = symbols
        self.fake_mode = new_fake_mode(None if symbols is None else symbols.env)
        self._fake_results = FakeResults(self.fake_mode)
        self._source = source
        self._draw = draw
        self._adopt = adopt

    def new_input(self, type: TensorType, strides: tuple[int, ...] | None = None) -> torch.Tensor:
        """Add an input to the graph, and return a fake tensor that stands for it."""
        shape = type.shape
        if self.symbols:
            shape, strides = self.symbols.traced((shape, strides))
        with self.around_operators, outside_tracing():
            fake = self._fake_results.empty(shape, strides, type.dtype, type.device)
            self.graph.inputs.append(Value(type._replace(device=fake.device)))
            self._track_as_owner(fake, self.graph.inputs[-1]).is_input = True
        return fake

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        """The fake tensor's type in the graph. This adds the guards of `Symbols.dimension`."""
        if self.symbols is None:
            return TensorType.of(tensor)
        shape = [size if type(size) is int else self.symbols.dimension(size) for size in tensor.shape]
        return TensorType(tuple(shape), tensor.dtype, tensor.device)

    def untraced(self, tree: Any) -> Any:
        """Replace torch's symbolic sizes in `tree` with ours."""
        return self.symbols.untraced(tree) if self.symbols else tree

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The value in the graph that the tensor holds, after all writes so far."""
        return self._read(self._tracked(tensor))

    def memory_of(self, tensor: torch.Tensor) -> Tracked:
        """What is tracked for the tensor that owns this one's memory."""
        return self._tracked(tensor).owner

    def redirect(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """From here on, treat `tensor` as being `other`."""
        forget_constant(tensor)
        setattr(tensor, _TRACKED, self._tracked(other))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE_OF and isinstance(args[0], FakeTensor):  # Torch asks this several times for each operator.
            return device_of(args[0])
        if any(map(is_composite_class, types)):
            return NotImplemented  # Torch then asks the subclass, whose operators on its parts come back here.
        with self.around_operators, without_torch_functions():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            raise Untraceable(
                f"{op} runs a function of its own, which a graph cannot hold. For a scan or a map, write a Python loop."
            )
        schema = schema_of(op)
        if schema.namespace == "profiler" or op is _DEVICE_OF:
            return op(*args, **kwargs)
        if "c10d" in schema.namespace or (schema.namespace == "shardwise" and schema.name in _COLLECTIVES):
            raise ForOneDevice(
                f"it calls the collective {op}. A compiled function is written for one device: remove the call, "
                "or make it outside and pass its result in."
            )
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._add_constant(args[0])
        args, kwargs = map_leaves((args, kwargs), torch.Tensor, self._as_fake)
        if torch.is_inference_mode_enabled():  # Autograd, which usually breaks up composite operators, is off.
            with self:
                if (returned := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return returned
        if op is aten._is_all_true.default:
            return self._assume_true(args[0])
        if op in _INDEXED:
            args = (args[0], self._known_masks_as_indices(*args[:2]), *args[2:])
        try:
            return self._record(op, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if not schema.is_mutating and (returned := self._constant_fold(op, args, kwargs)) is not None:
                return returned
            if op is not aten._local_scalar_dense.default or self.read is None:
                raise
        with self:
            return self.read(args[0])

    def _assume_true(self, holds: torch.Tensor) -> torch.Tensor:
        """Record `_is_all_true` as a run-time check, and answer True.

        Torch asks this only in order to raise otherwise, as when a distribution validates its arguments.
        """
        with self:
            message = "a value is outside what torch accepts, such as a distribution's parameter or sample"
            ops.check((~holds).sum(), "ValueError", message)
            return torch.tensor(True)

    def _constant_fold(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator that needs its operands' contents, if those are the same at every call. Else return None."""
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        known = known_values(self.graph, [self.value_of(tensor) for tensor in tensors], self._specialise)
        if known is None or any(tensor.requires_grad for tensor in tensors):
            return None
        with outside_tracing():
            given = map_sizes(self.untraced((args, kwargs)), self._specialise)
            returned = on_cpu(op, *map_leaves(given, torch.Tensor, lambda _: known.pop(0)))
        with self:
            device = tensors[0].device
            return map_leaves(returned, torch.Tensor, lambda data: aten._to_copy(aten.lift_fresh(data), device=device))

    def _specialise(self, size: Size) -> Any:
        """Return the number that a symbolic size has in this trace, and guard that it always does."""
        assert self.symbols is not None
        return type(size.seen)(self.symbols.traced(size))

    def _known_masks_as_indices(self, tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
        """Replace each constant boolean mask with integer indices, so that the result's shape is known."""
        plain: list[Any] = []
        shape = tensor.shape  # Of the dimensions that are yet to be indexed.
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            fits = is_mask and index.ndim and index.shape == shape[: index.ndim]
            positions = self._constant_fold(aten.nonzero.default, (index,), {}) if fits else None
            if positions is None:
                plain.append(index)
            else:
                plain += self._record(aten.unbind.int, (positions, 1), {})
            shape = shape[index.ndim if is_mask else 1 :]
        return plain

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator on fake tensors, record it as a write, a view or a node, and return its fake results."""
        schema = schema_of(op)
        if schema.is_mutating:
            return self._record_write(op, args, kwargs)
        if op is aten.as_strided_copy.default:
            return self._record(aten.clone.default, (self._record(aten.as_strided.default, args, kwargs),), {})
        if op is aten.as_strided_scatter.default and (self._tracked(args[0]).parent or not args[0].is_contiguous()):
            raise Untraceable("as_strided_scatter depends on where a tensor lies in memory. Pass a contiguous clone.")
        try:
            returned = self._fake_results(op, args, kwargs)
        except ZeroDivisionError:
            # Some fake kernels divide by a number of elements, as that of a mean loss's backward does.
            if all(leaf.numel() != 0 for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)):
                raise
            returned = self._results_from_real_kernel(op, args, kwargs)
        results = list(leaves(returned)) if schema.returns else []
        if schema.is_view or op in UNMARKED_VIEWS:
            for result, tracked in zip(results, self._views(op, args, results), strict=True):
                setattr(result, _TRACKED, tracked)
        elif not results or any(isinstance(result, torch.Tensor) for result in results):
            self._record_call(op, args, kwargs, results)
        return returned

    def _results_from_real_kernel(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make fake results with the shapes and dtypes that the CPU's kernel gives for operands full of zeros."""
        device = next(leaf.device for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        given = map_sizes(map_leaves(self.untraced((args, kwargs)), torch.Tensor, self.value_of), self._specialise)
        with outside_tracing():
            returned = on_cpu(op, *map_leaves(given, Value, lambda value: zeros_for(value, self._specialise)))
        return map_leaves(returned, torch.Tensor, lambda real: torch.empty(real.shape, dtype=real.dtype, device=device))

    def _record_call(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> None:
        """Append the node for an operator that is neither a view nor a write."""
        tensors = [result if isinstance(result, torch.Tensor) else None for result in results]
        if any(tensor is not None and tensor.layout != torch.strided for tensor in tensors):
            raise Untraceable(f"{op} makes a sparse tensor. Use the dense form, such as nn.Embedding(sparse=False).")
        if any(isinstance(argument, torch.Generator) for argument in leaves((args, kwargs))):
            raise Untraceable("it draws from a torch.Generator. Drop generator=, or pass the numbers as an argument.")
        # The dispatcher drops arguments that equal their defaults. Rules should see one form of a call.
        defaults = [p.default for p in schema_of(op).parameters[len(args) :] if not p.keyword_only]
        args = (*args, *defaults)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if "attention" in schema_of(op).name:  # Its backward only repeats the forward's draws.
            named = dict(zip((parameter.name for parameter in schema_of(op).parameters), args, strict=False))
            is_random = is_random and bool(named.get("dropout_p")) and "backward" not in schema_of(op).name
        args, kwargs = map_leaves(self.untraced((args, kwargs)), torch.Tensor, self.value_of)
        node = Node(
            op,
            args,
            kwargs,
            [None if tensor is None else self.type_of(tensor) for tensor in tensors],
            self._source(),
            self._draw() if is_random and self._draw else None,
        )
        self.graph.nodes.append(node)
        if node.draw is not None and (first := tensors[0]) is not None:
            order = None if first.is_contiguous() else memory_order(first.shape, first.stride())
            self.draws.setdefault(node.draw, (node, order))
        if self.on_check is not None and (not results or checks_its_operands(node)):
            self.on_check(node.source)
        for tensor, value in zip(tensors, node.results, strict=True):
            if tensor is not None and value is not None and _TRACKED not in tensor.__dict__:
                self._track_as_owner(tensor, value)

    def _views(self, op: OpOverload, args: tuple[Any, ...], results: list[torch.Tensor]) -> list[Tracked]:
        parent = self._tracked(args[0])
        types = [TensorType.of(result) for result in results]
        if self.symbols:
            for result in results:
                self.type_of(result)  # For the guards that it adds.
        if op is aten.as_strided.default:
            has_offset = len(args) > 3 and args[3] is not None
            return [self._strided_view(parent.owner, results[0], has_offset)]
        return [self._view(parent, view) for view in normal_views(op, TensorType.of(args[0]), args[1:], types)]

    def _view(self, parent: Tracked, view: ViewStep) -> Tracked:
        view = self.untraced(view)
        return Tracked(view.read(self._emit, self._read(parent)), parent, view)

    def _strided_view(self, owner: Tracked, result: torch.Tensor, has_offset: bool) -> Tracked:
        views = strided_views(*owner.memory, result)
        if views is None or (has_offset and owner.is_input):
            raise Untraceable("as_strided reads memory around a tensor. Call it on a clone, or use unfold or slices.")
        return reduce(self._view, views, owner)

    def _record_write(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record an in-place or `out=` operator as its pure form, and then a write to each tensor that it changes."""
        if op in _SELF_RESHAPES:
            return self._reshape_in_place(op, args, kwargs)
        if op is aten.copy_.default:
            self._write(args[0], args[1])
            return args[0]
        parameters = schema_of(op).parameters
        pure = pure_form(op)
        if pure is None or torch.Tag.inplace_view in op.tags:
            raise Untraceable(f"{op} changes its argument in a way that has no pure form. Make a new tensor instead.")
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        targets = [given[parameter.name] for parameter in parameters if parameter.is_written]
        outs = {parameter.name for parameter in parameters if parameter.is_out}
        kwargs = {name: value for name, value in kwargs.items() if name not in outs}
        if outs and any(p.name == "dtype" and p.keyword_only for p in schema_of(pure).parameters):
            kwargs.setdefault("dtype", targets[0].dtype)
        if op is aten.bernoulli_.float and len(args) == 1:
            args = (*args, 0.5)
        results = list(leaves(self._record(pure, args, kwargs)))
        written = list(leaves(targets))
        returned = results[: len(results) - len(written)]
        for target, result in zip(written, results[len(returned) :], strict=True):
            if outs and target.shape != result.shape and target.numel() == 0:
                target.resize_(result.shape)
                self._track_as_owner(target, Value(self.type_of(target)))
            if target.shape != result.shape or not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(f"{op} cannot write {TensorType.of(result)} into {TensorType.of(target)}")
            self._write(target, result)
        returned = returned or targets[: len(schema_of(op).returns)]
        if len(returned) > 1:
            return tuple(returned)
        return returned[0] if returned else None

    def _reshape_in_place(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        tensor = args[0]
        if self._tracked(tensor).is_input and op is not aten.detach_.default:
            raise Untraceable(f"{op} changes the shape of an argument. Use the form without the underscore.")
        viewed = self._record(_SELF_RESHAPES[op], args, kwargs)
        op(*args, **kwargs)
        setattr(tensor, _TRACKED, self._tracked(viewed))
        return tensor

    def _write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Record `target.copy_(source)`, by writing back through each view up to the owner of the memory."""
        if (source.dtype, source.device) != (target.dtype, target.device):
            source = self._record(aten._to_copy.default, (source,), {"dtype": target.dtype, "device": target.device})
        if source.shape != target.shape:
            source = self._record(aten.expand.default, (source, list(target.shape)), {})
        forget_constant(target)
        value, tracked = self.value_of(source), self._tracked(target)
        while tracked.parent is not None and tracked.view is not None:
            value = tracked.view.write(self._emit, self._read(tracked.parent), value)
            tracked = tracked.parent
        tracked.value = value
        tracked.version += 1

    def _read(self, tracked: Tracked) -> Value:
        """Return a tensor's current value. A view whose owner has been written to is taken again."""
        if tracked.version != tracked.owner.version:
            assert tracked.view is not None and tracked.parent is not None
            tracked.value = tracked.view.read(self._emit, self._read(tracked.parent))
            tracked.version = tracked.owner.version
        return tracked.value

    def _emit(self, op: OpOverload, result: TensorType, *args: object, **kwargs: object) -> Value:
        node = Node(op, args, kwargs, [result], self._source())
        self.graph.nodes.append(node)
        return node.values[0]

    def _add_constant(self, data: torch.Tensor) -> torch.Tensor:
        """Add a real tensor to the graph as a constant, and return a fake tensor for it."""
        fake: torch.Tensor = aten.lift_fresh.default(data)
        value = Value(TensorType.of(fake))
        with outside_tracing():
            self.graph.constants[value] = data.detach().clone(memory_format=torch.contiguous_format)
        self._track_as_owner(fake, value)
        return fake

    def _track_as_owner(self, fake: torch.Tensor, value: Value) -> Tracked:
        tracked = Tracked(value)
        tracked.memory = TensorType.of(fake), fake.stride()
        setattr(fake, _TRACKED, tracked)
        return tracked

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        return self._adopt(tensor) if self._adopt else self._add_constant(tensor)

    def _tracked(self, tensor: torch.Tensor) -> Tracked:
        fake = self._as_fake(tensor)
        tracked: Tracked | None = fake.__dict__.get(_TRACKED)
        if tracked is None or getattr(fake, "fake_mode", None) is not self.fake_mode:
            raise Untraceable(
                "it uses a tensor whose creation the trace did not see, such as a new nn.Parameter or one kept "
                "from an earlier trace. Create it before the call and pass it in."
            )
        return tracked
