"""Moves tensors between devices."""

from __future__ import annotations

from dataclasses import replace

from ...base.abi import Allocation, Stream
from ...base.device_names import CPU
from ...graph.shapes import TensorType
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Transfer
from ..tasks.steps import Upload
from .context import Constants
from .liveness import BufferLiveness
from .writer import StepWriter


def pinned(type_: TensorType) -> BufferSlice:
    made = BufferSlice.new(type_)
    made.buffer.allocation = Allocation.PINNED.value
    return made


class Transfers:
    def __init__(self, writer: StepWriter, liveness: BufferLiveness, constants: Constants) -> None:
        self._writer, self._liveness, self._constants = writer, liveness, constants
        #: The copies that the present section has made, by their source and device.
        self._copies: dict[tuple[BufferSlice, str], BufferSlice] = {}

    def end_section(self) -> None:
        self._copies.clear()

    def on_device(self, source: BufferSlice, device: str) -> BufferSlice:
        """Returns `source` on `device`. Placement leaves constants and sizes for this to move."""
        buffer = source.buffer
        if buffer.device == device:
            return source
        if buffer.data is not None and device == CPU:
            return replace(source, buffer=BufferSlice.of_array(buffer.data).buffer)
        if buffer.data is not None:
            address = self._constants.address_on(device, buffer.data)
            return replace(source, buffer=replace(buffer, device=device, address=address))
        if (source, device) not in self._copies:
            self._copies[source, device] = copy = self.transfer(source, device, always=True)
            self._liveness.pin([copy.buffer])
        return self._copies[source, device]

    def transfer(self, source: BufferSlice, device: str, always: bool) -> BufferSlice:
        """Emits a copy of `source` to another device, and returns its result.

        The host's end is pinned memory, so that the GPU can reach it later.
        """
        if source.device == CPU:
            staging = self._writer.copy(source, "into pinned memory", pinned(source.type))
            return self.upload(staging, device, always)
        source = self._writer.dense(source, "a transfer takes a dense array")
        target = pinned(source.type) if device == CPU else BufferSlice.new(source.type, device)
        step = Transfer(name="peer copy", source=source, target=target, reads=[source])
        step.device, step.stream = device, Stream.UPLOAD
        if device == CPU:
            step.name, step.device, step.stream = "download", source.device, Stream.DOWNLOAD
        step.writes, step.reason = [target], f"{source.device} to {device}"
        self._writer.emit(step)
        return target

    def upload(self, staging: BufferSlice, device: str, always: bool = True) -> BufferSlice:
        """Emits an upload of `staging`: a whole buffer of pinned memory that nothing else reads."""
        target = BufferSlice.new(staging.type, device)
        target.buffer.is_upload = True
        step = Upload(source=staging, target=target, always=always, device=device, reads=[staging])
        step.writes, step.reason = [target], f"{CPU} to {device}"
        self._writer.emit(step)
        return target

    def out_of_batch(self, source: BufferSlice) -> BufferSlice:
        """Returns `source` in memory of its own, which an upload in its segment's batch lacks."""
        buffer = source.buffer
        if not buffer.is_upload:
            return source
        key = (whole := BufferSlice.of_bytes(buffer, buffer.size)), buffer.device
        if key not in self._copies:
            self._copies[key] = self._writer.copy(whole, "it outlasts its section")
        self._liveness.inherit(self._copies[key].buffer, buffer)
        return replace(source, buffer=self._copies[key].buffer)
