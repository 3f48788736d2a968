"""Writing the stages of each compilation as text files, in a new folder under the one that `SHARDWISE_DUMP` names."""

import itertools
import os
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shardwise.compiler.spmd.program import Loop, Program
from shardwise.frontend.guards.signature import guard_text
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.graph import Graph
from shardwise.stages import is_rank_0


def is_dumping() -> bool:
    """Whether this process writes dumps."""
    return bool(os.environ.get("SHARDWISE_DUMP")) and is_rank_0()


class Dump:
    """Writes the stages of one compilation to numbered files. One that has no name writes nothing."""

    def __init__(self, name: str | None = None) -> None:
        self._root = Path(os.environ["SHARDWISE_DUMP"]).expanduser() if name and is_dumping() else None
        self._name = re.sub(r"\W", "", name or "")[:64]
        self._folder: Path | None = None
        self._stage_numbers = itertools.count(1)
        self._pass_numbers = itertools.count(1)

    def write(self, stage: str, text: Callable[[], str]) -> None:
        """Write one of the main stages. `text` is called only if there is a dump."""
        self._write(f"{next(self._stage_numbers):02}-{stage}.txt", text)

    def write_pass(self, name: str, text: Callable[[], str]) -> None:
        """Write the result of one pass of `pipeline.py`."""
        self._write(f"passes/{next(self._pass_numbers):02}-{name}.txt", text)

    def _write(self, name: str, text: Callable[[], str]) -> None:
        if self._root is None:
            return
        try:
            self._folder = self._folder or _new_folder(self._root, self._name)
            path = self._folder / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(text() + "\n", "utf-8", "backslashreplace")
        except OSError as error:  # Raising would leave the other ranks waiting.
            warnings.warn(f"nothing more is dumped: {error}. Set SHARDWISE_DUMP to a writable folder.", stacklevel=1)
            self._root = None


def _new_folder(root: Path, name: str) -> Path:
    """Create the next numbered folder in `root`. Other processes may be doing the same."""
    root.mkdir(parents=True, exist_ok=True)
    number = len(os.listdir(root))
    while True:
        number += 1
        folder = root / f"{number:03}-{name}"
        with suppress(FileExistsError):
            folder.mkdir()
            return folder


def guards_text(trace: Trace) -> str:
    """List what a call must match to use this trace, one guard to a line."""
    persistent, passed = trace.key or (None, ())
    lines = [f"{name}: {guard_text(value)}" for name, value in [*passed, *(persistent.guards if persistent else ())]]
    observed = trace.captured.guards.names() if trace.captured.guards else []
    return "\n".join([*lines, *(f"{name}: as the trace read it" for name in observed)])


def graph_text(graph: Graph, names: Sequence[str] = ()) -> str:
    """Print a graph with its inputs' names and each node's source line as comments."""
    inputs = [*names, *[""] * (len(graph.inputs) - len(names) + len(graph.constants))]
    notes = [*inputs, *(os.path.basename(node.source) for node in graph.nodes)]
    lines = itertools.zip_longest(str(graph).split("\n"), notes)
    return "\n".join(f"{line}  # {note}" if note else line for line, note in lines)


def program_text(program: Program, names: Sequence[str] = ()) -> str:
    """Print a program's main graph, then the bodies of its loops, then its update kernels."""
    updates = [
        f"update, with {update.operands} of the inputs followed by the outputs:\n{update.kernel}"
        for update in program.updates
    ]
    loops = [node.op for own in (program, *program.bodies()) for node in own.graph.nodes if isinstance(node.op, Loop)]
    bodies = {f"{loop}, one pass:": graph_text(loop.body.graph) for loop in loops}
    return "\n\n".join([graph_text(program.graph, names), *map("\n".join, bodies.items()), *updates])
