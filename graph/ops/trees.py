"""Decision trees."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .. import symbolic as sym
from ..ir import Op, Value
from ..shapes import Require, TensorType

#: The identity element of each function that combines leaf weights.
NO_VOTE = {"add": -0.0, "minimum": np.inf, "maximum": -np.inf}


class Outcome(IntEnum):
    """The outcome of comparing a feature with a threshold.

    Its bits are the two flags that x86 sets.
    """

    GREATER = 0
    LESS = 1
    EQUAL = 2
    MISSING = 3


@dataclass(frozen=True, eq=False)
class Forest:
    """Decision trees as arrays. Branches are numbered from 0, and leaves after them.

    Trees may share nodes. Kernels rely on what the maker has checked: every number is in range, and
    no path is a cycle.
    """

    roots: np.ndarray
    #: By branch. `successors` has a column for each `Outcome`.
    features: np.ndarray
    thresholds: np.ndarray
    successors: np.ndarray
    #: The number of branches on the longest path.
    depth: int
    #: By leaf: a row of weights for consecutive targets, and the first of those.
    weights: np.ndarray
    first_targets: np.ndarray
    targets: int
    #: A key of `NO_VOTE`.
    function: str


@dataclass(frozen=True)
class TreeEnsemble(Op):
    """Gives for each row of features the totals of the leaves that it reaches, in tree order."""

    forest: Forest

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x], forest = inputs, self.forest
        require(int(x.dtype == forest.thresholds.dtype), "dtypes differ")
        (rows, features), needed = x.shape, int(forest.features.max(initial=-1)) + 1
        message = "expected at least {} features, got {}"
        require(sym.at_most(needed, features), message, needed, features)
        return TensorType(x.dtype, (rows, forest.targets))
