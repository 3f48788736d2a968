"""Tracks how far a rank's training state has come, so that a checkpoint never mixes two steps."""


class Progress:
    """Counts the updates of this rank's state, and knows whether one has begun but not ended."""

    def __init__(self) -> None:
        self.updates = 0
        self.is_midway = False  # If this is true outside an update, an exception ended the last one.

    def begin_update(self) -> None:
        self.is_midway = True

    def end_update(self) -> None:
        self.updates += 1
        self.is_midway = False

    def __str__(self) -> str:
        if self.is_midway:
            return f"in the middle of update {self.updates + 1}"
        return f"at the end of update {self.updates}"
