"""Changes the layouts of live tensors in such a way that their aliases follow them.

An alias is another tensor with the same memory: `weight.detach()`, `weight.data`, a slice, an entry of a
`state_dict()`. Left alone, it would go on showing the old values, and would keep the old memory alive. To *move* a
tensor is to replace its contents in place, and to turn each alias that lies inside it into a view of the new contents.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import ownership
from shardwise._torch.subclass import become, has_history, passes_gradients_to
from shardwise.tensor.flat_buffer import FlatBuffer, Piece
from shardwise.tensor.geometry import Geometry
from shardwise.tensor.sharded import (
    Sharded,
    ShardedTensor,
    aliased,
    forget_shard,
    gradients_kept,
    note_aliased,
    replace_contents,
)

_ALIGNMENT = 64  # What is copied out of a buffer keeps its position modulo this many bytes.


def memory_id(tensor: object) -> int | None:
    """Return a number that a tensor shares with its aliases, or None if it has no memory of its own, like a DTensor."""
    return tensor.root.memory_id() if isinstance(tensor, Sharded) else ownership.storage_id(tensor)


def _by_memory(tensors: Iterable[Any]) -> dict[int, list[Tensor]]:
    """Group tensors by `memory_id`, each tensor once. Those that have no memory are left out."""
    groups: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if (key := memory_id(tensor)) is not None:
            groups[key][id(tensor)] = tensor
    return {key: list(group.values()) for key, group in groups.items()}


def with_aliases(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Find the aliases of these tensors, and return the groups by `memory_id`.

    In each group the given tensors come first. A tensor that shares its memory with no other is left out.
    """
    given = _by_memory(tensors)
    plain = [group for group in given.values() if not isinstance(group[0], Sharded)]
    others = ownership.tensors_on_storages(plain)
    if len(plain) < len(given):
        others += aliased()
    found = _by_memory([*(tensor for group in given.values() for tensor in group), *others])
    return {key: group for key, group in found.items() if key in given and len(group) > 1}


def overlapping(tensors: Sequence[Any]) -> list[Tensor]:
    """Return those of the tensors that share an element with another of them."""
    found: dict[int, Tensor] = {}
    for group in _by_memory(tensors).values():
        if len(group) == 1:
            continue
        reaching: list[Piece] = []  # The tensors so far that end after the start of the present one.
        for geometry, tensor in sorted(_pieces(group), key=lambda piece: piece[0].start):
            reaching = [piece for piece in reaching if piece[0].end > geometry.start]
            for other_geometry, other in reaching:
                if geometry.overlaps(other_geometry):
                    found[id(tensor)] = tensor
                    found[id(other)] = other
            reaching.append((geometry, tensor))
    return list(found.values())


def _pieces(tensors: Iterable[Tensor]) -> list[Piece]:
    return [(Geometry.of(tensor), tensor) for tensor in tensors]


@dataclass
class _AliasGroup:
    """The tensors that share one storage or one shard."""

    staying: list[Piece]  # Those that still use that memory.
    moved: list[Piece] = field(default_factory=list)  # Those that have new contents, each with its old geometry.


class Mover:
    """Moves the tensors that `moving` was given. It needs no other rank, so ranks may hold different aliases.

    Where given tensors overlap, the largest is the *leader*, which is moved. The others are *followers*, which become
    views of it.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.groups: list[_AliasGroup] = []
        self.seen_by_arrays: list[Tensor] = []  # A NumPy array holds a raw pointer, so it cannot follow these.
        self._leaders: dict[int, tuple[Geometry, _AliasGroup]] = {}  # These two are by the id of a given tensor.
        self._followers: set[int] = set()
        given = set(map(id, tensors))
        by_memory = with_aliases(tensors)
        under_arrays = ownership.held_by_arrays(by_memory, given)
        for sharing in by_memory.values():
            arrays = [Geometry.of(tensor) for tensor in sharing if id(tensor) in under_arrays]
            group = _AliasGroup(_pieces(tensor for tensor in sharing if id(tensor) not in under_arrays))
            self.groups.append(group)
            own = [piece for piece in group.staying if id(piece[1]) in given]
            self.seen_by_arrays += [tensor for geometry, tensor in own if any(map(geometry.overlaps, arrays))]
            self._choose_leaders(own, group)

    def _choose_leaders(self, own: list[Piece], group: _AliasGroup) -> None:
        """Divide the given tensors of one group into leaders and followers."""
        leaders: list[Geometry] = []
        for geometry, tensor in sorted(own, key=lambda piece: -piece[1].nbytes):
            # On the meta device, a view of several tensors could not get values for the rest of it.
            clashes = Geometry.contains if tensor.is_meta else Geometry.overlaps
            if any(clashes(leader, geometry) for leader in leaders):
                self._followers.add(id(tensor))
            else:
                leaders.append(geometry)
                self._leaders[id(tensor)] = geometry, group

    def move(self, tensor: Tensor, contents: Tensor) -> None:
        """Make `tensor` hold `contents`, and make the aliases inside it views of that. A follower is left alone.

        `contents` must be the same tensor in another layout, or the first values of a tensor on the meta device.
        """
        if id(tensor) in self._followers:
            return
        if id(tensor) not in self._leaders:  # It has no aliases.
            replace_contents(tensor, contents)
            return
        geometry, group = self._leaders.pop(id(tensor))
        inside = [(own, alias) for own, alias in group.staying if geometry.contains(own) and alias is not tensor]
        gone = {id(tensor), *(id(alias) for _, alias in inside)}
        group.staying = [piece for piece in group.staying if id(piece[1]) not in gone]
        group.moved.append((geometry, tensor))
        differentiable = {id(alias) for _, alias in inside if passes_gradients_to(alias, tensor)}
        replace_contents(tensor, contents)
        with torch.inference_mode(False), torch.enable_grad():
            for own, alias in inside:
                keeps_history = id(alias) in differentiable and own.dtype == tensor.dtype
                if keeps_history and own == geometry:
                    _replace_with_view(alias, tensor.view_as(tensor))
                elif keeps_history:
                    _replace_with_view(alias, own.view_of(tensor, geometry.start))
                elif own == geometry:
                    _replace_with_view(alias, tensor.detach())
                else:
                    _replace_with_view(alias, own.view_of(tensor.detach(), geometry.start).detach())


@contextmanager
def moving(tensors: Iterable[Tensor]) -> Iterator[Mover]:
    """Give a `Mover` for these tensors. At the end of the block, release the storages that they have left.

    Their aliases are searched for once, and only if a reference count shows that some exist.
    """
    mover = Mover(list(tensors))
    with gradients_kept(tensor for group in mover.groups for _, tensor in group.staying if not has_history(tensor)):
        try:
            yield mover
        finally:
            with torch.inference_mode(False), torch.enable_grad():
                for group in mover.groups:
                    if group.moved and group.staying and not group.staying[0][1].is_meta:
                        _release_storage(group)


def _replace_with_view(alias: Tensor, view: Tensor) -> None:
    """Make the live tensor `alias` be `view`, in place."""
    if has_history(alias):  # It has no gradient of its own to keep.
        forget_shard(alias)
        become(alias, view)
        note_aliased(alias)
    else:
        replace_contents(alias, view)


def _release_storage(group: _AliasGroup) -> None:
    """Take the remaining tensors off a storage of which parts have moved, so that it is freed.

    Those beside the moved parts get copies of the gaps. Those that reach into a moved part, as a flat buffer does,
    become views of all the parts and gaps together.
    """
    storage = group.staying[0][1].untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    gaps = _pieces(raw[start:end] for start, end in _gaps(group.moved, len(raw)))
    beside: list[list[Piece]] = [[] for _ in gaps]
    across: list[Piece] = []
    for geometry, tensor in group.staying:
        gap = next((index for index, (own, _) in enumerate(gaps) if own.contains(geometry)), None)
        if gap is None or any(geometry.overlaps(moved) for moved, _ in group.moved):
            across.append((geometry, tensor))
        else:
            beside[gap].append((geometry, tensor))
    # Memory that NumPy, a file or another process may see must stay in use. So must that of inference tensors.
    is_private = storage.resizable() and not (raw.is_cpu and storage.is_shared())
    if is_private and not any(tensor.is_inference() for _, tensor in group.staying):
        for (own, gap_bytes), inside in zip(gaps, beside, strict=True):
            if inside or across:
                gap_bytes.data = gap_bytes.clone()
            for geometry, tensor in inside:
                tensor.data = geometry.view_of(gap_bytes, own.start)
    if across:
        buffer = FlatBuffer([*gaps, *((geometry, tensor.detach()) for geometry, tensor in group.moved)])
        for geometry, tensor in across:
            _replace_with_view(tensor, geometry.view_of(buffer, 0).detach())


def _gaps(moved: list[Piece], size: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of bytes that the moved tensors do not fill. Each start is rounded down to `_ALIGNMENT`."""
    done = 0
    filled = sorted((own.start, own.end) for own, _ in moved if own.is_dense)
    for start, end in [*filled, (size, size)]:
        if start > done:
            yield done - done % _ALIGNMENT, start
        done = max(done, end)


def may_have_aliases(tensors: Sequence[Any]) -> list[bool]:
    """Say for each tensor whether anything else holds its memory. This is quick: it searches for no plain tensors."""
    shared = with_aliases(tensor for tensor in tensors if type(tensor) is ShardedTensor)
    return [memory_id(x) in shared if isinstance(x, Sharded) else ownership.storage_users(x) > 1 for x in tensors]
