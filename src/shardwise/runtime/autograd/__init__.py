"""Where a program meets eager autograd."""
