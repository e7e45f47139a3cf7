"""What a matmul or sliding kernel applies to its result: bias, residual, clamp and epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.abi import WORD, record
from ...graph.builders.fusions import identity
from ...graph.ops.fused import TakesEpilogue
from ...graph.shapes import integer_range
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import MOST_FILTER_VECTORS
from ...jit_kernels.layouts.host import host
from ..native.allocation import allocate
from ..native.routines import Routine
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .loops import epilogue_of, epilogue_of_sums

UNLIMITED = -math.inf, math.inf


@functools.cache
def _filled(dtype: np.dtype, number: float) -> np.ndarray:
    array = allocate(MOST_FILTER_VECTORS * host().vector_bytes).view(dtype)
    array[:] = number if dtype.kind == "f" else 0
    return array


def filled(dtype: np.dtype, number: float = -0.0) -> BufferSlice:
    """Returns a panel's width of one number. The default, -0.0, changes nothing when added."""
    return BufferSlice.of_array(_filled(dtype, number))


@dataclass(frozen=True)
class Finish:
    """The bias, residual, clamp and epilogue that a kernel applies as it writes `out`.

    `out` is dense and channels last, as is `residual`. `others` are the epilogue's operands.
    """

    out: BufferSlice
    bias: BufferSlice | None = None
    residual: BufferSlice | None = None
    limits: tuple[float, float] = UNLIMITED
    op: TakesEpilogue | None = None
    others: Sequence[BufferSlice] = ()
    #: Whether the sums lie apart from `out`, which only the epilogue writes.
    sums_wait: bool = False

    def task(
        self,
        routine: Routine,
        columns: np.dtype,
        words: dict[str, Word],
        tail: Sequence[Word] = (),
        *,
        blocks: Int,
        work: Int,
    ) -> Task:
        """Returns a task whose block is `words` and the finish's, `tail`, then the epilogue's."""
        out, channels = self.out, self.out.shape[-1]
        epilogue: Word = 0
        its_block: list[Word] = []
        if self.op and self.sums_wait:
            formula = self.op.epilogue or identity(out.type)
            epilogue, its_block = epilogue_of_sums(formula, self.others, self.op.position, out)
        elif self.op and self.op.epilogue:
            operands = [*self.others[: self.op.position], out, *self.others[self.op.position :]]
            epilogue, its_block = epilogue_of(self.op.epilogue, operands, out)
        own: dict[str, Word] = {
            "bias": self.bias or 0,
            "residual": self.residual or (0 if self.sums_wait else filled(out.dtype)),
            "limits": 0 if self.sums_wait else self._limits(),
            "out": out,
            "channels": channels,
            "residual_stride": channels * out.dtype.itemsize if self.residual else 0,
            "epilogue": epilogue,
            "epilogue_offset": columns.itemsize + len(tail) * WORD,
            "flat": int(self._is_flat()),
        }
        own = {name: word for name, word in own.items() if name in (columns.names or ())}
        operands = [word for word in words.values() if isinstance(word, BufferSlice)]
        return Task(
            name=self.op.name if self.op else "",
            routine=routine,
            arguments=[*record(columns, **words, **own), *tail, *its_block],
            reads=[*operands, *filter(None, [self.bias, self.residual]), *self.others],
            writes=[out],
            blocks=blocks,
            work=work,
        )

    def _limits(self) -> BufferSlice:
        dtype = self.out.dtype
        low, high = UNLIMITED if dtype.kind == "f" else integer_range(dtype)
        own = max(self.limits[0], low), min(self.limits[1], high)
        return BufferSlice.of_array(np.array([*own, low, high], dtype))

    def _is_flat(self) -> bool:
        """Whether the epilogue's operands all run on from one pixel into the next, or stay put."""
        shape = self.out.shape
        layouts = (other.broadcast_to(shape).layout for other in self.others)
        has_columns = isinstance(shape[-1], int) and shape[-1] > 1
        return has_columns and all(
            layout.is_dense or set(layout.strides) == {0} for layout in layouts
        )
