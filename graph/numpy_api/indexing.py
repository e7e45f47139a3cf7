"""`x[index]` and `x[index] = y` on traced arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import InputError, also
from .. import ops
from .. import symbolic as sym
from ..builders import build, selection
from ..contents import number_contents
from ..ir import Value, constant
from ..shapes import integer_range
from ..symbolic import Int
from ..tracing.integers import integer
from ..tracing.operands import as_size, as_target, as_tensor
from ..tracing.promotion import converted, require_true
from ..tracing.recorder import graph, recorder, refusal, require_native
from ..tracing.storage import Order, Storage
from ..tracing.tensor import Tensor
from .arguments import ArrayLike
from .dispatch import Array, finished, new_array
from .ufuncs import select


class _MaskIndex(Tensor):
    """The indices, along one of a mask's axes, of the elements that are true."""

    def __init__(self, positions: Value, mask: Value, axis: int) -> None:
        super().__init__(Storage(positions))
        self.mask, self.axis = mask, axis


def getitem(array: Array, index: object) -> Array:
    trace = recorder()
    x = as_tensor(array)
    with trace.call("getitem", [x.value]):
        if trace.depth > 1:
            return _getitem(x, index)
        # NumPy puts the indexed axes first in memory, wherever they are in the result.
        items = index if isinstance(index, tuple) else (index,)
        leads = not any(
            isinstance(item, slice) or item is None or item is ... for item in items[:1]
        )
        operands = [array, *(item for item in items if isinstance(item, Tensor | np.ndarray))]
        order = Order.PLAIN if leads else Order.UNKNOWN
        return finished(lambda: _getitem(as_tensor(array), index), operands, order)


def _getitem(x: Tensor, index: Array) -> Tensor:
    if x.is_number:
        raise refusal(f"a Python {x.plain_type.__name__} cannot be indexed")
    if isinstance(index, str):
        return _field(x, index)
    is_lookup = (
        isinstance(index, Tensor) and index.dtype.kind in "iu" and (x.ndim, index.ndim) == (1, 0)
    )
    # A lookup needs no view, so Bind need not wait for its index.
    if is_lookup and number_contents(graph(), index.value) is None:
        return Tensor.of(build.take(graph(), x.value, index.value, 0))
    if isinstance(index, Tensor) and index.dtype == bool and not index.ndim:
        x, index = x[None], Tensor.of(index.value)[None]
    if x.is_scalar and _has_ellipsis(index):
        x = new_array(x.value)
    view, arrays, front = _select(x, index)
    if not arrays:
        return view if view.ndim or _has_ellipsis(index) else Tensor.of(view.value)
    data, indices, axis = _flattened(view, arrays, front)
    return Tensor.of(build.take(graph(), data.value, indices, axis))


def _field(records: Tensor, name: str) -> Tensor:
    fields: Any = records.dtype.fields or {}
    if name not in fields:
        raise refusal(f"{records.dtype} has no field {name!r}")
    (dtype, offset, *_), shape = fields[name], records.value.shape
    whole = records.derive(ops.Bitcast(np.dtype(np.uint8)))
    whole = whole.derive(ops.Reshape((*shape, records.dtype.itemsize)))
    part = whole.derive(build.region(whole.value.shape, {len(shape): (offset, 1, dtype.itemsize)}))
    width = () if dtype.base.itemsize == 1 else (dtype.base.itemsize,)
    field = part.derive(ops.Reshape((*shape, *dtype.shape, *width))).derive(ops.Bitcast(dtype.base))
    return Tensor.of(field.value) if records.is_scalar else field


def setitem(array: ArrayLike, index: object, value: ArrayLike) -> None:
    if isinstance(index, str):
        array, index = _field(as_target(array), index), ...
    x, source = as_target(array), as_tensor(value)
    with recorder().call("setitem", [x.value, *([] if source.is_number else [source.value])]):
        x.check_writable()
        if isinstance(index, Tensor) and index.dtype == bool and source.ndim == 0:
            _require_storable(source, x.dtype, is_basic=False)
            _assign_where(x, index.value, converted(source, x.dtype))
            return
        view, arrays, front = _select(x, index)
        is_element = not (arrays or view.ndim or _has_ellipsis(index))
        require_native(not (is_element and source.ndim), "for an array as an element")
        _require_storable(source, x.dtype, is_basic=not arrays)
        if arrays:
            _scatter(view, arrays, front, converted(source, x.dtype), None)
        # After `x[i] += y`, Python assigns the view that was just updated to itself.
        elif source.elements != view.elements:
            view.write(_with_rank_at_most(converted(source, x.dtype), view.ndim))


def _require_storable(source: Array, dtype: np.dtype, is_basic: bool) -> None:
    """Records NumPy's error for a scalar that does not fit an integer `dtype`.

    An array is cast without a check.
    """
    is_checked = source.is_number or (source.is_scalar and is_basic and dtype.kind == "i")
    if not is_checked or dtype.kind not in "iu" or source.dtype.kind not in "iuf":
        return
    if source.plain_type is not int and not np.can_cast(source.dtype, dtype):
        low: float
        high: float
        low, high = integer_range(dtype)
        value: Array = Tensor.of(source.value)
        if source.dtype.kind == "f":
            value, low, high = np.trunc(value.astype(float)), float(low), float(high + 1)
        fits = (value >= low) & (value < high if source.dtype.kind == "f" else value <= high)
        problem = f"the number is NaN or out of bounds for {dtype}"
        require_true(fits.value, problem, also(InputError, ValueError))


def scatter(x: Tensor, index: object, new: Value, function: str) -> None:
    """Combines `new` with `x[index]` by an elementwise function, once for each repeated index."""
    x.check_writable()
    view, arrays, front = _select(x, index)
    require_native(arrays, "without an array of indices")
    _scatter(view, arrays, front, new, function)


def _scatter(
    view: Tensor, arrays: dict[int, Tensor], front: bool, new: Value, function: str | None
) -> None:
    data, indices, axis = _flattened(view, arrays, front)
    new = _with_rank_at_most(new, data.ndim - 1 + indices.rank)
    scattered = graph().add(ops.Scatter(axis, function), data.value, indices, new)
    arranged = _arranged(view, arrays, front)[0]
    arranged.write(build.reshape(graph(), scattered, arranged.value.shape))


def _assign_where(x: Tensor, mask: Value, new: Value) -> None:
    graph().require(int(mask.rank <= x.ndim), "the mask has too many axes")
    for size, wanted in zip(mask.shape, x.value.shape, strict=False):
        _require_mask_size(size, wanted)
    shape = x.value.shape[: mask.rank] + (1,) * (x.ndim - mask.rank)
    x.write(select(build.reshape(graph(), mask, shape), new, x.value))


def _require_mask_size(size: Int, wanted: Int) -> None:
    graph().require(sym.equal(size, wanted), "expected a mask size of {}, got {}", wanted, size)


def _with_rank_at_most(value: Value, rank: int) -> Value:
    extra = range(value.rank - rank)
    return build.reshape(graph(), value, build.without_axes(graph(), value.shape, extra))


def _has_ellipsis(index: object) -> bool:
    return any(item is ... for item in (index if isinstance(index, tuple) else (index,)))


def _select(x: Tensor, index: object) -> tuple[Tensor, dict[int, Tensor], bool]:
    """Splits `index` into a view by its basic indices, and index arrays by that view's axes.

    The third result says that the index arrays are not neighbours, so that their axes go to the
    front.
    """
    given = [
        part for item in (index if isinstance(index, tuple) else [index]) for part in _parts(item)
    ]
    spare = x.ndim - sum(item is not None and item is not ... for item in given)
    if spare < 0 or sum(item is ... for item in given) > 1:
        raise refusal(f"expected at most {x.ndim} indices and one ellipsis, got {index!r}")
    items = [
        part
        for item in (given if _has_ellipsis(index) else [*given, ...])
        for part in ([slice(None)] * spare if item is ... else [item])
    ]
    sizes = enumerate(x.value.shape)
    ranges: dict[int, tuple[Int, Int, Int]] = {}
    shape: list[Int] = []
    arrays: dict[int, Tensor] = {}
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis, size = next(sizes)
        if isinstance(item, slice):
            start, stop, step = (
                None if end is None else _slice_end(end)
                for end in (item.start, item.stop, item.step)
            )
            ranges[axis] = build.slice_range(
                graph(), size, start, stop, 1 if step is None else step
            )
            shape.append(ranges[axis][2])
        elif item.is_scalar:
            graph().require(int(item.dtype.kind in "iu"), f"an index cannot be {item.dtype}")
            ranges[axis] = build.checked_index(graph(), integer(item), size), 1, 1
        else:
            if isinstance(item, _MaskIndex):
                _require_mask_size(item.mask.shape[item.axis], size)
            arrays[len(shape)] = item
            shape.append(size)
    view = x.derive(build.region(x.value.shape, ranges))
    if view.value.shape != tuple(shape):
        view = view.derive(ops.Reshape(tuple(shape)))
    advanced = [position for position, item in enumerate(given) if isinstance(item, Tensor)]
    return view, arrays, bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)


def _slice_end(item: Array) -> Int:
    is_computed = isinstance(item, Tensor) and item.is_scalar and item.dtype.kind == "i"
    return integer(item) if is_computed else as_size(item, "a slice's end")


def _parts(item: object) -> list[Any]:
    """Returns one item of an index as a list, in which a mask has become integer arrays."""
    if item is None or item is ... or isinstance(item, slice):
        return [item]
    is_empty = isinstance(item, list | tuple | range) and not item
    tensor = as_tensor(np.empty(0, np.int64) if is_empty else item)
    if tensor.dtype != bool:
        return [tensor]
    mask = tensor.value
    if not mask.rank:
        raise refusal("expected a mask with at least one axis; use an if or np.where")
    if mask.data is None:
        indices = selection.nonzero(graph(), mask)
    else:
        indices = list(map(constant, mask.data.nonzero()))
    return [_MaskIndex(positions, mask, axis) for axis, positions in enumerate(indices)]


def _arranged(view: Tensor, arrays: dict[int, Tensor], front: bool) -> tuple[Tensor, int]:
    """Returns `view` with the indexed axes side by side as in the result, and the first one."""
    if not front:
        return view, min(arrays)
    others = (axis for axis in range(view.ndim) if axis not in arrays)
    return view.derive(ops.Transpose((*arrays, *others))), 0


def _flattened(view: Tensor, arrays: dict[int, Tensor], front: bool) -> tuple[Tensor, Value, int]:
    """Returns `view` with the indexed axes merged, the indices into that axis, and its number."""
    view, first = _arranged(view, arrays, front)
    shape, stop = view.value.shape, first + len(arrays)
    some = next(iter(arrays.values()))
    if isinstance(some, _MaskIndex) and some.mask.rank == len(arrays) and some.mask.data is None:
        indices = selection.flat_nonzero(graph(), some.mask)
    else:
        indices = build.flat_indices(graph(), [x.value for x in arrays.values()], shape[first:stop])
    merged = (*shape[:first], sym.product(shape[first:stop]), *shape[stop:])
    return view.derive(ops.Reshape(merged)), indices, first
