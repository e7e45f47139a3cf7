"""The memory of one call in flight, and its entries into compiled code."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...base import abi
from ...base.abi import Allocation, Kind, Status
from ...base.device_names import arena_name, ordinal_of
from ...errors import OutOfMemoryError, ThunklineError
from ..devices import registry
from ..devices.interface import Accelerator, DeviceState, OwnedMemory
from ..native import loader
from ..native.ffi import built_in_function, immortal, native, raise_fetched
from ..native.numpy_functions import numpy_function
from ..plan.loading import BIND, ENTER, REPLAY, LoadedPlan
from . import thread_pool
from .footprint import Footprint
from .instances import PlanInstance, SectionState

_NEW_FROM_DESCR, _NEW_SCALAR = 94, 60  # Their indices in NumPy's table of C functions.


class Log(Protocol):
    """The receiver of the `abi.EVENT`s that replay writes during a profiled call."""

    @property
    def room(self) -> tuple[int, int]:
        """The start and end addresses of the buffer that replay writes events to."""

    def take(self, end: int) -> None:
        """Empties the buffer, which is filled up to the address `end`."""

    def make_room(self, count: int) -> None: ...

    def run(self, frame: Frame, section: int, number: int, block: np.ndarray) -> None:
        """Runs and times a task that replay has handed back."""


class _Runtime:
    def __init__(self) -> None:
        self.pool = thread_pool.ThreadPool()
        self.row = abi.new_row(
            abi.RUNTIME,
            enter=loader.address_of(ENTER),
            bind=loader.address_of(BIND),
            replay=loader.address_of(REPLAY),
            pool=self.pool.address,
            new_array=numpy_function(_NEW_FROM_DESCR),
            new_scalar=numpy_function(_NEW_SCALAR),
            array_type=id(np.ndarray),
            tuple_type=id(tuple),
            bool_type=id(bool),
            int_type=id(int),
            float_type=id(float),
            none=id(None),
        )
        self.bind, self.replay = native(BIND, 1), native(REPLAY, 1)


@functools.cache
def _runtime() -> _Runtime:
    return immortal(_Runtime())


def runtime_row() -> np.ndarray:
    """Returns the process's `abi.RUNTIME`."""
    with loader.COMPILE_LOCK:
        return _runtime().row


class Frame:
    """All that one call owns: arenas, streams, and an instance of each plan.

    One thread uses it at a time. An interrupt may end any method. So compiled code is told of
    memory only once that is held, and is told to forget it before it is let go.
    """

    def __init__(self, threads: int, memory_limit: int | None) -> None:
        self.array = np.zeros(1, abi.FRAME)
        self._row = self.array[0]
        self._row["threads"], self._row["native"] = threads, Kind.SEGMENT
        self._threads, self._limit = threads, memory_limit
        self._log: Log | None = None
        self._instances: dict[int, PlanInstance] = {}
        self._arenas: dict[int, OwnedMemory] = {}
        self._bases, self._capacities = np.zeros((2, Allocation.ARGUMENTS), np.int64)
        self._row["bases"] = self._bases.ctypes.data
        self._row["capacities"] = self._capacities.ctypes.data
        self.devices: dict[str, DeviceState] = {}
        self._row["status"] = Status.NEED_VARIANT
        #: `jit_kernels.runtime.entry.enter`, once there is a plan to enter.
        self.enter: Callable[..., Any] = lambda inputs, out, signature: []

    @property
    def status(self) -> Status:
        return Status(self._row["status"])

    @property
    def detail(self) -> int:
        return int(self._row["detail"])

    @property
    def instance(self) -> PlanInstance:
        return self._instances[self._row["instance"]]

    @property
    def section(self) -> SectionState:
        return self.instance.sections[self._row["section"]]

    def request(self, flags: int) -> None:
        self._row["request"] = flags

    def state_on(self, device: str) -> DeviceState:
        if device not in self.devices:
            state = registry.accelerator(device).new_state()
            self._bases[Allocation.GPUS + ordinal_of(device)] = state.address
            self.devices[device] = state
        return self.devices[device]

    def adopt(self, plans: Sequence[LoadedPlan]) -> bool:
        """Keeps an instance of each of `plans`, and no other. Says whether any is new."""
        held = {instance.loaded: instance for instance in self._instances.values()}
        if held.keys() == set(plans):
            return False
        for device in sorted({device for loaded in plans for device in loaded.plan.devices}):
            self.state_on(device)
        if held.keys() - set(plans):
            self._wait_for_calls()
        instances = [held.get(plan) or PlanInstance(plan, self._threads) for plan in plans]
        self._row["runtime"] = runtime_row().ctypes.data
        self.enter = built_in_function(ENTER, self.array)
        self._row["instances"], self._instances = 0, {}
        by_address, first = {}, 0
        for instance in instances:
            instance.array["next"], first = first, instance.array.ctypes.data
            by_address[first] = instance
        self._instances, self._row["instances"] = by_address, first
        return any(plan not in held for plan in plans)

    def bind_ahead(self) -> list[bool]:
        """Binds the sections whose sizes need no run, and says which those are."""
        states = enumerate(self.instance.sections)
        bound = [
            not s.section.is_data_dependent and self.bind_section(number) for number, s in states
        ]
        self._row["section"] = 0
        return bound

    def bind_section(self, number: int) -> bool:
        """Binds a section ahead of a run, for a report. Says whether its checks pass."""
        self._row["section"] = number
        return _runtime().bind(self.array.ctypes.data) in (Status.DONE, Status.NEED_MEMORY)

    def write_to(self, log: Log | None) -> None:
        """Makes replay time its tasks into `log`, or with None, stop doing so."""
        if self._log:
            self._log.take(self._row["log"])
        if log and self.status is Status.LOG_FULL:
            log.make_room(1 + len(self.section.section.tables["keys"]))
        self._log = log
        self._row["log"], self._row["log_end"] = log.room if log else (0, 0)
        self._row["native"] = Kind.KERNEL if log else Kind.SEGMENT

    def check_failure(self) -> Exception:
        fault = self.section.section.faults[self.detail]
        assert fault is not None
        return fault.exception(self.instance.evaluate_formulas())

    def finish(self, new_outputs: Callable[[], Sequence[int]]) -> None:
        """Runs the remaining tasks, and lets Python handle signals such as Ctrl-C in between.

        `new_outputs` allocates outputs whose sizes depend on data, and returns their addresses.
        """
        runtime, row = _runtime(), self._row
        try:
            while (status := self.status) is not Status.DONE:
                if status is Status.TASK_FAILED:
                    self._retry()
                elif status is Status.CHECK_FAILED:
                    raise self.check_failure()
                elif status is Status.NEED_MEMORY:
                    self.grow()
                elif status is Status.NEED_RESULT:
                    for index, address in enumerate(new_outputs()):
                        self.instance.set_output(index, address)
                    row["lacks_result"] = False
                elif status is Status.NEED_WORKERS:
                    row["threads"] = runtime.pool.grow(int(row["threads"]))
                elif status is Status.NEED_PYTHON:
                    self._run_in_python()
                elif status is Status.LOG_FULL:
                    self.write_to(self._log)
                elif status is Status.RAISED:
                    raise_fetched(row["error_type"], row["error"], row["traceback"])
                try:
                    row["status"] = runtime.replay(self.array.ctypes.data)
                except SystemError as error:  # As Python reports what a C loop has set.
                    raise error.__cause__ or error from None
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Readies the frame for the next call, after one that an exception has ended anywhere."""
        self._row["request"] = 0
        if instance := self._instances.get(self._row["instance"]):
            for device in instance.plan.devices:
                self.devices[device].drain()
            instance.release_uncollected()

    @contextlib.contextmanager
    def abandoned_if_interrupted(self) -> Iterator[None]:
        """Abandons a lane's call if interrupted. Our own errors leave earlier calls running."""
        try:
            yield
        except ThunklineError:
            raise
        except BaseException:
            self.abandon()
            raise

    def _retry(self) -> None:
        """Runs the task that has failed again if it allows that, and otherwise raises its error."""
        number, block = self.section.task_at(self._row["position"])
        handler = self.section.section.handlers[number]
        if status := handler.retry(self.detail, block) if handler.retry else self.detail:
            assert handler.failure is not None
            raise handler.failure(handler.location, status, block)
        self._row["position"] += 1

    def _run_in_python(self) -> None:
        number, block = self.section.task_at(self._row["position"])
        if self._log:
            self.write_to(self._log)
            self._log.run(self, int(self._row["section"]), number, block)
        else:
            function = self.section.section.handlers[number].function
            assert function is not None
            function(block.tolist())
        self._row["position"] += 1

    def _require_within_limit(self, needed: Mapping[str, int]) -> None:
        for device, size in needed.items():
            if self._limit is not None and size > self._limit:
                raise OutOfMemoryError(
                    f"the call needs {size:,} bytes of working memory on {device}; "
                    f"memory_limit is {self._limit:,}; raise it, or pass smaller inputs"
                )

    def grow(self) -> None:
        """Makes room for the section that is about to open. Its arenas hold nothing yet."""
        instance, state, has_begun = self.instance, self.section, bool(self._row["section"])
        if has_begun:
            for device in instance.plan.devices:
                self.devices[device].synchronize()
        self._wait_for_calls()
        if self._limit is not None:
            if not has_begun:
                instance.drop_persistent()
                self._require_within_limit(Footprint(instance, self.bind_ahead()))
            needed = Counter(state.arena_sizes)
            needed.update(instance.persistent_bytes(state))
            self._require_within_limit({arena_name(arena): size for arena, size in needed.items()})
        for arena, size in state.arena_sizes.items():
            if size > (held := self._capacities.item(arena)):
                self._row["generation"] += 1
                for device_state in self.devices.values():
                    device_state.forget_arenas()
                self._capacities[arena] = 0
                self._arenas.pop(arena, None)  # The old memory goes before the new comes.
                self._arenas[arena] = memory = self._allocate(arena, size, held if has_begun else 0)
                self._bases[arena], self._capacities[arena] = memory.address, memory.size
        instance.grow_persistent(state, self._allocate)

    @property
    def _any_accelerator(self) -> Accelerator:
        """A device to allocate pinned memory from, which all of them share."""
        return next(iter(self.devices.values())).device

    def _wait_for_calls(self) -> None:
        for state in self.devices.values():
            state.wait_for_calls()

    def _allocate(self, memory_space: int, needed: int, held: int) -> OwnedMemory:
        """Allocates `needed` bytes. Without a limit it is at least 1.5 times those `held`."""
        size = max(needed, held + held // 2) if self._limit is None else needed
        if memory_space == Allocation.PINNED:
            memory = self._any_accelerator.allocate_pinned(size)
        else:
            memory = registry.device(arena_name(memory_space)).allocate(size)
        # Spare bytes would let a later call pass the limit unseen.
        return memory if self._limit is None else memory._replace(size=needed)
