"""Live modules and optimizers whose tensors are sharded."""

import shardwise.state.eager_ops  # noqa: F401  Gives sharded tensors their operators.
