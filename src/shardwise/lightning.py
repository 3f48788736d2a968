"""Sharded training with Lightning. Pass `strategy=sw.lightning.Strategy()` to its Trainer."""

from shardwise.integrations.lightning import Strategy

__all__ = ["Strategy"]
