"""An unpickler that makes plain data and instances of ordinary classes, and calls nothing else unless it is allowed.

Checking the names in a pickle is not enough, since a pickle may call any class that it names. So this builds on the
standard library's unpickler in Python, and checks each instruction that calls or changes something.
"""

import collections
import enum
import inspect
import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from shardwise._torch.checkpoint import PARAMETER_WITH_STATE, TENSOR_WITH_STATE
from shardwise.io.checkpoint.pickles import ordinary, plain_data
from shardwise.io.checkpoint.pickles.names import Named, Refused, allowed_by_user, current_name, is_class, name_of

_STANDARD: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch  # What each instruction does.
_WOULD_BE_CALLED = "would be called"
_IS_CALLABLE = "is a function or a class that is stored as a value"
_HOLDERS = (*ordinary.CONTAINERS, np.ndarray, types.SimpleNamespace, torch.Tensor)  # `_parts_of` looks into these.


def loads(data: bytes, find_storage: Callable[[Any], object], allowed: dict[str, Any], instances: bool = True) -> Any:
    """Unpickle `data`. Raises `Refused` if that is not safe, or any exception if the data is damaged.

    `find_storage` turns a persistent id into a tensor's storage, and `allowed` has what the user allows, by name. If
    `instances` is false, ordinary classes are refused too.
    """
    try:
        return _NamelessUnpickler(io.BytesIO(data)).load()
    except _HasNames:
        pass
    return _SafeUnpickler(data, find_storage, allowed, instances).load_all()


def is_plain_data(value: object) -> bool:
    """Whether the value consists only of dicts, lists, tuples, text, ints, bools and None."""
    return all(type(part) in (dict, list, tuple, str, int, bool, type(None)) for part in _parts_of(value))


def iterable_class_in(value: object) -> type | None:
    """Return the class of any instance within the value that has an `__iter__` written in Python, or None.

    Tensors, enums and classes that the user has allowed do not count.
    """
    for cls in set(map(type, _parts_of(value))):
        has_own = any(type(vars(owner).get("__iter__")) is types.FunctionType for owner in cls.__mro__)
        if has_own and not issubclass(cls, (torch.Tensor, enum.Enum)) and cls not in allowed_by_user().values():
            return cls
    return None


class _HasNames(Exception):
    """The pickle names a class, a function or a storage, so it needs the unpickler that checks."""

    pass


class _NamelessUnpickler(pickle.Unpickler):
    """The fast path for the many values that name nothing to call. The unpickler in C is ten times as fast."""

    def find_class(self, module: str, name: str) -> Any:
        raise _HasNames

    def persistent_load(self, description: object) -> Any:
        raise _HasNames


class _SafeUnpickler(pickle._Unpickler):
    """The unpickler in Python, with a check in each instruction that calls or changes something.

    A name that is neither plain data nor allowed becomes a `Named`, which only the methods here can act on.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_STANDARD)
    stack: list[Any]  # What has been pushed since the last mark. The earlier stacks are in `metastack`.
    metastack: list[list[Any]]
    memo: dict[int, Any]

    def __init__(self, data: bytes, find_storage: Callable[[Any], object], allowed: dict[str, Any], instances: bool):
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._find_storage, self._allowed, self._makes_instances = find_storage, allowed, instances
        self._allowed_ids = set(map(id, allowed.values()))
        self._named: weakref.WeakSet[Named] = weakref.WeakSet()
        self._ordinary_classes: set[type] = set()
        # By id, what was made here and may still get its state. So a pickle cannot change a class or a constant.
        self._unfinished: dict[int, object] = {}
        self._made_by_allowed: dict[int, object] = {}

    def load_all(self) -> Any:
        """Run the pickle, and refuse a result that holds a function or class that is not allowed."""
        result = self.load()
        for held in (self.memo, self.stack, self.metastack, self._unfinished, self._made_by_allowed):
            held.clear()
        for named in self._named:  # The set is weak, so any that is left is held by the result.
            raise named.refusal(_IS_CALLABLE)
        return result

    def find_class(self, module: str, qualname: str) -> Any:
        named = Named(*current_name(module, qualname))
        if named.name in plain_data.TYPES:
            return plain_data.TYPES[named.name]
        if (constant := plain_data.constant(named.module, named.qualname)) is not None:
            return constant
        if named.name in self._allowed and named.name not in (*plain_data.MAKERS, TENSOR_WITH_STATE):
            return self._allowed[named.name]
        self._named.add(named)
        return named

    def persistent_load(self, description: Any) -> object:
        self._require_data(description)
        return self._find_storage(description)

    def get_extension(self, code: int) -> None:
        raise ValueError("it names something by a code of copyreg")

    # Making objects.

    def _load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        self.stack.append(self._call(cls, tuple(arguments)))

    def _load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._new(self.stack[-1], arguments)

    def _load_newobj_ex(self) -> None:
        raise ValueError("it passes keywords to a class, which torch.save never does")

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """Carry out a pickle's call of a function or class, if that is safe."""
        if type(arguments) is not tuple:
            raise ValueError("a call has no tuple of arguments")
        if type(function) is Named:
            return self._call_named(function, arguments)
        if self._is_plain_type(function):
            self._require_arguments(function, arguments)
            return self._note_new(function(*arguments))
        if id(function) in self._allowed_ids:
            self._require_no_names(arguments)
            return self._note_allowed(function(*arguments))
        raise ValueError(f"it calls a {name_of(type(function))}")

    def _call_named(self, named: Named, arguments: tuple[Any, ...]) -> Any:
        """Carry out a call of a name that is not allowed as such, if we know a safe way to get its result."""
        if named.name in plain_data.MAKERS:
            self._require_data(arguments)
            return self._note_new(plain_data.MAKERS[named.name](*arguments))
        if named.name == "builtins.getattr":
            return self._member_of_class(named, *arguments)
        if named.name == TENSOR_WITH_STATE:
            return self._tensor_with_state(*arguments)
        if named.name == PARAMETER_WITH_STATE:
            data, requires_grad, _, state = arguments
            self._require_data((data, requires_grad))
            parameter = torch.nn.Parameter(data, requires_grad)
            ordinary.set_default_state(parameter, state)
            return parameter
        cls = named.find()
        if is_class(cls) and issubclass(cls, enum.Enum):
            (value,) = arguments
            self._require_keys([value])
            return ordinary.enum_member(cls, value)
        if is_class(cls) and issubclass(cls, tuple) and type(vars(cls).get("n_sequence_fields")) is int:
            items, others = arguments  # A named tuple that is written in C, such as the result of `torch.max`.
            if (type(items), type(others)) == (tuple, dict):
                return cls(items, others)
        if is_class(cls) and issubclass(cls, ordinary.CONTAINERS) and not ordinary.is_named_tuple(cls):
            base = ordinary.built_in_base(cls)
            if inspect.getattr_static(cls, "__init__") is inspect.getattr_static(base, "__init__"):
                self._require_arguments(base, arguments)
                return self._note_new(type.__call__(self._ordinary_class(named), *arguments))
        raise named.refusal(_WOULD_BE_CALLED)

    def _new(self, cls: Any, arguments: tuple[Any, ...]) -> Any:
        """Carry out a pickle's call of `cls.__new__`. An ordinary class is allocated by its built-in base."""
        if type(arguments) is not tuple:
            raise ValueError("a class gets no tuple of arguments")
        if self._is_plain_type(cls):
            self._require_arguments(cls, arguments)
            return self._note_new(cls.__new__(cls, *arguments))
        if id(cls) in self._allowed_ids:
            self._require_no_names(arguments)
            return self._note_allowed(cls.__new__(cls, *arguments))
        if type(cls) is not Named:
            raise ValueError(f"it takes a {name_of(type(cls))} for a class")
        cls = self._ordinary_class(cls)
        if ordinary.is_named_tuple(cls):
            if len(arguments) != len(cls._fields):
                raise ValueError(f"{name_of(cls)} was saved with {len(arguments)} fields, but has {len(cls._fields)}")
            return self._note_new(tuple.__new__(cls, arguments))
        base: Any = ordinary.built_in_base(cls)
        self._require_arguments(base, arguments)
        return self._note_new(base.__new__(cls, *arguments))

    def _ordinary_class(self, named: Named) -> Any:
        """Return the class of this name, or raise `Refused` unless it is ordinary."""
        cls = named.find()
        if not is_class(cls) or not self._makes_instances:
            raise named.refusal(_WOULD_BE_CALLED)
        if cls not in self._ordinary_classes:
            ordinary.require_ordinary(cls)
            self._ordinary_classes.add(cls)
        return cls

    def _member_of_class(self, getter: Named, owner: Any, name: str, *rest: object) -> Any:
        """Carry out a `getattr` on a class.

        Protocol 2 reaches a nested class that way, and some versions of Python reach an enum's member so too.
        """
        if type(name) is not str or rest:
            raise getter.refusal(_WOULD_BE_CALLED)
        if type(owner) is Named:
            module, qualname, cls = owner.module, owner.qualname, owner.find()
        elif is_class(owner):
            module, qualname, cls = owner.__module__, owner.__qualname__, owner
        else:
            raise getter.refusal(f"would take the method {name} of a {name_of(type(owner))}")
        if is_class(cls) and issubclass(cls, enum.Enum) and name in cls.__members__:
            return cls.__members__[name]
        return self.find_class(module, f"{qualname}.{name}")

    def _tensor_with_state(self, maker: Any, cls: Any, arguments: tuple[Any, ...], state: Any) -> Any:
        """Rebuild a tensor that has attributes, or is of a subclass that the user has allowed."""
        if type(cls) is Named and cls.name != "torch.Tensor":
            raise cls.refusal("is a subclass of Tensor")
        is_allowed = id(cls) in self._allowed_ids
        if type(cls) is not Named and not is_allowed:
            raise ValueError(f"it takes a {name_of(type(cls))} for a tensor's class")
        tensor = self._call(maker, arguments)
        if not issubclass(type(tensor), torch.Tensor):
            raise ValueError(f"it takes a {name_of(type(tensor))} for a tensor")
        if is_allowed and type(tensor) is not cls:
            tensor = tensor.as_subclass(cls)
        if type(tensor).__setstate__ is torch.Tensor.__setstate__:
            ordinary.set_default_state(tensor, state)
        else:
            self._require_no_names(state)
            tensor.__setstate__(state)
        return tensor

    def _note_new(self, obj: Any) -> Any:
        """Note a new object, whose state the pickle may set once."""
        self._unfinished[id(obj)] = obj
        return obj

    def _note_allowed(self, obj: Any) -> Any:
        """Note an object that an allowed function or class made. The pickle may change it through its own methods."""
        self._made_by_allowed[id(obj)] = obj
        return obj

    # Changing objects.

    def _load_build(self) -> None:
        """Set the state of an object that this pickle has made."""
        state = self.stack[-1]
        obj = self.stack[-2]
        cls = type(obj)
        is_allowed_array = id(cls) in self._allowed_ids and id(obj) in self._unfinished and cls is not np.ndarray
        if id(obj) in self._made_by_allowed or is_allowed_array:
            self._require_no_names(state)
            return _STANDARD[pickle.BUILD[0]](self)
        self.stack.pop()
        if self._unfinished.pop(id(obj), None) is None:
            raise ValueError(f"it changes a {name_of(cls)} that is finished")
        if cls is np.ndarray:
            is_of_objects = type(state) is tuple and isinstance(state[2], np.dtype) and state[2].kind == "O"
            self._require_data(state[:-1] if is_of_objects else state)
            plain_data.set_array_state(obj, state)
        elif issubclass(cls, np.dtype):
            self._require_data(state)
            plain_data.set_dtype_state(obj, state)
        elif cls in plain_data.WITH_STATE:
            self._require_data(state)
            obj.__setstate__(state)
        elif cls in self._ordinary_classes or cls in ordinary.CONTAINERS or cls is ordinary.built_in_base(cls):
            ordinary.set_state(obj, state)
        else:
            raise ValueError(f"it changes a {name_of(cls)}")

    def _require_container(self, obj: object, kinds: tuple[type, ...]) -> None:
        """Refuse to add items to anything but these kinds of container, or an object that is allowed."""
        if not issubclass(type(obj), kinds) and id(obj) not in self._made_by_allowed:
            if type(obj) in self._ordinary_classes:
                raise Refused(name_of(type(obj)), "would be filled through its own methods")
            raise ValueError(f"it adds items to a {name_of(type(obj))}")

    def _before_append(self) -> None:
        self._require_container(self.stack[-2], (list, collections.deque))

    def _before_appends(self) -> None:
        self._require_container(self.metastack[-1][-1], (list, collections.deque))

    def _before_setitem(self) -> None:
        self._require_container(self.stack[-3], (dict,))
        self._require_keys([self.stack[-2]])

    def _before_setitems(self) -> None:
        self._require_container(self.metastack[-1][-1], (dict,))
        self._require_keys(self.stack[::2])

    def _before_additems(self) -> None:
        self._require_container(self.metastack[-1][-1], (set,))
        self._require_keys(self.stack)

    def _before_dict(self) -> None:
        self._require_keys(self.stack[::2])

    def _before_frozenset(self) -> None:
        self._require_keys(self.stack)

    # Checking what is passed on.

    def _is_plain_type(self, obj: object) -> bool:
        return is_class(obj) and plain_data.TYPES.get(name_of(obj)) is obj

    def _require_keys(self, keys: Iterable[object]) -> None:
        """Refuse keys whose hashing or printing would run code of an ordinary class."""
        if self._ordinary_classes:
            for key in keys:
                ordinary.require_plain_key(key, self._ordinary_classes)

    def _require_arguments(self, cls: type, arguments: tuple[Any, ...]) -> None:
        """Check the arguments of a call of a built-in type.

        A container may be made from a list or dict of anything. Other types take only plain data.
        """
        items = arguments[0] if arguments else None
        takes_items = cls in (list, tuple, set, frozenset, collections.deque) and type(items) in (list, tuple)
        takes_counts = cls is collections.Counter and type(items) is dict
        if takes_items or takes_counts:
            if cls in (set, frozenset):
                self._require_keys(items or ())
            arguments = arguments[1:]
        if cls is collections.defaultdict:
            self._require_no_names(arguments)
        self._require_data(arguments)

    def _require_data(self, value: object) -> None:
        """Refuse to pass on an instance of an ordinary class, since the function might call its methods."""
        for part in _parts_of(value):
            if type(part) in self._ordinary_classes:
                raise Refused(name_of(type(part)), "would be passed to a function that may call its methods")
            if issubclass(type(part), np.dtype):  # An array's dtype must not change beneath it.
                self._unfinished.pop(id(part), None)

    def _require_no_names(self, value: object) -> None:
        """Refuse to pass on a value that holds a function or class that is not allowed."""
        for part in _parts_of(value):
            if type(part) is Named:
                raise part.refusal(_IS_CALLABLE)


def _with_check(check: Callable[[_SafeUnpickler], None], opcode: bytes) -> Callable[[_SafeUnpickler], None]:
    """Return the standard handler of an instruction, with `check` run before it."""
    standard = _STANDARD[opcode[0]]

    def checked(unpickler: _SafeUnpickler) -> None:
        check(unpickler)
        standard(unpickler)

    return checked


_REPLACED = {
    pickle.REDUCE: _SafeUnpickler._load_reduce,
    pickle.NEWOBJ: _SafeUnpickler._load_newobj,
    pickle.NEWOBJ_EX: _SafeUnpickler._load_newobj_ex,
    pickle.BUILD: _SafeUnpickler._load_build,
}
_CHECKED = {
    pickle.APPEND: _SafeUnpickler._before_append,
    pickle.APPENDS: _SafeUnpickler._before_appends,
    pickle.SETITEM: _SafeUnpickler._before_setitem,
    pickle.SETITEMS: _SafeUnpickler._before_setitems,
    pickle.ADDITEMS: _SafeUnpickler._before_additems,
    pickle.DICT: _SafeUnpickler._before_dict,
    pickle.FROZENSET: _SafeUnpickler._before_frozenset,
}
_SafeUnpickler.dispatch.update({opcode[0]: load for opcode, load in _REPLACED.items()})
_SafeUnpickler.dispatch.update({opcode[0]: _with_check(check, opcode) for opcode, check in _CHECKED.items()})


def _parts_of(value: object) -> Iterator[object]:
    """Yield the value, and at any depth what its containers, arrays, namespaces and tensors hold."""
    left: list[Any] = [value]
    seen: dict[int, object] = {}
    while left:
        part = left.pop()
        yield part
        cls = type(part)
        if not issubclass(cls, _HOLDERS) or id(part) in seen:
            continue
        seen[id(part)] = part
        if issubclass(cls, ordinary.CONTAINERS):
            left.extend(part)
        if issubclass(cls, dict):
            left.extend(part.values())
        if issubclass(cls, np.ndarray) and part.dtype.hasobject:
            left.append(part.tolist())
        if cls.__dictoffset__:
            left.extend(vars(part).values())
