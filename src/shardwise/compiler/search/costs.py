"""The cost model: how long local work and collectives take. The search, the scheduler and the Plan all use it."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from shardwise.compiler.search.hardware import Hardware
from shardwise.ir.graph import TensorType
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Axes, Mesh, ranks_along
from shardwise.ir.layout.route import Move, given_elements, route, traffic
from shardwise.ir.layout.sizes import elements

# Light operators are fused, so on average one costs only this share of a pass over its largest tensor.
_FUSED_SHARE = 0.3
# Small collectives share buckets. A bucket is full once its latency is this small a share of its time.
_BUCKET_LATENCY_SHARE = 1 / 8
_BUCKET_LIMITS = (2**18, 2**28)  # The fewest and the most bytes at which a bucket is full.


class Costs:
    """Predicts times in seconds, for one rank of a mesh on some hardware."""

    def __init__(self, hardware: Hardware, mesh: Mesh) -> None:
        self.hardware = hardware
        self.mesh = mesh
        self._link = cache(self._find_link)
        self.spans_nodes = cache(self._spans_nodes)
        self._move = cache(self._price_move)

    def compute(self, flops: float, tensor_bytes: list[int], types: Sequence[TensorType] = ()) -> float:
        """Seconds for one operator that is not a view, given the sizes and types of its operands and results."""
        if not flops:
            return _FUSED_SHARE * self.memory_pass(max(tensor_bytes, default=0))
        hardware = self.hardware
        has_16_bits = any(type.dtype.itemsize == 2 for type in types)
        rate = hardware.float32_flops if hardware.float32_flops and not has_16_bits else hardware.flops
        return hardware.launch_latency + flops / rate + self.memory_pass(sum(tensor_bytes))

    def call(self, inputs: int, updates: int) -> float:
        """Seconds for checking a call's tensors, and for launching its update kernels."""
        return self.hardware.launch_latency * (inputs / 2 + updates)

    def memory_pass(self, nbytes: float) -> float:
        """Seconds for reading or writing so many bytes of the rank's own memory."""
        return nbytes / self.hardware.memory_bandwidth

    def transfer(self, kind: str, axes: Axes, nbytes: float, bucketed: bool = False) -> float:
        """Seconds for a collective to which each rank gives `nbytes`. One in a bucket pays its share of the latency."""
        bandwidth, latency = self._link(axes, kind in ("all_to_all", "permute"))
        ranks = ranks_along(self.mesh, axes)
        size = nbytes * ranks if kind == "all_gather" else nbytes
        share = min(1.0, 0.02 + size / self.bucket_bytes(axes)) if bucketed else 1.0
        return share * latency * math.log2(ranks) + traffic(kind, nbytes, ranks) / bandwidth

    def _spans_nodes(self, axes: Axes) -> bool:
        """Whether a group of ranks along `axes` spans machines, so that its collectives use the network."""
        return self._members_per_node(axes) < ranks_along(self.mesh, axes)

    def bucket_bytes(self, axes: Axes) -> float:
        """The size at which a bucket of collectives along `axes` is full."""
        bandwidth, latency = self._link(axes, False)
        ideal = latency * math.log2(ranks_along(self.mesh, axes)) * bandwidth / _BUCKET_LATENCY_SHARE if latency else 0
        return min(max(ideal, _BUCKET_LIMITS[0]), _BUCKET_LIMITS[1])

    def reshard(self, source: Layout, target: Layout, shape: Shape, itemsize: int, bucketed: bool) -> float:
        """Seconds for changing a tensor's layout. Infinite if no route leads from `source` to `target`."""
        moves = route(source, target, shape, self.mesh)
        return math.inf if moves is None else sum([self._move(move, shape, itemsize, bucketed) for move in moves])

    def _price_move(self, move: Move, shape: Shape, itemsize: int, bucketed: bool) -> float:
        """Seconds for one step of a route. A split that is not of the outermost dimension costs a copy as well."""
        after = elements(move.after.local_shape(shape)) * itemsize
        interleaves = any(split.dim or split.outer > 1 for split in set(move.before.splits) ^ set(move.after.splits))
        if move.kind == "slice":
            return self.memory_pass(after) if interleaves else self.compute(0, [after])
        given = given_elements(move, shape, self.mesh) * itemsize
        return self.transfer(move.kind, move.axes, given, bucketed) + (self.memory_pass(after) if interleaves else 0)

    def _members_per_node(self, axes: Axes) -> int:
        """The fewest members that any group of ranks along `axes` has on one machine."""
        per_node = self.hardware.ranks_per_node or self.mesh.size
        nodes = np.arange(self.mesh.size).reshape(self.mesh.shape) // per_node
        by_group = np.moveaxis(nodes, axes, range(-len(axes), 0)).reshape(-1, ranks_along(self.mesh, axes))
        group_and_node = by_group + self.mesh.size * np.arange(len(by_group))[:, None]
        return int(np.unique(group_and_node, return_counts=True)[1].min())

    def _find_link(self, axes: Axes, is_direct: bool) -> tuple[float, float]:
        """Return the bandwidth and the latency of a collective along `axes`.

        In a ring, a group's members on one machine share its traffic among their network ports. A collective that
        `is_direct`, such as an all-to-all, cannot.
        """
        hardware = self.hardware
        if not self.spans_nodes(axes):
            return hardware.link_bandwidth, hardware.link_latency
        ports = 1 if is_direct else self._members_per_node(axes)
        network = (hardware.network_bandwidth or hardware.link_bandwidth) * ports
        latency = hardware.link_latency if hardware.network_latency is None else hardware.network_latency
        return min(network, hardware.link_bandwidth), latency
