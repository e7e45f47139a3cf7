"""How the derivative of an op is declared and found, and the arithmetic that rules share.

An op has a `tangent` rule, which is linear in the tangents and is written in NumPy. Reverse mode
transposes what that rule computes, so only the `linear` ops need a rule for it. An op may have an
`expansion` into others instead.

The cotangent of a complex number holds those of its two parts, so a transpose is an adjoint.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base.dtypes import is_narrow_float
from ...errors import UnsupportedError
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import behind_views
from ..contents import known_contents
from ..ir import Node, Value, constant
from ..numpy_api.dispatch import Array, as_array, new_array
from ..ops.derivatives import Mark
from ..ops.linalg import LapackCall
from ..ops.selection import NonZero
from ..ops.sequential import Sample
from ..ops.ufuncs import UfuncCall
from ..ops.user import Collect, UserCall
from ..shapes import broadcast_shapes, with_rank
from ..symbolic import Int, Shape, Sym
from ..tracing.promotion import cast, from_parts, parts_of
from ..tracing.recorder import graph, recorder
from .bodies import NodeCopier

_Rule = Callable[..., Any]
#: The modules whose ufuncs are known by their names.
_LIBRARIES = (
    "numpy",
    "numpy.fft._pocketfft_umath",
    "numpy.linalg._umath_linalg",
    "scipy.special._ufuncs",
)

TANGENTS: dict[object, _Rule] = {}
#: By key and position: an operand's term in the tangent, for an op whose tangent is their sum.
TERMS: dict[tuple[object, int], _Rule] = {}
TRANSPOSES: dict[tuple[object, int], _Rule] = {}
EXPANSIONS: dict[object, _Rule] = {}
#: The functions that are constant between their jumps.
STEPS = {"ceil", "floor", "floor_divide", "rint", "sign", "spacing", "trunc"}


class OpCall(NamedTuple):
    """A node as a derivative rule sees it: its op, with operands and results as traced arrays."""

    op: Any
    inputs: list[Array]
    outputs: list[Array]
    #: Whether elements are chosen from its result, so that those which are dropped may be NaN.
    is_masked: bool = False

    @staticmethod
    def of(node: Node, is_masked: bool = False) -> OpCall:
        return OpCall(node.op, arrays(node.inputs), arrays(node.outputs), is_masked)

    @property
    def output(self) -> Array:
        return self.outputs[0]

    def again(self, replaced: dict[int, Array]) -> Array:
        """Applies the op again with the `replaced` operands, and returns its first result."""
        operands = [x.value for x in self.inputs]
        for position, x in replaced.items():
            operands[position] = shaped_like(x.value, operands[position])
        return new_array(graph().add_node(self.op, *operands).outputs[0])


def tangent(*keys: object) -> Callable[[_Rule], _Rule]:
    """Registers `rule(call, *tangents)`, which returns the results' tangents. None is zeros."""
    return lambda rule: TANGENTS.update(dict.fromkeys(keys, rule)) or rule


def linear(*keys: object, operand: int = 0) -> Callable[[_Rule], _Rule]:
    """Declares that an op is linear in an operand, and that `rule(call, cotangent)` transposes it.

    What the rule gives may still have to be summed to the operand's shape.
    """

    def declare(rule: _Rule) -> _Rule:
        for key in keys:
            TERMS[key, operand] = lambda call, x: call.again({operand: x})
            TRANSPOSES[key, operand] = rule
        return rule

    return declare


def expansion(*keys: object) -> Callable[[_Rule], _Rule]:
    """Registers `rule(call, *operands)`, which computes the results by ops that have rules."""
    return lambda rule: EXPANSIONS.update(dict.fromkeys(keys, rule)) or rule


def key_of(node: Node) -> object:
    """Returns the key of a node's rules: the name of its function, or its op's class."""
    match op := node.op:
        case UfuncCall(loops=[(ufunc, _), *_]):
            name = ufunc.__name__
            if not any(getattr(sys.modules.get(x), name, None) is ufunc for x in _LIBRARIES):
                return ufunc
            is_apart = node.inputs[0].dtype.kind == "c" and f"complex {name}" in EXPANSIONS
            return f"complex {name}" if is_apart else name
        case LapackCall():
            return op.routine[1:]
        case ops.Scatter(function=str()) if op.function != "add":
            return "scatter by a function"
        case Mark(rule=str()):
            return op.rule
        case ops.Elementwise() | ops.Reduce() | ops.Accumulate() | Sample():
            return op.name
    return type(op)


def selects_by_mask(node: Node) -> bool:
    """Whether `node` gathers or scatters at the positions where a mask is true."""
    is_indexed = isinstance(node.op, ops.Gather | ops.Scatter)
    return is_indexed and isinstance(behind_views(node.inputs[1]).op, NonZero)


def not_differentiable(node: Node, what: str, remedy: str = "") -> UnsupportedError:
    """Returns the error for a derivative through `node`. `what` says what that is, and why not."""
    constant = "pass its inputs through tl.stop_gradient to treat it as a constant"
    remedies = f"{remedy}, or {constant}" if remedy else constant
    return UnsupportedError(f"{node.location}: cannot differentiate {what}; {remedies}")


def no_rule(node: Node) -> UnsupportedError:
    """Returns the error for a derivative through `node`, whose op has no rule."""
    if isinstance(node.op, UserCall | Collect):
        remedy = "declare it with tl.kernel or tl.host_task and give it vjp="
        return not_differentiable(node, "this call, which has no derivative rule", remedy)
    return not_differentiable(node, f"{node.op.name}, which has no derivative rule")


def tangents_by_rule(node: Node, *tangents: Array) -> list[Value | None]:
    found = values(TANGENTS[key_of(node)](OpCall.of(node), *tangents))
    return [x and shaped_like(x, result) for x, result in zip(found, node.outputs, strict=False)]


def expanded(node: Node, *operands: Array) -> list[Value]:
    """Returns the results of `node` by its expansion. An operand of None is the node's own."""
    call = OpCall.of(node)
    given = (own if x is None else x for x, own in zip(operands, call.inputs, strict=True))
    found = values(EXPANSIONS[key_of(node)](call, *given))
    return [fitted(x, result.shape) for x, result in zip(found, node.outputs, strict=True)]


def by_users_rule(node: Node, wanted: Sequence[int], seeds: Sequence[Value | None]) -> list[Value]:
    """Returns the cotangents that a user's `vjp=` gives for the operands `wanted`."""
    op = node.op
    assert isinstance(op, Mark) and callable(op.rule)
    given = [seed or zeros(x) for seed, x in zip(seeds, node.outputs, strict=True)]
    with recorder().setting(depth=0):
        found = op.rule(given, node.outputs, node.inputs[: op.sources])
    if lacking := [position for position in wanted if found[position] is None]:
        what = f"this call in its array or number {lacking[0]}, for which vjp= gives None"
        raise not_differentiable(node, what, "return a cotangent for it")
    return values([found[position] for position in wanted])


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or is_narrow_float(dtype)


def arrays(values: Sequence[Value | None]) -> list[Array]:
    return [value and new_array(value) for value in values]


def values(result: object) -> list[Any]:
    """Converts what a rule has returned to a list with a `Value` or None for each result."""
    items = result if isinstance(result, tuple | list) else [result]
    return [x if x is None or isinstance(x, Value) else as_array(x).value for x in items]


@functools.cache
def _zero(dtype: np.dtype) -> Value:
    return constant(0, dtype)


def zeros(like: Value) -> Value:
    return build.expand(graph(), _zero(like.dtype), like.shape)


def or_zeros(array: Array, like: Array) -> Array:
    return new_array(zeros(like.value)) if array is None else array


def plus(a: Value | None, b: Value) -> Value:
    return b if a is None else (new_array(a) + new_array(b)).value


def scatter_add(total: Value, axis: int, indices: Value, rows: Value) -> Value:
    if total.dtype.kind == "c":
        return from_parts(scatter_add(parts_of(total), axis, indices, parts_of(rows)))
    return graph().add(ops.Scatter(axis, "add"), total, indices, unexpanded(rows))


def times(x: Array, factor: Any) -> Array:
    """Multiplies a tangent or a cotangent by `factor`, where zero times anything is zero.

    So an element that no result depends on adds nothing, even if its slope is infinite or NaN.
    """
    if isinstance(factor, int | float | complex):
        if not factor or factor == 1:
            return x if factor else np.zeros_like(x)
        factor = as_array(x.dtype.type(factor))
    # A broadcast comes last, so that the cotangent of a sum stays one number for as long as it can.
    a, b = unexpanded(x.value), factor.value
    if "c" in (a.dtype.kind, b.dtype.kind):
        product = (left := new_array(a)) * factor
        # A second derivative needs the slope of a product that is zero, so only a NaN is replaced.
        is_absorbed = np.isnan(product) & ((left == 0) | (factor == 0))
        value = as_array(np.where(is_absorbed, 0, product)).value
    else:
        dtype = np.promote_types(a.dtype, b.dtype)
        op = ops.Elementwise("multiply", absorbs=not (_is_plain(a) or _is_plain(b)))
        value = graph().add(op, cast(a, dtype), cast(b, dtype))
    return new_array(
        build.expand(graph(), value, broadcast_shapes(graph().require, x.value.shape, b.shape))
    )


def unexpanded(value: Value) -> Value:
    while isinstance(value.op, ops.Expand):
        [value] = value.operands
    return value


def _is_plain(value: Value) -> bool:
    """Whether all elements of `value` are one constant, which is finite and not zero."""
    value = behind_views(value)
    known = known_contents(graph(), value) if value.size == 1 else None
    return known is not None and type(x := known.item()) is float and 0 < abs(x) < math.inf


def fitted(value: Value, shape: Shape) -> Value:
    """Returns `value` with the symbolic `shape`, which must equal its own in every run."""
    if value.shape == shape:
        return value
    if value.op == build.region(value.shape, {}):
        return fitted(value.operands[0], shape)
    return graph().add(build.region(shape, {}), value)


def shaped_like(value: Value, like: Value) -> Value:
    """Broadcasts and casts a tangent to the exact type of `like`."""
    value, shape = cast(value, like.dtype), with_rank(value.shape, like.rank)
    if shape == like.shape:
        return reshaped(value, shape)
    return build.expand(graph(), value, like.shape)


def reshaped(value: Value, shape: Shape) -> Value:
    source = value.operands[0] if type(value.op) is ops.Reshape else value
    return value if value.shape == shape else build.reshape(graph(), source, shape)


def summed_to(value: Value, shape: Shape) -> Value:
    """Sums `value` down to `shape`: the transpose of a broadcast."""
    wanted, axes = with_rank(shape, value.rank), []
    for axis, (size, least) in enumerate(zip(value.shape, wanted, strict=True)):
        if (is_same := _is_same(size, least)) == 0:
            axes.append(axis)
        elif is_same != 1:
            before, after = value.shape[:axis], value.shape[axis + 1 :]
            split = reshaped(value, (*before, sym.select(is_same, 1, size), least, *after))
            value = new_array(split).sum(axis).value
    if axes:
        value = new_array(value).sum(tuple(axes), keepdims=True).value
    return reshaped(fitted(value, wanted), shape)


def _is_same(size: Int, least: Int) -> Int:
    """Returns the condition that `least` broadcasts to `size` without repeats. May add a guard."""
    if size in (1, least) or isinstance(least, int):
        return int(size == least or least != 1)
    shapes, reason = (
        graph().shapes,
        f"{graph().location}: the gradient depends on which axes broadcast",
    )
    if not sym.is_data_dependent(is_same := sym.equal(size, least)):
        return shapes.guard(is_same, reason * (not shapes.example(is_same)))
    # `a[:i]` and `b[:i]` have one size in every trip if `a` and `b` have.
    parts: dict[Sym, None] = {}
    for part in sym.in_dependency_order(is_same, parts):
        parts[part] = None
    first: dict[int, Sym] = {}
    alike: dict[Sym, Sym] = {
        x: first.setdefault(shapes.example(x), x) for x in parts if type(x) is sym.Symbol
    }
    if (renamed := NodeCopier(numbers=alike).number)(size) != renamed(least):
        return is_same
    return shapes.guard(sym.every(*(sym.equal(*pair) for pair in alike.items())))
