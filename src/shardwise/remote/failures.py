"""A call's error is stored as its value, and passes unchanged to every call and backward pass that depends on it."""

from collections.abc import Iterable

from shardwise.comm.remote_error import RemoteError
from shardwise.errors import RankError


class InheritedError(Exception):
    """Ends a task because something that it depends on has failed. `error` is the record of that first failure."""

    def __init__(self, error: RemoteError) -> None:
        self.error = error


def record_error(error: BaseException, rank: int) -> RemoteError:
    """Return a record of a task's exception that can be sent to other processes."""
    if isinstance(error, InheritedError):
        return error.error
    if not isinstance(error, Exception):  # Raised as it is, SystemExit would silently end the driver.
        cause, error = error, RankError(f"the call on worker {rank} ended with {error!r}")
        error.__cause__ = cause
    try:
        return RemoteError(error, rank)
    except Exception:
        return RemoteError(RuntimeError(f"a {type(error).__name__} was raised whose own __str__ fails"), rank)


def root_cause(errors: Iterable[RemoteError]) -> RemoteError:
    """Return the first error, preferring any that is not a `RankError`, which may only say that a peer failed."""
    return min(errors, key=lambda error: error.summary.startswith(f"{RankError.__name__}:"))
