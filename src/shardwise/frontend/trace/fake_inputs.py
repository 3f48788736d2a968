"""The fake tensors and traced scalars that take the place of a call's real ones during a trace.

They become the graph's inputs. The fake tensors that the step returns or stores become its outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.types import Number

from shardwise._torch.symbols import Symbols
from shardwise._torch.tracing import FakeTensor, is_traced, mark_like, outside_tracing, share_with_threads
from shardwise.frontend.effects.callbacks import CallRebuilder
from shardwise.frontend.guards.kinds import why_untraceable
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.traced import StepCounter, TracedScalar, TracedScalarFactory
from shardwise.frontend.trace.randomness import OperatorSeeds
from shardwise.frontend.trace.results import Build, Rebuilder, TensorLeaf
from shardwise.frontend.trace.swap import Swap, copy_autograd_settings
from shardwise.ir.checked import checks_its_operands
from shardwise.ir.functional import fill_value
from shardwise.ir.graph import Graph, TensorType, Value
from shardwise.ir.layout.sizes import Size
from shardwise.ir.recorder import Recorder, Tracked, Untraceable
from shardwise.ir.roles import Input, Output, Role
from shardwise.quantised.parts import is_composite, payload_of
from shardwise.source import user_line


class FakeInputs:
    """The inputs and outputs of the graph that one trace records. It makes a fake for each tensor of the signature.

    Args:
        meta_device: The device that the fakes of meta tensors claim to be on.
        runs_hooks: Whether the fakes get the real tensors' autograd hooks.
    """

    def __init__(self, signature: Signature, meta_device: torch.device, runs_hooks: bool = True) -> None:
        self.signature = signature
        self.draws = OperatorSeeds()
        self.recorder = Recorder(user_line, self.draws, self.adopt, Symbols(user_line) if signature.sizes else None)
        self.numbers = TracedScalarFactory()
        self.numbers.untraced = self.recorder.untraced if signature.sizes else None
        self.swap = Swap(signature, self.adopt, self.number)
        self.fakes: dict[str, torch.Tensor] = {}  # By the name of the input.
        # These four become the fields of `Captured` with the same names.
        self.registers: dict[str, int] = {}
        self.fills: dict[str, Number] = {}
        self.adopted: dict[str, torch.Tensor] = {}
        self.outputs: list[Output] = []
        self.output_fakes: list[torch.Tensor] = []  # One for each of `outputs`.
        self._meta_device = meta_device
        self._runs_hooks = runs_hooks
        self._inputs: dict[Value, Input] = {}
        self._names: dict[int, str] = {}  # By the id of a real tensor or of its fake.
        self._kept_alive: list[torch.Tensor] = []  # The fakes in `_names`, so that no other tensor gets their ids.
        self._first_memory: dict[str, Tracked] = {}  # The memory that each real tensor's fake starts with.
        self._scalar_inputs: dict[tuple[int, torch.dtype, torch.device], torch.Tensor] = {}
        self._output_indices: dict[tuple[int, Output], int] = {}
        self._add_signatures_tensors()

    def _add_signatures_tensors(self) -> None:
        signature = self.signature
        tensors, persistent = signature.tensors, signature.persistent
        roles = persistent.walk.roles | signature.call.roles
        owners = persistent.owners | signature.owners
        aliases: dict[str, list[str]] = {}
        for alias, name in (persistent.walk.aliases | signature.call.aliases).items():
            if ".param_groups." not in alias:
                aliases.setdefault(name, []).append(alias)
        for name, tensor in tensors.items():
            owner = owners.get(name)
            if owner is not None and tensors[owner].shape != tensor.shape:  # Then it cannot share the owner's layout.
                owner = None
            self._add_fake_for(Input(name, roles[name], owner, tuple(aliases.get(name, ()))), tensor)
        for owner in signature.owners.values():
            self.fakes[owner].grad = self.adopt(tensors[owner].grad)

    def adopt(self, tensor: Any) -> torch.Tensor:
        """Return the fake for a tensor.

        A real tensor that the signature lacks is *adopted*: it becomes an input, and every run is given that object.
        """
        if isinstance(tensor, FakeTensor):
            return tensor
        if is_composite(tensor) and self._has_fake_parts(tensor):
            return tensor
        if type(tensor) is StepCounter:
            with outside_tracing():
                return self.scalar(tensor.number, tensor.dtype, tensor.device)
        if id(tensor) not in self._names:
            with outside_tracing():
                if reason := why_untraceable(tensor):
                    raise Untraceable(f"it uses a tensor that {reason}")
                if tensor.requires_grad:
                    raise Untraceable(
                        "it uses a tensor that requires grad and cannot be reached from the arguments. Pass the "
                        "tensor, or its module, as an argument."
                    )
                name = f"<tensor {len(self.adopted)}>"
                self.adopted[name] = tensor
                self._add_fake_for(Input(name, Role.DATA), tensor)
        return self.fakes[self._names[id(tensor)]]

    def check_frozen(self, composite: torch.Tensor) -> None:
        """Raise if the caller's tensor subclass, such as a quantised weight, requires grad.

        Only the tensors inside it have fakes, so nothing could take its gradient. Call this where that could matter.
        """
        with outside_tracing():
            if self._is_in_the_signature(composite) and composite.requires_grad:
                kind = type(composite).__name__
                raise Untraceable(f"it uses a {kind} that requires grad. Freeze it, or call under torch.no_grad().")

    def _is_in_the_signature(self, composite: torch.Tensor) -> bool:
        return any(id(composite) in walk.visited for walk in (self.signature.call, self.signature.persistent.walk))

    def _has_fake_parts(self, composite: torch.Tensor) -> bool:
        """Whether the tensors inside a subclass are fakes: either the signature has it, or the step has made it."""
        with outside_tracing():
            return self._is_in_the_signature(composite) or is_traced(payload_of(composite))

    def name_of(self, tensor: torch.Tensor) -> str:
        """Return the name of the input for a real tensor or for its fake."""
        return self._names[id(tensor)]

    def input_of(self, value: Value) -> Input:
        return self._inputs[value]

    def contents_of(self, value: Value) -> object:
        """Return the real tensor or number that this call has for an input of the graph; None for another value."""
        if value not in self._inputs:  # An empty constant, or a tensor that is about to be written.
            return None
        name, role, *_ = self._inputs[value]
        if role is Role.NUMBER:
            return self.numbers.all[self.registers[name]].traced
        if name in self.fills:
            return self.fills[name]
        return (self.adopted | self.signature.tensors).get(name)

    def identity_of(self, value: Value, constant: torch.Tensor | None) -> object:
        """Return something that identifies an input or a constant, and is equal in another trace for this call."""
        if constant is not None:
            with outside_tracing():
                return constant.tolist()
        if value not in self._inputs:  # An empty tensor that is about to be written.
            return None
        name, role, *_ = self._inputs[value]
        if role is Role.NUMBER:
            return self.contents_of(value)
        if name in self.adopted:  # Its name depends on the order in which the trace met it.
            return id(self.adopted[name])
        return name

    def number(self, name: str) -> Any:
        """Return what the step gets for one of the signature's numbers: a traced scalar, or else a symbolic int."""
        if (symbol := self.signature.positions.get(name)) and self.recorder.symbols:
            return self.recorder.symbols.traced(Size.of(self.signature.symbols()[symbol]))
        return self.numbers.input(name, self.signature.call.numbers[name])

    def scalar(self, number: TracedScalar, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return a 0-d input of the graph that holds the value of a traced scalar."""
        key = (number.index, dtype, device)
        if key not in self._scalar_inputs:
            name = f"<number {len(self._scalar_inputs)}>"
            self.registers[name] = number.index
            self._scalar_inputs[key] = self._new_input(Input(name, Role.NUMBER), TensorType((), dtype, device))
        return self._scalar_inputs[key]

    def constant_fill(self, tensor: torch.Tensor) -> Any:
        """Return the number that a newly made tensor is filled with, or None if it is not such a tensor."""
        value = self.recorder.value_of(tensor)
        if value.node is None:
            constant = self.recorder.graph.constants.get(value)
            with outside_tracing():
                return constant.item() if constant is not None and constant.numel() == 1 else None
        return fill_value(value.node)

    def new_state(self, name: str, owner: str, made: torch.Tensor, fill: Number) -> torch.Tensor:
        """Turn optimizer state that the step has just made, and filled with `fill`, into an input of the graph."""
        self.fills[name] = fill
        type = TensorType.of(made).reshaped(map(int, made.shape))  # State has fixed sizes.
        shares_layout = type.shape == self.fakes[owner].shape
        fake = self._new_input(Input(name, Role.COMPANION, owner if shares_layout else None), type)
        self.recorder.redirect(made, fake)
        self._register(made, name)
        return made

    def gradient_for(self, output: int) -> torch.Tensor:
        """Add an input for the gradient that the caller's backward will bring to an output, and return its fake."""
        input = Input(f"the gradient of output {output}", Role.DATA, gradient_of=output)
        return self._new_input(input, self.recorder.type_of(self.output_fakes[output]))

    def build_for(self, value: object, owner: str | None = None, is_returned: bool = False) -> Build:
        """Return the tree spec that makes `value` after a run, and make its tensors outputs of the graph.

        Those that have the shape of the input `owner` get its layout too.
        """
        if not is_returned and (name := self._names.get(id(value))) in self.fills:
            return TensorLeaf(~list(self.fills).index(name))  # New state is counted from the end of a run's tensors.
        output_index = partial(self._output_index, owner=owner, is_returned=is_returned)
        return Rebuilder(
            output_index, self.signature.persistent.walk.visited, self.numbers.from_symbolic_size
        ).build_for(value)

    def build_for_call(self, parts: object, detaches: bool, is_lasting: Callable[[object], bool]) -> Build:
        """Like `build_for`, for a deferred call in the middle of a step. The tensors are taken as they are now."""

        def output_index(tensor: torch.Tensor) -> int:
            tensor = self.adopt(tensor)
            return self._output_index(tensor.detach() if detaches else tensor.view_as(tensor))

        return CallRebuilder(self.signature, is_lasting, output_index, (), self.numbers.from_symbolic_size).build_for(
            parts
        )

    def _output_index(self, tensor: torch.Tensor, owner: str | None = None, is_returned: bool = False) -> int:
        """Make a tensor an output of the graph, unless it is such an output already, and return its index."""
        tensor = self.adopt(tensor)
        shares_layout = owner is not None and tensor.shape == self.fakes[owner].shape
        output = Output(owner if shares_layout else None, is_returned)
        if (id(tensor), output) not in self._output_indices:
            self._output_indices[id(tensor), output] = len(self.outputs)
            self.outputs.append(output)
            self.output_fakes.append(tensor)
            self.recorder.graph.outputs.append(self.recorder.value_of(tensor))
        return self._output_indices[id(tensor), output]

    def finished_graph(self) -> tuple[Graph, list[Input]]:
        """Return the graph, with its writes to inputs and without unused nodes, and a description of each input.

        The inputs are in an order that is the same before and after the optimizer has made its state.
        """
        graph = self.recorder.graph

        def place(value: Value) -> tuple[int, str]:
            name, role, *_ = self._inputs[value]
            if role is Role.COMPANION:
                return 1, name
            return (2 if role is Role.NUMBER else 0), ""

        graph.inputs.sort(key=place)
        for value in graph.inputs:
            final = self.recorder.value_of(self.fakes[self._inputs[value].name])
            if final is not value and self._inputs[value].role is Role.NUMBER:
                raise Untraceable("an optimizer changes its step count in an unusual way. Write state['step'] += 1.")
            if final is not value:
                graph.writes[value] = final
        return graph.pruned(keep=checks_its_operands), [self._inputs[value] for value in graph.inputs]

    def replaced_data(self) -> dict[str, bool]:
        """Compute `Captured.replaced_data`. Raises if the step leaves two of the caller's tensors sharing memory."""
        holders: dict[Tracked, str] = {}
        for name in self._first_memory:
            other = holders.setdefault(self.recorder.memory_of(self.fakes[name]), name)
            if other != name:
                raise Untraceable(
                    f"an assignment to .data leaves {other} and {name} sharing memory after the call, which a compiled "
                    "step cannot do. To copy the values, use copy_() or assign a clone(). To tie two weights, assign "
                    "the Parameter itself before the call."
                )
        replaced = {name: first for name, first in self._first_memory.items() if holders.get(first) != name}
        return {name: first.version > 0 or first in holders for name, first in replaced.items()}

    def _add_fake_for(self, input: Input, tensor: Any) -> None:
        """Add an input for a real tensor, or for an argument that stands for one, such as a `from_local` part."""
        device = self._meta_device if tensor.device.type == "meta" else tensor.device
        shape = tuple(tensor.shape)
        strides = tensor.stride() if isinstance(tensor, torch.Tensor) else None
        if input.name in self.signature.patterns:
            shape, strides = self.signature.layout_of(input.name)
        fake = self._new_input(input, TensorType(shape, tensor.dtype, device), strides)
        self._names[id(tensor)] = input.name
        self._first_memory[input.name] = self.recorder.memory_of(fake)
        with outside_tracing():
            if isinstance(tensor, torch.Tensor):
                mark_like(fake, tensor)
                copy_autograd_settings(tensor, fake, self._runs_hooks)
                share_with_threads(fake, lambda: tensor)
            else:
                fake.requires_grad_(tensor.requires_grad)

    def _new_input(self, input: Input, type: TensorType, strides: tuple[int, ...] | None = None) -> torch.Tensor:
        fake = self.recorder.new_input(type, strides)
        self._inputs[self.recorder.graph.inputs[-1]] = input
        self._register(fake, input.name)
        return fake

    def _register(self, fake: torch.Tensor, name: str) -> None:
        self.fakes[name] = fake
        self._names[id(fake)] = name
        self._kept_alive.append(fake)
