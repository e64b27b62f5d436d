"""What GPUs can do at best, by their makers' figures, and how much of that published runs have reached."""

import re
from typing import NamedTuple


class Efficiency(NamedTuple):
    """Shares of the nominal figures, and seconds. `python -m benchmarks run published-runs` fits them."""

    matmul: float
    attention: float
    memory: float
    links: float
    overlap: float
    kernel_seconds: float
    latency: float


EFFICIENCIES = {
    "a100": Efficiency(0.85, 0.31, 0.78, 0.66, 0.45, 5.2e-06, 5.8e-06),
    "h100": Efficiency(0.71, 0.18, 0.76, 0.78, 0.6, 6.5e-06, 6.5e-06),
    "b200": Efficiency(0.53, 0.37, 0.76, 0.69, 0.6, 8.1e-06, 6.3e-06),
}


class Gpu(NamedTuple):
    """Peak FLOPs a second of dense matrix products. float32 is without TF32, as is torch's default.

    Bandwidths are in bytes a second and one way, for one GPU of a usual node.
    """

    bfloat16: float
    float32: float
    memory_gib: int
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    kind: str
    """Whose efficiencies it is taken to have."""


GPUS = {
    "a100": Gpu(312e12, 19.5e12, 80, 2039e9, 300e9, 25e9, "a100"),
    "a100 40gb": Gpu(312e12, 19.5e12, 40, 1555e9, 300e9, 25e9, "a100"),
    "h100": Gpu(989e12, 67e12, 80, 3350e9, 450e9, 50e9, "h100"),
    "h100 96gb hbm2e": Gpu(989e12, 67e12, 96, 2400e9, 450e9, 50e9, "h100"),
    "h100 nvl": Gpu(835e12, 60e12, 94, 3900e9, 64e9, 25e9, "h100"),
    "h100 pcie": Gpu(756e12, 51e12, 80, 2000e9, 64e9, 25e9, "h100"),
    "h200": Gpu(989e12, 67e12, 140, 4800e9, 450e9, 50e9, "h100"),
    "h200 nvl": Gpu(835e12, 60e12, 140, 4800e9, 64e9, 25e9, "h100"),
    "b200": Gpu(2250e12, 75e12, 179, 8000e9, 900e9, 50e9, "b200"),
    "l40s": Gpu(362e12, 91.6e12, 44, 864e9, 32e9, 12.5e9, "h100"),
}


def find_gpu(name: str) -> Gpu | None:
    """By a name such as "NVIDIA A100-SXM4-80GB". A MIG instance is only a part of one, and is not known."""
    words = set(re.findall(r"[a-z\d]+", name.lower()))
    found = [key for key in GPUS if words.issuperset(key.split()) and "mig" not in words]
    return GPUS[max(found, key=len)] if found else None
