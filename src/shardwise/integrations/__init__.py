"""Adapters for other libraries. They use only the public names of shardwise."""
