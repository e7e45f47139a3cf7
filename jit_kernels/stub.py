"""What the generated stub of a user's kernel calls: arrays from addresses, and a guarded call."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from .arguments import Parameter
from .memory import I64, POINTER, at, call_named


class UndeclaredWriteError(Exception):
    """The function writes to an array that it was to only read."""


@intrinsic(prefer_literal=True)
def array(typing_context: Any, dtype: Any, address: Any, shape: Any, writable: Any) -> Any:
    """A C-contiguous array over memory that it does not own."""
    if not isinstance(dtype, types.Literal) or not isinstance(writable, types.Literal):
        return None
    element = numba.from_dtype(np.dtype(dtype.literal_value))
    result = types.Array(element, len(shape), "C", readonly=not writable.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        sizes = cgutils.unpack_tuple(builder, values[2])
        stored = context.get_data_type(element)
        strides = [I64(context.get_abi_sizeof(stored))]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        made = context.make_array(result)(context, builder)
        populate_array(made, at(builder, values[1], stored), sizes, strides[1:], strides[-1], None)
        return made._getvalue()

    return result(dtype, types.int64, shape, writable), generate


@intrinsic(prefer_literal=True)
def scalar(typing_context: Any, dtype: Any, address: Any) -> Any:
    if not isinstance(dtype, types.Literal):
        return None
    result = numba.from_dtype(np.dtype(dtype.literal_value))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return context.unpack_value(
            builder, result, at(builder, values[1], context.get_data_type(result))
        )

    return result(dtype, types.int64), generate


def parameter_type(parameter: Parameter | str | None) -> Any:
    if not isinstance(parameter, Parameter):
        return numba.typeof(parameter)
    element = numba.from_dtype(np.dtype(parameter.dtype))
    if parameter.is_scalar:
        return element
    return types.Array(element, parameter.rank, "C", readonly=not parameter.written)


def guarded(
    function: Any, parameters: Sequence[Any], *, has_outputs: bool, bounds_checked: bool
) -> Any:
    """An intrinsic that calls `function` with a tuple of arguments.

    It gives 0, or a new reference to the exception that the function raised.
    """
    compiled = _compile(function, tuple(map(parameter_type, parameters)), bounds_checked)
    signature = compiled.signature
    if not has_outputs and signature.return_type != types.none:
        raise TypingError(
            f"it returns {signature.return_type}; expected it to return nothing and to write "
            "to arrays that outputs= declares or inplace= names"
        )

    @intrinsic
    def call(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
            context.add_linking_libs([compiled.library])
            given = zip(
                cgutils.unpack_tuple(builder, values[0]), arguments, signature.args, strict=True
            )
            passed = [_passed(context, builder, *argument) for argument in given]
            status, result = context.call_internal_no_propagate(
                builder, compiled.fndesc, signature, passed
            )
            outcome = cgutils.alloca_once_value(builder, I64(0))
            with builder.if_else(status.is_error, likely=False) as (failed, succeeded):
                with failed:
                    builder.store(_exception(context, builder, status), outcome)
                with succeeded:
                    compiled.target_context.nrt.decref(builder, signature.return_type, result)
            return builder.load(outcome)

        return types.int64(arguments), generate

    return call


def _compile(function: Any, given: tuple[Any, ...], bounds_checked: bool) -> Any:
    """Compiles a plain or `@njit` function afresh, with its own options but not its own cache."""
    options = {"locals": getattr(function, "locals", {}), **getattr(function, "targetoptions", {})}
    options |= {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    if bounds_checked:
        options["boundscheck"] = True
    twin = numba.jit(**options)(getattr(function, "py_func", function))

    def compile_(arguments: tuple[Any, ...]) -> Any:
        twin.compile(arguments)
        return twin.overloads[arguments]

    compiled = compile_read_only(compile_, given, declared_types(function, given))
    if _writes_read_only(compiled, set()):
        raise UndeclaredWriteError
    return compiled


def declared_types(function: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The types in which `function` takes `given`: those of a declared signature, if it has any."""
    relaxed = tuple(t.copy(readonly=False) if isinstance(t, types.Array) else t for t in given)
    if getattr(function, "_can_compile", True):
        return relaxed
    declared = function.nopython_signatures
    chosen = function.typingctx.resolve_overload(function.py_func, declared, relaxed, {})
    if chosen is None:
        expected = " or ".join(str(signature.args) for signature in declared)
        raise TypingError(f"expected arguments {expected}, got {relaxed}")
    return chosen.args


def compile_read_only(
    compile_: Callable[..., Any], given: tuple[Any, ...], declared: tuple[Any, ...]
) -> Any:
    """Compiles with read-only inputs, which makes an undeclared write a typing error."""
    strict = tuple(
        wanted.copy(readonly=not actual.mutable) if isinstance(wanted, types.Array) else wanted
        for actual, wanted in zip(given, declared, strict=True)
    )
    try:
        return compile_(strict)
    except Exception as error:
        # The last is how Numba's typing of `x += y` trips over a read-only `x`.
        if re.search(
            r"setitem\(readonly|modify readonly|is read-only|attribute 'args'", str(error)
        ):
            raise UndeclaredWriteError from error
    # Code that only reads may refuse them too, such as a helper with declared signatures.
    return compile_(declared)


def _writes_read_only(compiled: Any, seen: set[int]) -> bool:
    """Finds the writes that Numba's typing lets through, such as `x.flat[i] = y`."""
    annotation = compiled.type_annotation
    if id(compiled) in seen or not hasattr(annotation, "calltypes"):
        return False
    seen.add(id(compiled))
    for statement, signature in annotation.calltypes.items():
        kind = getattr(statement, "op", type(statement).__name__)
        if kind in ("inplace_binop", "SetItem", "StaticSetItem") and signature:
            target = getattr(signature.args[0], "array_type", signature.args[0])
            if isinstance(target, types.Array) and not target.mutable:
                return True
        elif kind == "call" and signature:
            callee = annotation.typemap.get(statement.func.name)
            overload = isinstance(callee, types.Dispatcher) and callee.dispatcher.overloads.get(
                signature.args
            )
            if overload and _writes_read_only(overload, seen):
                return True
    return False


def _passed(context: Any, builder: ir.IRBuilder, value: Any, given: Any, wanted: Any) -> ir.Value:
    # Arrays of one dtype and rank are the same structure, whatever their flags.
    return value if isinstance(wanted, types.Array) else context.cast(builder, value, given, wanted)


def _exception(context: Any, builder: ir.IRBuilder, status: Any) -> ir.Value:
    api = context.get_python_api(builder)
    gil = api.gil_ensure()
    context.call_conv.raise_error(builder, api, status)
    kind, error, traceback = parts = [cgutils.alloca_once(builder, POINTER) for _ in range(3)]
    call_named(builder, "PyErr_Fetch", ir.VoidType(), *parts)
    call_named(builder, "PyErr_NormalizeException", ir.VoidType(), *parts)
    api.decref(builder.load(kind))
    api.decref(builder.load(traceback))
    api.gil_release(gil)
    return builder.ptrtoint(builder.load(error), I64)
