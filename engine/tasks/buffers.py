"""Buffers, the slices of them that hold tensors, and the allocations that they lie in."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ...base.abi import Allocation
from ...base.device_names import CPU, arena_of, ordinal_of
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.shapes import TensorType
from ...graph.symbolic import Int, Number, Shape


@dataclass(eq=False)
class Buffer:
    """A run of `size` bytes: in an arena, persistent, the caller's, constant or inlined."""

    size: Int
    allocation: Int = Allocation.ARENA.value
    device: str = CPU
    #: A constant, which never moves: a slot that points into it is an ordinary word. On a GPU,
    #: `data` is the host's array and `address` that of the copy.
    data: np.ndarray | None = None
    address: int = 0
    is_upload: bool = False
    #: An uploaded tensor lies at `offset` in its segment's batch or in its room, once laid out.
    batch: Buffer | None = None
    offset: Int = 0
    #: Set on such a room: its batch. Only a large tensor's room has bytes; others lie in the batch.
    within: Buffer | None = None
    #: Whether the bytes travel in their readers' launch arguments, so that none arrive here.
    is_inlined: Int = 0
    #: A part of a concatenation lies at `offset` in the result.
    whole: Buffer | None = None
    #: Numbers of the shape program, which are inlined in the block of each task that reads them.
    numbers: tuple[Number, ...] | None = None
    #: Other expressions for `size`, which a check of Bind holds equal to it.
    equal_sizes: set[Int] = field(default_factory=set)
    #: Set if it is persistent: its kind of memory, as the number of the arena that has that kind.
    memory_space: int | None = None

    @property
    def root(self) -> Buffer:
        """The concatenation's buffer that this one is a part of, or else itself."""
        return self.whole or self

    @property
    def outermost(self) -> Buffer:
        """The buffer that Bind gives an offset to. This one lies at `offset` within it."""
        return self.batch or self.root

    @property
    def arena(self) -> Int:
        return self.allocation if self.memory_space is None else self.memory_space

    @property
    def is_scratch(self) -> bool:
        return self.data is None and self.arena == arena_of(self.device)


@dataclass(frozen=True)
class BufferSlice:
    """A strided tensor in a buffer. As a word of an argument block, it is an address."""

    buffer: Buffer
    dtype: np.dtype
    layout: Layout

    @staticmethod
    def new(type_: TensorType, device: str = CPU) -> BufferSlice:
        size = sym.product(type_.shape) * type_.dtype.itemsize
        return BufferSlice(
            Buffer(size, arena_of(device), device), type_.dtype, Layout.dense(type_.shape)
        )

    @staticmethod
    def of_array(array: np.ndarray) -> BufferSlice:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return BufferSlice(
            Buffer(array.nbytes, data=array, address=array.ctypes.data),
            array.dtype,
            Layout(array.shape, strides),
        )

    @staticmethod
    def of_bytes(buffer: Buffer, size: Int, offset: Int = 0) -> BufferSlice:
        return BufferSlice(buffer, np.dtype(np.uint8), Layout.dense((size,), offset))

    @staticmethod
    def of_device_state(device: str, offset: int = 0) -> BufferSlice:
        """Returns an address in the frame's record for an accelerator."""
        return BufferSlice.of_bytes(Buffer(0, Allocation.GPUS + ordinal_of(device)), 0, offset)

    @property
    def device(self) -> str:
        return self.buffer.device

    @property
    def size(self) -> Int:
        """The size of the elements in bytes."""
        return self.count * self.dtype.itemsize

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
        """The offset of the first element in bytes. `strides` are in bytes too."""
        return self.layout.offset * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.layout.strides)

    @property
    def fills_buffer(self) -> bool:
        whole = self.size in {self.buffer.size, *self.buffer.equal_sizes}
        return whole and self.layout.offset == 0 and self.layout.is_dense

    @property
    def is_broadcast(self) -> bool:
        """Whether the slice repeats its elements along an axis."""
        pairs = zip(self.shape, self.layout.strides, strict=True)
        return any(size != 1 and stride == 0 for size, stride in pairs)

    @property
    def is_movable(self) -> bool:
        """Whether the slice is all of a buffer that may be given another allocation."""
        return self.buffer.is_scratch and self.fills_buffer and not self.buffer.is_upload

    @property
    def extent(self) -> tuple[Int, Int]:
        """The byte range from the lowest element to past the highest, unless there is none."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            low += sym.minimum(stride, 0) * (size - 1)
            high += sym.maximum(stride, 0) * (size - 1)
        return low, high + self.dtype.itemsize

    def with_layout(self, layout: Layout) -> BufferSlice:
        return replace(self, layout=layout)

    def as_parts(self, dtype: np.dtype) -> BufferSlice:
        """Reinterprets the bytes as `dtype`. A narrower dtype adds a last axis."""
        layout, parts = self.layout, self.dtype.itemsize // dtype.itemsize
        if parts > 1:
            strides = (*(stride * parts for stride in layout.strides), 1)
            layout = Layout((*layout.shape, parts), strides, layout.offset * parts)
        return BufferSlice(self.buffer, dtype, layout)

    def broadcast_to(self, shape: Shape) -> BufferSlice:
        return self.with_layout(self.layout.broadcast_to(shape))
