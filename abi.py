"""The tables that Python writes and compiled code reads: columns, opcodes and statuses.

Every column is a 64-bit integer. A column that names a table or a function holds its address.
"""

from enum import IntEnum, auto

import numpy as np

WORD = 8
#: Buffers start on a cache line, which is also the widest vector.
ALIGNMENT = 64


def columns(*names: str) -> np.dtype:
    """A record of 64-bit integers."""
    return np.dtype([(name, np.int64) for name in names], align=True)


class Opcode(IntEnum):
    """Instructions of the shape program. Integers wrap, and dividing one by zero gives zero."""

    CONSTANT = 0  # `a` is the value itself
    CHECK = 1  # stop unless register `a` is true; `b` numbers the check
    ADD = 2
    MULTIPLY = 3
    FLOOR_DIVIDE = 4
    REMAINDER = 5
    MINIMUM = 6
    MAXIMUM = 7
    EQUAL = 8
    LESS = 9
    SELECT = 10
    TO_FLOAT = 11
    TO_INT = 12
    FLOAT_ADD = 13
    FLOAT_MULTIPLY = 14
    FLOAT_DIVIDE = 15
    FLOAT_EQUAL = 16
    FLOAT_LESS = 17
    FLOAT_FLOOR = 18
    FLOAT_SQRT = 19
    FLOAT_NARROW = 20  # round to float32


class Status(IntEnum):
    """Why compiled code returned to Python."""

    DONE = 0
    # Before any task has run:
    NEED_VARIANT = 1  # no plan in the frame takes these arguments
    NEED_MEMORY = 2  # an arena is smaller than the bind needs
    NEED_VETTING = 3  # a written argument may be read-only or overlap another
    CHECK_FAILED = 4  # the shape program's check number `detail`
    BAD_OUT = 5  # `out=` does not mirror the result
    NULL_ADDRESS = 6  # argument number `detail` has bytes but no address
    # With the frame's position at the next task, from where replay can go on:
    POLL = 7
    NEED_WORKERS = 8
    # With the frame's position at the culprit:
    TASK_FAILED = 9  # `detail` is what its kernel returned


class Request(IntEnum):
    """Flags for one entry into compiled code, which clears them."""

    BIND_ONLY = 1
    VETTED = 2  # Python has proved that the written arguments overlap nothing
    FLAT_OUT = 4  # `out=` is a tuple of arrays, whatever form the result has


MOST_GPUS = 16


class Allocation(IntEnum):
    """What a slice's offset counts from. The last three each begin a run of numbers."""

    TABLE = 0
    STATE = 1  # what an instance keeps between runs: events and CUDA graphs
    ARENA = 2
    PINNED = 3  # the arena of page-locked host memory
    GPU_ARENAS = 4
    GPUS = GPU_ARENAS + MOST_GPUS  # the frame's `GPU` record for each
    ARGUMENTS = GPUS + MOST_GPUS


class Flow(IntEnum):
    """How Bind moves one tensor to a GPU."""

    EMPTY = 0
    RESIDENT = 1
    INLINED = 2
    SPILLED = 3  # in the transfer that the segment's small tensors share
    SPILLED_ALONE = 4  # in a transfer of its own, which can overlap compute


class Form(IntEnum):
    """How outputs are handed back."""

    ARRAY = 0
    TUPLE = 1
    NONE = 2
    NESTED = 3  # as a tuple, which Python then arranges


INSTRUCTION = columns("opcode", "a", "b", "c")

#: An input or an output of a plan. Its part of the bind key, from `key` on, is whether it is
#: staged, its byte strides if so, and for an input its sizes.
PARAMETER = columns(
    "number_type",  # the Python type, if it takes a number and not an array
    "dtype",  # the NumPy object
    "kind",
    "itemsize",
    "rank",
    "written",
    "key",
    "sizes",  # of an output: the register of each size
    "alias",  # of an output: the updated input that it is, or -1
)
#: An element of an input that the shape program needs.
HOST_READ = columns("argument", "index", "key")
#: `allocation` and `size` are registers. The buffer lives from task `start` to before `end`.
BUFFER = columns("allocation", "size", "start", "end")
#: A word of the argument table that holds an address inside `buffer`.
SLOT = columns("word", "buffer")
#: A slot that points into a caller's array, and so is written on every run.
PATCH = columns("word", "allocation", "offset")
#: In a plan, `arguments` is a word of the table and `blocks` and `work` are registers. In an
#: instance they are an address and numbers. `work` estimates the cost in CPU cycles.
TASK = columns("function", "arguments", "blocks", "work", "number")

#: A tensor of a copy flow, in the order of parcels and then flows. `size` is the register of its
#: bytes. Sizing writes a `Flow` and the offset to the two registers from `result`, and a parcel's
#: shared and total bytes to the two from `parcel`. `budget` is the flow's, on its first tensor.
FLOW_ENTRY = columns("size", "alignment", "resident", "budget", "result", "parcel")

#: A compiled variant. Immutable, and shared by all frames.
PLAN = columns(
    "family",  # the Python object that stands for the call's structure and static values
    "form",
    "input_count",
    "output_count",
    "parameters",
    "key_size",
    "reads",
    "read_count",
    "code",  # instruction `i` writes register `key_size + i`
    "code_size",
    "flows",
    "flow_count",
    "flows_at",  # the instruction before which they are sized
    "arenas",  # the allocations that are packed
    "arena_count",
    "guards",  # per check: whether failing it means "another variant" and not an error
    "buffers",
    "buffer_count",
    "words",  # per word of the argument table: the register with its value or offset
    "word_count",
    "slots",
    "slot_count",
    "tasks",
    "task_count",
)

#: The head of a bind. The registers follow it, the key first, then an offset per buffer, and then
#: a size per arena.
BIND = columns("valid")

#: What a call knows of one of its arrays. `low` and `high` bound the bytes that it touches.
ARGUMENT = columns("array", "low", "high", "number")

#: The mutable state that one frame keeps for one plan.
INSTANCE = columns(
    "plan",
    "next",
    "arguments",
    "bases",  # per allocation
    "key",
    "binds",
    "bind_size",
    "bind_capacity",
    "victim",  # the cache entry to overwrite next
    "bind",  # the one in use
    "resolved_bind",  # what `table`, `patches` and `tasks` were made from
    "resolved_generation",
    "state",
    "table",
    "patches",
    "patch_count",
    "tasks",
    "task_count",
    "scratch",
)

#: All that one call in flight owns.
FRAME = columns(
    "runtime",
    "instances",
    "instance",  # the one that the last entry chose
    "bases",  # per allocation below the arguments
    "capacities",
    "generation",  # counts the changes of `bases`
    "threads",
    "request",
    "status",
    "detail",
    "position",
)

#: Addresses that differ between processes, so that cached code cannot hold them.
RUNTIME = columns(
    "bind",
    "replay",
    "pool",
    "new_array",
    "array_type",
    "tuple_type",
    "float_type",
    "none",
)


def _cache_line(*names: str) -> np.dtype:
    spare = ALIGNMENT // WORD - len(names)
    return columns(*names, *(f"padding{i}" for i in range(spare)))


#: The worker pool. One `LANE` per thread follows it; lane 0 is the calling thread's.
POOL = np.dtype(
    [
        # Workers spin on the first line, so what changes with each block lies on the second.
        *_cache_line("epoch", "function", "arguments", "lanes", "workers", "stopping").descr,
        *columns("owned", "unfinished", "failure", *(f"spare{i}" for i in range(5))).descr,
    ],
    align=True,
)
#: A thread's share of the job is the `unclaimed` blocks before `end`.
LANE = _cache_line("unclaimed", "end", "asleep", "alarm")


class Call(IntEnum):
    """The driver's table of functions. Members have the driver's own names."""

    cuInit = 0
    cuGetErrorName = auto()
    cuDeviceGetCount = auto()
    cuDeviceGet = auto()
    cuDeviceGetAttribute = auto()
    cuDevicePrimaryCtxRetain = auto()
    cuCtxPushCurrent = auto()
    cuCtxPopCurrent = auto()
    cuPointerGetAttribute = auto()
    cuMemAlloc = auto()
    cuMemFree = auto()
    cuMemHostAlloc = auto()
    cuMemFreeHost = auto()
    cuMemcpy = auto()
    cuMemcpyAsync = auto()
    cuModuleLoadData = auto()
    cuModuleGetFunction = auto()
    cuLaunchKernel = auto()
    cuStreamCreate = auto()
    cuStreamDestroy = auto()
    cuStreamSynchronize = auto()
    cuStreamWaitEvent = auto()
    cuEventCreate = auto()
    cuEventDestroy = auto()
    cuEventRecord = auto()
    cuEventQuery = auto()
    cuEventSynchronize = auto()
    cuStreamBeginCapture = auto()
    cuStreamEndCapture = auto()
    cuGraphInstantiateWithFlags = auto()
    cuGraphExecUpdate = auto()
    cuGraphLaunch = auto()
    cuGraphDestroy = auto()
    cuGraphExecDestroy = auto()


class Stream(IntEnum):
    COMPUTE = 0
    UPLOAD = 1
    DOWNLOAD = 2


class Command(IntEnum):
    LAUNCH = 0
    TRANSFER = 1
    RECORD = 2
    WAIT = 3


#: A frame's hold on one GPU, in pinned memory. Work goes to `stream`; graphs are captured on the
#: three streams from `capture`. A kernel that meets a bad index writes the three `fault` columns.
GPU = columns(
    "driver",
    "context",
    "stream",
    "capture",
    "upload",
    "download",
    "fault",
    "fault_index",
    "fault_limit",
)
#: A run of work on one GPU. `fetches` rows of `FETCH` follow, then `length` words of commands.
SEGMENT = columns("gpu", "cache", "fetches", "length")
#: Copies a scalar from host memory into a word of the commands.
FETCH = columns("word", "source", "size")
#: A command is `length` words, these included. It is skipped unless `active`.
COMMAND = columns("kind", "stream", "length", "active")
#: The kernel's parameters follow.
LAUNCH = columns(
    "function", "grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared"
)
TRANSFER = columns("target", "source", "size")
#: A segment's cache is the entry to replace next, then per entry a graph and the commands in it.
GRAPH_CAPACITY = 4
#: Orders a GPU's stream after another's, or with no `waiter`, the host.
SYNCHRONIZE = columns("gpu", "event", "waiter")
#: Its status when a kernel has met a bad index. No driver error has this code.
BAD_INDEX = -1
#: The driver takes 4 KiB of parameters for a kernel.
MOST_PARAMETERS = 512
