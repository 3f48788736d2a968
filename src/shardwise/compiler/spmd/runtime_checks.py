"""The run-time checks by which all ranks agree on whether a step may change the state.

A program gathers one vector from each rank (see `RuntimeChecks`). It has checksums of the inputs that must be equal on
all ranks, counts of failed assertions, and the scalars that Python reads. Most functions here are inlined into the
graph to make that vector. `enforce` reads it after the run.
"""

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

# What to tell the user if the gradients of a module's outputs differ among ranks.
SAME_LOSS = (
    "Every rank must compute the same loss from whole outputs. If each computes that of its own rows, compile with "
    'outputs="local", and the losses add up; such a loss takes a parameter from the module, not from a whole output.'
)

READ_CODES = {torch.float64: "d", torch.int64: "q", torch.bool: "?"}  # As `struct` names them.

Verify = Callable[[list[Any]], object]  # Gets the scalars that a run has read, and may raise.

_ROUNDING = 1e-2  # How far two sketches may differ, as a part of the norm. It allows for bfloat16.
_PRIME = 32_749  # Its square fits the 32 bits in which Triton works out indices.
_LOW_BITS = 0xFFFF_FFFF
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGE_BYTES, _SAMPLE_STEP = 2**18, 127


def checksum(tensor: Tensor) -> Tensor:
    """A number that depends on every element's bits and position. Its terms have 32 bits, so it cannot overflow."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    bits = tensor.view(_SAME_WIDTH[tensor.itemsize]) if tensor.is_floating_point() else tensor
    bits = bits.long().reshape(-1)
    if tensor.itemsize == 8:
        bits = bits ^ (bits >> 29)
    bits = (bits ^ torch.arange(bits.shape[0], device=bits.device) * 0x2545F491) & _LOW_BITS
    return ((bits ^ (bits >> 15)) * 0x735A2D97 & _LOW_BITS).sum()


def is_large_activation(value: Value) -> bool:
    return value.dtype.is_floating_point and value.nbytes >= _LARGE_BYTES


def sample(tensor: Tensor) -> Tensor:
    """Take evenly spaced elements, to check in place of all. The step is a prime, so no row or column is left out."""
    return tensor.reshape(-1)[::_SAMPLE_STEP]


def sketch(tensor: Tensor) -> Tensor:
    """Two numbers for comparing tensors that may differ by rounding: a norm, and a weighted sum.

    Rounding moves both by a small part of the norm, and different data moves them by much more.
    """
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).float()
    # Unequal weights, so that tensors which differ only in their order are told apart.
    index = torch.arange(flat.shape[0], device=flat.device) % _PRIME
    weights = index * index % _PRIME / (_PRIME / 2) - 1
    return torch.stack([(flat * flat).sum().sqrt(), (flat * weights).sum()])


def sketch_bits(tensor: Tensor) -> tuple[Tensor, ...]:
    """The two numbers of a `sketch`, as the bits of float64 in int64."""
    return sketch(tensor).double().view(torch.int64).unbind()


def check_vector(terms: list[Tensor], reads: list[Tensor], device: torch.device) -> Tensor:
    """Pack the checksums and counts in `terms`, and then the vectors in `reads`, into one int64 vector."""
    parts = [torch.stack([term.to(device) for term in terms])] if terms else []
    parts += [(x.view(torch.int64) if x.is_floating_point() else x.long()).to(device) for x in reads]
    return torch.cat(parts) if reads else parts[0]


def enforce(checks: RuntimeChecks, vectors: Tensor, verify: Verify) -> None:
    """Read all ranks' check vectors, and raise if a check has failed. Every rank raises the same error, or none does.

    `verify` gets the scalars that were read, as rank 0 has them. It comes before the assertions, since their failures
    do not count if the trace has guessed a branch wrongly.
    """
    by_rank = vectors.reshape(-1, vectors.shape[-1]).tolist()
    if by_rank.count(by_rank[0]) != len(by_rank):
        _compare_checksums(checks, by_rank)
    checksum_terms = len(checks.checksummed) * (2 if checks.allows_rounding else 1)
    if checks.reads:
        bits = by_rank[0][checksum_terms + len(checks.assertions) :]
        # Each bool was widened to 8 bytes.
        form = "".join("?7x" * length if code == "?" else f"{length}{code}" for code, length in checks.reads)
        verify(list(struct.unpack(f"<{form}", struct.pack(f"<{len(bits)}q", *bits))))
    for index, (error, message, source) in enumerate(checks.assertions, checksum_terms):
        if any(terms[index] for terms in by_rank):
            failure = ERRORS[error](f"{message} (at {source or user_line()}). No state was changed.")
            vars(failure)["failed_check_at"] = source  # The step may have an `except` around that line.
            raise failure


def _compare_checksums(checks: RuntimeChecks, by_rank: list[list[int]]) -> None:
    for index, name in enumerate(checks.checksummed):
        differing = [str(rank) for rank, terms in enumerate(by_rank) if _differ(checks, index, terms, by_rank[0])]
        if differing:
            raise RankError(
                f"{name} holds different data on rank {', '.join(differing[:8])} than on rank 0, in {user_line()}. "
                f"{checks.remedy.format(name=name)} No state was changed."
            )


def _differ(checks: RuntimeChecks, index: int, terms: list[int], first: list[int]) -> bool:
    """Whether two ranks' vectors show different data for the tensor with this index."""
    if not checks.allows_rounding:
        return terms[index] != first[index]
    own, theirs = (struct.unpack("2d", struct.pack("2q", *each[2 * index : 2 * index + 2])) for each in (terms, first))
    norm = theirs[0]
    return any(abs(x - y) > _ROUNDING * norm for x, y in zip(own, theirs, strict=True))
