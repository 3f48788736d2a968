"""Quantised tensors, seen as the plain tensors that they are made of."""
