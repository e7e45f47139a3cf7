"""The state of the simulated GPUs, which the driver, its graphs and cuBLASLt all work on."""

from __future__ import annotations

import ctypes
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ...jit_kernels.layouts import nvidia
from .objects import AddressSpace, DriverFailure, Handles, require
from .streams import SimulatedStream, Streams, Work

DEVICE_COUNT = 2

_Sizes = tuple[int, ...]
#: Decodes a launch's parameter pointers, grid, block and shared bytes into something to run.
SimulatedKernel = Callable[[int, _Sizes, _Sizes, int], Callable[[], None]]


@dataclass(eq=False)
class LoadedKernel:
    device: int
    kernel: SimulatedKernel
    #: The kernel's static shared memory, and the block size that its registers allow. Numba's
    #: simulator knows neither.
    static_shared_bytes: int = 0
    most_threads: int = nvidia.MOST_THREADS
    #: The limit on dynamic shared memory, once `cuFuncSetAttribute` has set it.
    most_shared_bytes: int | None = None


class SimulatedGpus:
    """The memory, streams and handles of all simulated GPUs, and each thread's current context.

    Not thread-safe: the driver holds one lock around each of its calls.
    """

    def __init__(self) -> None:
        self.streams, self.handles, self.memory = Streams(), Handles(), AddressSpace()
        #: The count of calls of each function, and of "H2D", "D2H" and "D2D" transfers that have
        #: run.
        self.calls: Counter[str] = Counter()
        self._legacy = [SimulatedStream(device) for device in range(DEVICE_COUNT)]
        self._threads = threading.local()

    def check(self, address: int, size: int, alignment: int = 0) -> None:
        """Raises unless the running kernel may touch these bytes."""
        illegal, device = nvidia.CUDA_ERROR_ILLEGAL_ADDRESS, self.streams.device
        if self.memory.block(address, size, illegal).device not in (None, device):
            raise DriverFailure(illegal, f"a kernel on GPU {device} touches another's memory")
        if address % (alignment or size):
            raise DriverFailure(
                nvidia.CUDA_ERROR_MISALIGNED_ADDRESS, f"{size} bytes at {address:#x}"
            )

    @property
    def device(self) -> int:
        require(self._contexts, "no context is current", nvidia.CUDA_ERROR_INVALID_CONTEXT)
        return self._contexts[-1] - 1

    def stream(self, handle: int) -> SimulatedStream:
        stream = self._stream_on(self.device, handle)
        is_ours = stream.device == self.device
        require(is_ours, "the stream is of another context", nvidia.CUDA_ERROR_INVALID_HANDLE)
        return stream

    def kernel(self, handle: int, grid: _Sizes, block: _Sizes, shared: int, pointers: int) -> Work:
        function, limits = (
            self.handles.get(handle, LoadedKernel),
            nvidia.MOST_GRID + nvidia.MOST_BLOCK,
        )
        require(function.device == self.device, "the function is of another context")
        fits = all(map(operator.le, grid + block, limits)) and min(*grid, *block) > 0
        require(fits and math.prod(block) <= nvidia.MOST_THREADS, f"a grid {grid} of {block}")
        status = nvidia.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
        require(math.prod(block) <= function.most_threads, f"a block of {block} threads", status)
        most = function.most_shared_bytes or nvidia.MOST_SHARED_BYTES - function.static_shared_bytes
        require(0 <= shared <= most, f"{shared} bytes of shared memory")
        return Work("kernel", function.kernel(pointers, grid, block, shared))

    def copy(self, target: int, source: int, size: int) -> Work:
        """Returns the work of a copy. Pageable memory is refused, since a real copy may block."""
        blocks = [self.memory.block(end, size) for end in (source, target)]

        def run() -> None:
            is_kept = blocks == [self.memory.find(end, size) for end in (source, target)]
            require(is_kept, "an end of a copy has been freed", nvidia.CUDA_ERROR_ILLEGAL_ADDRESS)
            self.calls["2".join("H" if block.device is None else "D" for block in blocks)] += 1
            ctypes.memmove(target, source, size)

        return Work("copy", run, fixed=[block.device for block in blocks])

    @property
    def _contexts(self) -> list[int]:
        return vars(self._threads).setdefault("contexts", [])

    def _stream_on(self, device: int, handle: int) -> SimulatedStream:
        if handle == nvidia.CU_STREAM_PER_THREAD:
            return vars(self._threads).setdefault(f"stream{device}", SimulatedStream(device))
        if handle in (0, nvidia.CU_STREAM_LEGACY):
            return self._legacy[device]
        return self.handles.get(handle, SimulatedStream)
