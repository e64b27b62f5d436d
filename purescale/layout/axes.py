"""The axes that a mesh may have, and what ranks along each of them do. A new axis is a new row."""

from typing import NamedTuple, TypeAlias

Mesh: TypeAlias = tuple[tuple[str, int], ...]
"""Each axis with its size, in row-major order."""


class Axis(NamedTuple):
    """An axis neither shards nor reduces a parameter that is split along it, and holds no copies of one."""

    takes_rows: bool
    """Ranks along it take different rows of the batch."""
    shards: bool
    """From level 1 up, flat buffers are cut over it."""
    reduces: bool
    """Gradients are summed over it."""
    counts_once: bool
    """Ranks along it run the same stages, so what is not cut over it is copied, and counts once in a norm."""
    in_model: bool = False
    """The model calls collectives over it, so each rank must run the model even on no rows."""
    splits_values: bool = False
    """Ranks along it take the same rows, and each computes a part of the model's values."""
    splits_weights: bool = False
    """Each rank along it computes on its own part of the weights, so they never travel over it."""
    splits_sequence: bool = False
    """It cuts the positions of each row."""


_SAME_ROWS = Axis(takes_rows=False, shards=False, reduces=True, counts_once=True, splits_values=True)
AXES = {
    "data": Axis(takes_rows=True, shards=True, reduces=True, counts_once=True),
    "replica": Axis(takes_rows=True, shards=False, reduces=True, counts_once=True),
    "pipe": Axis(takes_rows=False, shards=False, reduces=False, counts_once=False),
    "expert": Axis(takes_rows=True, shards=True, reduces=True, counts_once=True, in_model=True),
    "tensor": _SAME_ROWS._replace(splits_weights=True),
    "context": _SAME_ROWS._replace(shards=True, splits_sequence=True),
}

ROW_AXES = tuple(name for name, axis in AXES.items() if axis.takes_rows)
SHARD_AXES = tuple(name for name, axis in AXES.items() if axis.shards)
REDUCE_AXES = tuple(name for name, axis in AXES.items() if axis.reduces)
STAGE_AXES = tuple(name for name, axis in AXES.items() if axis.counts_once)
IN_MODEL_AXES = tuple(name for name, axis in AXES.items() if axis.in_model)
VALUE_AXES = tuple(name for name, axis in AXES.items() if axis.splits_values)
WEIGHT_AXES = tuple(name for name, axis in AXES.items() if axis.splits_weights)
SEQUENCE_AXES = tuple(name for name, axis in AXES.items() if axis.splits_sequence)
