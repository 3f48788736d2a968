"""Putting our methods just before a library's class, behind those of every subclass."""

from functools import cache


@cache
def with_mixin(base: type, mixin: type) -> type:
    """A subclass that passes for `base`."""
    if issubclass(base, mixin):
        return base
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "__doc__": base.__doc__})
