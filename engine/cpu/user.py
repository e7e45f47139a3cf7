"""Users' kernels, each behind a generated stub that rebuilds its arrays from the argument block."""

from __future__ import annotations

import ctypes
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import KernelError
from ...graph import ops
from ...jit_kernels.arguments import Parameter
from ..fingerprint import fingerprint
from ..lowering import Lowering
from ..registry import COMPLEX, REAL, Format, kernel_for
from ..routines import Routine, define_from, kernel_module
from ..tasks import Slice, Task

# Nothing is known of a user's kernel but the size of its arrays, so this errs on the high side.
_CALL_CYCLES, _ELEMENT_CYCLES = 2000, 10

_STUB = """\
from .memory import words
from .stub import array, scalar


def kernel(block, begin, end):
    args = words(block)
{lines}
    return call(({arguments}))
"""

_decref = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("Py_DecRef", ctypes.pythonapi))


@kernel_for(
    ops.KernelCall,
    device="cpu",
    dtypes=[dtype for dtype in REAL + COMPLEX if dtype != np.float16],
    formats=[Format.DENSE],
)
def lower_call(lowering: Lowering, node: Any, *operands: Slice) -> list[Slice]:
    op: ops.KernelCall = node.op
    inputs = lowering.writable(operands, op.updated)
    outputs = [Slice.new(type_) for type_ in op.outputs]
    slices = [*inputs, *outputs]
    written = [*range(len(inputs), len(slices)), *op.updated]
    parameters = [Parameter(s.dtype.name, len(s.shape), i in written) for i, s in enumerate(slices)]
    passed = [*op.arguments, *range(len(inputs), len(slices))]
    writes = [slices[position] for position in written]
    task = Task(
        op.name,
        _routine(lowering, node, parameters, passed),
        [*slices, *(size for slice_ in slices for size in slice_.shape)],
        reads=inputs,
        writes=writes,
        blocks=1,
        work=_CALL_CYCLES + _ELEMENT_CYCLES * sum(slice_.count for slice_ in slices),
        failure=_raised,
    )
    lowering.emit(task)
    return writes


def _routine(
    lowering: Lowering, node: Any, parameters: Sequence[Parameter], passed: Sequence[Any]
) -> Routine:
    function, place, debug = node.op.function, node.place, lowering.target.debug
    has_outputs = bool(node.op.outputs)
    source = _stub_source(parameters, passed)
    if function not in lowering.fingerprints:
        lowering.fingerprints[function] = fingerprint(function)
    digest, shareable = lowering.fingerprints[function]

    def define() -> Any:
        types = [parameters[item] if isinstance(item, int) else item for item in passed]
        stub = kernel_module("stub")
        try:
            call = stub.guarded(function, types, has_outputs=has_outputs, bounds_checked=debug)
        except stub.UndeclaredWriteError as error:
            problem = "it writes to an argument; expected that argument in inplace=, or an output"
            raise KernelError(f"{place}: {problem}") from error
        except Exception as error:
            plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours its messages.
            raise KernelError(f"{place}: Numba cannot compile it: {plain}") from error
        return define_from(source, call=call)

    return Routine(node.op.name, f"{source}{digest} {has_outputs} {debug}", define, shareable)


def _stub_source(parameters: Sequence[Parameter], passed: Sequence[Any]) -> str:
    sizes = (f"args[{word}], " for word in itertools.count(len(parameters)))
    lines = []
    for word, parameter in enumerate(parameters):
        made = f'scalar("{parameter.dtype}", args[{word}])'
        if not parameter.is_scalar:
            shape = "".join(itertools.islice(sizes, parameter.rank)).strip()
            made = f'array("{parameter.dtype}", args[{word}], ({shape}), {parameter.written})'
        lines.append(f"    x{word} = {made}")
    arguments = (f"x{item}, " if isinstance(item, int) else f"{item!r}, " for item in passed)
    return _STUB.format(lines="\n".join(lines), arguments="".join(arguments).strip())


def _raised(place: str, status: int, block: np.ndarray) -> Exception:
    """The status of a stub is a reference to the exception."""
    cause = ctypes.cast(status, ctypes.py_object).value
    _decref(status)
    error = KernelError(f"{place} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
