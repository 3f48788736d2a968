"""The state that a package holds: described at export, and rebuilt at load as plain modules and optimizers.

The rebuilt objects give their tensors the names that the originals had, so a call's signature is read from them in
the same way as for a compiled function.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise._torch.tracing import MODULE_BUFFERS, MODULE_PARAMETERS, mark_like
from shardwise.errors import Error
from shardwise.frontend.guards.kinds import grad_dtype_of, join
from shardwise.frontend.guards.signature import Signature, SignatureReader
from shardwise.io.package.arguments import FLOAT, Leaves, describe
from shardwise.io.package.values import value_from_json, value_to_json
from shardwise.ir.roles import Role
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.sharded import placement_of

# The keys in a loaded program's state dict of its phase, and of the numbers that steps assign.
PHASE_KEY = "<phase>"
NUMBERS_KEY = "<numbers>"

_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")  # These do not affect the trace.


def held_tensors(signature: Signature, arguments: Leaves) -> dict[str, Tensor]:
    """Return a call's tensors, less its arguments, the gradients, and the optimizers' state and settings."""
    passed, roles = set(map(id, arguments.values.values())), _roles(signature)
    groups = tuple(f"{name}.param_groups." for name in signature.persistent.walk.optimizers)
    held = {}
    for name, tensor in signature.tensors.items():
        is_setting = name in signature.call.tensors and name.startswith(groups)
        if id(tensor) not in passed and roles[name] is not Role.COMPANION and not is_setting:
            held[name] = tensor
    return held


def state_form(signature: Signature) -> dict[str, str]:
    """Describe which gradients and optimizer state exist, and which step counts are equal."""
    present = {name: "a tensor" for name, role in _roles(signature).items() if role is Role.COMPANION}
    return present | {name: f"the count of {first}" for name, first in signature.counter_names.items()}


def optimizer_settings(signature: Signature) -> dict[str, str]:
    """Describe each entry of the optimizers' `param_groups`. A traced scalar is described without its value."""
    settings = {}
    for name, optimizer in signature.persistent.walk.optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if key not in _NOT_SETTINGS:
                    settings[f"{name}.param_groups.{index}.{key}"] = value
    leaves = Leaves(settings).values
    return {path: FLOAT if path in signature.call.numbers else describe(value) for path, value in leaves.items()}


def _roles(signature: Signature) -> dict[str, Role]:
    roles = signature.persistent.walk.roles | signature.call.roles
    return {name: roles[name] for name in signature.tensors}


def describe_state(
    signature: Signature, held: dict[str, Tensor], arguments: Leaves, changed: set[str]
) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """Collect the state for an export. `changed` names the held tensors that some call writes or assigns to.

    Returns:
        Every tensor by its name; the tensor's name for each key of the state dict; and the JSON from which
        `PackageState` is built.
    """
    passed, roles = set(map(id, arguments.values.values())), _roles(signature)
    counters = {name: counter for name, counter in signature.persistent.counters.items() if torch.is_tensor(counter)}
    tensors = {name: t for name, t in (signature.tensors | counters | held).items() if id(t) not in passed}
    names = {id(tensor): name for name, tensor in tensors.items()}
    parameters = [name for name in held if roles.get(name) is Role.PARAMETER]

    keys: dict[str, str] = {}
    modules: dict[str, list[str]] = {}  # The keys of each outermost module's own state dict.
    submodules: set[int] = set()
    for prefix, module in signature.persistent.walk.modules.items():
        if id(module) not in submodules:
            submodules.update(map(id, module.modules()))
            own = {key: names[id(t)] for key, t in module.state_dict(keep_vars=True).items() if id(t) in names}
            modules[prefix] = list(own)
            keys.update({join(prefix, key): name for key, name in own.items()})
    in_modules = set(keys.values())
    keys.update({name: name for name in held if name not in in_modules and (name in changed or name in parameters)})

    optimizers = {}
    for name, optimizer in signature.persistent.walk.optimizers.items():
        groups = [dict(group) for group in optimizer.param_groups]
        state = [(parameter, dict(own)) for parameter, own in optimizer.state.items() if id(parameter) in names]
        defaults = {key: value for key, value in optimizer.defaults.items() if not torch.is_tensor(value)}
        optimizers[name] = [_stored_class_name(optimizer), value_to_json((defaults, groups, state), name, names)]
    data = {
        "held": list(held),
        "parameters": parameters,
        "requires_grad": [name for name, tensor in held.items() if tensor.requires_grad and tensor.is_leaf],
        "grad_dtypes": {
            name: value_to_json(grad_dtype_of(t), name) for name, t in held.items() if grad_dtype_of(t) != t.dtype
        },
        "grads": {owner: grad for grad, owner in signature.owners.items()},
        "assigned": sorted(changed - held.keys()),
        "modules": modules,
        "optimizers": optimizers,
    }
    return tensors, keys, data


class PackagedOptimizer(torch.optim.Optimizer):
    """Holds the settings and state of an optimizer whose update is compiled into the package. Schedulers work on it."""

    _opt_called = True  # Without this, a scheduler would warn that it is stepped before the optimizer.

    def __init__(self, defaults: dict[str, Any], groups: list[dict[str, Any]], state: Any) -> None:
        # It is set up as unpickling would do it, because the usual constructor imports
        # torch's compiler, which takes seconds.
        contents = {"defaults": defaults, "param_groups": groups, "state": defaultdict(dict, state)}
        torch.optim.Optimizer.__setstate__(self, contents)

    def step(self, closure: object = None) -> NoReturn:
        raise Error("this optimizer's step is part of the loaded program. Call the program instead.")


def _torch_optimizer(name: str) -> type | None:
    """Return the concrete class of this name in torch.optim, if there is one."""
    return None if name == "Optimizer" else getattr(torch.optim, name, None)


def _stored_class_name(optimizer: torch.optim.Optimizer) -> str:
    """Return the name of the optimizer's nearest base class in torch.optim, or else that of its own class."""
    for kind in type(optimizer).__mro__:
        if kind is _torch_optimizer(kind.__name__):
            return kind.__name__
    return type(optimizer).__name__


@cache
def _packaged_class(name: str) -> Any:
    """Make a subclass of `PackagedOptimizer` that passes for the original class.

    Signatures and checkpoints tell optimizers apart by their class in torch.optim, or else by their class's name.
    """
    original = _torch_optimizer(name)
    bases = (PackagedOptimizer,) if original is None else (PackagedOptimizer, original)
    return type(name, bases, {"__module__": __name__})


class PackageState:
    """The tensors, optimizers, numbers and phase of a loaded program. Its arguments are what `describe_state` gave."""

    def __init__(self, data: dict[str, Any], tensors: dict[str, Tensor], keys: dict[str, str]) -> None:
        self._keys = keys
        self._module_keys: dict[str, list[str]] = data["modules"]
        self._assigned: list[str] = data["assigned"]  # The tensors that exist only once a step has assigned them.
        self.phase = 0
        self.has_phases = False
        self.numbers: dict[str, float] = dict(data.get("numbers", {}))  # Those that steps assign, as schedulers do.

        parameters = {name: _as_parameter(tensors[name]) for name in data["parameters"]}
        tensors = tensors | parameters
        for name in data["requires_grad"]:
            tensors[name].requires_grad_()
        for name, dtype in data["grad_dtypes"].items():
            tensors[name].grad_dtype = value_from_json(dtype)
        for owner, grad in data["grads"].items():
            tensors[owner].grad = tensors[grad]
        for tensor in tensors.values():  # Ranks compare their packages at each call, so they need not compare these.
            mark_agreed(tensor)

        # One module holds every tensor under its full name. Its tables are filled directly, as the names have dots.
        self._flat = nn.Module()
        self._parameters = vars(self._flat)[MODULE_PARAMETERS]
        self._parameters.update(parameters)
        self.buffers = vars(self._flat)[MODULE_BUFFERS]
        self.buffers.update({name: tensors[name] for name in data["held"] if name not in parameters})
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            name: _packaged_class(kind)(*value_from_json(contents, tensors))
            for name, (kind, contents) in data["optimizers"].items()
        }
        self._reader = SignatureReader(self._flat, "")

    def signature(self) -> Signature:
        """Read the signature of the state as it is now. A call adds its arguments to it."""
        return self._reader.read(dict(self.optimizers), None)

    def modules(self) -> dict[str, nn.Module]:
        """Make modules with the originals' parameters, buffers and `state_dict()`, and no `forward`."""
        tensors = self._tensors_by_key()
        modules = {}
        for prefix, keys in self._module_keys.items():
            modules[prefix] = nn.Module()
            for key in keys:
                if (tensor := tensors.get(join(prefix, key))) is not None:
                    _register(modules[prefix], key, tensor)
        return modules

    def state_dict(self) -> dict[str, Any]:
        tensors = self._tensors_by_key()
        detached = {id(tensor): tensor.detach() for tensor in tensors.values()}  # Tied weights stay one tensor.
        contents: dict[str, Any] = {key: detached[id(tensor)] for key, tensor in tensors.items()}
        for name, optimizer in self.optimizers.items():
            contents[name] = optimizer.state_dict()
        if self.numbers:
            contents[NUMBERS_KEY] = dict(self.numbers)
        if self.has_phases:
            contents[PHASE_KEY] = self.phase
        return contents

    def load_state_dict(self, given: Mapping[str, Any]) -> None:
        """Copy in a state dict, whose tensors may be whole or sharded. If it does not fit, nothing is changed."""
        own = {key: tensor for key, tensor in self._tensors_by_key().items() if key not in self._assigned}
        if faults := self._mismatches(given, own):
            raise ValueError(f"the state is not this program's, so none was loaded: {'; '.join(sorted(faults)[:6])}")
        for name, optimizer in self.optimizers.items():
            state = {i: {key: _copy(x) for key, x in entry.items()} for i, entry in given[name]["state"].items()}
            optimizer.load_state_dict({**given[name], "state": state})
        with torch.no_grad():
            for key, tensor in own.items():
                source, placement = given[key], placement_of(tensor)
                is_laid_out_alike = placement is not None and placement == placement_of(source)
                if is_split(source) and not is_laid_out_alike:
                    source = whole(source)
                tensor.copy_(source)
        for name in self._assigned:
            self.buffers.pop(name, None)
            if name in given:
                self.buffers[name] = _copy(given[name])
        self.phase = given.get(PHASE_KEY, 0)
        self.numbers.update(given.get(NUMBERS_KEY, {}))

    def _mismatches(self, given: Mapping[str, Any], own: dict[str, Tensor]) -> list[str]:
        """Say in which ways a state dict does not fit. `own` are the tensors that it must have."""
        expected = {*own, *self.optimizers}
        if self.has_phases:
            expected.add(PHASE_KEY)
        if self.numbers:
            expected.add(NUMBERS_KEY)
        faults = [f"{key} is missing" for key in expected - given.keys()]
        faults += [f"{key} is unexpected" for key in given.keys() - expected - set(self._assigned)]
        for key, tensor in own.items():
            if key in given and given[key].shape != tensor.shape:
                faults.append(f"{key} has shape {list(given[key].shape)}, not {list(tensor.shape)}")
        for name, optimizer in self.optimizers.items():
            if name in given and _group_sizes(given[name]["param_groups"]) != _group_sizes(optimizer.param_groups):
                faults.append(f"{name} has other groups of parameters")
        return faults

    def _tensors_by_key(self) -> dict[str, Tensor]:
        held = self._parameters | self.buffers
        keys = self._keys | {name: name for name in self._assigned}
        return {key: held[name] for key, name in keys.items() if name in held}


def _as_parameter(tensor: Tensor) -> Tensor:
    if not is_split(tensor):
        return nn.Parameter(tensor, requires_grad=False)
    # nn.Parameter would call an operator on the subclass. The first such call imports DTensor, which takes seconds.
    mark_like(tensor, nn.Parameter())
    return tensor


def _register(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Register a parameter or a buffer under a dotted key, and make the submodules on the way."""
    *path, last = key.split(".")
    for name in path:
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = getattr(module, name)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(last, tensor)
    else:
        module.register_buffer(last, tensor)


def _group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _copy(value: object) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
