"""Tracks the outcomes of backward passes. An optimizer must not step after one that left only part of the gradients."""

from functools import partial

from shardwise.remote.futures import Future, join_futures


class PassOutcomes:
    """The backward passes that are still running, and those that failed without the user having seen the error."""

    def __init__(self) -> None:
        self.last = -1  # The number of the latest pass.
        self._unresolved: dict[int, Future] = {}  # By pass: the future of its error's text, or of None.

    def watch(self, number: int, future: Future) -> None:
        """Start tracking a pass. Call this with the pass's future, before anything can complete that."""
        self.last = number
        self._unresolved[number] = Future("the end of a backward pass")
        future.on_error_seen = partial(self._unresolved.pop, number, None)

    def first_error_after(self, number: int) -> Future | None:
        """Return a future of the text of the first error in the passes after `number`, or of None if they succeed.

        If they have all succeeded already, return None in place of a future.
        """
        outcomes = [outcome for later, outcome in self._unresolved.copy().items() if later > number]
        if not outcomes:
            return None
        return join_futures(outcomes, Future("the end of backward"), lambda errors: next(filter(None, errors), None))

    def record_outcome(self, number: int, error: BaseException | None) -> None:
        """Record that the workers have finished a pass, or that it failed. Call this before completing its future."""
        if error is None:
            self._unresolved.pop(number).succeed(None)
        else:
            self._unresolved[number].succeed(f"{type(error).__name__}: {error}")
