"""Replacing one of torch's functions for the length of a `with` block."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a class or module, and put the old one back afterwards.

    It fails if the attribute does not exist, so that a release of torch that renames it cannot go unnoticed.
    """
    getattr(owner, name)
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:  # It was inherited.
            delattr(owner, name)


@contextmanager
def replaced_entries(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """Set some entries of a dict, and put the old ones back afterwards."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            del table[key]
        table.update(before)
