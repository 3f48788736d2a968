"""`Jagged`, which holds one feature of a batch: a bag of ids for each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Jagged:
    """One feature of a batch: a bag of ids for each sample, where the bags may differ in length.

    Sample i has the next `lengths[i]` of `ids`. The optional `weights`, one for each id, scale the ids' vectors. Each
    may be a tensor, an array or a list.

    The values are not checked here but in the lookup, so that every rank raises the error.
    """

    def __init__(self, ids: object, lengths: object, weights: object = None) -> None:
        self.ids, self.lengths = _as_index_tensor(ids), _as_index_tensor(lengths)
        self.weights: Tensor | None = None if weights is None else torch.as_tensor(weights)

    @staticmethod
    def from_offsets(
        ids: object, offsets: object, weights: object = None, *, include_last_offset: bool = False
    ) -> "Jagged":
        """Make one from the offset at which each bag starts, as `nn.EmbeddingBag` takes them.

        With `include_last_offset`, `offsets` has one more entry, which is where the last bag ends.
        """
        ids, offsets = _as_index_tensor(ids), _as_index_tensor(offsets)
        end = None if include_last_offset else offsets.new_full((1,), ids.numel())
        return Jagged(ids, offsets.diff(append=end), weights)

    @staticmethod
    def from_keyed(keys: Sequence[str], values: object, lengths: object, weights: object = None) -> "dict[str, Jagged]":
        """Make a whole batch from the parts of a TorchRec `KeyedJaggedTensor`.

        `values` and `lengths` have all samples of the first key, then all of the next, and so on.
        """
        keys, whole = list(keys), Jagged(values, lengths, weights)
        if not keys or len(set(keys)) < len(keys) or whole.lengths.numel() % len(keys):
            raise ValueError(
                f"from_keyed needs different keys with as many lengths each, but got {whole.lengths.numel()} lengths "
                f"for {keys}"
            )
        by_key = whole.lengths.reshape(len(keys), whole.lengths.numel() // len(keys))
        # The last key takes the rest, so that lengths which do not add up are found by the lookup.
        cuts = by_key.sum(1).cumsum(0)[:-1].tolist()
        weights = [None] * len(keys) if whole.weights is None else whole.weights.tensor_split(cuts)
        return dict(zip(keys, map(Jagged, whole.ids.tensor_split(cuts), by_key, weights), strict=True))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Jagged":
        """Return a `Jagged` whose tensors are on `device`."""
        return Jagged(*(part.to(device, non_blocking=non_blocking) for part in self._parts()))

    def pin_memory(self) -> "Jagged":
        """Return a `Jagged` in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return Jagged(*(part.pin_memory() for part in self._parts()))

    def _parts(self) -> list[Tensor]:
        return [part for part in (self.ids, self.lengths, self.weights) if part is not None]

    def __repr__(self) -> str:
        return f"Jagged({', '.join(map(repr, self._parts()))})"


def _as_index_tensor(values: object) -> Tensor:
    tensor = torch.as_tensor(values)
    return tensor if tensor.numel() else tensor.long()  # Torch takes an empty list for floats.
