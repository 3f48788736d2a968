"""What each operator allows, one file for each family. Importing the package registers them all."""

from shardwise.rules import (  # noqa: F401
    attention,
    batched,
    convolution,
    experts,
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
