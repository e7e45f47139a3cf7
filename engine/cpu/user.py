"""Users' kernels, each behind a generated stub that rebuilds its arrays from the argument block."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import KernelError
from ...graph import ops
from ...jit_kernels.arguments import Parameter
from ..ffi import python_api
from ..lowering import Lowering
from ..registry import COMPLEX, REAL, Format, kernel_for
from ..routines import Routine, define_from, kernel_module
from ..tasks import Slice, Task
from ..user_kernels import Call, compile_errors, prepare_call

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

_decref = python_api("Py_DecRef", None, ctypes.c_void_p)


@kernel_for(
    ops.KernelCall,
    device="cpu",
    dtypes=[dtype for dtype in REAL + COMPLEX if dtype != np.float16],
    formats=[Format.DENSE],
)
def lower_call(lowering: Lowering, node: Any, *operands: Slice) -> list[Slice]:
    call = prepare_call(lowering, node, operands)
    task = Task(
        name=node.op.name,
        routine=_routine(node, call, lowering.target.debug),
        arguments=[*call.slices, *(size for slice_ in call.slices for size in slice_.shape)],
        reads=call.reads,
        writes=call.writes,
        blocks=1,
        work=_CALL_CYCLES + _ELEMENT_CYCLES * sum(slice_.count for slice_ in call.slices),
        failure=_raised,
    )
    lowering.emit(task)
    return call.writes


def _routine(node: Any, call: Call, debug: bool) -> Routine:
    function, place, has_outputs = node.op.function, node.place, bool(node.op.outputs)
    source, types = _stub_source(call.parameters, call.passed), call.types

    def define() -> Any:
        with compile_errors(place):
            guarded = kernel_module("stub").guarded(
                function, types, has_outputs=has_outputs, bounds_checked=debug
            )
        return define_from(source, call=guarded)

    return Routine(
        node.op.name, f"{source}{call.digest} {has_outputs} {debug}", define, call.shareable
    )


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
