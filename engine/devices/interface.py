"""What a kind of device gives the engine.

Every kind fills `Backend` and `Device`. One that has memory and streams of its own fills their
subclasses `AcceleratorBackend` and `Accelerator`. Streams and events are the driver's handles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...graph.symbolic import Int
from ..tasks.axes import Axis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Task
from .kernels import KernelTable


class Memory(NamedTuple):
    """`size` bytes at `address`, which last as long as `owner`."""

    address: int
    size: int
    owner: object


class Handle(Protocol):
    """A resource of the driver, which lasts as long as this object."""

    value: int


class Backend(ABC):
    """A kind of device. Making one touches no hardware."""

    #: A device's name is this, or this with a colon and an ordinal.
    kind: str
    kernels: KernelTable

    @abstractmethod
    def open(self, name: str) -> Device:
        """Always the same object for one name. Raises `DeviceError` if the device is missing."""


class Device(ABC):
    name: str

    @abstractmethod
    def copy(
        self, source: BufferSlice, target: BufferSlice, axes: Sequence[Axis], only_if: Int
    ) -> Step:
        """Copies along `axes`, whose strides are those of the source and the target."""

    @abstractmethod
    def clean(self, ranges: Sequence[Word], size: Int) -> Step:
        """Zeroes `ranges`, each an address and a size. It does nothing if their sum `size` is 0."""

    @abstractmethod
    def encode(self, step: Step, state: StateLayout) -> Task:
        """A scheduled step of this device, as a task of the replay loop."""

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """At least `size` bytes, for an arena or a persistent buffer."""


@dataclass(frozen=True, eq=False)
class DeviceArgument:
    """A caller's array on an accelerator."""

    source: Any
    #: A NumPy array with the same address and layout, for compiled code. Python must not read it.
    stand_in: np.ndarray
    device: str
    #: The stream on which its producer may still be writing it.
    stream: int | None
    #: Whether its library reads it without regard to streams, so that a call must wait.
    is_synchronous: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stand_in.shape

    @property
    def dtype(self) -> np.dtype:
        return self.stand_in.dtype

    @property
    def ndim(self) -> int:
        return self.stand_in.ndim


class RangeEnd(NamedTuple):
    """`dst` or `src` of `tl.copy_ranges`: a host array, or the stand-in of `argument`."""

    array: np.ndarray
    argument: DeviceArgument | None


class AcceleratorBackend(Backend):
    #: The stream of a call that names none, and whose arrays name none.
    default_stream: int

    @abstractmethod
    def open(self, name: str) -> Accelerator: ...

    @abstractmethod
    def argument(self, item: object) -> DeviceArgument | None:
        """`item` as an array on such a device, or None if it is not one."""

    @abstractmethod
    def stream_handle(self, stream: object) -> int:
        """Of what a caller passes as `stream=`."""

    @abstractmethod
    def copy_ranges(
        self, target: RangeEnd, source: RangeEnd, table: np.ndarray, tiles: int, stream: int | None
    ) -> None:
        """The rows of `table` are checked target offsets, source offsets, sizes and first tiles."""


class Accelerator(Device):
    @abstractmethod
    def allocate_pinned(self, size: int) -> Memory:
        """Host memory that the device can reach."""

    @abstractmethod
    def upload(self, address: int, size: int) -> Memory:
        """A copy of host memory, which has arrived when this returns."""

    @abstractmethod
    def download(self, address: int, size: int, state_address: int) -> np.ndarray:
        """A copy of bytes, once the work of the `DeviceState` at `state_address` is done."""

    @abstractmethod
    def new_array(
        self, like: object, shape: tuple[int, ...], dtype: np.dtype, stream: int
    ) -> DeviceArgument:
        """An empty array of the library that made `like`, to be written on `stream`."""

    @abstractmethod
    def new_state(self) -> DeviceState: ...

    @abstractmethod
    def new_event(self) -> Handle: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None:
        """The event passes once the work that is now on the stream is done."""

    @abstractmethod
    def wait(self, stream: int, event: int) -> None:
        """Makes the stream's later work wait for the event."""

    @abstractmethod
    def has_passed(self, event: int, *, block: bool) -> bool:
        """With `block`, the host waits until it has."""


class DeviceState(ABC):
    """The streams that one frame has on one accelerator."""

    device: Accelerator
    #: Of its `abi.GPU` record, through which tasks reach the device.
    address: int
    #: For calls whose own stream is on another device.
    own_stream: int

    @abstractmethod
    def use_stream(self, stream: int) -> None:
        """Sends the frame's work to `stream` from now on."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the frame's work."""

    @abstractmethod
    def drain(self) -> None:
        """Like `synchronize`, for a call that has failed already: it raises nothing."""

    @abstractmethod
    def take_fault(self) -> Exception | None:
        """What a kernel has reported since this was last called."""

    @abstractmethod
    def run_timed(self, task: Task, block: np.ndarray) -> list[tuple[int, int]]:
        """Runs a segment's task. Returns each command's start and end, by the clock `ffi.now`."""
