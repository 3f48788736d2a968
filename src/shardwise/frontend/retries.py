"""What to try next when a trace fails. `cache.py` has the loop that asks."""

from collections.abc import Callable, Hashable

from shardwise.frontend.trace.capture import Attempt
from shardwise.frontend.trace.captured import Captured
from shardwise.frontend.trace.tracer import TraceOptions


class TraceAgain(Exception):
    """The attempt gave no trace to keep, and `Retries.options` has changed for the next one."""


class Retries:
    """The options of the next attempt to trace one signature, and what the earlier attempts gave."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self._first_options = options
        # If some variables have been given up: which ones, and the error that they caused.
        self.fixed: tuple[str, Exception] | None = None
        self._hidden: Attempt | None = None  # The attempt that hid the tracing, while one that reports it is made.
        self._keys_tried: list[Hashable] = []

    def accept(self, attempt: Attempt) -> tuple[Captured, TraceOptions]:
        """Return the trace to keep and its options, or raise `TraceAgain`, or raise the reason why there is none."""
        if attempt.runs_own_backward:
            self.options = self.options._replace(with_backward=False)
            raise TraceAgain
        if self._hidden is not None:
            if attempt.captured is None:  # Telling the library did not help.
                attempt = self._hidden
        elif attempt.hid_tracing_from_library and (attempt.captured is None or _needs_an_int(attempt.captured)):
            # A library that knows of tracing avoids reading values, but it also gives up its fast paths.
            self._hidden = attempt
            self.options = self.options._replace(report_is_compiling=True)
            raise TraceAgain
        return attempt.result(), attempt.options

    def fix_variables(self, error: Exception, key: Hashable, key_with: Callable[[TraceOptions], Hashable]) -> bool:
        """After the signature with `key` failed, choose options with fewer variables. False if none are left to try."""
        first = self._first_options
        first_error = self.fixed[1] if self.fixed else error
        self._keys_tried.append(key)
        for sizes, ints in ((first.variable_sizes, False), (False, first.variable_ints), (False, False)):
            options = first._replace(variable_sizes=sizes, variable_ints=ints)
            if key_with(options) not in self._keys_tried:
                self.options = options
                self._hidden = None
                what = "int arguments" if sizes == first.variable_sizes else "sizes"
                self.fixed = what, first_error
                return True
        return False


def _needs_an_int(captured: Captured) -> bool:
    """Whether the step reads an int from a tensor. Each value of it would take a trace of its own."""
    return any(type(outcome) is not bool for _, outcome in captured.scalar_program.path)
