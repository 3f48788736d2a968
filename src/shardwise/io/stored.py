"""Tensors that are stored in files, and reading any box of one without reading the rest.

A box is a rectangular part of a tensor, given by its offset and its size along each dimension. A rank's shard of a
tensor consists of boxes, and so does a stored tensor. The two may be divided differently.
"""

import ctypes
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import FormatError
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.boxes import boxes_of

_BLOCK_BYTES = 2**20  # How much is copied or checked at a time. This much stays in the processor's cache.


class Checksum(NamedTuple):
    """The CRC-32 of `length` bytes of a file, from byte `start`."""

    start: int
    length: int
    crc32: int


class FileExtent(NamedTuple):
    """Where the elements of a box are in a file. The first is at byte `start`."""

    path: Path
    start: int
    strides: Shape | None = None  # Counted in elements. None means row-major order.
    checksum: Checksum | None = None


class Piece(NamedTuple):
    """One stored box of a tensor. `find` may read from the file, so only the ranks that need the box call it."""

    offset: Shape
    shape: Shape
    find: Callable[[], FileExtent]


class StoredTensor(NamedTuple):
    """A tensor whose values are still in files. Its pieces cover it exactly once."""

    name: str
    shape: Shape
    dtype: torch.dtype
    pieces: Sequence[Piece]

    def read_into(self, tensor: Tensor) -> None:
        """Fill this rank's boxes of `tensor`, which may have another dtype and any device."""
        for offset, box in boxes_of(tensor):
            self.read_box(offset, box)

    def read_box(self, offset: Shape, out: Tensor) -> None:
        """Fill `out` with the box that starts at `offset` and has the shape of `out`."""
        for piece in self.pieces:
            if (shared := _overlap(offset, tuple(out.shape), piece.offset, piece.shape)) is None:
                continue
            path, start, strides, _ = piece.find()
            strides = _row_major(piece.shape) if strides is None else strides
            skipped = zip(shared, piece.offset, strides, strict=True)
            start += self.dtype.itemsize * sum((span.start - at) * step for span, at, step in skipped)
            part = out[tuple(slice(s.start - at, s.stop - at) for s, at in zip(shared, offset, strict=True))]
            with _opened(path) as file:
                _read(file, start, strides, self.dtype, part)

    def verify(self, tensor: Tensor) -> None:
        """Raise `FormatError` if a piece that this rank needs for `tensor` cannot be found or is damaged.

        A rank computes the checksums only of pieces whose first element it holds, so that the ranks divide that work.
        """
        for offset, box in boxes_of(tensor):
            for piece in self.pieces:
                if (shared := _overlap(offset, tuple(box.shape), piece.offset, piece.shape)) is None:
                    continue
                path, _, _, checksum = piece.find()
                is_mine = tuple(span.start for span in shared) == piece.offset
                if is_mine and checksum is not None and _crc32(path, checksum) != checksum.crc32:
                    raise FormatError(f"{path} is damaged: the bytes of {self.name} do not match their checksum.")


def _overlap(offset: Shape, shape: Shape, other_offset: Shape, other_shape: Shape) -> list[range] | None:
    """What two boxes share along each dimension, or None if they do not meet."""
    sides = zip(offset, shape, other_offset, other_shape, strict=True)
    shared = [range(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in sides]
    return shared if all(shared) else None


def _row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor of this shape."""
    strides = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}.") from error


def _read(file: BinaryIO, start: int, strides: Shape, dtype: torch.dtype, out: Tensor) -> None:
    """Fill `out` from the elements that the file has at byte `start`, with these strides and this dtype.

    If they are laid out just like `out`, they are read straight into it. Otherwise they pass through a small buffer,
    and a box that spans too many bytes for that is halved first.
    """
    long_dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    span = 1 + sum((out.shape[dim] - 1) * strides[dim] for dim in long_dims)
    is_as_stored = out.dtype == dtype and all(out.stride(dim) == strides[dim] for dim in long_dims)
    if is_as_stored and out.is_cpu and span == out.numel() and not (out.is_conj() or out.is_neg()):
        _read_exactly(file, start, memory_of(out))
    elif span * dtype.itemsize <= _BLOCK_BYTES:
        block = torch.empty(span, dtype=dtype, device="cpu")
        _read_exactly(file, start, memory_of(block))
        out.copy_(block.as_strided(out.shape, strides))
    else:
        dim = max(long_dims, key=lambda dim: strides[dim])
        first, second = out.chunk(2, dim)
        _read(file, start, strides, dtype, first)
        _read(file, start + first.shape[dim] * strides[dim] * dtype.itemsize, strides, dtype, second)


def memory_of(dense: Tensor) -> memoryview:
    """Return the bytes of a dense CPU tensor, without copying them.

    `numpy()` lacks some dtypes, and would forbid resizing the storage from then on.
    """
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")


def _read_exactly(file: BinaryIO, start: int, memory: memoryview) -> None:
    file.seek(start)
    while memory:
        if not (count := file.readinto(memory)):  # type: ignore[attr-defined]
            raise FormatError(f"{file.name} is cut short. Copy or download it again.")
        memory = memory[count:]


def _crc32(path: Path, checksum: Checksum) -> int:
    block, crc = memoryview(bytearray(min(_BLOCK_BYTES, checksum.length))), 0
    with _opened(path) as file:
        for done in range(0, checksum.length, _BLOCK_BYTES):
            part = block[: checksum.length - done]
            _read_exactly(file, checksum.start + done, part)
            crc = zlib.crc32(part, crc)
    return crc
