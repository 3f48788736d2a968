"""Freeing the tensors that a failed trace leaves behind.

Its exceptions and their frames refer to each other in cycles, and those frames to all the frames above them. So the
tensors of that whole call would stay until Python's next full collection, which may be thousands of steps away.
"""

import gc


class Garbage:
    """Remembers that a collection is due. Set `exists` when a trace has failed."""

    def __init__(self) -> None:
        self.exists = False

    def collect(self) -> None:
        """Run a full collection if one is due. Call it at the start of a later call, when those frames have ended."""
        if self.exists:
            self.exists = False
            gc.collect()
