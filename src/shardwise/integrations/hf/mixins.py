"""Inserting our methods into a library's class, so that subclasses of it override ours as they would the library's."""

from functools import cache


@cache
def with_mixin(base: type, mixin: type) -> type:
    """Return a subclass of `base` with the methods of `mixin`, and with the name, module and docstring of `base`."""
    if issubclass(base, mixin):
        return base
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "__doc__": base.__doc__})
