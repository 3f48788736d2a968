"""Where a tensor's elements lie in its memory. That tells which tensors overlap, and how to take a view again."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from shardwise.ir.layout.layout import Shape
from shardwise.ir.views import memory_order


class Geometry(NamedTuple):
    """The position, shape and strides of a tensor in its storage.

    `start` and `end` are in bytes. For a sharded tensor, they refer to the memory that the whole would have.
    """

    start: int
    end: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    is_conj: bool
    is_neg: bool

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.element_size()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        start = int(tensor.storage_offset()) * itemsize
        end = start + (last + 1) * itemsize if tensor.numel() else start
        return Geometry(start, end, tensor.dtype, shape, strides, tensor.is_conj(), tensor.is_neg())

    @property
    def is_dense(self) -> bool:
        """Whether the bytes from `start` to `end` are exactly the tensor's values, in some order."""
        return memory_order(self.shape, self.strides) is not None and not self.is_conj and not self.is_neg

    def contains(self, other: "Geometry") -> bool:
        """Whether `other` can be taken as a view of a copy of this tensor."""
        if other.start < self.start or other.end > self.end:
            return False
        return other == self or (self.is_dense and (other.start - self.start) % other.dtype.itemsize == 0)

    def overlaps(self, other: "Geometry") -> bool:
        """Whether the two tensors share a byte. Their ranges may interleave without that, as a matrix's columns do."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        origin = np.empty(1, np.uint8)
        return bool(np.shares_memory(self._as_array(origin), other._as_array(origin)))

    def _as_array(self, origin: Any) -> Any:
        """Make a NumPy array with this tensor's byte offsets from `origin`. It has no memory, so never read it."""
        first = as_strided(origin, (self.start + 1,), (1,))[self.start :]
        itemsize = self.dtype.itemsize
        return as_strided(first, (*self.shape, itemsize), (*(stride * itemsize for stride in self.strides), 1))

    def view_of(self, dense: Tensor, start: int) -> Tensor:
        """Take the view with this geometry of `dense`, a plain or sharded tensor with the bytes from `start` on."""
        skipped = self.start - start
        if dense.dtype != self.dtype:
            raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
            dense = raw[skipped : self.end - start].view(self.dtype)
            skipped = 0
        view = dense.as_strided(self.shape, self.strides, dense.storage_offset() + skipped // self.dtype.itemsize)
        if self.is_conj:
            view = view.conj()
        if self.is_neg:
            view = torch.ops.aten._neg_view.default(view)
        return view
