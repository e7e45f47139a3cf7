"""What the generated stub of a user's kernel calls: arrays from addresses, and a guarded call."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.errors import TypingError
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from ...base.abi import WORD, Summary
from ..layouts.arguments import GENERATOR, ArgumentType, dtype_named, name_of_dtype
from .aliases import Compiled
from .intrinsics import I64, POINTER, at, call_named

_DRAWING_FUNCTIONS = "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"
_UNWRAPPED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class UndeclaredWriteError(Exception):
    """The function writes to an array that it was to only read."""


@intrinsic(prefer_literal=True)
def array(
    typing_context: Context,
    dtype: types.Type,
    address: types.Type,
    shape: types.Type,
    writable: types.Type,
) -> Any:
    """Returns a C-contiguous array over memory that it does not own."""
    if not isinstance(dtype, types.Literal) or not isinstance(writable, types.Literal):
        return None
    element = numba.from_dtype(dtype_named(dtype.literal_value))
    result = types.Array(element, len(shape), "C", readonly=not writable.literal_value)

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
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
def scalar(typing_context: Context, dtype: types.Type, address: types.Type) -> Any:
    if not isinstance(dtype, types.Literal):
        return None
    result = numba.from_dtype(dtype_named(dtype.literal_value))

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return context.unpack_value(
            builder, result, at(builder, values[1], context.get_data_type(result))
        )

    return result(dtype, types.int64), generate


@intrinsic
def generator(typing_context: Context, handle: types.Type) -> Any:
    """Returns a `numpy.random.Generator` over the `bitgen_t` that `handle`'s second word names."""
    result = parameter_type(GENERATOR)

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        address = builder.load(at(builder, values[0], I64, I64(WORD)))
        made = cgutils.create_struct_proxy(result)(context, builder)
        bits_type = context.data_model_manager[result].get_member_fe_type("bit_generator")
        bits = cgutils.create_struct_proxy(bits_type)(context, builder)
        for word, name in enumerate(("state", *_DRAWING_FUNCTIONS)):
            setattr(bits, name, builder.load(at(builder, address, I64, I64(word * WORD))))
        bits.state_address, bits.bit_generator = bits.state, address
        made.bit_generator = bits._getvalue()
        return made._getvalue()

    return result(types.int64), generate


def parameter_type(parameter: Any) -> types.Type:
    if parameter is GENERATOR:
        return numba.typeof(np.random.default_rng(0))
    if not isinstance(parameter, tuple):
        return numba.typeof(parameter)
    if not isinstance(parameter, ArgumentType):
        return types.BaseTuple.from_types(list(map(parameter_type, parameter)), type(parameter))
    element = numba.from_dtype(dtype_named(parameter.dtype))
    if parameter.is_scalar:
        return element
    return types.Array(element, parameter.rank, "C", readonly=not parameter.written)


@intrinsic
def _lend(typing_context: Context, array: Any) -> Any:
    """Returns an array's release function, and a new reference to its owner or else 0."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        context.nrt.incref(builder, array, values[0])
        owner = context.make_array(array)(context, builder, values[0]).meminfo
        type_ = ir.FunctionType(ir.VoidType(), [POINTER])
        release = cgutils.get_or_insert_function(builder.module, type_, "NRT_MemInfo_release")
        pair = [builder.ptrtoint(pointer, I64) for pointer in (release, owner)]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(types.int64, 2)(array), generate


@numba.njit(**_UNWRAPPED)
def hand_over(array: Any, summary: Any, index: int) -> None:
    """Records a returned array in column `index` of `summary`, and keeps it alive.

    An array that is strided, or a view of the engine's memory, is copied first.
    """
    release, owner = _lend(array) if array.flags.c_contiguous else (0, 0)
    address = array.ctypes.data
    if not owner:
        copy = array.copy()
        (release, owner), address = _lend(copy), copy.ctypes.data
    summary[Summary.RELEASE.value, index], summary[Summary.OWNER.value, index] = release, owner
    summary[Summary.SOURCE.value, index], summary[Summary.SIZE.value, index] = address, array.nbytes


def described(type_: types.Type) -> Any:
    """Describes a Numba return type: None, a list for a tuple, or a dict for an array or scalar."""
    type_ = types.unliteral(type_)
    if isinstance(type_, types.BaseTuple):
        return list(map(described, type_))
    if type_ == types.none:
        return None
    element = type_.dtype if isinstance(type_, types.Array) else type_
    dates = types.NPDatetime, types.NPTimedelta
    if not isinstance(element, (types.Number, types.Boolean, types.Record, *dates)):
        raise TypingError(f"it returns {type_}; expected arrays, numbers or tuples of those")
    is_array = element is not type_
    return {
        "dtype": name_of_dtype(as_dtype(element)),
        "rank": is_array and type_.ndim,
        "is_allocated": is_array,
    }


def guarded(compiled: CompileResult, deliver: Any, extras: Sequence[ArgumentType]) -> Compiled:
    """Returns an intrinsic that calls `compiled` with a tuple of arguments, and catches errors.

    If there is a `deliver`, it then gets the result and a second tuple, of `extras`. The intrinsic
    gives 0, or a new reference to the exception that was raised.
    """
    signature = compiled.signature
    if deliver is not None:
        given = (signature.return_type, *map(parameter_type, extras))
        deliver = _compile_for(numba.njit(deliver, **_UNWRAPPED), given)

    @intrinsic
    def call(typing_context: Context, arguments: types.Type, others: types.Type) -> Any:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            outcome = cgutils.alloca_once_value(builder, I64(0))

            @contextlib.contextmanager
            def calling(callee: CompileResult, passed: Sequence[ir.Value]) -> Iterator[ir.Value]:
                """Emits a call. Code emitted in the `with` block runs only if it does not raise."""
                context.add_linking_libs([callee.library])
                status, result = context.call_internal_no_propagate(
                    builder, callee.fndesc, callee.signature, passed
                )
                with builder.if_else(status.is_error, likely=False) as (failed, succeeded):
                    with failed:
                        builder.store(_exception(context, builder, status), outcome)
                    with succeeded:
                        yield result

            first, second = (cgutils.unpack_tuple(builder, value) for value in values)
            given = zip(first, arguments, signature.args, strict=True)
            with calling(compiled, [_passed(context, builder, *item) for item in given]) as result:
                if deliver is not None:
                    with calling(deliver, [result, *second]):
                        pass
                compiled.target_context.nrt.decref(builder, signature.return_type, result)
            return builder.load(outcome)

        return types.int64(arguments, others), generate

    return call


# A trace may need the return type just before lowering needs the code.
@functools.lru_cache(16)
def compiled_for(
    function: Any, digest: str, parameters: tuple[Any, ...], checked: bool
) -> CompileResult:
    """Compiles a user's function for `parameters`, with bounds checks if `checked`.

    `digest` is in the cache key because Numba freezes the globals that the function reads.
    """
    return _compile(function, tuple(map(parameter_type, parameters)), checked)


def _compile_for(dispatcher: Any, arguments: tuple[Any, ...], result: Any = None) -> CompileResult:
    dispatcher.compile(arguments if result is None else result(*arguments))
    return dispatcher.overloads[arguments]


def _compile(function: Any, given: tuple[Any, ...], bounds_checked: bool) -> CompileResult:
    """Compiles a plain or `@njit` function afresh, with its own options but not its own cache."""
    options = {"locals": getattr(function, "locals", {}), **getattr(function, "targetoptions", {})}
    options |= {"nopython": True, **_UNWRAPPED}
    if bounds_checked:
        options["boundscheck"] = True
    twin = numba.jit(**options)(getattr(function, "py_func", function))
    declared, result = declared_types(function, given)
    compile_ = functools.partial(_compile_for, twin, result=result)
    compiled = compile_read_only(compile_, given, declared)
    if _writes_read_only(compiled, set()):
        raise UndeclaredWriteError
    return compiled


def _writable(type_: types.Type) -> types.Type:
    if isinstance(type_, types.BaseTuple):
        kind = getattr(type_, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_writable, type_)), kind)
    return type_.copy(readonly=False) if isinstance(type_, types.Array) else type_


def _as_given(declared: types.Type, given: types.Type) -> types.Type:
    """Returns the type `declared`, with each array read-only where it is so in `given`."""
    if isinstance(declared, types.BaseTuple):
        kind = getattr(declared, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_as_given, declared, given)), kind)
    is_array = isinstance(declared, types.Array)
    return declared.copy(readonly=not given.mutable) if is_array else declared


def declared_types(function: Any, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """Returns the types in which `function` takes `given`, and its declared return type or None."""
    relaxed = tuple(map(_writable, given))
    if getattr(function, "_can_compile", True):
        return relaxed, None
    declared = function.nopython_signatures
    chosen = function.typingctx.resolve_overload(function.py_func, declared, relaxed, {})
    if chosen is None:
        expected = " or ".join(str(signature.args) for signature in declared)
        raise TypingError(f"expected arguments {expected}, got {relaxed}")
    # A returned array may be a view of a read-only argument, whatever is declared.
    is_number = isinstance(chosen.return_type, types.Number)
    return chosen.args, chosen.return_type if is_number else None


def compile_read_only(
    compile_: Callable[..., Any], given: tuple[Any, ...], declared: tuple[Any, ...]
) -> Any:
    """Compiles with read-only inputs, which makes an undeclared write a typing error."""
    strict = tuple(map(_as_given, declared, given))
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


def _writes_read_only(compiled: CompileResult, seen: set[int]) -> bool:
    """Returns whether compiled code writes to a read-only array, as `x.flat[i] = y` can."""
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


def _passed(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    given: types.Type,
    wanted: types.Type,
) -> ir.Value:
    # Arrays of one dtype and rank are the same structure, whatever their flags.
    if isinstance(wanted, types.Array) or _writable(given) == _writable(wanted):
        return value
    return context.cast(builder, value, given, wanted)


def _exception(context: BaseContext, builder: ir.IRBuilder, status: Any) -> ir.Value:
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
