"""The compiled shape program and the offset packer, each beside a plain reference."""

import itertools

import numba
import numpy as np
import pytest

from thunkline.base.abi import Opcode
from thunkline.engine.tasks.assembler import Assembler
from thunkline.graph import symbolic as sym
from thunkline.jit_kernels.runtime.shape_program import ALL_PASSED, run_program

INTEGERS = [sym.INT_MIN, -7, -1, 0, 1, 3, sym.INT_MAX]
FLOATS = [-np.inf, -2.5, -0.0, 0.0, 0.1, 1e300, np.nan]


@numba.njit
def run(code, registers):
    return run_program(np.int64(code.ctypes.data), 0, len(code), np.int64(registers.ctypes.data))


@pytest.mark.parametrize(
    "opcode", sorted(set(Opcode) - {Opcode.CONSTANT, Opcode.CHECK, Opcode.RESERVE})
)
def test_each_instruction_means_what_it_means_in_python(opcode):
    takes_floats = opcode.name.startswith("FLOAT") or opcode is Opcode.TO_INT
    is_unary = opcode.name.startswith("TO_") or Opcode.FLOAT_FLOOR <= opcode <= Opcode.FLOAT_NARROW
    arity = 3 if opcode is Opcode.SELECT else 1 if is_unary else 2
    symbols = [sym.Symbol(sym.INT_MIN, sym.INT_MAX, takes_floats) for _ in range(arity)]
    number = sum(symbols) if opcode is Opcode.ADD else sym.apply(opcode, *symbols)
    program = Assembler()
    result = program.register(number)
    for values in itertools.product(FLOATS if takes_floats else INTEGERS, repeat=arity):
        registers = np.zeros(len(program.code), np.float64 if takes_floats else np.int64)
        registers[[program.key[symbol] for symbol in symbols]] = values
        assert run(np.array(program.code), registers) == ALL_PASSED
        actual = registers.view(np.float64 if number.is_float else np.int64)[result].item()
        assert repr(actual) == repr(sym.evaluate(number, dict(zip(symbols, values, strict=True))))


def test_the_first_failed_check_stops_the_program():
    size = sym.Symbol(0, 100)
    program = Assembler()
    for number, limit in enumerate([9, 5, 2]):
        program.check(sym.less(size, limit), number)
    code = np.array(program.code)
    outcomes = [run(code, np.full(len(code), value)) for value in (1, 3, 7, 50)]
    assert outcomes == [ALL_PASSED, 2, 1, 0]
