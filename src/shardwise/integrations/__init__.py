"""Adapters for other libraries. They use only `shardwise.extend` and the other public names of shardwise."""
