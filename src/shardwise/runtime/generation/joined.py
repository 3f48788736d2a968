"""Joining the calls of the ranks' own `generate` loops into one batch, so that they run together on the shards.

This serves the DDP wrapper. Each rank keeps its own options, random numbers and end, and only the model's work is
shared. That relies on what transformers promises of a batch: its rows are independent, and padding that the mask hides
changes nothing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.runtime.generation import steps
from shardwise.runtime.generation.decoder import Decoder
from shardwise.runtime.generation.steps import Inputs
from shardwise.runtime.generation.store import Store

_FROM_THE_ENCODER = ("encoder_outputs", "attention_mask")
_IDS, _POSITIONS = ("input_ids", "decoder_input_ids"), ("position_ids", "decoder_position_ids")
_KNOWN = {*_FROM_THE_ENCODER, *_IDS, *_POSITIONS, "decoder_attention_mask"}


class Prompts(NamedTuple):
    """The sizes of one rank's first call."""

    rows: int
    length: int
    source: int  # How many positions the encoder gave.
    limit: int  # The greatest length that it may reach.


def can_join(inputs: Inputs) -> bool:
    """Whether a first call has token ids, and only tensors whose meaning is known."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        ndim = 3 if name == "encoder_outputs" else 2
        if name not in _KNOWN or tensor.ndim != ndim:
            return False
    return not tensors.keys().isdisjoint(_IDS)


def can_pad(inputs: Inputs, prompts: list[Prompts]) -> bool:
    """Whether the prompts can be brought to one length. A model that is not told its positions may count padding."""
    return len({each.length for each in prompts}) == 1 or not inputs.keys().isdisjoint(_POSITIONS)


class JoinedBatch:
    """All ranks' rows as one batch. Every rank makes one, inside `decoder.running()`.

    It then calls `first` for its prompts, `next` for each token, and `finish` when its own loop has ended.
    """

    def __init__(self, decoder: Decoder, cache: Any, prompts: list[Prompts], job: Job) -> None:
        self._decoder, self._prompts, self._job = decoder, prompts, job
        self._mask_name = steps.mask_name(decoder.model)
        self._length = max(each.length for each in prompts)
        self._store = Store(cache, self._length + max(each.limit - each.length for each in prompts), job)
        start = sum(each.rows for each in prompts[: job.rank])
        self._own = slice(start, start + prompts[job.rank].rows)
        self._spec = ops.collective_spec("all_gather", (job.everyone,), name="the tokens of generate")
        self._inputs: Inputs = {}  # Those of the latest call.

    def first(self, inputs: Inputs) -> Any:
        """Pad and join the ranks' prompts, run them, and return this rank's logits."""
        own, ids = self._prompts[self._job.rank], steps.new_positions(inputs)
        masks = {self._mask_name: torch.ones_like(ids)}
        if own.source:
            masks["attention_mask"] = ids.new_ones(own.rows, own.source)
        self._inputs = dict(sorted((masks | inputs).items()))
        source = max(each.source for each in self._prompts)
        for name, value in self._inputs.items():
            if isinstance(value, Tensor):
                value = value.expand(own.rows, *value.shape[1:])
                # The encoder's positions are padded on the right, and the prompts on the left.
                is_source = own.source and name in _FROM_THE_ENCODER
                ends = (0, source - own.source) if is_source else (self._length - own.length, 0)
                value = value if value.ndim == 3 else value.long()
                self._inputs[name] = self._all_rows(F.pad(value, (0, 0) * (value.ndim - 2) + ends))
        return self._own_outputs(self._decoder.decoded(self._store, self._inputs, False), own.length)

    def next(self, inputs: Inputs) -> Any:
        """Join the ranks' next tokens, run them, and return this rank's logits."""
        self._exchange(inputs, is_active=True)
        return self._own_outputs(self._decoder.decoded(self._store, self._inputs, True), 1)

    @torch.no_grad()
    def finish(self) -> None:
        """Go on with this rank's share of the work, until all ranks' loops have ended."""
        while self._exchange({name: self._inputs[name][self._own] for name in self._by_token()}, is_active=False):
            self._decoder.decoded(self._store, self._inputs, True)

    def close(self) -> None:
        self._store.close(hands_back=False)

    def _by_token(self) -> list[str]:
        """Return the names of the inputs that are new for each token."""
        return [name for name in (*_IDS, *_POSITIONS) if name in self._inputs]

    def _exchange(self, inputs: Inputs, is_active: bool) -> bool:
        """Gather all ranks' latest tokens as the next call's inputs. Returns whether any rank still generates."""
        names, rows = self._by_token(), self._prompts[self._job.rank].rows
        columns = [inputs[name][:, -1].long().expand(rows) for name in names]
        joined = self._all_rows(torch.stack([*columns, torch.full_like(columns[0], is_active)], dim=1))
        self._inputs |= {name: joined[:, place, None].contiguous() for place, name in enumerate(names)}
        self._inputs[self._mask_name] = F.pad(self._inputs[self._mask_name], (0, 1), value=1)
        return is_active or bool(joined[:, -1].any())

    def _all_rows(self, own: Tensor) -> Tensor:
        """Gather a tensor's rows from all ranks, which may have different numbers of them."""
        if self._job.size == 1:
            return own.contiguous()
        missing = max(each.rows for each in self._prompts) - len(own)
        (stacked,) = ops.exchange([F.pad(own, (0, 0) * (own.ndim - 1) + (0, missing)).contiguous()], self._spec)
        return torch.cat([rows[: each.rows] for rows, each in zip(stacked, self._prompts, strict=True)])

    def _own_outputs(self, outputs: Any, length: int) -> Any:
        return type(outputs)(logits=outputs["logits"][self._own, -length:])
