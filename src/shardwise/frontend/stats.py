"""Counts of what a compiled function has done so far."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """How often a compiled function was called, traced, planned and compiled, and why. `sw.stats` returns it."""

    calls: int = 0
    traces: int = 0
    plans: int = 0
    """How many searches for a sharding were run, or read from the cache."""
    programs: int = 0
    """How many programs were made ready to run, on any back end. A module's forward and backward count as one."""
    reasons: list[str] = field(default_factory=list)
    """A line for each trace after the first, which says what had changed."""
    eager: list[str] = field(default_factory=list)
    """A line for each function or module that runs as Python, with the reason and its source line."""
