"""A call's signature: its tensors, and guards on everything else that its arguments and its function lead to.

A signature is read at every call, so it has two parts. The arguments are walked each time (`walker.py`). Modules,
optimizers and functions make up the *persistent part*, which is walked once and then only checked for changes
(`snapshot.py`).
"""

import inspect
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch

from shardwise._torch.tracing import SCALES_BY_ITSELF, global_switches
from shardwise.frontend.effects.mutations import Mutation, Mutations
from shardwise.frontend.guards.counters import read_counts
from shardwise.frontend.guards.kinds import PLAIN, Identity, join
from shardwise.frontend.guards.namespaces import Entries, Namespace
from shardwise.frontend.guards.snapshot import Snapshot
from shardwise.frontend.guards.walker import Walk
from shardwise.ir.layout.sizes import Size, Sizes, Symbol
from shardwise.ir.roles import Role

# The attributes of an optimizer that are not walked like any others.
_NOT_WALKED = ("state", "param_groups", "defaults", "step", SCALES_BY_ITSELF)


class HashedGuards:
    """A long list of guards that is hashed only once."""

    def __init__(self, guards: list[tuple[str, Hashable]]) -> None:
        self.guards = tuple(guards)
        self._hash = hash(self.guards)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HashedGuards) or not (self.guards is other.guards or self.guards == other.guards):
            return False
        self.guards = other.guards  # So the next comparison is quick.
        return True


# The guards of the persistent part, and those of the arguments.
SignatureKey = tuple[HashedGuards, tuple[tuple[str, Hashable], ...]]


class Pattern(NamedTuple):
    """The shape and strides of a tensor with variable sizes. A string is the name of a symbol."""

    shape: tuple[int | str, ...]
    # Empty if the tensor is contiguous. Otherwise each dimension from the innermost out, with its stride, or with None
    # if it leaves no gap.
    strides: tuple[tuple[int, int | str | None], ...]


def guard_text(value: object) -> str:
    """Describe for the user what one of a signature's guards says about its value, such as `float32[8, 4]`."""
    match value:
        case (Pattern(shape, strides), *rest):
            sizes = f"[{', '.join(map(str, shape))}]"
            if strides:
                sizes += " with other strides"
            return guard_text((torch.Size(), *rest)).replace("[]", sizes)
        case (torch.Size() as shape, torch.dtype() as dtype, device, requires_grad, is_leaf, strides):
            text = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
            if str(device) != "cpu":
                text += f" on {device}"
            if strides:
                text += f" with strides {strides}"
            if requires_grad:
                text += " that requires grad" if is_leaf else " with a history"
            return text
        case (type() as kind, plain):
            return repr(plain) if kind in PLAIN else f"a {kind.__name__} of {plain}"
        case type():
            return "an int" if value is int else f"a {value.__name__}"
        case Identity():
            return f"the same {type(value.held).__name__}"
    return textwrap.shorten(str(value), 200)


class PersistentPart:
    """The part of a signature that usually outlasts a call: modules, optimizers, and what functions refer to.

    Args:
        roots: Where the walk starts: such objects among the arguments, and the compiled function itself.
        extra: Entries that traces have shown the step to use, though no root leads to them.
        unread: The names of attributes to leave out.
    """

    def __init__(
        self,
        roots: list[tuple[str, object]],
        extra: Sequence[tuple[str, Namespace]],
        mutations: Mutations,
        unread: frozenset[str],
        home_package: str,
    ) -> None:
        self.roots = roots
        self.walk = walk = Walk(mutations=mutations, unread=unread, home_package=home_package)
        self.owners: dict[str, str] = {}  # Maps the name of optimizer state to that of its parameter.
        self.counters: dict[str, Any] = {}  # By name, the optimizer state for which `is_counter` holds.
        self._watched: list[Namespace] = []  # These are checked for changes, but not walked.
        for name, root in roots:
            walk.visit(name, root)
        for name, namespace in extra:
            walk.add_namespace(name, namespace, Role.DATA)
        for name, optimizer in list(walk.optimizers.items()):
            self._add_optimizer(name, optimizer)
        # A trace knows namespaces and objects by their index. A new mutation can shift those and no other guard.
        counts = "how many namespaces and objects it reaches", (len(walk.namespaces), len(walk.objects))
        self.guards = HashedGuards([*walk.guards, counts])
        self.has_meta = any(getattr(tensor, "is_meta", False) for tensor in walk.tensors.values())
        self.trainable = [(name, t) for name, t in walk.tensors.items() if takes_grad(t, walk.roles[name])]
        self._snapshot = Snapshot(walk, self._watched, [tensor for _, tensor in self.trainable])

    def has_roots(self, roots: list[tuple[str, object]]) -> bool:
        """Whether the walk started from these very objects, under the same names."""
        return len(roots) == len(self.roots) and all(
            name == old_name and root is old for (name, root), (old_name, old) in zip(roots, self.roots, strict=True)
        )

    def is_current(self) -> bool:
        """Whether a new walk from the same roots would find the same."""
        return self._snapshot.is_current()

    def _add_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        """Add an optimizer's attributes, parameters and state. Its settings and counts are read at each call."""
        walk = self.walk
        own = [key for key in vars(optimizer) if key not in _NOT_WALKED]
        walk.add_namespace(name, Entries(vars(optimizer), dict.fromkeys([*own, "_opt_called"])), Role.BUFFER)
        walk.visit(join(name, "__class__"), type(optimizer))
        self._watched += [Entries(vars(optimizer), ["state"]), optimizer.state, *optimizer.state.values()]
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                walk.add_tensor(f"{name}.param_groups.{group_index}.params.{index}", parameter, Role.PARAMETER)
                owner = walk.visited[id(parameter)]
                for key, value in optimizer.state.get(parameter, {}).items():
                    entry = state_name(name, owner, key)
                    if is_counter(optimizer, key, value):
                        self.counters[entry] = value
                        walk.guards.append((entry, type(value).__name__))
                    else:
                        self.owners[entry] = owner
                        walk.visit(entry, value, Role.COMPANION)


def state_name(optimizer: str, parameter: str, key: Hashable) -> str:
    """Return the name of `optimizer.state[parameter][key]`."""
    return f"{optimizer}.state.{parameter}.{key}"


def counts_in_tensors(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer's step counts stay tensors in the graph.

    That is so for ASGD, whose `capturable` form is traced. Packages hold its count as a tensor.
    """
    return isinstance(optimizer, torch.optim.ASGD)


def is_counter(optimizer: torch.optim.Optimizer, key: Hashable, value: object) -> bool:
    """Whether an entry of optimizer state is a traced scalar: a Python number, or the tensor that counts steps."""
    if counts_in_tensors(optimizer):
        return False
    return type(value) in (int, float) or (key == "step" and isinstance(value, torch.Tensor) and value.ndim == 0)


def takes_grad(tensor: object, role: Role) -> bool:
    """Whether a tensor's `.grad` is part of the signature. That of a frozen parameter is too."""
    return isinstance(tensor, torch.Tensor) and tensor.is_leaf and (tensor.requires_grad or role is Role.PARAMETER)


@dataclass
class Signature:
    """Everything that one call can see. Calls with equal keys can share a trace, if its own guards hold too."""

    persistent: PersistentPart
    call: Walk  # The walk of the arguments, with the gradients and the optimizers' settings.
    owners: dict[str, str]  # Maps the name of a gradient to that of its tensor.
    counter_names: dict[str, str]  # Maps each step count to the first with its value. They share one traced scalar.
    key: SignatureKey
    # The names of the entries whose numbers the step changes, by the id of their namespace and their key.
    changing: dict[tuple[int, object], str]

    # `variables.py` fills in the rest.
    patterns: dict[str, Pattern] = field(default_factory=dict)  # Of the tensors with variable sizes.
    sizes: Sizes = field(default_factory=dict)  # Each symbol's value in this call.
    bounds: Sizes = field(default_factory=dict)  # The largest values that `dynamic=` allows.
    planned: Sizes = field(default_factory=dict)  # What to plan for, where that is not this call's size.
    positions: dict[str, str] = field(default_factory=dict)  # Maps the int arguments that are symbols to those.

    def symbols(self) -> dict[str, Symbol]:
        """Return the variable sizes as symbols, each with its value in this call and the value to plan for."""
        return {name: Symbol(name, size, self.planned.get(name, size)) for name, size in self.sizes.items()}

    def layout_of(self, name: str) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
        """Return the symbolic shape of a tensor with variable sizes, and its strides, or None if it is contiguous."""
        symbolic: dict[Any, Any] = {key: Size.of(symbol) for key, symbol in self.symbols().items()}
        pattern = self.patterns[name]
        shape = tuple(symbolic.get(size, size) for size in pattern.shape)
        if not pattern.strides:
            return shape, None
        strides = {}
        dense = 1  # The stride that the next dimension has if it leaves no gap.
        for dim, stride in pattern.strides:
            strides[dim] = dense if stride is None else symbolic.get(stride, stride)
            if strides[dim]:
                dense = strides[dim] * shape[dim]
        return shape, tuple(strides[dim] for dim in sorted(strides))

    def tensor(self, name: str) -> Any:
        """Return the tensor or `TensorLike` of that name, from either part."""
        return self.call.tensors[name] if name in self.call.tensors else self.persistent.walk.tensors[name]

    @property
    def tensors(self) -> dict[str, Any]:
        return self.persistent.walk.tensors | self.call.tensors

    @property
    def namespaces(self) -> list[tuple[str, Namespace]]:
        """The namespaces of both parts. The first one maps the function's parameters to the call's arguments."""
        return self.call.namespaces + self.persistent.walk.namespaces

    @property
    def objects(self) -> list[object]:
        return self.call.objects + self.persistent.walk.objects

    @property
    def guards(self) -> list[tuple[str, Hashable]]:
        return self.persistent.walk.guards + self.call.guards


class SignatureReader:
    """Reads the signatures of one function's calls, and reuses their persistent part while that is unchanged.

    `name` is what the function itself is called in the walk. With `ignores_unread`, data among the arguments that the
    function's code cannot read is left out.
    """

    def __init__(self, function: Callable[..., object], name: str, ignores_unread: bool = False) -> None:
        self._root = name, function
        self._ignores_unread = ignores_unread
        # Only for an undecorated function does the bytecode tell how the arguments are used.
        is_undecorated = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
        self._code = function.__code__ if is_undecorated else None
        self._home_package = _package_of(function)
        self._recent: list[PersistentPart] = []
        self._last: PersistentPart | None = None
        self._had_grads = True
        self._extra: list[tuple[str, Namespace]] = []
        self.mutations = Mutations()
        self.unread: frozenset[str] = frozenset()
        self.assumes_unchanged = False  # A promise that only the arguments have changed since the last call.

    def widen(self, entries: Sequence[tuple[str, Namespace]], mutations: Mapping[str, Mutation]) -> None:
        """Make later signatures include these entries too, and allow for these mutations."""
        self._extra += entries
        self.mutations.update(mutations)
        self._recent = []

    def leave_out(self, unread: Iterable[str]) -> None:
        """Make later signatures skip these attributes and no others, so that a change in them costs a call nothing."""
        unread = frozenset(unread)
        if unread != self.unread:
            self.unread = unread
            self._recent = []

    def read(self, arguments: dict[str, Any], keywords: str | None) -> Signature:
        """Return a call's signature. `arguments` are by name, and `keywords` names the one that holds `**kwargs`."""
        roots: list[tuple[str, object]] = []
        call = Walk(deferred=roots, mutations=self.mutations, home_package=self._home_package)
        call.namespaces.append(("", arguments))
        for name, value in arguments.items():
            path = "" if name == keywords else name
            if self._code is None:
                call.visit(path, value)
            elif self._ignores_unread:
                call.visit_argument(path, value, (self._code, name))
            else:
                call.visit(path, value, referrer=(self._code, name))
        int_arguments = call.integers.copy()
        persistent = self._persistent_part([*roots, self._root])
        _merge_shared_tensors(call, persistent.walk)

        changing: dict[tuple[int, object], str] = {}
        for name, namespace, key in call.changing + persistent.walk.changing:
            if (id(namespace), key) not in changing:
                while name in call.numbers or name in int_arguments or name in changing.values():
                    name += "'"
                changing[id(namespace), key] = name
                call.visit_changing(name, namespace[key])

        owners = self._add_gradients(call, persistent)
        for name, optimizer in persistent.walk.optimizers.items():
            _add_optimizer_settings(call, name, optimizer)
        call.integers = int_arguments  # Without the optimizers' settings.
        counter_names = _add_counters(call, persistent.counters)
        call.guards.append(("torch's grad mode, autocast, defaults or choice of kernels", _global_modes()))
        return Signature(persistent, call, owners, counter_names, (persistent.guards, tuple(call.guards)), changing)

    def _add_gradients(self, call: Walk, persistent: PersistentPart) -> dict[str, str]:
        """Add each `.grad` that exists to the call's tensors, and return `Signature.owners`."""
        trainable = [(name, tensor) for name, tensor in call.tensors.items() if takes_grad(tensor, Role.DATA)]
        if self._had_grads or not self.assumes_unchanged:
            trainable = persistent.trainable + trainable
        owners = {}
        for name, tensor in trainable:
            if tensor.grad is not None:
                owners[f"{name}.grad"] = name
                call.add_tensor(f"{name}.grad", tensor.grad, Role.COMPANION)
        self._had_grads = bool(owners)
        return owners

    def _persistent_part(self, roots: list[tuple[str, object]]) -> PersistentPart:
        """Return a recent persistent part if it has these roots and is still current, or else walk them anew."""
        for part in self._recent:
            if part.has_roots(roots) and ((self.assumes_unchanged and part is self._last) or part.is_current()):
                self._last = part
                return part
        # An outdated part with these roots would keep replaced tensors alive, so it goes. One part with other roots
        # stays, for a function that is called with two models in turn.
        root_ids = [id(root) for _, root in roots]
        others = [old for old in self._recent if [id(root) for _, root in old.roots] != root_ids]
        self._last = PersistentPart(roots, self._extra, self.mutations, self.unread, self._home_package)
        self._recent = [self._last, *others[:1]]
        return self._last


def _package_of(function: Callable[..., object]) -> str:
    """Return the top-level package that defines a function, or "" for a script's function and for a module."""
    if isinstance(function, torch.nn.Module):
        return ""
    inner = inspect.unwrap(getattr(function, "func", function))  # `func` is that of a `functools.partial`.
    package: str = getattr(inner, "__globals__", {}).get("__package__") or ""
    return package.partition(".")[0]


def _merge_shared_tensors(call: Walk, state: Walk) -> None:
    """Make an argument an alias if it is a tensor of the persistent part, and rename it if it only has one's name."""
    for name, tensor in list(call.tensors.items()):
        if id(tensor) in state.visited:
            call.aliases[name] = call.visited[id(tensor)] = state.visited[id(tensor)]
            call.guards.append((name, call.aliases[name]))
            del call.tensors[name]
        elif name in state.tensors:
            renamed = f"argument {name}"
            call.visited[id(tensor)] = renamed
            call.guards.append((name, renamed))  # A trace knows its inputs by name, even if it never reads the other.
            call.tensors[renamed] = call.tensors.pop(name)
            call.roles[renamed] = call.roles[name]


def _add_optimizer_settings(call: Walk, name: str, optimizer: torch.optim.Optimizer) -> None:
    """Add the settings in an optimizer's groups. Floats become traced scalars, so a schedule needs no new trace."""
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key in ("params", "param_names"):
                continue
            entry = f"{name}.param_groups.{index}.{key}"
            if isinstance(value, (tuple, list)):
                for part, item in enumerate(value):
                    _add_setting(call, join(entry, part), key, item)
            else:
                _add_setting(call, entry, key, value)


def _add_setting(call: Walk, name: str, key: str, value: object) -> None:
    # A learning rate of 0 is often written as an int.
    if isinstance(value, float) or (key == "lr" and type(value) is int):
        call.numbers[name] = value
        call.guards.append((name, float))
    elif type(value) is int and call.mutations.get(name) is Mutation.CHANGES:
        call.numbers[name] = value
        call.guards.append((name, int))
    elif value is None or isinstance(value, (bool, int, str, torch.Tensor)):
        call.visit(name, value)
    else:
        call.guards.append((name, Identity(value)))
        call.unopened.append((name, value))


def _add_counters(call: Walk, counters: dict[str, Any]) -> dict[str, str]:
    """Add one traced scalar for each distinct step count, and return `Signature.counter_names`."""
    if not counters:
        return {}
    values = read_counts(list(counters.values()))
    first_with_value: dict[float, str] = {}
    # `map` calls `setdefault(value, name)` for each count. There is one for every parameter, so a loop would be slow.
    shared = dict(zip(counters, map(first_with_value.setdefault, values, counters), strict=True))
    call.numbers.update({name: value for value, name in first_with_value.items()})
    call.guards.append(("which optimizer step counts are equal", tuple(shared.values())))
    return shared


def _global_modes() -> tuple[object, ...]:
    """Return those of torch's global settings that can change a trace."""
    autocast = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")]
    return (torch.is_grad_enabled(), torch.get_default_dtype(), *autocast, *global_switches())
