"""The memory of one call in flight, and the doors from Python into compiled code."""

from __future__ import annotations

import ctypes
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import abi
from ...abi import WORD, Allocation, DriverFunction, Kind, Status
from ...errors import OutOfMemoryError
from ...graph.symbolic import is_data_dependent
from ..cuda.driver import retried
from ..cuda.segments import GpuState
from ..native import loader, routines
from ..native.allocation import allocate, round_up
from ..native.ffi import capsule_pointer, native, python_api
from ..plan.plan import BIND, ENTER, REPLAY, Plan
from ..tasks.blocks import record
from ..tasks.buffers import arena_name, ordinal_of
from . import thread_pool
from .event_log import Log
from .footprint import Footprint
from .instances import Instance, SectionState

# The driver is slow to allocate, so a size that creeps up should not ask it each time.
_GPU_GRANULE = 64 << 10

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # Its place in NumPy's table of C functions.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Runtime:
    def __init__(self) -> None:
        numpy_api = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
        self.pool = thread_pool.ThreadPool()
        row = record(
            abi.RUNTIME,
            bind=loader.address_of(BIND),
            replay=loader.address_of(REPLAY),
            pool=self.pool.address,
            new_array=ctypes.c_void_p.from_address(numpy_api + _NEW_FROM_DESCR * WORD).value,
            array_type=id(np.ndarray),
            tuple_type=id(tuple),
            float_type=id(float),
            none=id(None),
        )
        self.row = np.array(row, np.int64)
        self.bind, self.replay = native(BIND, 1), native(REPLAY, 1)
        self._method = _MethodDef(b"enter", loader.address_of(ENTER), _METH_FASTCALL, None)
        self._new_function = python_api(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        # Python reads the method's definition when it frees a function, which may be at exit.
        python_api("Py_IncRef", None, ctypes.py_object)(self)

    def entry_for(self, frame: np.ndarray) -> Callable[..., Any]:
        return self._new_function(ctypes.addressof(self._method), frame, None)


_runtime = functools.cache(_Runtime)


class Frame:
    """Arenas, streams, and an instance of each plan so far. One thread uses it at a time."""

    def __init__(self, threads: int, memory_limit: int | None) -> None:
        self._array = np.zeros(1, abi.FRAME)
        self._row = self._array[0]
        self._row["threads"], self._row["native"] = threads, Kind.SEGMENT
        self._limit = memory_limit
        self._log: Log | None = None
        self._instances: dict[int, Instance] = {}
        self._arenas: dict[int, Any] = {}
        self._bases, self._capacities = np.zeros((2, Allocation.ARGUMENTS), np.int64)
        self._row["bases"] = self._bases.ctypes.data
        self._row["capacities"] = self._capacities.ctypes.data
        self.gpus: dict[str, GpuState] = {}
        #: The event after the last call that is still running on a GPU, and that call's stream.
        self.last_event = self.last_stream = 0
        self._row["status"] = Status.NEED_VARIANT
        #: `jit_kernels.entry.enter`, once there is a plan to enter.
        self.enter: Callable[..., Any] = lambda inputs, out, family: []

    @property
    def status(self) -> Status:
        return Status(self._row["status"])

    @property
    def detail(self) -> int:
        return int(self._row["detail"])

    @property
    def instance(self) -> Instance:
        return self._instances[self._row["instance"]]

    @property
    def section(self) -> SectionState:
        return self.instance.sections[self._row["section"]]

    def request(self, flags: int) -> None:
        self._row["request"] = flags

    def adopt(self, plans: Sequence[Plan]) -> bool:
        """Keeps an instance of each of `plans`, and no other. Says whether any is new."""
        held = {instance.plan: instance for instance in self._instances.values()}
        if all(plan in held for plan in plans):
            return False
        with loader.COMPILE_LOCK:
            runtime = _runtime()
        for device in sorted({device for plan in plans for device in plan.devices} - {*self.gpus}):
            self.gpus[device] = GpuState(device)
            self._bases[Allocation.GPUS + ordinal_of(device)] = self.gpus[device].address
        if held.keys() - set(plans):
            self._wait_for_last_call()
        instances = [held.get(plan) or Instance(plan) for plan in plans]
        self._instances, self._row["instances"] = {}, 0
        for instance in instances:
            instance.array["next"] = self._row["instances"]
            self._row["instances"] = address = instance.array.ctypes.data
            self._instances[address] = instance
        self._row["runtime"] = runtime.row.ctypes.data
        self.enter = runtime.entry_for(self._array)
        return True

    def bind_ahead(self) -> list[bool]:
        """Binds the sections whose sizes need no run, and says which those are."""
        states = enumerate(self.instance.sections)
        bound = [
            not is_data_dependent(*s.section.key) and self.bind_section(number)
            for number, s in states
        ]
        self._row["section"] = 0
        return bound

    def bind_section(self, number: int) -> bool:
        """Binds a section ahead of a run, for a report. Says whether its checks pass."""
        self._row["section"] = number
        return _runtime().bind(self._array.ctypes.data) in (Status.DONE, Status.NEED_MEMORY)

    def write_to(self, log: Log | None) -> None:
        """Has replay time its tasks, or with None, stop doing so."""
        if self._log:
            self._log.take(self._row["log"])
        if log and self.status is Status.LOG_FULL:
            log.make_room(1 + len(self.section.section.key))
        self._log = log
        self._row["log"], self._row["log_end"] = log.room if log else (0, 0)
        self._row["native"] = Kind.KERNEL if log else Kind.SEGMENT

    def check_failure(self) -> Exception:
        check = self.section.section.checks[self.detail]
        assert check.explain is not None
        return check.error(check.explain(self.instance.evaluator(self.section)))

    def finish(self, new_outputs: Callable[[], Sequence[int]]) -> None:
        """Replays to the end. Between two stretches Python handles signals, such as Ctrl-C.

        `new_outputs` allocates outputs whose sizes came late, and gives their addresses.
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
                row["status"] = runtime.replay(self._array.ctypes.data)
        except BaseException:
            for device in self.instance.plan.devices:
                self.gpus[device].drain()
            self.instance.release_uncollected()
            raise

    def _retry(self) -> None:
        """Submits a segment again if nothing of it has started and the failure may pass."""
        task, block = self.section.task_at(self._row["position"])
        status = self.detail
        if task.kind is Kind.SEGMENT and isinstance(task.routine, routines.Routine):
            submit = functools.partial(native(task.routine), block.ctypes.data, 0, 1)
            status = retried(status, submit)
        if status:
            assert task.failure is not None
            raise task.failure(task.location, status, block)
        self._row["position"] += 1

    def _run_in_python(self) -> None:
        task, block = self.section.task_at(self._row["position"])
        if self._log:
            self.write_to(self._log)
            self._log.run(task, block, self.instance.evaluator, self.section, self.gpus)
        else:
            assert callable(task.routine)
            task.routine(block.tolist())
        self._row["position"] += 1

    def _require_within_limit(self, needed: Mapping[str, int]) -> None:
        for device, size in needed.items():
            if self._limit is not None and size > self._limit:
                raise OutOfMemoryError(
                    f"the call needs {size:,} bytes of working memory on {device}; "
                    f"memory_limit is {self._limit:,}"
                )

    def grow(self) -> None:
        """Makes room for the section that is about to open. Only its cells hold anything."""
        instance, state, has_begun = self.instance, self.section, bool(self._row["section"])
        for device in instance.plan.devices if has_begun else ():
            gpu = self.gpus[device]
            gpu.gpu.call(DriverFunction.cuStreamSynchronize, int(gpu.record["stream"][0]))
        self._wait_for_last_call()
        if self._limit is not None:
            if not has_begun:
                instance.drop_persistent()
                self._require_within_limit(Footprint(instance, self.bind_ahead()))
            needed = Counter(state.arena_sizes)
            needed.update(instance.persistent_bytes(state))
            self._require_within_limit({arena_name(arena): size for arena, size in needed.items()})
        for arena, size in state.arena_sizes.items():
            if size > (held := self._capacities.item(arena)):
                # The old one goes first.
                self._capacities[arena], self._arenas[arena] = 0, None
                self._row["generation"] += 1
                made = self._allocate(arena, size, held * has_begun)
                self._arenas[arena], self._bases[arena], self._capacities[arena] = made
        instance.grow_persistent(state, self._allocate)

    def _wait_for_last_call(self) -> None:
        if self.last_event:
            next(iter(self.gpus.values())).gpu.call(
                DriverFunction.cuEventSynchronize, self.last_event
            )

    def _allocate(self, arena: int, needed: int, held: int) -> tuple[Any, int, int]:
        """Memory of an arena's kind, its address, and the bytes of it that may be used.

        Without a limit it is half as large again as `held`, so a size that creeps up seldom asks.
        """
        memory: Any
        size = max(needed, held + held // 2) if self._limit is None else needed
        if arena == Allocation.ARENA:
            memory = allocate(size)
            address, size = memory.ctypes.data, len(memory)
        else:
            owner = self.gpus.get(arena_name(arena))
            size = round_up(size, _GPU_GRANULE)
            gpu = (owner or next(iter(self.gpus.values()))).gpu
            memory = gpu.allocate(size, pinned=not owner)
            address = memory.value
        return memory, address, size if self._limit is None else needed
