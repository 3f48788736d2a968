"""Operators of our own that stand for a fused kernel in a graph."""
