"""The sequence numbers of autograd nodes. Of the nodes that are ready, backward runs the one with the highest first.

Each thread numbers the nodes that it makes from zero.
"""

from typing import Any

import torch


def next_sequence_number() -> int:
    """Return the number that this thread's next node will get."""
    return torch.autograd._get_sequence_nr()


def raise_sequence_number(node: Any, least: int) -> None:
    """Raise a node's number to at least `least`, so that backward runs it sooner."""
    if node._sequence_nr() < least:
        node._set_sequence_nr(least)
