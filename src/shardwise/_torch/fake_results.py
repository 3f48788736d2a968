"""A cache of the shapes and strides that ATen's operators give on fake tensors.

Repeated layers call the same operators on the same shapes, so this saves much of a trace's time. Torch has such a cache
too, but consulting it costs several times as much.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_PLAIN = {int, bool, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_META = torch.device("meta")
# With one of these tags, the types of an operator's arguments do not decide its result.
_NOT_BY_TYPE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}

Compute = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


class _Result(NamedTuple):
    """What is needed to make an operator's fake result again."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    is_view: bool  # Of the first argument.


def _call(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


class FakeResults:
    """Runs operators on fake tensors, and remembers their results' shapes.

    It is only for operators that write to no argument. Call it where `mode` would be the next to get the operator.
    """

    def __init__(self, mode: FakeTensorMode, compute: Compute = _call) -> None:
        self._mode = mode
        self._compute = compute
        self._known: dict[Hashable, _Result | None] = {}

    def __call__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key = op, torch.get_default_dtype(), self._key(args), tuple(kwargs), self._key(kwargs.values())
            known = self._known.get(key)
        except TypeError:
            return self._compute(op, args, kwargs)
        if known is None:
            returned = self._compute(op, args, kwargs)
            if key not in self._known:
                self._known[key] = _described(returned, op, args, kwargs)
            return returned
        return self._make(known, args[0] if known.is_view else None)

    def empty(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Make a fake tensor, which is contiguous if `strides` is None. Call it with no dispatch mode on."""
        with self._mode:
            if strides is None:
                return self(torch.ops.aten.empty.memory_format, (shape,), {"dtype": dtype, "device": device})
            return self(torch.ops.aten.empty_strided.default, (shape, strides), {"dtype": dtype, "device": device})

    def _make(self, result: _Result, base: torch.Tensor | None) -> FakeTensor:
        # The guards on this result were added when it was first computed.
        env = self._mode.shape_env
        with torch._C._DisableTorchDispatch(), nullcontext() if env is None else env.suppress_guards():
            data = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=_META)
            if base is not None:
                data.set_(base.untyped_storage(), result.offset, result.shape, result.strides)
            return FakeTensor(self._mode, data, result.device)

    def _key(self, items: Any) -> tuple[Hashable, ...]:
        """Return a hashable description of arguments, or raise TypeError if their results cannot be cached."""
        key: list[Any] = []
        for item in items:
            if (kind := type(item)) in _PLAIN:
                key += kind, item
            elif kind is list or kind is tuple or kind is torch.Size:
                key.append(self._key(item))
            elif kind is torch.SymInt:
                key += kind, item.node.expr
            elif _is_plain(item) and item.fake_mode is self._mode:
                geometry = item.shape, item.stride(), item.storage_offset()
                key += self._key(geometry) if item._has_symbolic_sizes_strides else geometry
                key += item.dtype, item.fake_device
            else:
                raise TypeError
        return tuple(key)


class RememberingFakeMode(FakeTensorMode):
    """A fake mode that has `FakeResults` in place of torch's cache, for code that calls the mode itself, like Inductor.

    Torch's cache would also give each result new symbolic numbers, which know none of the answers in `sym_nodes.py`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.cache_enabled = False
        self._results = FakeResults(self, self._computed)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _can_be_remembered(func) or any(kind is not FakeTensor for kind in types):
            return super().dispatch(func, types, args, kwargs)
        return self._results(func, args, kwargs or {})

    def _computed(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().dispatch(op, (FakeTensor,), args, kwargs)


@cache
def _can_be_remembered(op: object) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    return not op._schema.is_mutable and _NOT_BY_TYPE.isdisjoint(op.tags)


def _is_plain(x: object) -> bool:
    """Whether `x` is a dense fake tensor.

    Small constants are not, since the mode follows their values.
    """
    if not isinstance(x, FakeTensor) or x.constant is not None or x.layout != torch.strided:
        return False
    return not (x.is_conj() or x.is_neg() or x._is_zerotensor())


def _described(returned: Any, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result | None:
    """Describe an operator's result for the cache.

    Return None unless it is one tensor that the arguments' types decide.
    """
    if op.namespace != "aten" or not _is_plain(returned) or "as_strided" in op.name():
        return None
    given = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
    sharing = [x for x in given if x.untyped_storage()._cdata == returned.untyped_storage()._cdata]
    may_be_a_view = op.is_view or op is torch.ops.aten._unsafe_view.default
    is_view = may_be_a_view and len(given) == 1 and len(sharing) == 1 and returned is not args[0]
    offset = returned.storage_offset()
    if not is_view and (sharing or op.is_view or type(offset) is not int or offset):
        return None
    return _Result(returned.shape, returned.stride(), offset, returned.dtype, returned.fake_device, is_view)
