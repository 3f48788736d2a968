"""Mixtures of experts: their operators, sharding rules, graph rewrites and lowering."""
