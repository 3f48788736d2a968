"""Eager reads and writes of sharded tensors by a rank that does not know whether the other ranks are doing the same.

This is all code outside a section (see `ledger.py`). A read first holds a meeting (see `comm/meetings.py`), to find out
whether all ranks have come to the same read. If so, it uses a collective. If not, the rank *reads alone*: it fetches
the shards from the peers' server threads. Both ways give the same bits. A write changes only this rank's shard, and
leaves a recipe (see `recipes.py`) from which this rank can compute the whole new value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.source import user_line
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.recipes import (
    Blank,
    Computed,
    ConstantRecipe,
    Published,
    ShardedMeta,
    Unknown,
    ValueRecipe,
    digest_of,
    digest_of_values,
)
from shardwise.trees import map_leaves

# Indices of a meeting's flags. Each says that some rank:
EAGER = 0  # has come from this module, and goes on alone unless all have come for the same;
SCRIPT = 1  # has come with a DDP wrapper's script of collectives;
HAS_PENDING_TENSORS = 2  # has pending tensors in its ledger;
JOINT = 3  # wants to run a wrapper's joint program;
TRAINS_APART = 4  # is in a training step that runs without that program.

# A rank waits this long for the others to come, and one more second for each so many bytes that it has to move.
_WAIT_SECONDS = 0.1
_BYTES_PER_SECOND = 2**26
_MAX_RECIPE_DEPTH = 64  # A longer chain of operators is evaluated, and replaced by its result.
_MAX_READS_BEHIND = 16
_MAX_COPIED_BYTES = 2**24
# These operators do not read the values of their first argument.
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
_USES_ONLY_SHAPE = ("zeros_like", "ones_like", "full_like", "empty_like", "new_empty", "new_empty_strided")


def _meta_of(tensor: Any) -> ShardedMeta:
    return ShardedMeta(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.placement)


def recipe_of(tensor: Any) -> ValueRecipe:
    """Return the recipe for the present value of a `ShardedTensor`."""
    entry = ledger.entry_of(tensor.local)
    if entry is None:
        return Unknown("not noted")
    if entry.recipe is not None:
        return entry.recipe
    assert entry.key is not None
    return Published(entry.key, _meta_of(tensor))


def may_be_private(tensor: Any) -> bool:
    """Whether an operator has made the tensor since the last section. If so, the other ranks may not have it."""
    entry = ledger.entry_of(tensor.local)
    return entry is not None and entry.key is None and recipe_of(tensor).is_readable


def all_ranks_are_here(what: object, nbytes: int) -> bool:
    """Whether all ranks have come to the work that `what` describes. If so, they may go on with collectives.

    It waits only briefly, and longer for work that moves more bytes.
    """
    job = ledger.job
    if job is None or job.meetings is None or not job.is_current:
        return False
    outcome = job.meetings.attend(digest_of(what), [EAGER], user_line(), _WAIT_SECONDS + nbytes / _BYTES_PER_SECOND)
    return outcome is not None and outcome.is_unanimous


def all_ranks_come(what: object, seconds: float) -> bool:
    """Like `all_ranks_are_here`, but wait up to `seconds`, also for ranks that are still busy with earlier reads."""
    job = ledger.job
    if job is None or job.meetings is None or not job.is_current:
        return False
    for _ in range(_MAX_READS_BEHIND):  # A rank that has come for a read goes on alone, and may be here next.
        outcome = job.meetings.attend(digest_of(what), [EAGER], user_line(), seconds, insists=True)
        if outcome is None or outcome.is_unanimous:
            return outcome is not None
    return False


def describe(calls: object) -> object:
    """Describe operator calls with digests in place of tensors. Ranks about to compute the same get equal results."""

    def described(leaf: Any) -> object:
        if isinstance(leaf, torch.device):
            return leaf.type
        return recipe_of(leaf).digest if _is_sharded(leaf) else digest_of_values(leaf)

    return map_leaves(calls, (Tensor, torch.device), described)


def must_read_alone(tensors: Sequence[Any], purpose: str) -> bool:
    """Whether this rank must read the tensors by itself. If not, the caller must read them with a collective.

    Call it in a section, or inside `ledger.between_sections`. It may hold a meeting.
    """
    if ledger.in_section:
        return False
    recipes = list(map(recipe_of, tensors))
    if not all(recipe.is_readable for recipe in recipes) or not ledger.is_serving:
        return False
    if all(recipe.digest in ledger.wholes for recipe in recipes):
        return True
    return not all_ranks_are_here((purpose, [x.digest for x in recipes]), sum(tensor.nbytes for tensor in tensors))


def read_whole(tensor: Any, device: torch.device | None = None) -> Tensor:
    """Read a `ShardedTensor` alone. Return a plain copy with the same strides, by default on the same device."""
    recipe = recipe_of(tensor)
    device = device or tensor.device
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
    """Read these ranks' shards of a `ShardedTensor` alone."""
    with torch.no_grad():
        return recipe_of(tensor).shards(ledger.read, _meta_of(tensor), ranks)


def before_writing(tensor: Any) -> None:
    """Call this before a write outside a section, so that the other ranks can still read the published shard."""
    ledger.keep_published(tensor.local, recipe_of(tensor))


def note_values(tensor: Any, whole: Tensor) -> None:
    """Record that a sharded tensor has been given its part of `whole`, a plain tensor that other ranks may not have."""
    ledger.set_recipe(tensor, _operand_recipe(whole))


def publish_large_writes() -> None:
    """If eager code has copied many plain tensors into sharded ones, try to publish the results.

    Recipes keep a copy of each plain tensor that was written, which in `load_state_dict` would be the whole model. If
    all ranks have written the same, a section publishes that, and the copies are freed.
    """
    if ledger.copied_bytes >= _MAX_COPIED_BYTES and not ledger.in_section and backward_pass() is None:
        nbytes = ledger.copied_bytes
        ledger.copied_bytes = 0
        if all_ranks_are_here(("large writes", ledger.pending_digest()), nbytes):
            section("the publishing of eager writes", ledger.job).close()


class RecordedCall:
    """An operator call that is about to run on this rank's shards, recorded so that its results can be given recipes.

    Create it before the call, and use `note_results` after. `written_by` gives the tensors that a call writes to.
    """

    def __init__(self, op: OpOverload, args: Any, kwargs: dict[str, Any], written_by: Callable[..., list[Any]]) -> None:
        self._op = op
        self._written_by = written_by
        self._written = written_by(op, args, kwargs)
        self._args, self._kwargs = map_leaves((args, kwargs), Tensor, _operand_recipe)
        name = schema_of(op).name
        if name in _OVERWRITES or name in _USES_ONLY_SHAPE:
            blank = map_leaves(args[0], Tensor, lambda tensor: Blank(_meta_of(tensor)))
            self._args = (blank, *self._args[1:])
        for tensor in filter(_is_sharded, self._written):
            before_writing(tensor)

    def note_results(self, results: list[Any]) -> None:
        """Give a recipe to each sharded tensor that the call wrote to or, if it wrote to none, that it returned."""
        for place, tensor in enumerate(self._written or results):
            if not _is_sharded(tensor):  # Such as a fused optimizer's count of steps.
                continue
            recipe: ValueRecipe = Computed(self._op, self._args, self._kwargs, place, self._written_by)
            if recipe.depth > _MAX_RECIPE_DEPTH and recipe.is_readable:
                recipe = ConstantRecipe(recipe.whole(ledger.read))
            ledger.set_recipe(tensor, recipe)


def _is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `ShardedTensor`. That class cannot be imported here, since its module imports this one."""
    return "placement" in vars(tensor)


def _operand_recipe(tensor: Any) -> ValueRecipe:
    """Return a sharded operand's recipe, or for a plain operand a recipe that holds a copy of it."""
    if _is_sharded(tensor):
        return recipe_of(tensor)
    ledger.copied_bytes += tensor.nbytes
    return ConstantRecipe(tensor)
