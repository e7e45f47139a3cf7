"""What a back end declares of each kernel: the ops, dtypes and formats that it takes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ...graph.ir import Node, Op
from ...graph.ops.fused import TakesEpilogue
from ..tasks.buffers import BufferSlice


def _dtypes(names: str) -> tuple[np.dtype, ...]:
    return tuple(map(np.dtype, names.split()))


REAL = _dtypes("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64")
COMPLEX = _dtypes("complex64 complex128")


class Format(Enum):
    """The layout that a kernel needs of an operand. Lowering copies one that lacks it."""

    STRIDED = "strided"
    DENSE = "dense"


@dataclass(frozen=True)
class KernelEntry:
    """A kernel's row in a back end's table, as the decorator `lowers` makes it."""

    ops: tuple[type[Op], ...]
    #: By name, since NumPy knows bfloat16 only once a model brings it. None takes every dtype.
    dtypes: tuple[str, ...] | None
    #: The format of each operand. The last holds for all the rest.
    formats: tuple[Format, ...]
    #: `lower(emitter, op, *operands)` emits the node's steps and returns its results' slices.
    lower: Callable[..., BufferSlice | Sequence[BufferSlice]]

    def format(self, position: int) -> Format:
        return self.formats[min(position, len(self.formats) - 1)]

    def takes(self, node: Node) -> bool:
        return self.dtypes is None or set(dtypes_of(node)) <= set(self.dtypes)

    def __str__(self) -> str:
        return "any dtype" if self.dtypes is None else ", ".join(self.dtypes)


class KernelTable:
    """The kernels of one kind of device. Of several that take a node, the first runs it."""

    def __init__(self, *entries: KernelEntry) -> None:
        self._by_op: defaultdict[type[Op], list[KernelEntry]] = defaultdict(list)
        for entry in entries:
            for op in entry.ops:
                self._by_op[op].append(entry)

    def of(self, op: Op) -> Iterable[KernelEntry]:
        return self._by_op.get(type(op), ())

    def find(self, node: Node) -> KernelEntry | None:
        return next((entry for entry in self.of(node.op) if entry.takes(node)), None)


@functools.cache
def dtype_name(dtype: np.dtype | type | str) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def dtypes_of(node: Node) -> list[str]:
    # An epilogue is a loop, which takes any dtype, and the op before it has that of the result.
    inputs = () if isinstance(node.op, TakesEpilogue) and node.op.epilogue else node.inputs
    return list(dict.fromkeys(dtype_name(value.dtype) for value in (*inputs, *node.outputs)))
