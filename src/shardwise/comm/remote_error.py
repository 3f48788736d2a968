"""Carrying an exception, with its traceback, to another process."""

import pickle
import time
import traceback
from contextlib import suppress

from shardwise.comm.pickling import dumps


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from another rank. It holds the traceback from there."""


class RemoteError:
    """A record of an exception that can always be pickled, even if the exception itself cannot."""

    def __init__(self, error: BaseException, rank: int) -> None:
        self.rank = rank
        self.time = time.monotonic()
        self.message = str(error)
        self.summary = f"{type(error).__name__}: {error}"
        self._traceback = "".join(traceback.format_exception(error))
        self._pickles: list[bytes] = []  # Of the exception and of its class, as far as each can be pickled.
        for candidate in (error, type(error)):
            with suppress(Exception):
                self._pickles.append(dumps(candidate))

    def rebuild(self) -> BaseException:
        """Return an exception to raise in this process, with the original's traceback as its cause."""
        error = self._same_type_and_message()
        error.__cause__ = RemoteTraceback(f"on rank {self.rank}:\n{self._traceback}")
        return error

    def _same_type_and_message(self) -> BaseException:
        """Return the original if it survived pickling, else a bare instance of its class, else a `RuntimeError`."""
        for candidate in self._pickles:
            with suppress(Exception):
                error = pickle.loads(candidate)
                if isinstance(error, type):  # Its constructor or its contents do not survive pickling.
                    kind: type[BaseException] = error
                    error = kind.__new__(kind)
                    error.args = (self.message,)
                elif str(error) != self.message and " at 0x" not in self.message:
                    continue  # Unpickling has changed the message, and not merely an address in it.
                str(error)  # Raises if `__str__` needs an attribute that is missing.
                return error
        return RuntimeError(self.summary)
