"""Modules as pure functions.

`functional` takes a `snapshot`. For each call of `apply`, the `runner` has the `cloner` build a clone on that
call's `weights` and `buffers`, and refuses the `changes` that would be lost. Recomputation, compilation,
precision and batch norm are transforms on the clone.
"""

from purescale.modules.apply import Apply
from purescale.modules.functional import functional
from purescale.modules.meta import meta_parameters
from purescale.modules.remat import remat

__all__ = ["Apply", "functional", "meta_parameters", "remat"]
