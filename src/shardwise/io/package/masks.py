"""`x[mask]`, `masked_select` and `nonzero` in a package, which has no Python to fall back to.

The length of their result depends on the data, but a graph needs known shapes. So the result is a `Selection`: all the
rows, with a flag for each that says whether it is kept. Work on a selection is done on every row, and reductions leave
out the rows that are not kept. Before each operator those rows are filled with a harmless number, so that nothing in
them, not even NaN, reaches a result or a gradient. Any use that cannot be computed in this way is refused.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._torch.tracing import DynamicOutputShapeException, outside_tracing, overloads_of
from shardwise.frontend.trace.calls import TorchCall
from shardwise.ir import ops
from shardwise.ir.recorder import Untraceable
from shardwise.trees import leaves, map_leaves

# Properties and methods that give the same answer for a selection as for all of its rows.
_METADATA = {
    *("dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu", "layout", "is_sparse", "is_nested"),
    *("dim", "is_floating_point", "is_complex", "element_size"),
}
_CONVERSIONS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "detach")
# Element-wise functions, besides those whose name is that of an ATen operator with the tag `pointwise`.
_ELEMENT_WISE = {
    *(*_CONVERSIONS, "contiguous"),
    *("truediv", "floordiv", "mod", "and", "or", "xor", "invert", "where", "masked_fill", "isfinite", "isclose"),
    *("relu", "gelu", "silu", "leaky_relu", "elu", "softplus", "log_sigmoid", "zeros_like", "ones_like", "full_like"),
}
# Functions that treat each row of their first argument separately, if it has at least this many dimensions.
_ROW_WISE = {"linear": 2, "matmul": 2, "mm": 2, "layer_norm": 2, "rms_norm": 2, "embedding": 1, "one_hot": 1}

# The next five sets hold functions that take a `dim`. These ones work only along another dimension than the rows'.
_NOT_ALONG_ROWS = {
    *("softmax", "log_softmax", "cumsum", "argmax", "argmin", "gather"),
    *("unsqueeze", "squeeze", "unbind", "cat", "stack"),
}
# Reductions, each with the value that does not change its result.
_IDENTITIES = {"sum": 0, "nansum": 0, "count_nonzero": 0, "any": 0, "prod": 1, "all": 1, "logsumexp": -math.inf}
_EXTREMES = {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}  # These raise for no elements.
_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}
_MOMENTS = {"mean", "var", "std"}
_TAKES_DIM = {*_NOT_ALONG_ROWS, *_IDENTITIES, *_EXTREMES, *_NORMS, *_MOMENTS}

_LOSSES = {
    *(F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
}


class Selection(Tensor):
    """Stands for `rows[keep]` in a trace. The tensor itself is an empty shell, which only passes `isinstance`."""

    rows: Tensor
    keep: Tensor  # A bool for each row.
    is_aliased: bool  # Whether in eager it would be a view, or have one. Then it must not be changed in place.
    is_transposed = False  # Then it stands for `rows[keep].T`.
    why_untraceable = "is a selection by a mask, whose length depends on the data. It cannot be a result of the step."

    @staticmethod
    def __new__(cls: Any, rows: Tensor, keep: Tensor) -> "Selection":
        needs_grad = rows.requires_grad
        with outside_tracing():
            shell: Selection = torch.empty((), device="cpu").as_subclass(cls)
            if needs_grad:  # Only an autograd.Function can send the shell a gradient, which the rows would not get.
                shell.requires_grad_().register_hook(lambda _: _refuse("an autograd.Function"))
        shell.rows = rows
        shell.keep = keep
        shell.is_aliased = False
        return shell


class SelectionRewriter:
    """Goes around every call of a torch function during an export's trace, to make selections and to work on them.

    Args:
        call: Makes a call as any other trace would.
        key_of: Gives equal keys for tensors that are computed in the same way.
    """

    def __init__(self, call: TorchCall, key_of: Callable[[Tensor], str]) -> None:
        self._call = call
        self._key_of = key_of

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if selections := _selections_in((args, kwargs)):
            return self._call_on_selections(function, args, kwargs, selections)
        try:
            return self._call(function, args, kwargs)
        except DynamicOutputShapeException:
            result = _make_selection(getattr(function, "__name__", ""), args, kwargs)
            if result is NotImplemented:
                raise
            return result

    def _call_on_selections(self, function: Any, args: Any, kwargs: dict[str, Any], selections: list[Selection]) -> Any:
        """Make a call that has `selections` among its arguments, or refuse it."""
        is_property = function.__name__ == "__get__"
        name = function.__self__.__name__ if is_property else function.__name__
        stem = name.strip("_")  # The same for `add`, `add_` and `__add__`.
        first = selections[0]
        if name in _METADATA or (name.startswith("new_") and first is args[0]):
            return self._call(function, (first.rows, *args[1:]), kwargs)
        if stem in ("matmul", "mm", "dot") and all(type(x) is Selection for x in args):
            return self._product_over_rows(*args)
        if any(selection.is_transposed for selection in selections):
            _refuse("a transpose that is not multiplied by a selection")
        if first.rows.ndim == 2 and (name in ("T", "mT", "t") or (name == "transpose" and sum(args[1:]) % 2 == 1)):
            transposed = Selection(first.rows, first.keep)
            transposed.is_transposed = True
            first.is_aliased = True
            return transposed
        if name == "cat" and args[1:] in ((), (0,)) and not kwargs.get("dim"):
            parts = [x if type(x) is Selection else Selection(x, first.keep.new_ones(x.shape[0])) for x in args[0]]
            return Selection(torch.cat([part.rows for part in parts]), torch.cat([part.keep for part in parts]))
        if name in ("shape", "size", "numel", "nelement", "__len__"):
            return self._size(name, first, [*args[1:], *kwargs.values()])
        if name == "__getitem__":
            return self._get_item(*args)
        if name == "__setitem__":
            return self._set_item(*args)

        # For all that follows, the selections must have one mask.
        keep = self._common_mask(selections)
        if function in _LOSSES:
            return self._loss(function, args, kwargs, keep)
        if stem == "index_select" and type(args[0]) is not Selection and args[1:2] == (0,):
            return self._get_item(args[0], first)
        if name in ("view", "reshape", "flatten", "ravel"):
            return self._reshape(function, first, args, kwargs)
        if stem == "index_add" and args[1:2] == (0,):
            only_index_and_source = [type(x) is Selection for x in args] == [False, False, True, True]
            if only_index_and_source:  # The rows that are not kept add zero to row 0.
                return function(*map_leaves(args, Selection, _zero_filled), **kwargs)
        if name == "einsum":
            return _einsum(args[0], list(leaves(args[1:])), keep)
        is_pairwise = stem in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)
        if name in _TAKES_DIM and not is_pairwise:
            return self._call_with_dim(function, first, args, kwargs)
        if stem in _ROW_WISE and args[0] is first and _keeps_rows_apart(stem, first, args[1:], kwargs):
            return self._call_on_rows(function, args, kwargs, keep)
        if stem == "dropout" and not (kwargs.get("training", True) and kwargs.get("p", 1)):
            return first
        may_have_prefix = name.startswith(("__r", "__i"))  # As `__radd__` and `__iadd__` have.
        if is_pairwise or _is_element_wise(stem) or (may_have_prefix and _is_element_wise(stem[1:])):
            return self._element_wise(function, name, args, kwargs, keep)
        return _refuse(name)

    def _item(self, tensor: Tensor) -> Any:
        """Read a tensor's one value, as the step itself could."""
        return self._call(Tensor.item, (tensor,), {})

    def _common_mask(self, selections: Sequence[Selection]) -> Tensor:
        """Return the one mask of these selections. Masks that were computed differently are compared by value."""
        keep, *others = (selection.keep for selection in selections)
        for other in others:
            if other is keep or self._key_of(other) == self._key_of(keep):
                continue
            if other.shape != keep.shape or not self._item((other == keep).all()):
                _refuse("work with another, whose mask differs")
        return keep

    def _size(self, name: str, selection: Selection, dims: list[int]) -> Any:
        """Answer a question about the shape. The length is a data-dependent scalar. `dims` has `size`'s argument."""
        length, rest = self._item(selection.keep.sum()), tuple(selection.rows.shape[1:])
        if name == "__len__":
            return length
        if name in ("numel", "nelement"):
            return length * math.prod(rest)
        shape = (length, *rest)
        return shape[dims[0]] if dims else shape

    def _product_over_rows(self, left: Selection, right: Selection) -> Tensor:
        """Multiply two selections in a way that sums over their rows, as `a.T @ b` and `a.dot(b)` do."""
        if not (left.is_transposed or left.rows.ndim == 1) or right.is_transposed or right.rows.ndim > 2:
            _refuse("a product with a row or a column for each selected one")
        self._common_mask((left, right))
        return _zero_filled(left).t() @ _zero_filled(right)

    def _call_on_rows(self, function: Any, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        """Call a function that treats each row separately. Its results are selections by the mask `keep`."""
        divides = any(word in function.__name__ for word in ("div", "mod", "remainder"))

        def harmless(selection: Selection) -> Tensor:
            # One is safe to divide by, or to take the logarithm of. Integers may be indices, and zero is a valid one.
            return _filled(selection, 1 if divides or selection.rows.is_floating_point() else 0)

        result = self._call(function, *map_leaves((args, kwargs), Selection, harmless))
        if isinstance(result, Tensor):
            return Selection(result, keep)
        return type(result)([Selection(each, keep) for each in result])

    def _element_wise(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        """Call an element-wise function. Any plain tensor among the operands must broadcast along the rows."""
        takes_only_type = name in ("to", "type_as")  # These use only the dtype and the device of their other tensor.
        operands = _tensors_in((args[:1] if takes_only_type else args, kwargs))
        ndim, *other_ndims = {x.rows.ndim for x in operands if type(x) is Selection} or {0}
        if ndim == 0 and takes_only_type:  # A plain tensor is converted to a selection's type.
            return self._call(function, *map_leaves((args, kwargs), Selection, lambda selection: selection.rows))
        plain = [x for x in operands if type(x) is not Selection]
        if other_ndims or "out" in kwargs or any(x.ndim > ndim or (x.ndim == ndim and x.shape[0] != 1) for x in plain):
            _refuse("work with a tensor of a fixed length")

        is_augmented_assignment = name.startswith("__i") and name != "__invert__"
        is_in_place_method = name.endswith("_") and not name.endswith("__")
        in_place = kwargs.get("inplace") or is_augmented_assignment or is_in_place_method
        if in_place and (type(args[0]) is not Selection or args[0].is_aliased):
            _refuse("a change in place")
        result = self._call_on_rows(function, args, kwargs, keep)
        if in_place:
            args[0].rows = result.rows
            return args[0]
        if name in _CONVERSIONS and args[0].rows.dtype == result.rows.dtype:  # Eager would not have made a copy.
            args[0].is_aliased = result.is_aliased = True
        return result

    def _call_with_dim(self, function: Any, first: Selection, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function that takes a `dim`. If that includes the rows, it must be a reduction."""
        name = function.__name__
        ndim = first.rows.ndim
        if name in ("unsqueeze", "stack"):  # Their `dim` is one of the result's.
            ndim += 1
        position = 2 if name in _NORMS else 1
        dim = kwargs.get("dim", kwargs.get("axis", args[position] if len(args) > position else None))
        if dim is None or type(dim) is bool or dim in ((), []):  # A bool is `unbiased`, as in `x.var(False)`.
            dims = list(range(ndim))
        else:
            dims = [each % ndim for each in leaves(dim)]

        if 0 not in dims and all(type(x) is Selection for x in _tensors_in((args, kwargs))):
            result = self._call_on_rows(function, args, kwargs, first.keep)
            if name in ("squeeze", "unsqueeze", "unbind"):
                for each in leaves((first, result)):
                    each.is_aliased = True
            return result
        if name == "squeeze" and dim is None and ndim > 1:  # Eager would drop the first too, if it is one row.
            return self._call_with_dim(function, first, (first, tuple(range(1, ndim))), {})
        # With a `dim`, `max` and `min` also give indices, which would count the rows that are not kept.
        if name in _EXTREMES and (dim is None or name in ("amax", "amin")):
            ops.check((~first.keep.any()).sum(), "RuntimeError", f"{name} was asked for a selection of no elements")
            return function(_filled(first, _EXTREMES[name]), *args[1:], **kwargs)
        if name in _IDENTITIES:
            return function(_filled(first, _IDENTITIES[name]), *args[1:], **kwargs)
        if name in _NORMS and _norm_ignores_zeros(args, kwargs):
            return function(_zero_filled(first), *args[1:], **kwargs)
        most_positional = 3 if name == "mean" else 2
        if name not in _MOMENTS or len(args) > most_positional:
            _refuse(f"{name} along its first dimension")
        correction = kwargs.get("correction", int(kwargs.get("unbiased", dim is not False)))
        dtype = kwargs.get("dtype") or first.rows.dtype
        moment = _moment(name, Selection(first.rows.to(dtype), first.keep), dims, correction)
        keeps_dims = kwargs.get("keepdim", args[2:] == (True,))
        return (moment if keeps_dims else moment.squeeze(dims)).to(dtype)

    def _loss(self, function: Any, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        """Compute one of `_LOSSES`, whose input and target must both be selections."""
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        scores, target, reduction = given["input"], given["target"], given["reduction"]
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        if is_legacy or {type(scores), type(target)} != {Selection} or scores.rows.ndim < target.rows.ndim:
            _refuse("a loss whose other side is not selected alike")
        if "ignore_index" in given:
            if scores.rows.ndim < 2:
                _refuse("the classes of one sample")
            if not target.rows.is_floating_point() and reduction != "none":  # The loss can skip the rows by itself.
                given["input"] = _zero_filled(scores)
                given["target"] = _filled(target, given["ignore_index"])
                return function(**given)
        losses = self._call_on_rows(function, (), given | {"reduction": "none"}, keep)
        if reduction == "none":
            return losses
        if reduction == "mean" and function in (F.mse_loss, F.l1_loss) and type(given.get("weight")) is Selection:
            return _zero_filled(losses).sum() / _zero_filled(given["weight"]).sum()
        if reduction == "batchmean":
            return _zero_filled(losses).sum() / keep.sum()
        return self(getattr(torch, reduction), (losses,), {})

    def _reshape(self, function: Any, first: Selection, args: Any, kwargs: dict[str, Any]) -> Selection:
        """Reshape a selection so that each row stays one row, or becomes a whole number of rows."""
        rows = first.rows
        if function.__name__ in ("view", "reshape"):
            sizes = list(leaves((args[1:], kwargs)))
            if type(sizes[0]) is not int and self._item(first.keep.sum()) == sizes[0]:  # As in `x.view(len(x), 2, 3)`.
                sizes[0] = rows.shape[0]
            elif type(sizes[0]) is not int or sizes[0] != -1 or math.prod(rows.shape[1:]) % math.prod(sizes[1:]):
                _refuse("a reshape that mixes its rows")
            reshaped = rows.reshape(sizes)
        else:
            reshaped = function(rows, *args[1:], **kwargs)
        repeated = first.keep[:, None].expand(-1, reshaped.shape[0] // rows.shape[0]).reshape(-1)
        result = Selection(reshaped, first.keep if reshaped.shape[0] == rows.shape[0] else repeated)
        first.is_aliased = result.is_aliased = True
        return result

    def _set_item(self, tensor: Any, index: Any, value: Any) -> None:
        """Do `tensor[mask] = value`, where `value` is a selection by that same mask."""
        mask, *rest = _as_tuple(index)
        is_masked = type(tensor) is not Selection and _is_mask_of(mask, tensor) and not rest
        if not is_masked or type(value) is not Selection or value.rows.ndim != tensor.ndim - mask.ndim + 1:
            _refuse("an assignment")
        keep = self._common_mask((value, Selection(value.rows, mask.reshape(-1))))
        old = tensor.clone().flatten(0, mask.ndim - 1)
        tensor.copy_(torch.where(_broadcastable(keep, old), value.rows, old).reshape(tensor.shape))

    def _get_item(self, tensor: Any, index: Any) -> Any:
        """Do `tensor[index]`, where the tensor is a selection, or the first of the indices are."""
        indices = _as_tuple(index)
        first, *rest = indices
        if type(tensor) is Selection:
            if type(first) is Selection and first.rows.dtype == torch.bool and first.rows.ndim == 1 and not rest:
                return Selection(tensor.rows, self._common_mask((tensor, first)) & first.rows)
            indexed_dims = sum(x is not None for x in rest)
            is_full_slice = type(first) is slice and first == slice(None)
            takes_all_rows = is_full_slice or (first is ... and indexed_dims < tensor.rows.ndim)
            if not takes_all_rows or not all(map(_is_basic_index, rest)):
                _refuse("indexing by position")
            result = Selection(tensor.rows[index], tensor.keep)
            tensor.is_aliased = result.is_aliased = True
            return result

        if _is_mask_of(first, tensor):
            indices = (*_nonzero(first), *rest)
        # The selections must come first, hold integers, and have equally many dimensions.
        count = sum(type(x) is Selection for x in indices)
        ndims = {x.rows.ndim if type(x) is Selection and x.rows.dtype != torch.bool else 0 for x in indices[:count]}
        if len(ndims) > 1 or 0 in ndims or not all(map(_is_basic_index, indices[count:])):
            _refuse("indexing of another dimension than the first")
        keep = self._common_mask(_selections_in(indices))
        return self._call_on_rows(Tensor.__getitem__, (tensor, indices), {}, keep)


def _refuse(use: str) -> NoReturn:
    raise Untraceable(
        f"the length of a selection by a mask, or of nonzero, depends on the data, and it is used for {use}. Only "
        "element-wise work, products and reductions may follow. Keep the shape with torch.where, or select outside."
    )


def _make_selection(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of a call whose shape depends on the data, or NotImplemented if it is not a selection."""
    if name in ("nonzero", "argwhere", "where") and args and args[0].ndim:
        indices = _nonzero(args[0])
        if name == "where" or kwargs.get("as_tuple"):
            return tuple(indices)
        return Selection(torch.stack([index.rows for index in indices], 1), indices[0].keep)
    if name == "masked_select":
        rows, keep = torch.broadcast_tensors(*args, *kwargs.values())
        return Selection(rows.reshape(-1), keep.reshape(-1))
    if name == "__getitem__":
        mask, *rest = _as_tuple(args[1])
        if _is_mask_of(mask, args[0]) and all(map(_is_basic_index, rest)):
            return Selection(args[0].flatten(0, mask.ndim - 1)[(slice(None), *rest)], mask.reshape(-1))
    return NotImplemented


def _nonzero(mask: Tensor) -> list[Selection]:
    """Return the indices of the mask's nonzero elements, as one selection for each dimension."""
    grids = torch.meshgrid(*(torch.arange(size, device=mask.device) for size in mask.shape), indexing="ij")
    keep = mask.bool().reshape(-1)
    return [Selection(grid.reshape(-1), keep) for grid in grids]


def _einsum(equation: str, operands: list[Any], keep: Tensor) -> Any:
    """Compute an einsum in which one letter stands for the rows. It must come first wherever it occurs."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = list(zip(inputs.split(","), operands, strict=True))
    row = next(term[0] for term, x in terms if type(x) is Selection)
    inputs_fit = all(row not in term[1:] and term.startswith(row) == (type(x) is Selection) for term, x in terms)
    if not (inputs_fit and arrow and row != "." and row not in output[1:]):
        _refuse("an einsum in which its rows are not the first index")
    result = torch.einsum(equation, *map_leaves(operands, Selection, _zero_filled))
    return Selection(result, keep) if output.startswith(row) else result


def _moment(name: str, selection: Selection, dims: list[int], correction: Any) -> Tensor:
    """Compute `mean`, `var` or `std` over the kept rows, in at least float32. The reduced dimensions are kept."""
    rows, keep = selection.rows, selection.keep
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    count = keep.sum() * math.prod(rows.shape[dim] for dim in dims if dim != 0)
    mean = _zero_filled(Selection(rows, keep)).sum(dims, keepdim=True) / count
    if name == "mean":
        return mean
    squares = _zero_filled(Selection(rows - mean, keep)).square().sum(dims, keepdim=True)
    variance = squares / (count - correction).clamp(min=0)
    return variance ** (0.5 if name == "std" else 1)


def _norm_ignores_zeros(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether rows of zeros leave a norm unchanged, judging by the order that its call asks for."""
    order = kwargs.get("p", kwargs.get("ord", args[1] if len(args) > 1 else None))
    return order in (None, "fro") or (type(order) is not str and order >= 0)


def _keeps_rows_apart(name: str, selection: Selection, other_args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a function in `_ROW_WISE`, on `selection` and further arguments, mixes no rows."""
    if selection.rows.ndim < _ROW_WISE[name]:
        return False
    if "norm" in name and len(other_args[0]) == selection.rows.ndim:  # Its `normalized_shape` includes the rows.
        return False
    return all(type(x) is not Selection and x.ndim <= 2 for x in _tensors_in((other_args, kwargs)))


def _filled(selection: Selection, number: float) -> Tensor:
    """Return all the rows, with `number` in those that are not kept. An infinity becomes the dtype's extreme value."""
    rows = selection.rows
    if math.isinf(number) and not rows.is_floating_point():
        if rows.dtype == torch.bool:
            number = number > 0
        else:
            limits = torch.iinfo(rows.dtype)
            number = limits.max if number > 0 else limits.min
    return rows.masked_fill(~_broadcastable(selection.keep, rows), number)


def _zero_filled(selection: Selection) -> Tensor:
    return _filled(selection, 0)


def _broadcastable(keep: Tensor, rows: Tensor) -> Tensor:
    """Give the flags further dimensions of size 1, so that they broadcast over each row."""
    return keep.reshape(-1, *[1] * (rows.ndim - 1))


def _selections_in(tree: object) -> list[Selection]:
    return [leaf for leaf in leaves(tree) if type(leaf) is Selection]


def _tensors_in(tree: object) -> list[Any]:
    """Return the tensors in a tree, selections included."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_mask_of(index: Any, tensor: Tensor) -> bool:
    """Whether `index` is a plain bool tensor with the shape of the tensor's first dimensions."""
    is_plain = isinstance(index, Tensor) and type(index) is not Selection
    return is_plain and index.dtype == torch.bool and index.ndim > 0 and index.shape == tensor.shape[: index.ndim]


def _is_basic_index(index: object) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def _is_element_wise(name: str) -> bool:
    if name in _ELEMENT_WISE:
        return True
    packet = getattr(torch.ops.aten, name, None)
    return callable(packet) and any(torch.Tag.pointwise in op.tags for op in overloads_of(packet))
