"""Rewriting the Python that Inductor generates around its kernels. What a pattern does not match stays as it is."""

import math
import re
from collections import defaultdict

import torch

_EXTERN_KERNEL = re.compile(r"\bextern_kernels\.(mm|bmm|addmm|convolution)\(")
_ALLOCATION = re.compile(r"= empty_strided_cpu(\((\([\d, ]*\)), \([\d, ]*\), torch\.(\w+)\))")
_SET_UP = re.compile(
    r"^(?:from torch\._inductor\S* import [\w ]+|(?:del )?async_compile\b.*|\w+ = torch\.ops\.inductor\b.*)$", re.M
)
_BUFFER = re.compile(r"\bbuf\d+\b")
_ALIAS = re.compile(r" +(buf\d+) = reinterpret_tensor\((buf\d+), [\d, ()]*\) +# alias")
_MOST_SCRATCH_BYTES = 2**14


def without_inductor(source: str) -> str:
    """The same code with no import of Inductor, which takes over a second, unless it needs more than its set-up."""
    plain = _EXTERN_KERNEL.sub(r"torch.\1(", source)
    imported = [line.split()[-1] for line in _SET_UP.findall(plain) if line.startswith("from ")]
    plain = _SET_UP.sub("", plain)
    names = "|".join(["async_compile", "inductor_ops", "alloc_from_pool", *imported])
    needed = re.search(rf"\b({names})\b|ops\.(prims|inductor)", plain)
    return source if needed else plain


def with_large_allocator(source: str, least_bytes: int, name: str) -> str:
    """Code in which `name(sizes, strides, dtype)` makes the CPU buffers of that size or more."""
    return _ALLOCATION.sub(lambda call: f"= {name}{call[1]}" if _nbytes(call) >= least_bytes else call[0], source)


def with_lasting_scratch(source: str) -> str:
    """Small buffers that live within one C++ kernel are made once. It holds the GIL, so threads can share them."""
    start, found, body = source.partition("def call(")
    lines = body.split("\n")
    owners: dict[str, str] = {}
    own_lines: dict[str, list[int]] = defaultdict(list)  # Those that make or delete a buffer or an alias of it.
    users: dict[str, set[int]] = defaultdict(set)
    for index, line in enumerate(lines):
        names = _BUFFER.findall(line.partition("# Top")[0])
        if (call := _ALLOCATION.search(line)) and names and names[0] not in users:
            if _nbytes(call) <= _MOST_SCRATCH_BYTES:
                owners[names[0]] = names[0]
        elif (alias := _ALIAS.fullmatch(line)) and alias[2] in owners:
            owners[alias[1]] = owners[alias[2]]
        elif not (len(names) == 1 and line.split() == ["del", names[0]]):
            for name in names:
                users[owners.get(name, name)].add(index)
            continue
        if names[0] in owners:
            own_lines[owners[names[0]]].append(index)
    lasting = {
        index
        for owner, indices in own_lines.items()
        if [lines[user].lstrip()[:4] for user in users[owner]] == ["cpp_"]
        for index in indices
    }
    made = [lines[index].strip() for index in sorted(lasting) if "=" in lines[index]]
    return start + found + "\n".join([*(line for index, line in enumerate(lines) if index not in lasting), *made, ""])


def _nbytes(allocation: re.Match[str]) -> int:
    nbytes: int = math.prod(map(int, re.findall(r"\d+", allocation[2]))) * getattr(torch, allocation[3]).itemsize
    return nbytes
