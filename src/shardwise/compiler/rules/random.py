"""Rewrites of the random operators, whose numbers do not depend on how a tensor is split.

Each number is a hash of a seed and the element's index in the whole tensor, so a rank can compute its own part alone.
The operator `shardwise::uniform` does that, and every other distribution is derived from it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.pointwise import require
from shardwise.compiler.rules.rule import Rule, letters, random_rewrite, rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.graph import Value

aten = torch.ops.aten

_LOW_BITS = 0xFFFF_FFFF

_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("uniform(Tensor seed, SymInt[] shape, ScalarType dtype) -> Tensor")


def _mix(bits: Tensor) -> Tensor:
    """Hash 32 bits, with constants found by Wellons' hash prospector. It works in int64 so that nothing overflows."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & _LOW_BITS
    return bits ^ (bits >> 15)


def _uniform_at(seed: Tensor, positions: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """Return numbers in [0, 1) for a grid of elements, given by their positions along each dimension of `shape`."""
    # Triton computes a pure function of positions in 32 bits if this rank's part is small enough, though the index in
    # the whole may not fit. Starting from a zero that depends on the seed prevents that.
    index = seed.new_zeros(()) if math.prod(shape) < 2**31 else seed & 0
    for along, size in zip(positions, shape, strict=True):
        index = index[..., None] * size + along
    bits = _mix((index + seed) & _LOW_BITS) ^ (seed >> 32)
    if math.prod(shape) > _LOW_BITS:
        bits = bits ^ ((index >> 32) & _LOW_BITS)
    bits = _mix(bits)
    return bits.double() * 2.0**-32 if dtype == torch.float64 else (bits >> 8).int().float() * 2.0**-24


def _whole_uniform(seed: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return _uniform_at(seed, [torch.arange(size, device=seed.device) for size in shape], shape, dtype)


_library.impl("uniform", _whole_uniform, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::uniform", lambda seed, size, t: seed.new_empty(size, dtype=t), lib=_library)


@rule(torch.ops.shardwise.uniform.default)
def _uniform_rule(seed: Value, shape: list[int], dtype: torch.dtype) -> Rule:
    term = letters(len(shape))

    def local(shard: Shard, seed: Tensor, shape: list[int], _: object) -> Tensor:
        along = [shard.positions(f).to(seed.device)[: shard.shape[dim]] for dim, f in enumerate(term)]
        return _uniform_at(seed, along, shape, dtype)

    return Rule(f"->{term}", local=local)


def _uniform(seed: Tensor, like: Tensor) -> Tensor:
    """Draw numbers in [0, 1) in the shape of `like`. They are float64 if it is, and otherwise float32."""
    if like.is_complex():
        raise NotImplementedError("complex random numbers")
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.ops.shardwise.uniform(seed.to(like.device), list(like.shape), dtype)


def _open_uniform(seed: Tensor, like: Tensor) -> Tensor:
    """Draw numbers in (-1, 1), symmetric about 0."""
    return _uniform(seed, like) * 2 - 1 + (2.0**-32 if like.dtype == torch.float64 else 2.0**-24)


def _empty_result(
    size: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    default: torch.dtype | None = None,
    **_: object,
) -> Tensor:
    """Make an empty tensor of the type that a factory would return. `size` is a shape, or a `_like` form's tensor."""
    if isinstance(size, Tensor):
        return torch.empty_like(size, dtype=dtype, device=device)
    return torch.empty(size, dtype=dtype or default, device=device)


@random_rewrite(aten.uniform.default)
def _uniform_between(seed: Tensor, like: Tensor, low: float = 0, high: float = 1, **_: object) -> Tensor:
    # Rounding to a short type must not reach the upper end.
    unit = _uniform(seed, like).clamp(max=1 - torch.finfo(like.dtype).eps / 2)
    return (unit if (low, high) == (0, 1) else unit * (high - low) + low).to(like.dtype)


@random_rewrite(aten.rand.default, aten.rand_like.default)
def _rand(seed: Tensor, size: Any, **options: Any) -> Tensor:
    return _uniform_between(seed, _empty_result(size, **options))


@random_rewrite(aten.normal_functional.default)
def _normal_like(seed: Tensor, like: Tensor, mean: Any = 0, std: Any = 1, **_: object) -> Tensor:
    return (torch.erfinv(_open_uniform(seed, like)) * math.sqrt(2) * std + mean).to(like.dtype)


@random_rewrite(aten.randn.default, aten.randn_like.default)
def _randn(seed: Tensor, size: Any, **options: Any) -> Tensor:
    return _normal_like(seed, _empty_result(size, **options))


@random_rewrite(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, aten.normal.float_float)
def _normal(seed: Tensor, mean: Any, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    if isinstance(std, Tensor):
        require(std >= 0, RuntimeError, "a standard deviation is negative")
    return _normal_like(seed, mean + std if size is None else _empty_result(size, **options), mean, std)


@random_rewrite(aten.log_normal.default)
def _log_normal(seed: Tensor, like: Tensor, mean: float = 1, std: float = 2, **_: object) -> Tensor:
    return _normal_like(seed, like, mean, std).exp()


@random_rewrite(aten.exponential.default)
def _exponential(seed: Tensor, like: Tensor, rate: float = 1, **_: object) -> Tensor:
    return (-torch.log1p(_open_uniform(seed, like)) + math.log(2)).clamp(min=2.0**-32).div(rate).to(like.dtype)


@random_rewrite(aten.cauchy.default)
def _cauchy(seed: Tensor, like: Tensor, median: float = 0, sigma: float = 1, **_: object) -> Tensor:
    return (torch.tan(_open_uniform(seed, like) * (math.pi / 2)) * sigma + median).to(like.dtype)


@random_rewrite(aten.geometric.default)
def _geometric(seed: Tensor, like: Tensor, p: float, **_: object) -> Tensor:
    return _exponential(seed, like.double(), -math.log1p(-p)).ceil().to(like.dtype)


@random_rewrite(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(seed: Tensor, like: Tensor, p: Any = None, **_: object) -> Tensor:
    p = like if p is None else p
    if isinstance(p, Tensor):
        require((p >= 0) & (p <= 1), RuntimeError, "a probability is not between 0 and 1")
    return (_uniform(seed, like) < p).to(like.dtype)


@random_rewrite(aten.rrelu_with_noise_functional.default)
def _rrelu(seed: Tensor, tensor: Tensor, noise: Tensor, low: float, high: float, training: bool, *_: object) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(tensor, (low + high) / 2), noise
    slopes = torch.where(tensor <= 0, _uniform_between(seed, tensor, low, high), 1)
    return tensor * slopes, slopes


@random_rewrite(aten.native_dropout.default)
def _dropout(seed: Tensor, tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return tensor, torch.ones_like(tensor, dtype=torch.bool)
    kept = _uniform(seed, tensor) < 1 - p
    return tensor * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def _integers(seed: Tensor, like: Tensor, bounds: Sequence[int]) -> Tensor:
    """Draw integers from 62 random bits each. `bounds` is the upper bound alone, or the lower and the upper."""
    low, high = [0, *bounds][-2:]
    bits = [(_uniform(seed ^ salt, like.double()) * 2.0**31).long() for salt in (0, 0x2545_F491_4F6C_DD1D)]
    return ((bits[0] << 31 | bits[1]) % min(high - low, 2**62) + low).to(like.dtype)


@random_rewrite(aten.randint.default, aten.randint.low)
def _randint(seed: Tensor, *args: Any, **options: Any) -> Tensor:
    *bounds, size = args
    return _integers(seed, _empty_result(size, default=torch.int64, **options), bounds)


@random_rewrite(aten.randint_like.default, aten.randint_like.low_dtype, aten.random.to, getattr(aten.random, "from"))
def _randint_like(seed: Tensor, like: Tensor, *bounds: int, **options: Any) -> Tensor:
    return _integers(seed, _empty_result(like, **options), bounds)


@random_rewrite(aten.randperm.default)
def _randperm(seed: Tensor, count: int, **options: Any) -> Tensor:
    like = _empty_result([count], default=torch.int64, **options)
    return _uniform(seed, like.double()).argsort(stable=True).to(like.dtype)


@random_rewrite(aten.multinomial.default)
def _multinomial(seed: Tensor, weights: Tensor, count: int, replacement: bool = False, **_: object) -> Tensor:
    weights = weights.double()
    require(weights >= 0, RuntimeError, "a probability is negative or NaN")
    require(weights.sum(-1) > 0, RuntimeError, "the probabilities sum to zero")
    if not replacement:  # The first arrivals in a race of exponential clocks.
        return (weights / _exponential(seed, weights)).topk(count).indices
    ends = weights.cumsum(-1)
    points = _uniform(seed, weights.new_empty(*weights.shape[:-1], count)) * ends[..., -1:]
    return torch.searchsorted(ends, points, right=True)
