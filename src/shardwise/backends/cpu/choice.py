"""Choosing the fastest CPU kernels for matrix products and attention, by timing them on this machine.

No library is the fastest on every processor. MKL, for one, runs at half speed on some that are not Intel's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardwise._torch import onednn
from shardwise._torch.inductor import PythonKernels
from shardwise.backends.cpu import attention, four_bits, products, tiled_attention
from shardwise.comm.job import Job
from shardwise.ir.graph import Node, Value
from shardwise.measurements import Seconds, Subject, checked_timings, sample, undisturbed_median

PYTHON_KERNELS: PythonKernels = products.PYTHON_KERNELS | attention.PYTHON_KERNELS | tiled_attention.PYTHON_KERNELS
PYTHON_KERNELS |= four_bits.PYTHON_KERNELS
# For each of our operators that calls C++ of ours, the library in `building.py` that it needs.
LIBRARY_FOR = {
    **dict.fromkeys(("tiled_product", "tiled_attention", "tiled_attention_backward"), "tiles"),
    "few_rows": "few_rows",
    "unpacked": "four_bits",
}

# How much slower each is in a real step than in our timing. There, oneDNN needs some operands transposed, and BLAS
# waits for those that are not in the CPU's cache.
_HANDICAPS = {"aten": 1.05, "onednn": 1.2, "tiled": 1}
_ATENS_ATTENTION, _TILED_ATTENTION = "aten attention", "tiled attention"
# A stored choice stays unless another kernel is this much faster. A choice that was made under load gives way sooner.
_WORTH_A_CHANGE, _WORTH_A_CHANGE_IF_SUSPECT = 1.15, 1.05


class Kernels(NamedTuple):
    """A choice of CPU kernels. One rank chooses for all, since replicas must round alike."""

    product: str = "aten"  # Or "onednn", or "tiled".
    tiles_attention: bool = False  # Whether our attention kernel replaces ATen's.

    def call_for(self, node: Node) -> tuple[Callable[..., Any], list[Value]] | None:
        """Return a function and other operands to give Inductor for the node and the nodes that only prepare it."""
        weight = products.int8_weight_of(node)
        return None if weight is None else (products.product_by_int8, [node.operands[0], weight])

    def replacement(self, node: Node) -> Callable[..., Any] | None:
        """Return the function to give Inductor in place of the node's operator, or None to keep that."""
        found: Callable[..., Any] | None = products.product_kernel(node, self.product)
        found = found or attention.attention_kernel(node) or attention.cache_attention(node)
        found = found or four_bits.unpacking_kernel(node)
        if found is None and self.tiles_attention:
            found = tiled_attention.tiled_attention(node)
        return found


def fastest_kernels() -> Kernels:
    """Return the fastest kernels for this machine. The timings are stored, and each process checks them once."""
    return _fastest_kernels(tuple(library_products()), torch.get_num_threads())


def library_products() -> list[str]:
    """The names of the kernels for a product that need no compiler."""
    if onednn.is_available() and torch.backends.mkldnn.enabled:
        return ["aten", "onednn"]
    return ["aten"]


@functools.cache
def _fastest_kernels(libraries: tuple[str, ...], threads: int) -> Kernels:
    names = [*libraries, "tiled"]
    key = "kernels", names, torch.__version__, threads
    subject = Subject(key, functools.partial(_time_kernels, names), _is_off, _summary)
    return _best(checked_timings(subject, Job(alone=True)))


def _time_kernels(names: list[str], rounds: int) -> Seconds:
    """Time each kernel on the three products of a linear layer in training, with its handicap; and time attention."""
    x, weight = (torch.ones(rows, 384, dtype=torch.float32, device="cpu") for rows in (128, 512))
    heads = torch.ones(2, 4, 256, 64, dtype=torch.float32, device="cpu")

    def layer(multiply: Callable[..., torch.Tensor]) -> None:
        y = multiply(x, weight.t())
        multiply(y, weight)
        multiply(y.t(), x)

    actions: dict[str, Callable[[], object]] = {
        name: functools.partial(layer, products.MULTIPLY[name]) for name in names
    }
    actions[_TILED_ATTENTION] = lambda: tiled_attention.attend(heads, heads, heads, None, True, None)
    atens = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    actions[_ATENS_ATTENTION] = lambda: atens(heads, heads, heads, is_causal=True)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        samples = sample(actions, rounds)
    return {name: undisturbed_median(times) * _HANDICAPS.get(name, 1) for name, times in samples.items()}


def _best(seconds: Seconds) -> Kernels:
    product = min((name for name in _HANDICAPS if name in seconds), key=seconds.__getitem__)
    return Kernels(product, seconds[_TILED_ATTENTION] < seconds[_ATENS_ATTENTION])


def _names_of(kernels: Kernels) -> list[str]:
    return [kernels.product, _TILED_ATTENTION if kernels.tiles_attention else _ATENS_ATTENTION]


def _is_off(stored: Seconds, fresh: Seconds, is_suspect: bool) -> bool:
    """Whether fresh timings show that a kernel which the stored ones chose is clearly not the fastest."""
    margin = _WORTH_A_CHANGE_IF_SUSPECT if is_suspect else _WORTH_A_CHANGE
    pairs = zip(_names_of(_best(stored)), _names_of(_best(fresh)), strict=True)
    return any(fresh[chosen] > margin * fresh[fastest] for chosen, fastest in pairs)


def _summary(seconds: Seconds) -> str:
    timings = ", ".join(f"{name} {time * 1e3:.2f} ms" for name, time in seconds.items())
    return f"the fastest kernels are {' and '.join(_names_of(_best(seconds)))} ({timings})"
