"""Freeing what a failed trace leaves.

Its exceptions refer to their frames in circles, and those to all frames above them. So the tensors of that whole call
would stay until Python's next full collection, which may be thousands of steps away.
"""

import gc


class Garbage:
    def __init__(self) -> None:
        self.exists = False

    def collect(self) -> None:
        """At the start of a later call, when those frames have ended."""
        if self.exists:
            self.exists = False
            gc.collect()
