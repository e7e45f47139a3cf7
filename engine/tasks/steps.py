"""What lowering produces: buffers, slices of them, and the tasks that read and write those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from ...abi import Allocation, Flow, Kind, Stream
from ...graph import symbolic as sym
from ...graph.ir import CPU
from ...graph.layout import Layout
from ...graph.shapes import TensorType
from ...graph.symbolic import SIZE_LIMIT, Int, Number, Shape, Symbol
from ..native.routines import Routine


def ordinal_of(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def arena_of(device: str) -> int:
    return Allocation.ARENA.value if device == CPU else Allocation.GPU_ARENAS + ordinal_of(device)


@dataclass(eq=False)
class Buffer:
    """`size` bytes in an arena, a cell, a caller's array, a constant or the argument table."""

    size: Int
    allocation: Int = Allocation.ARENA.value
    device: str = CPU
    #: A constant, which never moves: a slot that points into it is an ordinary word. On a GPU,
    #: `data` is the host's array and `address` that of the copy.
    data: np.ndarray | None = None
    address: int = 0
    #: An uploaded tensor lies at `offset` in its segment's parcel.
    batch: Buffer | None = None
    offset: Int = 0
    #: A part of a concatenation lies at `offset` in the result.
    whole: Buffer | None = None
    #: Numbers of the shape program, which are inlined in the block of each task that reads them.
    numbers: tuple[Number, ...] | None = None
    #: Other expressions for `size`, which a check of Bind holds equal to it.
    equal_sizes: set[Int] = field(default_factory=set)
    #: Set if `allocation` is a cell: the arena whose kind of memory that holds.
    memory_space: int | None = None

    @property
    def root(self) -> Buffer:
        """The buffer that it is a part of, or itself."""
        return self.whole or self

    @property
    def placed(self) -> Buffer:
        """The buffer that Bind finds a place for. This one lies at `offset` there."""
        return self.batch or self.root

    @property
    def arena(self) -> Int:
        return self.allocation if self.memory_space is None else self.memory_space

    @property
    def is_scratch(self) -> bool:
        return self.data is None and self.arena == arena_of(self.device)


@dataclass(frozen=True)
class BufferSlice:
    """A tensor's place in a buffer. As a word of an argument block, it is an address."""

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

    @property
    def device(self) -> str:
        return self.buffer.device

    @property
    def size(self) -> Int:
        """In bytes."""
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
        """In bytes, as are `strides`."""
        return self.layout.offset * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.layout.strides)

    @property
    def fills_buffer(self) -> bool:
        whole = self.size in {self.buffer.size, *self.buffer.equal_sizes}
        return whole and self.layout.offset == 0 and self.layout.is_dense

    @property
    def extent(self) -> tuple[Int, Int]:
        """The bytes from its lowest element to past its highest, unless it is empty."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            low += sym.minimum(stride, 0) * (size - 1)
            high += sym.maximum(stride, 0) * (size - 1)
        return low, high + self.dtype.itemsize

    def with_layout(self, layout: Layout) -> BufferSlice:
        return replace(self, layout=layout)

    def broadcast_to(self, shape: Shape) -> BufferSlice:
        return self.with_layout(self.layout.broadcast_to(shape))


Word: TypeAlias = "Int | BufferSlice | Routine"


@dataclass(eq=False, kw_only=True)
class Step:
    """A piece of work, with the bytes that it uses. Order is derived from those."""

    name: str = ""
    reads: Sequence[BufferSlice] = ()
    writes: Sequence[BufferSlice] = ()
    #: Buffers that may be the same memory as one that it writes.
    aliases: Sequence[Buffer] = ()
    location: str = ""
    device: str = CPU
    stream: Stream = Stream.COMPUTE
    #: Set on a copy: why it is made.
    reason: str = ""
    #: "clean", "control" or "host", unless it is a kernel or a copy.
    category: str = ""

    @property
    def active(self) -> Int:
        """Whether there is anything to do."""
        return 1


@dataclass(eq=False, kw_only=True)
class Task(Step):
    """One call of a CPU kernel over `blocks` blocks: a row of the replay loop."""

    #: A Python function takes a copy of the block.
    routine: Routine | Callable[[list[int]], None]
    arguments: Sequence[Word]
    blocks: Int
    #: An estimate in CPU cycles, which decides whether the workers help.
    work: Int
    kind: Kind = Kind.KERNEL
    #: Of a task that stands for a step of another class.
    origin: Step | None = None
    #: Makes the error from the task's place, the kernel's status and its argument block.
    failure: Callable[[str, int, np.ndarray], Exception] | None = None

    @property
    def active(self) -> Int:
        return sym.less(0, self.blocks)


@dataclass(frozen=True)
class ByValue:
    """A scalar on the host as a parameter of a CUDA kernel."""

    source: BufferSlice


@dataclass(eq=False, kw_only=True)
class Launch(Step):
    """A CUDA kernel. `image` is an `engine.cuda.images.Image`."""

    image: Any
    arguments: Sequence[Word | ByValue]
    grid: Shape
    block: Shape
    shared_bytes: Int = 0

    @property
    def active(self) -> Int:
        return sym.every(*(sym.less(0, size) for size in self.grid))


@dataclass(eq=False, kw_only=True)
class Transfer(Step):
    """Dense bytes between a GPU and pinned memory or another GPU."""

    source: BufferSlice
    target: BufferSlice

    @property
    def active(self) -> Int:
        return sym.less(0, self.target.size)


@dataclass(eq=False, kw_only=True)
class Upload(Step):
    """A tensor that a GPU needs, staged in pinned memory. Bind decides how it travels.

    Unless `always`, a source that is already there would do, and a `resident` one is.
    """

    source: BufferSlice
    target: BufferSlice
    always: bool
    resident: bool = False
    flow: Symbol = field(default_factory=lambda: Symbol(0, max(Flow)))
    offset: Symbol = field(default_factory=lambda: Symbol(0, SIZE_LIMIT))


def record(columns: np.dtype, /, **values: Any) -> list[Word]:
    """`values` in the order of `columns`."""
    names = columns.names or ()
    assert values.keys() == set(names), values.keys() ^ set(names)
    return [values[name] for name in names]
