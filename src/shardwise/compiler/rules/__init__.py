"""The sharding rules: how each operator may be split. Importing the package registers them all."""

from shardwise.compiler.rules import (  # noqa: F401
    attention,
    batched,
    convolution,
    indexing,
    matmul,
    norms,
    per_rank,
    pointwise,
    quantised,
    random,
    reductions,
    shapes,
)
