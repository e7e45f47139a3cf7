"""Calls of the C loops of NumPy's ufuncs, generalised ones included. They need no GIL."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir import Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int, Shape


class InnerLoop(NamedTuple):
    """One of a ufunc's C loops."""

    ufunc: np.ufunc
    #: A position in `ufunc.types`.
    number: int

    @staticmethod
    def find(ufunc: np.ufunc, dtypes: tuple[np.dtype, ...]) -> InnerLoop | None:
        """Returns the loop whose operands, and then results, have `dtypes`, or None."""
        for number, letters in enumerate(ufunc.types):
            if tuple(map(np.dtype, letters.replace("->", ""))) == dtypes:
                return InnerLoop(ufunc, number)
        return None


@dataclass(frozen=True)
class UfuncCall(Op):
    """Calls the C loop `loops[choice]` of a ufunc, broadcasting over the axes that are not core.

    Any operands beyond the ufunc's own are what the results hold at the start.
    """

    loops: tuple[InnerLoop, ...]
    types: tuple[TensorType, ...]
    #: How many last axes the loop takes whole, of each operand and then each result.
    cores: tuple[int, ...]
    #: The core sizes, in the order in which the ufunc's signature first names them.
    sizes: Shape = ()
    choice: Int = 0
    #: A function of `jit_kernels/cpu/linalg/small_matrices.py`, for small core sizes.
    small: str = ""
    #: If set, the loop reports this `LinAlgError` by the floating-point flag for invalid values.
    failure: str = ""
    #: Whether the loop overwrites its first operand, which then is also the last result.
    overwrites: bool = False
    #: For a Fourier transform, its name and its points. Short ones have a kernel of ours.
    transform: tuple[str, Int] | None = None

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        """Whether this is one of NumPy's own elementwise ufuncs.

        A user's may draw random numbers, and LAPACK may fail.
        """
        ufunc = self.loops[0].ufunc
        return not self.sizes and ufunc is getattr(np, ufunc.__name__, None)

    @property
    def has_effects(self) -> bool:
        """Whether the loop can raise `LinAlgError`, which may be all that it is called for."""
        return bool(self.failure)

    @property
    def name(self) -> str:
        return f"ufunc {self.loops[0].ufunc.__name__}"

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return [*self.types, inputs[0].type] if self.overwrites else list(self.types)


@dataclass(frozen=True)
class UfuncAccumulate(Op):
    """`ufunc.accumulate` along the first axis, by the ufunc's C loop."""

    loop: InnerLoop
    #: Whether only the last result is wanted, as in `ufunc.reduce`. The axis is then not empty.
    only_last: bool = False

    @property
    def name(self) -> str:
        return f"ufunc {self.loop.ufunc.__name__}.{'reduce' if self.only_last else 'accumulate'}"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        return TensorType(x.dtype, (1, *x.shape[1:])) if self.only_last else x.type
