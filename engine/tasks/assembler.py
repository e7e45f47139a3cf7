"""Writes symbolic numbers as the instructions of a shape program."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from ...base.abi import Opcode
from ...base.messages import UnknownNumber
from ...graph import symbolic as sym
from ...graph.shapes import Check, Message
from ...graph.symbolic import Number, Sym
from ..plan.failures import Fault, Formulas, MessageField, Text
from .blocks import Address


class Assembler:
    """Builds a shape program, in which instruction `i` writes register `i`."""

    def __init__(self) -> None:
        self.code: list[tuple[int, int, int, int]] = []
        #: The variables that the program reads, which are its bind key, with their registers.
        self.key: dict[Sym, int] = {}
        #: By register: the constants to which loading adds an address.
        self.addresses: dict[int, Address] = {}
        self._registers: dict[Sym, int] = {}
        self._emitted: dict[tuple[int, int, int, int], int] = {}

    def register(self, number: Number) -> int:
        """Returns the register that will hold `number`, adding instructions as needed."""
        if isinstance(number, float):
            [number] = struct.unpack("q", struct.pack("d", number))
        if not isinstance(number, Sym):
            return self._emit(Opcode.CONSTANT, sym.wrap(int(number)))
        for part in sym.in_dependency_order(number, self._registers):
            self._registers[part] = self._assemble(part)
        return self._registers[number]

    def reserve(self, *symbols: Sym) -> int:
        """Reserves consecutive registers for symbols written elsewhere. Returns the first."""
        first = len(self.code)
        for symbol in symbols:
            self._registers[symbol] = len(self.code)
            self.code.append((int(Opcode.RESERVE), 0, 0, 0))
        return first

    def check(self, condition: Sym, number: int) -> None:
        self._emit(Opcode.CHECK, self.register(condition), number)

    def _assemble(self, part: Sym) -> int:
        if isinstance(part, sym.Application):
            return self._emit(part.opcode, *map(self.register, part.arguments))
        if isinstance(part, sym.Broadcast):
            return functools.reduce(self._broadcast, map(self.register, part.sizes))
        if isinstance(part, Address):
            self.addresses[len(self.code)] = part
            self.code.append((int(Opcode.CONSTANT), part.offset, 0, 0))
            return len(self.code) - 1
        if not isinstance(part, sym.Polynomial):
            return self.key.setdefault(part, self.reserve(part))
        terms = [
            self._fold(Opcode.MULTIPLY, [*factors, scale] if scale != 1 or not factors else factors)
            for factors, scale in part.terms.items()
        ]
        return functools.reduce(functools.partial(self._emit, Opcode.ADD), terms)

    def _fold(self, opcode: Opcode, numbers: Sequence[Number]) -> int:
        return functools.reduce(functools.partial(self._emit, opcode), map(self.register, numbers))

    def _broadcast(self, a: int, b: int) -> int:
        return self._emit(Opcode.SELECT, self._emit(Opcode.EQUAL, a, self.register(1)), b, a)

    def _emit(self, opcode: Opcode, a: int, b: int = 0, c: int = 0) -> int:
        instruction = int(opcode), a, b, c
        if instruction not in self._emitted:
            self._emitted[instruction] = len(self.code)
            self.code.append(instruction)
        return self._emitted[instruction]


class FaultWriter:
    """Turns failed checks into error templates, whose numbers are computed after a failure.

    `words` says where the run leaves each symbol that it knows.
    """

    def __init__(self, words: Mapping[Sym, int]) -> None:
        self._words, self._program = words, Assembler()
        self._texts: dict[Message, Text] = {}
        self._is_known: dict[Sym, bool] = {}
        self.register = self._program.register

    def fault(self, check: Check) -> Fault:
        assert check.message is not None
        return Fault(check.error, *self._text(check.message))

    def finish(self) -> Formulas:
        code, key = np.array(self._program.code, np.int64), self._program.key
        return Formulas(code, [self._words[symbol] for symbol in key], list(key.values()))

    def _text(self, message: Message) -> Text:
        if message not in self._texts:
            values = (
                self._text(x) if isinstance(x, Message) else self._field(x) for x in message.values
            )
            self._texts[message] = Text(message.template, tuple(values))
        return self._texts[message]

    def _field(self, number: Number) -> object:
        if not isinstance(number, Sym):
            return number
        known = self._is_known
        for part in sym.in_dependency_order(number, known):
            operands = [known[x] for x in part.operands if isinstance(x, Sym)]
            known[part] = all(operands) if operands else part in self._words
        return (
            MessageField(self.register(number), number.is_float)
            if known[number]
            else UnknownNumber()
        )
