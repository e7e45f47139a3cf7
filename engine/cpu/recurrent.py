"""Recurrent layers, in blocks of one direction of a few sequences."""

from __future__ import annotations

import numpy as np

from ...base.abi import record
from ...errors import InputError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.shapes import TensorType
from ...jit_kernels.layouts.arguments import PANEL_VECTORS
from ...jit_kernels.layouts.host import host
from ...jit_kernels.layouts.sequential import RECURRENCE
from ..lowering.emitter import Emitter, lowers
from ..native.routines import Routine, built_in
from ..plan.failures import Fault, MessageField
from ..targets.kernels import Format
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .packing import packed

_DENSE, _STRIDED = Format.DENSE, Format.STRIDED
# The cycles that the activations of one vector of one gate take.
_CYCLES_PER_GATE = 16
_BAD_LENGTH = Fault(
    InputError,
    "expected sequence lengths from 0 to {}, got {}",
    (MessageField.of(RECURRENCE, "steps"), MessageField.of(RECURRENCE, "culprit")),
)


@lowers(
    ops.Recurrence,
    dtypes=["float32", "float64", "int64"],
    formats=[_DENSE, _STRIDED, _DENSE, _STRIDED, _DENSE],
)
def lower_recurrence(
    emitter: Emitter,
    op: ops.Recurrence,
    projected: BufferSlice,
    weights: BufferSlice,
    extras: BufferSlice,
    lengths: BufferSlice,
    *states: BufferSlice,
) -> list[BufferSlice]:
    out = emitter.result_as_read()
    finals = emitter.new_results()[1:]
    steps, directions, batch, units = out.shape
    width = PANEL_VECTORS * host().vector_bytes // out.dtype.itemsize
    panels, weights = sym.ceil_divide(weights.shape[2], width), packed(emitter, weights, width)
    blocks = directions * sym.ceil_divide(batch, host().tile_rows)
    scratch = BufferSlice.new(TensorType(out.dtype, (blocks, 2, host().tile_rows, panels * width)))
    arguments = record(
        RECURRENCE,
        projected=projected,
        weights=weights,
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
        reads=[projected, weights, extras, lengths, *states],
        writes=[out, *finals, scratch],
        blocks=blocks,
        work=steps * directions * batch * panels * PANEL_VECTORS * (units + _CYCLES_PER_GATE),
        failure=_BAD_LENGTH,
    )
    emitter.emit(task)
    return [out, *finals]


def _routine(op: ops.Recurrence, dtype: np.dtype) -> Routine:
    # One kernel serves both directions, unless their activations differ.
    activations = tuple(dict.fromkeys(op.activations))
    parameters = dtype.name, op.cell, op.gates, activations, op.clip, op.alternative
    return built_in("cpu.recurrent", "recurrence", *parameters)
