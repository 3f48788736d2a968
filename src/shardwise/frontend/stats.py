"""What a compiled function has done so far."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """What `sw.stats` returns."""

    calls: int = 0
    traces: int = 0
    plans: int = 0
    """Searches that were run, or read from the cache."""
    programs: int = 0
    """Those made ready to run, on any back end. A module's forward and backward count as one."""
    reasons: list[str] = field(default_factory=list)
    """A line for each trace after the first."""
    eager: list[str] = field(default_factory=list)
    """A line for each function or module that runs as Python, with the reason and its source line."""
