"""Running transformers' own `generate` loop, with its calls of the model going to our programs.

The loop runs on a second *view* of the model: an object that shares the model's attributes, but whose class overrides a
few methods. So nothing of the user's is patched.
"""

import inspect
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin

from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job, job_size
from shardwise.frontend.call import Args, Kwargs
from shardwise.runtime.fallback.descent import Descent
from shardwise.runtime.generation import steps
from shardwise.runtime.generation.decoder import Decoder
from shardwise.runtime.generation.ranks import AgreedCriteria, OwnRows, OwnStreamer, drawing_alike, joined
from shardwise.runtime.generation.steps import Inputs
from shardwise.runtime.generation.store import Store, can_store
from shardwise.trees import leaves

_STARTING = "the start of generate"
_USUAL_LENGTH = 256  # The length to plan for, before `generate` has said how long it will go on.


def generate(decoder: Decoder, descent: Descent, args: Args, kwargs: Kwargs) -> Any:
    """Run one call of `generate` on all ranks together."""
    model = decoder.model
    with decoder.running() as job, drawing_alike(job, model.device):
        ranks = decoder.options.ranks(job_size())
        (args, kwargs), own = joined((args, kwargs), job, ranks, model.config.is_encoder_decoder)
        local = own if decoder.options.outputs == "local" else None
        if local and kwargs.get("streamer") is not None:
            kwargs = kwargs | {"streamer": OwnStreamer(kwargs["streamer"], local)}
        view = object.__new__(_view_class(model.__class__))
        object.__setattr__(view, "__dict__", vars(model))
        run = _GenerateCall(decoder, descent, job, own)
        object.__setattr__(view, "_run", run)
        run.is_all_stock = not args[1:] and is_stock(model) and all(map(is_stock, leaves(kwargs)))
        result = view.generate(*args, **kwargs)
    return local.of(result, run.longest) if local else result


def is_stock(value: object) -> bool:
    """Whether the value brings none of the user's code: it is no function, and its class is a library's own."""
    package = type(value).__module__.partition(".")[0]
    return not inspect.isroutine(value) and package in ("builtins", "torch", "transformers")


class _GenerateCall:
    """One call of `generate`. It takes the view's calls, and holds the sharded memory behind its caches."""

    def __init__(self, decoder: Decoder, descent: Descent, job: Job, own: OwnRows | None) -> None:
        self.descent = descent
        self.decoder, self.model = decoder, decoder.model
        self.job, self.own = job, own
        self.stores: dict[int, Store] = {}  # By the id of the cache.
        self.ending: list[ExitStack] = []  # For each loop that is running, what to do when it ends.
        self.cache_name = steps.cache_name(self.model)
        self.is_all_stock = False  # Whether the loop runs none of the user's code, which might change the model.
        self.longest: int | None = None  # This rank's `max_length`.

    def adopt(self, cache: Any, limit: int, is_wanted: bool) -> None:
        """Put a sharded store behind the cache, if it is of a kind that we know, until the loop ends.

        `limit` is the greatest length that is expected. If the cache `is_wanted` afterwards, it gets its contents back.
        """
        if can_store(cache) and id(cache) not in self.stores:
            limit = max(self.job.agree(token_of(_STARTING), lambda: {"this is": _STARTING}, _STARTING, limit))
            self.stores[id(cache)] = Store(cache, limit, self.job)
            self.ending[-1].callback(self._release, cache, is_wanted)

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Take one call of the model. It runs as a program if it can, and otherwise with the cache's own layers."""
        name = self.cache_name
        cache = kwargs.get(name)
        store = self.stores.get(id(cache))
        inputs = inputs_of(kwargs, name)
        wants_no_cache = cache is None and kwargs.get("use_cache") is False
        if args or not (self._fits(store, inputs) if store else wants_no_cache):
            self._release(cache, True)
            return self.model(*args, **kwargs)

        def python() -> Any:
            self._release(cache, True)
            return self.descent.run_python("generate", self.model, args, kwargs, is_untraced=True)

        def compiled() -> Any:
            if store is None:
                outputs = self.decoder.without_cache(inputs)
            else:
                outputs = self.decoder.decoded(store, inputs, self.is_all_stock and bool(store.buffers))
                outputs[name] = cache
            kept = kwargs.get("logits_to_keep")
            if type(kept) is int and kept > 1:  # The program may have given more.
                outputs["logits"] = outputs["logits"][:, -kept:]
            return outputs

        return self.descent.attempt("generate", tuple(inputs), compiled, python)

    def encode(self, **kwargs: Any) -> Any:
        """Take the call of an encoder-decoder model's encoder."""

        def example() -> Store:
            config = self.model.config.get_text_config(decoder=True)
            return Store(EncoderDecoderCache(DynamicCache(config=config), DynamicCache()), _USUAL_LENGTH, self.job)

        inputs = dict(sorted((name, x) for name, x in kwargs.items() if x is not None))
        compiled = partial(self.decoder.encoded, inputs, example)
        descent, name = self.descent, "the encoder of generate"
        python = partial(descent.run_python, name, self.model.get_encoder(), (), kwargs, is_untraced=True)
        return descent.attempt(name, tuple(inputs), compiled, python)

    def _fits(self, store: Store, inputs: Inputs) -> bool:
        """Whether a program can run on the store: any mask covers all positions, and the encoder's states are given."""
        mask = inputs.get(steps.mask_name(self.model))
        count = steps.new_positions(inputs).shape[1]
        has_source = "encoder_outputs" in inputs or not self.model.config.is_encoder_decoder
        return has_source and (mask is None or (torch.is_tensor(mask) and mask.shape[1:] == (store.length + count,)))

    def _release(self, cache: object, hands_back: bool) -> None:
        if (store := self.stores.pop(id(cache), None)) is not None:
            store.close(hands_back)


def inputs_of(kwargs: Kwargs, cache_name: str) -> Inputs:
    """Turn the keywords of a call of the model into a program's inputs: sorted, without None, without the cache."""
    left_out = (cache_name, "use_cache", "return_dict")
    inputs: Inputs = {
        name: kwargs[name] for name in sorted(kwargs) if kwargs[name] is not None and name not in left_out
    }
    if "encoder_outputs" in inputs:
        inputs["encoder_outputs"] = inputs["encoder_outputs"][0]
    if type(inputs.get("logits_to_keep")) is int:
        inputs["logits_to_keep"] = steps.kept_logits(inputs["logits_to_keep"], steps.new_positions(inputs).shape[1])
    return inputs


class _Encoder:
    """What the view's `get_encoder` returns: the encoder, with its calls going to our programs."""

    def __init__(self, run: _GenerateCall) -> None:
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.model.get_encoder()(*args, **kwargs) if args else self._run.encode(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run.model.get_encoder(), name)


class _CallOverrides:
    """Comes before the model's class in the view's bases, and so overrides the model's calls."""

    _run: _GenerateCall

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.call(args, kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self._run.model
        is_own = model.config.is_encoder_decoder and not args and not kwargs
        return _Encoder(self._run) if is_own else model.get_encoder(*args, **kwargs)

    def get_compiled_call(self, compile_config: object) -> Any:
        return self


class _LoopOverrides(GenerationMixin):
    """Comes after the model's class in the view's bases, and so wraps each run of transformers' loop.

    A model's own `generate` may run that loop several times, and look at each cache.
    """

    _run: _GenerateCall

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as ending:
            self._run.ending.append(ending)
            ending.callback(self._run.ending.pop)
            return GenerationMixin.generate(self, *args, **kwargs)

    def _prepare_cache_for_generation(self: Any, config: Any, inputs: Any, mode: Any, rows: int, limit: int) -> Any:
        name = self._run.cache_name
        is_wanted = inputs.get(name) is not None or config.return_dict_in_generate
        prepared = GenerationMixin._prepare_cache_for_generation(self, config, inputs, mode, rows, limit)
        self._run.adopt(inputs.get(name), limit, is_wanted)
        return prepared

    def _get_stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        run, criteria = self._run, GenerationMixin._get_stopping_criteria(self, *args, **kwargs)
        run.longest = criteria.max_length
        return AgreedCriteria(criteria, run.job, run.own) if run.job.size > 1 else criteria


@cache
def _view_class(kind: type) -> Any:
    """Make the view's class. It keeps the model's name and module, by which transformers decides some things."""
    return type(
        kind.__name__, (_CallOverrides, kind, _LoopOverrides), {"__module__": kind.__module__, "__slots__": ("_run",)}
    )
