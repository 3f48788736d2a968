"""Who talks to whom in the job's own exchanges, so that no rank has more than O(log N) partners."""

FAN = 8  # A node's GPUs are then one group.


def tree_groups(rank: int, size: int) -> list[tuple[int, ...]]:
    """The groups of a tree that the rank is in, from the leaves up. Only a group's first member is in the next."""
    groups, step = [], 1
    while step < size and rank % step == 0:
        first = rank - rank % (step * FAN)
        groups.append(tuple(range(first, min(first + step * FAN, size), step)))
        step *= FAN
    return groups


def parent_of(rank: int, size: int) -> int | None:
    return tree_groups(rank, size)[-1][0] if rank else None


def children_of(rank: int, size: int) -> list[int]:
    """In the order of the ranks below them."""
    return [member for first, *others in tree_groups(rank, size) if first == rank for member in others]


def neighbours_of(rank: int, size: int) -> list[int]:
    """Those that it watches. There are many paths between two ranks, so news gets past one that has died."""
    found = {(rank + sign * 2**power) % size for power in range(size.bit_length()) for sign in (1, -1)}
    return sorted(found.union(*tree_groups(rank, size)[:1]) - {rank})


def distance(first: int, second: int, size: int) -> int:
    return min((first - second) % size, (second - first) % size)
