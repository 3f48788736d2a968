"""One lookup: sending vectors to the ranks that asked for them and, in backward, sending their gradients back.

Each direction is a `Delivery` of `sw.comm`, so all packing, reordering and summing happens inside one start and one
wait. A compiled graph that waits for the result therefore depends on neither the placement nor the number of ids.

Throughout, `index` is a feature's position in `Wiring.features`, and `source` is the rank that made a request. A
feature's *window* is the part of the result that belongs to it.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.comm.autograd import launch_delivery
from shardwise.comm.deliveries import Delivery
from shardwise.comm.pending import Pending
from shardwise.comm.spec import which_call
from shardwise.embedding import kernels
from shardwise.embedding.batch import SentBatch
from shardwise.embedding.exchange import send, send_pieces, split_into_shapes
from shardwise.embedding.plan import Shard
from shardwise.embedding.routes import Route

# Takes a table's weight, the requests for its rows, and their gradients. It returns the weight's gradient, or updates
# the weight itself and returns None.
Update = Callable[[Tensor, list[kernels.Bags], list[Tensor]], Tensor | None]


def look_up(sent: SentBatch, weights: list[Tensor], update: Update | None) -> Pending:
    """Wait for the other ranks' ids, start sending them their vectors, and return this rank's as a `Pending`."""
    lookup = _Lookup(sent, weights, update)
    # The anchor makes backward run here if another rank's per-id weights need a gradient, even if nothing of ours does.
    anchor = weights[0].new_empty(0).requires_grad_(sent.anyone_learns_weights)
    token = _TablesFunction.apply(lookup, anchor, *weights, *sent.learned.values())
    with torch.no_grad():
        vectors = _VectorDelivery(lookup)
    return Pending(launch_delivery(vectors, token), sent.shape, weights[0].dtype)


class _Lookup:
    """What a lookup's forward and backward share. It holds no vectors, since it lives as long as the graph."""

    def __init__(self, sent: SentBatch, weights: list[Tensor], update: Update | None) -> None:
        self.sent = sent
        self.wiring = sent.wiring
        self.weights = weights
        self.update = update
        self.requests = sent.requests()  # By source, and then by feature.
        self.wiring.lookups += 1
        self.number = self.wiring.lookups
        self.trains = [weights[feature.table_index].requires_grad for feature in self.wiring.features]
        self.others = [rank for rank in range(self.wiring.ranks) if rank != self.wiring.rank]
        self.gradients: _GradientDelivery | None = None  # Set from their arrival until `_TablesFunction` takes them.

    def weight_for(self, index: int) -> Tensor:
        """Return this rank's part of the table that a feature looks up."""
        return self.weights[self.wiring.features[index].table_index].detach()

    def window(self, result: Tensor, index: int, shard: Shard | None = None) -> Tensor:
        """Return the part of the result, or of its gradient, that belongs to a feature, or to one shard of it."""
        feature = self.wiring.features[index]
        columns = range(feature.table.dim) if shard is None else shard.columns
        return result[self.sent.features[index].rows].narrow(1, feature.first_column + columns.start, len(columns))

    def routes_to(self, rank: int) -> Iterator[tuple[int, Shard, Route]]:
        """Yield (index, shard, route) for each feature for which `rank` holds a shard."""
        for index, shard in self.wiring.served[rank].items():
            yield index, shard, self.sent.features[index].routes[rank]

    def shape_of(self, source: int, index: int) -> tuple[int, int]:
        """Return the shape of this rank's answer to a request."""
        return self.requests[source][index].size, len(self.wiring.served[self.wiring.rank][index].columns)

    def by_table(self, indices: list[int]) -> Iterator[tuple[int, list[int]]]:
        """Group these features, which are in order, by the index of their table."""
        for table, group in groupby(indices, lambda index: self.wiring.features[index].table_index):
            yield table, list(group)


class _VectorDelivery:
    """The forward all-to-all. Making it pools the other ranks' requests and starts sending the answers."""

    fresh = True

    def __init__(self, lookup: _Lookup) -> None:
        self._lookup = lookup
        wiring, features = lookup.wiring, lookup.sent.features
        # What each rank will answer. Requests to this rank itself, or for a replicated table, are answered here.
        self._expected_answers: list[list[tuple[int, Shard, Route]]] = [[] for _ in range(wiring.ranks)]
        expected = [0] * wiring.ranks
        for rank in lookup.others:
            for index, shard, route in lookup.routes_to(rank):
                if not wiring.features[index].is_replicated:
                    self._expected_answers[rank].append((index, shard, route))
                    expected[rank] += route.request.size * len(shard.columns)
        self._arrival = send(*self._pool_for_others(), expected, f"the vectors of {wiring.subject}")

        # This rank's own requests are answered while the others' answers travel.
        routes = (route for feature in features for route in (feature.whole, *feature.routes.values()))
        adds_answers = any(route.places is not None for route in routes)  # Otherwise every element is overwritten.
        allocate = torch.zeros if adds_answers else torch.empty
        with torch.inference_mode(False):  # The wait, which writes to it, may come outside that mode.
            self._result = allocate(lookup.sent.shape, dtype=lookup.weights[0].dtype, device=lookup.weights[0].device)
        for index, shard, route in lookup.routes_to(wiring.rank):
            if wiring.features[index].is_replicated:
                route = features[index].whole
            if route.places is None:
                window = lookup.window(self._result.flatten(0, -2), index, shard)
                kernels.pool_into([window], lookup.weight_for(index), [route.request])
            else:
                self._write_answer(index, shard, route, kernels.pool(lookup.weight_for(index), route.request))

    def _pool_for_others(self) -> tuple[Tensor, list[int]]:
        """Answer the other ranks' requests in one flat tensor. Return it, and its number of elements for each rank."""
        lookup, wiring = self._lookup, self._lookup.wiring
        indices = [index for index in wiring.served[wiring.rank] if not wiring.features[index].is_replicated]
        shapes = {(source, index): lookup.shape_of(source, index) for source in lookup.others for index in indices}
        sent = [0] * wiring.ranks
        for (source, _), (rows, columns) in shapes.items():
            sent[source] += rows * columns
        flat = lookup.weights[0].new_empty(sum(sent))
        slots = dict(zip(shapes, split_into_shapes(flat, list(shapes.values())), strict=True))
        if not lookup.others:
            return flat, sent
        for table, group in lookup.by_table(indices):
            keys = [(source, index) for source in lookup.others for index in group]
            requests = [lookup.requests[source][index] for source, index in keys]
            kernels.pool_into([slots[key] for key in keys], lookup.weights[table].detach(), requests)
        return flat, sent

    def _write_answer(self, index: int, shard: Shard, route: Route, answer: Tensor) -> None:
        """Copy or add one shard's answer to its place in the result."""
        window = self._lookup.window(self._result.flatten(0, -2), index, shard)
        if route.places is None:
            window.copy_(answer)
        else:
            window.index_add_(0, route.places, answer)

    def finish(self) -> Tensor:
        for flat, awaited in zip(self._arrival(), self._expected_answers, strict=True):
            answers = split_into_shapes(flat, [(route.request.size, len(shard.columns)) for _, shard, route in awaited])
            for (index, shard, route), answer in zip(awaited, answers, strict=True):
                self._write_answer(index, shard, route, answer)
        for index, feature in enumerate(self._lookup.sent.features):
            if feature.divisors is not None:
                self._lookup.window(self._result, index).div_(feature.divisors)
        return self._result

    def reverser(self) -> Callable[[Tensor], Delivery]:
        lookup = self._lookup
        return lambda grad: _GradientDelivery(lookup, grad.detach().flatten(0, -2))


class _GradientDelivery:
    """The backward all-to-all. Making it starts sending each shard's holder the gradient of its answers.

    `finish` returns an empty tensor, which is the gradient of the token. The real gradients stay in this object, from
    which `_TablesFunction.backward` takes them.
    """

    fresh = True

    def __init__(self, lookup: _Lookup, grad: Tensor) -> None:
        self._lookup = lookup
        wiring = lookup.wiring
        self._id_weights: dict[int, Tensor] = {}  # The gradients of per-id weights for replicated tables, by feature.
        windows = [self._feature_gradient(grad, index) for index in range(len(wiring.features))]

        def pieces_for(rank: int) -> dict[int, Tensor]:
            return {
                index: _select_rows(windows[index].narrow(1, shard.columns.start, len(shard.columns)), route)
                for index, shard, route in lookup.routes_to(rank)
                if self._needs_gradient(index, route.request)
            }

        # The shapes of the gradients that each other rank will send, by feature.
        self._shapes: list[dict[int, tuple[int, int]]] = [{} for _ in range(wiring.ranks)]
        pieces: list[list[Tensor]] = [[] for _ in range(wiring.ranks)]
        for rank in lookup.others:
            for index, request in lookup.requests[rank].items():
                if self._needs_gradient(index, request):
                    self._shapes[rank][index] = lookup.shape_of(rank, index)
            pieces[rank] = list(pieces_for(rank).values())
        expected = [sum(rows * columns for rows, columns in shapes.values()) for shapes in self._shapes]
        name = f"the gradients of {wiring.subject}{which_call(wiring.lookups - lookup.number)}"
        self._arrival = send_pieces(pieces, expected, grad, name)
        self._own = pieces_for(wiring.rank)
        self._by_source: list[dict[int, Tensor]] = []

    def _needs_gradient(self, index: int, request: kernels.Bags) -> bool:
        return self._lookup.trains[index] or request.learns_weights

    def _feature_gradient(self, grad: Tensor, index: int) -> Tensor:
        """Return the gradients of a feature's bags or, for a replicated table, of the rows that this rank used."""
        lookup = self._lookup
        feature, window = lookup.sent.features[index], lookup.window(grad, index)
        if feature.divisors is not None:
            window = (window / feature.divisors).to(grad.dtype)
        if not lookup.wiring.features[index].is_replicated:
            return window
        bags, window = feature.whole.request, _select_rows(window, feature.whole)
        if bags.learns_weights:
            self._id_weights[index] = kernels.id_weight_gradients(lookup.weight_for(index), bags, window)
        return kernels.row_gradients(bags, window)[1] if lookup.trains[index] else window

    def finish(self) -> Tensor:
        self._by_source = [
            dict(zip(shapes, split_into_shapes(flat, list(shapes.values())), strict=True))
            for flat, shapes in zip(self._arrival(), self._shapes, strict=True)
        ]
        self._by_source[self._lookup.wiring.rank] = self._own
        self._lookup.gradients = self
        del self._arrival  # It holds what was sent.
        return self._lookup.weights[0].new_empty(0)

    def reverser(self) -> Callable[[Tensor], Delivery]:
        return _no_second_derivative

    def of_id_weights(self) -> list[Tensor]:
        """Return the gradients of this rank's per-id weights.

        Only the holder of a row can work these out, so they take one more all-to-all.
        """
        lookup, wiring, learned = self._lookup, self._lookup.wiring, self._lookup.sent.learned
        pieces = [
            [
                kernels.id_weight_gradients(lookup.weight_for(index), request, grads[index])
                for index, request in requests.items()
                if request.learns_weights
            ]
            for requests, grads in zip(lookup.requests, self._by_source, strict=True)
        ]
        awaited = [
            [(index, route) for index, _, route in lookup.routes_to(rank) if route.request.learns_weights]
            for rank in range(wiring.ranks)
        ]
        sizes = [[len(route.request.ids) for _, route in each] for each in awaited]
        like = lookup.weights[0]
        name = f"the gradients of the id weights for {wiring.subject}"
        totals = {index: like.new_zeros(weights.shape) for index, weights in learned.items()} | self._id_weights
        arrived = send_pieces(pieces, list(map(sum, sizes)), like, name)()
        for flat, each, size in zip(arrived, awaited, sizes, strict=True):
            for (index, route), part in zip(each, flat.split(size), strict=True):
                totals[index][slice(None) if route.picked is None else route.picked] += part
        return [totals[index].to(weights.device, weights.dtype) for index, weights in learned.items()]

    def of_tables(self) -> Iterator[Tensor | None]:
        """Yield the gradient of each table, or None for one that is frozen or has been updated here.

        Even a rank that holds none of a table gives it a gradient, so that optimizers count the same steps on all
        ranks.
        """
        lookup, wiring = self._lookup, self._lookup.wiring
        served = dict(lookup.by_table([index for index in wiring.served[wiring.rank] if lookup.trains[index]]))
        trained = dict(lookup.by_table([index for index, trains in enumerate(lookup.trains) if trains]))
        for table, weight in enumerate(lookup.weights):
            if table not in trained:
                yield None
                continue
            keys = [(source, index) for source in range(wiring.ranks) for index in served.get(table, ())]
            requests = [lookup.requests[source][index] for source, index in keys]
            grads = [self._by_source[source][index] for source, index in keys]
            if not keys:
                requests = [kernels.Bags(weight.new_empty(0, dtype=torch.int64))]
                grads = [weight.new_empty(0, weight.shape[1])]
            yield (lookup.update or kernels.sparse_gradient)(weight, requests, grads)


def _select_rows(window: Tensor, route: Route) -> Tensor:
    """Return the rows of a window that a route's answers were added to."""
    return window if route.places is None else window.index_select(0, route.places)


def _no_second_derivative(_: Tensor) -> Delivery:
    raise RuntimeError("sharded embedding tables have no second derivative")


class _TablesFunction(torch.autograd.Function):
    """Ties a lookup to its tables in the autograd graph.

    Forward returns an empty *token* that stands for the vectors. Backward runs once their gradients have arrived, and
    turns them into the gradients of the tables and of any per-id weights.
    """

    @staticmethod
    def forward(ctx: Any, lookup: _Lookup, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.lookup, ctx.inputs = lookup, len(inputs)
        if lookup.sent.anyone_learns_weights:
            ctx.save_for_backward(*lookup.weights)
        return anchor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.lookup.gradients = ctx.lookup.gradients, None
        if gradients is None:  # A compiled graph was given the result, but its loss did not use it.
            return (None,) * (2 + ctx.inputs)
        # Reading the saved tables raises if they have changed since forward.
        id_weights = gradients.of_id_weights() if ctx.saved_tensors else []
        return None, None, *gradients.of_tables(), *id_weights
