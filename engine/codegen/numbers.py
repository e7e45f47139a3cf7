"""The symbolic numbers of a whole loop: those that Bind knows, and those that a trip decides."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable

from ...base.abi import Opcode
from ...graph import symbolic as sym
from ...graph.symbolic import Int, Number, Sym
from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Call, Expression, Operand
from ..tasks.blocks import Word
from .kernels import KernelBuilder

_FLOAT64 = ir.Type("float64")


def _as_float(word: Operand) -> Expression:
    return Call("simd.from_bits", (word,), _FLOAT64)


def _on(kind: str, function: str) -> Callable[..., Operand]:
    lane = _as_float if kind == "float" else ir.number
    return lambda *words: ir.word(ir.apply(function, *map(lane, words)))


def _converted(name: str) -> Callable[..., Operand]:
    return lambda word: ir.word(ir.cast(_as_float(word), ir.Type(name)))


def _floor_divide(a: Operand, b: Operand) -> Operand:
    if isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return _on("int", "right_shift")(a, b.bit_length() - 1)
    return _on("int", "floor_divide")(a, b)


def _remainder(a: Operand, b: Operand) -> Operand:
    if isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return ir.infix("&", a, b - 1)
    return _on("int", "remainder")(a, b)


#: Each instruction of the shape program in the loop IR, where a float is a word of its bits.
_INSTRUCTIONS: dict[Opcode, Callable[..., Operand]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOOR_DIVIDE: _floor_divide,
    Opcode.REMAINDER: _remainder,
    Opcode.MINIMUM: ir.minimum,
    Opcode.MAXIMUM: ir.maximum,
    Opcode.EQUAL: ir.equal,
    Opcode.LESS: functools.partial(ir.infix, "<"),
    Opcode.SELECT: ir.select,
    Opcode.TO_FLOAT: lambda word: ir.word(ir.number(word, _FLOAT64)),
    Opcode.TO_INT: _converted("int64"),
    Opcode.FLOAT_ADD: _on("float", "add"),
    Opcode.FLOAT_MULTIPLY: _on("float", "multiply"),
    Opcode.FLOAT_DIVIDE: _on("float", "divide"),
    Opcode.FLOAT_EQUAL: _on("float", "equal"),
    Opcode.FLOAT_LESS: _on("float", "less"),
    Opcode.FLOAT_FLOOR: _on("float", "floor"),
    Opcode.FLOAT_SQRT: _on("float", "sqrt"),
    Opcode.FLOAT_NARROW: _converted("float32"),
    Opcode.FLOAT_POWER: _on("float", "power"),
    Opcode.POWER: lambda a, b: _on("int", "power")(a, ir.maximum(b, 0)),
    Opcode.BITWISE_AND: functools.partial(ir.infix, "&"),
    Opcode.BITWISE_XOR: _on("int", "bitwise_xor"),
}


class InnerNumbers:
    """Tracks which numbers depend on a symbol that gets its value inside the kernel."""

    def __init__(self) -> None:
        self._is_inner: dict[Sym, bool] = {}

    def declare(self, symbol: Sym) -> None:
        self._is_inner[symbol] = True

    def is_inner(self, number: Number) -> bool:
        known = self._is_inner
        for part in sym.in_dependency_order(number, known):
            known[part] = any(known[x] for x in part.operands if isinstance(x, Sym))
        return isinstance(number, Sym) and known[number]

    def terms(self, number: sym.Polynomial) -> dict[tuple[Sym, ...], Int]:
        """Groups a polynomial by products of inner factors, each with its outer coefficient."""
        terms: dict[tuple[Sym, ...], Int] = {}
        for factors, scale in number.terms.items():
            inner = tuple(filter(self.is_inner, factors))
            outer = sym.product(factor for factor in factors if factor not in inner)
            terms[inner] = terms.get(inner, 0) + outer * scale
        return terms


class LoopKernel(KernelBuilder):
    """Builds the kernel of a whole loop, which computes the numbers that its trips decide.

    Numbers that Bind knows come from its block, and plain ones are literals.
    """

    def __init__(self, arguments: list[Word]) -> None:
        super().__init__(arguments)
        self.scope, self._once = InnerNumbers(), dict[object, Operand]()

    def once(self, key: object, make: Callable[[], Operand]) -> Operand:
        """Returns `make()`, called once for each `key`. It must give a variable of the prologue."""
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def define(self, symbol: Sym, value: Operand) -> None:
        self.scope.declare(symbol)
        self.names[symbol] = value

    def number(self, number: Number, stem: str = "n") -> Operand:
        if isinstance(number, float):
            [number] = struct.unpack("q", struct.pack("d", number))
        if not isinstance(number, Sym):
            return sym.wrap(int(number))
        if not self.scope.is_inner(number):
            return self.once(number, functools.partial(super().number, number, stem))
        for part in sym.in_dependency_order(number, _Known(self)):
            self.names[part] = self.let(self._instruction(part), "n")
        return self.names[number]

    def _instruction(self, part: Sym) -> Operand:
        if isinstance(part, sym.Application):
            return _INSTRUCTIONS[part.opcode](*map(self.number, part.arguments))
        if isinstance(part, sym.Broadcast):
            *sizes, chosen = map(self.number, part.sizes)
            for size in reversed(sizes):
                chosen = ir.select(ir.equal(size, 1), chosen, size)
            return chosen
        assert isinstance(part, sym.Polynomial)
        terms = (map(self.number, (scale, *x)) for x, scale in self.scope.terms(part).items())
        return functools.reduce(operator.add, (functools.reduce(operator.mul, x) for x in terms))


class _Known:
    """The numbers that need no instruction at this point of a kernel."""

    def __init__(self, kernel: LoopKernel) -> None:
        self._kernel = kernel

    def __contains__(self, number: object) -> bool:
        assert isinstance(number, Sym)
        return number in self._kernel.names or not self._kernel.scope.is_inner(number)
