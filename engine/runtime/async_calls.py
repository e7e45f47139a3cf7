"""Calls that involve device arrays or a stream. They return without waiting for device results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base import tree
from ...base.abi import MemoryOrder, Request
from ...base.device_names import CPU
from ...base.tree import Tree
from ...errors import UnsupportedError
from ..devices import registry
from ..devices.interface import DeviceArgument, DeviceEntry, DeviceState, Lane, LanePool
from ..plan.plan import Plan
from ..plan.signature import CallSignature, Residency, Signatures
from . import validation
from .frames import Frame, runtime_row
from .instances import PlanInstance

#: The type of `Executable._enter`.
Enter = Callable[[Frame, CallSignature, tuple[Any, ...], tuple[Any, ...], Any, int], Any]


def stand_ins(items: Sequence[Any]) -> tuple[Any, ...]:
    """Returns `items` with each device array replaced by its NumPy stand-in."""
    return tuple([item.stand_in if type(item) is DeviceArgument else item for item in items])


def new_outputs(instance: PlanInstance, leaves: Sequence[Any], stream: int) -> list[Any]:
    """Allocates a bound call's outputs. On a GPU they are of the first device input's library."""
    like = next((leaf.source for leaf in leaves if isinstance(leaf, DeviceArgument)), None)
    outputs = []
    for output, shape in zip(instance.plan.outputs, instance.output_shapes, strict=True):
        dtype = output.dtype
        if output.alias is not None:
            outputs.append(leaves[output.alias])
        elif output.device == CPU:
            outputs.append(
                np.empty(shape, dtype, "F" if output.order == MemoryOrder.FORTRAN else "C")
            )
        else:
            device = registry.accelerator(output.device)
            outputs.append(device.new_array(like, shape, dtype, stream))
    return outputs


def as_results(plan: Plan, outputs: Sequence[Any]) -> list[Any]:
    """Returns `new_outputs` as the caller gets them: numbers, and arrays of its own library."""
    return [
        port.number_type(output) if port.number_type else getattr(output, "source", output)
        for port, output in zip(plan.outputs, outputs, strict=True)
    ]


_BIND_ONLY = Request.BIND_ONLY | Request.VALIDATED


def _no_entry(inputs: tuple[object, ...], out: object, stream: object) -> list[object]:
    return []


class AsyncCalls:
    """One executable's calls with device arrays or a stream.

    A call that Python prepares adds a route, by which compiled code takes the next such call alone.
    """

    def __init__(self, new_frame: Callable[[], Frame], signatures: Signatures) -> None:
        self._new_frame, self._signatures = new_frame, signatures
        self._lanes: dict[str, LanePool] = {}
        self._entry: DeviceEntry | None = None
        #: `DeviceEntry.enter`, once a call has added a route.
        self.enter: Callable[[tuple[Any, ...], Any, Any], Any] = _no_entry

    def synchronize(self) -> None:
        for lanes in list(self._lanes.values()):
            lanes.synchronize()

    def trim(self) -> None:
        self.synchronize()
        self._lanes, self._entry, self.enter = {}, None, _no_entry

    def run(
        self,
        enter: Enter,
        spare: Frame,
        structure: Tree,
        leaves: tuple[Any, ...],
        out: Any,
        stream: object,
    ) -> Any:
        """Submits a call, and returns its result without waiting.

        `spare` is a frame in which to find the GPU of a call that has no array on one.
        """
        targets: list[Any] = []
        out_structure = tree.flatten(out, targets)
        targets = [registry.device_argument(target) or target for target in targets]
        residency, inputs = Residency.of(leaves, out_structure, targets), stand_ins(leaves)
        signature = self._signatures.intern(structure, residency)
        given = [item for item in (*leaves, *targets) if type(item) is DeviceArgument]
        backend = registry.accelerator_backend(given[0].device if given else None)
        chosen = None if stream is None else backend.stream_handle(stream)
        if not given:
            enter(spare, signature, leaves, inputs, None, _BIND_ONLY)
        main = given[0].device if given else spare.instance.plan.stream_device
        if main is None:
            raise UnsupportedError("stream=: a call on the CPU has no stream; leave it out")
        running = chosen or given[0].stream or backend.default_stream
        lanes = self._lanes.get(main) or self._lanes.setdefault(
            main, backend.open(main).new_lanes()
        )
        outputs: list[Any] = []

        def allocate() -> list[int]:
            outputs.extend(new_outputs(frame.instance, leaves, running))
            made = [output for output in outputs if type(output) is DeviceArgument]
            given.extend(made)
            _follow(frame, made)
            return [array.ctypes.data for array in stand_ins(outputs)]

        taken = lanes.taken(running, functools.partial(self._new_lane, main))
        with taken as (state, frame, *_), frame.abandoned_if_interrupted():
            enter(frame, signature, leaves, inputs, None, _BIND_ONLY)
            instance, plan = frame.instance, frame.instance.loaded
            _follow(frame, given)
            flat, request = None, Request.LEAVE_RESULT
            if out is not None:
                mirror = tree.unflatten(out_structure, iter(stand_ins(targets)))
                flat, request = validation.flat_out(instance, mirror), Request.FLAT_OUT
            elif not plan.is_data_dependent:
                allocate()
                flat, request = stand_ins(outputs), Request.FLAT_OUT
            if type(enter(frame, signature, leaves, inputs, flat, request)) is list:
                frame.finish(allocate)
            waiting = (x for x in given if x.device == main and (chosen is None or x.owns_stream))
            state.order((item.stream for item in waiting), inwards=False)
            state.hold(given)
            if out is None:
                result = tree.unflatten(plan.result, iter(as_results(plan.plan, outputs)))
            else:
                result = validation.filled_parts(instance, out) if plan.is_data_dependent else out
        if any(item.is_synchronous for item in given):
            lanes.synchronize()
        elif residency and structure is None:
            entry = self._entry = self._entry or backend.new_entry(runtime_row())
            entry.add_route(out, residency.inputs + residency.out_devices, signature, lanes)
            self.enter = entry.enter
        return result

    def _new_lane(self, device: str) -> Lane:
        frame = self._new_frame()
        state = frame.state_on(device)
        return Lane(state, frame, frame.array, functools.partial(_finish, frame, state))


def _follow(frame: Frame, given: Sequence[DeviceArgument]) -> None:
    """Puts the frame's work behind that of the arrays' producers."""
    for name, state in frame.devices.items():
        state.order((item.stream for item in given if item.device == name), inwards=True)


def _finish(frame: Frame, state: DeviceState, status: int) -> None:
    if status:
        state.drain()
        raise state.error(status)
    frame.finish(list)
