"""Finds the line of the user's code that led to a call, and quotes such lines in messages."""

import importlib.util
import linecache
import os
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType


def _package_folder(name: str) -> str:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return os.path.dirname(spec.origin) + os.sep


SYMPY_FOLDERS = _package_folder("sympy"), _package_folder("mpmath")  # Torch reasons about symbolic sizes with these.
_SHARDWISE = os.path.dirname(__file__) + os.sep
_TORCH = _package_folder("torch")
_LIBRARIES = (_SHARDWISE, _TORCH, *SYMPY_FOLDERS, "<frozen ")
# Our own files, and those through which torch passes a call on to us.
_DISPATCH_FILES = (_SHARDWISE, _TORCH + "overrides.py", _TORCH + "_tensor.py", _TORCH + "utils/_device.py")
# The training step that the command line tool traces. It counts as the user's code.
_CLI_STEP_FILE = os.path.join(os.path.dirname(__file__), "cli", "language_model.py")
_CANNOT_CAPTURE = "cannot capture the step: "
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@cache
def is_user_file(filename: str) -> bool:
    """Whether a file is outside torch, shardwise and Python's own library."""
    if filename.startswith(_LIBRARIES) and filename != _CLI_STEP_FILE:
        return False
    return not filename.startswith(_STANDARD_LIBRARY) or "-packages" in filename


@cache
def is_standard_file(filename: str) -> bool:
    """Whether a file is part of Python's own library."""
    return filename.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in filename


def user_line() -> str:
    """Return `file:line` of the innermost frame of user code on the stack, or "" if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def calling_frame() -> FrameType:
    """Return the innermost frame that is neither ours nor part of torch's way of passing a call on to us."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_DISPATCH_FILES):
        if frame.f_code.co_filename == _CLI_STEP_FILE:
            break
        frame = frame.f_back
    return frame


def user_stacklevel() -> int:
    """Return the `stacklevel` with which a warning from the calling function points at the user's line."""
    names = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((level for level, name in enumerate(names, 1) if is_user_file(name)), 1)


def capture_error_message(reason: str, places: list[str]) -> str:
    """Build the message of a `CaptureError` from its reason, and the source text of each `file:line` in `places`."""
    return "\n".join([_CANNOT_CAPTURE + reason, *filter(None, map(quoted_line, places))])


def reason_in(message: str) -> str:
    """Return the reason and the places from a message that `capture_error_message` built, on one line."""
    return " ".join(message.removeprefix(_CANNOT_CAPTURE).split())


def quoted_line(place: str) -> str:
    """Return an indented line with a `file:line` and the source text there, or "" if `place` has no line number."""
    filename, _, number = place.rpartition(":")
    return f"  {place}: {linecache.getline(filename, int(number)).strip()}" if number.isdigit() else ""
