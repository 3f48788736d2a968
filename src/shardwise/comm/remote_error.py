"""Carrying an exception, with its traceback, to another process."""

import pickle
import time
import traceback
from contextlib import suppress

from shardwise.comm.pickling import dumps


class RemoteTraceback(Exception):
    """The cause of an exception that was first raised on another rank: its traceback there."""


class RemoteError:
    """A picklable record of an exception, whatever the exception holds."""

    def __init__(self, error: BaseException, rank: int) -> None:
        self.rank = rank
        self.time = time.monotonic()
        self.message = str(error)
        self.summary = f"{type(error).__name__}: {error}"
        self._traceback = "".join(traceback.format_exception(error))
        self._forms: list[bytes] = []
        for form in (error, type(error)):
            with suppress(Exception):
                self._forms.append(dumps(form))

    def rebuild(self) -> BaseException:
        error = self._same_type_and_message()
        error.__cause__ = RemoteTraceback(f"on rank {self.rank}:\n{self._traceback}")
        return error

    def _same_type_and_message(self) -> BaseException:
        for form in self._forms:
            with suppress(Exception):
                error = pickle.loads(form)
                if isinstance(error, type):  # Its constructor or its contents do not survive pickling.
                    kind: type[BaseException] = error
                    error = kind.__new__(kind)
                    error.args = (self.message,)
                elif str(error) != self.message and " at 0x" not in self.message:
                    continue
                str(error)
                return error
        return RuntimeError(self.summary)
