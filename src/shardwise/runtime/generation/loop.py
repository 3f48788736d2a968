"""Running transformers' own loop, on a second view of the model whose calls go to our programs."""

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
from shardwise.runtime.generation.ranks import Agreed, Own, OwnStreamer, drawing_alike, joined
from shardwise.runtime.generation.steps import Inputs
from shardwise.runtime.generation.store import Store, can_store
from shardwise.trees import leaves

_STARTING = "the start of generate"
_USUAL_LENGTH = 256  # To plan for, before `generate` has said how long it will go on.


def generate(decoder: Decoder, descent: Descent, args: Args, kwargs: Kwargs) -> Any:
    model = decoder.model
    with decoder.running() as job, drawing_alike(job, model.device):
        ranks = decoder.options.ranks(job_size())
        (args, kwargs), own = joined((args, kwargs), job, ranks, model.config.is_encoder_decoder)
        local = own if decoder.options.outputs == "local" else None
        if local and kwargs.get("streamer") is not None:
            kwargs = kwargs | {"streamer": OwnStreamer(kwargs["streamer"], local)}
        view = object.__new__(_view_class(model.__class__))
        object.__setattr__(view, "__dict__", vars(model))
        object.__setattr__(view, "_run", run := _Run(decoder, descent, job, own))
        run.is_all_stock = not args[1:] and is_stock(model) and all(map(is_stock, leaves(kwargs)))
        result = view.generate(*args, **kwargs)
    return local.of(result, run.longest) if local else result


def is_stock(value: object) -> bool:
    """Whether it brings none of the user's code."""
    package = type(value).__module__.partition(".")[0]
    return not inspect.isroutine(value) and package in ("builtins", "torch", "transformers")


class _Run:
    """One call of `generate`."""

    def __init__(self, decoder: Decoder, descent: Descent, job: Job, own: Own | None) -> None:
        self.descent = descent
        self.decoder, self.model, self.job, self.own = decoder, decoder.model, job, own
        self.stores: dict[int, Store] = {}  # By the id of the cache.
        self.ending: list[ExitStack] = []
        self.cache_name = steps.cache_name(self.model)
        self.is_all_stock = False  # Whether the loop runs none of the user's code, which might change the model.
        self.longest: int | None = None

    def adopt(self, cache: Any, limit: int, is_wanted: bool) -> None:
        if can_store(cache) and id(cache) not in self.stores:
            limit = max(self.job.agree(token_of(_STARTING), lambda: {"this is": _STARTING}, _STARTING, limit))
            self.stores[id(cache)] = Store(cache, limit, self.job)
            self.ending[-1].callback(self._release, cache, is_wanted)

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        name = self.cache_name
        store, inputs = self.stores.get(id(cache := kwargs.get(name))), inputs_of(kwargs, name)

        if args or not (self._fits(store, inputs) if store else cache is None and kwargs.get("use_cache") is False):
            self._release(cache, True)
            return self.model(*args, **kwargs)

        def python() -> Any:
            self._release(cache, True)
            return self.descent.run_python("generate", self.model, args, kwargs, is_untraced=True)

        def compiled() -> Any:
            if store is None:
                outputs = self.decoder.without_cache(inputs)
            else:
                outputs = self.decoder.decoded(store, inputs, self.is_all_stock and bool(store.shelves))
                outputs[name] = cache
            if type(kept := kwargs.get("logits_to_keep")) is int and kept > 1:  # The program may have given more.
                outputs["logits"] = outputs["logits"][:, -kept:]
            return outputs

        return self.descent.attempt("generate", tuple(inputs), compiled, python)

    def encode(self, **kwargs: Any) -> Any:
        def example() -> Store:
            config = self.model.config.get_text_config(decoder=True)
            return Store(EncoderDecoderCache(DynamicCache(config=config), DynamicCache()), _USUAL_LENGTH, self.job)

        inputs = dict(sorted((name, x) for name, x in kwargs.items() if x is not None))
        compiled = partial(self.decoder.encoded, inputs, example)
        descent, name = self.descent, "the encoder of generate"
        python = partial(descent.run_python, name, self.model.get_encoder(), (), kwargs, is_untraced=True)
        return descent.attempt(name, tuple(inputs), compiled, python)

    def _fits(self, store: Store, inputs: Inputs) -> bool:
        mask, count = inputs.get(steps.mask_name(self.model)), steps.new_positions(inputs).shape[1]
        has_source = "encoder_outputs" in inputs or not self.model.config.is_encoder_decoder
        return has_source and (mask is None or (torch.is_tensor(mask) and mask.shape[1:] == (store.length + count,)))

    def _release(self, cache: object, hands_back: bool) -> None:
        if (store := self.stores.pop(id(cache), None)) is not None:
            store.close(hands_back)


def inputs_of(kwargs: Kwargs, cache_name: str) -> Inputs:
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
    def __init__(self, run: _Run) -> None:
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.model.get_encoder()(*args, **kwargs) if args else self._run.encode(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run.model.get_encoder(), name)


class _Calls:
    """Goes before the model's class."""

    _run: _Run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.call(args, kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self._run.model
        is_own = model.config.is_encoder_decoder and not args and not kwargs
        return _Encoder(self._run) if is_own else model.get_encoder(*args, **kwargs)

    def get_compiled_call(self, compile_config: object) -> Any:
        return self


class _Loop(GenerationMixin):
    """Goes after it, since a model's own `generate` may run the loop several times, and look at each cache."""

    _run: _Run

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
        return Agreed(criteria, run.job, run.own) if run.job.size > 1 else criteria


@cache
def _view_class(kind: type) -> Any:
    """It passes for the original, by whose name and module transformers decides some things."""
    return type(kind.__name__, (_Calls, kind, _Loop), {"__module__": kind.__module__, "__slots__": ("_run",)})
