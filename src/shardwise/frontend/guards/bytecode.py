"""Questions about Python code that its bytecode answers.

The first half asks what a piece of code names: which globals, attributes and keys it can use. The second asks about
the instruction that a frame is running, such as whether it is inside a `try` block.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

# Attributes, each taken of the one before: `config.model.depth` is the path ("model", "depth") from `config`. The value
# at the end may be used in any way. So an empty path means that the variable itself is.
AttributePath = tuple[str, ...]

_LONGEST_PATH = 16
_ON_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")
_ON_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LOADS_NO_VARIABLE = ("LOAD_CONST", "LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_READS_LOCALS = frozenset(("locals", "vars", "eval", "exec", "f_locals"))
_ASSIGNS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF")
_ASSIGNS_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


class Import(NamedTuple):
    """An `import` statement inside a function, and what the function takes of the imported module."""

    module: str
    level: int  # The number of leading dots.
    paths: list[AttributePath]  # From the module for `from` imports, and otherwise from the top package.
    is_from: bool


class Uses(NamedTuple):
    """What a function, with the functions that are defined in it, reads and assigns."""

    globals: dict[str, list[AttributePath]]
    variables: dict[str, list[AttributePath]]  # Its arguments, locals and closure variables.
    imports: list[Import]
    assigned: frozenset[str]  # The attributes, globals and cells that it assigns or deletes.
    assigns_items: bool  # Whether it has any `x[i] = ...` or `del x[i]`.


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """Return what the code reads and assigns, by name."""
    ops = _instructions(code)
    found_globals: dict[str, list[AttributePath]] = {}
    variables: dict[str, list[AttributePath]] = {}
    for index, op in enumerate(ops):
        if op.opname in _ON_GLOBAL:
            paths = found_globals.setdefault(op.argval, [])
            if op.opname.startswith("LOAD"):
                paths.append(_path_at(ops, index + 1))
        elif op.opname.startswith(_LOADS_VARIABLE):
            *others, last = _variables_of(op)
            variables.setdefault(last, []).append(_path_at(ops, index + 1))
            if op.opname.startswith("LOAD"):
                for name in others:
                    variables.setdefault(name, []).append(())
    if code.co_argcount and any("__class__" in each.co_freevars for each in _with_nested(code)):
        variables.setdefault(code.co_varnames[0], []).append(())  # super() takes self unseen.
    imports = [_import_at(ops, index, variables) for index, op in enumerate(ops) if op.opname == "IMPORT_NAME"]
    assigned = frozenset(op.argval for op in ops if op.opname in _ASSIGNS)
    return Uses(found_globals, variables, imports, assigned, any(op.opname in _ASSIGNS_ITEM for op in ops))


def names_in(code: CodeType) -> set[str]:
    """Return every name by which this code may have been called, or may take an attribute. Its strings count too."""
    names = {code.co_name, *code.co_names, *code.co_freevars}
    for constant in code.co_consts:
        if type(constant) is str:
            names.add(constant)
        elif type(constant) is tuple:
            names.update(item for item in constant if type(item) is str)
    return names


def globals_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals that the code uses."""
    return tuple(uses_of(code).globals)


@lru_cache(maxsize=4096)
def assigns_outside(code: CodeType) -> bool:
    """Whether code may assign to a global, or to a variable of the function around it."""
    writes = (op for op in _instructions(code) if op.opname.startswith(("STORE_", "DELETE_")))
    return any(op.opname.endswith("_GLOBAL") or op.argval in code.co_freevars for op in writes)


@lru_cache(maxsize=4096)
def attributes_read(code: CodeType, variable: str, kind: type) -> tuple[str, ...] | None:
    """Return all attributes that code uses of the `kind` object in `variable`, also through the object's methods.

    Return None if the object goes anywhere else, as into a call, where anything could be read of it.
    """
    if hasattr(kind, "__getattr__"):
        return None
    names: dict[str, None] = {}  # An ordered set.
    waiting = [(code, variable)]
    for current, name in waiting:
        uses = uses_of(current)
        paths = uses.variables.get(name, []) + uses.globals.get(name, [])
        if () in paths or "__class__" in current.co_freevars:
            return None
        for attribute, *_ in paths:
            if attribute in names:
                continue
            names[attribute] = None
            member = inspect.getattr_static(kind, attribute, None)
            if hasattr(member, "__get__") and not isinstance(member, (staticmethod, MemberDescriptorType)):
                method = member.fget if isinstance(member, property) else member
                if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
                    return None
                waiting.append((method.__code__, method.__code__.co_varnames[0]))
    return tuple(names)


@lru_cache(maxsize=4096)
def keys_read(code: CodeType, variable: str) -> tuple[object, ...] | None:
    """Return the constants by which code indexes `variable`, as in `batch["x"]`, or None if it has any other use."""
    for each in _with_nested(code):
        if not _READS_LOCALS.isdisjoint(each.co_names) or "__class__" in each.co_freevars:
            return None
    ops = _instructions(code)
    keys = []
    for index, op in enumerate(ops):
        names = _variables_of(op)
        if "LOAD" not in op.opname or op.opname.startswith(_LOADS_NO_VARIABLE) or variable not in names:
            continue
        following = ops[index + 1 : index + 3]
        if variable in names[:-1] or len(following) < 2:
            return None
        constant, subscript = following
        if constant.opname not in ("LOAD_CONST", "LOAD_SMALL_INT") or not _is_subscript(subscript):
            return None
        keys.append(constant.argval)
    return tuple(keys)


@lru_cache(maxsize=4096)
def called_globals(code: CodeType) -> dict[int, str]:
    """Return, by offset, the globals that are loaded only to be called, and not to be passed on as in `dtype=float`."""
    ops = own_instructions(code)
    return {op.offset: op.argval for i, op in enumerate(ops) if op.opname == "LOAD_GLOBAL" and _is_called(ops, i)}


@lru_cache(maxsize=256)
def own_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without those of the functions that are defined in it."""
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, followed by those of the functions that are defined in it."""
    return [op for each in _with_nested(code) for op in dis.get_instructions(each) if op.opname != "EXTENDED_ARG"]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _variables_of(op: dis.Instruction) -> tuple[Any, ...]:
    """Return the variables of a load or a store. From Python 3.13 on, one instruction may handle two."""
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname == "BINARY_OP" and op.argrepr == "[]")


def _path_at(ops: list[dis.Instruction], index: int) -> AttributePath:
    """Return the attributes that the instructions from `index` on take, one of the other."""
    path = []
    for op in ops[index : index + _LONGEST_PATH]:
        if op.opname not in _ON_ATTRIBUTE:
            break
        path.append(op.argval)
    return tuple(path)


def _import_at(ops: list[dis.Instruction], index: int, variables: dict[str, list[AttributePath]]) -> Import:
    """Read the statement whose IMPORT_NAME is at `index`. `variables` says how the names that it binds are used."""
    level, from_names = ops[index - 2].argval, ops[index - 1].argval
    paths: list[AttributePath] = []
    taken: AttributePath = ()
    remaining = len(from_names) if from_names else 1
    for op in ops[index + 1 :]:
        if op.opname == "IMPORT_FROM":
            taken += (op.argval,)
        elif op.opname.startswith("STORE_"):
            paths += [taken + path for path in variables.get(_variables_of(op)[0], [()])]
            taken = ()
            remaining -= 1
        if not remaining:
            break
    return Import(ops[index].argval, level, paths, is_from=bool(from_names))


def _is_called(ops: list[dis.Instruction], index: int) -> bool:
    """Whether the global that `ops[index]` loads is the function of a call."""
    if sys.version_info >= (3, 11):  # The argument's lowest bit says that a call follows.
        return bool((ops[index].arg or 0) & 1) and ops[index + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD")
    above = 0  # How many values lie above it on the stack.
    for op in ops[index + 1 :]:
        if (op.opname, op.arg) in (("CALL_FUNCTION", above), ("CALL_FUNCTION_KW", above - 1)):
            return True
        above += dis.stack_effect(op.opcode, op.arg, jump=False)
        if above <= 0:
            break
    return False


# Questions about the instruction that a frame is running.


def is_printing(frame: FrameType) -> bool:
    """Whether the running instruction is part of a statement that calls `print`."""
    backwards, _ = _split_at_running(frame)
    statement = takewhile(lambda op: not op.opname.startswith(("POP_TOP", "STORE_", "RETURN_")), backwards)
    return any(op.opname == "LOAD_GLOBAL" and op.argval == "print" for op in statement)


def is_looped_over(frame: FrameType) -> bool:
    """Whether the result of the frame's running call goes straight to a `for`."""
    (running, *_), after = _split_at_running(frame)
    following = after[1] if running.opname == "PRECALL" else after[0]  # In Python 3.11, PRECALL may make the call.
    # From Python 3.14 on, a generator expression is called with what it loops over, in the place of `self`.
    return following.opname == "GET_ITER" or (following.opname, following.arg) == ("CALL", 0)


def is_in_try(frame: FrameType) -> bool:
    """Whether an `except` clause of the frame's code could catch an error of its running instruction."""
    if getattr(frame.f_code, "co_exceptiontable", None) == b"":
        return False
    return _is_in_try(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=16384)
def _is_in_try(code: CodeType, offset: int) -> bool:
    if sys.version_info < (3, 11):  # There is no table of handlers, so any clause counts.
        return any(op.opname == "POP_EXCEPT" for op in own_instructions(code))
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((entry for entry in table if entry.start <= offset < entry.end), None):
        handler = [op.opname for op in own_instructions(code) if op.offset >= entry.target]
        is_bare_except = handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"]
        telling = (name for name in handler if name in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE"))
        if is_bare_except or next(telling, "") == "CHECK_EXC_MATCH":
            return True
        # It is a `with` or a `finally`, which raises the error again. So go on from there.
        table = [other for other in table if other is not entry]
        offset = entry.target
    return False


def is_raising(code: CodeType, offset: int) -> bool:
    """Whether the instruction at this offset is that of a `raise` or a failed `assert`."""
    return any(op.offset == offset and op.opname == "RAISE_VARARGS" for op in own_instructions(code))


def is_in_while_loop(frame: FrameType) -> bool:
    """Whether the running instruction is inside a loop that is no `for` loop."""
    ops = own_instructions(frame.f_code)
    for jump in ops:
        if "JUMP" in jump.opname and jump.argval <= frame.f_lasti <= jump.offset:  # It jumps back over the instruction.
            target = next(op for op in ops if op.offset >= jump.argval)
            if target.opname != "FOR_ITER":
                return True
    return False


def container_searched(frame: FrameType) -> dict[Any, Any] | set[Any] | frozenset[Any] | None:
    """If the frame is running `x in container`, return that dict or set. Otherwise, return None.

    The container is found only if it is written as a constant, or as a name with any attributes.
    """
    (running, *before), _ = _split_at_running(frame)
    if running.opname != "CONTAINS_OP":
        return None
    attributes = [op.argval for op in takewhile(lambda op: op.opname == "LOAD_ATTR", before)]
    load = before[len(attributes)]
    if load.opname == "LOAD_CONST":
        found = load.argval
    elif load.opname.startswith("LOAD_"):
        name = _variables_of(load)[-1] if load.opname.startswith("LOAD_FAST") else load.argval
        found = (frame.f_globals | dict(frame.f_locals)).get(name)
    else:
        return None
    for attribute in reversed(attributes):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found if isinstance(found, (dict, set, frozenset)) else None


def _split_at_running(frame: FrameType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """Return the instructions from the running one backwards, and those after it."""
    ops = own_instructions(frame.f_code)
    count = sum(op.offset <= frame.f_lasti for op in ops)
    return ops[:count][::-1], ops[count:]
