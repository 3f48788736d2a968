"""The caller's tensors: the forms in which they come, and their way to and from a program's shards."""
