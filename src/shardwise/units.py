"""Amounts of memory, as people write them."""

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(size: object) -> int | None:
    """Return the number of bytes in an int, or in text such as "8GiB" or "512 MB". None stays None."""
    if size is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*([kmgt]i?|)b?\s*", str(size), re.IGNORECASE)
    count = int(float(match[1]) * _UNITS[match[2].lower()]) if match else 0
    if count < 1:
        raise ValueError(f'{size!r} is not an amount of memory; write bytes, or text such as "8GiB" or "512MB"')
    return count


def format_bytes(count: float) -> str:
    """Write a number of bytes in the largest binary unit that fits, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
