"""The functions that are traced for `generate`, and the cache that the model sees inside them.

The keys and values of all layers that have the same form are stacked in one *buffer*, of shape [slots, rows, heads,
positions, width]. A *slot* holds one layer's keys, or its values. So a call has few tensors, each of which costs time
at every token.
"""

import inspect
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from shardwise._torch import tracing
from shardwise.frontend.guards.opaque import opaque

SLOTS, ROWS, POSITIONS = 0, 1, 3  # Dimensions of a buffer.
_LOGITS_STEP = 32

Inputs = dict[str, Any]


class CacheBuffer(NamedTuple):
    """The form of the keys or values in one buffer. `is_cross` is for cross-attention; `window`, for a sliding one."""

    is_cross: bool
    window: int | None
    heads: int
    width: int
    dtype: torch.dtype


class CacheSlot(NamedTuple):
    """Where one layer's keys or values lie: the index of the buffer, and the place along its first dimension."""

    buffer: int
    place: int


# For each layer, the forms of its keys and of its values; or none, if it keeps nothing.
Forms = tuple[tuple[CacheBuffer, ...], ...]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Which buffers a cache has, and where each layer's keys and values lie in them."""

    buffers: dict[CacheBuffer, int]  # Each buffer's form, with its number of slots.
    slots: list[list[list[CacheSlot]]]  # For self-attention and then cross-attention, each layer's.


@cache
def arranged(*sides: Forms) -> Arrangement:
    """Assign slots for self-attention, and for cross-attention if there is a second side.

    Equal forms give the same object, so that a trace's guards can compare it by identity.
    """
    buffers: dict[CacheBuffer, int] = {}

    def slot(buffer: CacheBuffer) -> CacheSlot:
        buffers[buffer] = buffers.get(buffer, 0) + 1
        return CacheSlot(list(buffers).index(buffer), buffers[buffer] - 1)

    return opaque(Arrangement(buffers, [[list(map(slot, layer)) for layer in side] for side in sides]))


def forms_of_cache(model: Any, inputs: Inputs) -> list[Forms]:
    """Return the forms of what the model keeps in its cache, for each side. This is only ever traced, never run."""
    config = model.config.get_text_config(decoder=True)
    sides = [DynamicCache(config=config)]
    if model.config.is_encoder_decoder:
        sides.append(DynamicCache())
    _call_model(model, inputs, EncoderDecoderCache(*sides) if len(sides) > 1 else sides[0])

    def forms(layer: Any, is_cross: bool) -> tuple[Any, ...]:
        kept = [x for x in (layer.keys, layer.values) if x is not None]
        return tuple((is_cross, getattr(layer, "sliding_window", None), *x.shape[1::2], x.dtype) for x in kept)

    return [tuple(forms(layer, bool(place)) for layer in side.layers) for place, side in enumerate(sides)]


def encode(model: Any, inputs: Inputs, is_encoder: bool) -> Any:
    """Run the encoder, or else the whole model with no cache."""
    with tracing.compiling() if inputs.get("attention_mask") is not None else nullcontext():
        return model.get_encoder()(**inputs) if is_encoder else _call_model(model, inputs, None)


def decode(model: Any, inputs: Inputs, cache: list[Tensor], arrangement: Arrangement, has_cross: bool) -> Any:
    """Run the model on new positions, writing their keys and values into the buffers in `cache`.

    How far the cache is filled is told through tensors' sizes, so that one program serves every length. The mask has a
    column for every position so far. For a buffer with a window, `inputs["spans"]` has an empty tensor of shape [where
    its last position lies, how many positions attention sees, 0]. `has_cross` says whether the buffers for
    cross-attention have been filled.
    """
    inputs = dict(inputs)
    count = new_positions(inputs).shape[1]
    mask = inputs.get(mask_name(model))
    spans = inputs.pop("spans", {})
    total = count if mask is None else mask.shape[1]
    buffers = list(arrangement.buffers)

    def layer(slots: list[CacheSlot]) -> _TracedCacheLayer:
        first = slots[0].buffer if slots else None
        if first is not None and buffers[first].is_cross:
            length = cache[first].shape[POSITIONS]
            return _TracedCacheLayer(cache, slots, length if has_cross else 0, length, length, length, False)
        end, seen = spans[first].shape[:2] if first in spans else (total, total)
        return _TracedCacheLayer(cache, slots, total - count, total, end, seen, first in spans)

    sides = [Cache(layers=list(map(layer, side))) for side in arrangement.slots]
    # A model that knows that it is traced does not look whether its mask is full, so one program serves all masks. For
    # one token it does not look anyway, and would repeat its keys for each head.
    reports_tracing = mask is not None and (len(sides) > 1 or type(count) is not int or count > 1)
    with tracing.compiling() if reports_tracing else nullcontext():
        return _call_model(model, inputs, EncoderDecoderCache(*sides) if len(sides) > 1 else sides[0])


def new_positions(inputs: Inputs) -> Tensor:
    """Return the ids or embeddings of the call's new positions, with rows and positions as the first dimensions."""
    names = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
    return next(inputs[name] for name in names if inputs.get(name) is not None)


def kept_logits(wanted: int, count: int) -> range:
    """Return for how many of `count` new positions a program computes logits, as a range's length. Empty means all.

    An int argument that changes would become a variable, and models take a `logits_to_keep` that is no plain int for an
    index. A range stays a constant. With an assistant it differs at each round, so it is rounded up to save programs.
    """
    if wanted <= 1:
        return range(wanted)
    rounded = math.ceil(wanted / _LOGITS_STEP) * _LOGITS_STEP
    return range(rounded if rounded < count else 0)


def mask_name(model: Any) -> str:
    """Return the name of the argument that masks the positions being generated."""
    return "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"


def _call_model(model: Any, inputs: Inputs, cache: Cache | None) -> Any:
    """Call the model, and return those of its results that `generate` does not have already."""
    inputs = dict(inputs)
    if "encoder_outputs" in inputs:
        inputs["encoder_outputs"] = BaseModelOutput(inputs["encoder_outputs"])
    if isinstance(inputs.get("logits_to_keep"), range):
        inputs["logits_to_keep"] = len(inputs["logits_to_keep"])
    outputs = model(**inputs, **{cache_name(model): cache}, use_cache=cache is not None, return_dict=True)
    kept = {name: x for name, x in outputs.items() if x is not cache and not name.startswith("encoder_")}
    return type(outputs)(**kept)


def cache_name(model: Any) -> str:
    """Return the name under which the model's forward takes its cache."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


class _TracedCacheLayer(CacheLayerMixin):
    """One layer's cache as the traced model sees it: a static layer, just as long as what attention may see.

    It reports `length` positions before its update and `total` after it. Attention sees the `seen` positions of the
    buffer that come before `end`.
    """

    is_compileable = is_initialized = True

    def __init__(
        self,
        buffers: list[Tensor],
        slots: list[CacheSlot],
        length: int,
        total: int,
        end: int,
        seen: int,
        is_sliding: bool,
    ) -> None:
        self._places = [(buffers[buffer], place) for buffer, place in slots]
        self._length, self._total = length, total
        self._end, self._seen = end, seen
        self.is_sliding = is_sliding

    keys: Any = property(lambda self: self._read(0))
    values: Any = property(lambda self: self._read(1))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for (buffer, place), new in zip(self._places, (key_states, value_states), strict=True):
            buffer[place, :, :, self._end - new.shape[2] : self._end] = new
        self._length = self._total
        return self._read(0), self._read(1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._seen, self._total - self._seen

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self._seen

    def lazy_initialization(self, *_: Tensor) -> None:
        pass

    def _read(self, which: int) -> Tensor:
        buffer, place = self._places[which]
        return buffer[place, :, :, self._end - self._seen : self._end]
