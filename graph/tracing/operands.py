"""Converts the objects that traced code passes into stand-ins, sizes and axes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...base.arrays import owner_of
from ...base.dtypes import is_storable
from ...base.members import Holder
from .. import ops
from ..builders import build
from ..contents import integers
from ..ir import Node, Value, constant
from ..symbolic import INT_MAX, INT_MIN, Int, Shape, Sym
from .promotion import HugeInteger, cast
from .recorder import TraceAgain, active_recorder, graph, recorder, refusal, users_line
from .snapshot import Snapshot
from .storage import Pick, Step, Storage
from .tensor import NUMBER_DTYPES, Tensor, size_number

_FROZEN = "this writes to an array that is read-only"


def as_tensor(item: object) -> Tensor:
    """Returns the stand-in for an array, a number or a nested list, for reading."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, Sym):
        return size_number(item)
    if type(item) is int and not INT_MIN <= item <= INT_MAX:
        return HugeInteger(item)
    if type(item) in NUMBER_DTYPES:
        return Tensor.of(constant(item, NUMBER_DTYPES[type(item)]), is_number=True)
    if isinstance(item, np.ndarray):
        return _constant(item) if (seen := current(item)) is item else seen
    if isinstance(item := current(item), list | tuple) and holds_traced(item):
        return _nested(item)
    if isinstance(item, Holder) and (array := item.as_array()) is not None:
        return array
    if isinstance(item, Holder):
        raise refusal(f"expected an array of numbers or a number, got {item!r}")
    return Tensor.of(_numeric(constant(item), item))


def current(item: Any) -> Any:
    """Returns the stand-in of a real array or list that has been promoted, or else `item`."""
    if (kind := type(item)) is np.ndarray:
        return _stand_in(item) if id(owner_of(item)) in recorder().promoted else item
    if (kind is list or hasattr(kind, "is_list")) and (trace := active_recorder()):
        return current(found[1]) if (found := trace.promoted.get(id(item))) else item
    return item


def holds_traced(item: object) -> bool:
    """Whether a value is a stand-in, or a container or slice that holds one."""
    if isinstance(item, list | tuple):
        return any(map(holds_traced, item))
    if isinstance(item, dict):
        return any(map(holds_traced, item.values()))
    if isinstance(item, slice):
        return holds_traced((item.start, item.stop, item.step))
    return isinstance(current(item), Holder | Sym)


def is_local(item: object) -> bool:
    """Whether an object is a real array that the traced code has made, and that can be promoted."""
    return (
        type(item) is np.ndarray
        and item.dtype.kind in "biufc"
        and item.dtype.isnative
        and recorder().is_converted
        and (owner := owner_of(item)).flags.owndata
        and owner.flags.writeable
        and owner.dtype == item.dtype
    )


def as_written(item: object) -> Tensor:
    """Returns `as_target(item)` for an argument that NumPy writes to, which must be an array."""
    if not issubclass(getattr(item, "plain_type", type(item)), np.ndarray):
        raise TypeError("only an array can be written to")
    return as_target(item)


def as_target(item: Any) -> Tensor:
    """Returns the stand-in for an array that is to be written or aliased.

    A local one is promoted.
    """
    if not is_local(item):
        return as_tensor(item)
    trace, owner = recorder(), owner_of(item)
    if id(owner) not in trace.promoted:
        inner = trace.scopes[trace.home_of(owner) + 1 :]
        # What a body has written with constants was taken to happen just once.
        changed = next(((s.snapshot, c) for s in inner if (c := _restored(s.snapshot))), None)
        for array in (owner, *(changed[1] if changed else ())):
            _promote(array)
        if changed and changed[0]:
            raise TraceAgain(changed[0])
    return _stand_in(item)


def promote_written() -> None:
    """Promotes the older real arrays that a body has written to, and has it traced again."""
    snapshot = recorder().scopes[-1].snapshot
    if snapshot and (changed := snapshot.restore_arrays()):
        for array in changed:
            as_target(array).check_writable()
        raise TraceAgain(snapshot)


def _restored(snapshot: Snapshot | None) -> list[np.ndarray]:
    return snapshot.restore_arrays() if snapshot else []


def _promote(owner: np.ndarray) -> None:
    trace = recorder()
    if id(owner) in trace.promoted:
        return
    home = trace.scopes[trace.home_of(owner)]
    first = owner.flat[:1]
    if owner.size > 1 and owner.tobytes() == first.tobytes() * owner.size:
        node = Node(ops.Expand(owner.shape), (constant(first[0]),), users_line())
        node.outputs = (value := Value(owner.dtype, owner.shape, node),)
        home.nodes.append(node)
    else:
        value = constant(np.array(owner, order="C"))
    storage = Storage(value, scope=home, strides=owner.strides)
    trace.promoted[id(owner)] = owner, Tensor(storage, scope=home)


def _stand_in(array: np.ndarray) -> Tensor:
    promoted = recorder().promoted
    if id(array) not in promoted:
        owner, whole = promoted[id(owner_of(array))]
        steps = _steps_to(array, owner)
        promoted[id(array)] = array, Tensor(whole.storage, steps, scope=whole.scope)
    return promoted[id(array)][1]


def _steps_to(view: np.ndarray, owner: np.ndarray) -> tuple[Step, ...]:
    """Returns the steps that make the real array `view` of the array that owns its memory."""
    if view.dtype != owner.dtype:
        raise refusal("this view has another dtype than its array, which is now traced; copy it")
    if view.size == owner.size and view.flags.c_contiguous and owner.flags.c_contiguous:
        return (ops.Reshape(view.shape),)
    positions = np.empty_like(owner, np.int64)
    positions[...] = np.arange(owner.size).reshape(owner.shape)
    offset, *strides = (
        step // owner.itemsize * positions.itemsize
        for step in (view.ctypes.data - owner.ctypes.data, *view.strides)
    )
    picked = np.ndarray(view.shape, np.int64, positions.ravel("K"), offset, strides)
    place = view.ctypes.data - owner.ctypes.data, view.strides
    return (Pick(constant(picked.copy()), *place),)


def _constant(array: np.ndarray) -> Tensor:
    _numeric(Value(array.dtype, array.shape), array)
    source = array if is_local(array) else None
    value = constant(recorder().capture(array))
    return Tensor(Storage(value, _FROZEN, strides=array.strides, source=source))


def _nested(items: Iterable[Any]) -> Tensor:
    """Traces `np.array` of a list, in which Python's numbers have their default dtypes."""
    parts = [as_tensor(item).value for item in items]
    dtype = np.result_type(*(part.dtype for part in parts))
    rows = (build.reshape(graph(), cast(part, dtype), (1, *part.shape)) for part in parts)
    return Tensor(Storage(graph().add(ops.Concat(0), *rows)))


def _numeric(value: Value, source: object) -> Value:
    if not is_storable(value.dtype):
        raise refusal(f"expected an array of numbers or a number, got {source!r:.60}")
    return value


def as_size(item: Any, role: str) -> Int:
    """Returns an integer scalar as a number of the shape program. `role` names it in errors."""
    if type(item) is int or isinstance(item, Sym):
        return item
    # A scalar whose type the data decide has a way of its own to be an integer.
    value = (item.as_index() if hasattr(type(item), "as_index") else as_tensor(item)).value
    graph().require(int(value.rank == 0), f"{role} must be a single integer")
    if value.dtype == np.uint64:
        value = build.as_indices(graph(), value)
    return integers(graph(), value, role)[0]


def as_shape(item: Any) -> Shape:
    is_sequence = isinstance(item, list | tuple | range) or (
        isinstance(item, Tensor | np.ndarray) and item.ndim
    )
    if isinstance(item, Tensor) and is_sequence:
        return tuple(integers(graph(), item.value, "a shape"))
    return tuple(as_size(size, "a size") for size in (item if is_sequence else [item]))


def as_axis(item: object) -> int:
    """Returns an axis as a real int. One that comes at run time guards the variant."""
    return _guarded(as_size(item, "an axis"))


def as_axes(item: object) -> list[int] | None:
    return None if item is None else list(map(_guarded, as_shape(item)))


def _guarded(number: Int) -> int:
    if isinstance(number, int):
        return number
    return graph().shapes.guard(number, f"{users_line()}: a number decides an axis or a count")
