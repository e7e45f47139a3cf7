"""Which kernel runs an op on a device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from ...errors import UnsupportedError
from ...graph.ir import Node, Op
from ...graph.ops.fused import TakesEpilogue


def _dtypes(names: str) -> tuple[np.dtype, ...]:
    return tuple(map(np.dtype, names.split()))


REAL = _dtypes("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64")
COMPLEX = _dtypes("complex64 complex128")


ANY_DEVICE = "any device"


class Format(Enum):
    """How a kernel needs an operand to lie. Lowering copies one that does not."""

    STRIDED = "strided"
    DENSE = "dense"


@dataclass(frozen=True)
class KernelEntry:
    device: str
    #: By name, since NumPy knows bfloat16 only once a model brings it. None takes every dtype.
    dtypes: tuple[str, ...] | None
    #: By operand. The last holds for the rest.
    formats: tuple[Format, ...]
    #: `lower(lowering, node, *operands)` emits the node's tasks and returns its results' slices.
    lower: Callable[..., Any]

    def format(self, position: int) -> Format:
        return self.formats[min(position, len(self.formats) - 1)]

    def __str__(self) -> str:
        dtypes = "any dtype" if self.dtypes is None else ", ".join(self.dtypes)
        return f"{self.device} ({dtypes})"


_Lower = TypeVar("_Lower", bound=Callable[..., Any])
_entries: defaultdict[type[Op], list[KernelEntry]] = defaultdict(list)


def kernel_for(
    *ops: type[Op],
    device: str,
    dtypes: Sequence[Any] | None = None,
    formats: Sequence[Format] = (Format.STRIDED,),
) -> Callable[[_Lower], _Lower]:
    def register(lower: _Lower) -> _Lower:
        taken = None if dtypes is None else tuple(map(_name, dtypes))
        for op in ops:
            _entries[op].append(KernelEntry(device, taken, tuple(formats), lower))
        return lower

    return register


@functools.cache
def _name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _dtypes_of(node: Node) -> list[str]:
    # An epilogue is a loop, which takes any dtype, and the op before it has that of the result.
    inputs = () if isinstance(node.op, TakesEpilogue) and node.op.epilogue else node.inputs
    return list(dict.fromkeys(_name(value.dtype) for value in (*inputs, *node.outputs)))


def find(node: Node, device: str) -> KernelEntry | None:
    for entry in _entries[type(node.op)]:
        takes = entry.dtypes is None or set(_dtypes_of(node)) <= set(entry.dtypes)
        if takes and entry.device in (ANY_DEVICE, device.partition(":")[0]):
            return entry
    return None


def select(node: Node, device: str) -> KernelEntry:
    if entry := find(node, device):
        return entry
    entries, dtypes = _entries[type(node.op)], _dtypes_of(node)
    raise UnsupportedError(
        f"{node.location}: no {device} kernel of {node.op.name} takes {', '.join(dtypes)}; "
        f"there are kernels for {'; '.join(map(str, entries)) or 'no device'}"
    )
