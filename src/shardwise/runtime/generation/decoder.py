"""The programs that one model's `generate` runs, and the choice of layouts for its weights and its cache.

Layouts are chosen once, by planning the call for a single token, since that call is made most often. The prompt's
program then takes them as they are.
"""

import fnmatch
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.devices import device_sharers
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.io_spec import IOSpec, with_caches
from shardwise.compiler.options import Options
from shardwise.compiler.planning import NoPlanFitsError, Planned, plan_step
from shardwise.frontend.call import Args, Call, CallState
from shardwise.frontend.guards.kinds import TensorLike
from shardwise.frontend.stats import Stats
from shardwise.init.materialize import fill_state
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.sizes import at
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import Role
from shardwise.quantised.parts import named_weights, weights_of
from shardwise.runtime.arguments.parts import exchange_counts
from shardwise.runtime.dispatch import Dispatcher
from shardwise.runtime.generation import steps
from shardwise.runtime.generation.steps import POSITIONS, ROWS, SLOTS, Inputs
from shardwise.runtime.generation.store import Layouts, Store
from shardwise.runtime.generation.weights import Weights
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.measure import job_hardware
from shardwise.runtime.programs import Programs, SimulatedPrograms
from shardwise.runtime.traces import Traces
from shardwise.tensor.shards import Placement

_WORTH_A_MOVE = 0.9  # Weights get new layouts only if a token then takes less than this share of its time.
_INPUTS = {"inputs.*": {0: None, 1: None}}  # For `dynamic`: the rows and positions of every input may vary.
# Inputs with one entry for each new position.
_BY_POSITION = ("position_ids", "decoder_position_ids", "token_type_ids", "mm_token_type_ids")


class _DecoderPrograms(Programs):
    """The table for decoding or encoding. Its programs take weights and cache in the layouts that were chosen.

    What those layouts leave whole stays whole. A failed call need not undo its writes to the cache, since nothing reads
    a cache beyond its end.
    """

    weights: Weights
    expected_length = 0  # The number of positions to plan a token's program for.

    def _spec(self, call: Call, ranks: int) -> IOSpec:
        spec = super()._spec(call, ranks)
        buffers = {input.name: i for i, input in enumerate(spec.task.inputs) if input.name.startswith("cache.")}
        graph = spec.task.graph
        named = zip(spec.task.inputs, graph.inputs, strict=True)
        weights = frozenset(x.name for x, value in named if x.role is Role.PARAMETER and value not in graph.writes)
        whole = dict.fromkeys([*buffers, *(f"model.{name}" for name in self.weights.whole_names())], "R")
        spec = spec._replace(task=replace(spec.task, given=whole | spec.task.given, zero_padded=weights))
        return with_caches(spec, dict.fromkeys(buffers, (SLOTS, POSITIONS)))._replace(
            scratch=frozenset(buffers.values())
        )

    def compile(self, call: Call, job: Job) -> Compilation:
        return super().compile(self._at_full_length(call), job)

    def planned_freely(self, args: Args, job: Job, frees_weights: bool) -> tuple[Call, Planned]:
        """Plan a call with the cache's layout left open, and if it `frees_weights`, those of the weights it uses."""
        call = self._at_full_length(self.find(args, {}, job, CallState())).for_planning()
        spec = self._spec(call, job.size)
        task, used = spec.task, spec.task.graph.users()
        named = zip(task.inputs, task.graph.inputs, strict=True)
        free = {input.name for input, value in named if frees_weights and value in used} | task.caches.keys()
        spec = spec._replace(task=replace(task, given={x: text for x, text in task.given.items() if x not in free}))
        measure = partial(job_hardware, job, sharers=device_sharers(job, spec.device))
        self.stats.plans += 1
        return call, plan_step(call.trace, spec, self._options, measure, job)

    def _at_full_length(self, call: Call) -> Call:
        """Return the call, to be planned for a mask of the length that generation is expected to reach."""
        patterns = call.signature.patterns
        mask = patterns.get("inputs.decoder_attention_mask") or patterns.get("inputs.attention_mask")
        if mask is None or not isinstance(symbol := mask.shape[1], str):
            return call
        length = max(self.expected_length, call.sizes[symbol])
        return call._replace(signature=replace(call.signature, planned={**call.signature.planned, symbol: length}))


class _SimulatedDecoderPrograms(SimulatedPrograms):
    weights: Weights
    expected_length = 0


class Decoder:
    """Runs a model's calls within `generate` as compiled programs.

    `model` is transformers' model. `compiled` is the module that the user compiled: the same one, or PEFT's wrapper
    around it.
    """

    def __init__(self, model: Any, compiled: torch.nn.Module, options: Options, stats: Stats) -> None:
        self.model, self.options = model, options
        self.weights = Weights(model)
        plan = options.plan
        self._keeps_layouts = plan is not None
        options = replace(
            options,
            outputs="whole",
            plan=None,
            pins=_pins_for(model, compiled, plan.layouts if plan else options.pins),
            memory=options.memory or (plan.memory if plan else None),
            hardware=options.hardware or (plan.hardware if plan else None),
        )

        def programs(function: Callable[..., Any], dynamic: Any) -> Any:
            kind = _SimulatedDecoderPrograms if options.backend == "simulator" else _DecoderPrograms
            made = kind(function, replace(options, dynamic=dynamic), stats=stats)
            made.weights = self.weights
            return made

        self._decoding = programs(steps.decode, _INPUTS | {"cache.*": {ROWS: None, POSITIONS: None}})
        self._encoding = programs(steps.encode, _INPUTS)
        self._decode, self._encode = Dispatcher(self._decoding), Dispatcher(self._encoding)
        self._probe = Traces(steps.forms_of_cache, Stats())
        self._layouts: dict[object, Layouts] = {}  # Of the cache, by its arrangement and whether it has just one row.
        self._job: Job | None = None
        self._is_running = False

    @contextmanager
    def running(self) -> Iterator[Job]:
        """Wrap one `generate`. In the block the weights have their layouts for decoding, and no gradients."""
        with one_at_a_time:
            job = self._decoding.job()
            if self._is_running:  # As from a logits processor.
                yield job
                return
            if job is not self._job:
                self._job, self._layouts = job, {}
                self.weights.forget()
            weights = weights_of(self.model)
            if any(weight.is_meta for weight in weights):
                fill_state(dict(self.model.named_modules()), [*weights, *self.model.buffers()])
                weights = weights_of(self.model)
            grads = [(weight, weight.grad) for weight in weights if weight.grad is not None]
            self._is_running = True
            try:
                for weight, _ in grads:  # Or else whether there are any would decide which program runs.
                    weight.grad = None
                with self.weights.lent(job):
                    yield job
            finally:
                self._is_running = False
                for weight, grad in grads:
                    weight.grad = grad

    def encoded(self, inputs: Inputs, cache_for: Callable[[], Store]) -> Any:
        """Run the encoder. Layouts are chosen first, since the decoder shares weights with it.

        `cache_for` makes a cache to plan with, since `generate` has none yet.
        """
        job, args = self._encoding.job(), (self.model, inputs, True)
        if job.size > 1 and not self._layouts:
            call = self._encoding.find(args, {}, job, CallState())
            states = call.trace.graph.outputs[0]
            shape = at(states.shape, call.sizes)
            ids = torch.zeros(shape[0], 1, dtype=torch.int64, device=states.device)
            first = {"decoder_input_ids": ids, "encoder_outputs": ids.new_zeros(shape, dtype=states.dtype)}
            mask = inputs.get("attention_mask")
            if mask is not None:
                first["attention_mask"] = mask
            self._prepare(cache_for(), first, job)
        return self._encode(args, {})

    def without_cache(self, inputs: Inputs) -> Any:
        """Run the whole model on all positions, as `use_cache=False` asks."""
        return self._encode((self.model, inputs, False), {})

    def decoded(self, store: Store, inputs: Inputs, is_undisturbed: bool) -> Any:
        """Run the model on new positions, adding their keys and values to the store.

        `is_undisturbed` says that none of the user's code has run since the last call, so the model need not be looked
        over.
        """
        tokens = steps.new_positions(inputs)
        if not store.buffers:
            store.check_contents(len(tokens))
            store.open(*self._prepare(store, inputs, self._decoding.job()), tokens.device)
        count = tokens.shape[1]
        inputs = self._completed(inputs, store.length + count, store.make_room(count))
        self._decoding.expected_length = store.buffers[0].shape[POSITIONS] - 1 if count == 1 else 0
        self._decoding.traces.assume_state_unchanged(is_undisturbed)
        try:
            outputs = self._decode((self.model, inputs, store.buffers.copy(), store.arrangement, store.has_cross), {})
        finally:
            self._decoding.traces.assume_state_unchanged(False)
        store.advance(count)
        return outputs

    def _completed(self, inputs: Inputs, total: int, spans: dict[int, Tensor]) -> Inputs:
        """Return the inputs with `spans`, a mask, and positions for every row, so that few programs serve all calls.

        `generate` drops a mask that is full. That would take a program of its own, which only a lone prompt is worth.
        """
        tokens, name = steps.new_positions(inputs), steps.mask_name(self.model)
        rows, count = tokens.shape[:2]
        inputs = dict(inputs)
        if spans:
            inputs["spans"] = spans
        if name not in inputs and (rows > 1 or count < total or spans or "encoder_outputs" in inputs):
            inputs[name] = torch.ones(rows, total, dtype=torch.int64, device=tokens.device)
        for name in _BY_POSITION:
            if name in inputs and inputs[name].ndim == 2:
                inputs[name] = inputs[name].expand(rows, -1).contiguous()
        return dict(sorted(inputs.items()))

    def probe(self, inputs: Inputs, job: Job) -> Call:
        """Trace a first token without running it. The trace's result says what the model keeps in its cache."""
        ids = torch.zeros(1, 1, dtype=torch.int64, device=steps.new_positions(inputs).device)
        example = {"input_ids": ids}
        if (states := inputs.get("encoder_outputs")) is not None:
            example = {"decoder_input_ids": ids, "encoder_outputs": states.new_zeros(1, 2, states.shape[2])}
        example |= {name: ids.clone() for name in _BY_POSITION[:2] if name in inputs and inputs[name].ndim == 2}
        return self._probe.find((self.model, example), {}, partial(exchange_counts, job=job), job.busy, True)

    def _prepare(self, store: Store, inputs: Inputs, job: Job) -> tuple[list[Shape], Layouts]:
        """Return the shapes and layouts of the store's buffers, given the inputs of the first call."""
        states = inputs.get("encoder_outputs")
        rows, count = steps.new_positions(inputs).shape[:2]
        probe = self.probe(inputs, job)
        arrangement = store.arrange(probe.trace.captured.result([], probe.numbers))
        shapes = store.shapes(rows, count, 0 if states is None else states.shape[1])
        if job.size == 1:
            return shapes, None
        key = arrangement, rows == 1
        if key not in self._layouts:
            self._decoding.expected_length = shapes[0][POSITIONS] - 1
            self._layouts[key] = self._chosen_layouts(self._arguments_for_a_token(store, inputs, shapes), job)
        return shapes, self._layouts[key]

    def _arguments_for_a_token(self, store: Store, inputs: Inputs, shapes: list[Shape]) -> Args:
        """Make up the arguments of `steps.decode` for the token that follows the first call, in order to plan it."""
        tokens, states = steps.new_positions(inputs), inputs.get("encoder_outputs")
        rows, count = tokens.shape[:2]
        token = {name: x for name, x in inputs.items() if not torch.is_tensor(x)}
        ids_name = "input_ids" if states is None else "decoder_input_ids"
        token[ids_name] = torch.zeros(rows, 1, dtype=torch.int64, device=tokens.device)
        if "logits_to_keep" in token:
            token["logits_to_keep"] = steps.kept_logits(1, 1)
        token |= {name: inputs[name][..., -1:].clone() for name in _BY_POSITION if name in inputs}
        if states is not None:
            token |= {name: inputs[name] for name in ("encoder_outputs", "attention_mask") if name in inputs}
        total = store.length + count + 1
        unmade = []
        spans = {}
        for index, (shape, buffer) in enumerate(zip(shapes, store.arrangement.buffers, strict=True)):
            positions = shape[POSITIONS] if buffer.is_cross else max(shape[POSITIONS], total + 1)
            unmade.append(_UnmadeBuffer((*shape[:POSITIONS], positions, shape[-1]), buffer.dtype, tokens.device))
            if buffer.window:
                spans[index] = torch.empty(total, min(total, buffer.window), 0, device=tokens.device)
        return self.model, self._completed(token, total, spans), unmade, store.arrangement, states is not None

    def _chosen_layouts(self, args: Args, job: Job) -> Layouts:
        """Choose the cache's layouts by planning a token. The first time, the weights move too if that pays."""
        plans: list[tuple[float, Call, Planned]] = []
        weights_stay = bool(self._layouts) or self._keeps_layouts
        if weights_stay or self.weights.bound:
            try:
                call, planned = self._decoding.planned_freely(args, job, frees_weights=False)
                plans.append((planned.plan.seconds * _WORTH_A_MOVE, call, planned))
            except NoPlanFitsError:
                if weights_stay:
                    raise
        if not weights_stay:
            call, planned = self._decoding.planned_freely(args, job, frees_weights=True)
            plans.append((planned.plan.seconds, call, planned))
        _, call, planned = min(plans, key=lambda entry: entry[0])
        task, mesh = planned.spec.task, planned.sharding.mesh
        used = task.graph.users()
        wanted = {}
        cache_layouts = []
        inputs = zip(task.inputs, task.graph.inputs, planned.sharding.arriving, call.inputs(), strict=True)
        for input, value, layout, tensor in inputs:
            if input.role is Role.PARAMETER and value in used:
                wanted[tensor] = Placement.of(mesh, layout)
            if input.name.startswith("cache."):
                cache_layouts.append(format_layout(layout, value.shape, mesh))
        if not self._layouts:
            held = sum(getattr(weight, "local", weight).nbytes for weight in self.weights.bound)
            has_room = planned.plan.peak_bytes + held <= (planned.plan.memory or float("inf"))
            self.weights.keeps_aside = has_room and self.options.memory is None
        self.weights.move(wanted, job)
        return mesh, cache_layouts


class _UnmadeBuffer(TensorLike):
    """Takes the place of a cache buffer while its layout is being chosen. It has a shape, but no memory."""

    requires_grad = False

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device


def _pins_for(model: torch.nn.Module, compiled: torch.nn.Module, pins: dict[str, str]) -> dict[str, str]:
    """Return the user's pins on parameters, under the names that those have in the functions of `steps.py`."""
    names = {weight: f"model.{name}" for name, weight in named_weights(model).items()}
    return {
        names[weight]: text
        for glob, text in pins.items()
        for name, weight in named_weights(compiled, remove_duplicate=False).items()
        if weight in names and (name == glob or fnmatch.fnmatchcase(name, glob))
    }
