"""Converting the caller's tensors to a program's inputs, and its outputs back. Start at `shards.py`."""
