"""The programs of one model's `generate`, and the choice of their layouts."""

import fnmatch
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from shardwise.compiler.planning import Misfit, Planned, plan_step
from shardwise.frontend.call import Args, Call, CallState
from shardwise.frontend.guards.walk import TensorLike
from shardwise.frontend.stats import Stats
from shardwise.init.materialize import fill_state
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.sizes import at
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import Role
from shardwise.quantised.parts import (
    named_weights,
    weights_of,
)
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

_WORTH_A_MOVE = 0.9  # Of a token's time.
_INPUTS = {"inputs.*": {0: None, 1: None}}
_BY_POSITION = ("position_ids", "decoder_position_ids", "token_type_ids", "mm_token_type_ids")


class _Programs(Programs):
    """They leave whole what the weights' layouts have whole, and do not care what a cache held beyond its end."""

    weights: Weights
    expected_length = 0  # What a program for tokens is planned for.

    def _spec(self, call: Call, ranks: int) -> IOSpec:
        spec = super()._spec(call, ranks)
        shelves = {input.name: i for i, input in enumerate(spec.task.inputs) if input.name.startswith("cache.")}
        graph = spec.task.graph
        named = zip(spec.task.inputs, graph.inputs, strict=True)
        weights = frozenset(x.name for x, value in named if x.role is Role.PARAMETER and value not in graph.writes)
        whole = dict.fromkeys([*shelves, *(f"model.{name}" for name in self.weights.whole_names())], "R")
        spec = spec._replace(task=replace(spec.task, given=whole | spec.task.given, zero_padded=weights))
        return with_caches(spec, dict.fromkeys(shelves, (SLOTS, POSITIONS)))._replace(
            scratch=frozenset(shelves.values())
        )

    def compile(self, call: Call, job: Job) -> Compilation:
        return super().compile(self._at_full_length(call), job)

    def planned_freely(self, args: Args, job: Job, frees_weights: bool) -> tuple[Call, Planned]:
        """With the cache's layout open, and perhaps those of the weights that it uses."""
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
        patterns = call.signature.patterns
        mask = patterns.get("inputs.decoder_attention_mask") or patterns.get("inputs.attention_mask")
        if mask is None or not isinstance(symbol := mask.shape[1], str):
            return call
        length = max(self.expected_length, call.sizes[symbol])
        return call._replace(signature=replace(call.signature, planned={**call.signature.planned, symbol: length}))


class _SimulatedPrograms(SimulatedPrograms):
    weights: Weights
    expected_length = 0


class Decoder:
    """`model` is transformers', and `compiled` the module that the user compiled: the same, or a wrapper of PEFT's."""

    def __init__(self, model: Any, compiled: torch.nn.Module, options: Options, stats: Stats) -> None:
        self.model, self.options, self.weights = model, options, Weights(model)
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
            kind = _SimulatedPrograms if options.backend == "simulator" else _Programs
            made = kind(function, replace(options, dynamic=dynamic), stats=stats)
            made.weights = self.weights
            return made

        self._decoding = programs(steps.decode, _INPUTS | {"cache.*": {ROWS: None, POSITIONS: None}})
        self._encoding = programs(steps.encode, _INPUTS)
        self._decode, self._encode = Dispatcher(self._decoding), Dispatcher(self._encoding)
        self._probe = Traces(steps.forms_of_cache, Stats())
        self._layouts: dict[object, Layouts] = {}
        self._job: Job | None = None
        self._is_running = False

    @contextmanager
    def running(self) -> Iterator[Job]:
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
        """The encoder's outputs. Layouts are chosen first, since the decoder shares weights with it."""
        job, args = self._encoding.job(), (self.model, inputs, True)
        if job.size > 1 and not self._layouts:
            call = self._encoding.find(args, {}, job, CallState())
            states = call.trace.graph.outputs[0]
            shape = at(states.shape, call.sizes)
            ids = torch.zeros(shape[0], 1, dtype=torch.int64, device=states.device)
            first = {"decoder_input_ids": ids, "encoder_outputs": ids.new_zeros(shape, dtype=states.dtype)}
            mask = inputs.get("attention_mask")
            self._prepare(cache_for(), first | ({"attention_mask": mask} if mask is not None else {}), job)
        return self._encode(args, {})

    def without_cache(self, inputs: Inputs) -> Any:
        return self._encode((self.model, inputs, False), {})

    def decoded(self, store: Store, inputs: Inputs, is_undisturbed: bool) -> Any:
        """`is_undisturbed` says that none of the user's code has run since the last call."""
        tokens = steps.new_positions(inputs)
        if not store.shelves:
            store.check_contents(len(tokens))
            store.open(*self._prepare(store, inputs, self._decoding.job()), tokens.device)
        count = tokens.shape[1]
        inputs = self._completed(inputs, store.length + count, store.make_room(count))
        self._decoding.expected_length = store.shelves[0].shape[POSITIONS] - 1 if count == 1 else 0
        self._decoding.traces.assume_undisturbed(is_undisturbed)
        try:
            outputs = self._decode((self.model, inputs, store.shelves.copy(), store.arrangement, store.has_cross), {})
        finally:
            self._decoding.traces.assume_undisturbed(False)
        store.advance(count)
        return outputs

    def _completed(self, inputs: Inputs, total: int, spans: dict[int, Tensor]) -> Inputs:
        """`generate` drops a mask that is full. That takes a program of its own, which only a lone prompt is worth."""
        tokens, name = steps.new_positions(inputs), steps.mask_name(self.model)
        rows, count = tokens.shape[:2]
        inputs = inputs | ({"spans": spans} if spans else {})
        if name not in inputs and (rows > 1 or count < total or spans or "encoder_outputs" in inputs):
            inputs[name] = torch.ones(rows, total, dtype=torch.int64, device=tokens.device)
        for name in _BY_POSITION:
            if name in inputs and inputs[name].ndim == 2:
                inputs[name] = inputs[name].expand(rows, -1).contiguous()
        return dict(sorted(inputs.items()))

    def probe(self, inputs: Inputs, job: Job) -> Call:
        """The trace of a first token, whose result says what the model keeps in its cache."""
        ids = torch.zeros(1, 1, dtype=torch.int64, device=steps.new_positions(inputs).device)
        example = {"input_ids": ids}
        if (states := inputs.get("encoder_outputs")) is not None:
            example = {"decoder_input_ids": ids, "encoder_outputs": states.new_zeros(1, 2, states.shape[2])}
        example |= {name: ids.clone() for name in _BY_POSITION[:2] if name in inputs and inputs[name].ndim == 2}
        return self._probe.find((self.model, example), {}, partial(exchange_counts, job=job), job.busy, True)

    def _prepare(self, store: Store, inputs: Inputs, job: Job) -> tuple[list[Shape], Layouts]:
        """The shapes and layouts of its shelves, given the first call's inputs."""
        tokens, states = steps.new_positions(inputs), inputs.get("encoder_outputs")
        rows, count, ids_name = *tokens.shape[:2], "input_ids" if states is None else "decoder_input_ids"
        ids = torch.zeros(rows, 1, dtype=torch.int64, device=tokens.device)
        probe = self.probe(inputs, job)
        arrangement = store.arrange(probe.trace.captured.result([], probe.numbers))
        shapes = store.shapes(rows, count, 0 if states is None else states.shape[1])
        if job.size == 1:
            return shapes, None
        if (key := (arrangement, rows == 1)) not in self._layouts:
            token = {name: x for name, x in inputs.items() if not torch.is_tensor(x)} | {ids_name: ids}
            if "logits_to_keep" in token:
                token["logits_to_keep"] = steps.kept_logits(1, 1)
            token |= {name: inputs[name][..., -1:].clone() for name in _BY_POSITION if name in inputs}
            if states is not None:
                token |= {name: inputs[name] for name in ("encoder_outputs", "attention_mask") if name in inputs}
            total, fake_inputs, spans = store.length + count + 1, [], {}
            for index, (shape, shelf) in enumerate(zip(shapes, arrangement.shelves, strict=True)):
                positions = shape[POSITIONS] if shelf.is_cross else max(shape[POSITIONS], total + 1)
                fake_inputs.append(_Unmade((*shape[:POSITIONS], positions, shape[-1]), shelf.dtype, ids.device))
                if shelf.window:
                    spans[index] = torch.empty(total, min(total, shelf.window), 0, device=ids.device)
            self._decoding.expected_length = shapes[0][POSITIONS] - 1
            args = self.model, self._completed(token, total, spans), fake_inputs, arrangement, states is not None
            self._layouts[key] = self._chosen_layouts(args, job)
        return shapes, self._layouts[key]

    def _chosen_layouts(self, args: Args, job: Job) -> Layouts:
        """The cache's, by planning for a token. The first time, the weights move too, if that is much faster."""
        plans: list[tuple[float, Call, Planned]] = []
        are_settled = bool(self._layouts) or self._keeps_layouts
        if are_settled or self.weights.bound:
            with suppress(*[] if are_settled else [Misfit]):
                call, planned = self._decoding.planned_freely(args, job, frees_weights=False)
                plans.append((planned.plan.seconds * _WORTH_A_MOVE, call, planned))
        if not are_settled:
            call, planned = self._decoding.planned_freely(args, job, frees_weights=True)
            plans.append((planned.plan.seconds, call, planned))
        _, call, planned = min(plans, key=lambda entry: entry[0])
        task, (mesh, arriving, *_) = planned.spec.task, planned.sharding
        used, named = (
            task.graph.users(),
            list(zip(task.inputs, task.graph.inputs, arriving, call.inputs(), strict=True)),
        )
        wanted = {
            x: Placement.of(mesh, to) for input, value, to, x in named if input.role is Role.PARAMETER and value in used
        }
        if not self._layouts:
            held = sum(getattr(weight, "local", weight).nbytes for weight in self.weights.bound)
            has_room = planned.plan.peak_bytes + held <= (planned.plan.memory or float("inf"))
            self.weights.keeps_aside = has_room and self.options.memory is None
        self.weights.move(wanted, job)
        return mesh, [
            format_layout(to, value.shape, mesh) for input, value, to, _ in named if input.name.startswith("cache.")
        ]


class _Unmade(TensorLike):
    """A shelf whose layout is yet to be chosen."""

    requires_grad = False

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device


def _pins_for(model: Any, compiled: torch.nn.Module, pins: dict[str, str]) -> dict[str, str]:
    """Those of parameters, under the names that they have here."""
    names = {weight: f"model.{name}" for name, weight in named_weights(model).items()}
    return {
        names[weight]: text
        for glob, text in pins.items()
        for name, weight in named_weights(compiled, remove_duplicate=False).items()
        if weight in names and (name == glob or fnmatch.fnmatchcase(name, glob))
    }
