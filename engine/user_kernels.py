"""What the calls of users' kernels share on every device."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import KernelError
from ..jit_kernels.arguments import Parameter
from .fingerprint import fingerprint
from .lowering import Lowering
from .routines import kernel_module
from .tasks import Slice


@dataclass(frozen=True)
class Call:
    #: The operands and then the outputs, each with how the function takes it.
    slices: list[Slice]
    parameters: list[Parameter]
    #: The function's arguments: a position in those, or a string or None.
    passed: list[Any]
    reads: list[Slice]
    writes: list[Slice]
    digest: str
    shareable: bool

    @property
    def types(self) -> list[Any]:
        return [self.parameters[item] if isinstance(item, int) else item for item in self.passed]


def prepare_call(lowering: Lowering, node: Any, operands: Sequence[Slice]) -> Call:
    op = node.op
    inputs = lowering.writable(operands, op.updated)
    slices = [*inputs, *(Slice.new(type_, node.device) for type_ in op.outputs)]
    outputs = range(len(inputs), len(slices))
    written = [*outputs, *op.updated]
    parameters = [Parameter(s.dtype.name, len(s.shape), i in written) for i, s in enumerate(slices)]
    if op.function not in lowering.fingerprints:
        lowering.fingerprints[op.function] = fingerprint(op.function)
    writes = [slices[position] for position in written]
    passed = [*op.arguments, *outputs]
    return Call(slices, parameters, passed, inputs, writes, *lowering.fingerprints[op.function])


@contextlib.contextmanager
def compile_errors(place: str) -> Iterator[None]:
    try:
        yield
    except kernel_module("stub").UndeclaredWriteError as error:
        problem = "it writes to an argument; expected that argument in inplace=, or an output"
        raise KernelError(f"{place}: {problem}") from error
    except Exception as error:
        plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours its messages.
        raise KernelError(f"{place}: Numba cannot compile it: {plain}") from error
