"""The symbolic numbers of a whole loop: those that Bind knows, and those that a trip decides."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable

from ...abi import Opcode
from ...graph import symbolic as sym
from ...graph.symbolic import Int, Number, Sym
from ..tasks.blocks import Word
from .source import Source


def _on(kind: str, function: str) -> Callable[..., str]:
    vector = "simd.from_bits({})" if kind == "float" else 'simd.number("int64", {})'
    return lambda *words: f"simd.word(simd.{function}({', '.join(map(vector.format, words))}))"


#: Each instruction of the shape program in generated source, where a float is a word of its bits.
_INSTRUCTIONS: dict[Opcode, Callable[..., str]] = {
    Opcode.ADD: "{} + {}".format,
    Opcode.MULTIPLY: "{} * {}".format,
    Opcode.FLOOR_DIVIDE: _on("int", "floor_divide"),
    Opcode.REMAINDER: _on("int", "remainder"),
    Opcode.MINIMUM: "min({}, {})".format,
    Opcode.MAXIMUM: "max({}, {})".format,
    Opcode.EQUAL: "{} == {}".format,
    Opcode.LESS: "{} < {}".format,
    Opcode.SELECT: "{1} if {0} else {2}".format,
    Opcode.TO_FLOAT: 'simd.word(simd.number("float64", {}))'.format,
    Opcode.TO_INT: 'simd.word(simd.cast("int64", simd.from_bits({})))'.format,
    Opcode.FLOAT_ADD: _on("float", "add"),
    Opcode.FLOAT_MULTIPLY: _on("float", "multiply"),
    Opcode.FLOAT_DIVIDE: _on("float", "divide"),
    Opcode.FLOAT_EQUAL: _on("float", "equal"),
    Opcode.FLOAT_LESS: _on("float", "less"),
    Opcode.FLOAT_FLOOR: _on("float", "floor"),
    Opcode.FLOAT_SQRT: _on("float", "sqrt"),
    Opcode.FLOAT_NARROW: 'simd.word(simd.cast("float32", simd.from_bits({})))'.format,
    Opcode.FLOAT_POWER: _on("float", "power"),
    Opcode.POWER: lambda a, b: _on("int", "power")(a, f"max({b}, 0)"),
    Opcode.BITWISE_AND: "{} & {}".format,
}


class Scope:
    """Tells the numbers that depend on a symbol which gets its value inside the kernel."""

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
        """Each product of inner factors, with the outer number that scales it."""
        terms: dict[tuple[Sym, ...], Int] = {}
        for factors, scale in number.terms.items():
            inner = tuple(filter(self.is_inner, factors))
            outer = sym.product(factor for factor in factors if factor not in inner)
            terms[inner] = terms.get(inner, 0) + outer * scale
        return terms


class LoopSource(Source):
    """Takes outer numbers from its block, which begins with `arguments`, and computes the rest."""

    def __init__(self, arguments: list[Word]) -> None:
        super().__init__()
        self.arguments, self.scope = arguments, Scope()
        #: Lines that come before all others, and the variables that those set.
        self.prologue: list[str] = []
        self._early: dict[object, str] = {}

    def early(self, key: object, code: Callable[[], str]) -> str:
        """A variable that is set once, at the start."""
        if key not in self._early:
            self._early[key] = self.new_name("a")
            self.prologue.append(f"    {self._early[key]} = {code()}")
        return self._early[key]

    def append(self, word: Word) -> str:
        """Adds a word to the block."""
        self.arguments.append(word)
        return f"block[{len(self.arguments) - 1}]"

    def define(self, symbol: Sym, name: str) -> None:
        self.scope.declare(symbol)
        self.names[symbol] = name

    def number(self, name: str, number: Number) -> str:
        return self.word(number)

    def word(self, number: Number) -> str:
        if isinstance(number, float):
            [number] = struct.unpack("q", struct.pack("d", number))
        if not isinstance(number, Sym):
            return str(sym.wrap(int(number)))
        if not self.scope.is_inner(number):
            return self.early(number, functools.partial(self.append, number))
        for part in sym.in_dependency_order(number, _Known(self)):
            self.names[part] = self.let(self._instruction(part), "n")
        return self.names[number]

    def _instruction(self, part: Sym) -> str:
        if isinstance(part, sym.Application):
            return _INSTRUCTIONS[part.opcode](*map(self.word, part.arguments))
        if isinstance(part, sym.Broadcast):
            *sizes, last = map(self.word, part.sizes)
            return "".join(f"{size} if {size} != 1 else " for size in sizes) + last
        assert isinstance(part, sym.Polynomial)
        terms = self.scope.terms(part).items()
        return " + ".join(" * ".join(map(self.word, (scale, *inner))) for inner, scale in terms)


class _Known:
    """The numbers that need no instruction at this point of a source."""

    def __init__(self, source: LoopSource) -> None:
        self._source = source

    def __contains__(self, number: object) -> bool:
        assert isinstance(number, Sym)
        return number in self._source.names or not self._source.scope.is_inner(number)
