"""The memory of one call in flight, and the doors from Python into compiled code."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import abi
from ..abi import WORD, Allocation, Status
from ..errors import OutOfMemoryError
from ..graph.shapes import Evaluator
from . import routines, workers
from .memory import allocate
from .plan import Plan, Tables
from .tasks import record

#: How many binds a frame keeps for each plan.
BIND_CAPACITY = 32

_ENTER = routines.built_in("entry", "enter")
_BIND = routines.built_in("binding", "bind")
_REPLAY = routines.built_in("replay", "replay")
RUNTIME_ROUTINES = _ENTER, _BIND, _REPLAY

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # Its place in NumPy's table of C functions.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Runtime:
    def __init__(self) -> None:
        unwrap = _python_api(
            "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        numpy_api = unwrap(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
        self.pool = workers.Pool()
        row = record(
            abi.RUNTIME,
            bind=routines.address_of(_BIND),
            replay=routines.address_of(_REPLAY),
            pool=self.pool.address,
            new_array=ctypes.c_void_p.from_address(numpy_api + _NEW_FROM_DESCR * WORD).value,
            array_type=id(np.ndarray),
            tuple_type=id(tuple),
            float_type=id(float),
            none=id(None),
        )
        self.row = np.array(row, np.int64)
        self.replay = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(
            routines.address_of(_REPLAY)
        )
        self._method = _MethodDef(b"enter", routines.address_of(_ENTER), _METH_FASTCALL, None)
        self._new_function = _python_api(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        # Python reads the method's definition when it frees a function, which may be at exit.
        _python_api("Py_IncRef", None, ctypes.py_object)(self)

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
            (BIND_CAPACITY, self._offsets_from + counts["buffer_count"]), np.int64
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
        row["scratch"] = blank(3 * counts["buffer_count"])

    @property
    def evaluate(self) -> Evaluator:
        """For the sizes of the last call."""
        return self.plan.evaluator(self._key)

    @property
    def tasks(self) -> np.ndarray:
        """The rows that the last call's bind left to run."""
        return self._tasks[: self._row["task_count"]]

    @property
    def arena_size(self) -> int:
        return int(self._bind[: abi.BIND.itemsize // WORD].view(abi.BIND)["arena_size"][0])

    @property
    def offsets(self) -> list[int]:
        return self._bind[self._offsets_from :].tolist()

    @property
    def _bind(self) -> np.ndarray:
        return self._binds[(self._row["bind"] - self._row["binds"]) // self._row["bind_size"]]

    def failure(self, position: int, status: int) -> Exception:
        number = self._tasks[position]["number"]
        task = self.plan.schedule.tasks[number]
        assert task.failure is not None
        return task.failure(task.place, status, self._table[self.plan.blocks[number]])


class Frame:
    """An arena, and an instance of each plan that has been needed. One thread uses it at a time."""

    def __init__(self, threads: int) -> None:
        self._array = np.zeros(1, abi.FRAME)
        self._row = self._array[0]
        self._row["threads"] = threads
        self._instances: dict[int, Instance] = {}
        self._arena = np.empty(0, np.uint8)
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
        instance = Instance(plan)
        instance.array["next"] = self._row["instances"]
        self._instances[instance.array.ctypes.data] = instance
        self._row["instances"] = instance.array.ctypes.data
        self._row["runtime"] = runtime.row.ctypes.data
        self.enter = runtime.entry_for(self._array)

    def grow_arena(self, limit: int | None) -> None:
        needed = self.detail
        if limit is not None and needed > limit:
            raise OutOfMemoryError(
                f"the call needs an arena of {needed:,} bytes; memory_limit is {limit:,}"
            )
        self._row["arena_size"] = 0
        self._arena = np.empty(0, np.uint8)  # The old one goes first.
        self._arena = allocate(needed)
        self._row["arena"] = self._arena.ctypes.data
        self._row["arena_size"] = min(
            len(self._arena), len(self._arena) if limit is None else limit
        )

    def finish(self) -> None:
        """Replays to the end. Between two stretches Python handles signals, such as Ctrl-C."""
        runtime, status = _runtime(), self.status
        while status is not Status.DONE:
            if status is Status.TASK_FAILED:
                raise self.instance.failure(self._row["position"], self.detail)
            if status is Status.NEED_WORKERS:
                self._row["threads"] = runtime.pool.grow(int(self._row["threads"]))
            status = Status(runtime.replay(self._array.ctypes.data))
