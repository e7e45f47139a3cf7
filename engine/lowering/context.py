"""The settings and caches that all graphs of one variant are lowered with."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...graph.passes.log import PassLog
from ...graph.symbolic import Int
from ..devices import registry
from ..devices.interface import OwnedMemory
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task


class Constants:
    """The packed and uploaded forms of an executable's weights, which all of its variants share."""

    def __init__(self) -> None:
        #: Packed weights by their source's address and layout, each with a weak reference to it.
        self.packed: dict[object, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        self._uploaded: dict[object, tuple[np.ndarray, OwnedMemory]] = {}

    def address_on(self, device: str, data: np.ndarray) -> int:
        """Returns the address of `data` on a GPU, with the same strides. It uploads once."""
        low, high = np.lib.array_utils.byte_bounds(data)
        if (device, low, high) not in self._uploaded:
            memory = registry.accelerator(device).upload(low, high - low)
            self._uploaded[device, low, high] = data, memory
        return self._uploaded[device, low, high][1].address + data.ctypes.data - low


class WholeLoop(NamedTuple):
    """Tasks for all trips of a loop, the condition for Bind to pick them, and how they run."""

    tasks: Sequence[Task]
    is_chosen: Int
    manner: str


@dataclass(frozen=True)
class LoweringContext:
    debug: bool
    constants: Constants
    #: The GPU that the caller's stream belongs to.
    stream_device: str | None = None
    #: See `probes.Probe`.
    probes: Sequence[Callable[..., Callable[[Sequence[BufferSlice]], None]]] = ()
    #: Whether results are searched for NaN, which stale bytes must then not hold.
    checks_finite: bool = False
    #: Whether parts of a concatenation may be written straight into its result.
    embeds: bool = False
    #: The thread count. It is a variable, so that a stored plan suits a machine with other cores.
    threads: Int = 1
    #: Whether a GPU may round the float32 operands of products to 10 bits of mantissa.
    allows_tf32: bool = False
    #: Makes one task of a loop, where it can.
    whole_loop: Callable[..., WholeLoop | None] | None = None
    passes: PassLog = field(default_factory=PassLog)
    #: The digests of users' kernels, cached since one often stands many times in a graph.
    fingerprints: dict[tuple[object, object], tuple[str, bool]] = field(default_factory=dict)
