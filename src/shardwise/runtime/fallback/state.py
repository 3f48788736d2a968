"""The parameters and buffers of a function that runs as Python.

No plan covers the whole function, so this module does for its state what a first compiled call would do. It gives all
ranks the same values, applies the pins, and splits large weights in a default layout until a layer's plan chooses one.
"""

import difflib
import fnmatch
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import is_in_a_graph
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job, job_size
from shardwise.compiler.optimizer_room import copies_held_by
from shardwise.compiler.options import Options
from shardwise.errors import PlanError
from shardwise.frontend.call import Args, Kwargs
from shardwise.frontend.guards.kinds import join, why_untraceable
from shardwise.frontend.guards.signature import Signature, SignatureReader
from shardwise.init.materialize import fill_state
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.text import parse_layout
from shardwise.ir.roles import Role
from shardwise.quantised.parts import named_parts, named_weights, weights_of
from shardwise.runtime.arguments.forms import keep_layout
from shardwise.runtime.traces import Traces
from shardwise.tensor import gradients, replicas
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.aliases import overlapping
from shardwise.tensor.gather import is_split
from shardwise.tensor.optimizers import install_optimizer_hooks
from shardwise.tensor.place import is_agreed, place
from shardwise.tensor.random_state import is_generator
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement
from shardwise.tensor.unplanned import placement_of_weight
from shardwise.trees import leaves

_ADAMS_COPIES = 2.0  # The copies of each parameter to assume for an optimizer that does not show its state.


class DescentState:
    """The tensors that a function's signature leads to, and those of the modules that its Python has called."""

    def __init__(self, options: Options, function: Callable[..., object]) -> None:
        self._function, self._options = function, options
        self._pins = options.plan.layouts if options.plan else options.pins
        self.is_real = options.backend != "simulator"
        self.optimizer_copies = options.optimizer
        self.device = torch.device("cpu")
        self.pinned_mesh: Mesh | None = None
        self.lasting: dict[int, str] = {}  # The names of the signature's objects, by their ids.
        self._roots: list[object] | None = None  # The modules and optimizers among the latest call's arguments.
        self._found: Signature | None = None  # What `find` has found, until `synchronise` takes it in.
        self._tensors: dict[str, Tensor] = {}
        self._pinned = WeakIdKeyDictionary()  # The text of each tensor's pin.
        self._adopted = WeakSet[nn.Module]()
        self._parts = WeakIdKeyDictionary()  # A set of the weights that are no `nn.Parameter`s.
        self._generators: list[Any] = []
        self._replicas = replicas.Replicas({}, set())
        self._job: Job | None = None

    @property
    def parameters(self) -> list[Tensor]:
        """All known parameters, including the plain tensors that quantised ones are made of."""
        return [
            tensor for tensor in self._tensors.values() if isinstance(tensor, nn.Parameter) or tensor in self._parts
        ]

    def find(self, traces: Traces, args: Args, kwargs: Kwargs) -> None:
        """Look for the state of a call, unless it passes the same modules and optimizers as the last."""
        roots: list[object] = [
            leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, (nn.Module, torch.optim.Optimizer))
        ]
        if roots != self._roots:
            self._roots, self._found = roots, traces.read(args, kwargs)[0]

    def synchronise(self, job: Job) -> None:
        """Make the state the same on all ranks, before Python uses it. Where values differ, rank 0's count.

        Every rank must call this.
        """
        if self._roots is None:  # No call has shown it, as when a module is used only through its other methods.
            self._roots = []
            self._found = SignatureReader(self._function, "").read({}, None)
        if job is not self._job:
            self._job, self._adopted = job, WeakSet()
        if self._found is not None:
            self._take_in(self._found, job)
            self._found = None
        if job.size > 1:
            touched = self._replicas.touched()
            facts = dict.fromkeys((f"eager code's change to {name}" for name in touched), "a write")
            job.agree(token_of(touched), lambda: facts, "the state")
            if touched:
                self._replicas.sync_replicas(touched, job)

    def adopt(self, module: nn.Module) -> None:
        """Take in a module's state before its first call, and split its large weights.

        They keep that layout until a plan chooses another, or for good if the module is never compiled.
        """
        if module in self._adopted:
            return
        assert self._job is not None
        if any(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()]):
            fill_state(dict(module.named_modules()), module.parameters())
        prefix = self.name_of(module)
        named = {join(prefix, name): x for name, x in _named_state(module).items()}
        self._parts.update(dict.fromkeys(x for x in self.parameters_of(module) if not isinstance(x, nn.Parameter)))
        self._manage(named, self.parameters_of(module), self._job)
        if not any(map(nn.parameter.is_lazy, named.values())):  # Those have no values before their first call.
            self._adopted.update(module.modules())

    def keep_layouts_in_use(self, module: nn.Module) -> None:
        """Fix the layouts of the module's weights that are in an autograd graph. Call it before planning the module.

        Moving a weight that eager code has just used would lose the gradient from that use.
        """
        for parameter in weights_of(module):
            if getattr(parameter, "is_unplanned", type(parameter) is nn.Parameter) and is_in_a_graph(parameter):
                if type(parameter) is ShardedTensor:
                    parameter.is_unplanned = False
                keep_layout(parameter)

    def name_of(self, module: nn.Module) -> str:
        """Return the module's name in the function's signature, or else that of its class."""
        return self.lasting.get(id(module)) or type(module).__name__

    def parameters_of(self, module: nn.Module) -> list[Tensor]:
        """Return the module's initialised weights, with the parts of frozen quantised ones."""
        return [parameter for parameter in weights_of(module, only_frozen=True) if not nn.parameter.is_lazy(parameter)]

    def pins_within(self, module: nn.Module) -> dict[str, str]:
        """Return the pins on the module's tensors, under the names that its own trace has for them."""
        return {name: self._pinned[tensor] for name, tensor in _named_state(module).items() if tensor in self._pinned}

    def generators(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the random generators that the Python can reach, besides the global ones."""
        found = [*self._generators, *filter(is_generator, leaves((args, kwargs)))]
        return list({id(generator): generator for generator in found}.values())

    def _take_in(self, signature: Signature, job: Job) -> None:
        """Begin to manage the state that a signature leads to, and split the weights that its optimizers train."""
        walk = signature.persistent.walk
        if signature.persistent.has_meta:
            fill_state(walk.modules, signature.tensors.values(), walk.optimizers.values())
        self.lasting = walk.visited
        self._generators = list(filter(is_generator, walk.objects))
        self.device = next((x.device for x in signature.tensors.values() if x.device.type != "cpu"), self.device)
        self.optimizer_copies = max([self._options.optimizer, *map(_copies_of, walk.optimizers.values())])
        self._find_pins(signature)
        roles = Role.PARAMETER, Role.BUFFER
        named = {name: x for name, x in walk.tensors.items() if walk.roles[name] in roles and isinstance(x, Tensor)}
        # Other weights are split when their module is called. One that never is may be for a single rank's use.
        optimizers = [] if isinstance(self._function, nn.Module) else walk.optimizers.values()
        trained = [x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]
        self._manage(named, [x for x in trained if not nn.parameter.is_lazy(x)], job)

    def _find_pins(self, signature: Signature) -> None:
        """Match the pins to parameters and buffers. Pins on data are ignored, since Python gets the data whole."""
        walk = signature.persistent.walk
        names = {name: name for name in signature.tensors} | walk.aliases | signature.call.aliases
        for pattern, text in self._pins.items():
            matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            if not matches and self._options.plan is None:
                nearest = difflib.get_close_matches(pattern, names, n=4, cutoff=0) or ["(there are none)"]
                raise PlanError(f"the pin {pattern!r} matches no tensor. The nearest names are {', '.join(nearest)}.")
            for name in matches:
                if walk.roles.get(names[name]) in (Role.PARAMETER, Role.BUFFER):
                    self._pinned[walk.tensors[names[name]]] = text
                    self.pinned_mesh = self._options.meshes(job_size())[0]

    def _manage(self, named: dict[str, Tensor], to_split: Iterable[Tensor], job: Job) -> None:
        """Give tensors rank 0's values and their pinned layouts, split some, and watch their gradients."""
        named = {name: x for name, x in named.items() if _is_shardable(x)}
        known = set(map(id, self._tensors.values()))
        self._tensors |= {name: tensor for name, tensor in named.items() if id(tensor) not in known}
        if not self.is_real or job.size == 1:
            return
        agree_on({name: f"{x.dtype}{list(x.shape)}" for name, x in named.items()}, "the state", job)
        splitting = set(map(id, to_split)) - set(map(id, overlapping(list(named.values()))))
        wanted = []  # Each tensor to place, with its placement.
        unplanned = []  # Those whose layouts a later plan may change.
        for name, tensor in named.items():
            if tensor in self._pinned:
                wanted.append((tensor, self._pinned_placement(name, tensor)))
            elif not is_split(tensor) and (id(tensor) in splitting or not is_agreed(tensor)):
                may_move = id(tensor) in splitting and not is_in_a_graph(tensor)
                wanted.append((tensor, placement_of_weight(tensor, job.size) if may_move else None))
                unplanned.append(tensor)
        place(wanted, job)
        for tensor in unplanned:
            if type(tensor) is ShardedTensor:
                tensor.is_unplanned = True
        parameters: list[Tensor] = [tensor for tensor in named.values() if isinstance(tensor, nn.Parameter)]
        replicas.assign_serials(parameters, job)
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                gradients.watch(parameter, sets_aside=True)
        self._replicas = replicas.Replicas(self._tensors, set())
        install_optimizer_hooks()

    def _pinned_placement(self, name: str, tensor: Tensor) -> Placement | None:
        assert self.pinned_mesh is not None
        try:
            layout = parse_layout(self._pinned[tensor], tuple(tensor.shape), self.pinned_mesh)
        except ValueError as error:
            raise PlanError(f"the pin {self._pinned[tensor]!r} does not fit {name}: {error}") from None
        return Placement.of(self.pinned_mesh, layout)


def _named_state(module: nn.Module) -> dict[str, Tensor]:
    return named_weights(module, only_frozen=True) | named_parts(module.named_buffers())


def _is_shardable(tensor: Tensor) -> bool:
    """Whether a tensor can be sent and split. Any other stays as each rank has it."""
    return why_untraceable(tensor) is None and not tensor.is_meta


def _copies_of(optimizer: torch.optim.Optimizer) -> float:
    with suppress(TypeError):
        return copies_held_by(optimizer)
    return _ADAMS_COPIES
