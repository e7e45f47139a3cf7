"""Strided layouts over symbolic sizes: what lets a view cost nothing."""

from __future__ import annotations

from dataclasses import dataclass

from .symbolic import Int, Shape, equal, product, select


@dataclass(frozen=True)
class Layout:
    """The strides of a tensor: element `i` lies at `offset + dot(i, strides)`, in elements."""

    shape: Shape
    strides: Shape
    offset: Int = 0

    @staticmethod
    def dense(shape: Shape, offset: Int = 0) -> Layout:
        strides = tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
        return Layout(shape, strides, offset)

    @property
    def is_dense(self) -> bool:
        """Whether the elements are consecutive, in C order, at every size."""
        return [stride for _, stride in self.runs()] in ([], [1])

    def storage_order(self) -> tuple[int, ...] | None:
        """Returns the order of the axes in which the layout is dense, or None if there is none."""
        rest = [axis for axis, size in enumerate(self.shape) if size != 1]
        order: list[int] = []
        while rest:
            stride = product(self.shape[axis] for axis in order)
            if (axis := next((a for a in rest if self.strides[a] == stride), None)) is None:
                return None
            rest.remove(axis)
            order.insert(0, axis)
        # An axis of size 1 could go anywhere. It keeps to the next axis, or else to the one before.
        for axis in sorted({*range(len(self.shape))} - {*order}):
            if axis == 0:
                order.insert(0, axis)
            elif axis + 1 in order:
                order.insert(order.index(axis + 1), axis)
            else:
                order.insert(order.index(axis - 1) + 1, axis)
        return tuple(order)

    def reshape(self, shape: Shape) -> Layout | None:
        """Returns the layout of the same elements in `shape`, or None if that may take a copy."""
        if 0 in self.shape:  # NumPy's strides for an empty array may form several runs.
            return Layout.dense(shape, self.offset)
        runs = self.runs() or [(1, 1)]
        strides: list[Int] = []
        start = 0
        for position, (length, stride) in enumerate(runs, 1):
            stop = len(shape)
            if position < len(runs):
                fitting = (s for s in range(start, stop + 1) if product(shape[start:s]) == length)
                if (stop := next(fitting, -1)) < 0:
                    return None
            strides += [step * stride for step in Layout.dense(shape[start:stop]).strides]
            start = stop
        return Layout(shape, tuple(strides), self.offset)

    def broadcast_to(self, shape: Shape) -> Layout:
        added = len(shape) - len(self.shape)
        strides = [
            stride if size == wanted and size != 1 else select(equal(size, 1), 0, stride)
            for size, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True)
        ]
        return Layout(shape, (0,) * added + tuple(strides), self.offset)

    def runs(self) -> list[tuple[Int, Int]]:
        """Returns the length and stride of each longest group of axes that steps like one axis."""
        runs: list[tuple[Int, Int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs
