"""What local work and collectives cost. The search, the scheduler and the Plan's figures all ask here."""

import math
from functools import cache

from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Axes, Mesh, rank_groups, ranks_along
from shardwise.layout.route import given_elements, route, traffic
from shardwise.planner.hardware import Hardware

# Light operators are fused, so on average one costs only this share of a pass over its largest tensor.
_FUSED_SHARE = 0.3
# A bucket is full once its latency is this small a part of its time.
_BUCKET_LATENCY_SHARE = 1 / 8
_BUCKET_LIMITS = (2**18, 2**25)


class Costs:
    def __init__(self, hardware: Hardware, mesh: Mesh) -> None:
        self.hardware, self.mesh = hardware, mesh
        self._link = cache(self._find_link)

    def compute(self, flops: float, tensor_bytes: list[int]) -> float:
        """Seconds for one operator that is not a view, given the sizes of its operands and results."""
        if flops:
            return flops / self.hardware.flops + self.memory_pass(sum(tensor_bytes))
        return _FUSED_SHARE * self.memory_pass(max(tensor_bytes, default=0))

    def memory_pass(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_bandwidth

    def transfer(self, kind: str, axes: Axes, nbytes: float, bucketed: bool = False) -> float:
        """Seconds for a collective to which each rank gives `nbytes`. One in a bucket pays its share of the latency."""
        bandwidth, latency = self._link(axes)
        ranks = ranks_along(self.mesh, axes)
        share = min(1.0, 0.02 + nbytes / self.bucket_bytes(axes)) if bucketed else 1.0
        return share * latency * math.log2(ranks) + traffic(kind, nbytes, ranks) / bandwidth

    def bucket_bytes(self, axes: Axes) -> float:
        bandwidth, latency = self._link(axes)
        ideal = latency * bandwidth / _BUCKET_LATENCY_SHARE if latency else 0
        return min(max(ideal, _BUCKET_LIMITS[0]), _BUCKET_LIMITS[1])

    def reshard(self, source: Layout, target: Layout, shape: Shape, itemsize: int, bucketed: bool) -> float:
        moves = route(source, target, shape, self.mesh)
        if moves is None:
            return math.inf
        seconds = 0.0
        for move in moves:
            if move.kind != "slice":
                given = given_elements(move, shape, self.mesh) * itemsize
                seconds += self.transfer(move.kind, move.axes, given, bucketed)
            if any(split.dim or split.outer > 1 for split in set(move.before.splits) ^ set(move.after.splits)):
                seconds += self.memory_pass(math.prod(move.after.local_shape(shape)) * itemsize)  # Pieces interleave.
            elif move.kind == "slice":
                seconds += self.compute(0, [math.prod(move.after.local_shape(shape)) * itemsize])
        return seconds

    def _find_link(self, axes: Axes) -> tuple[float, float]:
        hardware = self.hardware
        per_node = hardware.ranks_per_node or self.mesh.size
        if all(group[0] // per_node == group[-1] // per_node for group in rank_groups(self.mesh, axes)):
            return hardware.link_bandwidth, hardware.link_latency
        latency = hardware.link_latency if hardware.network_latency is None else hardware.network_latency
        return hardware.network_bandwidth or hardware.link_bandwidth, latency
