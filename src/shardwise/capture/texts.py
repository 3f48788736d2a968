"""Text made from a step's values. It is printed at every call, or goes into an error, or is refused."""

import builtins
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from shardwise._torch.tracing import outside_tracing
from shardwise.capture.arithmetic import UNKNOWN
from shardwise.capture.bytecode import statement_of
from shardwise.capture.live import Live
from shardwise.capture.namespaces import is_own_file
from shardwise.capture.results import holds_traced
from shardwise.capture.values import Values
from shardwise.graph.recorder import Untraceable
from shardwise.source import calling_frame

_MOST_IN_AN_ERROR = 256
_SHOWING = ("logging", "pprint", "warnings", "string", "json", "tqdm")
_GAP = re.compile("\0(\\d+)\0")
_REFUSAL = (
    "it makes text from a value, which would happen only while it is traced. Pass the function and the value to "
    'sw.callback, as in sw.callback(logger.info, "loss %.3f", loss), or print it.'
)


class Texts:
    """`defer` notes a call for after each run. `has_decided` says whether the step has branched on a tensor so far."""

    def __init__(self, values: Values, defer: Callable[..., None], has_decided: Callable[[], bool]) -> None:
        self._values, self._defer, self._has_decided = values, defer, has_decided
        self._gaps: dict[int, tuple[Callable[[Any], str], Any]] = {}  # In the arguments of a coming `print`.
        self._printed: set[int] = set()
        self.refusal: Untraceable | None = None  # Kept, since logging swallows errors.
        self.lacks_values = False  # For the message of an error.

    def of(self, value: Any, show: Callable[[Any], str]) -> str:
        frame = calling_frame()
        statement, package = statement_of(frame), frame.f_globals.get("__name__", "").partition(".")[0]
        is_shown = is_own_file(frame.f_code.co_filename) or package in _SHOWING
        if statement == "print":
            self._gaps[len(self._gaps)] = show, value if type(value) is Live else value.detach().clone()
            return f"\0{len(self._gaps) - 1}\0"
        if statement == "raise":
            return self._for_an_error(value, show)
        if type(value) is Live and not value.is_late and (type(value.traced) is int or not is_shown):
            return show(value.fixed() if type(value.traced) is int else value.traced)  # An int's may be part of a name.
        if is_shown:
            self.refusal = Untraceable(_REFUSAL)
            raise self.refusal
        return "<not known until the step runs>"  # Libraries make the messages of their checks beforehand.

    @contextmanager
    def printing_later(self) -> Iterator[None]:
        plain, thread = builtins.print, threading.get_ident()

        def later(*args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != thread:
                return plain(*args, **kwargs)
            gaps = {int(gap) for arg in args if type(arg) is str for gap in _GAP.findall(arg)}
            if gaps or holds_traced(args) or (self._has_decided() and is_own_file(sys._getframe(1).f_code.co_filename)):
                self._printed |= gaps
                return self._defer(_print, ({gap: self._gaps[gap] for gap in gaps}, *args), kwargs, "print")
            return plain(*args, **kwargs)

        with mock.patch.object(builtins, "print", later):
            yield
        if self.refusal is not None or self._printed != self._gaps.keys():
            raise self.refusal or Untraceable(_REFUSAL)

    def _for_an_error(self, value: Any, show: Callable[[Any], str]) -> str:
        if type(value) is not Live and (value.numel() > _MOST_IN_AN_ERROR or value.is_complex()):
            return f"<a tensor of shape {list(value.shape)}>"
        numbers = list(map(self._values.true_value, [value] if type(value) is Live else self._values.read(value)))
        if UNKNOWN in numbers:
            self.lacks_values = True
            return "<not known until the step runs>"
        if type(value) is Live:
            return show(numbers[0])
        dtype, shape = value.dtype, list(map(int, value.shape))
        with outside_tracing():
            return show(torch.tensor(numbers, dtype=dtype, device="cpu").reshape(shape))


def _print(gaps: dict[int, tuple[Callable[[Any], str], Any]], /, *args: Any, **kwargs: Any) -> None:
    def filled(gap: re.Match[str]) -> str:
        show, value = gaps[int(gap[1])]
        return show(value)

    print(*(_GAP.sub(filled, arg) if type(arg) is str else arg for arg in args), **kwargs)
