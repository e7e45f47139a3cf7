"""The argument block of `trees.py`, and its nodes."""

import numpy as np

from ...base.abi import columns

#: A block is `chunk` rows. `x_per_row` is in bytes. Each leaf has `width` weights.
TREES = columns(
    *("x", "out", "nodes", "roots", "weights", "first_targets"),
    *("rows", "x_per_row", "targets", "trees", "branches", "width", "steps", "chunk"),
)


def node_dtype(dtype: str) -> np.dtype:
    """Returns the record of a tree node. A leaf is its own successor, so walks may overshoot."""
    fields = [("threshold", dtype), ("feature", np.uint32), ("successors", np.uint32, (4,))]
    return np.dtype(fields, align=True)
