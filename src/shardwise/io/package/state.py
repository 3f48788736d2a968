"""The state that a package holds: described at export, and rebuilt at load as plain modules and optimizers.

The rebuilt objects give their tensors the names that the originals had, so their signature is read like any other.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise._torch.tracing import MODULE_BUFFERS, MODULE_PARAMETERS, mark_like
from shardwise.errors import Error
from shardwise.frontend.guards.signature import Signature, SignatureReader
from shardwise.frontend.guards.walk import grad_dtype_of, join
from shardwise.io.package.arguments import FLOAT, Leaves, describe
from shardwise.io.package.values import builder, encode
from shardwise.ir.roles import Role
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.sharded import placement_of

PHASE_KEY, NUMBERS_KEY = "<phase>", "<numbers>"

_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")


def held_tensors(signature: Signature, arguments: Leaves) -> dict[str, Tensor]:
    """A call's tensors, less its arguments, the gradients, and the optimizers' state and settings."""
    passed, roles = set(map(id, arguments.values.values())), _roles(signature)
    groups = tuple(f"{name}.param_groups." for name in signature.standing.walk.optimizers)
    return {
        name: tensor
        for name, tensor in signature.tensors.items()
        if id(tensor) not in passed and roles[name] is not Role.COMPANION
        if not (name in signature.call.tensors and name.startswith(groups))
    }


def state_form(signature: Signature) -> dict[str, str]:
    """Which gradients and optimizer state there are. A variant serves one form."""
    present = {name: "a tensor" for name, role in _roles(signature).items() if role is Role.COMPANION}
    return present | {name: f"the count of {first}" for name, first in signature.counter_names.items()}


def settings_of(signature: Signature) -> dict[str, str]:
    settings = {
        f"{name}.param_groups.{index}.{key}": value
        for name, optimizer in signature.standing.walk.optimizers.items()
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in _NOT_SETTINGS
    }
    return {
        path: FLOAT if path in signature.call.numbers else describe(x) for path, x in Leaves(settings).values.items()
    }


def _roles(signature: Signature) -> dict[str, Role]:
    roles = signature.standing.walk.roles | signature.call.roles
    return {name: roles[name] for name in signature.tensors}


def describe_state(
    signature: Signature, held: dict[str, Tensor], arguments: Leaves, changed: set[str]
) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """Every tensor by name, the name for each key of the state dict, and what `State` is built from.

    `changed` names the held tensors that some call writes or assigns to.
    """
    passed, roles = set(map(id, arguments.values.values())), _roles(signature)
    counters = {name: counter for name, counter in signature.standing.counters.items() if torch.is_tensor(counter)}
    tensors = {name: t for name, t in (signature.tensors | counters | held).items() if id(t) not in passed}
    names = {id(tensor): name for name, tensor in tensors.items()}
    parameters = [name for name in held if roles.get(name) is Role.PARAMETER]

    keys: dict[str, str] = {}
    modules: dict[str, list[str]] = {}
    inner: set[int] = set()
    for prefix, module in signature.standing.walk.modules.items():
        if id(module) not in inner:
            inner.update(map(id, module.modules()))
            own = {key: names[id(t)] for key, t in module.state_dict(keep_vars=True).items() if id(t) in names}
            modules[prefix] = list(own)
            keys |= {join(prefix, key): name for key, name in own.items()}
    covered = set(keys.values())
    keys |= {name: name for name in held if name not in covered and (name in changed or name in parameters)}

    optimizers = {}
    for name, optimizer in signature.standing.walk.optimizers.items():
        groups = [dict(group) for group in optimizer.param_groups]
        state = [(parameter, dict(own)) for parameter, own in optimizer.state.items() if id(parameter) in names]
        defaults = {key: value for key, value in optimizer.defaults.items() if not torch.is_tensor(value)}
        kinds = [kind for kind in type(optimizer).__mro__ if kind is _torch_optimizer(kind.__name__)]
        optimizers[name] = [[*kinds, type(optimizer)][0].__name__, encode((defaults, groups, state), names, name)]
    data = {
        "held": list(held),
        "parameters": parameters,
        "requires_grad": [name for name, tensor in held.items() if tensor.requires_grad and tensor.is_leaf],
        "grad_dtypes": {
            name: encode(grad_dtype_of(t), {}, name) for name, t in held.items() if grad_dtype_of(t) != t.dtype
        },
        "grads": {owner: grad for grad, owner in signature.owners.items()},
        "assigned": sorted(changed - held.keys()),
        "modules": modules,
        "optimizers": optimizers,
    }
    return tensors, keys, data


class PackagedOptimizer(torch.optim.Optimizer):
    """Holds the settings and state of an optimizer whose arithmetic is in the package. Schedulers work on it."""

    _opt_called = True  # Or a scheduler would warn that it is stepped before the optimizer.

    def __init__(self, defaults: dict[str, Any], groups: list[dict[str, Any]], state: Any) -> None:
        # As unpickling does it. The usual constructor imports torch's compiler, which takes seconds.
        contents = {"defaults": defaults, "param_groups": groups, "state": defaultdict(dict, state)}
        torch.optim.Optimizer.__setstate__(self, contents)

    def step(self, closure: object = None) -> NoReturn:
        raise Error("this optimizer's step is part of the loaded program. Call the program instead.")


def _torch_optimizer(name: str) -> type | None:
    return None if name == "Optimizer" else getattr(torch.optim, name, None)


@cache
def _packaged_class(name: str) -> Any:
    """Signatures and checkpoints tell optimizers apart by their class in torch.optim, or else by their class's name."""
    return type(name, (PackagedOptimizer, *filter(None, [_torch_optimizer(name)])), {"__module__": __name__})


class State:
    def __init__(self, data: dict[str, Any], tensors: dict[str, Tensor], keys: dict[str, str]) -> None:
        self._keys, self._modules, self._assigned = keys, data["modules"], data["assigned"]
        self.phase, self.has_phases = 0, False
        self.numbers: dict[str, float] = dict(
            data.get("numbers", {})
        )  # Those that steps assign, such as a scheduler's.
        parameters = {name: _as_parameter(tensors[name]) for name in data["parameters"]}
        tensors = tensors | parameters
        for name in data["requires_grad"]:
            tensors[name].requires_grad_()
        for name, dtype in data.get("grad_dtypes", {}).items():
            tensors[name].grad_dtype = builder(dtype)((), ())
        for owner, grad in data["grads"].items():
            tensors[owner].grad = tensors[grad]
        for tensor in tensors.values():  # Ranks compare their packages at each call.
            mark_agreed(tensor)
        self._flat = nn.Module()
        self._parameters, self.buffers = vars(self._flat)[MODULE_PARAMETERS], vars(self._flat)[MODULE_BUFFERS]
        self._parameters.update(parameters)
        self.buffers.update({name: tensors[name] for name in data["held"] if name not in parameters})
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            name: _packaged_class(kind)(*builder(contents)(tensors, ()))  # type: ignore[arg-type]
            for name, (kind, contents) in data["optimizers"].items()
        }
        self._reader = SignatureReader(self._flat, "")

    def signature(self) -> Signature:
        return self._reader.read(dict(self.optimizers), None)

    def modules(self) -> dict[str, nn.Module]:
        """Modules with the originals' parameters, buffers and `state_dict()`, and no `forward`."""
        tensors, found = self._by_key(), {}
        for prefix, keys in self._modules.items():
            found[prefix] = nn.Module()
            for key in keys:
                if (tensor := tensors.get(join(prefix, key))) is not None:
                    _register(found[prefix], key, tensor)
        return found

    def state_dict(self) -> dict[str, Any]:
        tensors = self._by_key()
        detached = {id(tensor): tensor.detach() for tensor in tensors.values()}  # Tied weights stay one tensor.
        contents: dict[str, Any] = {key: detached[id(tensor)] for key, tensor in tensors.items()}
        contents |= {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        contents |= {NUMBERS_KEY: dict(self.numbers)} if self.numbers else {}
        return contents | ({PHASE_KEY: self.phase} if self.has_phases else {})

    def load_state_dict(self, given: Mapping[str, Any]) -> None:
        own = {key: tensor for key, tensor in self._by_key().items() if key not in self._assigned}
        expected = {*own, *self.optimizers, *[PHASE_KEY] * self.has_phases, *[NUMBERS_KEY] * bool(self.numbers)}
        faults = [f"{key} is missing" for key in expected - given.keys()]
        faults += [f"{key} is unexpected" for key in given.keys() - expected - set(self._assigned)]
        faults += [
            f"{key} has shape {list(given[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in own.items()
            if key in given and given[key].shape != tensor.shape
        ]
        faults += [
            f"{name} has other groups of parameters"
            for name, optimizer in self.optimizers.items()
            if name in given and _group_sizes(given[name]["param_groups"]) != _group_sizes(optimizer.param_groups)
        ]
        if faults:
            raise ValueError(f"the state is not this program's, so none was loaded: {'; '.join(sorted(faults)[:6])}")
        for name, optimizer in self.optimizers.items():
            state = {i: {key: _copy(x) for key, x in entry.items()} for i, entry in given[name]["state"].items()}
            optimizer.load_state_dict({**given[name], "state": state})
        with torch.no_grad():
            for key, tensor in own.items():
                is_laid_out_alike = placement_of(tensor) is not None and placement_of(tensor) == placement_of(
                    given[key]
                )
                tensor.copy_(whole(given[key]) if is_split(given[key]) and not is_laid_out_alike else given[key])
        for name in self._assigned:
            self.buffers.pop(name, None)
            self.buffers.update({name: _copy(given[name])} if name in given else {})
        self.phase = given.get(PHASE_KEY, 0)
        self.numbers.update(given.get(NUMBERS_KEY, {}))

    def _by_key(self) -> dict[str, Tensor]:
        held = self._parameters | self.buffers
        keys = self._keys | {name: name for name in self._assigned}
        return {key: held[name] for key, name in keys.items() if name in held}


def _as_parameter(tensor: Tensor) -> Tensor:
    if not is_split(tensor):
        return nn.Parameter(tensor, requires_grad=False)
    mark_like(tensor, nn.Parameter())  # The first operator on a subclass makes torch import DTensor, for seconds.
    return tensor


def _register(module: nn.Module, key: str, tensor: Tensor) -> None:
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
