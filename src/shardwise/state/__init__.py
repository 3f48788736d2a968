"""Live modules and optimizers whose tensors are sharded."""
