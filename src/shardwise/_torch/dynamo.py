"""Keeping `torch.compile` away from our own code, and from the code that we trace."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def not_compiled(function: F) -> F:
    """Decorate a function so that `torch.compile` breaks its graph there, and leaves all that it calls alone."""
    return cast(F, torch._disable_dynamo(function))


def ignoring_torch_compile() -> AbstractContextManager[Any]:
    """Return a context in which whatever `torch.compile` has wrapped runs as the plain function."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
