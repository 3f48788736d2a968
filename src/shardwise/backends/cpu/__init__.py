"""Kernels for the CPU, where ATen's are not the fastest, and the choice among them."""
