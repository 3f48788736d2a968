"""The first step of a lookup: sending each rank's ids to the ranks that hold their rows."""

from typing import NoReturn

import torch
from torch import Tensor

from shardwise.comm.job import current_job
from shardwise.embedding.exchange import Arrival
from shardwise.embedding.kernels import Bags
from shardwise.embedding.routes import RoutedFeature, check_batch, route_batch
from shardwise.embedding.wiring import Wiring

# A message starts with the state of its sender's batch, which is one of these. Then come four numbers for each request:
# the sizes of its ids, lengths and weights, and whether the weights need a gradient. Then come those tensors.
_PLAIN, _LEARNS_WEIGHTS, _INVALID = range(3)
_ABSENT = -1  # The size of a tensor that is None.


class SentBatch:
    """A batch whose ids are on their way. Making one checks the batch and starts the all-to-all, without waiting.

    A rank sends a message even if its batch is invalid, so that all ranks raise the error and none is left waiting.
    `like` is any of the tables' weights, which gives the device and the dtype.
    """

    def __init__(self, batch: object, wiring: Wiring, like: Tensor) -> None:
        self.wiring = wiring
        is_wide = wiring.has_long_ids or like.dtype == torch.float64
        # The two dtypes have the same width, so that weights can travel as the bits of integers.
        integer = torch.int64 if is_wide else torch.int32
        self._real = torch.float64 if is_wide else torch.float32
        self.features: list[RoutedFeature] = []
        self.learned: dict[int, Tensor] = {}  # By feature: its per-id weights, if they need a gradient.
        self._error: tuple[type[Exception], str] | None = None
        try:
            given = check_batch(batch, wiring, like.device)
        except (IndexError, TypeError, ValueError) as error:
            self._error = type(error), str(error)
        else:
            self.features, self.shape = route_batch(given, wiring, integer, self._real)
            weights = [jagged.weights for jagged, _ in given]
            self.learned = {i: each for i, each in enumerate(weights) if each is not None and each.requires_grad}
        if self._error:
            state = _INVALID
        elif self.learned:
            state = _LEARNS_WEIGHTS
        else:
            state = _PLAIN
        self._states = {state}  # The other ranks' states are added when their messages arrive.
        nothing = torch.empty(0, dtype=integer, device=like.device)
        messages = [
            nothing if rank == wiring.rank else self._encode_message(rank, nothing) for rank in range(wiring.ranks)
        ]
        self._arrival: Arrival | None = wiring.mailbox.post(messages)
        self._requests: list[dict[int, Bags]] = []

    @property
    def anyone_learns_weights(self) -> bool:
        """Whether any rank's per-id weights need a gradient. This is known once `requests` has returned."""
        return _LEARNS_WEIGHTS in self._states

    def requests(self) -> list[dict[int, Bags]]:
        """Return what each rank, this one included, asks of this rank's shards, by feature. The first call waits.

        If any rank's batch is invalid, every rank raises its error here.
        """
        wiring = self.wiring
        if self._arrival is not None:
            served = wiring.served[wiring.rank]
            by_rank = []
            for rank, message in enumerate(self._arrival()):
                requests = self._requests_to(rank) if rank == wiring.rank else self._decode_message(message)
                by_rank.append(dict(zip(served, requests, strict=False)))  # An invalid batch has no requests.
            self._requests = by_rank
            self._arrival = None
        if _INVALID in self._states:
            faults = current_job().collect(lambda: self._error)
            rank, (kind, text) = next((rank, fault) for rank, fault in enumerate(faults) if fault)
            raise kind(f"in the batch of rank {rank}, {text}" if wiring.ranks > 1 else text)
        return self._requests

    def _requests_to(self, rank: int) -> list[Bags]:
        """Return what this rank asks of `rank`: a request for each feature that it has a shard of."""
        if self._error:
            return []
        return [self.features[index].routes[rank].request for index in self.wiring.served[rank]]

    def _encode_message(self, rank: int, like: Tensor) -> Tensor:
        header, body = [*self._states], []
        for ids, lengths, weights, learns_weights in self._requests_to(rank):
            parts = ids, lengths, None if weights is None else weights.view(like.dtype)
            header += [*(_ABSENT if part is None else part.shape[0] for part in parts), learns_weights]
            body += [part for part in parts if part is not None]
        return torch.cat([like.new_tensor(header), *body])

    def _decode_message(self, message: Tensor) -> list[Bags]:
        position = 1 + 4 * len(self.wiring.served[self.wiring.rank])
        state, *header = message[:position].tolist()
        self._states.add(state)
        requests = []
        for first in range(0, len(header), 4):
            *sizes, learns_weights = header[first : first + 4]
            parts: list[Tensor | None] = []
            for size in sizes:
                if size == _ABSENT:
                    parts.append(None)
                else:
                    parts.append(message[position : position + size])
                    position += size
            ids, lengths, weights = parts
            assert ids is not None
            weights = None if weights is None else weights.view(self._real)
            requests.append(Bags(ids, lengths, weights, bool(learns_weights)))
        return requests


class Prefetched:
    """A batch whose ids `prefetch` has started to send. Pass it to the same module, in place of the batch."""

    def __init__(self, sent: SentBatch) -> None:
        self._sent = sent

    def __reduce__(self) -> NoReturn:
        raise TypeError("a prefetched batch cannot be copied or pickled; keep the batch itself, and prefetch it again")
