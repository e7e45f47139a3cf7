"""Makes a call's arrays share memory as they would in NumPy, by taking their views again.

The graph gives each storage once, and NumPy then takes the views that the program holds of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import ops
from ..builders import build
from ..ir import Value
from ..symbolic import Int
from ..tracing.memory_order import UnknownOrderError, layout_of
from ..tracing.promotion import speculate
from ..tracing.recorder import graph, refusal
from ..tracing.storage import Elements, MaybeView, Overlap, Pick, Step, Storage
from ..tracing.tensor import Tensor
from .context import context
from .guards import Script, as_tuple


class Views:
    """Writes the code for the arrays among a region's results."""

    def __init__(
        self,
        script: Script,
        tensors: Sequence[Tensor],
        output: Callable[[Value], str],
        kept: Callable[[str], str],
    ) -> None:
        """`output` gives the code for a value of the graph, and `kept` for a guard's variable."""
        self._script, self._output, self._kept = script, output, kept
        self._wholes: dict[Storage, str] = {}
        counts = Counter(whole for tensor in tensors for whole in _wholes_of(tensor.storage))
        #: The storages that the caller can reach in more than one way.
        self._shared = {x for x, count in counts.items() if count > 1 or x.argument}

    def are_apart(self, tensors: Iterable[Tensor]) -> bool:
        """Whether each of these arrays shares memory with no argument and no other result."""
        return all(self._shared.isdisjoint(_wholes_of(tensor.storage)) for tensor in tensors)

    def code_for(self, tensor: Tensor) -> str:
        """Returns the expression that gives an array among the results."""
        value, (storage, views) = tensor.value, tensor.elements
        # Only a later statement of Python's could tell how an array of its own lies in memory.
        if storage.frozen or (self.are_apart([tensor]) and context().subject.is_whole):
            return self._output(value)
        return self._viewed(self._whole(storage), storage, views)

    def _whole(self, storage: Storage) -> str:
        if storage not in self._wholes:
            if storage in context().viewable:
                code = self._kept(context().viewable[storage])
            else:
                code = self._laid_out(storage)
                for overlap in _overlaps_above(storage):
                    if not self._shared.isdisjoint(_wholes_of(overlap.whole)):
                        code = self._either(overlap, code)
            self._wholes[storage] = self._script.bind(code)
        return self._wholes[storage]

    def _laid_out(self, storage: Storage) -> str:
        """Returns the expression for a new array, in the memory order that NumPy gives it."""
        value = Tensor(storage).value
        order = list(range(value.rank))
        if value.rank > 1 and not storage.argument:
            try:
                strides = layout_of(Elements(storage)).strides
                order.sort(key=lambda axis: -graph().shapes.example(strides[axis]))
            except UnknownOrderError:
                pass
        if order == sorted(order):
            return self._output(value)
        transposed = ops.Transpose(tuple(order))
        return f"{self._output(graph().add(transposed, value))}.transpose{transposed.inverse.order}"

    def _either(self, overlap: Overlap, apart: str) -> str:
        """Returns code that gives a view of `overlap.whole` if its flag is true, else `apart`."""
        if overlap.views is None or overlap.whole.lost:
            with context().call("a result"):
                is_apart = build.apply(graph(), "logical_not", overlap.flag)
                line = overlap.reason.partition(": ")[0]
                speculate(is_apart, f"it is a view that {line} has chosen; assign a .copy() there")
            return apart
        shared = self._viewed(self._whole(overlap.whole), overlap.whole, overlap.views)
        return f"({shared} if {self._output(overlap.flag)} else {apart})"

    def _viewed(self, code: str, storage: Storage, views: Iterable[Step]) -> str:
        """Returns the expression that takes the steps `views` from the array `code`."""
        constant, width = self._script.constant, storage.value.dtype.itemsize
        for step in views:
            if isinstance(step, ops.Slice):
                parts = map(self._numbers, (step.starts, step.steps, step.shape))
                code = f"{constant(_sliced)}({code}, {', '.join(parts)})"
            elif isinstance(step, ops.Transpose):
                code = f"{code}.transpose({step.order})"
            elif isinstance(step, ops.Reshape | MaybeView):
                shape = step.shape if isinstance(step, ops.Reshape) else step.value.shape
                is_dense = isinstance(step, MaybeView) and step.needs_contiguous
                code = f"{constant(_reshaped)}({code}, {self._numbers(shape)}, {is_dense})"
            elif isinstance(step, ops.Expand):
                code = f"{constant(np.broadcast_to)}({code}, {self._numbers(step.shape)})"
            elif isinstance(step, ops.Bitcast):
                code = f"{constant(_cast_bits)}({code}, {constant(step.dtype)})"
                width = step.dtype.itemsize
            elif isinstance(step, ops.Windows) and {*step.steps, *step.dilations} == {1}:
                code = f"{constant(_windows)}({code}, {self._numbers(step.sizes)})"
            elif isinstance(step, Pick) and width == storage.value.dtype.itemsize:
                place = step.positions.shape, step.offset, step.strides
                code = f"{constant(_picked)}({code}, *{constant(place)})"
            else:
                raise refusal("a result is a view that cannot be taken again; return a .copy()")
        return code

    def _numbers(self, numbers: Sequence[Int]) -> str:
        if all(isinstance(number, int) for number in numbers):
            return as_tuple(list(map(str, numbers)))
        return f"{self._output(build.scalars(graph(), numbers, (len(numbers),)))}.tolist()"


def _overlaps_above(storage: Storage) -> list[Overlap]:
    return [x for x in storage.overlaps if x.part is storage and x.whole.is_visible]


def _wholes_of(storage: Storage) -> set[Storage]:
    """Returns a storage, and all those that it may be part of."""
    found, pending = {storage}, [storage]
    while pending:
        pending += (wholes := {x.whole for x in _overlaps_above(pending.pop())} - found)
        found |= wholes
    return found


def _sliced(
    array: np.ndarray, starts: Sequence[int], steps: Sequence[int], counts: Sequence[int]
) -> np.ndarray:
    parts = (
        slice(start, stop if (stop := start + step * count) >= 0 else None, step)
        if count
        else slice(0)
        for start, step, count in zip(starts, steps, counts, strict=True)
    )
    return array[(*parts, ...)]


def _reshaped(array: np.ndarray, shape: Sequence[int], needs_contiguous: bool) -> np.ndarray:
    return (np.ascontiguousarray(array) if needs_contiguous else array).reshape(shape)


def _cast_bits(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.itemsize < array.itemsize:
        return array[..., None].view(dtype)
    return array.view(dtype)[..., 0] if dtype.itemsize > array.itemsize else array.view(dtype)


def _windows(array: np.ndarray, sizes: Any) -> np.ndarray:
    axes = tuple(range(1, array.ndim - 1))
    return np.moveaxis(sliding_window_view(array, sizes, axes), array.ndim - 1, -1)


def _picked(
    array: np.ndarray, shape: Sequence[int], offset: int, strides: Sequence[int]
) -> np.ndarray:
    return np.ndarray(shape, array.dtype, array.ravel("K"), offset, strides)
