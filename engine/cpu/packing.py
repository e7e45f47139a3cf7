"""Lays matrices out in panels: constants once for all variants, and others by a task."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from ...base.abi import record
from ...graph import symbolic as sym
from ...graph.shapes import TensorType, is_static
from ...jit_kernels.layouts.arguments import PACK
from ..lowering.emitter import Emitter
from ..lowering.immediate import run_now
from ..native.allocation import allocate
from ..native.routines import built_in
from ..store import weights
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task


def packed(emitter: Emitter, matrices: BufferSlice, width: int) -> BufferSlice:
    """Packs [count, depth, columns] into zero-padded panels [count * panels, depth, width].

    Constants are packed once, for all variants. Anything else is packed by a task.
    """
    count, depth, columns = matrices.shape
    shape = count * sym.ceil_divide(columns, width), depth, width
    if not is_fixed(matrices):
        out = BufferSlice.new(TensorType(matrices.dtype, shape))
        emitter.emit(_pack(matrices, out))
        return out
    constants, source = emitter.context.constants, matrices.buffer
    key = source.address + matrices.offset, matrices.dtype, matrices.shape, matrices.strides, width
    entries = constants.packed
    if key not in entries or entries[key][0]() is None:
        sizes: Any = shape
        size = math.prod(sizes) * matrices.dtype.itemsize
        panels = allocate(size)[:size].view(matrices.dtype).reshape(sizes)
        run_now([_pack(matrices, BufferSlice.of_array(panels))])
        # Weakly, so that weights which a pass made go once they are packed.
        entries[key] = weakref.ref(_owner(source.data)), weights.keep(panels)
    return BufferSlice.of_array(entries[key][1])


def _owner(view: Any) -> np.ndarray:
    """Returns the array that lives as long as any view of the memory of `view`."""
    owner = view
    while (view := getattr(view, "base", None)) is not None:
        owner = view if isinstance(view, np.ndarray) else owner
    return owner


def is_fixed(operand: BufferSlice) -> bool:
    """Whether the elements of `operand` are known at compile time."""
    numbers = operand.offset, *operand.shape, *operand.strides
    return operand.buffer.data is not None and is_static(numbers)


def _pack(matrices: BufferSlice, out: BufferSlice) -> Task:
    matrix_stride, down, across = matrices.strides
    arguments = record(
        PACK,
        matrix=matrices,
        out=out,
        depth=matrices.shape[1],
        columns=matrices.shape[2],
        width=out.shape[2],
        matrix_stride=matrix_stride,
        depth_stride=down,
        column_stride=across,
    )
    return Task(
        name="Pack",
        routine=built_in("cpu.matmul", "pack", out.dtype.name),
        arguments=arguments,
        reads=[matrices],
        writes=[out],
        blocks=out.shape[0],
        work=out.count,
    )
