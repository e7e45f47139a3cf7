"""What a kind of device gives the runtime.

Every kind fills `DeviceBackend` and `Device`. One that has memory and streams of its own fills
their subclasses `AcceleratorBackend` and `Accelerator`. Streams are the driver's handles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class OwnedMemory(NamedTuple):
    """A block of `size` bytes at `address`, which lasts as long as `owner`."""

    address: int
    size: int
    owner: object


class DeviceBackend(ABC):
    """A kind of device, as `BACKEND` in its `backend.py`. Making one touches no hardware."""

    @abstractmethod
    def open(self, name: str) -> Device:
        """Returns the device `name`, always as the same object, or raises `DeviceError`."""


class Device(ABC):
    name: str

    @abstractmethod
    def allocate(self, size: int) -> OwnedMemory:
        """Allocates at least `size` bytes, for an arena or a persistent buffer."""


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
    #: Whether the engine has made its stream, so that no caller could make that wait for a call.
    owns_stream: bool = False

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
    """The `dst` or `src` of `tl.copy_ranges`: a host array, or the stand-in of `argument`."""

    array: np.ndarray
    argument: DeviceArgument | None


class AcceleratorBackend(DeviceBackend):
    """A kind of device that has memory and streams of its own."""

    #: The stream of a call that names none, and whose arrays name none.
    default_stream: int

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether its software is installed. Asking starts no driver, which a fork would break."""

    @abstractmethod
    def open(self, name: str) -> Accelerator: ...

    @abstractmethod
    def argument(self, item: object) -> DeviceArgument | None:
        """Returns `item` as an array on such a device, or None if it is not one."""

    @abstractmethod
    def stream_handle(self, stream: object) -> int:
        """Returns the driver's handle for what a caller passes as `stream=`."""

    @abstractmethod
    def copy_ranges(
        self, target: RangeEnd, source: RangeEnd, table: np.ndarray, tiles: int, stream: int | None
    ) -> None:
        """Copies checked byte ranges.

        The rows of `table` are the target offsets, source offsets, sizes and first tiles.
        """

    @abstractmethod
    def new_entry(self, runtime: np.ndarray) -> DeviceEntry:
        """Returns a compiled entry point for device arrays. `runtime` is an `abi.RUNTIME`."""


class Accelerator(Device):
    @abstractmethod
    def allocate_pinned(self, size: int) -> OwnedMemory:
        """Allocates host memory that the device can reach."""

    @abstractmethod
    def upload(self, address: int, size: int) -> OwnedMemory:
        """Copies host memory to a new block on the device, and waits for the copy."""

    @abstractmethod
    def download(self, address: int, size: int, state_address: int) -> np.ndarray:
        """Copies bytes to the host, after the work of the `DeviceState` at `state_address`."""

    @abstractmethod
    def new_array(
        self, like: object, shape: tuple[int, ...], dtype: np.dtype, stream: int
    ) -> DeviceArgument:
        """Returns an empty array of the library that made `like`, to be written on `stream`."""

    @abstractmethod
    def new_state(self) -> DeviceState: ...

    @abstractmethod
    def new_lanes(self) -> LanePool: ...


class Lane(NamedTuple):
    """Calls that use the memory of one `user` in turn, while earlier ones may still be running."""

    state: DeviceState
    user: Any
    #: For a `DeviceEntry`: the user's `abi.FRAME`, and the function that finishes a paused call.
    #: That takes the driver's status, and raises unless it is 0.
    frame: np.ndarray | None = None
    finish: Callable[[int], None] | None = None


class LanePool(ABC):
    """The lanes of one owner on one accelerator. Any thread may use them."""

    @abstractmethod
    def taken(self, stream: int, new_lane: Callable[[], Lane]) -> AbstractContextManager[Lane]:
        """Lends a lane whose work goes to `stream`. Raises the error of an earlier call, if any."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all calls, and raises what they report."""


class DeviceEntry(ABC):
    """An executable's compiled entry point for calls with device arrays."""

    #: Takes the inputs, `out=` and `stream=`. Gives the result, or a list if it has done nothing.
    enter: Callable[[tuple[Any, ...], Any, Any], Any]

    @abstractmethod
    def add_route(
        self, out: object, devices: Sequence[str], signature: object, lanes: LanePool
    ) -> None:
        """Lets compiled code take calls with such an `out=`, and with arrays on `devices`.

        `devices` has those of the inputs, and then those of the arrays in `out`.
        """


class DeviceState(ABC):
    """The streams that one frame has on one accelerator."""

    device: Accelerator
    #: The address of the record through which tasks reach the device.
    address: int

    @abstractmethod
    def order(self, streams: Iterable[int | None], *, inwards: bool) -> None:
        """Makes the frame's work wait for the streams if `inwards`, and otherwise them for it."""

    @abstractmethod
    def hold(self, held: object) -> None:
        """Ends a call on its lane. `held` lives until the call's work is done."""

    @abstractmethod
    def wait_for_calls(self) -> None:
        """Waits for the calls that have ended on the frame's lane, if it has one."""

    @abstractmethod
    def forget_arenas(self) -> None:
        """Drops whatever may refer to the frame's arenas, since one has been freed."""

    @abstractmethod
    def error(self, status: int) -> Exception: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the frame's work."""

    @abstractmethod
    def drain(self) -> None:
        """Waits for the frame's work after a call has failed, and raises nothing."""

    @abstractmethod
    def run_timed(self, count: int, location: str, block: np.ndarray) -> list[tuple[int, int]]:
        """Runs a segment of `count` commands. Returns their starts and ends, by `ffi.now`."""
