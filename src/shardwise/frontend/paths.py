"""Which way the next call of a step will branch, judging by the earlier ones. All ranks have the same history."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from shardwise.errors import TraceError
from shardwise.frontend.scalars.branch_hints import BranchHints, Known, Path, WrongGuess
from shardwise.frontend.scalars.program import UNKNOWN
from shardwise.frontend.trace.captured import Captured
from shardwise.source import refusal

MOST_PATHS, MOST_GUESSES = 64, 32
_LONGEST_PATTERN = 16
_LATELY, _TOO_MANY_NEW = 32, 30


class Paths:
    def __init__(self) -> None:
        self.likely: list[Path] = []  # The likeliest first.
        self._numbers: dict[Path, int] = {}  # The latest used last.
        self._taken = deque[int](maxlen=8 * _LONGEST_PATTERN)
        self._were_new, self._were_wrong = deque[bool](maxlen=_LATELY), deque[bool](maxlen=_LATELY)
        self._seen = set[int]()
        self._count = 0

    @property
    def was_wrong(self) -> bool:
        return any(self._were_wrong)

    def was_taken(self, path: Path) -> bool:
        return self._numbers.get(path) in self._seen

    def fits(self, captured: Captured, numbers: list[Any], known: Known) -> bool:
        """Whether tracing this call anew would take that trace's path."""
        path = captured.arithmetic.path
        if not known and (not path or [path] == self.likely[:1]):
            return True
        if (outcomes := captured.arithmetic.outcomes(numbers, known)) is None:
            return False
        guide = BranchHints(known, self.likely)
        for place, decision in enumerate(path):
            if outcomes[place] is UNKNOWN:
                expected = guide.expected(path[:place], decision.line)
                if expected != decision if expected else place not in captured.ordinary:
                    return False
        return True

    def note_guess(self, path: Path) -> None:
        """Once the ranks have agreed to try it."""
        if path and path not in self._numbers:
            self._numbers[path], self._count = self._count, self._count + 1
            self.likely.append(path)

    def refusal_after(self, wrong: WrongGuess, guesses: int) -> TraceError | None:
        """The error, if it is time to give up. `guesses` have been wrong in this call."""
        if guesses >= MOST_GUESSES:
            how = f"{guesses} guesses in one call were wrong"
        elif sum(self._were_new) >= _TOO_MANY_NEW:
            how = f"{_TOO_MANY_NEW} of its last {_LATELY} calls took a new one"
        else:
            return None
        reason = (
            f"its paths multiply without end: {how}, and each needs a trace. A tensor's value decides a branch, a "
            "loop or a size here. Use torch.where or a mask, or do this part outside."
        )
        return TraceError(refusal(reason, [wrong.line]))

    def note_taken(self, path: Path, was_wrong: bool) -> None:
        self._numbers[path] = number = self._numbers.pop(path)
        self._were_new.append(number not in self._seen)
        self._were_wrong.append(was_wrong)
        self._seen.add(number)
        self._taken.append(number)
        if len(self._numbers) > 1:
            while len(self._numbers) > MOST_PATHS:
                self._seen.discard(self._numbers.pop(next(iter(self._numbers))))
            expected, counts = _next_in(list(self._taken)), Counter(self._taken)
            ranked = sorted(self._numbers.items(), key=lambda entry: (entry[1] == expected, counts[entry[1]]))
            self.likely = [path for path, _ in reversed(ranked)]


def _next_in(taken: Sequence[int]) -> int | None:
    """By the period that has held for longest, if that is long enough not to be chance."""
    best, longest = None, 0
    for period in range(1, min(_LONGEST_PATTERN, len(taken) // 2) + 1):
        held = 0
        while held + period < len(taken) and taken[-1 - held] == taken[-1 - held - period]:
            held += 1
        if held >= max(period, 3) and held > longest:
            best, longest = taken[-period], held
    return best
