"""Running the code that Inductor generates for CUDA. Triton's interpreter runs each kernel, with NumPy."""

import linecache
import math
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile, config
from torch._inductor.runtime import triton_helpers
from triton.runtime.interpreter import TensorHandle

from hostcuda.runtime import on_host

_one_at_a_time = threading.Lock()  # The interpreter patches Triton's modules while it runs.
launches = []  # The names of the kernels that have run.


def _element_wise(function):
    def run(*operands):
        first = next(x for x in operands if isinstance(x, tl.tensor))
        values = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
        values = np.asarray(values).astype(bool if values.dtype == bool else first.handle.data.dtype)
        dtype = tl.int1 if values.dtype == bool else first.dtype
        return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, first.shape) if first.shape else dtype)

    return run


# The interpreter has none of CUDA's library of functions.
_FUNCTIONS = {
    name: getattr(np, name) for name in ("exp", "sqrt", "tanh", "log1p", "floor", "isnan", "isinf", "signbit")
}
_FUNCTIONS |= {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf), "pow": np.power}
_LIBDEVICE = SimpleNamespace(**{name: _element_wise(function) for name, function in _FUNCTIONS.items()})


class _Kernel:
    def __init__(self, name, source):
        file = f"<{name} {hash(source)}>"
        scope = {"__name__": name, "__file__": f"{name}.py"}
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), scope)
        scope["libdevice"], self._name, self._tuner = _LIBDEVICE, name, scope[name]

    def run(self, *args, stream):
        launches.append(self._name)
        for (place,), hints in self._tuner.triton_meta["configs"][0].items():
            if torch.is_tensor(args[place]) and ["tt.divisibility", 16] in hints and args[place].data_ptr() % 16:
                raise RuntimeError(f"{self._name} takes argument {place} to start at a multiple of 16 bytes")
        choice = self._tuner.configs[0]
        args, grid = self._tuner._interpret_args_grid([on_host(x) if torch.is_tensor(x) else x for x in args], choice)
        with _one_at_a_time, np.errstate(all="ignore"):
            self._tuner.fn[grid](*args, **choice.kwargs)


def _empty_strided(sizes, strides, dtype):
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


@contextmanager
def interpreting():
    patches = [
        mock.patch("torch.utils._triton.has_triton", return_value=True),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="imitated"),
        mock.patch("torch._C._cuda_getCurrentRawStream", create=True, return_value=0),
        mock.patch("torch._C._dynamo.guards._empty_strided_cuda", _empty_strided),
        mock.patch.object(CudaInterface, "is_triton_capable", return_value=True),
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        mock.patch.object(async_compile.AsyncCompile, "triton", lambda _, name, source, **__: _Kernel(name, source)),
        config.patch(compile_threads=1, autotune_local_cache=False, shape_padding=False),  # That one times kernels.
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
