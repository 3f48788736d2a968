"""`sw.opaque`: marking objects that neither a signature nor a trace's guards look into."""

import weakref
from typing import TypeVar

T = TypeVar("T")

# By id. The value is None, or the object itself if it cannot be held weakly, so that its id is never reused.
_opaque: dict[int, object] = {}
is_opaque_id = _opaque.__contains__  # Takes `id(obj)`. Each walk asks this of each object, so it is no Python function.


def opaque(obj: T) -> T:
    """Return `obj`, and promise that no step depends on what is inside it: a logger, a trainer or a data set.

    Changes in it then never cause a trace. A step may still pass it, or one of its methods, to `sw.callback`.
    """
    if id(obj) not in _opaque and not isinstance(obj, (type(None), int, float, complex, str, bytes)):
        try:
            weakref.finalize(obj, _opaque.pop, id(obj), None)
            _opaque[id(obj)] = None
        except TypeError:
            _opaque[id(obj)] = obj
    return obj
