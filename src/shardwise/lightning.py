"""Lightning, sharded."""

from shardwise.integrations.lightning import Strategy

__all__ = ["Strategy"]
