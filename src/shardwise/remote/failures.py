"""Errors as values, which pass unchanged through everything that depends on them."""

from collections.abc import Iterable

from shardwise.comm.remote_error import RemoteError
from shardwise.errors import RankError


class Inherited(Exception):
    """Ends a task because of an error that is already on record."""

    def __init__(self, error: RemoteError) -> None:
        self.error = error


def recorded(error: BaseException, rank: int) -> RemoteError:
    if isinstance(error, Inherited):
        return error.error
    if not isinstance(error, Exception):  # Raised as it is, SystemExit would silently end the driver.
        cause, error = error, RankError(f"the call on worker {rank} ended with {error!r}")
        error.__cause__ = cause
    try:
        return RemoteError(error, rank)
    except Exception:
        return RemoteError(RuntimeError(f"a {type(error).__name__} was raised whose own __str__ fails"), rank)


def root_cause(errors: Iterable[RemoteError]) -> RemoteError:
    """A `RankError` may only say that a peer failed, so any other error comes first."""
    return min(errors, key=lambda error: error.summary.startswith(f"{RankError.__name__}:"))
