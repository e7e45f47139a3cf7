"""Ufuncs on traced arrays: by the engine's own fused loops, or else by the ufunc's C loop."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError, also
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..ir import Value, constant
from ..ops import FUNCTIONS
from ..ops.ufuncs import InnerLoop, UfuncCall
from ..shapes import TensorType, broadcast_shapes
from ..symbolic import Int
from ..tracing.operands import as_tensor, as_written
from ..tracing.promotion import (
    HugeInteger,
    cast,
    converted,
    from_parts,
    is_arithmetic,
    parts_of,
    require_true,
    result_dtype,
    weak_type,
)
from ..tracing.recorder import graph, recorder, refusal, require_native
from ..tracing.storage import Order
from ..tracing.tensor import Tensor
from . import vectorized
from .arguments import ArrayLike, Casting, DTypeLike
from .dispatch import TRACED, Array, finished, new_result, write_out

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
#: What NumPy's arithmetic means on booleans.
ON_BOOLEANS = {
    "add": "logical_or",
    "multiply": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_xor": "not_equal",
    "invert": "logical_not",
}


def apply(function: str, *operands: Value | float) -> Value:
    return build.apply(graph(), function, *operands)


def select(condition: Value, a: Value, b: Value) -> Value:
    if a.dtype.kind != "c":
        return apply("where", condition, a, b)
    widened = build.reshape(graph(), condition, (*condition.shape, 1))
    return from_parts(apply("where", widened, parts_of(a), parts_of(b)))


def promoted(*items: object) -> list[Value]:
    tensors = list(map(as_tensor, items))
    dtype = result_dtype(tensors)
    return [converted(tensor, dtype) for tensor in tensors]


def as_floats(item: object) -> Value:
    tensor = as_tensor(item)
    return converted(tensor, tensor.dtype if tensor.dtype.kind in "fcV" else np.float64)


def _compare(function: str, a: Value, b: Value) -> Value:
    if a.dtype == b.dtype:
        return apply(function, a, b)
    if np.uint64 not in (a.dtype, b.dtype) or "f" in (a.dtype.kind, b.dtype.kind):
        wide = np.result_type(a.dtype, b.dtype)
        return apply(function, *(build.cast(graph(), x, wide) for x in (a, b)))
    # No dtype holds both, but a negative number is below every unsigned one.
    unsigned = apply(function, *(build.cast(graph(), x, np.uint64) for x in (a, b)))
    signed, order = (a, (-1, 0)) if b.dtype == np.uint64 else (b, (0, -1))
    return apply("where", apply("less", signed, 0), getattr(np, function)(*order), unsigned)


def _logical(function: str) -> Callable[..., Value]:
    return lambda *values: apply(function, *(build.cast(graph(), x, bool) for x in values))


def _rounding(function: str) -> Callable[[Value], Value]:
    return lambda x: apply(function, x) if x.dtype.kind == "f" else x


def _ignoring_nan(function: str) -> Callable[[Value, Value], Value]:
    def choose(a: Value, b: Value) -> Value:
        unless_a = apply("where", apply("isnan", b), a, apply(function, a, b))
        return apply("where", apply("isnan", a), b, unless_a)

    return choose


def _logaddexp(a: Value, b: Value) -> Value:
    gap = apply("negative", apply("absolute", apply("subtract", a, b)))
    # Equal infinities have no difference.
    rise = apply("where", apply("equal", a, b), np.log(2), apply("log1p", apply("exp", gap)))
    total = apply("add", apply("maximum", a, b), rise)
    return recorder().differentiated_as([a, b], [total], "logaddexp")[0]


def _power(x: Value, y: Value) -> Value:
    """Returns `x ** y`. As in NumPy, an array to the power 0.5 or -1 is a root or a reciprocal."""
    if x.rank and x.dtype.kind == "f" and y.data is not None and not y.rank:
        if y.data == 0.5:
            return apply("sqrt", x)
        if y.data == -1:
            return apply("divide", 1, x)
    if y.dtype.kind == "i" and (y.data is None or (y.data < 0).any()):
        is_negative = build.reduce(graph(), "maximum", apply("less", y, 0), None, keep=False)
        problem = "an integer has a negative exponent"
        require_true(apply("logical_not", is_negative), problem, also(InputError, ValueError))
    return apply("power", x, y)


def _plain(name: str) -> Callable[..., Value]:
    return lambda *xs: apply(ON_BOOLEANS.get(name, name) if xs[0].dtype == bool else name, *xs)


#: The ufuncs that the engine's own loops compute for real dtypes, by NumPy's names.
FUSED: dict[str, Callable[..., Value]] = {
    **{name: _plain(name) for name in FUNCTIONS if isinstance(getattr(np, name, 0), np.ufunc)},
    **{name: functools.partial(_compare, name) for name in _COMPARISONS & FUNCTIONS.keys()},
    **{name: _logical(name) for name in ("logical_and", "logical_or", "logical_not")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: apply("multiply", x, np.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: apply("multiply", x, 180 / np.pi)),
    "greater": lambda a, b: _compare("less", b, a),
    "greater_equal": lambda a, b: _compare("less_equal", b, a),
    "logical_xor": _logical("not_equal"),
    "fabs": lambda x: apply("absolute", x),
    "square": lambda x: apply("multiply", x, x),
    "reciprocal": lambda x: apply("divide" if x.dtype.kind == "f" else "truncate_divide", 1, x),
    "isfinite": lambda x: apply(
        "logical_not", apply("logical_or", apply("isnan", x), apply("isinf", x))
    ),
    "signbit": lambda x: apply("less", apply("copysign", 1, x), 0),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "logaddexp": _logaddexp,
    "power": _power,
}
_BY_UFUNC = {getattr(np, name): function for name, function in FUSED.items()}
#: The ufuncs of `scipy.special` that the engine's own loops compute.
_SPECIAL = {"erf": "erf", "expit": "sigmoid"}


def _fused(ufunc: np.ufunc, dtypes: Sequence[np.dtype]) -> Callable[..., Value] | None:
    if any(dtype.kind == "c" or not is_arithmetic(dtype) for dtype in dtypes):
        return None
    name = ufunc.__name__
    if name in _SPECIAL and ufunc is getattr(sys.modules.get("scipy.special"), name, None):
        return functools.partial(apply, _SPECIAL[name])
    return _BY_UFUNC.get(ufunc)


def resolve(
    ufunc: np.ufunc,
    tensors: Sequence[Tensor],
    dtype: DTypeLike = None,
    casting: Casting = "same_kind",
) -> tuple[np.dtype, ...]:
    """Returns the dtypes of the operands and results in the loop that NumPy would choose."""
    weak = not all(tensor.is_number for tensor in tensors) and not ufunc.signature
    kinds = [weak_type(tensor) if weak else tensor.dtype for tensor in tensors]
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    try:
        blanks = [None] * ufunc.nout
        return ufunc.resolve_dtypes((*kinds, *blanks), signature=signature, casting=casting)
    except TypeError:
        given = " and ".join(str(tensor.dtype) for tensor in tensors)
        raise refusal(f"NumPy does not define {ufunc.__name__} on {given}") from None


def _operand(ufunc: np.ufunc, tensor: Tensor, dtype: np.dtype) -> Value:
    is_comparison = ufunc.__name__ in _COMPARISONS and ufunc in _BY_UFUNC
    if not (is_comparison and tensor.is_number and dtype.kind in "iu"):
        return converted(tensor, dtype)
    # Integers compare by value, even where one does not fit the other's dtype.
    if isinstance(tensor, HugeInteger) and tensor.dtype.kind == "f":
        return constant(np.inf if tensor.exact > 0 else -np.inf)
    return converted(tensor, dtype) if tensor.dtype == bool else tensor.value


def call_ufunc(
    ufunc: np.ufunc,
    /,
    *args: Any,
    out: Any = None,
    where: ArrayLike = True,
    dtype: DTypeLike = None,
    casting: Casting = "same_kind",
    subok: bool = True,
    **others: Any,
) -> Array:
    operands, outs = list(map(as_tensor, args[: ufunc.nin])), args[ufunc.nin :] or out
    outs = outs if isinstance(outs, tuple) else (outs,)
    targets = [None if x is None or x is ... else as_written(x) for x in outs]
    targets += [None] * (ufunc.nout - len(targets))
    arrays = [tensor for tensor in operands if not tensor.is_number]

    def compute() -> list[Array]:
        require_native(not others, f"with {', '.join(others)}=")
        if len(operands) != ufunc.nin:
            raise refusal(f"{ufunc.__name__} takes {ufunc.nin} operands, got {len(operands)}")
        dtypes = resolve(ufunc, operands, dtype, casting)
        values = [_operand(ufunc, *pair) for pair in zip(operands, dtypes, strict=False)]
        if function := _fused(ufunc, dtypes):
            return [new_result(function(*values))]
        if fused := vectorized.inlined(graph(), ufunc, values, dtypes):
            return [new_result(fused)]
        given, types = [None if t is None else t.value.shape for t in targets], dtypes[ufunc.nin :]
        # A generalised ufunc may read its results, or fill only some of them.
        seeds = [converted(t, d) for t, d in zip(targets, types, strict=True) if t is not None]
        seeds = seeds if ufunc.signature and len(seeds) == ufunc.nout else []
        return list(map(new_result, call_loop(ufunc, values, types, given, seeds=seeds)))

    with recorder().call(ufunc.__name__, [tensor.value for tensor in arrays]):
        is_inner = recorder().depth > 1
        results = compute() if is_inner else finished(compute, arrays, Order.LIKE)
        for position, (target, result) in enumerate(zip(targets, results, strict=True)):
            value = result.value
            if where is not True:
                before = constant(0, value.dtype) if target is None else target.value
                mask, new = converted(as_tensor(where), bool), cast(value, before.dtype)
                value = select(mask, new, before)
                results[position] = new_result(value)
            if target is not None:
                write_out(target, value, casting)
                results[position] = target
    return results[0] if ufunc.nout == 1 else tuple(results)


TRACED[np.ufunc] = call_ufunc


def call_loop(
    ufunc: np.ufunc,
    operands: Sequence[Value],
    dtypes: Sequence[np.dtype],
    shapes: Sequence[sym.Shape | None] = (),
    sizes: Mapping[str, Int] = {},
    seeds: Sequence[Value] = (),
    **options: Any,
) -> Sequence[Value]:
    """Adds a call of a ufunc's C loop, whose results have `dtypes`.

    Core sizes that no operand has come from the `shapes` of results, or by name from `sizes`.
    """
    wanted = (*(value.dtype for value in operands), *dtypes)
    loop = InnerLoop.find(ufunc, wanted)
    require_native(bool(loop), f"for {' and '.join(str(value.dtype) for value in operands)}")
    assert loop is not None
    require_native("?" not in (ufunc.signature or ""), "with optional core axes")
    groups = re.findall(r"\(([^)]*)\)", ufunc.signature or "()" * len(wanted))
    cores = [re.findall(r"\w+", group) for group in groups]
    known: dict[str, Int] = {n: int(n) for core in cores for n in core if n.isdigit()} | {**sizes}
    for core, shape in zip(cores, [*(value.shape for value in operands), *shapes], strict=False):
        if shape is not None:
            graph().require(int(len(shape) >= len(core)), f"expected at least {len(core)} axes")
            for name, size in zip(core, shape[len(shape) - len(core) :], strict=True):
                first = known.setdefault(name, size)
                graph().require(sym.equal(first, size), "core sizes {} and {} differ", first, size)
    names = list(dict.fromkeys(name for core in cores for name in core))
    require_native(known.keys() >= set(names), "without out=")
    outer = (x.shape[: x.rank - len(core)] for x, core in zip(operands, cores, strict=False))
    batch = broadcast_shapes(graph().require, *outer)
    types = tuple(
        TensorType(np.dtype(dtype), (*batch, *(known[name] for name in core)))
        for dtype, core in zip(dtypes, cores[len(operands) :], strict=True)
    )
    core_sizes = tuple(known[name] for name in names)
    op = UfuncCall((loop,), types, tuple(map(len, cores)), core_sizes, **options)
    starts = (build.expand(graph(), x, type_.shape) for x, type_ in zip(seeds, types, strict=False))
    return graph().add_node(op, *operands, *starts).outputs


def part_of(tensor: Tensor, index: int) -> Array:
    """Returns a view of the real (`index` 0) or the imaginary (1) parts of a complex tensor."""
    pairs = tensor.derive(ops.Bitcast(np.finfo(tensor.dtype).dtype))
    column = pairs.derive(build.region(pairs.value.shape, {tensor.ndim: (index, 1, 1)}))
    part = column.derive(ops.Reshape(tensor.value.shape))
    return Tensor.of(part.value, is_number=tensor.is_number) if tensor.is_scalar else part
