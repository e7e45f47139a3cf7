"""Ops that make or move elements without computing on them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .. import symbolic as sym
from ..contents import object_array
from ..ir import Node, Op, Value
from ..shapes import Require, TensorType, is_static, require_broadcast_to
from ..symbolic import Int, Number, Shape
from .elementwise import require_kernel, require_one_dtype
from .views import Slice

INT64 = np.dtype(np.int64)


# Not compared by value: as tuples (1,) equals (1.0,), and (0.0,) equals (-0.0,).
@dataclass(frozen=True, eq=False)
class Scalars(Op):
    """Numbers of the shape program as a tensor. They travel in the argument table."""

    numbers: tuple[Number, ...]
    shape: tuple[int, ...] = ()

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        floats = any(map(sym.is_float, self.numbers))
        return TensorType(np.dtype(np.float64) if floats else INT64, self.shape)

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray:
        return object_array(self.numbers, self.shape)


@dataclass(frozen=True)
class Iota(Op):
    """The int64 vector of 0 to `count - 1`."""

    count: Int

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(INT64, (self.count,))

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        return np.arange(self.count).astype(object) if isinstance(self.count, int) else None


@dataclass(frozen=True)
class Copy(Op):
    """Copies its operand to a buffer of its own. It exists to isolate, so no pass removes it."""

    deterministic = False

    @property
    def name(self) -> str:
        return "memcpy_async"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return inputs[0].type

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray:
        return contents[0]


@dataclass(frozen=True)
class Bitcast(Op):
    """Views bytes as another dtype. A narrower one adds a last axis; a wider one removes it."""

    dtype: np.dtype

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if old >= new:
            return TensorType(self.dtype, x.shape if old == new else (*x.shape, old // new))
        fits = x.rank and sym.equal(x.shape[-1] * old, new)
        require(fits, f"the last axis does not fill one {self.dtype}")
        return TensorType(self.dtype, x.shape[:-1])


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    joins = True

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        dtype = require_one_dtype(require, inputs)
        shape = list(inputs[0].shape)
        for value in inputs[1:]:
            require(int(value.rank == len(shape)), "ranks differ")
            for axis, size in enumerate(value.shape):
                if axis == self.axis:
                    shape[axis] = sym.running_total(shape[axis], size)
                    continue
                require(sym.equal(size, shape[axis]), "sizes differ on axis {}", axis)
                if isinstance(size, int):
                    shape[axis] = size
        return TensorType(dtype, tuple(shape))

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray:
        return np.concatenate(contents, self.axis)


@dataclass(frozen=True)
class Update(Op):
    """Gives the first operand with `region` replaced by the second."""

    region: Slice

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        require_one_dtype(require, inputs)
        require_broadcast_to(require, inputs[1].shape, self.region.shape)
        return inputs[0].type


def _gathered_shape(require: Require, axis: int, data: Value, indices: Value) -> Shape:
    require(int(indices.dtype == INT64), "indices must be int64")
    return (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])


@dataclass(frozen=True)
class Gather(Op):
    """Takes elements as `numpy.take` does.

    A negative index counts from the end; one out of range is an error.
    """

    axis: int
    #: Whether it runs for that error alone, though nothing reads its result.
    is_kept: bool = False

    @property
    def has_effects(self) -> bool:
        return self.is_kept

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, _gathered_shape(require, self.axis, *inputs))

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        data, indices = contents
        limit = data.shape[self.axis]
        # A bad index is left for the kernel to report.
        if not is_static(tuple(indices.flat)) or not all(-limit <= i < limit for i in indices.flat):
            return None
        taken = data.take(indices.ravel().astype(np.int64), self.axis)
        return taken.reshape(data.shape[: self.axis] + indices.shape + data.shape[self.axis + 1 :])


@dataclass(frozen=True)
class Scatter(Op):
    """Gives the data with the elements at the indices replaced. The last write to one wins.

    With an elementwise `function`, each new element is combined with what is there, in order.
    """

    axis: int
    function: str | None = None
    is_kept: bool = False

    @property
    def has_effects(self) -> bool:
        return self.is_kept

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        data, indices, new = inputs
        dtype = require_one_dtype(require, (data, new))
        if self.function:
            require_kernel(require, self.function, dtype)
        require_broadcast_to(require, new.shape, _gathered_shape(require, self.axis, data, indices))
        return data.type
