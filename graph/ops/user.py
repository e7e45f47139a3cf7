"""A call of the user's own kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir import Node, Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int, Shape


@dataclass(frozen=True)
class KernelCall(Op):
    """Calls `function` with `arguments`, then with new arrays of the types `outputs`.

    An integer in `arguments` is the position of an operand; a string or None is passed as it is.
    The results are the new arrays, then the next version of each operand in `updated`.
    """

    function: Callable[..., Any]
    arguments: tuple[int | str | None, ...]
    outputs: tuple[TensorType, ...]
    updated: tuple[int, ...]

    # It may draw random numbers.
    deterministic = False

    @property
    def name(self) -> str:
        return f"kernel {self.function.__name__}"

    @property
    def has_effects(self) -> bool:
        return bool(self.updated) or not self.outputs

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [*self.outputs, *(inputs[position].type for position in self.updated)]


@dataclass(frozen=True)
class CudaKernelCall(KernelCall):
    """A call of a `@cuda.jit` function. `grid` and `block` have three sizes each."""

    grid: Shape
    block: Shape
    shared_bytes: Int

    def host_operands(self, node: Node) -> set[int]:
        """Scalars are passed by value."""
        return {i for i, x in enumerate(node.inputs) if x.rank == 0 and i not in self.updated}
