"""The tables that Python writes and compiled code reads: columns, opcodes and statuses.

Every column is a 64-bit integer. A column that names a table or a function holds its address.
"""

from enum import IntEnum
from typing import Any

import numpy as np

WORD = 8
#: Buffers start on a cache line, which is also the widest vector.
ALIGNMENT = 64
#: The alignment that NVIDIA's libraries want of buffers on a GPU.
GPU_ALIGNMENT = 256


def columns(*names: str) -> np.dtype:
    """Returns the dtype of a record of 64-bit integers."""
    return np.dtype([(name, np.int64) for name in names], align=True)


def record(columns: np.dtype, /, **values: Any) -> list[Any]:
    """Returns `values`, which name every column, in the order of `columns`."""
    names = columns.names or ()
    assert values.keys() == set(names), values.keys() ^ set(names)
    return [values[name] for name in names]


def new_row(columns: np.dtype, /, **values: int) -> np.ndarray:
    """Returns a table of one row."""
    return np.array(record(columns, **values), np.int64).view(columns)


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
    FLOAT_POWER = 21
    POWER = 22  # 1 if the exponent is negative
    BITWISE_AND = 23
    BITWISE_XOR = 24
    RESERVE = 25  # leaves its register for something else to write


class Status(IntEnum):
    """Why compiled code returned to Python."""

    DONE = 0
    # Before any task has run:
    NEED_VARIANT = 1  # no plan in the frame takes these arguments
    NEED_VALIDATION = 2  # a written argument may be read-only or overlap another
    BAD_OUT = 3  # `out=` does not mirror the result
    NULL_ADDRESS = 4  # argument number `detail` has bytes but no address
    # With the frame's position at the start of a section:
    CHECK_FAILED = 5  # its check number `detail`
    NEED_MEMORY = 6  # an arena or a persistent buffer is smaller than its bind needs
    NEED_RESULT = 7  # it is the last, so the sizes of the outputs are now known
    # With the frame's position at the next task, from where replay can go on:
    POLL = 8
    NEED_WORKERS = 9
    NEED_PYTHON = 10  # to run that task
    LOG_FULL = 11
    # With the frame's position at the culprit:
    TASK_FAILED = 12  # `detail` is what its kernel returned
    RAISED = 13  # a ufunc's C loop has set an exception, which is now the frame's `error`


class Request(IntEnum):
    """Flags for one entry into compiled code, which clears them."""

    BIND_ONLY = 1
    VALIDATED = 2  # Python has proved that the written arguments overlap nothing
    FLAT_OUT = 4  # `out=` is a tuple of arrays, whatever form the result has
    LEAVE_RESULT = 8  # Python allocates outputs whose sizes depend on data


MOST_GPUS = 16
MOST_THREADS = 1024


class Allocation(IntEnum):
    """What a slice's offset counts from. The last three each begin a run of numbers."""

    TABLE = 0
    STATE = 1  # what a section keeps between runs: events and CUDA graphs
    INSTANCE = 2  # its record
    SUMMARIES = 3  # the instance's summaries of arrays that kernels have allocated
    ARENA = 4
    PINNED = 5  # the arena of page-locked host memory
    GPU_ARENAS = 6
    GPUS = GPU_ARENAS + MOST_GPUS  # the frame's record for each, through which tasks reach it
    ARGUMENTS = GPUS + MOST_GPUS  # and after the arguments, the persistent buffers


class Kind(IntEnum):
    """The kind of a task. Replay hands the kinds above the frame's `native` to Python."""

    KERNEL = 0
    SEGMENT = 1  # of work on a GPU
    PYTHON = 2


class Move(IntEnum):
    """What a row of a control task does to `target`, which is a variable unless stated."""

    SET = 0  # to the number `source`
    READ = 1  # from the address `source`, as a number of the dtype `kind` and `itemsize`
    ADD = 2  # the number `source`
    SWAP = 3  # the persistent buffers `target` and `source`
    JUMP = 4  # to section `source` after this one
    JUMP_UNLESS = 5  # likewise, unless the variable is positive


class Summary(IntEnum):
    """The parallel arrays that describe the arrays that a kernel has allocated and returned."""

    RELEASE = 0  # a C function that takes `OWNER`, or 0 once it has been called
    OWNER = 1
    SOURCE = 2
    SIZE = 3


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
    LIST = 4  # as a tuple, which only has to become a list


class MemoryOrder(IntEnum):
    """The arrays that a parameter takes. One that does not lie as it expects is staged."""

    ANY = 0
    C = 1  # any but a large one in Fortran order, which is worth a variant of its own
    FORTRAN = 2  # as an input, only one that lies so


LEAST_FORTRAN_BYTES = 1 << 18

INSTRUCTION = columns("opcode", "a", "b", "c")

#: An input or an output of a plan. Its variables, from `key` on, are whether it is staged, its
#: byte strides if so, and its sizes. Those of an output are -1 without `out=`.
PARAMETER = columns(
    "number_type",  # the type of a Python number or a NumPy scalar, if it is one and not an array
    "dtype",  # the NumPy object
    "kind",
    "itemsize",
    "rank",
    "written",
    "order",  # a `MemoryOrder`
    "key",
    # The rest is for outputs.
    "sizes",  # the first section's register of each size, or -1 if it depends on data
    "final_sizes",  # the last section's
    "padded",  # whether rows of `out=` may be longer than those of the result
    "alias",  # the updated input that it is, or -1
)
#: Larger tensors are data, and no shape program reads them. NumPy allows 64 axes, and padding takes
#: two numbers for each.
MOST_READ_ELEMENTS = 128
#: An element of an input that the shape program needs.
HOST_READ = columns("argument", "index", "key")
#: `allocation` and `size` are registers. The buffer lives from task `start` to before `end`.
#: While it has no bytes, it lies where buffer `within` does, unless that is negative.
BUFFER = columns("allocation", "size", "start", "end", "within")
#: A job for the planner: `count` buffers in the order of their starts, which end by `horizon`.
PLANNER_JOB = columns("buffers", "count", "horizon", "sizes", "offsets", "scratch")
#: A word of the argument table that holds an address inside `buffer`.
SLOT = columns("word", "buffer")
#: A slot that points into a caller's array or a persistent buffer. It is written on each run.
PATCH = columns("word", "allocation", "offset")
#: In a section, `arguments` is a word of the table and `blocks` and `work` are registers. In its
#: state they are an address and numbers. `work` estimates the cost in CPU cycles.
TASK = columns("kind", "function", "arguments", "blocks", "work", "number")
#: A variable that a section's shape program reads, and its register.
KEY = columns("variable", "register")
#: A persistent buffer that a section fills, and the register of the bytes that it needs.
PERSISTENT = columns("allocation", "size")
#: The block of a control task. `count` rows of `MOVE` follow.
CONTROL = columns("instance", "count")
MOVE = columns("move", "target", "source", "kind", "itemsize")

#: The bytes of a launch's uploads that may be inlined.
INLINE_BYTES = 128
#: The alignment of the inlined bytes together, which is that of the widest load.
WINDOW_ALIGNMENT = 16
#: A copy flow of `count` rows of `FLOW_TENSOR`, which follow those of the flow before it. Sizing
#: writes the offset and bytes of its window to the two registers from `window`, and the shared
#: and total bytes of its batch to the two from `batch`.
COPY_FLOW = columns("count", "budget", "by_value", "window", "batch")
#: `size` is a register. Sizing writes a `Flow` and the offset to the two from `result`.
FLOW_TENSOR = columns("size", "alignment", "resident", "result")

#: A Python object that a plan needs in a dict under `key`, or if that is 0 in a cell. One without
#: a holder always fails.
WATCH = columns("holder", "key", "expected")

#: A compiled variant. Immutable, as its sections are, and shared by all frames.
PLAN = columns(
    "signature",  # the `CallSignature` of its calls, which is compared by identity
    "watches",
    "watch_count",
    "precondition",  # a Python function of the inputs, which decides if a watch fails
    "form",
    "input_count",
    "output_count",
    "parameters",
    "reads",
    "read_count",
    "is_data_dependent",  # whether the size of an output is known only in the last section
    "section_count",
    "gpu_count",
)

#: Tasks that run in order, and whose sizes are all known when the first of them starts.
SECTION = columns(
    "keys",
    "key_count",
    "code",  # instruction `i` writes register `i`
    "code_size",
    "flows",
    "flow_count",
    "flow_tensors",
    "flows_at",  # the instruction before which they are sized
    "arenas",  # the allocations that are packed
    "arena_count",
    "guards",  # per check: whether failing it means "another variant" and not an error
    "buffers",
    "buffer_count",
    "persistent",
    "persistent_count",
    "words",  # per word of the argument table: the register with its value or offset
    "word_count",
    "slots",
    "slot_count",
    "tasks",
    "task_count",
)

#: The head of a bind. The registers follow it, then an offset per buffer, and a size per arena.
BIND = columns("valid")

#: What a call knows of one of its arrays. `low` and `high` bound the bytes that it touches.
ARGUMENT = columns("array", "low", "high", "number", "imaginary")

#: The mutable state that one frame keeps for one section.
SECTION_STATE = columns(
    "section",
    "binds",
    "bind_size",
    "bind_capacity",
    "victim",  # the cache entry to overwrite next
    "bind",  # the one in use
    "generation",  # the frame's when the tables below were made from `bind` and fitted, or -1
    "state",
    "table",
    "patches",
    "patch_count",
    "tasks",
    "task_count",
    "planner",
)

#: The mutable state that one frame keeps for one plan.
INSTANCE = columns(
    "plan",
    "next",
    "arguments",
    "variables",
    "bases",  # per allocation
    "capacities",
    "sections",
    "successor",  # the section to run after this one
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
    "section",
    "position",  # a task of the section, or `UNOPENED`
    "lacks_result",
    "native",  # the highest `Kind` that replay runs itself
    "log",  # where the next `EVENT` goes, or 0 unless the call is profiled
    "log_end",
    *("error_type", "error", "traceback"),
)
UNOPENED = -1
#: Below this many cycles, sharing a task costs more than it saves.
PARALLEL_WORK = 16_000
#: How often compiled code lets Python handle signals.
POLL_NANOSECONDS = 50_000_000

#: A thread ran `blocks` blocks of task `number`; times are in nanoseconds. `thread` may
#: instead be one of the two markers below.
EVENT = columns("thread", "number", "blocks", "start", "end")
#: Section `number` was opened. Each variable of its key follows, with its value in `start`.
OPENED, KEYED = -1, -2

#: Addresses that differ between processes, so that cached code cannot hold them.
RUNTIME = columns(
    "enter",
    "bind",
    "replay",
    "pool",
    "new_array",
    "new_scalar",
    "array_type",
    "tuple_type",
    "bool_type",
    "int_type",
    "float_type",
    "none",
)


def _cache_line(*names: str) -> np.dtype:
    spare = ALIGNMENT // WORD - len(names)
    return columns(*names, *(f"padding{i}" for i in range(spare)))


#: The worker pool. One `THREAD` per thread follows it; the first is the calling thread's.
POOL = np.dtype(
    [
        # Workers spin on the first line, so what changes with each block lies on the second.
        *_cache_line(
            "epoch", "function", "arguments", "threads", "workers", "stopping", "timed"
        ).descr,
        *columns("owned", "unfinished", "failure", *(f"spare{i}" for i in range(5))).descr,
    ],
    align=True,
)
#: A thread's share of the job is the `unclaimed` blocks before `end`.
#: If the job is `timed`, the thread notes when it worked and how many blocks it ran.
THREAD = _cache_line("unclaimed", "end", "asleep", "semaphore", "started", "ended", "blocks")


class Stream(IntEnum):
    """The streams that a frame has on each GPU."""

    COMPUTE = 0
    UPLOAD = 1
    DOWNLOAD = 2
