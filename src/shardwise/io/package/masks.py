"""`x[mask]` and `nonzero` in a package, which has no Python to fall back to: all the rows, with a flag for each.

Work on a selection is done on every row, and reductions leave out those that are not kept. Before each operator these
are filled with a harmless number, so that nothing in them reaches a result or a gradient.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._torch.tracing import DynamicOutputShapeException, outside_tracing, overloads_of
from shardwise.ir import ops
from shardwise.ir.recorder import Untraceable
from shardwise.trees import leaves, map_leaves

Call = Callable[[Any, Any, dict[str, Any]], Any]

_AS_THE_ROWS = {"dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu", "layout", "is_sparse", "is_nested"}
_AS_THE_ROWS |= {"dim", "is_floating_point", "is_complex", "element_size"}
_CONVERSIONS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "detach")
_ELEMENT_WISE = {
    *(*_CONVERSIONS, "contiguous"),
    *("truediv", "floordiv", "mod", "and", "or", "xor", "invert", "where", "masked_fill", "isfinite", "isclose"),
    *("relu", "gelu", "silu", "leaky_relu", "elu", "softplus", "log_sigmoid", "zeros_like", "ones_like", "full_like"),
}
_BY_ROW = {
    "linear": 2,
    "matmul": 2,
    "mm": 2,
    "layer_norm": 2,
    "rms_norm": 2,
    "embedding": 1,
    "one_hot": 1,
}  # Least ndim.
_ALONG = {"softmax", "log_softmax", "cumsum", "argmax", "argmin", "gather", "unsqueeze", "squeeze", "unbind", "cat"}
_ALONG |= {"stack"}
_NEUTRAL = {"sum": 0, "nansum": 0, "count_nonzero": 0, "any": 0, "prod": 1, "all": 1, "logsumexp": -math.inf}
_EXTREMES = {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}
_NORMS = {"norm", "linalg_vector_norm", "linalg_norm"}
_MOMENTS = {"mean", "var", "std"}
_LOSSES = {
    *(F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
}


class Selection(Tensor):
    """Stands for `rows[keep]`."""

    rows: Tensor
    keep: Tensor
    is_aliased: bool  # Whether eager would have a view of it, or it would be one.
    is_transposed = False
    why_untraceable = "is a selection by a mask, whose length depends on the data. It cannot be a result of the step."

    @staticmethod
    def __new__(cls: Any, rows: Tensor, keep: Tensor) -> "Selection":
        needs_grad = rows.requires_grad
        with outside_tracing():
            shell: Selection = torch.empty((), device="cpu").as_subclass(cls)
            if needs_grad:  # Only an autograd.Function can send it a gradient, which the rows would not get.
                shell.requires_grad_().register_hook(lambda _: refuse("an autograd.Function"))
        shell.rows, shell.keep, shell.is_aliased = rows, keep, False
        return shell


def refuse(use: str) -> NoReturn:
    raise Untraceable(
        f"the length of a selection by a mask, or of nonzero, depends on the data, and it is used for {use}. Only "
        "element-wise work, products and reductions may follow. Keep the shape with torch.where, or select outside."
    )


def selected(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call whose result has a shape that depends on the data; NotImplemented if it is no selection."""
    if name in ("nonzero", "argwhere", "where") and args and args[0].ndim:
        places = _places(args[0])
        as_tuple = name == "where" or kwargs.get("as_tuple")
        return tuple(places) if as_tuple else Selection(torch.stack([x.rows for x in places], 1), places[0].keep)
    if name == "masked_select":
        rows, keep = torch.broadcast_tensors(*args, *kwargs.values())
        return Selection(rows.reshape(-1), keep.reshape(-1))
    if name == "__getitem__":
        mask, *rest = args[1] if type(args[1]) is tuple else (args[1],)
        if _is_mask(mask, args[0]) and all(map(_is_basic, rest)):
            return Selection(args[0].flatten(0, mask.ndim - 1)[(slice(None), *rest)], mask.reshape(-1))
    return NotImplemented


class Selections:
    """Gets a trace's calls of torch functions. `call` makes one, and `key_of` is equal for tensors made alike."""

    def __init__(self, call: Call, key_of: Callable[[Tensor], str]) -> None:
        self._call, self._key_of = call, key_of

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(type(leaf) is Selection for leaf in leaves((args, kwargs))):
            return self._on_selections(function, args, kwargs)
        try:
            return self._call(function, args, kwargs)
        except DynamicOutputShapeException:
            if (result := selected(getattr(function, "__name__", ""), args, kwargs)) is NotImplemented:
                raise
            return result

    def _on_selections(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Selection)
        if name in _AS_THE_ROWS or (name.startswith("new_") and first is args[0]):
            return self._call(function, (first.rows, *args[1:]), kwargs)
        if name.strip("_") in ("matmul", "mm", "dot") and all(type(x) is Selection for x in args):
            return self._product(*args)
        if any(type(leaf) is Selection and leaf.is_transposed for leaf in leaves((args, kwargs))):
            refuse("a transpose that is not multiplied by a selection")
        if first.rows.ndim == 2 and (name in ("T", "mT", "t") or (name == "transpose" and sum(args[1:]) % 2)):
            transposed = Selection(first.rows, first.keep)
            first.is_aliased = transposed.is_transposed = True
            return transposed
        if name == "cat" and args[1:] in ((), (0,)) and not kwargs.get("dim"):
            parts = [x if type(x) is Selection else Selection(x, first.keep.new_ones(x.shape[0])) for x in args[0]]
            return Selection(torch.cat([part.rows for part in parts]), torch.cat([part.keep for part in parts]))
        if name in ("shape", "size", "numel", "nelement", "__len__"):
            shape = (self._call(Tensor.item, (first.keep.sum(),), {}), *first.rows.shape[1:])
            dim = 0 if name == "__len__" else next(iter([*args[1:], *kwargs.values()]), slice(None))
            return shape[0] * math.prod(shape[1:]) if name in ("numel", "nelement") else shape[dim]
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(*args)
        keep, stem = self._common((args, kwargs)), name.strip("_")
        if function in _LOSSES:
            return self._loss(function, args, kwargs, keep)
        if stem == "index_select" and type(args[0]) is not Selection and args[1:2] == (0,):
            return self._indexed(args[0], first)
        if name in ("view", "reshape", "flatten", "ravel"):
            return self._reshaped(function, first, args, kwargs)
        if (
            stem == "index_add"
            and args[1:2] == (0,)
            and [type(x) is Selection for x in args] == [False, False, True, True]
        ):
            return function(*map_leaves(args, Selection, lambda selection: _filled(selection, 0)), **kwargs)
        if name == "einsum":
            return self._einsum(args[0], list(leaves(args[1:])), keep)
        is_pairwise = stem in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)
        if name in (*_NEUTRAL, *_EXTREMES, *_NORMS, *_MOMENTS, *_ALONG) and not is_pairwise:
            return self._along(function, first, args, kwargs)
        if name.strip("_") in _BY_ROW and args[0] is first and first.rows.ndim >= _BY_ROW[stem]:
            spans_rows = "norm" in stem and len(args[1]) == first.rows.ndim
            if not spans_rows and all(type(x) is not Selection and x.ndim <= 2 for x in _tensors((args[1:], kwargs))):
                return self._by_row(function, args, kwargs, keep)
        if stem == "dropout" and not (kwargs.get("training", True) and kwargs.get("p", 1)):
            return first
        if is_pairwise or _is_element_wise(stem) or (name[:3] in ("__r", "__i") and _is_element_wise(stem[1:])):
            return self._element_wise(function, name, args, kwargs, keep)
        return refuse(name)

    def _common(self, tree: object) -> Tensor:
        keep, *others = (leaf.keep for leaf in leaves(tree) if type(leaf) is Selection)
        for other in others:
            if other is keep or self._key_of(other) == self._key_of(keep):
                continue
            if other.shape != keep.shape or not self._call(Tensor.item, ((other == keep).all(),), {}):
                refuse("work with another, whose mask differs")
        return keep

    def _product(self, left: Selection, right: Selection) -> Tensor:
        """A sum over the rows."""
        if not (left.is_transposed or left.rows.ndim == 1) or right.is_transposed or right.rows.ndim > 2:
            refuse("a product with a row or a column for each selected one")
        self._common((left, right))
        return _filled(left, 0).t() @ _filled(right, 0)

    def _einsum(self, equation: str, operands: list[Any], keep: Tensor) -> Any:
        given, arrow, result = equation.replace(" ", "").partition("->")
        terms = list(zip(given.split(","), operands, strict=True))
        row = next(term[0] for term, x in terms if type(x) is Selection)
        fits = all(row not in term[1:] and term.startswith(row) == (type(x) is Selection) for term, x in terms)
        if not (fits and arrow and row != "." and row not in result[1:]):
            refuse("an einsum in which its rows are not the first index")
        made = torch.einsum(equation, *map_leaves(operands, Selection, lambda selection: _filled(selection, 0)))
        return Selection(made, keep) if result.startswith(row) else made

    def _by_row(self, function: Any, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        divides = any(word in function.__name__ for word in ("div", "mod", "remainder"))

        def harmless(selection: Selection) -> Tensor:
            return _filled(selection, int(divides or selection.rows.is_floating_point()))  # 0 is a valid index.

        result = self._call(function, *map_leaves((args, kwargs), Selection, harmless))
        if isinstance(result, Tensor):
            return Selection(result, keep)
        return type(result)([Selection(each, keep) for each in result])

    def _element_wise(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        tensors = _tensors((args[:1] if name in ("to", "type_as") else args, kwargs))
        ndim, *others = {x.rows.ndim for x in tensors if type(x) is Selection} or {0}
        plain = [x for x in tensors if type(x) is not Selection]
        if not ndim and name in ("to", "type_as"):
            return self._call(function, *map_leaves((args, kwargs), Selection, lambda selection: selection.rows))
        if others or "out" in kwargs or any(x.ndim > ndim or (x.ndim == ndim and x.shape[0] != 1) for x in plain):
            refuse("work with a tensor of a fixed length")
        is_operator = name.startswith("__i") and name != "__invert__"
        in_place = kwargs.get("inplace") or is_operator or (name.endswith("_") and not name.endswith("__"))
        if in_place and (type(args[0]) is not Selection or args[0].is_aliased):
            refuse("a change in place")
        result = self._by_row(function, args, kwargs, keep)
        if in_place:
            args[0].rows = result.rows
            return args[0]
        if name in _CONVERSIONS and args[0].rows.dtype == result.rows.dtype:
            args[0].is_aliased = result.is_aliased = True
        return result

    def _along(self, function: Any, first: Selection, args: Any, kwargs: dict[str, Any]) -> Any:
        name, ndim = function.__name__, first.rows.ndim + (function.__name__ in ("unsqueeze", "stack"))
        place = 2 if name in _NORMS else 1
        dim = kwargs.get("dim", kwargs.get("axis", args[place] if len(args) > place else None))
        dims = range(ndim) if dim is None or type(dim) is bool or dim in ((), []) else [d % ndim for d in leaves(dim)]
        if 0 not in dims and all(type(x) is Selection for x in _tensors((args, kwargs))):
            result = self._by_row(function, args, kwargs, first.keep)
            if name in ("squeeze", "unsqueeze", "unbind"):
                for each in leaves((first, result)):
                    each.is_aliased = True
            return result
        if name == "squeeze" and dim is None and ndim > 1:  # Eager would drop the first too, if it is one row.
            return self._along(function, first, (first, tuple(range(1, ndim))), {})
        if name in _EXTREMES and (dim is None or name[0] == "a"):
            ops.check((~first.keep.any()).sum(), "RuntimeError", f"{name} was asked for a selection of no elements")
            return function(_filled(first, _EXTREMES[name]), *args[1:], **kwargs)
        order = kwargs.get("p", kwargs.get("ord", args[1] if len(args) > 1 else None)) if name in _NORMS else 0
        if name in _NEUTRAL or (name in _NORMS and (order in (None, "fro") or (type(order) is not str and order >= 0))):
            return function(_filled(first, _NEUTRAL.get(name, 0)), *args[1:], **kwargs)
        if name not in _MOMENTS or len(args) > 2 + (name == "mean"):
            refuse(f"{name} along its first dimension")
        rows = first.rows.to(kwargs.get("dtype") or first.rows.dtype)
        wide = Selection(rows.to(torch.promote_types(rows.dtype, torch.float32)), first.keep)
        count = first.keep.sum() * math.prod(rows.shape[d] for d in dims if d)
        moment = _filled(wide, 0).sum(list(dims), keepdim=True) / count
        if name != "mean":
            spare = kwargs.get("correction", int(kwargs.get("unbiased", dim is not False)))
            squares = _filled(Selection(wide.rows - moment, first.keep), 0).square().sum(list(dims), keepdim=True)
            moment = (squares / (count - spare).clamp(min=0)) ** (0.5 if name == "std" else 1)
        keeps_dims = kwargs.get("keepdim", args[2:] == (True,))
        return (moment if keeps_dims else moment.squeeze(list(dims))).to(rows.dtype)

    def _loss(self, function: Any, args: Any, kwargs: dict[str, Any], keep: Tensor) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given, reduction = dict(bound.arguments), bound.arguments["reduction"]
        scores, target = given["input"], given["target"]
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        if is_legacy or {type(scores), type(target)} != {Selection} or scores.rows.ndim < target.rows.ndim:
            refuse("a loss whose other side is not selected alike")
        if "ignore_index" in given and scores.rows.ndim < 2:
            refuse("the classes of one sample")
        if "ignore_index" in given and not target.rows.is_floating_point() and reduction != "none":
            return function(**given | {"input": _filled(scores, 0), "target": _filled(target, given["ignore_index"])})
        losses = self._by_row(function, (), given | {"reduction": "none"}, keep)
        if reduction == "mean" and function in (F.mse_loss, F.l1_loss) and type(given.get("weight")) is Selection:
            return _filled(losses, 0).sum() / _filled(given["weight"], 0).sum()
        if reduction == "batchmean":
            return _filled(losses, 0).sum() / keep.sum()
        return losses if reduction == "none" else self(getattr(torch, reduction), (losses,), {})

    def _reshaped(self, function: Any, first: Selection, args: Any, kwargs: dict[str, Any]) -> Selection:
        sizes, rows = list(leaves((args[1:], kwargs))), first.rows
        if function.__name__ in ("view", "reshape"):
            if type(sizes[0]) is not int and self._call(Tensor.item, (first.keep.sum(),), {}) == sizes[0]:
                sizes[0] = rows.shape[0]
            elif type(sizes[0]) is not int or sizes[0] != -1 or math.prod(rows.shape[1:]) % math.prod(sizes[1:]):
                refuse("a reshape that mixes its rows")
            made = rows.reshape(sizes)
        else:
            made = function(rows, *args[1:], **kwargs)
        keep = first.keep[:, None].expand(-1, made.shape[0] // rows.shape[0]).reshape(-1)
        result = Selection(made, first.keep if made.shape[0] == rows.shape[0] else keep)
        first.is_aliased = result.is_aliased = True
        return result

    def _indexed(self, tensor: Any, index: Any, *assigned: Any) -> Any:
        first, *rest = indices = index if type(index) is tuple else (index,)
        if assigned:
            is_masked = type(tensor) is not Selection and _is_mask(first, tensor) and not rest
            value = assigned[0]
            if not is_masked or type(value) is not Selection or value.rows.ndim != tensor.ndim - first.ndim + 1:
                refuse("an assignment")
            keep = self._common((value, Selection(value.rows, first.reshape(-1))))
            old = tensor.clone().flatten(0, first.ndim - 1)
            tensor.copy_(torch.where(_spread(keep, old), value.rows, old).reshape(tensor.shape))
            return None
        if type(tensor) is Selection:
            if type(first) is Selection and first.rows.dtype == torch.bool and first.rows.ndim == 1 and not rest:
                return Selection(tensor.rows, self._common((tensor, first)) & first.rows)
            taken = sum(x is not None for x in rest)
            is_whole = (first is ... and taken < tensor.rows.ndim) or (type(first) is slice and first == slice(None))
            if not is_whole or not all(map(_is_basic, rest)):
                refuse("indexing by position")
            result = Selection(tensor.rows[index], tensor.keep)
            tensor.is_aliased = result.is_aliased = True
            return result
        indices = (*_places(first), *rest) if _is_mask(first, tensor) else indices
        count = sum(type(x) is Selection for x in indices)
        ranks = {x.rows.ndim if type(x) is Selection and x.rows.dtype != torch.bool else 0 for x in indices[:count]}
        if len(ranks) > 1 or 0 in ranks or not all(map(_is_basic, indices[count:])):
            refuse("indexing of another dimension than the first")
        return self._by_row(Tensor.__getitem__, (tensor, indices), {}, self._common(indices))


def _places(mask: Tensor) -> list[Selection]:
    grids = torch.meshgrid(*(torch.arange(size, device=mask.device) for size in mask.shape), indexing="ij")
    keep = mask.bool().reshape(-1)
    return [Selection(grid.reshape(-1), keep) for grid in grids]


def _filled(selection: Selection, number: float) -> Tensor:
    rows = selection.rows
    if math.isinf(number) and not rows.is_floating_point():
        number = (
            number > 0 if rows.dtype == torch.bool else getattr(torch.iinfo(rows.dtype), "max" if number > 0 else "min")
        )
    return rows.masked_fill(~_spread(selection.keep, rows), number)


def _spread(keep: Tensor, rows: Tensor) -> Tensor:
    return keep.reshape(-1, *[1] * (rows.ndim - 1))


def _tensors(tree: object) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _is_mask(index: Any, tensor: Tensor) -> bool:
    is_plain = isinstance(index, Tensor) and type(index) is not Selection
    return is_plain and index.dtype == torch.bool and index.ndim > 0 and index.shape == tensor.shape[: index.ndim]


def _is_basic(index: object) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def _is_element_wise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return name in _ELEMENT_WISE or (
        callable(packet) and any(torch.Tag.pointwise in op.tags for op in overloads_of(packet))
    )
