"""What a piece of code names, as far as its bytecode tells."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

Path = tuple[str, ...]  # Attributes, each taken of the one before. What the last gives may be used in any way.

_ON_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")
_ON_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LOADS_NO_VARIABLE = ("LOAD_CONST", "LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_READS_LOCALS = frozenset(("locals", "vars", "eval", "exec", "f_locals"))
_ASSIGNS = tuple(f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "GLOBAL", "DEREF"))
_ASSIGNS_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


class Import(NamedTuple):
    module: str
    level: int
    paths: list[Path]  # From the module for `from` imports, and otherwise from the top package.
    is_from: bool


class Uses(NamedTuple):
    """Of a function and the functions in it."""

    globals: dict[str, list[Path]]
    variables: dict[str, list[Path]]
    imports: list[Import]
    assigned: frozenset[str]  # Attributes, globals and cells.
    assigns_items: bool


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for each in _with_nested(code) for op in dis.get_instructions(each) if op.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    ops = _instructions(code)
    found_globals: dict[str, list[Path]] = {}
    variables: dict[str, list[Path]] = {}
    for index, op in enumerate(ops):
        if op.opname in _ON_GLOBAL:
            paths = found_globals.setdefault(op.argval, [])
            paths += [_path_at(ops, index + 1)] if op.opname.startswith("LOAD") else []
        elif op.opname.startswith(_LOADS_VARIABLE):
            *others, last = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            variables.setdefault(last, []).append(_path_at(ops, index + 1))
            for name in others if op.opname.startswith("LOAD") else ():
                variables.setdefault(name, []).append(())
    if code.co_argcount and any("__class__" in each.co_freevars for each in _with_nested(code)):
        variables.setdefault(code.co_varnames[0], []).append(())  # super() takes self unseen.
    imports = [_import_at(ops, index, variables) for index, op in enumerate(ops) if op.opname == "IMPORT_NAME"]
    assigned = frozenset(op.argval for op in ops if op.opname in _ASSIGNS)
    return Uses(found_globals, variables, imports, assigned, any(op.opname in _ASSIGNS_ITEM for op in ops))


def _path_at(ops: list[dis.Instruction], index: int) -> Path:
    path = []
    for op in ops[index : index + 16]:
        if op.opname not in _ON_ATTRIBUTE:
            break
        path.append(op.argval)
    return tuple(path)


def _import_at(ops: list[dis.Instruction], index: int, variables: dict[str, list[Path]]) -> Import:
    level, names = ops[index - 2].argval, ops[index - 1].argval
    paths: list[Path] = []
    taken: Path = ()
    remaining = len(names or "1")
    for op in ops[index + 1 :]:
        if op.opname == "IMPORT_FROM":
            taken += (op.argval,)
        elif op.opname.startswith("STORE_"):
            variable = op.argval[0] if isinstance(op.argval, tuple) else op.argval
            paths += [taken + path for path in variables.get(variable, [()])]
            taken, remaining = (), remaining - 1
        if not remaining:
            break
    return Import(ops[index].argval, level, paths, bool(names))


def names_in(code: CodeType) -> set[str]:
    """Every name by which this code may have been called, or may take an attribute."""
    texts = (text for constant in code.co_consts for text in (constant if type(constant) is tuple else (constant,)))
    return {code.co_name, *code.co_names, *code.co_freevars, *(text for text in texts if type(text) is str)}


def globals_in(code: CodeType) -> tuple[str, ...]:
    return tuple(uses_of(code).globals)


@lru_cache(maxsize=4096)
def assigns_outside(code: CodeType) -> bool:
    """Whether code may assign to a global, or to a variable of the function around it."""
    writes = (op for op in _instructions(code) if op.opname.startswith(("STORE_", "DELETE_")))
    return any(op.opname.endswith("_GLOBAL") or op.argval in code.co_freevars for op in writes)


@lru_cache(maxsize=4096)
def attributes_read(code: CodeType, variable: str, kind: type) -> tuple[str, ...] | None:
    """All attributes that code uses of the `kind` object in `variable`, also through the object's methods.

    None if the object goes anywhere else, as into a call, where anything could be read of it.
    """
    if hasattr(kind, "__getattr__"):
        return None
    names: dict[str, None] = {}
    waiting = [(code, variable)]
    for current, name in waiting:
        uses = uses_of(current)
        paths = uses.variables.get(name, []) + uses.globals.get(name, [])
        if () in paths or "__class__" in current.co_freevars:
            return None
        for attribute in (attribute for attribute, *_ in paths if attribute not in names):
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
    """The constants by which code indexes `variable`, as in `batch["x"]`. None if it uses it in any other way."""
    codes = list(_with_nested(code))
    if any(not _READS_LOCALS.isdisjoint(each.co_names) or "__class__" in each.co_freevars for each in codes):
        return None
    ops, keys = _instructions(code), []
    for index, op in enumerate(ops):
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        if "LOAD" not in op.opname or op.opname.startswith(_LOADS_NO_VARIABLE) or variable not in names:
            continue
        constant, subscript = [*ops[index + 1 : index + 3], op, op][:2]
        is_subscript = subscript.opname == "BINARY_SUBSCR" or (subscript.opname, subscript.argrepr) == (
            "BINARY_OP",
            "[]",
        )
        if variable in names[:-1] or constant.opname != "LOAD_CONST" or not is_subscript:
            return None
        keys.append(constant.argval)
    return tuple(keys)


@lru_cache(maxsize=256)
def own_instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def _around(frame: FrameType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """The instructions up to the running one, which comes first, and those after it."""
    ops = own_instructions(frame.f_code)
    count = sum(op.offset <= frame.f_lasti for op in ops)
    return ops[:count][::-1], ops[count:]


def is_printing(frame: FrameType) -> bool:
    """Whether the running instruction is part of a statement that calls `print`."""
    statement = takewhile(lambda op: not op.opname.startswith(("POP_TOP", "STORE_", "RETURN_")), _around(frame)[0])
    return any(op.opname == "LOAD_GLOBAL" and op.argval == "print" for op in statement)


@lru_cache(maxsize=4096)
def called_globals(code: CodeType) -> dict[int, str]:
    """By offset, the names that are loaded only to be called, and not to be passed on, as in `dtype=float`."""
    ops, found = own_instructions(code), {}
    for place, op in enumerate(ops):
        if op.opname == "LOAD_GLOBAL" and _is_called(ops, place):
            found[op.offset] = op.argval
    return found


def is_looped_over(frame: FrameType) -> bool:
    """Whether the result of the frame's running call goes straight to a `for`."""
    following = (op.opname for op in _around(frame)[1] if op.opname != "CALL")  # In 3.11, PRECALL may make the call.
    return next(following, None) == "GET_ITER"


def _is_called(ops: list[dis.Instruction], place: int) -> bool:
    if sys.version_info >= (3, 11):  # The argument's lowest bit says that a call follows.
        return bool((ops[place].arg or 0) & 1) and ops[place + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD")
    above = 0
    for op in ops[place + 1 :]:
        if (op.opname, op.arg) in (("CALL_FUNCTION", above), ("CALL_FUNCTION_KW", above - 1)):
            return True
        if (above := above + dis.stack_effect(op.opcode, op.arg, jump=False)) <= 0:
            break
    return False


def is_in_try(frame: FrameType) -> bool:
    """Whether an `except` clause of the frame's code could catch an error of its running instruction."""
    return bool(getattr(frame.f_code, "co_exceptiontable", True)) and _is_in_try(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=16384)
def _is_in_try(code: CodeType, offset: int) -> bool:
    if sys.version_info < (3, 11):  # There is no table of handlers, so any clause counts.
        return any(op.opname == "POP_EXCEPT" for op in own_instructions(code))
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((entry for entry in table if entry.start <= offset < entry.end), None):
        handler = [op.opname for op in own_instructions(code) if op.offset >= entry.target]
        ends = (name for name in handler if name in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE"))
        if handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or next(ends, "") == "CHECK_EXC_MATCH":
            return True
        table, offset = [other for other in table if other is not entry], entry.target  # A `with` or a `finally`.
    return False


def is_raising(code: CodeType, offset: int) -> bool:
    return any(op.offset == offset and op.opname == "RAISE_VARARGS" for op in own_instructions(code))


def is_in_while_loop(frame: FrameType) -> bool:
    ops = own_instructions(frame.f_code)
    jumps = (op for op in ops if "JUMP" in op.opname and op.argval <= frame.f_lasti <= op.offset)
    return any(next(op for op in ops if op.offset >= jump.argval).opname != "FOR_ITER" for jump in jumps)


def container_searched(frame: FrameType) -> Any:
    """If the frame is at an `in`, its right side, provided that this is a constant or a name with attributes."""
    running, *before = _around(frame)[0]
    attributes = [op.argval for op in takewhile(lambda op: op.opname == "LOAD_ATTR", before)]
    if running.opname != "CONTAINS_OP" or not (load := before[len(attributes)]).opname.startswith("LOAD_"):
        return None
    name = load.argval[-1] if load.opname.startswith("LOAD_FAST") and type(load.argval) is tuple else load.argval
    found = name if load.opname == "LOAD_CONST" else (frame.f_globals | dict(frame.f_locals)).get(name)
    for attribute in reversed(attributes):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found if isinstance(found, (dict, set, frozenset)) else None
