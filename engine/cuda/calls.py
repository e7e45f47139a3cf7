"""Calls that involve device arrays or a stream. They return without waiting for device results."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...abi import DriverFunction, Request
from ...errors import ThunklineError, UnsupportedError
from ...graph.ir import CPU
from ...graph.tracing import tree
from ...graph.tracing.tree import Tree
from ..api.interning import Interned
from ..runtime import validation
from ..runtime.frames import Frame
from ..runtime.instances import Instance
from . import arrays
from .arrays import OnGpu
from .driver import LEGACY_STREAM
from .flights import MOST_FLIGHTS, Flights
from .segments import take_fault

# Enough for the host to fill one frame while the GPU works on others. Each has its own arenas.
_MOST_BUSY_FRAMES = 2
# Up to this many streams get a frame each, so that their calls need not wait for each other.
_MOST_STREAMS = 8


@dataclass(frozen=True)
class Residency:
    """The family of a call with arrays on GPUs: where each input and each array of `out=` lies."""

    family: Any
    inputs: tuple[str, ...]
    out: Tree
    out_devices: tuple[str, ...]

    @property
    def first_gpu(self) -> str | None:
        return next((device for device in self.inputs + self.out_devices if device != CPU), None)

    def output_devices(self, result: Tree, aliases: dict[int, int], count: int) -> list[str]:
        given = self.out_devices and tree.leaves_like(
            result, tree.unflatten(self.out, iter(self.out_devices))
        )
        if given and all(isinstance(device, str) for device in given):
            return given
        default = next((device for device in self.inputs if device != CPU), CPU)
        return [self.inputs[aliases[i]] if i in aliases else default for i in range(count)]


def _devices(items: Sequence[Any]) -> tuple[str, ...]:
    return tuple([item.device if type(item) is OnGpu else CPU for item in items])


def stand_ins(items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([item.stand_in if type(item) is OnGpu else item for item in items])


def new_outputs(instance: Instance, leaves: Sequence[Any], stream: int) -> list[Any]:
    """For the sizes that are bound. One on a GPU is of the library of the first device input."""
    model = next((leaf.source for leaf in leaves if isinstance(leaf, OnGpu)), None)
    outputs = []
    for output, shape in zip(instance.plan.schedule.outputs, instance.output_shapes, strict=True):
        dtype = output.type.dtype
        if output.alias is not None:
            outputs.append(leaves[output.alias])
        elif output.device == CPU:
            outputs.append(np.empty(shape, dtype))
        else:
            outputs.append(
                arrays.on_gpu(arrays.new_like(model, shape, dtype, output.device, stream))
            )
    return outputs


#: `Executable._enter`.
Enter = Callable[[Frame, Any, tuple[Any, ...], tuple[Any, ...], Any, int], Any]


class GpuCalls:
    """An executable's frames for such calls, which stay busy after a call has returned."""

    def __init__(self, new_frame: Callable[[], Frame]) -> None:
        self.flights = Flights()
        self._new_frame = new_frame
        self._frames: list[Frame] = []
        self._lock = threading.Lock()
        self._families: Interned[Residency] = Interned()

    def family(
        self, family: Any, leaves: Sequence[Any], out: Tree = None, targets: Sequence[Any] = ()
    ) -> Any:
        residency = Residency(family, _devices(leaves), out, _devices(targets))
        if {*residency.inputs, *residency.out_devices} <= {CPU}:
            return family
        return self._families.intern(residency)

    def trim(self) -> None:
        self.flights.land(leaving=0)
        self._frames = []

    def run(self, enter: Enter, family: Any, leaves: tuple[Any, ...], out: Any, stream: Any) -> Any:
        chosen = None if stream is None else arrays.stream_handle(stream)
        targets: list[Any] = []
        structure = tree.flatten(out, targets)
        targets = [arrays.on_gpu(target) or target for target in targets]
        family, inputs = self.family(family, leaves, structure, targets), stand_ins(leaves)
        given = [item for item in (*leaves, *targets) if type(item) is OnGpu]
        running = chosen or (given and given[0].stream) or LEGACY_STREAM
        self.flights.land(leaving=MOST_FLIGHTS if self._frames else _MOST_BUSY_FRAMES)
        frame, lent = self._frame_for(running), False
        outputs: list[Any] = []

        def allocate() -> list[int]:
            outputs.extend(new_outputs(frame.instance, leaves, running))
            made = [output for output in outputs if type(output) is OnGpu]
            given.extend(made)
            if frame.instance.plan.is_data_dependent:
                self._begin(frame, running, made)
            return [array.ctypes.data for array in stand_ins(outputs)]

        try:
            enter(frame, family, leaves, inputs, None, Request.BIND_ONLY | Request.VALIDATED)
            instance = frame.instance
            if instance.plan.stream_device is None:
                raise UnsupportedError("stream=: a call on the CPU has no stream")
            flat, request = None, Request.LEAVE_RESULT
            if out is not None:
                mirror = tree.unflatten(structure, iter(stand_ins(targets)))
                flat, request = validation.flat_out(instance, mirror), Request.FLAT_OUT
            elif not instance.plan.is_data_dependent:
                allocate()
                flat, request = stand_ins(outputs), Request.FLAT_OUT
            self._begin(frame, running, given)
            if type(enter(frame, family, leaves, inputs, flat, request)) is list:
                frame.finish(allocate)
            if out is None:
                out = tree.unflatten(
                    instance.plan.result, (getattr(o, "source", o) for o in outputs)
                )
            elif instance.plan.is_data_dependent:
                out = validation.filled_parts(instance, out)
            lent = self._end(frame, running, given, chosen is None)
            if any(arrays.is_simulators(item.source) for item in given):  # They know of no stream.
                self.flights.land(leaving=0)
            return out
        finally:
            if not lent:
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

    def _begin(self, frame: Frame, running: int, given: Sequence[OnGpu]) -> None:
        """Puts the call behind its arguments' producers, and behind the frame's last call."""
        main = frame.instance.plan.stream_device
        for device, state in frame.gpus.items():
            stream = running if device == main else state.own_stream
            self.flights.order(
                state.gpu, (item.stream for item in given if item.device == device), [stream]
            )
            # If the event has since been used again, this only waits for more.
            if frame.last_event and frame.last_stream != stream:
                state.gpu.call(DriverFunction.cuStreamWaitEvent, stream, frame.last_event, 0)
            state.record["stream"] = stream

    def _end(self, frame: Frame, running: int, given: Sequence[OnGpu], hands_back: bool) -> bool:
        """Returns whether the frame is out of use until the GPU is done."""
        plan = frame.instance.plan
        assert plan.stream_device is not None
        state = frame.gpus[plan.stream_device]
        if hands_back:
            self.flights.order(
                state.gpu,
                [running],
                (item.stream for item in given if item.device == state.gpu.name),
            )
        # The next call's work follows this one's on the GPU, but the host could not wait so.
        lent = plan.needs_host_memory
        landed = functools.partial(_landed, frame, self._frames if lent else [])
        try:
            event = self.flights.add(state.gpu, running, given, landed)
        except ThunklineError:
            state.drain()
            raise
        frame.last_event, frame.last_stream = (0, 0) if lent else (event, running)
        return lent


def _landed(frame: Frame, idle: list[Frame]) -> None:
    idle.append(frame)
    for state in frame.gpus.values():
        if fault := take_fault(state.record):
            raise fault
