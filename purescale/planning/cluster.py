"""`Cluster`: what the devices and their links can do."""

import math
import os
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.hardware import EFFICIENCIES, GPUS, find_gpu
from purescale.layout.axes import Mesh
from purescale.pipelining.timing import now
from purescale.schedules.data import positive_count


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The machines to plan for. Rates are those reached in practice: for one device, a second, and one way.

    Attributes:
        flops, attention_flops: Of large matrix products, and of fused attention.
        memory_bandwidth, link_bandwidth: Bytes to a device's own memory, and to the rest of its node.
        network_bandwidth: Bytes from a whole node to the others.
        overlap: The share of a transfer that computing beside it can hide.
        kernel_seconds, latency: What each kernel, and each round of a transfer, takes besides.
        peak_flops: What utilisation is a share of; by default `flops`.
        device: On "cuda", plans compute in bfloat16 and compile their blocks. On "cpu" they do neither.

    Example:
        >>> ps.Cluster.of("h100", devices=64).memory_bytes / 2**30
        80.0
    """

    devices: int
    memory_bytes: float
    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float = math.inf
    devices_per_node: int = 8
    attention_flops: float | None = None
    overlap: float = 0.8
    kernel_seconds: float = 5e-6
    latency: float = 5e-6
    peak_flops: float | None = None
    device: str = "cuda"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("devices"):
                positive_count(name, value)
            elif name.endswith(("bytes", "flops", "bandwidth")) and value is not None and not value > 0:
                raise ValueError(f"a cluster's {name} must be positive, not {value}")

    @classmethod
    def of(
        cls,
        gpu: str,
        *,
        devices: int,
        devices_per_node: int = 8,
        memory_gib: float | None = None,
        network_gbps: float | None = None,
    ) -> "Cluster":
        """GPUs of a known kind, such as "A100-40GB" or "h100". `network_gbps` is a node's, in bits."""
        if (found := find_gpu(gpu)) is None:
            raise ValueError(f"the GPU {gpu!r} is not known: choose from {', '.join(GPUS)}")
        share, usual = EFFICIENCIES[found.kind], found.network_bandwidth * devices_per_node
        return cls(
            devices=devices,
            devices_per_node=devices_per_node,
            memory_bytes=2**30 * (found.memory_gib if memory_gib is None else memory_gib),
            flops=share.matmul * found.bfloat16,
            attention_flops=share.attention * found.bfloat16,
            peak_flops=found.bfloat16,
            memory_bandwidth=share.memory * found.memory_bandwidth,
            link_bandwidth=share.links * found.link_bandwidth,
            network_bandwidth=share.links * (usual if network_gbps is None else network_gbps * 1e9 / 8),
            overlap=share.overlap,
            kernel_seconds=share.kernel_seconds,
            latency=share.latency,
        )

    @classmethod
    def measure(cls, backend: Backend) -> "Cluster":
        """Time a few kernels and transfers on these ranks. Every rank calls it, and gets the same figures."""
        is_gpu, hosts = backend.device.type == "cuda", all_gather_json(backend.group, socket.gethostname())
        local = math.gcd(*map(hosts.count, hosts))
        mesh = backend.mesh(replica=backend.size // local, data=local)

        def seconds(work: Callable[[], Any]) -> float:
            """All ranks work at once, as in a step, so they share what a node has only one of."""
            times = []
            for _ in range(9):
                backend.barrier()
                start = now(backend.device)
                work()
                times.append(now(backend.device) - start)
            return float(np.median(np.max(all_gather_json(backend.group, times), axis=0)))

        def bandwidth(ranks: Backend) -> float:
            sent = 2 * large.nbytes * (1 - 1 / ranks.size)
            return sent / seconds(lambda: ranks.group.all_reduce(large.view(-1)).wait()) or math.inf

        zeros = partial(torch.zeros, dtype=torch.bfloat16 if is_gpu else torch.float32, device=backend.device)
        for width in (768, 1536, 3072, 6144):  # Large enough to fill a GPU, and quick on a CPU.
            if (product := seconds(partial(torch.mm, *zeros(2, width, width)))) > 1e-3:
                break
        large, tiny = zeros(16, width, width), zeros(8, requires_grad=True)
        heads = large[:1].view(1, -1, width, 128)
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / local
        memory = torch.cuda.get_device_properties(backend.device).total_memory if is_gpu else host_bytes
        attend = F.scaled_dot_product_attention
        return cls(
            devices=backend.size,
            devices_per_node=local,
            memory_bytes=min(all_gather_json(backend.group, memory)),
            flops=2 * width**3 / product,
            attention_flops=2 * width**3 / seconds(lambda: attend(heads, heads, heads, is_causal=True)),
            memory_bandwidth=1.5 * large.nbytes / seconds(lambda: large[:8] + large[8:]),
            link_bandwidth=bandwidth(mesh["data"]),
            network_bandwidth=local * bandwidth(mesh["replica"]),
            overlap=cls.overlap * is_gpu,  # A CPU rank copies its transfers itself.
            kernel_seconds=seconds(lambda: [(tiny * tiny).sum().backward() for _ in range(20)]) / 100,
            latency=seconds(lambda: backend.all_reduce(tiny.detach())) / max(math.log2(backend.size), 1),
            device=backend.device.type,
        )

    def transfer_seconds(
        self, mesh: Mesh, axes: Collection[str], kind: str, sent: float, calls: float
    ) -> float:
        """The time of so many calls among the ranks along `axes`, in which each rank sends so many bytes."""
        ranks, local = _spread(mesh, tuple(axes), self.devices_per_node)
        # A node's groups share its network. A ring leaves the node once, and other kinds from each rank.
        is_ring = kind in ("all_gather", "reduce_scatter", "all_reduce")
        leaving = 0 if local == ranks else 1 / local if is_ring else 1 - local / ranks * (kind != "send")
        on_network = leaving * self.devices_per_node / self.network_bandwidth
        pace = max((local > 1) / self.link_bandwidth, on_network)
        return (ranks > 1) * sent * pace + calls * self.latency * math.log2(ranks)


@lru_cache(1 << 14)
def _spread(mesh: Mesh, axes: tuple[str, ...], node: int) -> tuple[int, int]:
    """The size of a group along `axes`, and how many of its ranks share a node in the worst-placed one."""
    sizes = [size for _, size in mesh]
    order = sorted(range(len(mesh)), key=lambda dim: mesh[dim][0] in axes)
    ranks = math.prod(size for axis, size in mesh if axis in axes)
    nodes = np.arange(math.prod(sizes)).reshape(sizes).transpose(order).reshape(-1, ranks) // node
    return ranks, ranks // (1 + int(np.count_nonzero(np.diff(nodes), axis=1).max()))
