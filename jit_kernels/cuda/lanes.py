"""Keeps track of the calls that are still running on a GPU, and orders them with other streams.

These run with the GIL and the GPU's context. Other threads may run during any call to the driver.
"""

from __future__ import annotations

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call_in, row, stack_bytes, words
from ..layouts.nvidia import CUDA_ERROR_NOT_READY
from ..layouts.nvidia import DriverFunction as Driver
from ..layouts.submission import (
    BAD_INDEX,
    GPU,
    LANE,
    LANES,
    MOST_LANES,
    MOST_RUNNING,
    MOST_UPLOADING,
)
from ..runtime import cpython as py


def take(lanes_at: int, stream: int) -> int:
    """Takes a lane whose next work goes to `stream`, behind its last call, and returns it.

    Returns 0 if another should be made first, or minus a status.
    """
    lanes, id_at = row(LANES, lanes_at, 0), stack_bytes(WORD)
    # Handles are recycled, and one of them names another stream in each thread.
    status = call_in(lanes.driver, Driver.cuStreamGetId, stream, id_at)
    at = lanes.first
    while at and not status:
        lane = row(LANE, at, 0)
        status = _retire(at, MOST_RUNNING)
        if not status and not lane.is_taken and row(GPU, lane.gpu, 0).fault:
            status = BAD_INDEX
        at = lane.next
    if status:
        return -status
    at = _best(lanes.first, words(id_at)[0])
    if not at:
        return 0
    lane = row(LANE, at, 0)
    gpu, lane.is_taken = row(GPU, lane.gpu, 0), True
    if gpu.uses_host:
        status = _retire(at, 0)
    elif lane.retired < lane.started and lane.stream_id != words(id_at)[0]:
        status = call_in(gpu.driver, Driver.cuStreamWaitEvent, stream, _event(lane, -1), 0)
        # What now waits must count as running there, even if no call follows.
        status = status or call_in(gpu.driver, Driver.cuEventRecord, _event(lane, -1), stream)
    if status:
        lane.is_taken = False
        return -status
    gpu.stream, gpu.uses_host, lane.stream_id = stream, False, words(id_at)[0]
    return at


@njit
def _best(first: int, stream_id: int) -> int:
    """Returns the best free lane for a stream, or 0 if a new one should be made.

    A stream orders a call's device work behind the last call's, but not its host work.
    """
    at, count, uploading, idle, least_used = first, 0, 0, 0, 0
    while at:
        lane = row(LANE, at, 0)
        is_running, is_ours = lane.retired < lane.started, lane.stream_id == stream_id
        if not lane.is_taken:
            if not lane.started or (
                is_ours and not (is_running and row(GPU, lane.gpu, 0).uses_host)
            ):
                return at
            uploading += is_ours
            if not is_running:
                idle = at
            elif not least_used or lane.started < row(LANE, least_used, 0).started:
                least_used = at
            count += 1
        at = lane.next
    return idle or least_used if count >= MOST_LANES or uploading >= MOST_UPLOADING else 0


def order(gpu_at: int, streams_at: int, count: int, is_inwards: int) -> int:
    """Makes the GPU's stream wait for the others if `is_inwards`, and else them for it."""
    gpu, streams, status = row(GPU, gpu_at, 0), words(streams_at), 0
    for index in range(count):
        other, earlier = streams[index], 0
        if not other or other == gpu.stream:
            continue
        while streams[earlier] != other:
            earlier += 1
        if earlier == index:
            first, second = (other, gpu.stream) if is_inwards else (gpu.stream, other)
            status = status or call_in(gpu.driver, Driver.cuEventRecord, gpu.link, first)
            status = status or call_in(gpu.driver, Driver.cuStreamWaitEvent, second, gpu.link, 0)
    return status


def hold(lane_at: int, held: int) -> int:
    """Keeps a Python object alive until the work that is now on the lane's stream is done."""
    lane = row(LANE, lane_at, 0)
    gpu, status = row(GPU, lane.gpu, 0), 0
    if lane.started - lane.retired == MOST_RUNNING:
        status = _retire(lane_at, MOST_RUNNING - 1)
    status = status or call_in(gpu.driver, Driver.cuEventRecord, _event(lane, 0), gpu.stream)
    if not status:
        py.incref(held)
        py.list_give(lane.held, lane.started % MOST_RUNNING, held)
        lane.started += 1
    return status


def retire(lane_at: int, leaving: int) -> int:
    """Releases the calls that are done, and waits until at most `leaving` are still running."""
    lane = row(LANE, lane_at, 0)
    driver, started = row(GPU, lane.gpu, 0).driver, lane.started
    while lane.retired < started:
        number = lane.retired
        event = words(lane.events)[number % MOST_RUNNING]
        if started - number > leaving:
            thread = py.release_gil()
            status = call_in(driver, Driver.cuEventSynchronize, event)
            py.restore_gil(thread)
        else:
            status = call_in(driver, Driver.cuEventQuery, event)
        if status:
            return 0 if status == CUDA_ERROR_NOT_READY else status
        if lane.retired == number:
            lane.retired += 1
            py.list_give(lane.held, number % MOST_RUNNING, py.new_int(0))
    return 0


_retire = njit(retire)


@njit
def _event(lane: Record, offset: int) -> int:
    """Returns the event of a lane's next call, or with an `offset` of -1, of its last call."""
    return words(lane.events)[(lane.started + offset) % MOST_RUNNING]
