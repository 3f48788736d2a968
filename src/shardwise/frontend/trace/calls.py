"""Rewriting calls of torch functions, before autograd sees them, into forms that can be traced."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from shardwise.frontend.scalars.traced import Counter, TracedScalar
from shardwise.frontend.scalars.values import Values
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
_TAKES_INTEGERS = frozenset(["floordiv", "floor_divide", "mod", "remainder"])
# Functions with a factor that must be a number: its keyword, and the function's meaning.
_FORMULAS: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "add": ("alpha", lambda input, other, alpha: input + alpha * other),
    "sub": ("alpha", lambda input, other, alpha: input - alpha * other),
    "addcmul": ("value", lambda input, tensor1, tensor2, value: input + value * tensor1 * tensor2),
    "addcdiv": ("value", lambda input, tensor1, tensor2, value: input + value * tensor1 / tensor2),
    "lerp": ("weight", lambda input, end, weight: input + weight * (end - input)),
}
_READS_MEMORY = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr}
_CONVERSIONS = {torch.Tensor.__bool__: bool, torch.Tensor.__float__: float, torch.Tensor.__int__: int}
_WRITTEN_IN_C = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_INDEXING = ("__getitem__", "__setitem__", "narrow", "select")
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]

READS_MEMORY = (
    "it needs a tensor's memory here, as numpy() does, but the step is traced without data. Use torch's operators, "
    "item() or tolist(), or pass the tensor to a function with sw.callback."
)

TorchCall = Callable[[Any, Any, dict[str, Any]], Any]  # Takes a function, its arguments and its keywords.
# From our way to make calls, and a key that is equal for tensors made alike, to a way that can make more of them.
Wrapper = Callable[[TorchCall, Callable[[torch.Tensor], str]], TorchCall]


class CallRewriter(TorchFunctionMode):
    """It is also a `ScalarTracer`. `for_meta` is the device that stand-ins of meta tensors are on, if any.

    An error of any call goes to `failures`, since real tensors might not have raised it.
    """

    def __init__(
        self,
        fake_inputs: FakeInputs,
        values: Values,
        failures: list[BaseException],
        for_meta: torch.device | None,
        in_package: Wrapper | None,
    ) -> None:
        super().__init__()
        self._scalar, self._adopt, self._redirect = values.tensor_for, fake_inputs.adopt, fake_inputs.recorder.redirect
        self._refuse_to_train = fake_inputs.refuse_to_train
        self._values, self._failures, self._for_meta = values, failures, for_meta
        self._for_package = in_package is not None
        self.torch_call = in_package(self._call, values.key_of) if in_package else self._call
        self.decide, self.check = values.decide, values.check
        self.unobserved: AbstractContextManager[object] = nullcontext()
        self.has_own_draws = False  # As in `TraceOptions`.
        self.ran_backward = self.used_grads = False
        self.retaining: list[torch.Tensor] = []  # Those whose `retain_grad` was called.

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if interrupts.is_pending():
            with self.unobserved:  # A signal's handler is no part of the step.
                interrupts.deliver()
        is_about_grad = getattr(getattr(function, "__self__", None), "__name__", None) in ("grad", "_grad")
        self.used_grads |= is_about_grad
        composites = list(filter(is_composite, leaves((args, kwargs))))
        for composite in composites if is_about_grad or torch.is_grad_enabled() else ():
            self._refuse_to_train(composite)
        # Observing halves Python's speed, and none of the step's code runs inside such a function.
        is_closed = type(function) in _WRITTEN_IN_C and not has_saved_tensor_hooks() and not composites
        try:
            for subclass in types:
                if is_composite_class(subclass) and overrides_functions(subclass):
                    args, kwargs = _map_live((args, kwargs or {}), TracedScalar.fixed)  # Torch would not pass them on.
                    with self:  # What its own code calls is rewritten too.
                        return subclass.__torch_function__(function, types, args, kwargs)
            with self.unobserved if is_closed else nullcontext():
                return self.torch_call(function, args, kwargs or {})
        except EndOfRecomputation:
            raise
        except Exception as error:
            self._failures.append(error)
            raise

    def text_of(self, value: Any, show: Callable[[Any], str]) -> str:
        """Of a tensor or a live number. Python may do anything with text, so the trace depends on the value."""
        if self._for_package and is_printing(calling_frame()):  # A package prints nothing.
            return ""
        if type(value) is TracedScalar and not (value.is_late and type(value.traced) is float):
            return show(value.fixed())
        raise Untraceable(
            'it makes text from a value. Pass the value itself, as in print("loss", loss) or '
            'sw.callback(logger.info, "loss %.3f", loss).'
        )

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(leaves((args, kwargs) if kwargs else args))
        kinds = set(map(type, given))
        if function in (torch.Tensor.__repr__, torch.Tensor.__format__):
            shown = args[0].number if type(args[0]) is Counter else self._adopt(args[0])
            return self.text_of(shown, repr if len(args) == 1 else f"{{:{args[1]}}}".format)
        if any(isinstance(leaf, torch.Tensor) and not is_traced(leaf) for leaf in given):
            args, kwargs = map_leaves((args, kwargs), torch.Tensor, lambda t: t if is_traced(t) else self._adopt(t))
        if self._for_meta is not None and any(map(_is_meta_device, given)):  # As an object noted it before the call.
            args, kwargs = map_leaves((args, kwargs), (torch.device, str), self._off_meta)
        name = getattr(function, "__name__", "")
        if function is torch.Tensor.data_ptr and is_flattening_weights():
            return 0
        if function is torch.Tensor.tolist and self._values.is_constant(args[0]):
            return args[0].tolist()
        if function in _READS_MEMORY:
            raise Untraceable(READS_MEMORY)
        if function in (torch.Tensor.item, torch.Tensor.tolist, *_CONVERSIONS) and not self._values.is_constant(
            args[0]
        ):
            return self._read(function, args[0])
        if function is torch.Tensor.backward or function is torch.autograd.backward:
            return self._backward(*args, **kwargs)
        if function is torch.Tensor.__deepcopy__:
            raise Untraceable("it deep-copies a tensor. Use clone(), or copy a module before the call.")
        if function is torch.Tensor.retain_grad:
            self.retaining.append(args[0])
        if function == _SET_DATA:
            return self._set_data(*args)
        if name in _INDEXING:
            self._note_indices(args[1:2] if "item" in name else (args[1:], kwargs))
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if name.strip("_") in _FORMULAS and "out" not in kwargs:
            keyword, formula = _FORMULAS[name.strip("_")]
            factor = kwargs.get(keyword, args[2] if keyword == "weight" and len(args) > 2 else None)
            is_tensor = isinstance(factor, torch.Tensor) and factor.ndim == 0
            is_int = type(factor) is TracedScalar and type(factor.traced) is int
            if is_int and not any(map(_is_inexact, given)):
                return self.torch_call(function, *_map_live((args, kwargs), TracedScalar.fixed))
            if type(factor) is TracedScalar or (is_tensor and any(map(_is_inexact, given))):
                return self._by_formula(formula, args, kwargs, in_place=name.endswith("_"))
        if (replacement := replacement_for(function)) is not None:
            given_args, given_kwargs = args, kwargs
            if replacement.takes_tensors_for_numbers:
                given_args, given_kwargs = _map_live((args, kwargs), self._on_the_host)
            with self:  # It may call the user's own functions, as flex_attention does.
                if (result := replacement.function(*given_args, **given_kwargs)) is not NotImplemented:
                    return result
        if TracedScalar in kinds:
            return self._with_live_numbers(function, name, args, kwargs)
        if function in REWRITTEN and (result := REWRITTEN[function](*args, **kwargs)) is not NotImplemented:
            return result
        if not self.has_own_draws and _attention_dropout(function, args, kwargs):
            with sdpa_kernel(SDPBackend.MATH):  # Fused kernels draw masks that depend on the sharding.
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def needed_by_an_operator(self, tensor: torch.Tensor) -> Any:
        """The value of a tensor that is a size, an index or another plain argument."""
        return self._values.read(tensor)[0].fixed()

    def _read(self, function: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if function is torch.Tensor.tolist:
            return _nested(self._values.read(tensor), tensor.shape)
        if tensor.numel() != 1:
            raise RuntimeError(f"a tensor of shape {list(tensor.shape)} is not one number, and has no truth value")
        (number,) = self._values.read(tensor)
        if function in _CONVERSIONS:
            return _CONVERSIONS[function](number)
        return number.fixed() if tensor.dtype == torch.bool else number

    def _on_the_host(self, number: TracedScalar) -> torch.Tensor:
        return self._scalar(number, _widest(number), torch.device("cpu"))

    def _off_meta(self, value: object) -> object:
        return self._for_meta if _is_meta_device(value) else value

    def _backward(
        self,
        roots: object,
        gradient: object = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        grad_tensors: object = None,
    ) -> None:
        self.ran_backward = True
        roots = tuple(leaves(roots))
        seeds = grad_tensors if gradient is None else gradient
        retain = create_graph if retain_graph is None else retain_graph
        targets = () if inputs is None else tuple(leaves(inputs if torch.is_tensor(inputs) else list(inputs)))
        with self:  # A checkpointed block runs again in here, and must be rewritten as it was the first time.
            run_backward(
                roots, (None,) * len(roots) if seeds is None else tuple(leaves(seeds)), retain, create_graph, targets
            )

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
            raise Untraceable("it changes a tensor's shape, dtype or device through .data. Do that before the call.")
        self._redirect(tensor, data)  # Not a copy: what was taken from `tensor.data` earlier keeps the old values.

    def _for_each(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
        function = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
        count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
        results = []
        for index in range(count):
            own = [arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args]
            factor = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
            results.append(self.torch_call(function, own, kwargs | factor))
        return None if name.endswith("_") else results

    def _by_formula(
        self, formula: Callable[..., torch.Tensor], args: Any, kwargs: dict[str, Any], in_place: bool
    ) -> torch.Tensor:
        dtype, device = _number_type((args, kwargs))
        wide = torch.promote_types(dtype, torch.float32)  # Kernels compute half-precision results in float32.
        widened = map_leaves((args, kwargs), torch.Tensor, lambda tensor: tensor.to(wide))
        wide_args, wide_kwargs = _map_live(widened, lambda number: self._scalar(number, wide, device))
        result: torch.Tensor = formula(*wide_args, **wide_kwargs).to(dtype)
        return args[0].copy_(result) if in_place else result

    def _note_indices(self, indices: object) -> None:
        for index in leaves(indices):
            for number in (index.start, index.stop) if type(index) is slice else (index,):
                if type(number) is TracedScalar and not number.is_late:
                    number.numbers.arithmetic.note_index(number.index)

    def _with_live_numbers(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(leaves((args, kwargs)))
        tensors = list(filter(torch.is_tensor, given))
        are_ints = all(type(x.traced) is not float for x in given if type(x) is TracedScalar) and not any(
            map(_is_inexact, tensors)
        )
        if are_ints and name.strip("_") in _TAKES_TENSORS | _TAKES_INTEGERS and tensors:
            # Narrower tensors treat a number and a tensor differently, where that does not fit.
            if tensors[-1].dtype == torch.int64 and "clamp" not in name and "clip" not in name:
                args, kwargs = _map_live((args, kwargs), lambda n: self._scalar(n, torch.int64, tensors[-1].device))
                return function(*args, **kwargs)
        elif name.strip("_") in _TAKES_TENSORS and tensors:
            dtype, device = _number_type((args, kwargs))
            # Beside a half-precision tensor, kernels multiply by a number in float32 but round it for all else.
            wide = torch.promote_types(dtype, torch.float32) if "mul" in name or "div" in name else dtype
            args, kwargs = _map_live((args, kwargs), lambda number: self._scalar(number, wide, device))
            if "clamp" in name or "clip" in name:  # Its bounds are both tensors or both numbers.
                args, kwargs = map_leaves(
                    (args, kwargs), (int, float), lambda bound: torch.full((), bound, dtype=dtype, device=device)
                )
            result = function(*args, **kwargs)
            return result.to(dtype) if result.dtype == wide and result is not args[0] else result
        if function in WITH_TENSORS_FOR_NUMBERS and any(type(x) is TracedScalar and x.is_late for x in given):
            device = tensors[0].device if tensors else torch.device("cpu")
            wide = _map_live((args, kwargs), lambda number: self._scalar(number, _widest(number), device))
            if (result := WITH_TENSORS_FOR_NUMBERS[function](*wide[0], **wide[1])) is not NotImplemented:
                return result
        if function in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], (list, tuple)):
            dtype = kwargs.get("dtype") or (torch.int64 if are_ints else torch.get_default_dtype())
            data = _map_live(args[0], lambda number: self._scalar(number, dtype, torch.device("cpu")))
            return self.torch_call(function, (data, *args[1:]), kwargs)
        if function in (torch.tensor, torch.as_tensor) and args and type(args[0]) is TracedScalar:
            like = function(args[0].traced, *args[1:], **kwargs)
            is_whole = type(args[0].traced) is int and like.dtype == torch.int64
            if (like.is_floating_point() or is_whole) and not like.requires_grad:
                return self._scalar(args[0], like.dtype, like.device).clone()
        args, kwargs = _map_live((args, kwargs), TracedScalar.fixed)
        return self.torch_call(function, args, kwargs)


def _nested(items: list[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return items[0]
    length = len(items) // max(int(shape[0]), 1)
    return [_nested(items[i * length :][:length], shape[1:]) for i in range(shape[0])]


def _widest(number: TracedScalar) -> torch.dtype:
    return {float: torch.float64, int: torch.int64, bool: torch.bool}[type(number.traced)]


def _is_meta_device(value: object) -> bool:
    return type(value) in (torch.device, str) and str(value) == "meta"


def _attention_dropout(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls made inside a torch function are not seen here, so nn.MultiheadAttention's own function counts too."""
    place = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}.get(function)
    return place and kwargs.get("training", True) and kwargs.get("dropout_p", args[place] if len(args) > place else 0)


def _map_live(tree: object, convert: Callable[[TracedScalar], Any]) -> Any:
    return map_leaves(tree, TracedScalar, convert)


def _is_inexact(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _number_type(arguments: object) -> tuple[torch.dtype, torch.device]:
    """The type and device of arithmetic between a Python float and the tensors among `arguments`."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    inexact = list(filter(_is_inexact, tensors))
    dtype = None
    for tensor in [tensor for tensor in inexact if tensor.ndim] or inexact:
        dtype = tensor.dtype if dtype is None else torch.promote_types(dtype, tensor.dtype)
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), tensors[0].device)
    return dtype or torch.get_default_dtype(), device
