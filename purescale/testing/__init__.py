"""Tools for testing your own modules, losses, optimizers and schedules. They need the `testing` extra."""

from purescale.testing.check_layouts import check_layouts
from purescale.testing.check_module import check_module
from purescale.testing.strategies import (
    Layout,
    layouts,
    meshes,
    parameter_trees,
    synchronous_schedules,
    tensor_plans,
)

__all__ = [
    "Layout",
    "check_layouts",
    "check_module",
    "layouts",
    "meshes",
    "parameter_trees",
    "synchronous_schedules",
    "tensor_plans",
]
