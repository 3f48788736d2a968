"""The classes and functions that pickles of plain data, arrays and tensors name, and what we call in their place.

Each is safe to call with any plain data. Where the real function is not, it has a narrower replacement here.
"""

import array
import datetime
import decimal
import fractions
import math
import pathlib
import random
import re
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwise._torch.checkpoint import TENSOR_MAKERS
from shardwise.io.checkpoint.pickles.names import Named, Refused, name_of
from shardwise.io.checkpoint.pickles.ordinary import CONTAINERS

_PATHS = (pathlib.Path, pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)

# The types that a pickle may call. They may also be values, as in `defaultdict(list)` or `dtype=np.float32`.
_TYPES: tuple[Any, ...] = (
    *CONTAINERS,
    *(bool, int, float, complex, str, bytes, bytearray, range, slice, array.array, types.SimpleNamespace),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random, *_PATHS),
    *(torch.Size, torch.device, torch.Generator),
    *(np.random.SeedSequence, *_BIT_GENERATORS, *np.sctypeDict.values()),
)
TYPES: dict[str, type] = {name_of(cls): cls for cls in _TYPES}
# Names that differ between the versions of Python and NumPy.
TYPES |= {f"{module}.{cls.__name__}": cls for module in ("pathlib", "pathlib._local") for cls in _PATHS}
TYPES |= {"numpy.bool": np.bool_, "numpy.bool_": np.bool_}

# The types whose own `__setstate__` is safe to call with plain data.
WITH_STATE = (
    *(uuid.UUID, random.Random, torch.Generator),
    *(np.random.RandomState, np.random.Generator, np.random.SeedSequence, *_BIT_GENERATORS),
)


def constant(module: str, name: str) -> object | None:
    """Return the dtype, layout or other constant that is pickled under this name, or None."""
    if (module, name) == ("builtins", "Ellipsis"):
        return ...
    found = vars(torch).get(name.removeprefix("torch.")) if module == "torch" else None
    return found if type(found) in (torch.dtype, torch.memory_format, torch.qscheme, torch.layout) else None


def _bytes(text: str, encoding: str) -> bytes:
    """Replaces `_codecs.encode`, through which protocol 2 stores bytes."""
    if encoding != "latin1":
        raise ValueError(f"bytes are stored in the encoding {encoding!r}")
    return text.encode("latin1")


def _dtype(code: str, align: bool = False, copy: bool = True) -> Any:
    """Replaces `numpy.dtype`. It always makes a copy, since the pickle goes on to set the dtype's state."""
    if type(code) is not str:
        raise ValueError("a NumPy dtype has no code")
    return np.dtype(code, bool(align), True)


def _empty_array(cls: Any, shape: object, code: object) -> Any:
    """Replaces NumPy's `_reconstruct`. The array gets its real shape and dtype later, with its state."""
    if type(cls) is Named:
        if cls.name != "numpy.ndarray":
            raise cls.refusal("is a subclass of NumPy's array")
        cls = np.ndarray
    return np.ndarray.__new__(cls, (0,), np.int8)


def _scalar(dtype: Any, data: bytes) -> Any:
    """Replaces NumPy's `scalar`, and refuses dtypes that hold objects."""
    if dtype.hasobject:  # The bytes would be taken for pointers.
        raise Refused("numpy.ndarray", "would hold objects in a scalar")
    if not dtype.itemsize:
        return dtype.type()
    return np.frombuffer(data, dtype, count=1).copy()[0]


def _bit_generator(kind: Any = "MT19937") -> Any:
    """Return a NumPy bit generator. Different versions of NumPy have pickled its name, its class or an instance."""
    if isinstance(kind, np.random.BitGenerator):
        return kind
    for cls in _BIT_GENERATORS:
        if kind is cls or kind == cls.__name__:
            return cls()
    raise ValueError("it has an unknown kind of NumPy generator")


# By the name of a function in a pickle, what we call in its place.
MAKERS: dict[str, Callable[..., Any]] = {
    **TENSOR_MAKERS,
    "_codecs.encode": _bytes,
    "re._compile": re.compile,
    "zoneinfo.ZoneInfo._unpickle": lambda key, _: zoneinfo.ZoneInfo(key),
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": lambda kind, *_: np.random.Generator(_bit_generator(kind)),
    "numpy.random._pickle.__randomstate_ctor": lambda kind, *_: np.random.RandomState(_bit_generator(kind)),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": lambda *_: np.random.SeedSequence(0),
}


def set_dtype_state(dtype: Any, state: tuple[Any, ...]) -> None:
    """Set a dtype's pickled state, and check that it is consistent.

    NumPy accepts any size and flags, and could then take an array's bytes for pointers.
    """
    dtype.__setstate__(state)
    if dtype.names is not None:
        formats = [dtype.fields[name][0] for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        fields: Any = {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
        expected = np.dtype(fields, align=dtype.isalignedstruct)
    else:
        expected = np.dtype(dtype.subdtype or dtype.str)
    if (dtype.kind, dtype.itemsize, dtype.flags) != (expected.kind, expected.itemsize, expected.flags):
        raise ValueError("a NumPy dtype contradicts itself")


def set_array_state(values: Any, state: tuple[Any, ...]) -> None:
    """Set an array's pickled state, after checking that an array of objects has the right number of them."""
    _, shape, dtype, _, data = state
    if dtype.hasobject and (type(data) is not list or len(data) != math.prod(shape)):  # NumPy would read past its end.
        raise ValueError("an array of objects has the wrong number of them")
    np.ndarray.__setstate__(values, state)
