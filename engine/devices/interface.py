"""What a kind of device gives the runtime.

Every kind fills `Backend` and `Device`. One that has memory and streams of its own fills their
subclasses `AcceleratorBackend` and `Accelerator`. Streams are the driver's handles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Memory(NamedTuple):
    """`size` bytes at `address`, which last as long as `owner`."""

    address: int
    size: int
    owner: object


class Backend(ABC):
    """A kind of device, as `BACKEND` in its `backend.py`. Making one touches no hardware."""

    @abstractmethod
    def open(self, name: str) -> Device:
        """Always the same object for one name. Raises `DeviceError` if the device is missing."""


class Device(ABC):
    name: str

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
    """`dst` or `src` of `tl.copy_ranges`: a host array, or the stand-in of `argument`."""

    array: np.ndarray
    argument: DeviceArgument | None


class AcceleratorBackend(Backend):
    #: The stream of a call that names none, and whose arrays name none.
    default_stream: int

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether its software is. To find out starts no driver, which a fork would not survive."""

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

    @abstractmethod
    def new_entry(self, runtime: np.ndarray) -> Entry:
        """`runtime` is an `abi.RUNTIME`."""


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
    def new_lanes(self) -> Lanes: ...


class Lane(NamedTuple):
    """Calls that use the memory of one `user` in turn, while earlier ones may still be running."""

    state: DeviceState
    user: Any
    #: For an `Entry`: the user's `abi.FRAME`, and what goes on with a call that has stopped. That
    #: takes the driver's status, and raises unless it is 0.
    frame: np.ndarray | None = None
    finish: Callable[[int], None] | None = None


class Lanes(ABC):
    """Those of one owner on one accelerator. Any thread may use them."""

    @abstractmethod
    def taken(self, stream: int, new_lane: Callable[[], Lane]) -> AbstractContextManager[Lane]:
        """A lane whose work goes to `stream`. Raises what an earlier call has reported."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all calls, and raises what they report."""


class Entry(ABC):
    """The compiled way into one executable for device arrays."""

    #: Takes the inputs, `out=` and `stream=`. Gives the result, or a list if it has done nothing.
    enter: Callable[[tuple[Any, ...], Any, Any], Any]

    @abstractmethod
    def add_route(
        self, out: object, devices: Sequence[str], signature: object, lanes: Lanes
    ) -> None:
        """For calls with an `out=` of this form, whose inputs and then targets are on `devices`."""


class DeviceState(ABC):
    """The streams that one frame has on one accelerator."""

    device: Accelerator
    #: Of the record through which tasks reach the device.
    address: int

    @abstractmethod
    def order(self, streams: Iterable[int | None], *, inwards: bool) -> None:
        """Makes the frame's work wait for what is now on the streams, or else them for it."""

    @abstractmethod
    def hold(self, held: object) -> None:
        """Ends a call on its lane. `held` lives until the call's work is done."""

    @abstractmethod
    def wait_for_calls(self) -> None:
        """For those that have ended on its lane, if it has one."""

    @abstractmethod
    def forget_arenas(self) -> None:
        """Drops whatever may refer to them, since one has been freed."""

    @abstractmethod
    def error(self, status: int) -> Exception: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the frame's work."""

    @abstractmethod
    def drain(self) -> None:
        """Like `synchronize`, for a call that has failed already: it raises nothing."""

    @abstractmethod
    def run_timed(self, count: int, location: str, block: np.ndarray) -> list[tuple[int, int]]:
        """Runs a segment of `count` commands. Returns their starts and ends, by `ffi.now`."""
