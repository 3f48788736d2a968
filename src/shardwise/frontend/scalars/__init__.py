"""Python numbers that change from call to call, or that a step reads from tensors, and the branches on them."""
