"""Turns a function of Numba's `@vectorize` into elementwise ops, so that it fuses.

It reads the LLVM code that Numba made, which settles every question of types. Both sides of a
branch are computed, and one is selected. A function that loops, raises, reads memory or calls
anything but mathematics is left to its C loop.
"""

from __future__ import annotations

import functools
import graphlib
import re
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import ops
from ..builders import build
from ..ir import Graph, Value, constant
from ..shapes import broadcast_shapes

if TYPE_CHECKING:
    from llvmlite.binding import ValueRef

#: By the identity of its ufunc, each `DUFunc` that a trace has called.
OWNERS = weakref.WeakValueDictionary[int, Any]()

_DTYPES = {"float": "f4", "double": "f8", "i1": "?", **{f"i{8 * n}": f"i{n}" for n in (1, 2, 4, 8)}}
#: Instructions and library functions, by LLVM's names.
_FUNCTIONS = {
    "fadd": "add",
    "fsub": "subtract",
    "fmul": "multiply",
    "fdiv": "divide",
    "fneg": "negative",
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "sdiv": "truncate_divide",
    "srem": "fmod",
    "shl": "left_shift",
    "ashr": "right_shift",
    "smax": "maximum",
    "smin": "minimum",
    "frem": "fmod",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "select": "where",
    "fabs": "absolute",
    "pow": "power",
    "atan": "arctan",
    "atan2": "arctan2",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "sinh", "cosh", "tanh")},
    **{name: name for name in ("sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot")},
}
_ON_BOOLEANS = {"and": "logical_and", "or": "logical_or", "xor": "not_equal", "select": "where"}
#: The outcomes for which each relation holds.
_RELATIONS = {
    "eq": "=",
    "ne": "<>",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "rd": "<=>",
    "no": "",
}


class _NotElementwiseError(Exception):
    pass


def inlined(
    graph: Graph, ufunc: np.ufunc, operands: Sequence[Value], dtypes: Sequence[np.dtype]
) -> Value | None:
    """Adds a `@vectorize` function as elementwise ops, or returns None if it is not made of them.

    `dtypes` are those of the loop's operands and result.
    """
    owner = OWNERS.get(id(ufunc))
    if owner is None or any(dtype.kind not in "biuf" for dtype in dtypes):
        return None
    for compiled in owner._dispatcher.overloads.values():
        types = *compiled.signature.args, compiled.signature.return_type
        if list(map(str, types)) == [dtype.name for dtype in dtypes]:
            module = compiled.library._get_module_for_linking()
            try:
                result = _Reader(graph).read(
                    module.get_function(compiled.fndesc.llvm_func_name), operands
                )
            except (_NotElementwiseError, graphlib.CycleError):
                return None
            shape = broadcast_shapes(graph.require, *(x.shape for x in operands))
            return build.expand(graph, build.cast(graph, result, dtypes[-1]), shape)
    return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotElementwiseError


def _dtype_of(item: ValueRef) -> np.dtype:
    _require(str(item.type) in _DTYPES)
    return np.dtype(_DTYPES[str(item.type)])


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[ValueRef, Value] = {}
        self._apply: Callable[..., Value] = functools.partial(build.apply, graph)
        #: For each block, the condition under which each other block jumps to it.
        self._entries: dict[ValueRef, dict[ValueRef, Value]] = {}

    def read(self, function: ValueRef, operands: Sequence[Value]) -> Value:
        """Adds the nodes for an LLVM function, and returns its result.

        In Numba's convention, it stores that through its first argument, and returns 0.
        """
        target, _, *parameters = function.arguments
        for parameter, operand in zip(parameters, operands, strict=True):
            self._values[parameter] = build.cast(self._graph, operand, _dtype_of(parameter))
        blocks, order, result = (
            {b: b for b in function.blocks},
            graphlib.TopologicalSorter["ValueRef"](),
            None,
        )
        for block in blocks:
            order.add(block)
            for successor in filter(blocks.__contains__, [*block.instructions][-1].operands):
                order.add(successor, block)
        for block in map(blocks.__getitem__, order.static_order()):
            is_reached = self._any([*self._entries.get(block, {block: constant(True)}).values()])
            for step in block.instructions:
                given = list(step.operands)
                if step.opcode == "br":
                    self._jump(block, is_reached, given)
                elif step.opcode == "ret":
                    _require(str(given[0]) == "i32 0")
                elif step.opcode == "store":
                    _require(given[1] == target)
                    new = self._value(given[0])
                    result = self._apply("where", is_reached, new, result) if result else new
                else:
                    self._values[step] = self._compute(block, step, given)
        assert result is not None
        return result

    def _any(self, conditions: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self._apply, "logical_or"), conditions)

    def _jump(self, block: ValueRef, is_reached: Value, given: Sequence[ValueRef]) -> None:
        taken = {given[0]: is_reached}
        if len(given) > 1:
            holds = self._value(given[0])
            sides = zip(given[1:], (self._apply("logical_not", holds), holds), strict=True)
            taken = {to: self._apply("logical_and", is_reached, side) for to, side in sides}
            _require(len(taken) == 2)
        for to, condition in taken.items():
            self._entries.setdefault(to, {})[block] = condition

    def _value(self, item: ValueRef) -> Value:
        if item in self._values:
            return self._values[item]
        _require(item.value_kind.name in ("constant_int", "constant_fp"))
        number = item.get_constant_value()
        return constant(
            np.array(number, np.uint64 if type(number) is int else float).astype(_dtype_of(item))
        )

    def _compute(self, block: ValueRef, step: ValueRef, given: list[ValueRef]) -> Value:
        graph, name, dtype = self._graph, step.opcode, _dtype_of(step)
        if name == "call":
            *given, callee = given
            _require(callee.value_kind.name == "function")
            name = re.sub(r"^llvm\.|\.\w\d+$|(?<!^er)f$", "", callee.name)
        xs = list(map(self._value, given))
        if name == "phi":
            result = xs[0]
            for source, x in zip([*step.incoming_blocks][1:], xs[1:], strict=True):
                result = self._apply("where", self._entries[block][source], x, result)
            return result
        if name in ("fcmp", "icmp"):
            [predicate] = re.findall(r"cmp (?:\w+ )*?([osu]?(?:eq|ne|[lg][te]|rd|no)) ", str(step))
            return self._compare(predicate, *xs)
        if name == "freeze":
            return xs[0]
        if name in ("zext", "uitofp"):
            return build.cast(graph, self._unsigned(xs[0]), dtype)
        if name in ("fpext", "fptrunc", "fptosi", "sitofp", "sext") or step.opcode == "trunc":
            _require(np.dtype(bool) not in (xs[0].dtype, dtype))  # LLVM's is a signed bit.
            return build.cast(graph, xs[0], dtype)
        if name == "lshr":
            return build.cast(graph, self._apply("right_shift", *map(self._unsigned, xs)), dtype)
        function = (_ON_BOOLEANS if dtype.kind == "b" else _FUNCTIONS).get(name, "")
        _require(function and len(xs) == ops.FUNCTIONS[function].arity)
        return self._apply(function, *xs)

    def _unsigned(self, x: Value) -> Value:
        return build.cast(self._graph, x, f"u{x.dtype.itemsize}")

    def _compare(self, predicate: str, a: Value, b: Value) -> Value:
        """Adds an LLVM comparison.

        A leading "u" means unsigned for integers, and for floats that NaN passes.
        """
        outcomes, is_float = _RELATIONS[predicate[-2:]], a.dtype.kind == "f"
        _require(a.dtype.kind != "b")
        negates = is_float and predicate[0] == "u"
        if negates:
            outcomes = "".join(outcome for outcome in "<=>" if outcome not in outcomes)
        elif predicate[0] == "u":
            a, b = self._unsigned(a), self._unsigned(b)
        tests = {"<": ("less", a, b), "=": ("equal", a, b), ">": ("less", b, a)}
        holds = self._any([self._apply(*tests[outcome]) for outcome in outcomes])
        return self._apply("logical_not", holds) if negates else holds
