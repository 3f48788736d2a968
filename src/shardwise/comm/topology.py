"""Decides which ranks talk to each other in the job's own exchanges, so that none has more than O(log N) partners.

There are two structures. The *tree* carries the exchanges of `exchanges.py` and `rendezvous.py`. Its leaves are groups
of `FAN` consecutive ranks, the first members of `FAN` such groups form a group one level up, and so on. The graph of
*neighbours* carries the watchdog's messages.
"""

FAN = 8  # The size of a group in the tree. With 8, the GPUs of a typical machine form one group.


def tree_groups(rank: int, size: int) -> list[tuple[int, ...]]:
    """Return the tree's groups that the rank is in, from the leaves up. Only a group's first member is in the next."""
    groups, step = [], 1
    while step < size and rank % step == 0:
        first = rank - rank % (step * FAN)
        groups.append(tuple(range(first, min(first + step * FAN, size), step)))
        step *= FAN
    return groups


def parent_of(rank: int, size: int) -> int | None:
    """Return the rank's parent in the tree, or None for rank 0."""
    return tree_groups(rank, size)[-1][0] if rank else None


def children_of(rank: int, size: int) -> list[int]:
    """Return the rank's children in the tree, in ascending order."""
    return [member for first, *others in tree_groups(rank, size) if first == rank for member in others]


def neighbours_of(rank: int, size: int) -> list[int]:
    """Return the ranks that this rank's watchdog connects to: its leaf group, and those a power of two away.

    That leaves many paths between any two ranks, so news gets past a rank that has died.
    """
    found = {(rank + sign * 2**power) % size for power in range(size.bit_length()) for sign in (1, -1)}
    return sorted(found.union(*tree_groups(rank, size)[:1]) - {rank})


def distance(first: int, second: int, size: int) -> int:
    """Return how far apart two ranks are, on a ring of all the ranks."""
    return min((first - second) % size, (second - first) % size)
