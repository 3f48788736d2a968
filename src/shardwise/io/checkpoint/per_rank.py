"""Loading values that differed between the ranks that saved, in a job with another number of ranks.

Nothing says which saved rank a new one stands for. So all get rank 0's values, and the user can also ask for every
rank's, to redistribute them.
"""

from typing import Any

import torch

from shardwise.errors import FormatError
from shardwise.io.checkpoint.folder import GRADIENTS, Folder
from shardwise.io.checkpoint.matching import Matcher, format_keys
from shardwise.io.checkpoint.objects import has_state
from shardwise.io.checkpoint.trees import key_of


class Loaded(dict[str, Any]):
    """What `sw.load` returns: the saved plain values, by keyword."""

    by_rank: dict[str, list[Any]]  # Each saved rank's value, if they differed and the job has another size now.


def keywords_to_read_by_rank(folder: Folder, objects: dict[str, Any], job_size: int) -> tuple[list[str], str]:
    """Return the keywords whose values are to be read for every saved rank, and a warning for the user or "".

    Raises `FormatError` if gradients that were yet to be applied differed, since rank 0's cannot stand for them.
    """
    if folder.rank_count == job_size:
        return [], ""
    ranks = f"the {folder.rank_count} ranks that saved {folder.path}, but this job has {job_size}"
    differing = {name: keys for name in objects if (keys := folder.differing.get(name))}
    if not differing:
        return [], ""
    for name, keys in differing.items():
        if any(key.startswith(f"{key_of(GRADIENTS)}.") for key in keys):
            raise FormatError(
                f"the gradients that {name} had yet to apply differed between {ranks}. Finish that step on "
                f"{folder.rank_count} ranks, or leave {name} out."
            )
    keys = sorted(key for own in differing.values() for key in own)
    warning = (
        f"{format_keys(keys)} differed between {ranks}. So every rank gets rank 0's. To share a value out anew, "
        'sw.load(path, name=None).by_rank["name"] lists what each rank had.'
    )
    return [name for name in differing if not _is_filled_in_place(objects[name])], warning


def match_every_rank(folder: Folder, names: list[str], matcher: Matcher) -> dict[str, list[Any]]:
    """Return each saved rank's value of each keyword. Afterwards the folder gives the last rank's values."""
    values: dict[str, list[Any]] = {name: [] for name in names}
    count = folder.rank_count or 1
    for rank in range(count):
        contents = folder.open_for(rank, count)
        for name in names:
            saved = folder.state(name, contents[name]["tree"])
            values[name].append(matcher.match(name, None, saved, contents[name], differs_by_rank=True))
    return values


def _is_filled_in_place(obj: object) -> bool:
    """Whether a load fills this object in place, rather than only returning the saved value."""
    return has_state(obj) or isinstance(obj, (torch.Tensor, torch.Generator, dict, list))
