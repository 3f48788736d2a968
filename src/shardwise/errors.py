"""The errors that shardwise raises."""


class Error(Exception):
    """Base of every shardwise error."""


class CaptureError(Error):
    """The function cannot be traced into one graph. No state has changed."""


class TraceError(CaptureError):
    """The call cannot be traced into one graph, but can run as Python. It then does, unless `fullgraph` is set."""


class PlanError(Error):
    """No plan meets the mesh, the pins and the memory budget."""


class MismatchError(Error):
    """A sharded run differs from the run on one device."""


class RankError(Error):
    """Another rank died, stalled or disagrees with this one."""


class FormatError(Error):
    """A saved file is damaged, or was written for something else."""
