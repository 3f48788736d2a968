"""How far a rank's state has come, so that a checkpoint never mixes two steps."""


class Progress:
    def __init__(self) -> None:
        self.updates = 0
        self.is_midway = False  # Outside an update, it says that an exception ended the last one.

    def begin_update(self) -> None:
        self.is_midway = True

    def end_update(self) -> None:
        self.updates, self.is_midway = self.updates + 1, False

    def __str__(self) -> str:
        return f"{'in the middle of' if self.is_midway else 'at the end of'} update {self.updates + self.is_midway}"
