"""The interpreter of shape programs."""

from __future__ import annotations

import math

import numpy as np

from ...base.abi import INSTRUCTION, Opcode
from ..compiler.compiling import njit
from ..compiler.intrinsics import pointer, row, words

ALL_PASSED = -1
_INT_MIN = -(2**63)


def evaluate(code: int, count: int, registers: int) -> int:
    """Runs a whole shape program that has no checks."""
    return run_program(code, 0, count, registers)


@njit
def run_program(code: int, first: int, count: int, registers: int) -> int:
    """Runs the instructions from `first` to `count`. Returns `ALL_PASSED` or a failed check."""
    integers, floats = words(registers), pointer("float64", registers)
    for target in range(first, count):
        instruction = row(INSTRUCTION, code, target)
        opcode = instruction.opcode
        if opcode == Opcode.CONSTANT:
            integers[target] = instruction.a
            continue
        a = integers[instruction.a]
        if opcode == Opcode.CHECK:
            if a == 0:
                return instruction.b
            continue
        b = integers[instruction.b]
        x, y = floats[instruction.a], floats[instruction.b]
        if opcode == Opcode.ADD:
            integers[target] = a + b
        elif opcode == Opcode.MULTIPLY:
            integers[target] = a * b
        elif opcode == Opcode.FLOOR_DIVIDE:
            integers[target] = -a if b == -1 else a // b
        elif opcode == Opcode.REMAINDER:
            integers[target] = 0 if b == -1 else a % b
        elif opcode == Opcode.MINIMUM:
            integers[target] = a if a < b else b
        elif opcode == Opcode.MAXIMUM:
            integers[target] = a if a > b else b
        elif opcode == Opcode.EQUAL:
            integers[target] = a == b
        elif opcode == Opcode.LESS:
            integers[target] = a < b
        elif opcode == Opcode.SELECT:
            integers[target] = b if a else integers[instruction.c]
        elif opcode == Opcode.TO_FLOAT:
            floats[target] = a
        elif opcode == Opcode.TO_INT:
            integers[target] = int(x) if abs(x) < 2.0**63 else _INT_MIN
        elif opcode == Opcode.FLOAT_ADD:
            floats[target] = x + y
        elif opcode == Opcode.FLOAT_MULTIPLY:
            floats[target] = x * y
        elif opcode == Opcode.FLOAT_DIVIDE:
            floats[target] = x / y
        elif opcode == Opcode.FLOAT_EQUAL:
            integers[target] = x == y
        elif opcode == Opcode.FLOAT_LESS:
            integers[target] = x < y
        elif opcode == Opcode.FLOAT_FLOOR:
            floats[target] = np.floor(x)
        elif opcode == Opcode.FLOAT_SQRT:
            floats[target] = math.sqrt(x)
        elif opcode == Opcode.FLOAT_NARROW:
            floats[target] = np.float32(x)
        elif opcode == Opcode.FLOAT_POWER:
            floats[target] = x**y
        elif opcode == Opcode.POWER:
            integers[target] = _power(a, b)
        elif opcode == Opcode.BITWISE_AND:
            integers[target] = a & b
        elif opcode == Opcode.BITWISE_XOR:
            integers[target] = a ^ b
    return ALL_PASSED


@njit
def _power(base: int, exponent: int) -> int:
    result = 1
    while exponent > 0:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result
