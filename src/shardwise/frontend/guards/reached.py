"""A namespace that a traced step's code has reached: which of its entries were used, and the guards that follow.

`reads.py` fills these in while the step runs. *User code* is all code outside torch, shardwise and Python's own
library, so it includes packages such as transformers. A *library's* object or entry is one of those three.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from shardwise._torch.tracing import MODULE_BOOKKEEPING
from shardwise.frontend.guards.attribute_hooks import ACCESSORS, is_hook
from shardwise.frontend.guards.inspection import is_ordinary_key, is_relevant_entry, module_file
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.namespaces import (
    MISSING,
    Attributes,
    Entries,
    Namespace,
    NamespaceEntry,
    assign,
    contents_of,
)
from shardwise.frontend.guards.observed import EntryGuard, Guard, SizeGuard, ValueGuard
from shardwise.frontend.scalars.conversions import CallOnlyKey, ReplacedGlobal
from shardwise.frontend.trace.results import holds_traced
from shardwise.source import is_user_file


class Changes(Protocol):
    """Tells the step's changes from those of other threads. `writes.py` implements it."""

    def by_step(self, namespace: Namespace, key: object, is_container: bool = False) -> bool: ...
    def changed_items_of(self, container: object) -> bool: ...


class AccessPath(NamedTuple):
    """How the step's code got to a value."""

    name: str
    by_user_code: bool
    # The last of the user's entries on the way. Adding it to the signature would make that cover the value. It is None
    # within a library's object.
    entry: NamespaceEntry | None = None
    depth: int = 0


@dataclass(eq=False)
class ReachedNamespace:
    """One namespace that the step's code has reached, and how much of it that code may have used."""

    route: AccessPath
    owner: Any  # What holds the entries: a dict or list itself, a class, a cell, or an object with slots.
    namespace: Namespace
    before: dict[Any, Any]  # Its contents when it was first reached.
    is_users: bool  # Whether it is the user's, and not a library's.
    is_container: bool = False  # Whether its keys are data, not names.
    keys: dict[Any, None] = field(default_factory=dict)  # Those that were used, as an ordered set.
    escaped_keys: set[Any] = field(default_factory=set)  # Those whose values may have been used in any way.
    # Whether the owner has gone where the bytecode no longer shows its uses, as into a call. Any name that occurs in
    # the step's code may then have been looked up in it.
    has_escaped: bool = False
    is_whole: bool = False  # Whether a computed name may have been too.

    def entry(self, key: Any) -> NamespaceEntry | None:
        """Return what to add to the signature so that it covers this key, or None for a library's namespace."""
        if not self.is_users:
            return None
        if self.is_container:
            return self.route.entry
        if self.owner is self.namespace:
            return NamespaceEntry(self.route.name, Entries(self.owner, [key]))
        return NamespaceEntry(self.route.name, Attributes(self.owner, [key]))


class GuardBuilder:
    """After the run, turns reached namespaces into guards, and undoes what the step has assigned in them.

    Args:
        covered: The places, as `places_of` gives them, that the signature guards already.
        names: Every name that occurs in the code that ran.
        code_ids: The ids of that code.
    """

    def __init__(
        self, changes: Changes, covered: Container[tuple[int, Any]], names: Container[str], code_ids: Container[int]
    ) -> None:
        self._changes = changes
        self._covered = covered
        self._names = names
        self._code_ids = code_ids
        self._empty: list[Namespace] = []
        self.assigned: list[NamespaceEntry] = []  # The user's entries that the step has assigned.

    def guards_for(self, namespaces: list[ReachedNamespace]) -> list[Guard]:
        guards = [guard for reached in namespaces for guard in self._guards_for_one(reached)]
        if self._empty:  # Most functions have no attributes, so one guard serves them all.
            guards.append(ValueGuard("the attributes of a function", partial(any, self._empty), False))
        return guards

    def _guards_for_one(self, reached: ReachedNamespace) -> Iterator[Guard]:
        namespace, before, name = reached.namespace, reached.before, reached.route.name
        now = raw_contents(namespace)
        used = list(reached.keys)
        if reached.has_escaped:
            used += [key for key in now if key not in before and (reached.is_whole or key in self._names)]
        values = {key: before.get(key, MISSING) for key in used if (id(reached.owner), key) not in self._covered}
        was_assigned = self._undo_assignments(reached, values, now)

        if not isinstance(namespace, dict):  # A list, a cell or an object's slots. One guard covers all of it.
            if not was_assigned and (values or reached.is_container):
                entry = reached.entry(next(iter(before), None))
                holder = reached.owner if type(reached.owner) in (list, CellType) else None
                yield ValueGuard(name, lambda: tuple(namespace.values()), tuple(before.values()), holder, entry)
            return

        for key, value in values.items():
            if key in MODULE_BOOKKEEPING:
                continue
            if reached.is_users or reached.is_container or self._library_entry_may_matter(key, value):
                yield EntryGuard(join(name, key), namespace, key, value, reached.entry(key))

        # The step may also depend on which keys there are.
        if reached.is_container:
            if not was_assigned:
                yield SizeGuard(name, namespace, len(namespace))
                if reached.is_users and len(before) > 1:  # Their order.
                    yield ValueGuard(name, partial(tuple, namespace), tuple(namespace))
        elif reached.has_escaped:
            if now:
                tolerates = partial(_gained_nothing_of_use, namespace, frozenset(now), self._names, reached.is_whole)
                yield SizeGuard(f"the attributes of {name}", namespace, len(namespace), tolerates)
            else:
                self._empty.append(namespace)

    def _undo_assignments(self, reached: ReachedNamespace, values: dict[Any, Any], now: dict[Any, Any]) -> bool:
        """Undo the step's assignments to the keys of `values`, and remove those keys. Return whether there were any."""
        was_assigned = False
        for key, old in list(values.items()):
            value, entry = now.get(key, MISSING), reached.entry(key)
            if value is old or isinstance(value, ModuleType):  # A new Python module was added by an import.
                values[key] = value
            elif entry is None or self._changes.by_step(reached.namespace, key, reached.is_container):
                # A library's own bookkeeping stays as it is, unless it would keep a tensor of this trace.
                if entry is not None or holds_traced(value):
                    is_class = isinstance(reached.owner, type)
                    assign(Attributes(reached.owner, [key]) if is_class else reached.namespace, key, old)
                if entry is not None:
                    self.assigned.append(entry)
                del values[key]
                was_assigned = True
        return was_assigned

    def _library_entry_may_matter(self, key: object, value: object) -> bool:
        """Whether a library's entry needs a guard. Most are named only in passing, and each guard costs every call."""
        function = value.fget if isinstance(value, property) else value
        if type(function) is FunctionType:
            return id(function.__code__) in self._code_ids
        if isinstance(value, ModuleType):
            return is_user_file(module_file(value))
        return is_relevant_entry(key, value)


def _gained_nothing_of_use(
    namespace: dict[Any, Any], known: frozenset[Any], names: Container[str], is_whole: bool
) -> bool:
    """Whether the step's code could not have found any of the attributes that were added since the trace."""
    for key, value in namespace.copy().items():
        if key in known:
            continue
        if key in names:
            return False
        if is_ordinary_key(key):
            if is_whole:
                return False
        elif callable(value):  # A new special method is found without being named.
            return False
    return True


def raw_contents(namespace: Namespace) -> dict[Any, Any]:
    """Copy what a namespace really holds, without the hooks and replacements that the trace has put into it.

    The methods of a dict's subclass are bypassed, since they may compute its items, or import them.
    """
    contents = dict(dict.items(namespace)) if isinstance(namespace, dict) else contents_of(namespace)
    for key, value in list(contents.items()):
        if type(key) is CallOnlyKey or (key in ACCESSORS and is_hook(value)):
            del contents[key]
        elif type(value) is ReplacedGlobal:
            contents[key] = value.original
    return contents
