"""What a kernel's lowering function gets, and how such a function is declared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from ...base.device_names import CPU
from ...graph.ir import Node, Op
from ...graph.symbolic import Int, Number
from ..targets.kernels import Format, KernelEntry, dtype_name
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Step
from .fusions import EmitLoop, lower_fusion
from .scope import LoweringScope

_Op = TypeVar("_Op", bound=Op)
_Operands = ParamSpec("_Operands")
_Lower = Callable[Concatenate["Emitter", _Op, _Operands], BufferSlice | Sequence[BufferSlice]]


def lowers(
    *ops: type[_Op],
    dtypes: Sequence[np.dtype | type | str] | None = None,
    formats: Sequence[Format] = (Format.STRIDED,),
) -> Callable[[_Lower[_Op, _Operands]], KernelEntry]:
    """Makes a kernel table entry of the decorated `lower(emitter, op, *operands)`."""
    names = None if dtypes is None else tuple(map(dtype_name, dtypes))
    return lambda lower: KernelEntry(ops, names, tuple(formats), lower)


class Emitter:
    """Lets the kernel of one node choose memory for its results, and emit its steps."""

    def __init__(self, scope: LoweringScope, node: Node) -> None:
        self._scope, self._node = scope, node
        self.context, self.example = scope.context, scope.graph.shapes.example
        self.device, self.location = node.device or CPU, node.location
        #: The types of the node's results.
        self.types = [value.type for value in node.outputs]

    def emit(self, step: Step) -> None:
        step.node = self._node
        self._scope.writer.emit(step)

    def copy(
        self, source: BufferSlice, reason: str, target: BufferSlice | None = None
    ) -> BufferSlice:
        """Emits a copy thunk, by default to a new buffer. `explain` shows the reason."""
        return self._scope.writer.copy(source, reason, target)

    def upload(self, staging: BufferSlice) -> BufferSlice:
        """Uploads `staging`, a new buffer of pinned memory. Returns its copy on the GPU."""
        return self._scope.transfers.upload(staging, self.device)

    def clean(self, slices: Sequence[BufferSlice], only_if: Int = 1) -> None:
        """Zeroes dense slices, on every run."""
        self._scope.writer.clean(slices, only_if)

    def require(self, condition: Int, message: str, *numbers: Number) -> None:
        """Has Bind check a condition."""
        self._scope.graph.require(condition, message, *numbers)

    def fixed_threads(self) -> int:
        """Returns the thread count as a constant, and guards the plan on it."""
        return self._scope.graph.shapes.guard(self.context.threads)

    def new_result(self, index: int = 0) -> BufferSlice:
        return BufferSlice.new(self.types[index], self.device)

    def new_results(self) -> list[BufferSlice]:
        return [BufferSlice.new(type_, self.device) for type_ in self.types]

    def result_over(self, operands: Sequence[BufferSlice]) -> BufferSlice:
        """Returns a result slice that reuses a dying operand, if there is one.

        The kernel must read each element before it writes it.
        """
        return self._scope.aliasing.reusing(operands, self._node.output, self.device)

    def result_as_read(self) -> BufferSlice:
        """Returns a result slice in the order that its reader would transpose it to.

        The kernel must be able to write its dense rows in any order.
        """
        return self._scope.aliasing.as_read(self._node.outputs[0], self.device)

    def writable(
        self, operands: Sequence[BufferSlice], positions: Sequence[int]
    ) -> list[BufferSlice]:
        """Returns `operands`, with those at `positions` dense and safe to overwrite."""
        return self._scope.aliasing.writable(operands, positions)

    def new_summary(self, count: int) -> BufferSlice:
        return self._scope.program.new_summary(count)

    def is_read(self, index: int) -> bool:
        """Whether anything reads a result."""
        return self._scope.liveness.is_read(self._node.outputs[index])

    def fuse(self, operands: Sequence[BufferSlice], emit: EmitLoop) -> list[BufferSlice]:
        """Chooses the result slices of a fused loop, and has `emit` compute them."""
        return lower_fusion(self._scope, self._node, operands, emit)
