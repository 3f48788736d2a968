"""Parses a symbolic size from its text. The text may come from a file, so it is never passed to `eval`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from shardwise.ir.layout.sizes import FUNCTIONS, Size, Symbol, applied

_LONGEST = 2000  # In characters. Longer text is refused.
_ANY_VALUE = 2**20  # Stands in for the traced and planned values of a symbol where those are not known.
_ARITHMETIC: dict[type, Callable[..., Any]] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_INFIX = {ast.FloorDiv: "//", ast.Div: "/", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<="}


def is_symbol_name(name: str) -> bool:
    """Whether this is a valid name for a `Symbol`."""
    return re.fullmatch(r"[rstn]\d{1,9}", name) is not None


def parse_size(text: str | int, symbols: Mapping[str, Symbol] | None = None) -> Any:
    """Parse what `str` gives for a size, and raise ValueError or KeyError for other text. A number is returned as such.

    `symbols` has the symbols by name. Without it, the result is good only for evaluating with `at`.
    """

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as number):
                return number
            case ast.Name(name) if is_symbol_name(name):
                return Size.of(Symbol(name, _ANY_VALUE, _ANY_VALUE) if symbols is None else symbols[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](read(left), read(right))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _INFIX:
                return applied(_INFIX[type(op)], read(left), read(right))
            case ast.BinOp(left, ast.Pow(), right):  # Of floats only: a power of ints could fill the memory.
                return applied("**", applied("float", read(left)), read(right))
            case ast.Call(ast.Name("float"), [ast.Constant(str() as number)], []):
                return float(number)
            case ast.Call(ast.Name(name), operands, []) if name in FUNCTIONS:
                return applied(name, *map(read, operands))
        raise ValueError(f"{text!r} is not a size")

    if not isinstance(text, str):
        return int(text)
    try:
        return read(ast.parse(text if len(text) <= _LONGEST else "", mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{text[:100]!r} is not a size") from None
