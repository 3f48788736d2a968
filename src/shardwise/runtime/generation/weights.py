"""Giving the weights the layouts that suit decoding, for the length of one `generate`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.comm.job import Job
from shardwise.compiler.rules.shard import whole_positions
from shardwise.quantised.parts import named_weights, weights_of
from shardwise.runtime.dispatch import forget_bindings
from shardwise.tensor.place import is_agreed, is_placed, moved, place
from shardwise.tensor.sharded import ShardedTensor, placement_of, replace_contents
from shardwise.tensor.shards import Placement

Placements = dict[Tensor, Placement | None]


class Weights:
    """Moves a model's weights to their layouts for decoding, and back.

    A weight that another program has laid out, such as a training step, is *bound*, and gets that layout back
    afterwards. The others stay as they are, but the next plan is free to move them.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._wanted = WeakIdKeyDictionary()  # For each weight, its shape and its placement for decoding.
        self.bound: Placements = {}  # The placements to go back to.
        self._aside: dict[Tensor, Tensor] = {}  # The old contents of the bound weights that have moved.
        self.keeps_aside = True  # Whether there is room for both layouts, so that moving back is free.

    def whole_names(self) -> list[str]:
        """Return the names of the weights that decoding keeps whole.

        They are in the model's order, since they become part of the key of cached plans, and each process would order a
        set differently.
        """
        named = named_weights(self._model).items()
        return [name for name, weight in named if self._wanted.get(weight, ()) == (weight.shape, None)]

    def forget(self) -> None:
        """Forget the layouts for decoding, as a new job needs."""
        self._wanted.clear()

    @contextmanager
    def lent(self, job: Job) -> Iterator[None]:
        """In this block, the weights have the layouts that earlier calls chose for decoding."""
        weights = weights_of(self._model)
        self.bound = {weight: placement_of(weight) for weight in weights if is_agreed(weight)}
        self._aside = {}
        known = {weight: self._wanted[weight] for weight in weights if weight in self._wanted}
        try:
            self.move(self.bound | {weight: to for weight, (shape, to) in known.items() if shape == weight.shape}, job)
            yield
        finally:
            self._wanted.update({x: (x.shape, placement_of(x)) for x in weights if is_agreed(x)})
            self._put_back(weights, job)

    def move(self, wanted: Placements, job: Job) -> None:
        """Give the weights these placements, now and in later calls. If there is room, keep their old contents."""
        self._wanted.update({weight: (weight.shape, to) for weight, to in wanted.items()})
        going = [(weight, to) for weight, to in wanted.items() if not is_placed(weight, to)]
        if going:
            forget_bindings()
        with torch.inference_mode(False), torch.no_grad():
            for weight, to in going:
                if self.keeps_aside and weight in self.bound and weight not in self._aside:
                    self._aside[weight] = moved(weight, to, job)
                    replace_contents(weight, self._aside[weight])  # They trade places.
        place(list(wanted.items()), job)
        for weight in weights_of(self._model):
            if type(weight) is ShardedTensor:
                _zero_padding(weight)

    def _put_back(self, weights: Iterable[Tensor], job: Job) -> None:
        for weight in weights:
            if weight not in self.bound and type(weight) is ShardedTensor:
                weight.is_unplanned = True
        if any(not is_placed(weight, before) for weight, before in self.bound.items()):
            forget_bindings()
            with torch.inference_mode(False), torch.no_grad():
                for weight, before in self._aside.items():
                    replace_contents(weight, before)
            place(list(self.bound.items()), job)
        self._aside, self.bound = {}, {}


def _zero_padding(weight: ShardedTensor) -> None:
    """Zero the shard's padding, where training may leave anything. Masking it would copy the weight for each token."""
    (mesh, layout), shape = weight.placement, tuple(weight.shape)
    for dim in {split.dim for split in layout.splits if split.is_padded(shape, mesh)}:
        is_real = whole_positions(layout, shape, dim, mesh, torch.tensor(weight.rank, device="cpu"))[1]
        with torch.inference_mode(weight.local.is_inference()):
            weight.local.index_fill_(dim, (~is_real).nonzero()[:, 0].to(weight.device), 0)
