"""Eager code on sharded tensors outside a section, where the other ranks may or may not be running it too.

Reads use a collective if all ranks turn out to be there, and the peers' servers if not. Both give the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.tracing import schema_of
from shardwise.source import user_line
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.recipes import (
    Blank,
    Computed,
    Constant,
    Form,
    Published,
    Recipe,
    Unknown,
    digest_of,
    digest_of_values,
)
from shardwise.trees import map_leaves

# The flags of a meeting.
EAGER, SCRIPT, UNSETTLED = range(3)

_SECONDS, _BYTES_A_SECOND = 0.1, 2**26  # How long it is worth waiting for the other ranks, to move that much.
_DEEPEST = 64
_MOST_READS_BEHIND = 16
_MOST_COPIED_BYTES = 2**24
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
_MAKES_ALIKE = ("zeros_like", "ones_like", "full_like", "empty_like", "new_empty", "new_empty_strided")


def form_of(tensor: Any) -> Form:
    return Form(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.placement)


def recipe_of(tensor: Any) -> Recipe:
    """Of a `ShardedTensor`, as it is now."""
    entry = ledger.entry_of(tensor.local)
    if entry is None:
        return Unknown("not noted")
    if entry.recipe is not None:
        return entry.recipe
    assert entry.key is not None
    return Published(entry.key, form_of(tensor))


def may_be_private(tensor: Any) -> bool:
    """Whether an operator has made it since the last section, which the other ranks need not have run."""
    entry = ledger.entry_of(tensor.local)
    return entry is not None and entry.key is None and recipe_of(tensor).is_readable


def all_ranks_are_here(what: object, nbytes: int) -> bool:
    """Whether they have all come to do this. If so, they may make collectives."""
    job = ledger.job
    if job is None or job.meetings is None or not job.is_current:
        return False
    outcome = job.meetings.attend(digest_of(what), [True], user_line(), _SECONDS + nbytes / _BYTES_A_SECOND)
    return outcome is not None and outcome.is_unanimous


def all_ranks_come(what: object, seconds: float) -> bool:
    """As `all_ranks_are_here`, for work that is worth waiting for ranks that are still busy with earlier reads."""
    job = ledger.job
    if job is None or job.meetings is None or not job.is_current:
        return False
    for _ in range(_MOST_READS_BEHIND):  # A rank that has come for a read goes on alone, and may be here next.
        outcome = job.meetings.attend(digest_of(what), [True], user_line(), seconds, insists=True)
        if outcome is None or outcome.is_unanimous:
            return outcome is not None
    return False


def describe(calls: object) -> object:
    """Equal on ranks that are about to compute the same."""

    def described(leaf: Any) -> object:
        if isinstance(leaf, torch.device):
            return leaf.type
        return recipe_of(leaf).digest if _is_sharded(leaf) else digest_of_values(leaf)

    return map_leaves(calls, (Tensor, torch.device), described)


def must_read_alone(tensors: Sequence[Any], purpose: str) -> bool:
    """Otherwise the caller makes a collective. Call it between sections, or in one."""
    if ledger.in_section:
        return False
    recipes = list(map(recipe_of, tensors))
    if not all(recipe.is_readable for recipe in recipes) or not ledger.is_serving:
        return False
    if all(recipe.digest in ledger.wholes for recipe in recipes):
        return True
    return not all_ranks_are_here((purpose, [x.digest for x in recipes]), sum(tensor.nbytes for tensor in tensors))


def read_whole(tensor: Any, device: torch.device | None = None) -> Tensor:
    """A plain copy with the same strides, by default on the same device."""
    recipe, device = recipe_of(tensor), device or tensor.device
    with torch.no_grad():
        if (kept := ledger.wholes.get(recipe.digest)) is not None:
            whole = kept.to(device, copy=True)
        elif type(recipe) is Published:
            whole = recipe.on_the_host(ledger.read).to(device)
        else:
            whole = recipe.whole(ledger.read).to(device)
        if whole.stride() == tensor.stride():
            return whole
        return whole.new_empty_strided(tensor.shape, tensor.stride()).copy_(whole)


def read_shards(tensor: Any, ranks: list[int]) -> list[Tensor]:
    with torch.no_grad():
        return recipe_of(tensor).shards(ledger.read, form_of(tensor), ranks)


def before_writing(tensor: Any) -> None:
    ledger.keep_published(tensor.local, recipe_of(tensor))


def note_values(tensor: Any, whole: Tensor) -> None:
    """A sharded tensor has got its part of a plain one, which the other ranks may not have."""
    ledger.set_recipe(tensor, _operand(whole))


def settle_large_writes() -> None:
    """Recipes keep a copy of each plain tensor that was written, which in `load_state_dict` would be the whole model.

    If all ranks have written the same, a section publishes that, and the copies go.
    """
    if ledger.copied_bytes >= _MOST_COPIED_BYTES and not ledger.in_section and backward_pass() is None:
        nbytes, ledger.copied_bytes = ledger.copied_bytes, 0
        if all_ranks_are_here(("large writes", ledger.pending_digest()), nbytes):
            section("the settling of eager writes", ledger.job).close()


class Call:
    """An operator that is about to run on the shards. `written_by` gives the tensors that a call of it writes to."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any], written_by: Callable[..., list[Any]]) -> None:
        self._op, self._written_by, name = op, written_by, schema_of(op).name
        self._written = written_by(op, args, kwargs)
        self._arguments = map_leaves((args, kwargs), Tensor, _operand)
        if name in _OVERWRITES or name in _MAKES_ALIKE:
            blank = map_leaves(args[0], Tensor, lambda tensor: Blank(form_of(tensor)))
            self._arguments = (blank, *self._arguments[0][1:]), self._arguments[1]
        for tensor in filter(_is_sharded, self._written):
            before_writing(tensor)

    def note_results(self, results: list[Any]) -> None:
        for place, tensor in enumerate(self._written or results):
            if not _is_sharded(tensor):  # Such as a fused optimizer's count of steps.
                continue
            recipe: Recipe = Computed(self._op, self._arguments[0], self._arguments[1], place, self._written_by)
            if recipe.depth > _DEEPEST and recipe.is_readable:
                recipe = Constant(recipe.whole(ledger.read))
            ledger.set_recipe(tensor, recipe)


def _is_sharded(tensor: Tensor) -> bool:
    return "placement" in vars(tensor)


def _operand(tensor: Any) -> Recipe:
    if _is_sharded(tensor):
        return recipe_of(tensor)
    ledger.copied_bytes += tensor.nbytes
    return Constant(tensor)
