"""Decides when a result may share memory with an operand, an argument or an output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...graph import ops
from ...graph.ir import Value
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice
from .liveness import Liveness
from .transfers import Transfers
from .writer import StepWriter


class Aliasing:
    def __init__(self, writer: StepWriter, liveness: Liveness, transfers: Transfers) -> None:
        self._writer, self._liveness, self._transfers = writer, liveness, transfers
        #: The buffers of updated inputs, with the version that each must hold in the end.
        self.updated: dict[Buffer, Value] = {}

    def may_overwrite(self, buffer: Buffer) -> bool:
        return buffer.is_scratch and self._liveness.is_dying(buffer)

    def writable(
        self, operands: Sequence[BufferSlice], positions: Sequence[int]
    ) -> list[BufferSlice]:
        """`operands`, where those at `positions` are dense and may be overwritten."""
        result = list(operands)
        for position in positions:
            chosen = result[position]
            is_own = chosen.buffer.is_scratch or chosen.buffer in self.updated
            if not (is_own and self._liveness.is_dying(chosen.buffer) and chosen.layout.is_dense):
                result[position] = self._writer.copy(chosen, "a new array to update")
                continue
            for other, operand in enumerate(result):
                if other != position and operand.buffer is chosen.buffer:
                    result[other] = self._writer.copy(operand, "it overlaps an updated array")
        return result

    def reusing(self, operands: Sequence[BufferSlice], value: Value) -> BufferSlice:
        """For an elementwise result: the buffer of an operand that dies here, or a new one."""
        fresh = BufferSlice.new(value.type, operands[0].device)
        for operand in operands:
            buffer = operand.buffer
            if (
                (buffer.is_scratch or self.updated.get(buffer) is value)
                and not buffer.is_upload
                and self._liveness.is_dying(buffer)
                and operand.fills_buffer
                and (operand.shape, operand.dtype.itemsize) == (fresh.shape, fresh.dtype.itemsize)
                and all(other == operand for other in operands if other.buffer is buffer)
            ):
                return BufferSlice(buffer, fresh.dtype, fresh.layout)
        return fresh

    def as_read(self, value: Value, device: str) -> BufferSlice:
        """A new slice with dense rows, whose other axes are in the order that its reader wants."""
        reader = self._liveness.only_reader(value)
        op = reader.op if reader else None
        if not isinstance(op, ops.Transpose) or op.order[-1] != value.rank - 1:
            return BufferSlice.new(value.type, device)
        stored = BufferSlice.new(TensorType(value.dtype, op.permute(value.shape)), device)
        return stored.with_layout(op.inverse.layout(stored.layout))

    def deliver(self, result: BufferSlice, device: str, allocation: Int) -> BufferSlice:
        """Makes `result`, or a copy if it is not free to go, the whole of an output."""
        result = self._transfers.on_device(result, device)
        if not result.is_movable or result.buffer.memory_space is not None:
            result = self._writer.copy(result, "an output needs memory of its own")
        result.buffer.allocation = allocation
        return result

    def write_back(self, updates: Mapping[BufferSlice, Value]) -> None:
        """Brings each updated input its last version, unless that was computed in place."""
        pending = {}
        for argument, value in updates.items():
            source = self._transfers.on_device(self._liveness.slice_of(value), argument.device)
            if source.buffer is argument.buffer and source.fills_buffer:
                continue
            if source.buffer in self.updated:
                source = self._writer.copy(source, "it overlaps an updated input")
            pending[argument] = source
        for argument, source in pending.items():
            self._writer.copy(source, "an update reaches the caller's array", argument)
