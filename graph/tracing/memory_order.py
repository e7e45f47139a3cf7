"""The strides that NumPy's arrays would have, which decide whether a reshape is a view.

The engine lays arrays out as it likes, so these are worked out only on demand. Each question about
a size or a stride of the arguments guards the variant.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import ops
from .. import symbolic as sym
from ..builders.control import TRUE
from ..layout import Layout
from ..symbolic import INT_MAX, INT_MIN, Int, Shape
from .recorder import graph, recorder, users_line
from .storage import Elements, MaybeView, Order, Overlap, Storage


class UnknownOrderError(Exception):
    """The strides depend on data, or on how NumPy happens to compute a result."""


def settle_reshapes(storage: Storage) -> None:
    """Gives its own storage to each reshape of `storage` that NumPy would have copied.

    This is called before a write, which is when the difference first shows.
    """
    pending, storage.reshapes = storage.reshapes, []
    for step in (reference() for reference in pending):
        if step is None or step.scope not in recorder().scopes:
            continue
        base, is_known = step.base.current(), True
        try:
            if is_view(base, step.value.shape, step.needs_contiguous):
                continue
        except UnknownOrderError:
            is_known = False
        step.copy = Storage(step.value, scope=step.scope)
        recorder().revision += step.scope is not recorder().scopes[-1]
        if not is_known:
            reason = (
                f"{users_line()}: this writes to an array or to its reshape, and whether NumPy "
                "makes that a view cannot be told; reshape a .copy(), or index the array itself"
            )
            Overlap(TRUE, step.copy, base.storage, None, reason)


def is_view(base: Elements, shape: Shape, needs_contiguous: bool) -> bool:
    """Whether NumPy reshapes an array to `shape` without a copy."""
    return is_contiguous(base) if needs_contiguous else bool(_reshaped(layout_of(base), shape))


def is_contiguous(elements: Elements, order: Sequence[int] = ()) -> bool:
    """Whether NumPy's array would be contiguous in C order, or with its axes in `order`."""
    layout = (
        ops.Transpose(tuple(order)).layout(layout_of(elements)) if order else layout_of(elements)
    )
    strides = [stride for _, stride in _runs(layout)]
    width = elements.storage.value.dtype.itemsize
    return not strides or (len(strides) == 1 and _holds(sym.equal(strides[0], width)))


def axis_order(operands: tuple[Elements, ...], rank: int) -> list[int]:
    """Returns the axes of a ufunc's result from slowest to fastest, as NumPy orders them."""
    layouts = [layout_of(x) for x in operands]
    if all(map(_descends, layouts)):
        return list(range(rank))
    models = [*map(_model, layouts), np.empty((1,) * rank, np.uint8)]
    roles: list = [["readonly"]] * len(models) + [["writeonly", "allocate"]]
    strides = np.nditer([*models, None], op_flags=roles, order="K").operands[-1].strides
    return sorted(range(rank), key=lambda axis: -strides[axis])


def layout_of(elements: Elements) -> Layout:
    """Returns the shape and the strides in bytes that NumPy's array would have."""
    storage, views = elements.current()
    _work_out(storage)
    if storage.strides is None:
        raise UnknownOrderError
    layout: Layout | None = Layout(storage.value.shape, storage.strides)
    for step in views:
        assert layout is not None
        if isinstance(step, MaybeView):
            shape, width = step.value.shape, step.value.dtype.itemsize
            copy = Layout(shape, tuple(stride * width for stride in Layout.dense(shape).strides))
            layout = copy if step.needs_contiguous else _reshaped(layout, shape) or copy
        elif isinstance(step, ops.Reshape):
            layout = _reshaped(layout, step.shape)
        else:
            layout = step.layout(layout) if isinstance(step, ops.View) else None
        if layout is None:
            raise UnknownOrderError
    assert layout is not None
    return layout


def fortran_condition(elements: Elements) -> dict[int, bool] | None:
    """Returns when NumPy's array would be in Fortran order, or None if that is not known to occur.

    It is when each input of these positions is in that order (True) or in C order (False). This
    adds no guard, and so follows only transposes, slices and results that lie like their operands.
    """
    condition, seen, pending = dict[int, bool](), set[tuple[Storage, bool]](), [(elements, True)]
    while pending:
        part, is_fortran = pending.pop()
        storage, views = part.current()
        for step in views:
            if step == ops.Transpose(tuple(reversed(range(storage.value.rank)))):
                is_fortran = not is_fortran
            elif not isinstance(step, ops.Slice):
                return None
        if (storage, is_fortran) in seen:
            continue
        seen.add((storage, is_fortran))
        operands = [x for x in storage.operands if not _is_line(x)]
        if storage.argument:
            if condition.setdefault(storage.argument[0], is_fortran) != is_fortran:
                return None
        elif storage.order in (Order.LIKE, Order.JOINED) and operands:
            pending += ((x, is_fortran) for x in operands)
        elif is_fortran:
            return None
    return condition


def _is_line(elements: Elements) -> bool:
    """Whether all axes but one are known to have size 1, so that the array has no order."""
    shape = elements.storage.value.shape
    for step in elements.views:
        if isinstance(step, ops.View):
            layout = step.layout(Layout.dense(shape))
            assert layout is not None
            shape = layout.shape
        elif isinstance(step, MaybeView):
            shape = step.value.shape
        else:
            return False
    return sum(size != 1 for size in shape) < 2


def _work_out(root: Storage) -> None:
    """Sets the strides of `root` and of what it came from, oldest first, with no deep recursion."""
    found, pending = {root}, [root]
    while pending:
        if not (storage := pending.pop()).is_worked_out:
            pending += (sources := {x.current().storage for x in storage.operands} - found)
            found |= sources
    for storage in sorted(found, key=lambda storage: storage.serial):
        if not storage.is_worked_out and storage.order is not Order.UNKNOWN:
            with contextlib.suppress(UnknownOrderError):
                storage.strides = _strides(storage)
            storage.has_no_strides = storage.strides is None
            # A chosen storage keeps its operands, which also say which lists may hold it.
            if storage.strides is None and storage.order is not Order.CHOSEN:
                storage.order, storage.operands = Order.UNKNOWN, ()


def _strides(storage: Storage) -> Shape | None:
    shape, width = storage.value.shape, storage.value.dtype.itemsize
    order = list(range(len(shape)))
    if storage.argument and (strides := _staged_strides(*storage.argument, len(shape))):
        return strides
    if storage.order is Order.LIKE:
        order = axis_order(storage.operands, len(shape))
    elif storage.order in (Order.PLAIN, Order.JOINED):
        if not all(_descends(layout_of(x)) for x in storage.operands):
            return None
    elif storage.order is Order.CHOSEN:
        order = axis_order(storage.operands[:1], len(shape))
        if not all(is_contiguous(x, order) for x in storage.operands):
            return None
    dense = Layout.dense(tuple(shape[axis] for axis in order)).strides
    return tuple(dense[order.index(axis)] * width for axis in range(len(shape)))


def _staged_strides(position: int, example: tuple[int, ...] | None, rank: int) -> Shape | None:
    """Returns an argument's strides as symbols, or None if it is dense and aligned."""
    shapes = graph().shapes
    staged = shapes.new_variable(int(example is not None), 0, 1)
    strides = [shapes.new_variable(stride, INT_MIN, INT_MAX) for stride in example or (0,) * rank]
    graph().inputs[position].strides = staged, *strides
    return tuple(strides) if _holds(staged) else None


def _holds(condition: Int) -> bool:
    """Returns whether a condition on sizes or strides holds in this call, and guards on that."""
    if sym.is_data_dependent(condition):
        raise UnknownOrderError
    reason = f"{users_line()}: strides decide whether a reshape is a view"
    return bool(graph().shapes.guard(condition, reason))


def _runs(layout: Layout) -> list[tuple[Int, Int]]:
    """Returns the size and stride of each run of axes that merge at the sizes of this call."""
    runs: list[tuple[Int, Int]] = []
    proven = layout.runs()
    if len(proven) == 1 and isinstance(proven[0][1], int):
        return proven
    for size, stride in proven:
        if _holds(sym.at_most(size, 1)):
            continue
        if runs and _holds(sym.equal(runs[-1][1], size * stride)):
            size *= runs.pop()[0]
        runs.append((size, stride))
    return runs


def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    if proven := layout.reshape(shape):
        return proven
    runs, strides, start = _runs(layout) or [(1, 0)], [], 0
    for position, (length, stride) in enumerate(runs, 1):
        stops = range(start, len(shape) + 1)
        fitting = (s for s in stops if _holds(sym.equal(sym.product(shape[start:s]), length)))
        if (stop := len(shape) if position == len(runs) else next(fitting, None)) is None:
            return None
        strides += [step * stride for step in Layout.dense(shape[start:stop]).strides]
        start = stop
    return Layout(shape, tuple(strides))


def _long_axes(layout: Layout) -> dict[int, Int]:
    """Returns the magnitude of the stride of each axis that is longer than 1 and not broadcast."""
    pairs = enumerate(zip(layout.shape, layout.strides, strict=True))
    return {
        axis: sym.maximum(stride, -stride)
        for axis, (size, stride) in pairs
        if _holds(sym.every(sym.less(1, size), 1 - sym.equal(stride, 0)))
    }


def _descends(layout: Layout) -> bool:
    """Whether no axis has a larger stride than an earlier one, as in C order."""
    if len(layout.runs()) < 2:
        return True
    steps = list(_long_axes(layout).values())
    return _holds(sym.every(*map(sym.at_most, steps[1:], steps)))


def _model(layout: Layout) -> np.ndarray:
    """Returns a tiny real array whose strides are in the same order as those of `layout`."""
    steps = _long_axes(layout)

    def compare(a: int, b: int) -> int:
        return -1 if _holds(sym.less(steps[a], steps[b])) else 1

    ranks = sorted(steps, key=functools.cmp_to_key(compare))
    axes = range(len(layout.shape))
    shape = [2 if axis in steps else 1 for axis in axes]
    strides = [2 ** ranks.index(axis) if axis in steps else 0 for axis in axes]
    return as_strided(np.zeros(2 ** len(steps), np.uint8), shape, strides)
