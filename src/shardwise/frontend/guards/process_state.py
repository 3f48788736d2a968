"""Guards on the settings of the whole process that a step reads: `os.environ`, loggers' levels and torch's flags.

Such a setting is read through a function, and not by name. So that function is watched, and the guard calls it again.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

from shardwise._torch.tracing import FLAG_READERS
from shardwise.frontend.guards.observer import Observer, Watch
from shardwise.source import is_user_file


class ProcessStateReads:
    """Calls `add_guard` for each setting that the observed code reads, with its name and a function that reads it."""

    def __init__(self, observer: Observer, add_guard: Callable[[str, Callable[[], object]], None]) -> None:
        self._add_guard = add_guard
        self._seen: dict[tuple[int, object], object] = {}  # The values keep alive what the keys have the ids of.
        observer.watch(type(os.environ).__getitem__.__code__, Watch(self._on_variable))
        observer.watch(type(os.environ).__iter__.__code__, Watch(self._on_all_variables))
        observer.watch(logging.Logger.isEnabledFor.__code__, Watch(self._on_log_level))
        for reader in FLAG_READERS:
            observer.watch(reader.__code__, Watch(partial(self._on_flag, reader)))

    def guard_getter(self, name: str, getter: Callable[[], object]) -> None:
        """Guard a getter of torch's that is written in C, and that the step is calling."""
        if self._is_new(getter):
            with suppress(TypeError):  # It takes arguments. The results of those follow from the signature.
                self._add_guard(name, getter)

    def _on_variable(self, frame: FrameType) -> None:
        environment, key = frame.f_locals["self"], frame.f_locals["key"]
        if isinstance(key, (str, bytes)) and self._is_new(environment, key):
            entries = vars(environment).get("_data")  # Many times quicker than the public way.
            read = partial(entries.get, environment.encodekey(key)) if entries else partial(environment.get, key)
            self._add_guard(f"os.environ[{key!r}]", read)

    def _on_all_variables(self, frame: FrameType) -> None:
        environment = frame.f_locals["self"]
        if self._is_new(environment):
            self._add_guard("os.environ", environment.__len__)

    def _on_flag(self, reader: Callable[..., object], frame: FrameType) -> None:
        if frame.f_back is not None and is_user_file(frame.f_back.f_code.co_filename):
            code = frame.f_code
            arguments = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            self._add_guard("a flag of torch.backends", partial(reader, *arguments))

    def _on_log_level(self, frame: FrameType) -> None:
        logger, level = frame.f_locals["self"], frame.f_locals["level"]
        caller = frame.f_back
        while caller is not None and caller.f_code.co_filename == logging.__file__:
            caller = caller.f_back
        if caller is not None and is_user_file(caller.f_code.co_filename) and self._is_new(logger, level):
            self._add_guard(f"the level of the logger {logger.name}", partial(logger.isEnabledFor, level))

    def _is_new(self, holder: object, key: object = None) -> bool:
        is_new = (id(holder), key) not in self._seen
        self._seen[id(holder), key] = holder
        return is_new
