"""Shards quantised weights that no plan has placed: as they are loaded, and when a library replaces one."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from shardwise.quantised.bitsandbytes import wrap
from shardwise.quantised.parts import is_composite, known_payloads, parts_of, payload_of
from shardwise.tensor import alone
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.recipes import digest_of_values
from shardwise.tensor.sharded import ShardedTensor, replace_contents
from shardwise.tensor.unplanned import placement_of_weight, share_in

_SECONDS = 5.0  # How long a rank waits for the others, which each have to quantise the weight first.


def keep_share(weight: Tensor, rank: int, ranks: int) -> None:
    """Shard each large part of a weight in place, with no communication. The weight must be the same on all ranks."""
    parts = parts_of(weight).values() if is_composite(weight) else [weight]
    for part in parts:
        if type(part) is not ShardedTensor and (placement := placement_of_weight(part, ranks)) is not None:
            replace_contents(part, share_in(placement, part.detach(), rank))


@cache
def split_replacements() -> None:
    """Register a hook, once, that shards a quantised weight which replaces a sharded one, if all ranks set it.

    Merging an adapter replaces every weight, and would otherwise leave each rank with the whole model.
    """
    nn.modules.module.register_module_parameter_registration_hook(_split_replacement)


def _split_replacement(layer: nn.Module, name: str, weight: Any) -> None:
    replaced = known_payloads.get(layer, {}).get(name)
    if type(replaced) is not ShardedTensor or weight is None or ledger.job is None:
        return
    wrap(weight, layer)
    if not is_composite(weight) or type(payload_of(weight)) is not Tensor:
        return
    digests = list(map(digest_of_values, parts_of(weight).values()))
    if ledger.in_section or alone.all_ranks_come(("a new quantised weight", digests), _SECONDS):
        with section("the splitting of a new quantised weight", ledger.job):
            keep_share(weight, ledger.job.rank, ledger.job.size)
    known_payloads[layer][name] = payload_of(weight)
