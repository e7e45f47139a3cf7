"""Carries out the nodes of a segment's uploads: their room, their slots and their commands."""

from __future__ import annotations

from collections.abc import Sequence

from ...abi import Flow, Stream
from ...graph.symbolic import Int
from ..tasks.buffers import BufferSlice
from ..tasks.flows import UploadBatch
from ..tasks.steps import Inlined, Step, Transfer, Upload
from .nodes import Alloc, LaunchCopy, Publish


class Uploads:
    """One transfer for all that Bind finds small, and one for each tensor that it finds large."""

    def __init__(self, device: str, launches: Sequence[LaunchCopy]) -> None:
        self.batch = UploadBatch(device)
        self._shared = self._transfer(self.batch.shared_bytes, 0, "upload (shared)")
        self._alone: list[Step] = []
        #: The transfers that may carry each launch's bytes.
        self.made: dict[LaunchCopy, list[Step]] = {}
        for launch in launches:
            publish = launch.source(Publish)
            self.batch.flows.append(publish.source(Alloc).flow)
            self._publish(publish)
            self.made[launch] = self._launch(launch)

    @property
    def transfers(self) -> list[Step]:
        return [self._shared, *self._alone] if self._alone else []

    def _publish(self, node: Publish) -> None:
        flow, batch = node.flow, self.batch
        for tensor in flow.moving:
            source, target = tensor.upload.source.buffer, tensor.upload.target.buffer
            source.batch, target.batch = batch.pinned, batch.arrived
            source.offset = target.offset = tensor.offset
            target.is_inlined = flow.by_value * tensor.travels(Flow.INLINED)
        moved = {tensor.upload.target.buffer for tensor in flow.moving}
        for launch in node.carriers:
            if any(slice_.buffer in moved for slice_ in launch.reads):
                ends = self._ends(flow.window_bytes, flow.window_offset)
                launch.inlined += (Inlined(flow, *ends),)

    def _launch(self, node: LaunchCopy) -> list[Step]:
        made: list[Step] = []
        for tensor in node.flow.moving:
            upload, size = tensor.upload, tensor.upload.target.size
            alone = tensor.travels(Flow.SPILLED_ALONE) * size
            own = self._transfer(alone, tensor.offset, "upload")
            own.location = upload.location
            _carry(own, upload, alone)
            _carry(self._shared, upload, size - alone - upload.target.buffer.is_inlined * size)
            self._alone.append(own)
            made += [self._shared, own]
        return made

    def _ends(self, size: Int, offset: Int) -> tuple[BufferSlice, BufferSlice]:
        return (
            BufferSlice.of_bytes(self.batch.pinned, size, offset),
            BufferSlice.of_bytes(self.batch.arrived, size, offset),
        )

    def _transfer(self, size: Int, offset: Int, name: str) -> Transfer:
        source, target = self._ends(size, offset)
        return Transfer(
            name=name, device=target.device, stream=Stream.UPLOAD, source=source, target=target
        )


def _carry(step: Transfer, upload: Upload, size: Int) -> None:
    step.reads = [*step.reads, BufferSlice.of_bytes(upload.source.buffer, size)]
    step.writes = [*step.writes, BufferSlice.of_bytes(upload.target.buffer, size)]
