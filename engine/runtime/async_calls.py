"""Calls that involve device arrays or a stream. They return without waiting for device results."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...abi import Request
from ...errors import ThunklineError, UnsupportedError
from ...graph.ir import CPU
from ...graph.tracing import tree
from ...graph.tracing.tree import Tree
from ..devices import registry
from ..devices.interface import DeviceArgument
from ..devices.pending import MOST_PENDING, PendingWork
from ..plan.signature import CallSignature, Residency, Signatures
from . import validation
from .frames import Frame
from .instances import Instance

# Enough for the host to fill one frame while the GPU works on others. Each has its own arenas.
_MOST_BUSY_FRAMES = 2
# Up to this many streams get a frame each, so that their calls need not wait for each other.
_MOST_STREAMS = 8

#: `Executable._enter`.
Enter = Callable[[Frame, CallSignature, tuple[Any, ...], tuple[Any, ...], Any, int], Any]


def stand_ins(items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([item.stand_in if type(item) is DeviceArgument else item for item in items])


def new_outputs(instance: Instance, leaves: Sequence[Any], stream: int) -> list[Any]:
    """For the sizes that are bound. One on a GPU is of the library of the first device input."""
    like = next((leaf.source for leaf in leaves if isinstance(leaf, DeviceArgument)), None)
    outputs = []
    for output, shape in zip(instance.plan.schedule.outputs, instance.output_shapes, strict=True):
        dtype = output.type.dtype
        if output.alias is not None:
            outputs.append(leaves[output.alias])
        elif output.device == CPU:
            outputs.append(np.empty(shape, dtype))
        else:
            device = registry.accelerator(output.device)
            outputs.append(device.new_array(like, shape, dtype, stream))
    return outputs


class AsyncCalls:
    """An executable's frames for such calls, which stay busy after a call has returned."""

    def __init__(self, new_frame: Callable[[], Frame], signatures: Signatures) -> None:
        self._new_frame, self._signatures = new_frame, signatures
        self._pending = PendingWork()
        self._frames: list[Frame] = []
        self._lock = threading.Lock()

    def synchronize(self) -> None:
        self._pending.retire(leaving=0)

    def trim(self) -> None:
        self.synchronize()
        self._frames = []

    def run(
        self, enter: Enter, structure: Tree, leaves: tuple[Any, ...], out: Any, stream: object
    ) -> Any:
        targets: list[Any] = []
        out_structure = tree.flatten(out, targets)
        targets = [registry.device_argument(target) or target for target in targets]
        residency, inputs = Residency.of(leaves, out_structure, targets), stand_ins(leaves)
        signature = self._signatures.intern(structure, residency)
        given = [item for item in (*leaves, *targets) if type(item) is DeviceArgument]
        backend = registry.accelerator_backend(given[0].device if given else None)
        chosen = None if stream is None else backend.stream_handle(stream)
        running = chosen or (given and given[0].stream) or backend.default_stream
        self._pending.retire(leaving=MOST_PENDING if self._frames else _MOST_BUSY_FRAMES)
        frame, is_busy = self._frame_for(running), False
        outputs: list[Any] = []

        def allocate() -> list[int]:
            outputs.extend(new_outputs(frame.instance, leaves, running))
            made = [output for output in outputs if type(output) is DeviceArgument]
            given.extend(made)
            if frame.instance.plan.is_data_dependent:
                self._begin(frame, running, made)
            return [array.ctypes.data for array in stand_ins(outputs)]

        try:
            enter(frame, signature, leaves, inputs, None, Request.BIND_ONLY | Request.VALIDATED)
            instance, plan = frame.instance, frame.instance.plan
            if plan.stream_device is None:
                raise UnsupportedError("stream=: a call on the CPU has no stream")
            flat, request = None, Request.LEAVE_RESULT
            if out is not None:
                mirror = tree.unflatten(out_structure, iter(stand_ins(targets)))
                flat, request = validation.flat_out(instance, mirror), Request.FLAT_OUT
            elif not plan.is_data_dependent:
                allocate()
                flat, request = stand_ins(outputs), Request.FLAT_OUT
            self._begin(frame, running, given)
            if type(enter(frame, signature, leaves, inputs, flat, request)) is list:
                frame.finish(allocate)
            if out is None:
                out = tree.unflatten(plan.result, (getattr(o, "source", o) for o in outputs))
            elif plan.is_data_dependent:
                out = validation.filled_parts(instance, out)
            is_busy = self._end(frame, running, given, hands_back=chosen is None)
            if any(item.is_synchronous for item in given):
                self.synchronize()
            return out
        finally:
            if not is_busy:
                self._frames.append(frame)

    def _frame_for(self, stream: int) -> Frame:
        """That of the last call on `stream`, which itself orders the uses of its arenas."""
        with self._lock:
            frames = self._frames
            suited = [frame for frame in frames if frame.last_stream in (stream, 0)]
            if not suited and len(frames) < _MOST_STREAMS:
                return self._new_frame()
            frames.remove(frame := suited[-1] if suited else frames[0])
            return frame

    def _begin(self, frame: Frame, running: int, given: Sequence[DeviceArgument]) -> None:
        """Puts the call behind its arguments' producers, and behind the frame's last call."""
        main = frame.instance.plan.stream_device
        for name, state in frame.devices.items():
            stream = running if name == main else state.own_stream
            producers = (item.stream for item in given if item.device == name)
            self._pending.order(state.device, producers, [stream])
            # If the event has since been used again, this only waits for more.
            if frame.last_event and frame.last_stream != stream:
                state.device.wait(stream, frame.last_event)
            state.use_stream(stream)

    def _end(
        self, frame: Frame, running: int, given: Sequence[DeviceArgument], hands_back: bool
    ) -> bool:
        """If it `hands_back`, the arguments' streams wait for the call.

        Returns whether the frame is busy until the device is done.
        """
        plan = frame.instance.plan
        assert plan.stream_device is not None
        state = frame.devices[plan.stream_device]
        if hands_back:
            consumers = (item.stream for item in given if item.device == plan.stream_device)
            self._pending.order(state.device, [running], consumers)
        # The stream puts the next call's device work behind this one's, but not its host work.
        is_busy = plan.needs_host_memory
        on_done = functools.partial(_release, frame, self._frames if is_busy else [])
        try:
            event = self._pending.add(state.device, running, given, on_done)
        except ThunklineError:
            state.drain()
            raise
        frame.last_event, frame.last_stream = (0, 0) if is_busy else (event, running)
        return is_busy


def _release(frame: Frame, idle: list[Frame]) -> None:
    idle.append(frame)
    for state in frame.devices.values():
        if fault := state.take_fault():
            raise fault
