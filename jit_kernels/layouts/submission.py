"""The records through which compiled code hands work to a GPU."""

from enum import IntEnum

from ...base.abi import columns

#: A status beside the driver's: a kernel has met a bad index.
BAD_INDEX = 9_000
#: cuBLASLt's statuses count from here.
BLAS_ERRORS = 10_000

#: A frame's state on one GPU, in pinned memory.
GPU = columns(
    "driver",
    "context",
    "stream",  # where work goes
    *("compute", "upload", "download"),  # for captures and profiles, by `abi.Stream`
    "link",  # an event that orders one stream after another
    "epoch",  # counts the times that the frame has freed an arena
    "uses_host",  # whether a transfer may be running, so that the host must leave its memory alone
    *("fault", "fault_index", "fault_limit"),  # written by a kernel that meets a bad index
)
#: Orders a GPU's stream after another's, or with no `waiter`, the host.
SYNCHRONIZE = columns("gpu", "event", "waiter")


class Command(IntEnum):
    LAUNCH = 0
    TRANSFER = 1
    PRODUCT = 2
    RECORD = 3
    WAIT = 4


#: A run of work on one GPU. `fetches` rows of `FETCH` follow, then `length` words of commands.
SEGMENT = columns("gpu", "cache", "fetches", "length")
#: Copies host memory into the commands.
FETCH = columns("word", "source", "size")
#: A command is `length` words, these included. It is skipped unless `active`. In a graph's copy of
#: the commands, `node` is its handle there.
COMMAND = columns("kind", "stream", "length", "active", "node")
#: The kernel's parameters follow.
LAUNCH = columns(
    "function", "grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared"
)
#: A copy. It `is_foreign` if an end lies outside the arenas, in memory that may have been freed
#: since.
TRANSFER = columns("target", "source", "size", "is_foreign")
#: What `RECORD` and `WAIT` point to. While a graph is built, the last three are the latest
#: commands of each stream that are known to come before it.
MARK = columns("event", "compute", "upload", "download")

#: What decides cuBLASLt's algorithm, in its own terms: column-major, and counted in elements.
PROBLEM = columns(
    *("input_type", "output_type", "compute_type", "scale_type", "epilogue"),
    *("m", "n", "k", "transposes_a", "transposes_b", "a_leading", "b_leading", "d_leading"),
    *("batches", "a_stride", "b_stride", "d_stride", "workspace_size", "is_usable"),
)
#: A `LAUNCH` follows, which stands in where the library has no algorithm. `library` is its table
#: of functions. `choices` has room for `GRAPH_CAPACITY` rows of `CHOICE`. Each submission sets
#: `choice` to one of them, and `serial` to that row's if it has an algorithm.
PRODUCT = columns(
    *(PROBLEM.names or ()),
    *("a", "b", "bias", "d", "workspace", "library", "handle", "choices", "choice", "serial"),
)
#: A cached cuBLASLt algorithm for one `PROBLEM`. `serial` numbers a matmul's choices from 1.
CHOICE = columns(
    *(PROBLEM.names or ()),
    *("a_alignment", "b_alignment", "d_alignment", "is_found", "serial"),
    *(f"algorithm{word}" for word in range(8)),
)

#: A segment's cache. `stopped` is the offset of the command at which it last failed. A `GRAPH` and
#: a copy of the commands follow for each entry.
GRAPH_CACHE = columns("victim", "stopped", "has_built")
GRAPH = columns("executable", "source", "epoch")
GRAPH_CAPACITY = 4
#: Up to this many commands cost less to issue than a graph does to launch.
MOST_DIRECT = 3

#: The lanes of one executable on one GPU, as a linked list.
LANES = columns("driver", "context", "first")
#: A lane: the calls that use one frame in turn. Call `n` has the event and the item of `held`, a
#: Python list, at `n % MOST_RUNNING`. `frame` and `finish` are Python objects too.
LANE = columns(
    *("gpu", "next", "is_taken", "stream_id", "started", "retired", "events", "held"),
    *("frame", "finish"),
)
#: With this many calls running, the next waits for the oldest, so that a loop cannot hold memory
#: without bound.
MOST_RUNNING = 16
#: Up to this many lanes are made for other streams, so that their calls need not wait.
MOST_LANES = 8
#: The most lanes for one stream's uploads: enough for the host to fill one frame's pinned memory
#: while the GPU reads that of others.
MOST_UPLOADING = 3

#: The keys of `__cuda_array_interface__`, and one more that some readers of it add.
INTERFACE_KEYS = "shape", "typestr", "data", "strides", "stream", "mask", "device"
#: What the entry point for device arrays works with. All but the first two are Python objects.
DISPATCH = columns(
    *("runtime", "driver", "libraries", "routes", "dtypes", "stream_handle"),
    *("dict_type", "exception", "true"),
    *(f"{key}_key" for key in INTERFACE_KEYS),
)
#: The first item of a route's key for no `out=` and for one array. For a tuple it is the length.
NO_OUT, ONE_OUT = -2, -1
#: The ordinal in a route's key of an argument on the host.
ON_HOST = -1
#: The allocator of `DeviceArray`. `free` is the destructor of the capsule that owns the memory.
ALLOCATOR = columns("driver", "context", "free", "is_inherited")
