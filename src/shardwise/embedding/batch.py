"""A batch whose ids are on their way to the ranks that hold their rows."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise.comm.job import current_job
from shardwise.embedding.exchange import Arrival
from shardwise.embedding.kernels import Bags
from shardwise.embedding.routes import Routed, checked, routed
from shardwise.embedding.wiring import Wiring

# A message is one of these, then four numbers for each request, then the requests' ids, lengths and weights.
_PLAIN, _LEARNS_WEIGHTS, _FAULTY = range(3)
_ABSENT = -1


class Sent:
    """Every rank sends something, even if its batch is faulty, so that all of them raise and none is left waiting."""

    def __init__(self, batch: object, wiring: Wiring, like: Tensor) -> None:
        self.wiring = wiring
        is_wide = wiring.has_long_ids or like.dtype == torch.float64
        integer, self._real = (torch.int64, torch.float64) if is_wide else (torch.int32, torch.float32)
        self.features: list[Routed] = []
        self.learned: dict[int, Tensor] = {}  # By feature: the weights of ids that need a gradient.
        self._fault: tuple[type[Exception], str] | None = None
        try:
            given = checked(batch, wiring, like.device)
        except (IndexError, TypeError, ValueError) as error:
            self._fault = type(error), str(error)
        else:
            self.features, self.shape = routed(given, wiring, integer, self._real)
            weights = [jagged.weights for jagged, _ in given]
            self.learned = {i: each for i, each in enumerate(weights) if each is not None and each.requires_grad}
        self._states = {_FAULTY if self._fault else _LEARNS_WEIGHTS if self.learned else _PLAIN}
        nothing = torch.empty(0, dtype=integer, device=like.device)
        messages = [nothing if rank == wiring.rank else self._message(rank, nothing) for rank in range(wiring.ranks)]
        self._arrival: Arrival | None = wiring.mailbox.post(messages)
        self._requests: list[dict[int, Bags]] = []

    @property
    def anyone_learns_weights(self) -> bool:
        """Known once `requests` has returned."""
        return _LEARNS_WEIGHTS in self._states

    def requests(self) -> list[dict[int, Bags]]:
        """What each rank, this one included, asks of this rank's shards, by feature. The first call waits."""
        wiring = self.wiring
        if self._arrival is not None:
            served = wiring.served[wiring.rank]
            self._requests = [
                dict(zip(served, self._asked_of(rank) if rank == wiring.rank else self._read(message), strict=False))
                for rank, message in enumerate(self._arrival())
            ]
            self._arrival = None
        if _FAULTY in self._states:
            faults = current_job().collect(lambda: self._fault)
            rank, (kind, text) = next((rank, fault) for rank, fault in enumerate(faults) if fault)
            raise kind(f"in the batch of rank {rank}, {text}" if wiring.ranks > 1 else text)
        return self._requests

    def _asked_of(self, rank: int) -> list[Bags]:
        return [] if self._fault else [self.features[index].routes[rank].request for index in self.wiring.served[rank]]

    def _message(self, rank: int, like: Tensor) -> Tensor:
        header, body = [*self._states], []
        for ids, lengths, weights, learns_weights in self._asked_of(rank):
            parts = ids, lengths, None if weights is None else weights.view(like.dtype)
            header += [*(_ABSENT if part is None else part.shape[0] for part in parts), learns_weights]
            body += [part for part in parts if part is not None]
        return torch.cat([like.new_tensor(header), *body])

    def _read(self, message: Tensor) -> list[Bags]:
        end = 1 + 4 * len(self.wiring.served[self.wiring.rank])
        state, *header = message[:end].tolist()
        self._states.add(state)
        requests = []
        for first in range(0, len(header), 4):
            *sizes, learns_weights = header[first : first + 4]
            parts: list[Any] = []
            for size in sizes:
                parts.append(None if size == _ABSENT else message[end : (end := end + size)])
            ids, lengths, weights = parts
            weights = None if weights is None else weights.view(self._real)
            requests.append(Bags(ids, lengths, weights, bool(learns_weights)))
        return requests


class Prefetched:
    """What `prefetch` returns. Pass it to the same module, in place of the batch."""

    def __init__(self, sent: Sent) -> None:
        self._sent = sent

    def __reduce__(self) -> NoReturn:
        raise TypeError("a prefetched batch cannot be copied or pickled; keep the batch itself, and prefetch it again")
