"""The one agreed answer to "may this step change state?": checksums of the batch, counts of faults, and reads."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.spmd.program import RuntimeChecks
from shardwise.errors import RankError
from shardwise.ir.graph import Value
from shardwise.ir.ops import ERRORS
from shardwise.source import user_line

SAME_LOSS = (
    "Every rank must compute the same loss from whole outputs. If each computes that of its own rows, compile with "
    'outputs="local", and the losses add up; such a loss takes a parameter from the module, not from a whole output.'
)

READ_CODES = {torch.float64: "d", torch.int64: "q", torch.bool: "?"}

Verify = Callable[[list[Any]], object]

_ROUNDING = 1e-2  # Of a norm. It allows for bfloat16.
_PRIME = 32_749  # Its square fits the 32 bits in which Triton works out indices.
_LOW_BITS = 0xFFFF_FFFF
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGE_BYTES, _SAMPLE_STEP = 2**18, 127


def checksum(tensor: Tensor) -> Tensor:
    """Depends on every element's bits and position. Each term is 32 bits wide, so the sum cannot overflow."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = (tensor.view(_SAME_WIDTH[tensor.itemsize]) if tensor.is_floating_point() else tensor).long().reshape(-1)
    bits = bits ^ (bits >> 29) if tensor.itemsize == 8 else bits
    bits = (bits ^ torch.arange(bits.shape[0], device=bits.device) * 0x2545F491) & _LOW_BITS
    return ((bits ^ (bits >> 15)) * 0x735A2D97 & _LOW_BITS).sum()


def is_large_activation(value: Value) -> bool:
    return value.dtype.is_floating_point and value.nbytes >= _LARGE_BYTES


def sample(tensor: Tensor) -> Tensor:
    """Every so many elements. The step is a prime, so that no row or column is left out."""
    return tensor.reshape(-1)[::_SAMPLE_STEP]


def sketch(tensor: Tensor) -> Tensor:
    """A norm and a weighted sum. Rounding moves both by a small part of the norm, and other values by much more."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).float()
    # Unequal weights, so that tensors which differ only in their order are told apart.
    index = torch.arange(flat.shape[0], device=flat.device) % _PRIME
    weights = index * index % _PRIME / (_PRIME / 2) - 1
    return torch.stack([(flat * flat).sum().sqrt(), (flat * weights).sum()])


def sketch_bits(tensor: Tensor) -> tuple[Tensor, ...]:
    return sketch(tensor).double().view(torch.int64).unbind()


def check_vector(terms: list[Tensor], reads: list[Tensor], device: torch.device) -> Tensor:
    parts = [torch.stack([term.to(device) for term in terms])] if terms else []
    parts += [(x.view(torch.int64) if x.is_floating_point() else x.long()).to(device) for x in reads]
    return torch.cat(parts) if reads else parts[0]


def enforce(checks: RuntimeChecks, ballots: Tensor, verify: Verify = len) -> None:
    """Raise what every other rank raises too, or nothing. `verify` gets the numbers that were read, as rank 0 has them.

    It comes before the faults, since those of a wrongly guessed path do not count.
    """
    by_rank = ballots.reshape(-1, ballots.shape[-1]).tolist()
    count = len(checks.checksummed) * (2 if checks.allows_rounding else 1)
    is_unanimous = by_rank.count(by_rank[0]) == len(by_rank)
    for index, name in enumerate(() if is_unanimous else checks.checksummed):
        if differing := [str(rank) for rank, terms in enumerate(by_rank) if _differ(checks, index, terms, by_rank[0])]:
            raise RankError(
                f"{name} holds different data on rank {', '.join(differing[:8])} than on rank 0, in {user_line()}. "
                f"{checks.remedy.format(name=name)} No state was changed."
            )
    if checks.reads:
        bits = by_rank[0][count + len(checks.assertions) :]
        form = "".join(f"{length}{code}" if code != "?" else "?7x" * length for code, length in checks.reads)
        verify(list(struct.unpack(f"<{form}", struct.pack(f"<{len(bits)}q", *bits))))
    for index, (error, message, source) in enumerate(checks.assertions, count):
        if any(terms[index] for terms in by_rank):
            failure = ERRORS[error](f"{message} (at {source or user_line()}). No state was changed.")
            vars(failure)["failed_check_at"] = source  # The step may have an `except` around that line.
            raise failure


def _differ(checks: RuntimeChecks, index: int, terms: list[int], first: list[int]) -> bool:
    if not checks.allows_rounding:
        return terms[index] != first[index]
    own, theirs = (struct.unpack("2d", struct.pack("2q", *each[2 * index : 2 * index + 2])) for each in (terms, first))
    return any(abs(x - y) > _ROUNDING * theirs[0] for x, y in zip(own, theirs, strict=True))
