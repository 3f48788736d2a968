"""The speeds of one rank and its links, from which the cost model predicts times."""

import math
from dataclasses import KW_ONLY, dataclass

from shardwise.units import parse_bytes

# The share of a GPU's memory that tensors may take by default. The driver, NCCL and the allocator need the rest.
GPU_MEMORY_SHARE = 0.85


@dataclass(frozen=True)
class Hardware:
    """Speeds for one rank, in FLOP/s, bytes/s and seconds.

    The link is that between ranks of one machine. With `ranks_per_node`, a collective that spans machines uses
    `network_bandwidth` and `network_latency`, which default to the link's. `overlaps` says that collectives go on
    while the rank computes, which is not so where its own core does the copying. `launch_latency` is what
    calling one kernel costs. If `float32_flops` is given, `flops` holds only for 16-bit types.
    """

    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    _: KW_ONLY
    device: str = "cpu"
    memory: int | str | None = None
    ranks_per_node: int | None = None
    network_bandwidth: float | None = None
    network_latency: float | None = None
    overlaps: bool = True
    launch_latency: float = 0.0
    float32_flops: float | None = None

    def __post_init__(self) -> None:
        for name in (
            "flops",
            "float32_flops",
            "memory_bandwidth",
            "link_bandwidth",
            "network_bandwidth",
            "ranks_per_node",
        ):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"Hardware's {name} must be above zero, not {value!r}")
        for name in ("link_latency", "network_latency", "launch_latency"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"Hardware's {name} must be zero or more seconds, not {value!r}")
        object.__setattr__(self, "device", str(self.device))
        object.__setattr__(self, "memory", parse_bytes(self.memory))

    @staticmethod
    def preset(name: str) -> "Hardware":
        """`"a100"` or `"h100"`: nodes of eight 80 GB GPUs, at the rates that published training runs achieved."""
        if name.lower() not in _PRESETS:
            raise ValueError(f"there is no hardware preset {name!r}; choose from {', '.join(_PRESETS)}")
        flops, float32_flops, memory_bandwidth, link_bandwidth, network_bandwidth = _PRESETS[name.lower()]
        return Hardware(
            flops,
            memory_bandwidth,
            link_bandwidth,
            link_latency=10e-6,
            device="cuda",
            memory=int(GPU_MEMORY_SHARE * 80 * 2**30),
            ranks_per_node=8,
            network_bandwidth=network_bandwidth,
            network_latency=25e-6,
            launch_latency=5e-6,
            float32_flops=float32_flops,
        )


# docs/clusters.md says where each figure comes from.
_PRESETS = {"a100": (171e12, 17.5e12, 1630e9, 230e9, 20e9), "h100": (442e12, 45e12, 1920e9, 340e9, 40e9)}
