"""The lanes of one owner on one GPU. `jit_kernels/cuda/lanes.py` chooses among them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...base.abi import record
from ...errors import ThunklineError
from ...jit_kernels.layouts.submission import BAD_INDEX, LANES
from ..devices.interface import Lane, LanePool
from ..native import forks
from ..tasks.blocks import as_array
from .driver import Gpu
from .state import GpuState, lane_functions, take_fault


class GpuLanes(LanePool):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, forks.new_lock()
        row = record(LANES, driver=gpu.driver.table.ctypes.data, context=gpu.context, first=0)
        self.row = as_array(row).view(LANES)
        #: Each lane, by the address of its `LANE` record.
        self._lanes: dict[int, Lane] = {}
        self._states: list[GpuState] = []
        weakref.finalize(self, _wait_quietly, gpu, self._states)

    @contextlib.contextmanager
    def taken(self, stream: int, new_lane: Callable[[], Lane]) -> Iterator[Lane]:
        take, outcomes = lane_functions().take, [0]
        try:
            with self._gpu.current():
                while True:
                    # One C call takes the lane and notes it, so that Ctrl-C cannot come between the
                    # two.
                    outcomes.extend(map(take, [self.row.ctypes.data], [stream]))
                    if (outcome := outcomes[-1]) > 0:
                        break
                    if outcome == -BAD_INDEX:
                        self.synchronize()
                    elif outcome:
                        raise self._gpu.driver.error(f"submitting to {self._gpu.name}", -outcome)
                    else:
                        self._add(new_lane())
            yield self._lanes[outcome]
        finally:
            if outcomes[-1] > 0:
                state: Any = self._lanes[outcomes[-1]].state
                state.lane["is_taken"] = False

    def synchronize(self) -> None:
        for state in list(self._states):
            state.wait_for_calls()
            if not state.lane["is_taken"] and (fault := take_fault(state.record)):
                raise fault

    def _add(self, lane: Lane) -> None:
        state = lane.state
        assert isinstance(state, GpuState)
        state.open_lane()
        state.lane["frame"], state.lane["finish"] = id(lane.frame), id(lane.finish)
        with self._lock:
            self._lanes[state.lane.ctypes.data] = lane
            self._states.append(state)
            state.lane["next"] = self.row["first"]
            self.row["first"] = state.lane.ctypes.data


def _wait_quietly(gpu: Gpu, states: Sequence[GpuState]) -> None:
    for state in () if gpu.driver.is_inherited else states:
        with contextlib.suppress(ThunklineError):
            state.wait_for_calls()
