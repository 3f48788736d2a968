"""Packages whose graphs are interpreted, for tests of everything around the native code, which is slow to compile."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from plans import FREE_LINKS

import shardwise as sw
from shardwise._torch.aot import Library
from shardwise.backends.eager import interpreter
from shardwise.io.package import native

_graphs = {}


def _compiled(graph, any_length):
    _graphs[graph.fingerprint] = graph
    return Library(graph.fingerprint.encode(), b'{"nodes": []}')


@contextmanager
def interpreted():
    """Gives a path. What is exported in here can be loaded in here, in this process only."""
    with (
        mock.patch.object(native, "compiled", _compiled),
        mock.patch.object(native, "runner", lambda library, *_: interpreter(_graphs[library.binary.decode()])),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Path(folder, "step.swpkg")


def program_for(function, *calls, **options):
    """Exports for these calls, on this job's ranks, and loads the result."""
    with interpreted() as path:
        sw.compile(function, hardware=FREE_LINKS, **options).export_many(path, calls)
        return sw.load_program(path)
