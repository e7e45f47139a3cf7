"""Decides when a result may share memory with an operand, an argument or an output."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from ...graph import ops
from ...graph.ir import Value
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice
from .liveness import BufferLiveness
from .transfers import Transfers
from .writer import StepWriter


class Aliasing:
    def __init__(self, writer: StepWriter, liveness: BufferLiveness, transfers: Transfers) -> None:
        self._writer, self._liveness, self._transfers = writer, liveness, transfers
        #: What the graph must leave in some memory that it is given: by buffer, and by value.
        self._updated: dict[Buffer, tuple[BufferSlice, Value]] = {}
        self._targets: dict[Value, BufferSlice] = {}

    def expect(self, updates: Iterable[tuple[BufferSlice, Value]]) -> None:
        """Declares dense slices that nodes may update in place, and their values at the end."""
        self._updated = {target.buffer: (target, value) for target, value in updates}
        self._targets = {value: target for target, value in self._updated.values()}

    def is_updated(self, buffer: Buffer) -> bool:
        return buffer in self._updated

    def may_overwrite(self, buffer: Buffer) -> bool:
        return buffer.is_scratch and self._liveness.is_dying(buffer)

    def writable(
        self, operands: Sequence[BufferSlice], positions: Sequence[int]
    ) -> list[BufferSlice]:
        """Returns `operands`, with those at `positions` dense and safe to overwrite."""
        result = list(operands)
        rescue = functools.partial(self._writer.copy, reason="it overlaps an updated array")
        for position in positions:
            chosen = result[position]
            is_own = chosen.buffer.is_scratch or chosen.buffer in self._updated
            if not (
                is_own and chosen.layout.is_dense and self._liveness.free(chosen.buffer, rescue)
            ):
                result[position] = self._writer.copy(chosen, "a new array to update")
                continue
            for other, operand in enumerate(result):
                if other != position and operand.buffer is chosen.buffer:
                    result[other] = rescue(operand)
        return result

    def reusing(
        self,
        operands: Sequence[BufferSlice],
        value: Value,
        device: str,
        spared: Collection[Buffer] = (),
        only_scratch: bool = False,
    ) -> BufferSlice:
        """Picks an elementwise result's slice: its final place, a dying operand or a new one."""
        fresh = BufferSlice.new(value.type, device)
        final = [self._targets[value]] if value in self._targets and not only_scratch else []
        for place in (*final, *(x for x in operands if x.buffer.is_scratch)):
            buffer = place.buffer
            if (
                buffer not in spared
                and not buffer.is_upload
                and self._liveness.is_dying(buffer)
                and (place.device, place.fills_buffer) == (device, True)
                and (place.shape, place.dtype.itemsize) == (fresh.shape, fresh.dtype.itemsize)
                and all(other == place for other in operands if other.buffer is buffer)
            ):
                return BufferSlice(buffer, fresh.dtype, fresh.layout)
        return fresh

    def as_read(self, value: Value, device: str) -> BufferSlice:
        """Returns a new slice with dense rows, its other axes ordered as its reader wants."""
        reader = self._liveness.only_reader(value)
        op = reader.op if reader else None
        if not isinstance(op, ops.Transpose) or op.order[-1] != value.rank - 1:
            return BufferSlice.new(value.type, device)
        stored = BufferSlice.new(TensorType(value.dtype, op.permute(value.shape)), device)
        return stored.with_layout(op.inverse.layout(stored.layout))

    def deliver(self, result: BufferSlice, device: str, allocation: Int) -> BufferSlice:
        """Puts `result` in an output's `allocation`, by a copy if its buffer cannot move."""
        result = self._transfers.on_device(result, device)
        if not result.is_movable or result.buffer.memory_space is not None:
            result = self._writer.copy(result, "an output needs memory of its own")
        result.buffer.allocation = allocation
        return result

    def write_back(self) -> None:
        """Brings each expected value to its slice, unless it was computed in place."""
        pending = {}
        for target, value in self._updated.values():
            source = self._transfers.on_device(self._liveness.slice_of(value), target.device)
            if source == target or (source.buffer is target.buffer and source.fills_buffer):
                continue
            if source.buffer in self._updated:
                source = self._writer.copy(source, "it overlaps an updated input")
            pending[target] = source
        for target, source in pending.items():
            self._writer.copy(source, "an update reaches the caller's array", target)
