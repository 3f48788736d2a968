"""`ShardedTensor`, which a parameter, gradient or piece of optimizer state becomes when it is split, and its views.

    Sharded                 behaves as the whole tensor in eager code
        Root                holds values
            ShardedTensor   holds this rank's shard
            FlatBuffer      holds several tensors that once shared a storage (flat_buffer.py)
        ShardedView         holds a root, and the view operators to apply to it

Sections, which many methods here refer to, are explained in `ledger.py`.
"""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwise._torch import saving
from shardwise._torch.subclass import become, new_view_wrapper, new_wrapper
from shardwise.comm import ops
from shardwise.comm.job import Job, current_job
from shardwise.errors import Error
from shardwise.frontend.guards.namespaces import TensorAttributes
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.mesh import rank_groups
from shardwise.ir.layout.text import format_layout
from shardwise.quantised.parts import is_composite_class
from shardwise.source import user_line
from shardwise.tensor import alone, loans
from shardwise.tensor.base import DistributedTensorBase
from shardwise.tensor.ledger import ledger
from shardwise.tensor.shards import Placement, assemble, dense_strides, is_padded, take_shard

Groups = tuple[tuple[int, ...], ...]

# Every sharded tensor that may share its shard with another, by id. When one moves, its aliases are found here.
_aliased: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
# The storages that a pickle in progress holds, so that tied weights share one in the file.
_being_saved: "weakref.WeakValueDictionary[object, torch.UntypedStorage]" = weakref.WeakValueDictionary()


class Sharded(DistributedTensorBase):
    """A tensor that is split over ranks, and that behaves in eager code as the whole tensor would."""

    run_operator: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]  # Set by `eager_ops.py`.

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and any(map(is_composite_class, types)):
            return NotImplemented  # That subclass runs the operator on its parts.
        return Sharded.run_operator(op, args, kwargs or {})

    @property
    def root(self) -> "Root":
        """The tensor that holds the values."""
        raise NotImplementedError

    def seen_in(self, whole_root: Tensor) -> Tensor:
        """Apply to `whole_root`, a plain tensor with the root's shape and strides, the views that lead to this one."""
        return whole_root

    def whole(self, purpose: str) -> Tensor:
        """Gather a plain copy. In a section, every rank must ask for it, with the same `purpose`."""
        raise NotImplementedError

    def meta(self) -> Tensor:
        """Return a tensor on the meta device with this tensor's shape, strides and dtype."""
        root = self.root
        return self.seen_in(torch.empty_strided(root.shape, root.stride(), dtype=root.dtype, device="meta"))

    def refusal(self, what: str) -> Error:
        return Error(
            f"{what} needs the whole of a tensor that is split over ranks: {self!r}. On every rank, call sw.gather for "
            "whole tensors, or enter `with sw.gathered(model):`."
        )

    def raw(self, what: str) -> Tensor:
        return loans.borrow(self)

    def memory(self) -> Tensor:
        return self.seen_in(self.root.whole("an assignment"))

    def _make_plain(self) -> None:
        """Turn this object into a whole, plain tensor, before a method that replaces its memory."""
        with torch.no_grad():
            replace_contents(self, self.whole("the replacing of a tensor's memory"))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:  # `module.to` assigns even if it has nothing to change.
            return
        if type(value) is type(self) is ShardedTensor and value.local is self.local and value.stride() == self.stride():
            return  # As in `p.data = p.data.contiguous()`, which an optimizer may do at every step.
        value = value.whole("an assignment") if isinstance(value, ShardedView) else value.detach()
        if type(self) is not ShardedTensor:
            return replace_contents(self, value)
        # A parameter may share a plain tensor's memory. Anything else may be a gradient, so must stay the same tensor.
        if type(value) is Tensor and value.shape == self.shape and not isinstance(self, torch.nn.Parameter):
            value = self.cut(value)
        if type(value) is not ShardedTensor or value.device != self.device:
            return replace_contents(self, value)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        forget_shard(self)
        vars(self).update(vars(value))
        note_aliased(self)

    def resize_(self, *args: object, **kwargs: object) -> Any:
        self._make_plain()
        return self.resize_(*args, **kwargs)

    def resize_as_(self, other: Tensor, **kwargs: object) -> Any:  # type: ignore[override]
        return self.resize_(other.shape, **kwargs)

    def set_(self, *args: object, **kwargs: object) -> Any:
        self._make_plain()
        return self.set_(*args, **kwargs)

    def tolist(self) -> Any:
        return self.whole("tolist()").tolist()

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)


class Root(Sharded):
    """A sharded tensor that holds values, and is no view of another."""

    @property
    def root(self) -> "Root":
        return self

    def memory_id(self) -> int:
        """Return a number that this tensor shares with its aliases."""
        raise NotImplementedError

    def alias(self) -> "Root":
        """Return a tensor on the same memory, which keeps that memory if this one's `.data` is assigned to."""
        raise NotImplementedError

    def assign(self, whole: Tensor) -> None:
        """Overwrite this rank's part with that of `whole`, a plain tensor of the same shape."""
        raise NotImplementedError

    def from_rank_0(self, tensor: Tensor, purpose: str) -> Tensor:
        """Broadcast a plain tensor from the first of this tensor's ranks, and return what that rank had."""
        raise NotImplementedError


class ShardedTensor(Root):
    """Has the whole tensor's shape and strides, and holds one rank's part of it, contiguously, in `local`."""

    local: Tensor
    placement: Placement
    rank: int
    is_unplanned: bool = False  # Split only to save memory until a plan says how. It does not bind the planner.
    serial: int | None = None  # Of the parameter that it is, or was made from. Ranks compare it when they gather.
    changes = 0  # Counts, for the process, how often a live tensor's memory was replaced. Caches of `local` watch it.

    @staticmethod
    def __new__(
        cls: Any, local: Tensor, shape: Shape, placement: Placement, rank: int, strides: Shape | None = None
    ) -> "ShardedTensor":
        tensor: ShardedTensor = new_wrapper(cls, shape, local, strides)
        tensor.local, tensor.placement, tensor.rank = local, placement, rank
        ledger.note(tensor, local)
        return tensor

    def memory_id(self) -> int:
        return id(self.local)

    def with_local(self, local: Tensor, strides: Shape | None = None) -> "ShardedTensor":
        """Return a tensor with this one's shape and placement around another shard."""
        result = ShardedTensor(local, self.shape, self.placement, self.rank, strides or self.stride())
        result.is_unplanned, result.serial = self.is_unplanned, self.serial
        return result

    def alias(self) -> "ShardedTensor":
        with torch.inference_mode(self.is_inference()):
            alias = self.with_local(self.local)
        note_aliased(self, alias)
        return alias

    def assign(self, whole: Tensor) -> None:
        if ledger.in_section:
            self.local.copy_(take_shard(whole, self.placement, self.rank))
            return
        with ledger.between_sections():
            alone.before_writing(self)
            self.local.copy_(take_shard(whole, self.placement, self.rank))
            alone.note_values(self, whole)

    def from_rank_0(self, tensor: Tensor, purpose: str) -> Tensor:
        return self.transfer("broadcast", tensor, purpose)

    def cut(self, whole: Tensor) -> "ShardedTensor":
        """Shard a plain tensor of this shape in the same way as this one."""
        return self.with_local(take_shard(whole, self.placement, self.rank), dense_strides(whole))

    def job(self) -> Job:
        """The current job, which must have all of the tensor's ranks."""
        job = current_job()
        if job.size != self.placement.mesh.size:
            raise Error(
                f"{self!r} needs all of its ranks, but this job has {job.size}. Gather before the job ends, with "
                "sw.gather."
            )
        return job

    def transfer(self, kind: str, tensor: Tensor, purpose: str, groups: Groups = ()) -> Tensor:
        """Run a collective on `tensor` within `groups`, or else among all of this tensor's ranks, and wait for it."""
        name = purpose if self.serial is None else f"{purpose} (for parameter {self.serial})"
        job = self.job()
        job.prepare(groups, self.device)
        spec = ops.collective_spec(kind, groups or (job.everyone,), source=user_line(), name=name)
        return ops.finish(ops.begin([tensor], spec))[0]

    def whole(self, purpose: str, device: torch.device | None = None) -> Tensor:
        with ledger.between_sections():
            if alone.must_read_alone([self], purpose):
                return alone.read_whole(self, device)
            return self._gathered(purpose).to(device)

    def _gathered(self, purpose: str) -> Tensor:
        axes = self.placement.axes
        groups = rank_groups(self.placement.mesh, axes)  # Replicas take no part in each other's gathers.
        members = next(group for group in groups if self.rank in group)
        shards = self.transfer("all_gather", self.local, purpose, groups)
        if self.placement.is_even_by_rows(self.shape) and self.is_contiguous():
            return shards.as_strided(self.shape, self.stride()).detach()  # In order already, so no second copy.
        return assemble(dict(zip(members, shards, strict=True)), tuple(self.shape), self.placement, self.stride())

    def boxes(self) -> list[tuple[Shape, Tensor]]:
        mesh, layout = self.placement
        return [(box.offset, self.local[box.in_shard]) for box in layout.boxes(tuple(self.shape), mesh, self.rank)]

    def without_padding(self) -> list[Tensor]:
        """Return views that together cover this rank's elements. There are none if it holds only padding."""
        if not is_padded(self.placement, self.shape):
            return [self.local]
        return [box for _, box in self.boxes()]

    def __repr__(self) -> str:  # type: ignore[override]
        mesh, layout = self.placement
        text = format_layout(layout, tuple(self.shape), mesh)
        return f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, layout={text!r}, mesh={mesh})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        with ledger.between_sections(), ledger.making_known_tensors():
            result = memo[id(self)] = self.with_local(copy.deepcopy(self.local, memo))
            if not ledger.in_section:
                ledger.set_recipe(result, alone.recipe_of(self))
        result.requires_grad_(self.requires_grad)
        vars(result).update({name: copy.deepcopy(x, memo) for name, x in vars(self).items() if name not in _FIELDS})
        result.serial = None
        note_aliased(result)  # Aliases that are copied together share the copy of their shard.
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a whole, plain tensor. It is on the CPU, so that a model too large for one GPU can be saved."""
        if loans.has_loans():
            loans.write_back([self])
        # To be saved late is to be gathered only when `torch.save` writes the bytes.
        is_late = saving.can_be_saved_late(self, sys._getframe(1))
        identity = is_late, ledger.finished, alone.recipe_of(self).digest, self.memory_id()
        attributes = {name: x for name, x in TensorAttributes(self).items() if name not in _FIELDS}
        read = partial(self.whole, "saving", torch.device("cpu"))
        if is_late:  # Then no rank holds more than one whole tensor at a time.
            late: Any = _being_saved.setdefault(identity, saving.late_storage(self.nbytes, read))
            return saving.reduced_late(self, late, attributes)
        if ledger.in_section or (storage := _being_saved.get(identity)) is None:
            storage = _being_saved[identity] = read().untyped_storage()
        with torch.inference_mode(False):
            plain = torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, 0, self.shape, self.stride())
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        else:
            plain.requires_grad_(self.requires_grad)
        vars(plain).update(attributes)
        return plain.__reduce_ex__(protocol)


class ShardedView(Sharded):
    """A view of a sharded tensor, such as a slice or a transpose. Making one takes no communication.

    It records the view operators as `steps`. Each use gathers the root afresh and applies them, so writes to either
    tensor show in the other.
    """

    viewed: Root
    steps: tuple[Callable[[Tensor], Tensor], ...]

    @staticmethod
    def __new__(cls: Any, parent: Sharded, step: Callable[[Tensor], Tensor], meta: Tensor) -> "ShardedView":
        view: ShardedView = new_view_wrapper(cls, meta, parent)
        view.viewed = parent.root.alias()
        view.steps = (*getattr(parent, "steps", ()), step)
        note_aliased(view)
        return view

    @property
    def root(self) -> Root:
        return self.viewed

    def seen_in(self, whole_root: Tensor) -> Tensor:
        return reduce(lambda tensor, step: step(tensor), self.steps, whole_root)

    def whole(self, purpose: str) -> Tensor:
        return self.seen_in(self.viewed.whole(purpose)).clone()

    def boxes(self) -> list[tuple[Shape, Tensor]]:
        raise self.refusal("Saving or loading a view")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole("saving").cpu().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedView(shape={list(self.shape)}, dtype={self.dtype}, of {self.viewed!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.whole("a copy").requires_grad_(self.requires_grad)


# The attributes that make an object a sharded tensor. Any others are the user's.
_FIELDS = (*inspect.get_annotations(ShardedTensor), *inspect.get_annotations(ShardedView))


def note_aliased(*tensors: Tensor) -> None:
    """Record that these sharded tensors may share a shard with others, so that `aliased` finds them."""
    for tensor in tensors:
        _aliased[id(tensor)] = tensor


def aliased() -> list[Tensor]:
    """The live sharded tensors that have, or once had, an alias."""
    references = _aliased.valuerefs()  # A copy, so other threads may go on making aliases.
    return [tensor for reference in references if isinstance(tensor := reference(), Sharded)]


def placement_of(tensor: object) -> Placement | None:
    """Return a `ShardedTensor`'s placement, or None for anything else."""
    return tensor.placement if type(tensor) is ShardedTensor else None


def planned_placement(tensor: object) -> Placement | None:
    """Return the placement that later plans must keep, or None if no plan has sharded the tensor."""
    return tensor.placement if type(tensor) is ShardedTensor and not tensor.is_unplanned else None


def forget_shard(tensor: Tensor) -> dict[str, Any]:
    """Remove a sharded tensor's fields and return them. Call this before any live tensor gets other contents."""
    ShardedTensor.changes += 1
    if not isinstance(tensor, Sharded):
        return {}
    own = vars(tensor)
    return {name: own.pop(name) for name in _FIELDS if name in own}


def replace_contents(tensor: Tensor, contents: Tensor) -> None:
    """Make a live tensor hold `contents`, sharded or plain, so that modules and optimizers that refer to it see it.

    Autograd goes on referring to the old contents. For a gradient, see `gradients_kept`.
    Aliases keep the old contents too, as after an assignment to `.data`. To change a layout, use `aliases.moving`.
    """
    if (grad := tensor.grad) is not None:
        dtype = contents.dtype if grad.dtype == tensor.dtype else grad.dtype
        if (grad.dtype, grad.device) != (dtype, contents.device):
            tensor.grad = None
            grad = grad.to(contents.device, dtype)
    if id(contents) in _aliased:
        note_aliased(tensor)
    fields = forget_shard(tensor)
    become(tensor, contents)
    vars(contents).update(fields)
    tensor.grad = grad if grad is not None and grad.shape == tensor.shape else None


@contextmanager
def gradients_kept(tensors: Iterable[Any]) -> Iterator[None]:
    """Set each tensor's `.grad` again after the block, so that the block may replace the contents of gradients.

    A gradient that no longer has its tensor's shape is dropped.
    """
    grads = [(x, x.grad) for x in tensors if isinstance(x, Tensor) and x.is_leaf and x.grad is not None]
    try:
        yield
    finally:
        for tensor, grad in grads:
            tensor.grad = grad if grad.shape == tensor.shape else None
