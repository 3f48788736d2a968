"""Joining compiled programs to eager autograd, as a compiled module needs. Start at `module.py`."""
