"""What lowering produces: buffers, slices of them, and the tasks that read and write those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from ..abi import Allocation
from ..graph import symbolic as sym
from ..graph.layout import Layout
from ..graph.shapes import TensorType
from ..graph.symbolic import Int, Number, Shape
from .routines import Routine


@dataclass(eq=False)
class Buffer:
    """`size` bytes in the arena, in a caller's array, in a constant or in the argument table."""

    size: Int
    allocation: Int = Allocation.ARENA.value
    #: A constant, which never moves: a slot that points into it is an ordinary word.
    data: np.ndarray | None = None
    #: Numbers of the shape program, which are inlined in the block of each task that reads them.
    numbers: tuple[Number, ...] | None = None
    #: Other expressions for `size`, which a check of Bind holds equal to it.
    equal_sizes: set[Int] = field(default_factory=set)

    @property
    def is_scratch(self) -> bool:
        return self.data is None and self.allocation == Allocation.ARENA


@dataclass(frozen=True)
class Slice:
    """A tensor's place in a buffer. As a word of an argument block, it is an address."""

    buffer: Buffer
    dtype: np.dtype
    layout: Layout

    @staticmethod
    def new(type_: TensorType) -> Slice:
        size = sym.product(type_.shape) * type_.dtype.itemsize
        return Slice(Buffer(size), type_.dtype, Layout.dense(type_.shape))

    @staticmethod
    def of_array(array: np.ndarray) -> Slice:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Slice(Buffer(array.nbytes, data=array), array.dtype, Layout(array.shape, strides))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def count(self) -> Int:
        return sym.product(self.shape)

    @property
    def offset(self) -> Int:
        """In bytes, as are `strides`."""
        return self.layout.offset * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.layout.strides)

    @property
    def fills_buffer(self) -> bool:
        whole = self.count * self.dtype.itemsize in {self.buffer.size, *self.buffer.equal_sizes}
        return whole and self.layout.offset == 0 and self.layout.is_dense

    def with_layout(self, layout: Layout) -> Slice:
        return replace(self, layout=layout)

    def broadcast_to(self, shape: Shape) -> Slice:
        return self.with_layout(self.layout.broadcast_to(shape))


Word: TypeAlias = "Int | Slice | Routine"


@dataclass(eq=False)
class Task:
    """One call of a kernel over `blocks` blocks. With none it is skipped."""

    name: str
    routine: Routine
    arguments: Sequence[Word]
    reads: Sequence[Slice]
    writes: Sequence[Slice]
    blocks: Int
    #: An estimate in CPU cycles, which decides whether the workers help.
    work: Int
    #: Makes the error from the task's place, the kernel's status and its argument block.
    failure: Callable[[str, int, np.ndarray], Exception] | None = None
    place: str = ""


def record(columns: np.dtype, /, **values: Any) -> list[Word]:
    """`values` in the order of `columns`."""
    names = columns.names or ()
    assert values.keys() == set(names), values.keys() ^ set(names)
    return [values[name] for name in names]
