"""The tasks that talk to the CUDA driver, through its table of functions.

Each returns 0, the driver's error code, or `BAD_INDEX`.
"""

from __future__ import annotations

from typing import Any

from ...abi import (
    BAD_INDEX,
    COMMAND,
    FETCH,
    GPU,
    GRAPH_CAPACITY,
    LAUNCH,
    MOST_PARAMETERS,
    SEGMENT,
    SYNCHRONIZE,
    TRANSFER,
    WORD,
    Command,
    DriverFunction,
)
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, field, move_bytes, row, stack_bytes, words

# A CUresult is 32 bits wide.
_RESULT = 0xFFFFFFFF
_RELAXED_CAPTURE = 2
_SEGMENT, _FETCH, _COMMAND, _LAUNCH = (c.itemsize for c in (SEGMENT, FETCH, COMMAND, LAUNCH))
_POINTER_BYTES = MOST_PARAMETERS * WORD
_UPDATE_INFO_BYTES = 3 * WORD


@njit
def _issue(gpu: Any, commands: int, end: int) -> int:
    """Puts the commands on the capture streams."""
    driver, streams = words(gpu.driver), words(field(gpu, "capture"))
    pointers, status = stack_bytes(_POINTER_BYTES), 0
    while commands < end and not status:
        command, body = row(COMMAND, commands, 0), commands + _COMMAND
        commands += command.length * WORD
        stream = streams[command.stream]
        if not command.active:
            continue
        if command.kind == Command.LAUNCH:
            launch = row(LAUNCH, body, 0)
            for index in range((commands - body - _LAUNCH) // WORD):
                words(pointers)[index] = body + _LAUNCH + index * WORD
            grid, block = (
                (launch.grid_x, launch.grid_y, launch.grid_z),
                (launch.block_x, launch.block_y, launch.block_z),
            )
            function = driver[DriverFunction.cuLaunchKernel.value]
            status = call(
                function, launch.function, *grid, *block, launch.shared, stream, pointers, 0
            )
        elif command.kind == Command.TRANSFER:
            copy = row(TRANSFER, body, 0)
            status = call(
                driver[DriverFunction.cuMemcpyAsync.value],
                copy.target,
                copy.source,
                copy.size,
                stream,
            )
        elif command.kind == Command.RECORD:
            status = call(
                driver[DriverFunction.cuEventRecord.value], words(words(body)[0])[0], stream
            )
        else:
            status = call(
                driver[DriverFunction.cuStreamWaitEvent.value], stream, words(words(body)[0])[0], 0
            )
        status &= _RESULT
    return status


@njit
def _capture(gpu: Any, commands: int, end: int, executable_at: int) -> int:
    """Makes the graph at `executable_at` run the commands: by an update, if its topology allows."""
    driver, executable = words(gpu.driver), words(executable_at)
    graph_at, info = stack_bytes(WORD), stack_bytes(_UPDATE_INFO_BYTES)
    status = (
        call(driver[DriverFunction.cuStreamBeginCapture.value], gpu.capture, _RELAXED_CAPTURE)
        & _RESULT
    )
    if status:
        return status
    status = _issue(gpu, commands, end)
    ended = call(driver[DriverFunction.cuStreamEndCapture.value], gpu.capture, graph_at) & _RESULT
    if ended:
        return status or ended
    graph = words(graph_at)[0]
    if executable[0] and not status:
        refused = (
            call(driver[DriverFunction.cuGraphExecUpdate.value], executable[0], graph, info)
            & _RESULT
        )
        if refused:
            call(driver[DriverFunction.cuGraphExecDestroy.value], executable[0])
            executable[0] = 0
    if not executable[0] and not status:
        status = (
            call(driver[DriverFunction.cuGraphInstantiateWithFlags.value], graph_at, graph, 0)
            & _RESULT
        )
        executable[0] = 0 if status else words(graph_at)[0]
    call(driver[DriverFunction.cuGraphDestroy.value], graph)
    return status


@njit
def _holds(entry: int, commands: int, length: int) -> bool:
    kept, wanted, word = words(entry + WORD), words(commands), 0
    while word < length and kept[word] == wanted[word]:
        word += 1
    return word == length


@njit
def _fetched(block: int) -> int:
    """The address of a segment's commands, with the scalars that they take from the host."""
    head = row(SEGMENT, block, 0)
    commands = block + _SEGMENT + head.fetches * _FETCH
    for index in range(head.fetches):
        fetch = row(FETCH, block + _SEGMENT, index)
        move_bytes(commands + fetch.word * WORD, fetch.source, fetch.size)
    return commands


def timed_segment(block: int, events_at: int) -> int:
    """Issues a segment's commands one by one, each between the next two of `events_at`."""
    head = row(SEGMENT, block, 0)
    gpu, commands, events = row(GPU, head.gpu, 0), _fetched(block), words(events_at)
    record, end = (
        words(gpu.driver)[DriverFunction.cuEventRecord.value],
        commands + head.length * WORD,
    )
    number, status = 0, 0
    while commands < end and not status:
        command = row(COMMAND, commands, 0)
        stream = words(field(gpu, "capture"))[command.stream]
        status = call(record, events[number], stream) & _RESULT
        status = status or _issue(gpu, commands, commands + command.length * WORD)
        status = status or call(record, events[number + 1], stream) & _RESULT
        commands, number = commands + command.length * WORD, number + 2
    return status


def segment(block: int, begin: int, end: int) -> int:
    """Launches a segment as one graph: a cached one of the same commands, or an updated one."""
    head = row(SEGMENT, block, 0)
    gpu, length = row(GPU, head.gpu, 0), head.length
    driver, commands = words(gpu.driver), _fetched(block)
    status = call(driver[DriverFunction.cuCtxPushCurrent.value], gpu.context) & _RESULT
    if status:
        return status

    entries, stride, found = head.cache + WORD, (1 + length) * WORD, 0
    while found < GRAPH_CAPACITY and not _holds(entries + found * stride, commands, length):
        found += 1
    if found == GRAPH_CAPACITY:
        found = words(head.cache)[0]
        words(head.cache)[0] = (found + 1) % GRAPH_CAPACITY
        entry = entries + found * stride
        status = _capture(gpu, commands, commands + length * WORD, entry)
        move_bytes(entry + WORD, commands, length * WORD)
        if status:
            row(COMMAND, entry + WORD, 0).length = 0  # No commands are like these.
    if not status:
        graph = words(entries + found * stride)[0]
        status = call(driver[DriverFunction.cuGraphLaunch.value], graph, gpu.stream) & _RESULT
    call(driver[DriverFunction.cuCtxPopCurrent.value], stack_bytes(WORD))
    return status


def synchronize(block: int, begin: int, end: int) -> int:
    args = row(SYNCHRONIZE, block, 0)
    gpu = row(GPU, args.gpu, 0)
    driver, popped = words(gpu.driver), stack_bytes(WORD)
    push, pop = (
        driver[DriverFunction.cuCtxPushCurrent.value],
        driver[DriverFunction.cuCtxPopCurrent.value],
    )
    status = call(push, gpu.context) & _RESULT
    if status:
        return status
    if args.waiter:
        status = (
            call(driver[DriverFunction.cuEventRecord.value], words(args.event)[0], gpu.stream)
            & _RESULT
        )
    else:
        status = call(driver[DriverFunction.cuStreamSynchronize.value], gpu.stream) & _RESULT
        if gpu.fault and not status:
            status = BAD_INDEX
    call(pop, popped)
    if args.waiter and not status:
        waiter = row(GPU, args.waiter, 0)
        call(push, waiter.context)
        wait = driver[DriverFunction.cuStreamWaitEvent.value]
        status = call(wait, waiter.stream, words(args.event)[0], 0) & _RESULT
        call(pop, popped)
    return status
