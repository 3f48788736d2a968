"""Rewriting calls of torch functions, before autograd sees them, into forms that can be traced.

Most of the work concerns Python numbers. A traced scalar is passed on as a 0-d tensor wherever that gives the same
result, so that the graph serves all of its values. Elsewhere it is *fixed*: its present value is used, under a guard.
A read of a tensor's value, such as `item()`, gives a data-dependent scalar.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from shardwise._torch.autograd import EndOfRecomputation, has_saved_tensor_hooks
from shardwise._torch.subclass import overrides_functions
from shardwise._torch.tracing import is_traced, run_backward
from shardwise.comm import interrupts
from shardwise.frontend.decompositions.functions import REWRITTEN, WITH_TENSORS_FOR_NUMBERS
from shardwise.frontend.decompositions.operators import replacement_for
from shardwise.frontend.decompositions.recurrent import is_flattening_weights
from shardwise.frontend.guards.bytecode import is_printing
from shardwise.frontend.scalars.traced import StepCounter, TracedScalar
from shardwise.frontend.scalars.values import DataDependentScalars
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite, is_composite_class
from shardwise.source import calling_frame
from shardwise.trees import leaves, map_leaves

# Functions that take a tensor wherever they take a number.
_TAKES_TENSORS = frozenset(
    [
        *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "truediv", "pow", "where"),
        *("radd", "rsub", "rmul", "rdiv", "rtruediv", "rpow", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"),
        *("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max", "fill", "masked_fill"),
    ]
)
# These do so too, but get a tensor only for integer arithmetic.
_TAKES_INTEGERS = frozenset(["floordiv", "floor_divide", "mod", "remainder"])
# Functions with a factor that must be a number: its keyword, and a formula in which it can be a tensor.
_FORMULAS: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "add": ("alpha", lambda input, other, alpha: input + alpha * other),
    "sub": ("alpha", lambda input, other, alpha: input - alpha * other),
    "addcmul": ("value", lambda input, tensor1, tensor2, value: input + value * tensor1 * tensor2),
    "addcdiv": ("value", lambda input, tensor1, tensor2, value: input + value * tensor1 / tensor2),
    "lerp": ("weight", lambda input, end, weight: input + weight * (end - input)),
}
_MEMORY_READERS = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr}
_CONVERSIONS = {torch.Tensor.__bool__: bool, torch.Tensor.__float__: float, torch.Tensor.__int__: int}
_WRITTEN_IN_C = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_INDEXING = ("__getitem__", "__setitem__", "narrow", "select")
_EXACT_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]

READS_MEMORY = (
    "it needs a tensor's memory here, as numpy() does, but the step is traced without data. Use torch's operators, "
    "item() or tolist(), or pass the tensor to a function with sw.callback."
)

TorchCall = Callable[[Any, Any, dict[str, Any]], Any]  # Takes a function, its arguments and its keywords.
# Wraps a `TorchCall` in one that can trace more. It also gets a function whose keys are equal for tensors made alike.
Wrapper = Callable[[TorchCall, Callable[[torch.Tensor], str]], TorchCall]


class CallRewriter(TorchFunctionMode):
    """The mode that sees each of the step's calls of a torch function. It also implements `ScalarTracer`.

    Args:
        failures: Gets the error of any call. That spoils the trace even if the step catches it, since real tensors
            might not have raised it.
        meta_device: The device that the fakes of meta tensors are on, if there are any.
        in_package: For an export, what goes around each call.
    """

    def __init__(
        self,
        fake_inputs: FakeInputs,
        values: DataDependentScalars,
        failures: list[BaseException],
        meta_device: torch.device | None,
        in_package: Wrapper | None,
    ) -> None:
        super().__init__()
        self._fake_inputs = fake_inputs
        self._values = values
        self._failures = failures
        self._meta_device = meta_device
        self._for_package = in_package is not None
        self.torch_call = in_package(self._call, values.key_of) if in_package else self._call
        self.decide = values.decide
        self.check = values.check
        self.unobserved: AbstractContextManager[object] = nullcontext()  # Pauses the observation of the step's Python.
        self.draws_per_rank = False  # As in `TraceOptions`.
        self.ran_backward = False
        self.used_grads = False  # Whether a `.grad` has been read or set.
        self.retaining: list[torch.Tensor] = []  # The tensors whose `retain_grad` was called.

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if interrupts.is_pending():
            with self.unobserved:  # A signal's handler is no part of the step.
                interrupts.deliver()
        with self.unobserved:
            accesses_grad = getattr(getattr(function, "__self__", None), "__name__", None) in ("grad", "_grad")
            if accesses_grad:
                self.used_grads = True
            composites = list(filter(is_composite, leaves((args, kwargs))))
            # Observing halves Python's speed, so it stays paused for a function that cannot run the step's own code.
            if type(function) in _WRITTEN_IN_C and not has_saved_tensor_hooks() and not composites:
                return self._noting_failure(self.torch_call, function, args, kwargs or {})
        if accesses_grad or torch.is_grad_enabled():
            for composite in composites:
                self._fake_inputs.check_frozen(composite)
        return self._noting_failure(self._observed_call, function, types, args, kwargs or {})

    def _observed_call(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for subclass in types:
            if is_composite_class(subclass) and overrides_functions(subclass):
                args, kwargs = _fix_scalars((args, kwargs))  # Torch would not pass them on.
                with self:  # What its own code calls is rewritten too.
                    return subclass.__torch_function__(function, types, args, kwargs)
        return self.torch_call(function, args, kwargs)

    def _noting_failure(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except EndOfRecomputation:
            raise
        except Exception as error:
            self._failures.append(error)
            raise

    def text_of(self, value: Any, show: Callable[[Any], str]) -> str:
        """Format a tensor or a traced scalar with `show`, or raise.

        Python may do anything with text, so a scalar is fixed. That is no use for a tensor or a data-dependent float.
        """
        if self._for_package and is_printing(calling_frame()):  # A package prints nothing.
            return ""
        if type(value) is TracedScalar and not (value.is_data_dependent and type(value.traced) is float):
            return show(value.fixed())
        raise Untraceable(
            'it makes text from a value. Pass the value itself, as in print("loss", loss) or '
            'sw.callback(logger.info, "loss %.3f", loss).'
        )

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one call of a torch function, or what has to take its place."""
        given = list(leaves((args, kwargs) if kwargs else args))
        if function in (torch.Tensor.__repr__, torch.Tensor.__format__):
            shown = args[0].number if type(args[0]) is StepCounter else self._fake_inputs.adopt(args[0])
            return self.text_of(shown, repr if len(args) == 1 else f"{{:{args[1]}}}".format)
        if any(isinstance(leaf, torch.Tensor) and not is_traced(leaf) for leaf in given):
            args, kwargs = map_leaves((args, kwargs), torch.Tensor, self._as_traced)
        # An object may have noted its tensors' device before the call.
        if self._meta_device is not None and any(map(_is_meta_device, given)):
            args, kwargs = map_leaves((args, kwargs), (torch.device, str), self._replace_meta_device)

        # Functions that need a tensor's data, or that act on autograd.
        if function is torch.Tensor.data_ptr and is_flattening_weights():
            return 0
        if function is torch.Tensor.tolist and self._values.is_constant(args[0]):
            return args[0].tolist()
        if function in _MEMORY_READERS:
            raise Untraceable(READS_MEMORY)
        reads_values = function in (torch.Tensor.item, torch.Tensor.tolist, *_CONVERSIONS)
        if reads_values and not self._values.is_constant(args[0]):
            return self._read_values(function, args[0])
        if function is torch.Tensor.backward or function is torch.autograd.backward:
            return self._backward(*args, **kwargs)
        if function is torch.Tensor.__deepcopy__:
            raise Untraceable("it deep-copies a tensor. Use clone(), or copy a module before the call.")
        if function is torch.Tensor.retain_grad:
            self.retaining.append(args[0])
        if function == _SET_DATA:
            return self._set_data(*args)

        # Functions that are traced in another form.
        name = getattr(function, "__name__", "")
        if name in _INDEXING:
            self._note_indices(args[1:2] if "item" in name else (args[1:], kwargs))
        if name.startswith("_foreach_"):
            return self._unroll_foreach(name.removeprefix("_foreach_"), args, kwargs)
        if name.strip("_") in _FORMULAS and "out" not in kwargs:
            keyword, formula = _FORMULAS[name.strip("_")]
            factor = kwargs.get(keyword, args[2] if keyword == "weight" and len(args) > 2 else None)
            is_tensor = isinstance(factor, torch.Tensor) and factor.ndim == 0
            is_int = type(factor) is TracedScalar and type(factor.traced) is int
            if is_int and not any(map(_is_inexact, given)):  # The formula would compute in floats.
                return self.torch_call(function, *_fix_scalars((args, kwargs)))
            if type(factor) is TracedScalar or (is_tensor and any(map(_is_inexact, given))):
                return self._apply_formula(formula, args, kwargs, in_place=name.endswith("_"))
        if (replacement := replacement_for(function)) is not None:
            given_args, given_kwargs = args, kwargs
            if replacement.takes_tensors_for_numbers:
                given_args, given_kwargs = self._scalars_as_tensors((args, kwargs), None, torch.device("cpu"))
            with self:  # It may call the user's own functions, as flex_attention does.
                if (result := replacement.function(*given_args, **given_kwargs)) is not NotImplemented:
                    return result
        if any(type(leaf) is TracedScalar for leaf in given):
            return self._call_with_scalars(function, name, args, kwargs)
        if function in REWRITTEN and (result := REWRITTEN[function](*args, **kwargs)) is not NotImplemented:
            return result
        if not self.draws_per_rank and _is_attention_with_dropout(function, args, kwargs):
            with sdpa_kernel(SDPBackend.MATH):  # Fused kernels draw masks that depend on the sharding.
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def read_for_operator(self, tensor: torch.Tensor) -> Any:
        """Return the value of a tensor that an operator takes as a size, an index or another plain number."""
        return self._values.read(tensor)[0].fixed()

    def _read_values(self, function: Callable[..., Any], tensor: torch.Tensor) -> Any:
        """Do `item()`, `tolist()`, `bool()`, `int()` or `float()`, with data-dependent scalars."""
        if function is torch.Tensor.tolist:
            return _nested_lists(self._values.read(tensor), tensor.shape)
        if tensor.numel() != 1:
            raise RuntimeError(f"a tensor of shape {list(tensor.shape)} is not one number, and has no truth value")
        (number,) = self._values.read(tensor)
        if function in _CONVERSIONS:
            return _CONVERSIONS[function](number)
        return number.fixed() if tensor.dtype == torch.bool else number

    def _as_traced(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_traced(tensor) else self._fake_inputs.adopt(tensor)

    def _replace_meta_device(self, value: object) -> object:
        return self._meta_device if _is_meta_device(value) else value

    def _scalars_as_tensors(self, tree: object, dtype: torch.dtype | None, device: torch.device) -> Any:
        """Replace each traced scalar by a 0-d tensor. With no `dtype`, it gets one that holds its value exactly."""

        def convert(number: TracedScalar) -> torch.Tensor:
            return self._values.tensor_for(number, dtype or _EXACT_DTYPES[type(number.traced)], device)

        return map_leaves(tree, TracedScalar, convert)

    def _backward(
        self,
        roots: object,
        gradient: object = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        grad_tensors: object = None,
    ) -> None:
        """Run backward with this mode still on. It takes the arguments of `Tensor.backward` or `autograd.backward`."""
        self.ran_backward = True
        roots = tuple(leaves(roots))
        if gradient is None:
            gradient = grad_tensors
        gradients = (None,) * len(roots) if gradient is None else tuple(leaves(gradient))
        if retain_graph is None:
            retain_graph = create_graph
        targets: tuple[Any, ...] = ()
        if inputs is not None:
            targets = tuple(leaves(inputs if torch.is_tensor(inputs) else list(inputs)))
        with self:  # A checkpointed block runs again in here, and must be rewritten as it was the first time.
            run_backward(roots, gradients, retain_graph, create_graph, targets)

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Do `tensor.data = data`. It is no copy: what was taken from `tensor.data` earlier keeps the old values."""
        if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            raise Untraceable("it changes a tensor's shape, dtype or device through .data. Do that before the call.")
        self._fake_inputs.recorder.redirect(tensor, data)

    def _unroll_foreach(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
        """Do a `_foreach_` function as one call for each tensor. `name` is without that prefix."""
        function = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
        count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
        results = []
        for index in range(count):
            own_args = [arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args]
            own_kwargs = dict(kwargs)
            if name.startswith("addc") and len(own_args) == 4:  # The method takes its factor only as a keyword.
                own_kwargs["value"] = own_args.pop()
            results.append(self.torch_call(function, own_args, own_kwargs))
        return None if name.endswith("_") else results

    def _apply_formula(
        self, formula: Callable[..., torch.Tensor], args: Any, kwargs: dict[str, Any], in_place: bool
    ) -> torch.Tensor:
        """Compute one of `_FORMULAS`, with the precision that the function's own kernel has."""
        dtype, device = _result_type((args, kwargs))
        wide = torch.promote_types(dtype, torch.float32)  # Kernels compute half-precision results in float32.
        widened = map_leaves((args, kwargs), torch.Tensor, lambda tensor: tensor.to(wide))
        wide_args, wide_kwargs = self._scalars_as_tensors(widened, wide, device)
        result: torch.Tensor = formula(*wide_args, **wide_kwargs).to(dtype)
        return args[0].copy_(result) if in_place else result

    def _note_indices(self, indices: object) -> None:
        """Tell the scalar program which of its inputs are used as indices, or as the bounds of slices."""
        for index in leaves(indices):
            numbers = (index.start, index.stop) if type(index) is slice else (index,)
            for number in numbers:
                if type(number) is TracedScalar and not number.is_data_dependent:
                    number.numbers.scalar_program.note_index(number.index)

    def _call_with_scalars(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call that has traced scalars among its arguments: pass them as tensors if possible, or fix them."""
        given = list(leaves((args, kwargs)))
        tensors = list(filter(torch.is_tensor, given))
        scalars = [leaf for leaf in given if type(leaf) is TracedScalar]
        are_ints = all(type(x.traced) is not float for x in scalars) and not any(map(_is_inexact, tensors))
        is_clamp = "clamp" in name or "clip" in name

        if tensors and are_ints and name.strip("_") in _TAKES_TENSORS | _TAKES_INTEGERS:
            # A narrower tensor treats a number and a tensor differently, if the value does not fit its dtype.
            if tensors[-1].dtype == torch.int64 and not is_clamp:
                args, kwargs = self._scalars_as_tensors((args, kwargs), torch.int64, tensors[-1].device)
                return function(*args, **kwargs)
        elif tensors and name.strip("_") in _TAKES_TENSORS:
            dtype, device = _result_type((args, kwargs))
            # Beside a half-precision tensor, kernels multiply by a number in float32 but round it for all else.
            wide = torch.promote_types(dtype, torch.float32) if "mul" in name or "div" in name else dtype
            args, kwargs = self._scalars_as_tensors((args, kwargs), wide, device)
            if is_clamp:  # Its bounds must be both tensors or both numbers.
                args, kwargs = map_leaves(
                    (args, kwargs), (int, float), lambda bound: torch.full((), bound, dtype=dtype, device=device)
                )
            result = function(*args, **kwargs)
            return result.to(dtype) if result.dtype == wide and result is not args[0] else result

        if function in WITH_TENSORS_FOR_NUMBERS and any(scalar.is_data_dependent for scalar in scalars):
            device = tensors[0].device if tensors else torch.device("cpu")
            tensor_args, tensor_kwargs = self._scalars_as_tensors((args, kwargs), None, device)
            if (result := WITH_TENSORS_FOR_NUMBERS[function](*tensor_args, **tensor_kwargs)) is not NotImplemented:
                return result

        if function in (torch.tensor, torch.as_tensor) and args:
            if isinstance(args[0], (list, tuple)):
                dtype = kwargs.get("dtype") or (torch.int64 if are_ints else torch.get_default_dtype())
                data = self._scalars_as_tensors(args[0], dtype, torch.device("cpu"))
                return self.torch_call(function, (data, *args[1:]), kwargs)
            if type(args[0]) is TracedScalar:
                example = function(args[0].traced, *args[1:], **kwargs)  # It shows the result's dtype and device.
                is_int64 = type(args[0].traced) is int and example.dtype == torch.int64
                if (example.is_floating_point() or is_int64) and not example.requires_grad:
                    return self._values.tensor_for(args[0], example.dtype, example.device).clone()

        args, kwargs = _fix_scalars((args, kwargs))
        return self.torch_call(function, args, kwargs)


def _fix_scalars(tree: object) -> Any:
    """Replace each traced scalar by its present value. The trace then holds only for that value."""
    return map_leaves(tree, TracedScalar, TracedScalar.fixed)


def _nested_lists(items: list[Any], shape: Sequence[int]) -> Any:
    """Arrange a tensor's elements as `tolist()` does."""
    if not shape:
        return items[0]
    length = len(items) // max(int(shape[0]), 1)
    return [_nested_lists(items[i * length : (i + 1) * length], shape[1:]) for i in range(shape[0])]


def _is_meta_device(value: object) -> bool:
    return type(value) in (torch.device, str) and str(value) == "meta"


def _is_attention_with_dropout(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call is attention that drops weights.

    A mode does not see the calls inside a torch function, so nn.MultiheadAttention's own function counts too.
    """
    position = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}.get(function)
    if position is None or not kwargs.get("training", True):
        return False
    return bool(kwargs.get("dropout_p", args[position] if len(args) > position else 0))


def _is_inexact(value: object) -> bool:
    """Whether it is a tensor of floating-point or complex numbers."""
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _result_type(arguments: object) -> tuple[torch.dtype, torch.device]:
    """Return the dtype and the device of arithmetic between a Python float and the tensors among `arguments`."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    inexact = list(filter(_is_inexact, tensors))
    with_dims = [tensor for tensor in inexact if tensor.ndim > 0]  # In type promotion, these outrank 0-d tensors.
    dtypes = [tensor.dtype for tensor in with_dims or inexact]
    dtype = reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), tensors[0].device)
    return dtype, device
