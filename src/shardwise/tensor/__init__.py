"""Live modules and optimizers whose tensors are sharded."""

from shardwise.tensor import (
    eager_ops,  # noqa: F401
    private,  # noqa: F401
)
