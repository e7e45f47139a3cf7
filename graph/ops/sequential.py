"""Ops in which each step depends on the one before."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import symbolic as sym
from ..ir import Op, Value
from ..random_streams import RandomStream
from ..shapes import Require, TensorType
from ..symbolic import Int
from .elementwise import require_kernel, require_one_dtype


@dataclass(frozen=True)
class Accumulate(Op):
    """The running result of an elementwise function along `axis`, as in `numpy.cumsum`."""

    function: str
    axis: int
    #: Whether each result leaves out the element at its own position.
    exclusive: bool = False
    reverse: bool = False

    @property
    def name(self) -> str:
        return f"accumulate_{self.function}"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        require_kernel(require, self.function, x.dtype)
        return x.type


@dataclass(frozen=True, eq=False)
class Draw(Op):
    """Moves a random stream on by `count`, and gives the position where it stood.

    Concurrent runs get ranges that do not overlap.
    """

    deterministic = False

    stream: RandomStream
    count: Int

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return TensorType(np.dtype(np.uint64), ())


@dataclass(frozen=True)
class Sample(Op):
    """Draws from one of the program's own random generators, whose address is the first operand.

    The others are the distribution's parameters, each a scalar or of the result's shape.
    """

    #: A function of `jit_kernels/cpu/sampling.py`, and what it takes to make a kernel.
    kernel: tuple[str, ...]
    #: The C function of NumPy's that the kernel calls, if any.
    function: str
    #: Where the generator has its `bitgen_t`, and its spare normal deviate.
    offsets: tuple[int, int]
    type: TensorType
    #: How many words the kernel needs to work in.
    scratch: Int = 0

    deterministic = False

    @property
    def name(self) -> str:
        return f"draw {self.function.removeprefix('random_') or self.kernel[-1]}"

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.type


class Activation(NamedTuple):
    """A recurrent cell's activation, named as in `jit_kernels/cpu/cells.py`, with parameters."""

    name: str
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True)
class Recurrence(Op):
    """The steps of a recurrent layer, with ONNX's equations and order of gates.

    | Operand    | Shape                                |                                          |
    |------------|--------------------------------------|------------------------------------------|
    | projected  | steps, batch, directions, all gates  | the input's share, with the biases       |
    | weights    | directions, units, all gates         | what the hidden state is multiplied by   |
    | extras     | directions, some gates               | LSTM's peepholes; GRU's bias under reset |
    | lengths    | batch                                | later steps give 0 and keep the state    |
    | states     | directions, batch, units             | the hidden one, and for LSTM the cell    |

    The results are each step's hidden state, as [steps, directions, batch, units], and then the
    final states.
    """

    #: "RNN", "GRU" or "LSTM".
    cell: str
    #: For each direction, whether it runs from the last step to the first.
    backward: tuple[bool, ...]
    activations: tuple[tuple[Activation, ...], ...]
    #: The bound on what goes into a gate's activation.
    clip: float | None = None
    #: ONNX's `linear_before_reset` for a GRU, and `input_forget` for an LSTM.
    alternative: bool = False

    @property
    def name(self) -> str:
        return self.cell

    @property
    def gates(self) -> int:
        return {"RNN": 1, "GRU": 3, "LSTM": 4}[self.cell]

    @property
    def extra_gates(self) -> int:
        return 3 if self.cell == "LSTM" else 1

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        projected, weights, extras, lengths, *states = inputs
        dtype = require_one_dtype(require, (projected, weights, extras, *states))
        (steps, batch, *_), units = projected.shape, weights.shape[1]
        directions = len(self.backward)
        state = directions, batch, units
        for role, value, shape in (
            ("input weights", projected, (steps, batch, directions, self.gates * units)),
            ("recurrent weights", weights, (directions, units, self.gates * units)),
            ("peepholes or biases", extras, (directions, self.extra_gates * units)),
            ("sequence lengths", lengths, (batch,)),
            *(("initial states", value, state) for value in states),
        ):
            fits = sym.every(int(value.rank == len(shape)), *map(sym.equal, value.shape, shape))
            message = f"the {role} do not fit {{}} directions, a batch of {{}} and {{}} units"
            require(fits, message, *state)
        return [TensorType(dtype, (steps, *state)), *(TensorType(dtype, state) for _ in states)]
