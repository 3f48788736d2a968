"""A call's signature: its tensors, and guards on all else that it leads to. It is read at every step."""

import inspect
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

import torch

from shardwise._torch.tracing import SCALES_BY_ITSELF, global_switches
from shardwise.frontend.effects.mutations import Mutation, Mutations
from shardwise.frontend.guards.counters import read_counts
from shardwise.frontend.guards.namespaces import Entries, Namespace
from shardwise.frontend.guards.snapshot import Snapshot
from shardwise.frontend.guards.walk import PLAIN, Identity, Walk, join
from shardwise.ir.layout.sizes import Size, Sizes, Symbol
from shardwise.ir.roles import Role


class HashedGuards:
    """A long list of guards that is hashed once."""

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


SignatureKey = tuple[HashedGuards, tuple[tuple[str, Hashable], ...]]


class Pattern(NamedTuple):
    """The shape of a tensor with variable sizes. Text is a symbol's name."""

    shape: tuple[int | str, ...]
    # Unless it is contiguous: each dimension from the innermost out, and its stride, or None if it leaves no gap.
    strides: tuple[tuple[int, int | str | None], ...]


def guard_text(value: object) -> str:
    """For people: what a signature's guard says of the value that it names."""
    match value:
        case (Pattern(shape, strides), *rest):
            sizes = f"[{', '.join(map(str, shape))}]{' with other strides' * bool(strides)}"
            return guard_text((torch.Size(), *rest)).replace("[]", sizes)
        case (torch.Size() as shape, torch.dtype() as dtype, device, requires_grad, is_leaf, strides):
            grad = (" that requires grad" if is_leaf else " with a history") if requires_grad else ""
            place, order = f" on {device}" * (str(device) != "cpu"), f" with strides {strides}" * bool(strides)
            return f"{str(dtype).removeprefix('torch.')}{list(shape)}{place}{order}{grad}"
        case (type() as kind, plain):
            return repr(plain) if kind in PLAIN else f"a {kind.__name__} of {plain}"
        case type():
            return "an int" if value is int else f"a {value.__name__}"
        case Identity():
            return f"the same {type(value.held).__name__}"
    return textwrap.shorten(str(value), 200)


class Standing:
    """The part of a signature that usually outlasts a call: modules, optimizers, and what functions refer to."""

    def __init__(
        self,
        roots: list[tuple[str, object]],
        found: Sequence[tuple[str, Namespace]],
        mutations: Mutations,
        unread: frozenset[str],
        home: str,
    ) -> None:
        """`found` are entries that traces have shown the step to use, though no root leads to them.

        The attributes named in `unread` are left out.
        """
        self.roots = roots
        self.walk = walk = Walk(mutations=mutations, unread=unread, home=home)
        self.owners: dict[str, str] = {}  # Optimizer state, to its parameter.
        self.counters: dict[str, Any] = {}
        self._watched: list[Namespace] = []  # Looked at for changes, but not walked.
        for name, root in roots:
            walk.visit(name, root)
        for name, namespace in found:
            walk.add_namespace(name, namespace, Role.DATA)
        for name, optimizer in list(walk.optimizers.items()):
            self._add_optimizer(name, optimizer)
        # A trace knows namespaces and objects by their index. A new mutation can shift those and no other guard.
        counts = "how many namespaces and objects it reaches", (len(walk.namespaces), len(walk.objects))
        self.guards = HashedGuards([*walk.guards, counts])
        self.has_meta = any(getattr(tensor, "is_meta", False) for tensor in walk.tensors.values())
        self.trainable = [(name, t) for name, t in walk.tensors.items() if takes_grad(t, walk.roles[name])]
        self._snapshot = Snapshot(walk, self._watched, [tensor for _, tensor in self.trainable])

    def is_for(self, roots: list[tuple[str, object]]) -> bool:
        return len(roots) == len(self.roots) and all(
            name == old_name and root is old for (name, root), (old_name, old) in zip(roots, self.roots, strict=True)
        )

    def is_current(self) -> bool:
        return self._snapshot.is_current()

    def _add_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        walk = self.walk
        own = [
            key for key in vars(optimizer) if key not in ("state", "param_groups", "defaults", "step", SCALES_BY_ITSELF)
        ]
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
    return f"{optimizer}.state.{parameter}.{key}"


def counts_in_tensors(optimizer: torch.optim.Optimizer) -> bool:
    """ASGD's `capturable` form is traced. Packages hold its count as a tensor."""
    return isinstance(optimizer, torch.optim.ASGD)


def is_counter(optimizer: torch.optim.Optimizer, key: Hashable, value: object) -> bool:
    """Whether an entry of optimizer state is followed as a Python number."""
    if counts_in_tensors(optimizer):
        return False
    return type(value) in (int, float) or (key == "step" and isinstance(value, torch.Tensor) and value.ndim == 0)


def takes_grad(tensor: object, role: Role) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_leaf and (tensor.requires_grad or role is Role.PARAMETER)


def is_live_setting(key: str, value: object) -> bool:
    """Whether an optimizer's setting stays live. A learning rate of 0 is often written as an int."""
    return isinstance(value, float) or (key == "lr" and type(value) is int)


@dataclass
class Signature:
    """Everything that one call can see. Calls with equal keys can share a trace, if its own guards hold too."""

    standing: Standing
    call: Walk  # The arguments, gradients and optimizer settings.
    owners: dict[str, str]  # A gradient, to its tensor.
    counter_names: dict[str, str]  # Counters that are equal now share one live number.
    key: SignatureKey
    changing: dict[
        tuple[int, object], str
    ]  # By its namespace's id and its key, the name of an entry with live numbers.
    patterns: dict[str, Pattern] = field(default_factory=dict)  # Of the tensors with variable sizes.
    sizes: Sizes = field(default_factory=dict)
    bounds: Sizes = field(default_factory=dict)
    planned: Sizes = field(default_factory=dict)  # What to plan for, where that is not this call's size.
    positions: dict[str, str] = field(default_factory=dict)  # The int arguments that are symbols, to their names.

    def symbols(self) -> dict[str, Symbol]:
        return {name: Symbol(name, size, self.planned.get(name, size)) for name, size in self.sizes.items()}

    def layout_of(self, name: str) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
        """A variable tensor's symbolic shape, and its strides unless it is contiguous."""
        known: dict[Any, Any] = {name: Size.of(symbol) for name, symbol in self.symbols().items()}
        shape, strides, dense = tuple(known.get(size, size) for size in self.patterns[name].shape), {}, 1
        for dim, stride in self.patterns[name].strides:
            strides[dim] = dense if stride is None else known.get(stride, stride)
            dense = strides[dim] * shape[dim] if strides[dim] else dense
        return shape, tuple(stride for _, stride in sorted(strides.items())) or None

    def tensor(self, name: str) -> Any:
        return self.call.tensors[name] if name in self.call.tensors else self.standing.walk.tensors[name]

    @property
    def tensors(self) -> dict[str, Any]:
        return self.standing.walk.tensors | self.call.tensors

    @property
    def namespaces(self) -> list[tuple[str, Namespace]]:
        return self.call.namespaces + self.standing.walk.namespaces

    @property
    def objects(self) -> list[object]:
        return self.call.objects + self.standing.walk.objects

    @property
    def guards(self) -> list[tuple[str, Hashable]]:
        return self.standing.walk.guards + self.call.guards


class SignatureReader:
    """Reads the signatures of one function's calls."""

    def __init__(self, function: Callable[..., object], name: str, ignores_unread: bool = False) -> None:
        self._root, self._ignores_unread = (name, function), ignores_unread
        is_bare = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
        self._code = function.__code__ if is_bare else None
        inner = None if isinstance(function, torch.nn.Module) else inspect.unwrap(getattr(function, "func", function))
        self._home = (getattr(inner, "__globals__", {}).get("__package__") or "").partition(".")[0]
        self._recent: list[Standing] = []
        self._last: Standing | None = None
        self._had_grads = True
        self._found: list[tuple[str, Namespace]] = []
        self.mutations = Mutations()
        self.unread: frozenset[str] = frozenset()
        self.is_undisturbed = False  # A promise that only the arguments have changed since the last call.

    def widen(self, entries: Sequence[tuple[str, Namespace]], mutations: Mapping[str, Mutation]) -> None:
        """Later signatures take in these too."""
        self._found += entries
        self.mutations.update(mutations)
        self._recent = []

    def leave_out(self, unread: Iterable[str]) -> None:
        """Later signatures skip these attributes and no others, so that a change in them costs a call nothing."""
        if (unread := frozenset(unread)) != self.unread:
            self.unread, self._recent = unread, []

    def read(self, arguments: dict[str, Any], keywords: str | None) -> Signature:
        """`arguments` are the call's, by name; `keywords` names the one that holds `**kwargs`."""
        roots: list[tuple[str, object]] = []
        call = Walk(deferred=roots, mutations=self.mutations, home=self._home)
        call.namespaces.append(("", arguments))
        for name, value in arguments.items():
            path = "" if name == keywords else name
            if self._code is not None and self._ignores_unread:
                call.visit_argument(path, value, (self._code, name))
            else:
                call.visit(path, value, reader=self._code and (self._code, name))
        integers = call.integers.copy()
        standing = self._standing([*roots, self._root])
        _merge_shared_tensors(call, standing.walk)
        changing: dict[tuple[int, object], str] = {}
        for name, namespace, key in call.changing + standing.walk.changing:
            if (id(namespace), key) not in changing:
                while name in call.numbers or name in integers or name in changing.values():
                    name += "'"
                changing[id(namespace), key] = name
                call.visit_changing(name, namespace[key])

        owners = {}
        trainable = [(name, t) for name, t in call.tensors.items() if takes_grad(t, Role.DATA)]
        for name, tensor in chain(() if self.is_undisturbed and not self._had_grads else standing.trainable, trainable):
            if tensor.grad is not None:
                owners[f"{name}.grad"] = name
                call.add_tensor(f"{name}.grad", tensor.grad, Role.COMPANION)
        self._had_grads = bool(owners)
        for name, optimizer in standing.walk.optimizers.items():
            _add_settings(call, name, optimizer)
        call.integers = integers  # Without the optimizers' settings.
        counter_names = _add_counters(call, standing.counters)
        call.guards.append(("torch's grad mode, autocast, defaults or choice of kernels", _modes()))
        return Signature(standing, call, owners, counter_names, (standing.guards, tuple(call.guards)), changing)

    def _standing(self, roots: list[tuple[str, object]]) -> Standing:
        for standing in self._recent:
            if standing.is_for(roots) and ((self.is_undisturbed and standing is self._last) or standing.is_current()):
                self._last = standing
                return standing
        # One outdated signature of these objects would keep replaced tensors alive; two models in turn need two.
        others = [old for old in self._recent if [id(r) for _, r in old.roots] != [id(r) for _, r in roots]]
        self._recent = [Standing(roots, self._found, self.mutations, self.unread, self._home), *others[:1]]
        self._last = self._recent[0]
        return self._last


def _merge_shared_tensors(call: Walk, standing: Walk) -> None:
    """An argument may be a tensor that a module holds, or have the name of one."""
    for name, tensor in list(call.tensors.items()):
        if id(tensor) in standing.visited:
            call.aliases[name] = call.visited[id(tensor)] = standing.visited[id(tensor)]
            call.guards.append((name, call.aliases[name]))
            del call.tensors[name]
        elif name in standing.tensors:
            call.visited[id(tensor)] = renamed = f"argument {name}"
            call.guards.append((name, renamed))  # A trace knows its inputs by name, even if it never reads the other.
            call.tensors[renamed], call.roles[renamed] = call.tensors.pop(name), call.roles[name]


def _add_settings(call: Walk, name: str, optimizer: torch.optim.Optimizer) -> None:
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key in ("params", "param_names"):
                continue
            entry = f"{name}.param_groups.{index}.{key}"
            for part, item in enumerate(value) if isinstance(value, (tuple, list)) else [(None, value)]:
                item_name = entry if part is None else join(entry, part)
                if is_live_setting(key, item) or (
                    type(item) is int and call.mutations.get(item_name) is Mutation.CHANGES
                ):
                    call.numbers[item_name] = item
                    call.guards.append((item_name, float if is_live_setting(key, item) else int))
                elif item is None or isinstance(item, (bool, int, str, torch.Tensor)):
                    call.visit(item_name, item)
                else:
                    call.guards.append((item_name, Identity(item)))
                    call.unopened.append((item_name, item))


def _add_counters(call: Walk, counters: dict[str, Any]) -> dict[str, str]:
    if not counters:
        return {}
    first_with: dict[float, str] = {}
    values = read_counts(list(counters.values()))
    shared = dict(zip(counters, map(first_with.setdefault, values, counters), strict=True))
    call.numbers.update({name: value for value, name in first_with.items()})
    call.guards.append(("which optimizer step counts are equal", tuple(shared.values())))
    return shared


def _modes() -> tuple[object, ...]:
    autocast = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")]
    return (torch.is_grad_enabled(), torch.get_default_dtype(), *autocast, *global_switches())
