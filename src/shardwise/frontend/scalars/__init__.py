"""Python numbers that change from call to call, or that a step reads from tensors, and the branches on them.

A *traced scalar* is a float or an int whose arithmetic is recorded during a trace, so that one trace serves all of its
values. A learning rate is one. A *data-dependent* scalar is one that comes from a tensor, as `loss.item()` does, and so
has no value until the graph has run. Start at `traced.py`.
"""
