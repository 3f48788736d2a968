"""Ahead-of-time packages: a sharded program and its state in one file, which runs with no compiler or model code.

A package cannot trace, so it holds a *variant* for every kind of call, in every form of the state, that it may meet.
`export.py` writes a package, with the variants that `explore.py` finds. `program.py` loads one, and `selection.py`
picks the variant for each call. `file.py` has the file's format.
"""

from shardwise.io.package.explain import explain_package
from shardwise.io.package.file import is_package, read_weights
from shardwise.io.package.program import LoadedProgram, load_program
from shardwise.io.package.values import Record

__all__ = ["LoadedProgram", "Record", "explain_package", "is_package", "load_program", "read_weights"]
