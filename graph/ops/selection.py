"""Ops that sort, and ops whose number of results depends on the data.

The latter give arrays of the largest possible size, and last a vector that holds the real count.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..ir import Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int

INT64 = np.dtype(np.int64)
_COUNT = TensorType(INT64, (1,))


@dataclass(frozen=True)
class NonZero(Op):
    """Gives the positions at which a boolean vector is true, and their count."""

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [TensorType(INT64, inputs[0].shape), _COUNT]


@dataclass(frozen=True)
class Sort(Op):
    """Sorts the last axis in ascending order, with NaN last."""

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return inputs[0].type


@dataclass(frozen=True)
class Rank(Op):
    """A partial argsort of [lists, items, width]: the positions of each list's first `count` items.

    Items compare element by element. NaN is greatest, and of equal items the earlier goes first.
    """

    count: Int
    descending: bool

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(INT64, (inputs[0].shape[0], self.count))


@dataclass(frozen=True)
class Search(Op):
    """`numpy.searchsorted`: how many elements of a sorted vector come before each key."""

    #: Whether equal elements count too.
    right: bool

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        require(int(inputs[0].rank == 1), "expected a vector to search")
        return TensorType(INT64, inputs[1].shape)


@dataclass(frozen=True)
class Runs(Op):
    """Groups the equal rows of a matrix, given their positions in order.

    It gives each group's first row, its number of rows, and each row's group.
    """

    #: If not, a row with a NaN is a group of its own.
    equal_nan: bool = True

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [*[TensorType(INT64, inputs[0].shape[:1])] * 3, _COUNT]


@dataclass(frozen=True)
class Suppress(Op):
    """Non-maximum suppression: rows of image, class and box, at most `most` for each class.

    The operands are float32: boxes [images, boxes, 4] by two corners or by centre and size, scores
    [images, classes, boxes], the overlap to allow, and the score to pass.
    """

    most: Int
    centred: bool

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        images, classes, _ = inputs[1].shape
        return [TensorType(INT64, (images * classes * self.most, 3)), _COUNT]
