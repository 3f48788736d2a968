"""transformers' `generate` on a model inside a wrapped module. This module imports transformers.

Each rank runs the library's own loop on its own prompts. If all ranks turn out to call it, their calls of the model are
joined into one batch, which runs on the shards (`generation/joined.py`). Otherwise a rank generates alone, with weights
that it fetches.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.generation import GenerationMode

from shardwise.errors import CaptureError, PlanError
from shardwise.frontend.call import Args, Kwargs
from shardwise.runtime.ddp.fetch import fetched_weights
from shardwise.runtime.ddp.traffic import FORWARD_SECONDS
from shardwise.runtime.generation import steps
from shardwise.runtime.generation.decoder import Decoder
from shardwise.runtime.generation.joined import JoinedBatch, Prompts, can_join, can_pad
from shardwise.runtime.generation.loop import inputs_of, is_stock
from shardwise.runtime.generation.steps import Inputs
from shardwise.runtime.generation.store import Store, can_store, sides_of
from shardwise.tensor import alone
from shardwise.tensor.ledger import section
from shardwise.tensor.recipes import digest_of_values
from shardwise.trees import leaves

_QUANTISED = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2


class Generating:
    """Runs `generate` for one model of a wrapped module. `replica` is the wrapper's `Replica`."""

    def __init__(self, model: Any, replica: Any) -> None:
        self.model, self.replica = model, replica
        memory = replica.memory.for_generating() if replica.options.memory else None
        options = replace(replica.options, memory=memory, optimizer=0, plan=None, fullgraph=True)
        self.decoder = Decoder(model, replica.module, options, replica.own_stats)
        self.has_failed = False  # Whether tracing or planning has failed, so that ranks always generate alone.

    def __call__(self, generate: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Make one call. `generate` is the library's function."""
        with ExitStack() as ending:
            run = _WrappedGenerateCall(self, ending)
            # The user's own code could read sharded state, which ranks cannot do alone while they work together.
            if args[1:] or kwargs.get("synced_gpus") or not all(map(is_stock, [self.model, *leaves(kwargs)])):
                with torch.no_grad():
                    run.begin(None, None)
                return generate(self.model, *args, **kwargs)
            view = object.__new__(_view_class(self.model.__class__))
            object.__setattr__(view, "__dict__", vars(self.model))
            object.__setattr__(view, "_run", run)
            result = generate(view, *args, **kwargs)
            run.finish()
            return result


class _WrappedGenerateCall:
    """One call of `generate`. It takes the loop's calls of the model."""

    def __init__(self, generating: Generating, ending: ExitStack) -> None:
        self._generating, self._ending = generating, ending
        self._model, self._replica = generating.model, generating.replica
        self._job = self._replica.traffic.job
        self.cache_name = steps.cache_name(self._model)
        self.limit: int | None = None  # The greatest length, if the loop is of a kind that can be joined.
        self._has_begun = False
        self._batch: JoinedBatch | None = None
        self._own_cache: Store | None = None  # It holds nothing, but tells the loop how many positions it has seen.

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Take one call of the model. The first decides whether the ranks join."""
        inputs, cache = inputs_of(kwargs, self.cache_name), kwargs.get(self.cache_name)
        outputs = None
        if not self._has_begun:
            is_plain = all(type(side) is DynamicCache for side in sides_of(cache)) and can_store(cache)
            is_joinable = self.limit and is_plain and not args and can_join(inputs)
            outputs = self.begin(inputs if is_joinable else None, cache)
        elif (batch := self._batch) is not None:
            self._batch = None  # If this fails, the ranks are out of step, and there is nothing to finish.
            outputs = batch.next(inputs)
            self._batch = batch
        if outputs is None or self._own_cache is None:
            return self._model(*args, **kwargs)
        self._own_cache.length += steps.new_positions(inputs).shape[1]
        outputs[self.cache_name] = cache
        return outputs

    def begin(self, inputs: Inputs | None, cache: Any) -> Any:
        """Try to join the other ranks, and return the first call's outputs. Otherwise prepare to go on alone.

        `inputs` is None if this rank cannot join. It goes to the meeting all the same, so that the others need not
        wait.
        """
        self._has_begun = True
        replica = self._replica
        if self._generating.has_failed or replica.may_differ or replica.awaits_backward:
            inputs = None
        token = "generate", replica.number, inputs and self._what_must_be_equal(inputs)
        if (self._job.size == 1 or alone.all_ranks_come(token, FORWARD_SECONDS)) and inputs is not None:
            try:
                if (outputs := self._join(inputs, cache)) is not None:
                    return outputs
            except (CaptureError, PlanError):  # All ranks raise these alike.
                self._generating.has_failed = True
        if replica.has_room_for_wholes:
            for layer in self._model.modules():
                self._ending.enter_context(fetched_weights(layer, replica))
        return None

    def finish(self) -> None:
        """After this rank's loop has ended, go on with its share of the work until all ranks' loops have."""
        if (batch := self._batch) is not None:
            self._batch = None
            batch.finish()

    def _what_must_be_equal(self, inputs: Inputs) -> object:
        """Return what ranks must have in common to join: the call's options, the buffers and the whole weights."""
        names = [name for name in inputs if not name.endswith("attention_mask")]  # The loop drops a mask that is full.
        options = {name: Tensor if isinstance(inputs[name], Tensor) else inputs[name] for name in names}
        buffers = list(map(digest_of_values, self._model.buffers()))
        return options, buffers, self._replica.digest_of_whole_weights()

    def _join(self, inputs: Inputs, cache: Any) -> Any:
        """Join the ranks' prompts and run the first call. Returns None, on all ranks, if joining would be unsound."""
        decoder, job = self._generating.decoder, self._job
        states = inputs.get("encoder_outputs")
        rows, length = steps.new_positions(inputs).shape
        own = Prompts(rows, length, 0 if states is None else states.shape[1], self.limit or 0)
        with ExitStack() as together:
            opened = together.enter_context(section("generate", job))
            if opened.found_differences and any(job.collect(self._replica.notice_differences)):
                return None
            graphs, prompts = zip(*job.collect(lambda: (self._graph_of_a_token(inputs), own)), strict=True)
            if None in graphs or len(set(graphs)) > 1 or not can_pad(inputs, list(prompts)):
                return None
            together.enter_context(decoder.running())
            batch = JoinedBatch(decoder, copy.deepcopy(cache), list(prompts), job)
            together.callback(batch.close)
            outputs = batch.first(inputs)
            self._batch = batch
            self._own_cache = Store(cache, own.limit, job)
            together.callback(self._own_cache.close, hands_back=False)
            together.push(self._finish_after_an_error)
            self._ending.enter_context(together.pop_all())
        return outputs

    def _graph_of_a_token(self, inputs: Inputs) -> str | None:
        """Return the fingerprint of the graph for one token, or None if joining rows could change its results.

        That is so if the model draws random numbers, as dropout does, or writes to its state, or reads values, which
        might be those of other ranks' rows.
        """
        trace = self._generating.decoder.probe(inputs, self._job).trace
        captured = trace.captured
        is_pure = not (captured.draws or captured.scalar_program.data_dependent or captured.graph.writes)
        # The scale of a quantised activation might depend on other ranks' rows too.
        casts = (node for node in trace.graph.nodes if node.op is torch.ops.aten._to_copy.default)
        is_pure = is_pure and not any(node.values[0].dtype in _QUANTISED for node in casts)
        return trace.graph.fingerprint if is_pure else None

    def _finish_after_an_error(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Let the other ranks finish, even though this rank's own loop has raised an error."""
        if isinstance(error, Exception):
            self.finish()


class _ViewOverrides:
    """Comes before the model's class in a second view of the model, which shares its attributes but not its calls."""

    _run: _WrappedGenerateCall

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.call(args, kwargs)

    def get_compiled_call(self, compile_config: object) -> Any:
        return self

    def _prepare_cache_for_generation(self, config: Any, inputs: Any, mode: Any, rows: int, limit: int) -> Any:
        is_simple = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and config.guidance_scale in (None, 1)
        is_cache_wanted = config.return_dict_in_generate or inputs.get(self._run.cache_name) is not None
        if is_simple and not is_cache_wanted and not config.prefill_chunk_size:
            self._run.limit = limit
        return super()._prepare_cache_for_generation(config, inputs, mode, rows, limit)  # type: ignore[misc]


@cache
def _view_class(kind: type[nn.Module]) -> Any:
    """Make the view's class. It keeps the model's name and module, by which transformers decides some things."""
    return type(kind.__name__, (_ViewOverrides, kind), {"__module__": kind.__module__, "__slots__": ("_run",)})
