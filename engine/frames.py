"""The memory of one call in flight, and the doors from Python into compiled code."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import abi
from ..abi import WORD, Allocation, Call, Status
from ..errors import OutOfMemoryError
from ..graph.shapes import Evaluator
from . import routines, workers
from .checker import Locate
from .cuda.segments import GpuState
from .ffi import capsule_pointer, native, python_api
from .memory import allocate, round_up
from .plan import BIND, ENTER, REPLAY, Plan, Tables
from .tasks import ordinal_of, record

#: How many binds a frame keeps for each plan.
BIND_CAPACITY = 32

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
        self.pool = workers.Pool()
        row = record(
            abi.RUNTIME,
            bind=routines.address_of(BIND),
            replay=routines.address_of(REPLAY),
            pool=self.pool.address,
            new_array=ctypes.c_void_p.from_address(numpy_api + _NEW_FROM_DESCR * WORD).value,
            array_type=id(np.ndarray),
            tuple_type=id(tuple),
            float_type=id(float),
            none=id(None),
        )
        self.row = np.array(row, np.int64)
        self.replay = native(REPLAY, 1)
        self._method = _MethodDef(b"enter", routines.address_of(ENTER), _METH_FASTCALL, None)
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


class Instance:
    """A frame's tables for one plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan, counts = plan, plan.row[0]
        self._tables = tables = Tables()

        def blank(count: int, columns: np.dtype = np.dtype(np.int64)) -> int:  # noqa: B008
            return tables.keep(np.zeros(count, columns))

        self._offsets_from = abi.BIND.itemsize // WORD + counts["key_size"] + counts["code_size"]
        self._binds = np.zeros(
            (BIND_CAPACITY, self._offsets_from + counts["buffer_count"] + len(plan.arenas)),
            np.int64,
        )
        self._key = np.zeros(counts["key_size"], np.int64)
        self._table = np.zeros(counts["word_count"], np.int64)
        self._tasks = np.zeros(counts["task_count"], abi.TASK)
        self.array = np.zeros(1, abi.INSTANCE)
        self._row = row = self.array[0]
        row["plan"] = plan.row.ctypes.data
        row["arguments"] = blank(len(plan.parameters), abi.ARGUMENT)
        row["bases"] = blank(Allocation.ARGUMENTS + len(plan.parameters))
        row["key"], row["table"] = self._key.ctypes.data, self._table.ctypes.data
        row["binds"] = row["bind"] = self._binds.ctypes.data
        row["bind_size"], row["bind_capacity"] = self._binds.strides[0], BIND_CAPACITY
        row["patches"] = blank(counts["slot_count"], abi.PATCH)
        row["tasks"] = self._tasks.ctypes.data
        row["state"] = tables.keep(plan.submissions.new_state())
        row["scratch"] = blank(3 * counts["buffer_count"])

    @property
    def evaluate(self) -> Evaluator:
        """For the sizes of the last call."""
        return self.plan.evaluator(self._key, self._registers)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        registers = self._registers
        return [tuple(map(registers.item, sizes)) for sizes in self.plan.output_registers]

    @property
    def arena_sizes(self) -> dict[int, int]:
        """By allocation."""
        arenas = self.plan.arenas
        return dict(zip(arenas, self._bind[-len(arenas) :].tolist(), strict=True))

    def locator(self) -> Locate:
        evaluate, offsets = self.evaluate, self._bind[self._offsets_from :].tolist()
        return lambda buffer: (evaluate(buffer.allocation), offsets[self.plan.buffers[buffer]])

    @property
    def _registers(self) -> np.ndarray:
        return self._bind[abi.BIND.itemsize // WORD :]

    @property
    def _bind(self) -> np.ndarray:
        return self._binds[(self._row["bind"] - self._row["binds"]) // self._row["bind_size"]]

    def failure(self, position: int, status: int) -> Exception:
        number = self._tasks[position]["number"]
        task = self.plan.tasks[number]
        assert task.failure is not None
        return task.failure(task.place, status, self._table[self.plan.blocks[number]])


class Frame:
    """Arenas, streams, and an instance of each plan so far. One thread uses it at a time."""

    def __init__(self, threads: int) -> None:
        self._array = np.zeros(1, abi.FRAME)
        self._row = self._array[0]
        self._row["threads"] = threads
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
    def plan_count(self) -> int:
        return len(self._instances)

    def request(self, flags: int) -> None:
        self._row["request"] = flags

    def attach(self, plan: Plan) -> None:
        with routines.COMPILE_LOCK:
            runtime = _runtime()
        for device in sorted(set(plan.devices) - self.gpus.keys()):
            self.gpus[device] = GpuState(device)
            self._bases[Allocation.GPUS + ordinal_of(device)] = self.gpus[device].address
        instance = Instance(plan)
        instance.array["next"] = self._row["instances"]
        self._instances[instance.array.ctypes.data] = instance
        self._row["instances"] = instance.array.ctypes.data
        self._row["runtime"] = runtime.row.ctypes.data
        self.enter = runtime.entry_for(self._array)

    def grow_arenas(self, limit: int | None) -> None:
        gpu = next((state.gpu for state in self.gpus.values()), None)
        if gpu and self.last_event:
            gpu.call(Call.cuEventSynchronize, self.last_event)
        for allocation, needed in self.instance.arena_sizes.items():
            if needed <= self._capacities[allocation]:
                continue
            if limit is not None and needed > limit:
                raise OutOfMemoryError(
                    f"the call needs an arena of {needed:,} bytes; memory_limit is {limit:,}"
                )
            # The old one goes first.
            self._capacities[allocation], self._arenas[allocation] = 0, None
            self._row["generation"] += 1
            if gpu is None or allocation == Allocation.ARENA:
                self._arenas[allocation] = memory = allocate(needed)
                self._bases[allocation], size = memory.ctypes.data, len(memory)
            else:
                owner = self.gpus.get(f"cuda:{allocation - Allocation.GPU_ARENAS}")
                size = round_up(needed, _GPU_GRANULE)
                self._arenas[allocation] = (owner.gpu if owner else gpu).allocate(
                    size, pinned=not owner
                )
                self._bases[allocation] = self._arenas[allocation].value
            self._capacities[allocation] = size if limit is None else min(size, limit)

    def finish(self) -> None:
        """Replays to the end. Between two stretches Python handles signals, such as Ctrl-C."""
        runtime, status = _runtime(), self.status
        try:
            while status is not Status.DONE:
                if status is Status.TASK_FAILED:
                    raise self.instance.failure(self._row["position"], self.detail)
                if status is Status.NEED_WORKERS:
                    self._row["threads"] = runtime.pool.grow(int(self._row["threads"]))
                status = Status(runtime.replay(self._array.ctypes.data))
        except BaseException:
            for device in self.instance.plan.devices:
                self.gpus[device].drain()
            raise
