"""Names in `torch.profiler` traces, at almost no cost while none is being taken."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_NOTHING = nullcontext()
_is_on = torch._C._autograd._profiler_enabled


def named(*words: str) -> AbstractContextManager[Any]:
    """Return a context that shows in the profile as "shardwise:" followed by these words."""
    return torch.profiler.record_function(" ".join(["shardwise:", *words])) if _is_on() else _NOTHING
