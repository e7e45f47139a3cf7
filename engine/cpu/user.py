"""Users' kernels, each behind a generated stub that rebuilds its arrays from the argument block."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...base.abi import PARALLEL_WORK
from ...base.dtypes import is_narrow_float
from ...errors import UnsupportedError
from ...graph import symbolic as sym
from ...graph.ops.user import (
    Argument,
    Body,
    Collect,
    Drawn,
    Fixed,
    Group,
    KernelCall,
    NumbaCall,
    PortableKernelCall,
)
from ...jit_kernels.layouts.arguments import ArgumentType
from ..lowering.emitter import Emitter, lowers
from ..lowering.return_types import text_of
from ..lowering.user_calls import BodyCall, body_calls, calling, raised
from ..native.ffi import python_api
from ..native.routines import Routine, compile_errors, define_from, kernel_module
from ..plan.loading import COLLECT
from ..targets.kernels import Format
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task

# Nothing is known of a user's kernel but the size of its arrays, so this errs on the high side.
_CALL_CYCLES, _ELEMENT_CYCLES = 2000, 10

_STUB = """\
from .compiler.intrinsics import words
from .compiler.stub import array, generator, scalar


def kernel(block, begin, end):
    args = words(block)
{lines}
"""
_ONCE = "return call(({arguments}), ({extras}))"
_EACH_BLOCK = """\
for index in range(begin, end):
        status = call(({arguments} index,), ())
        if status:
            return status
    return 0"""
_DELIVER = """\
from .compiler.stub import hand_over


def kernel(result, {names}):
{lines}
"""

_decref = python_api("Py_DecRef", None, ctypes.c_void_p)


@lowers(KernelCall, PortableKernelCall, formats=[Format.DENSE])
def lower_call(emitter: Emitter, op: NumbaCall, *operands: BufferSlice) -> list[BufferSlice]:
    for dtype in [x.dtype for x in operands] + [x.dtype for x in emitter.types]:
        if is_narrow_float(dtype) or dtype.char in "gG":
            raise UnsupportedError(
                f"{emitter.location}: Numba has no {dtype} on the CPU; "
                "convert the array to another dtype, such as float32"
            )
    blocks = 1 if op.blocks is None else op.blocks
    with calling(emitter, op, operands) as call:
        for body, body_call in body_calls(emitter, op, call, op.cpu):
            slices = body_call.slices
            work = _CALL_CYCLES + _ELEMENT_CYCLES * sum(slice_.count for slice_ in slices)
            task = Task(
                name=op.name,
                routine=_routine(emitter, op, body, body_call, len(operands)),
                arguments=[*slices, *(size for slice_ in slices for size in slice_.shape)],
                reads=call.inputs,
                writes=call.results,
                blocks=body_call.is_chosen * blocks,
                # Whoever cuts a kernel into blocks means them to be shared.
                work=work + sym.less(1, blocks) * PARALLEL_WORK,
                failure=_raised,
            )
            emitter.emit(task)
    return call.results


@lowers(Collect)
def lower_collect(emitter: Emitter, op: Collect, summary: BufferSlice) -> list[BufferSlice]:
    results = emitter.new_results()
    task = Task(
        name="collect",
        category="copy",
        routine=COLLECT,
        arguments=[summary, len(results), *results],
        reads=[summary],
        writes=results,
        blocks=1,
        work=sum(result.count for result in results),
    )
    emitter.emit(task)
    return results


def _routine(
    emitter: Emitter, op: NumbaCall, body: Body, body_call: BodyCall, input_count: int
) -> Routine:
    location, debug, types = emitter.location, emitter.context.debug, body_call.types
    first = input_count + op.filled
    extras = [] if body.takes_sizes else list(range(first, len(body_call.slices)))
    delivery = _delivery_source(op) if extras else ""
    ending = _ONCE if op.blocks is None else _EACH_BLOCK
    named: dict[str, object] = {}
    source = _stub_source(body_call, ending, extras, named)
    if op.blocks is not None:
        types.append(ArgumentType("int64", 0, written=False))

    def define() -> Callable[..., int]:
        stub = kernel_module("compiler.stub")
        with compile_errors(location):
            compiled = stub.compiled_for(body.function, body_call.digest, tuple(types), debug)
            if delivery and not op.returns:
                _require_sizes(stub.described(compiled.signature.return_type), op.reports)
            deliver = define_from(delivery) if delivery else None
            call = stub.guarded(compiled, deliver, [body_call.parameters[i] for i in extras])
        return define_from(source, call=call, **named)

    content = f"{source}{delivery}{body_call.digest} {text_of(tuple(types))} {debug}"
    return Routine(op.name, content, define, body_call.shareable)


def _require_sizes(returned: object, count: int) -> None:
    items = returned if isinstance(returned, list) else [returned]
    are_sizes = (
        isinstance(i, dict) and not i["is_allocated"] and "int" in i["dtype"] for i in items
    )
    if not all(are_sizes) or len(items) != count or (count == 1 and items is returned):
        wanted = "an integer" if count == 1 else f"a tuple of {count} integers"
        raise TypeError(f"expected it to return {wanted}, for tl.at_most")


def _tuple_of(items: Iterable[Argument], named: dict[str, object]) -> str:
    """Returns the source of a tuple's `items`. Objects without a literal get names in `named`."""

    def name_for(item: object) -> str:
        named[name := f"given{len(named)}"] = item
        return name

    def spelled(item: Argument) -> str:
        if isinstance(item, Group):
            kind = name_for(item.kind) if hasattr(item.kind, "_fields") else ""
            return f"{kind}({_tuple_of(item.items, named)})"
        if isinstance(item, Drawn) and item.kind is not np.random.Generator:
            raise UnsupportedError(
                f"Numba takes a numpy.random.Generator, and no {item.kind.__name__}; "
                "make one with np.random.default_rng"
            )
        if isinstance(item, Drawn):
            return f"generator(args[{item.position}])"
        if isinstance(item, Fixed):
            return name_for(item.value)
        return f"x{item}" if isinstance(item, int) else repr(item)

    return " ".join(f"{spelled(item)}," for item in items)


def _stub_source(
    body_call: BodyCall, ending: str, extras: Sequence[int], named: dict[str, object]
) -> str:
    sizes = (f"args[{word}], " for word in itertools.count(len(body_call.parameters)))
    lines = []
    for word, parameter in enumerate(body_call.parameters):
        made = f'scalar("{parameter.dtype}", args[{word}])'
        if not parameter.is_scalar:
            shape = "".join(itertools.islice(sizes, parameter.rank)).strip()
            made = f'array("{parameter.dtype}", args[{word}], ({shape}), {parameter.written})'
        lines.append(f"x{word} = {made}")
    arguments, others = _tuple_of(body_call.passed, named), _tuple_of(extras, named)
    lines.append(ending.format(arguments=arguments, extras=others))
    return _STUB.format(lines="\n".join(f"    {line}" for line in lines))


def _delivery_source(op: NumbaCall) -> str:
    """Returns the source of a function that stores a kernel's scalars, sizes and summary."""
    names = [f"y{number}" for number in range(len(op.outputs) - op.filled)]
    stored, reported, allocated = iter(names), itertools.count(), itertools.count()
    lines = []
    for item in op.returns:
        part = "result" + "".join(f"[{index}]" for index in item.path)
        if item.is_allocated:
            lines += [
                f"sizes[{next(reported)}] = {part}.shape[{axis}]" for axis in range(item.rank)
            ]
            lines.append(f"hand_over({part}, summary, {next(allocated)})")
        else:
            lines.append(f"{next(stored)}[()] = {part}")
    for number in range(0 if op.returns else op.reports):
        lines.append(f"sizes[{number}] = result" + (f"[{number}]" if op.reports > 1 else ""))
    if op.reports:
        names.append("sizes")
    if op.allocated:
        names.append("summary")
    return _DELIVER.format(names=", ".join(names), lines="\n".join(f"    {s}" for s in lines))


def _raised(location: str, status: int, block: np.ndarray) -> Exception:
    """Returns the error of a failed stub, whose `status` is a reference to the exception."""
    cause = ctypes.cast(status, ctypes.py_object).value
    _decref(status)
    return raised(location, cause)
