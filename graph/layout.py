"""Strided layouts over symbolic sizes: what lets a view cost nothing."""

from __future__ import annotations

from dataclasses import dataclass

from .symbolic import Int, Shape, equal, product, select


@dataclass(frozen=True)
class Layout:
    """Element `i` lies at `offset + dot(i, strides)`, counted in elements."""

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
        return [stride for _, stride in self._runs()] in ([], [1])

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or None if that may take a copy."""
        runs = self._runs() or [(1, 1)]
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

    def _runs(self) -> list[tuple[Int, Int]]:
        """Length and stride of each longest group of axes that steps like a single axis."""
        runs: list[tuple[Int, Int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs
