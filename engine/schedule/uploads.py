"""Carries out the nodes of a segment's uploads: their room, their slots and their commands."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.abi import Flow, Stream
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.commands import Inlined, Transfer
from ..tasks.flows import UploadBatch
from ..tasks.steps import Step, Upload
from .nodes import Alloc, LaunchCopy, Publish


class Uploads:
    """A segment's transfers: one for all tensors that Bind finds small, and one per large one.

    A large one arrives in a room of its own, which lasts from that transfer to its `FreeMemory`.
    """

    def __init__(self, device: str, launches: Sequence[LaunchCopy]) -> None:
        self.batch = UploadBatch(device)
        self.shared = self._transfer("upload (shared)", *self._ends(self.batch.shared_bytes, 0))
        #: The transfers of large tensors.
        self.alone: list[Transfer] = []
        #: The transfers that may carry each launch's bytes.
        self.made: dict[LaunchCopy, list[Step]] = {}
        for launch in launches:
            publish = launch.source(Publish)
            self.batch.flows.append(publish.source(Alloc).flow)
            self._publish(publish)
            self.made[launch] = self._launch(launch)

    def _publish(self, node: Publish) -> None:
        flow, batch = node.flow, self.batch
        for tensor in flow.moving:
            source, target = tensor.upload.source.buffer, tensor.upload.target.buffer
            is_alone = tensor.travels(Flow.SPILLED_ALONE)
            size, arrived = is_alone * tensor.upload.target.size, batch.arrived
            source.batch, source.offset = batch.pinned, tensor.offset
            target.batch = Buffer(size, arrived.allocation, arrived.device, within=arrived)
            target.offset = (1 - is_alone) * tensor.offset
            target.is_inlined = flow.by_value * tensor.travels(Flow.INLINED)
            arrived.size -= size
        moved = {tensor.upload.target.buffer for tensor in flow.moving}
        for launch in node.carriers:
            if any(slice_.buffer in moved for slice_ in launch.reads):
                ends = self._ends(flow.window_bytes, flow.window_offset)
                launch.inlined += (Inlined(flow, *ends),)

    def _launch(self, node: LaunchCopy) -> list[Step]:
        made: list[Step] = []
        for tensor in node.flow.moving:
            upload, size = tensor.upload, tensor.upload.target.size
            room = upload.target.buffer.outermost
            source, _ = self._ends(room.size, tensor.offset)
            own = self._transfer("upload", source, BufferSlice.of_bytes(room, room.size))
            own.location = upload.location
            _carry(own, upload, room.size)
            _carry(self.shared, upload, size - room.size - upload.target.buffer.is_inlined * size)
            self.alone.append(own)
            made += [self.shared, own]
        return made

    def _ends(self, size: Int, offset: Int) -> tuple[BufferSlice, BufferSlice]:
        return (
            BufferSlice.of_bytes(self.batch.pinned, size, offset),
            BufferSlice.of_bytes(self.batch.arrived, size, offset),
        )

    @staticmethod
    def _transfer(name: str, source: BufferSlice, target: BufferSlice) -> Transfer:
        return Transfer(
            name=name, device=target.device, stream=Stream.UPLOAD, source=source, target=target
        )


def _carry(step: Transfer, upload: Upload, size: Int) -> None:
    step.reads = [*step.reads, BufferSlice.of_bytes(upload.source.buffer, size)]
    step.writes = [*step.writes, BufferSlice.of_bytes(upload.target.buffer, size)]
