"""The functions that are traced, and the cache that the model sees in them.

Keys and values of one form are stacked in a *shelf*: [slots, rows, heads, positions, width]. So a call has few tensors.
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

SLOTS, ROWS, POSITIONS = 0, 1, 3  # Dimensions of a shelf.
_LOGITS_STEP = 32

Inputs = dict[str, Any]


class CacheBuffer(NamedTuple):
    is_cross: bool
    window: int | None
    heads: int
    width: int
    dtype: torch.dtype


class Slot(NamedTuple):
    shelf: int
    place: int


Forms = tuple[tuple[CacheBuffer, ...], ...]  # For each layer, its keys' and its values'; or none, if it keeps nothing.


@dataclass(frozen=True, eq=False)
class Arrangement:
    shelves: dict[CacheBuffer, int]  # With the number of slots.
    slots: list[list[list[Slot]]]  # For self-attention and then cross-attention, each layer's.


@cache
def arranged(*sides: Forms) -> Arrangement:
    shelves: dict[CacheBuffer, int] = {}

    def slot(shelf: CacheBuffer) -> Slot:
        shelves[shelf] = shelves.get(shelf, 0) + 1
        return Slot(list(shelves).index(shelf), shelves[shelf] - 1)

    return opaque(Arrangement(shelves, [[list(map(slot, layer)) for layer in side] for side in sides]))


def forms_of_cache(model: Any, inputs: Inputs) -> list[Forms]:
    """What the model keeps. This is only ever traced."""
    config = model.config.get_text_config(decoder=True)
    sides = [DynamicCache(config=config), *[DynamicCache()] * model.config.is_encoder_decoder]
    _run(model, inputs, EncoderDecoderCache(*sides) if sides[1:] else sides[0])

    def forms(layer: Any, is_cross: bool) -> tuple[Any, ...]:
        kept = [x for x in (layer.keys, layer.values) if x is not None]
        return tuple((is_cross, getattr(layer, "sliding_window", None), *x.shape[1::2], x.dtype) for x in kept)

    return [tuple(forms(layer, bool(place)) for layer in side.layers) for place, side in enumerate(sides)]


def encode(model: Any, inputs: Inputs, is_encoder: bool) -> Any:
    """The encoder, or the whole model with no cache."""
    with tracing.compiling() if inputs.get("attention_mask") is not None else nullcontext():
        return model.get_encoder()(**inputs) if is_encoder else _run(model, inputs, None)


def decode(model: Any, inputs: Inputs, cache: list[Tensor], arrangement: Arrangement, has_cross: bool) -> Any:
    """Sizes say how far the cache is filled, so that they are variables.

    The mask has a column for every position so far. For a shelf with a window, `inputs["spans"]` has an empty tensor
    of [where its last position lies, how many are seen, 0].
    """
    inputs, count = dict(inputs), new_positions(inputs).shape[1]
    mask, spans = inputs.get(mask_name(model)), inputs.pop("spans", {})
    total = count if mask is None else mask.shape[1]
    shelves = list(arrangement.shelves)

    def layer(slots: list[Slot]) -> _Layer:
        first = slots[0].shelf if slots else None
        if first is not None and shelves[first].is_cross:
            length = cache[first].shape[POSITIONS]
            return _Layer(cache, slots, length * has_cross, length, length, length, False)
        end, seen = spans[first].shape[:2] if first in spans else (total, total)
        return _Layer(cache, slots, total - count, total, end, seen, first in spans)

    sides = [Cache(layers=list(map(layer, side))) for side in arrangement.slots]
    # A model that knows that it is traced does not look whether its mask is full, so one program serves all masks. For
    # one token it does not look anyway, and would repeat its keys for each head.
    is_told = mask is not None and (bool(sides[1:]) or type(count) is not int or count > 1)
    with tracing.compiling() if is_told else nullcontext():
        return _run(model, inputs, EncoderDecoderCache(*sides) if sides[1:] else sides[0])


def new_positions(inputs: Inputs) -> Tensor:
    names = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
    return next(inputs[name] for name in names if inputs.get(name) is not None)


def kept_logits(wanted: int, count: int) -> range:
    """For how many of `count` new positions a program computes logits, as the length of a range. Empty means all.

    An int argument that changes would become a variable, and models take a `logits_to_keep` that is no plain int for an
    index. A range stays a constant. With an assistant it differs at each round, so it is rounded up to save programs.
    """
    if wanted <= 1:
        return range(wanted)
    rounded = math.ceil(wanted / _LOGITS_STEP) * _LOGITS_STEP
    return range(rounded if rounded < count else 0)


def mask_name(model: Any) -> str:
    return "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"


def _run(model: Any, inputs: Inputs, cache: Cache | None) -> Any:
    """Gives the results that `generate` does not have already."""
    inputs = dict(inputs)
    if "encoder_outputs" in inputs:
        inputs["encoder_outputs"] = BaseModelOutput(inputs["encoder_outputs"])
    if isinstance(inputs.get("logits_to_keep"), range):
        inputs["logits_to_keep"] = len(inputs["logits_to_keep"])
    outputs = model(**inputs, **{cache_name(model): cache}, use_cache=cache is not None, return_dict=True)
    kept = {name: x for name, x in outputs.items() if x is not cache and not name.startswith("encoder_")}
    return type(outputs)(**kept)


def cache_name(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


class _Layer(CacheLayerMixin):
    """A static layer that is just as long as what attention may see. The update brings `length` to `total`."""

    is_compileable = is_initialized = True

    def __init__(
        self, shelves: list[Tensor], slots: list[Slot], length: int, total: int, end: int, seen: int, is_sliding: bool
    ) -> None:
        self._places = [(shelves[shelf], place) for shelf, place in slots]
        self._length, self._total, self._end, self._seen, self.is_sliding = length, total, end, seen, is_sliding

    keys: Any = property(lambda self: self._read(0))
    values: Any = property(lambda self: self._read(1))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for (shelf, place), new in zip(self._places, (key_states, value_states), strict=True):
            shelf[place, :, :, self._end - new.shape[2] : self._end] = new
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
        shelf, place = self._places[which]
        return shelf[place, :, :, self._end - self._seen : self._end]
