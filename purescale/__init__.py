"""Train one PyTorch model on many devices, with pure functions over pytrees."""

from importlib import import_module
from typing import Any

# Names load on first use, so that work on schedules never loads torch.
# Type checkers read the same names from __init__.pyi.
_NAMES = {
    "checkpoint": "latest_step restore save",
    "comm": "Backend CollectiveError",
    "comm.launch": "connect launch",
    "gradients": "BatchSampler Mean Microbatches Sum evaluate value_and_grad with_weights",
    "hub": "from_pretrained from_safetensors meta_pretrained save_pretrained",
    "layout": "Sharded Split",
    "modules": "Apply functional meta_parameters remat",
    "optim": "LossScale all_finite flatten_state predict_weights step unflatten_state",
    "pipelining": "Stage pipeline split",
    "planning": "Cluster Plan dry_run plan",
    "schedules": "Action Costs Schedule schedule_microbatches simulate validate",
    "sharding": "global_norm norms random_like shard unshard vdot",
    "trees": "Params",
}
_PACKAGES = ("checkpoint", "models", "moe", "optim", "pipelining", "planning", "schedules", "spmd", "testing")
_HOME = {name: package for package, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"purescale.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'purescale' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"purescale.{_HOME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
