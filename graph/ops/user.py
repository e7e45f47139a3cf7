"""Calls of the user's own code: Numba kernels, Python callables and C functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...base.abi import Summary
from ..ir import Node, Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int, Shape

INT64 = np.dtype(np.int64)


class Returned(NamedTuple):
    """An item of a function's return value, which `path` indexes.

    An array that `is_allocated` by the function stays where it is until a `Collect` moves it. The
    others are stored in outputs of the call.
    """

    dtype: np.dtype
    rank: int
    is_allocated: bool
    path: tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """An argument that is a tuple, or a named one."""

    kind: type
    items: tuple[Argument, ...]


@dataclass(frozen=True)
class Fixed:
    """An argument that is the same object in every call, such as a function."""

    value: Any


@dataclass(frozen=True)
class Drawn:
    """An argument that is a random generator, whose handle is an operand."""

    position: int
    kind: type


#: An integer is the position of an operand. A string or None is passed as it is.
Argument: TypeAlias = "int | str | Group | Fixed | Drawn | None"


def rebuilt(
    argument: Argument, operand: Callable[[int], Any], generator: Callable[[int], Any]
) -> Any:
    """Returns the object for `argument`, given functions that make an operand and a generator."""
    if isinstance(argument, Group):
        items = [rebuilt(item, operand, generator) for item in argument.items]
        return argument.kind(*items) if hasattr(argument.kind, "_fields") else tuple(items)
    if isinstance(argument, Drawn):
        return generator(argument.position)
    if isinstance(argument, Fixed):
        return argument.value
    return operand(argument) if isinstance(argument, int) else argument


@dataclass(frozen=True, kw_only=True)
class UserCall(Op):
    """A call of code that the graph does not look into.

    The results are `outputs`; the sizes that the code reports, if any; the summary of the arrays
    that it allocates, if any; and the next version of each operand in `updated`.
    """

    title: str
    arguments: tuple[Argument, ...]
    updated: tuple[int, ...]
    #: The output arrays that the code fills, and then the items of `returns` that are stored.
    outputs: tuple[TensorType, ...]
    returns: tuple[Returned, ...] = ()
    reports: int = 0
    #: The results to clear first, if `cleans`.
    zeroed: tuple[int, ...] = ()
    cleans: Int = 1
    is_needed: bool = False

    # The user's code may draw random numbers.
    deterministic = False

    @property
    def name(self) -> str:
        return self.title

    @property
    def has_effects(self) -> bool:
        return self.is_needed or bool(self.updated)

    @property
    def filled(self) -> int:
        return len(self.outputs) - len(self.returns) + self.allocated

    @property
    def allocated(self) -> int:
        return sum(item.is_allocated for item in self.returns)

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        types = list(self.outputs)
        if self.reports:
            types.append(TensorType(INT64, (self.reports,)))
        if self.allocated:
            types.append(TensorType(INT64, (len(Summary), self.allocated)))
        return types + [inputs[position].type for position in self.updated]


class Body(NamedTuple):
    """One implementation of a user's kernel.

    It reports sizes in a parameter, or else returns them.
    """

    function: Callable[..., Any]
    takes_sizes: bool


@dataclass(frozen=True, kw_only=True)
class NumbaCall(UserCall):
    """A call of a Numba kernel, by the body that `key` selects.

    The operands `data` follow its arrays.
    """

    cpu: tuple[Body, ...]
    cuda: tuple[Body, ...]
    key: Int
    data: tuple[int, ...]
    #: If set, a CPU body is called for each block, and takes its number last.
    blocks: Int | None
    #: The grid and the block, of three sizes each, and the bytes of shared memory.
    launch: tuple[Shape, Shape, Int] | None

    def host_operands(self, node: Node) -> set[int]:
        """Returns the positions of the scalars, which are passed by value."""
        return {i for i, x in enumerate(node.inputs) if x.rank == 0 and i not in self.updated}


class KernelCall(NumbaCall):
    """A call of a Numba kernel that has only CPU bodies."""


class CudaKernelCall(NumbaCall):
    """A call of a Numba kernel that has only CUDA bodies."""


class PortableKernelCall(NumbaCall):
    """A call of a Numba kernel that has both CPU and CUDA bodies."""


@dataclass(frozen=True, kw_only=True)
class PythonCall(UserCall):
    """A call of a Python function, whose last arguments are passed by `keywords`."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ForeignCall(UserCall):
    """A call of the C function at `function.address`."""

    function: Any


@dataclass(frozen=True)
class Collect(Op):
    """Moves the arrays that a summary describes into buffers of `types`, and releases them."""

    types: tuple[TensorType, ...]

    deterministic = False

    @property
    def has_effects(self) -> bool:
        return True

    def host_operands(self, node: Node) -> set[int]:
        return {0}

    def infer(self, require: Require, *inputs: Value) -> tuple[TensorType, ...]:
        return self.types
