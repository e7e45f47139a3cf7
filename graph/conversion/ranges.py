"""The stand-in for a `range` whose start, stop or step is known only at run time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...base.members import Holder
from ...errors import InputError, also
from .. import symbolic as sym
from ..builders import build
from ..numpy_api.creation import arange
from ..symbolic import Int
from ..tracing.integers import integer, pinned
from ..tracing.operands import as_tensor
from ..tracing.recorder import graph, recorder
from ..tracing.tensor import size_number

_VALUE_ERROR = also(InputError, ValueError)


class Range(Holder):
    """A `range` whose start, stop or step is symbolic."""

    plain_type = range

    def __init__(self, start: Int, stop: Int, step: Int) -> None:
        self._ends = start, stop, step
        with recorder().call("range"):
            graph().require(1 - sym.equal(step, 0), "the step cannot be 0", error=_VALUE_ERROR)
        self.count = sym.maximum(-sym.floor_divide(start - stop, step), 0)
        self.start, self.stop, self.step = map(size_number, self._ends)

    @staticmethod
    def make(*given: object) -> Range:
        """Traces `range(*given)`."""
        tensors = list(map(as_tensor, given))
        for tensor in tensors:
            if tensor.ndim or not issubclass(tensor.plain_type, int | np.integer | np.ndarray):
                raise TypeError(f"range() expected integers, got {tensor!r}")
        numbers = list(map(integer, tensors))
        return Range(*([0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]))

    @staticmethod
    def of(given: range | Range) -> Range:
        return given if isinstance(given, Range) else Range(given.start, given.stop, given.step)

    def held(self) -> Iterable[object]:
        return ()

    def as_array(self) -> Any:
        return arange(*self._ends)

    def item(self, index: Int) -> Any:
        return size_number(self._ends[0] + index * self._ends[2])

    def contains(self, item: object) -> Any:
        offset = item - self.start
        return (
            (offset % self.step == 0)
            & (offset // self.step >= 0)
            & (offset // self.step < size_number(self.count))
        )

    def __len__(self) -> int:
        return pinned(
            self.count, "a range outside a for statement", "use np.arange or a for statement"
        )

    def __iter__(self) -> Iterator[Any]:
        return recorder().unrolled(map(self.item, range(len(self))))

    def __bool__(self) -> bool:
        return len(self) > 0

    def __reversed__(self) -> Any:
        return reversed(list(self))

    def __getitem__(self, index: object) -> Any:
        if not isinstance(index, slice):
            return self.as_array()[index].item()
        low, high = (
            None if end is None else integer(as_tensor(end)) for end in (index.start, index.stop)
        )
        step = 1 if index.step is None else integer(as_tensor(index.step))
        first, by, count = build.slice_range(graph(), self.count, low, high, step)
        start, stride = self._ends[0] + first * self._ends[2], by * self._ends[2]
        return Range(start, start + count * stride, stride)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, range | Range) and list(self) == list(other)
