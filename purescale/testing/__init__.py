"""Tools for testing your own losses, optimizers and schedules. They need hypothesis: the `testing` extra."""

from purescale.testing.law import check_layouts
from purescale.testing.ranks import Layout, layouts, meshes
from purescale.testing.schedules import synchronous_schedules
from purescale.testing.trees import parameter_trees

__all__ = ["Layout", "check_layouts", "layouts", "meshes", "parameter_trees", "synchronous_schedules"]
