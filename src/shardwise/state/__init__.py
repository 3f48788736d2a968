"""Live modules and optimizers whose tensors are sharded."""

from shardwise.state import eager_ops, private  # noqa: F401  They complete sharded tensors and the ledger.
