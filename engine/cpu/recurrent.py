"""Recurrent layers: the packing of their weights, and tiling."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.layout import Layout
from ...graph.shapes import TensorType, is_static
from ...jit_kernels.arguments import PACK, PANEL_VECTORS
from ...jit_kernels.host import host
from ...jit_kernels.sequential_arguments import RECURRENCE
from ..launching import launch
from ..lowering import Lowering
from ..registry import Format, kernel_for
from ..routines import Routine, built_in, kernel_module
from ..tasks import Slice, Task, record

_DENSE, _STRIDED = Format.DENSE, Format.STRIDED
# What the activations of one vector of one gate take.
_CYCLES_PER_GATE = 16


@kernel_for(
    ops.Recurrence,
    device="cpu",
    dtypes=["float32", "float64", "int64"],
    formats=[_DENSE, _STRIDED, _DENSE, _STRIDED, _DENSE],
)
def lower_recurrence(
    lowering: Lowering,
    node: Any,
    projected: Slice,
    weights: Slice,
    extras: Slice,
    lengths: Slice,
    *states: Slice,
) -> list[Slice]:
    op, out = node.op, lowering.as_read(node.outputs[0])
    finals = [Slice.new(value.type) for value in node.outputs[1:]]
    steps, directions, batch, units = out.shape
    packed = _packed(lowering, weights)
    _, panels, _, width = packed.shape
    blocks = directions * sym.ceil_divide(batch, host().tile_rows)
    scratch = Slice.new(TensorType(out.dtype, (blocks, 2, host().tile_rows, panels * width)))
    arguments = record(
        RECURRENCE,
        projected=projected,
        weights=packed,
        extras=extras,
        lengths=lengths,
        first_hidden=states[0],
        first_cell=states[-1],
        out=out,
        hidden=finals[0],
        cell=finals[-1],
        scratch=scratch,
        steps=steps,
        batch=batch,
        directions=directions,
        units=units,
        panels=panels,
        backward=sum(flag << direction for direction, flag in enumerate(op.backward)),
        extras_per_direction=extras.shape[1] * extras.dtype.itemsize,
        lengths_per_row=lengths.strides[0],
        out_per_step=out.strides[0],
        out_per_direction=out.strides[1],
        out_per_row=out.strides[2],
        culprit=0,
    )
    task = Task(
        name=op.name,
        routine=_routine(op, out.dtype),
        arguments=arguments,
        reads=[projected, packed, extras, lengths, *states],
        writes=[out, *finals, scratch],
        blocks=blocks,
        work=steps * directions * batch * panels * PANEL_VECTORS * (units + _CYCLES_PER_GATE),
        failure=_bad_length,
    )
    lowering.emit(task)
    return [out, *finals]


def _routine(op: ops.Recurrence, dtype: np.dtype) -> Routine:
    # One kernel serves both directions, unless their activations differ.
    activations = tuple(dict.fromkeys(op.activations))
    parameters = dtype.name, op.cell, op.gates, activations, op.clip, op.alternative
    return Routine(
        f"{op.name} {dtype}",
        f"recurrent.recurrence{parameters}",
        lambda: kernel_module("recurrent").recurrence(*parameters),
    )


def _bad_length(place: str, status: int, block: np.ndarray) -> Exception:
    args = block[: len(RECURRENCE.names or ())].view(RECURRENCE)[0]
    return InputError(
        f"{place}: expected sequence lengths from 0 to {args['steps']}, got {args['culprit']}"
    )


def _packed(lowering: Lowering, weights: Slice) -> Slice:
    """The weights as [directions, panels, units, width]: once if constant, and else on each run."""
    directions, units, columns = weights.shape
    width = PANEL_VECTORS * host().vector_bytes // weights.dtype.itemsize
    shape: Any = directions, sym.ceil_divide(columns, width), units, width
    data, layout = weights.buffer.data, (weights.offset, *weights.shape, *weights.strides)
    if data is None or not is_static(layout):
        panels = Slice.new(TensorType(weights.dtype, shape))
        for task in _packing(weights, panels):
            lowering.emit(task)
        return panels
    constants, key = lowering.target.constants, (ops.Recurrence, data.ctypes.data, layout)
    if key not in constants.packed:
        memory = constants.slab.take(np.prod(shape) * data.itemsize).view(data.dtype).reshape(shape)
        launch(_packing(weights, Slice.of_array(memory)))
        constants.packed[key] = data, memory
    return Slice.of_array(constants.packed[key][1])


def _packing(weights: Slice, panels: Slice) -> list[Task]:
    directions: Any = panels.shape[0]
    tasks = []
    for direction in range(directions):
        matrix, out = _entry(weights, direction), _entry(panels, direction)
        arguments = record(
            PACK,
            matrix=matrix,
            out=out,
            depth=matrix.shape[0],
            columns=matrix.shape[1],
            depth_stride=matrix.strides[0],
            column_stride=matrix.strides[1],
        )
        task = Task(
            name="Pack",
            routine=built_in("matmul", "pack", out.dtype.name),
            arguments=arguments,
            reads=[matrix],
            writes=[out],
            blocks=out.shape[0],
            work=out.count // host().lanes,
        )
        tasks.append(task)
    return tasks


def _entry(array: Slice, index: int) -> Slice:
    first, *strides = array.layout.strides
    offset = array.layout.offset + index * first
    return array.with_layout(Layout(array.shape[1:], tuple(strides), offset))
