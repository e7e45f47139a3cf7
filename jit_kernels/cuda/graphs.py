"""Builds a segment's CUDA graph, and patches the nodes whose words have changed.

Each command that does work is one node, and a product's is a graph that cuBLASLt is captured into.
An entry of the cache keeps the commands as its graph has them.
"""

from __future__ import annotations

from ...base.abi import WORD, Stream
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    call_in,
    clear_bytes,
    field,
    move_bytes,
    row,
    same_bytes,
    stack_bytes,
    words,
)
from ..layouts import nvidia
from ..layouts.nvidia import CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, MOST_PARAMETER_BYTES
from ..layouts.nvidia import DriverFunction as Driver
from ..layouts.submission import (
    COMMAND,
    GRAPH,
    GRAPH_CACHE,
    GRAPH_CAPACITY,
    LAUNCH,
    PRODUCT,
    TRANSFER,
    Command,
)
from .commands import HEAD, following, is_work, issue, mark_of, point_at_parameters

_CACHE, _GRAPH = GRAPH_CACHE.itemsize, GRAPH.itemsize
_KERNEL_NODE, _MEMCPY_NODE = CUDA_KERNEL_NODE_PARAMS.itemsize, CUDA_MEMCPY3D.itemsize
_STREAMS = len(Stream)
_CLOCK, _CLOCKS = _STREAMS * WORD, _STREAMS * _STREAMS * WORD


@njit
def entry_for(gpu: Record, cache: int, commands: int, size: int) -> int:
    """Returns the cache entry whose graph has the commands' topology, or else an evicted one."""
    for number in range(GRAPH_CAPACITY):
        entry = cache + _CACHE + number * (_GRAPH + size)
        graph = row(GRAPH, entry, 0)
        if graph.executable and graph.epoch != gpu.epoch:
            _drop(gpu.driver, graph)
        if graph.executable and _has_topology(entry + _GRAPH, commands, size):
            return entry
    head = row(GRAPH_CACHE, cache, 0)
    entry = cache + _CACHE + head.victim * (_GRAPH + size)
    head.victim, head.has_built = (head.victim + 1) % GRAPH_CAPACITY, True
    _drop(gpu.driver, row(GRAPH, entry, 0))
    return entry


@njit
def update(gpu: Record, entry: int, commands: int, size: int) -> int:
    """Makes the entry's graph run the commands. If the driver refuses a patch, it builds anew."""
    graph = row(GRAPH, entry, 0)
    if graph.executable and not _patch(gpu, graph, entry + _GRAPH, commands, size):
        return 0
    _drop(gpu.driver, graph)
    move_bytes(entry + _GRAPH, commands, size)
    status = _build(gpu, graph, entry + _GRAPH, size)
    if status:
        _drop(gpu.driver, graph)
    return status


@njit
def _has_topology(kept: int, commands: int, size: int) -> bool:
    """Returns whether a graph's commands can be patched into `commands`.

    The same ones must be active, with the same algorithms: another algorithm may launch clusters of
    another size, which a patch would not carry.
    """
    at = commands
    while at < commands + size:
        command, copy = row(COMMAND, at, 0), at - commands + kept
        if command.active != row(COMMAND, copy, 0).active:
            return False
        is_product = is_work(command) and command.kind == Command.PRODUCT
        if is_product and row(PRODUCT, at + HEAD, 0).serial != row(PRODUCT, copy + HEAD, 0).serial:
            return False
        at = following(at)
    return True


@njit
def _drop(driver: int, graph: Record) -> None:
    """Destroys an entry's graph. A launch of it that is still running goes on."""
    if graph.executable:
        call_in(driver, Driver.cuGraphExecDestroy, graph.executable)
    if graph.source:
        call_in(driver, Driver.cuGraphDestroy, graph.source)
    graph.executable = graph.source = 0


@njit
def _patch(gpu: Record, graph: Record, kept: int, commands: int, size: int) -> int:
    at, status = commands, 0
    while at < commands + size and not status:
        command, copy, end = row(COMMAND, at, 0), at - commands + kept, following(at)
        is_foreign = (
            command.kind == Command.TRANSFER and row(TRANSFER, at + HEAD, 0).is_foreign != 0
        )
        if is_work(command) and (
            is_foreign or not same_bytes(copy + HEAD, at + HEAD, end - at - HEAD)
        ):
            move_bytes(copy + HEAD, at + HEAD, end - at - HEAD)
            status = _put_node(gpu, graph, copy, 0, 0)
        at = end
    return status


@njit
def _build(gpu: Record, graph: Record, commands: int, size: int) -> int:
    """Builds and instantiates the CUDA graph of the commands, and returns a status.

    Dependencies come from vector clocks: a stream's clock is the latest command of each stream that
    its next node must follow.
    """
    clocks, after = stack_bytes(_CLOCKS), stack_bytes(_CLOCK)
    clear_bytes(clocks, _CLOCKS)
    status = call_in(gpu.driver, Driver.cuGraphCreate, field(graph, "source"), 0)
    at = commands
    while at < commands + size and not status:
        command = row(COMMAND, at, 0)
        clock_at = clocks + command.stream * _CLOCK
        clock = words(clock_at)
        if command.kind == Command.RECORD:
            move_bytes(field(mark_of(at), "compute"), clock_at, _CLOCK)
        elif command.kind == Command.WAIT:
            for stream in range(_STREAMS):
                clock[stream] = max(clock[stream], words(field(mark_of(at), "compute"))[stream])
        elif command.active:
            count = 0
            for stream in range(_STREAMS):
                if clock[stream]:
                    words(after)[count] = row(COMMAND, clock[stream], 0).node
                    clock[stream], count = 0, count + 1
            clock[command.stream] = at
            status = _put_node(gpu, graph, at, after if count else 0, count)
        at = following(at)
    made = stack_bytes(WORD)
    status = status or call_in(
        gpu.driver, Driver.cuGraphInstantiateWithFlags, made, graph.source, 0
    )
    if not status:
        graph.executable, graph.epoch = words(made)[0], gpu.epoch
    return status


@njit
def _put_node(gpu: Record, graph: Record, at: int, after: int, count: int) -> int:
    """Sets the parameters of the command's node. If it has none, adds one behind `count` others."""
    command, driver = row(COMMAND, at, 0), gpu.driver
    old, new = (
        (graph.executable, command.node),
        (field(command, "node"), graph.source, after, count),
    )
    if command.kind == Command.LAUNCH:
        node, pointers = stack_bytes(_KERNEL_NODE), stack_bytes(MOST_PARAMETER_BYTES)
        point_at_parameters(pointers, at + HEAD, following(at))
        _describe_launch(node, row(LAUNCH, at + HEAD, 0), pointers)
        if command.node:
            return call_in(driver, Driver.cuGraphExecKernelNodeSetParams, *old, node)
        return call_in(driver, Driver.cuGraphAddKernelNode, *new, node)
    if command.kind == Command.TRANSFER:
        node = stack_bytes(_MEMCPY_NODE)
        _describe_transfer(node, row(TRANSFER, at + HEAD, 0))
        if command.node:
            return call_in(driver, Driver.cuGraphExecMemcpyNodeSetParams, *old, node, gpu.context)
        return call_in(driver, Driver.cuGraphAddMemcpyNode, *new, node, gpu.context)

    child_at = stack_bytes(WORD)
    status = _capture(gpu, at, child_at)
    child = words(child_at)[0]
    if not status and command.node:
        status = call_in(driver, Driver.cuGraphExecChildGraphNodeSetParams, *old, child)
    elif not status:
        status = call_in(driver, Driver.cuGraphAddChildGraphNode, *new, child)
    if child:
        call_in(driver, Driver.cuGraphDestroy, child)
    return status


@njit
def _capture(gpu: Record, at: int, graph_at: int) -> int:
    words(graph_at)[0] = 0
    mode = nvidia.CU_STREAM_CAPTURE_MODE_RELAXED
    status = call_in(gpu.driver, Driver.cuStreamBeginCapture, gpu.compute, mode)
    if status:
        return status
    status = issue(gpu.driver, at, gpu.compute)
    ended = call_in(gpu.driver, Driver.cuStreamEndCapture, gpu.compute, graph_at)
    return status or ended


@njit
def _describe_launch(node_at: int, launch: Record, pointers: int) -> None:
    clear_bytes(node_at, _KERNEL_NODE)
    node = row(CUDA_KERNEL_NODE_PARAMS, node_at, 0)
    node.func, node.sharedMemBytes, node.kernelParams = launch.function, launch.shared, pointers
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid_x, launch.grid_y, launch.grid_z
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.block_x, launch.block_y, launch.block_z


@njit
def _describe_transfer(node_at: int, transfer: Record) -> None:
    clear_bytes(node_at, _MEMCPY_NODE)
    node = row(CUDA_MEMCPY3D, node_at, 0)
    node.srcMemoryType = node.dstMemoryType = nvidia.CU_MEMORYTYPE_UNIFIED
    node.srcDevice, node.dstDevice = transfer.source, transfer.target
    node.WidthInBytes, node.Height, node.Depth = transfer.size, 1, 1
