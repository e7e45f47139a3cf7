"""The tasks that talk to the CUDA driver, through its table of functions. Each returns a status."""

from __future__ import annotations

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call_in, field, move_bytes, row, stack_bytes, words
from ..layouts.nvidia import DriverFunction as Driver
from ..layouts.submission import (
    BAD_INDEX,
    COMMAND,
    FETCH,
    GPU,
    GRAPH,
    GRAPH_CACHE,
    MOST_DIRECT,
    SEGMENT,
    SYNCHRONIZE,
    Command,
)
from . import graphs
from .blas import select
from .commands import HEAD, following, is_work, issue

_SEGMENT, _FETCH = SEGMENT.itemsize, FETCH.itemsize


@njit
def push(driver: int, context: int) -> int:
    return call_in(driver, Driver.cuCtxPushCurrent, context)


@njit
def pop(driver: int) -> None:
    call_in(driver, Driver.cuCtxPopCurrent, stack_bytes(WORD))


def segment(block: int, begin: int, end: int) -> int:
    """Submits a segment. `begin` is 0, or for a retry the offset at which it `stopped`."""
    head = row(SEGMENT, block, 0)
    gpu, cache = row(GPU, head.gpu, 0), row(GRAPH_CACHE, head.cache, 0)
    cache.stopped = begin
    status = push(gpu.driver, gpu.context)
    if not status:
        status = _submit(gpu, head.cache, _fetched(block), head.length * WORD)
        pop(gpu.driver)
    return status


@njit
def _submit(gpu: Record, cache_at: int, commands: int, size: int) -> int:
    cache = row(GRAPH_CACHE, cache_at, 0)
    status, count, is_cold = _prepare(gpu, commands, size)
    if status:
        return status
    if count > MOST_DIRECT and not is_cold and not cache.stopped:
        entry = graphs.entry_for(gpu, cache_at, commands, size)
        return graphs.update(gpu, entry, commands, size) or call_in(
            gpu.driver, Driver.cuGraphLaunch, row(GRAPH, entry, 0).executable, gpu.stream
        )

    # The commands stand in an order that one stream can run.
    at = commands + cache.stopped
    while at < commands + size:
        status = issue(gpu.driver, at, gpu.stream) if is_work(row(COMMAND, at, 0)) else 0
        if status:
            cache.stopped = at - commands
            return status
        at = following(at)
    # Later topologies get a graph only when they come a second time, since they may never do.
    if count > MOST_DIRECT and not cache.has_built:
        entry = graphs.entry_for(gpu, cache_at, commands, size)
        graphs.update(gpu, entry, commands, size)  # If it fails, the next call reports that.
    return 0


@njit
def _prepare(gpu: Record, commands: int, size: int) -> tuple[int, int, bool]:
    """Chooses the matmuls' algorithms, and counts the commands that have work.

    Returns a status, that count, and whether an algorithm is new. cuBLASLt may have to load a new
    one, so it must first run outside a capture.
    """
    at, status, count, is_cold = commands, 0, 0, False
    while at < commands + size and not status:
        command = row(COMMAND, at, 0)
        if is_work(command):
            count += 1
            if command.kind == Command.TRANSFER:
                gpu.uses_host = True
            elif command.kind == Command.PRODUCT:
                status, is_new = select(at + HEAD)
                is_cold |= is_new
        at = following(at)
    return status, count, is_cold


@njit
def _fetched(block: int) -> int:
    """Copies by-value parameters from the host into a segment's commands; returns their address."""
    head = row(SEGMENT, block, 0)
    commands = block + _SEGMENT + head.fetches * _FETCH
    for index in range(head.fetches):
        fetch = row(FETCH, block + _SEGMENT, index)
        move_bytes(commands + fetch.word * WORD, fetch.source, fetch.size)
    return commands


def timed_segment(block: int, events_at: int) -> int:
    """Issues a segment's commands on their own streams, each between the next two events."""
    head = row(SEGMENT, block, 0)
    gpu, at, events = row(GPU, head.gpu, 0), _fetched(block), words(events_at)
    end, number = at + head.length * WORD, 0
    status = _prepare(gpu, at, end - at)[0]
    while at < end and not status:
        command = row(COMMAND, at, 0)
        stream = words(field(gpu, "compute"))[command.stream]
        status = call_in(gpu.driver, Driver.cuEventRecord, events[number], stream)
        if command.active:
            status = status or issue(gpu.driver, at, stream)
        status = status or call_in(gpu.driver, Driver.cuEventRecord, events[number + 1], stream)
        at, number = following(at), number + 2
    return status


def synchronize(block: int, begin: int, end: int) -> int:
    args = row(SYNCHRONIZE, block, 0)
    gpu = row(GPU, args.gpu, 0)
    driver = gpu.driver
    status = push(driver, gpu.context)
    if status:
        return status
    if args.waiter:
        status = call_in(driver, Driver.cuEventRecord, words(args.event)[0], gpu.stream)
    else:
        status = call_in(driver, Driver.cuStreamSynchronize, gpu.stream)
        gpu.uses_host &= status != 0
        status = status or (BAD_INDEX if gpu.fault else 0)
    pop(driver)
    if args.waiter and not status:
        waiter = row(GPU, args.waiter, 0)
        push(driver, waiter.context)
        status = call_in(driver, Driver.cuStreamWaitEvent, waiter.stream, words(args.event)[0], 0)
        pop(driver)
    return status
