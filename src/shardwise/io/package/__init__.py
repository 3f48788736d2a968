"""Ahead-of-time packages: a sharded program and its state in one file, which runs with no compiler or model code."""

from shardwise.io.package.explain import explain_package
from shardwise.io.package.file import is_package, read_weights
from shardwise.io.package.program import LoadedProgram, load_program
from shardwise.io.package.values import Record

__all__ = ["LoadedProgram", "Record", "explain_package", "is_package", "load_program", "read_weights"]
