"""Every private torch name that shardwise uses. Each has a contract test."""
