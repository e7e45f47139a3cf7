"""Random draws from a bit generator of NumPy's, with the very numbers that Python would get.

A `Generator`'s distributions are C functions that NumPy exports. Those of `RandomState` and of the
`random` module are here: their streams are frozen, so each operation and its order is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ...base.abi import WORD
from ...base.system import C_FUSES
from ..compiler.aliases import Kernel, Pointer, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    I64,
    Typed,
    Word,
    at,
    call,
    call_named,
    clear_bytes,
    pointer,
    primitive,
    row,
    stack_bytes,
    words,
)
from ..layouts.host import host
from ..layouts.sequential import SAMPLE

_DOUBLE = ir.DoubleType()
# The words of `bitgen_t`.
_STATE, _NEXT_UINT32, _NEXT_DOUBLE = 0, 2, 3
# More than NumPy's `binomial_t`, which caches the constants of one pair of parameters.
_BINOMIAL_BYTES = 256
_KINDERMAN_MONAHAN = 4 * math.exp(-0.5) / math.sqrt(2.0)


def _call(builder: ir.IRBuilder, result: ir.Type, function: Word, *arguments: Any) -> ir.Value:
    values = [x.value if isinstance(x, Typed) else x for x in arguments]
    return builder.call(
        at(builder, function, ir.FunctionType(result, [x.type for x in values])), values
    )


@primitive(types.float64)
def _real(
    builder: ir.IRBuilder, function: Word, bits: Word, a: Typed, b: Typed, c: Typed
) -> ir.Value:
    """Calls a C distribution that returns a double. It ignores the floats that it does not take."""
    return _call(builder, _DOUBLE, function, bits, a, b, c)


@primitive(types.int64)
def _count(
    builder: ir.IRBuilder, function: Word, bits: Word, p: Typed, n: Word, cache: Word
) -> ir.Value:
    return _call(builder, I64, function, bits, p, n, cache)


@primitive(types.float64)
def _as_in_c(builder: ir.IRBuilder, a: Typed, b: Typed, c: Typed) -> ir.Value:
    """Returns `a + b * c`, rounded as NumPy's C code rounds it on this platform."""
    if C_FUSES and host().architecture == "aarch64":
        return call_named(builder, "llvm.fma.f64", _DOUBLE, b.value, c.value, a.value)
    return builder.fadd(a.value, builder.fmul(b.value, c.value))


@njit
def _uniform(bits: int) -> float:
    return _real(words(bits)[_NEXT_DOUBLE], words(bits)[_STATE], 0.0, 0.0, 0.0)


@njit
def _take_spare(spare: int) -> float:
    """Returns and clears the cached normal deviate.

    `spare` points to its flag, which precedes it.
    """
    deviate = pointer("float64", spare)[1]
    pointer("int32", spare)[0], pointer("float64", spare)[1] = 0, 0.0
    return deviate


@njit
def _polar(bits: int, spare: int) -> float:
    if pointer("int32", spare)[0]:
        return _take_spare(spare)
    while True:
        x, y = 2.0 * _uniform(bits) - 1.0, 2.0 * _uniform(bits) - 1.0
        square = _as_in_c(y * y, x, x)
        if 0.0 < square < 1.0:
            scale = math.sqrt(-2.0 * math.log(square) / square)
            pointer("int32", spare)[0], pointer("float64", spare)[1] = 1, scale * x
            return scale * y


@njit
def _normal(bits: int, spare: int, mean: float, deviation: float) -> float:
    return _as_in_c(mean, deviation, _polar(bits, spare))


@njit
def _exponential(bits: int) -> float:
    return -math.log(1.0 - _uniform(bits))


@njit
def _gamma(bits: int, spare: int, shape: float) -> float:
    """Draws a gamma variate by Marsaglia and Tsang's method, or by rejection if `shape < 1`."""
    if shape == 1.0 or shape == 0.0:
        return _exponential(bits) if shape else 0.0
    while shape < 1.0:
        u, v = _uniform(bits), _exponential(bits)
        y = 0.0 if u <= 1.0 - shape else -math.log((1.0 - u) / shape)
        x = math.pow(u if u <= 1.0 - shape else _as_in_c(1.0 - shape, shape, y), 1.0 / shape)
        if x <= v + y:
            return x
    d = shape - 1.0 / 3.0
    c = 1.0 / math.sqrt(9.0 * d)
    while True:
        x = _polar(bits, spare)
        v = _as_in_c(1.0, c, x)
        if v <= 0.0:
            continue
        v, u = v * v * v, _uniform(bits)
        if u < 1.0 - 0.0331 * (x * x) * (x * x):
            return d * v
        if math.log(u) < 0.5 * x * x + d * (1.0 - v + math.log(v)):
            return d * v


@njit
def _beta(bits: int, spare: int, a: float, b: float) -> float:
    while a <= 1.0 and b <= 1.0:  # Jöhnk's method.
        u, v = _uniform(bits), _uniform(bits)
        x, y = math.pow(u, 1.0 / a), math.pow(v, 1.0 / b)
        if 0.0 < x + y <= 1.0:
            return x / (x + y)
        if x + y == 0.0:
            x, y = math.log(u) / a, math.log(v) / b
            x, y = x - max(x, y), y - max(x, y)
            return math.exp(x - math.log(math.exp(x) + math.exp(y)))
    x = _gamma(bits, spare, a)
    return x / (x + _gamma(bits, spare, b))


@njit
def _binomial_by_inversion(bits: int, n: int, p: float) -> int:
    q, mean = 1.0 - p, n * p
    first, bound = math.exp(n * math.log(q)), min(n, int(mean + 10.0 * math.sqrt(mean * q + 1)))
    x, mass, u = 0, first, _uniform(bits)
    while u > mass:
        x += 1
        if x > bound:
            x, mass, u = 0, first, _uniform(bits)
        else:
            u, mass = u - mass, (n - x + 1) * p * mass / (x * q)
    return x


@njit
def _box_muller(bits: int, spare: int) -> float:
    if pointer("int32", spare)[0]:
        return _take_spare(spare)
    angle = _uniform(bits) * (2.0 * math.pi)
    radius = math.sqrt(-2.0 * math.log(1.0 - _uniform(bits)))
    pointer("int32", spare)[0], pointer("float64", spare)[1] = 1, math.sin(angle) * radius
    return math.cos(angle) * radius


@njit
def _ratio_of_uniforms(bits: int) -> float:
    while True:
        u, v = _uniform(bits), 1.0 - _uniform(bits)
        z = _KINDERMAN_MONAHAN * (u - 0.5) / v
        if z * z / 4.0 <= -math.log(v):
            return z


@njit
def _below(bits: int, limit: int) -> int:
    """Draws an integer below `limit` as `random` does: by rejection of random bits."""
    function, state, length = words(bits)[_NEXT_UINT32], words(bits)[_STATE], 1
    while limit >> length:
        length += 1
    while True:
        number = (call(function, state) & 0xFFFFFFFF) >> max(32 - length, 0)
        if length > 32:
            number |= (call(function, state) & 0xFFFFFFFF) >> 64 - length << 32
        if number < limit:
            return number


#: The distributions of floats. Each takes NumPy's function, the bit generator, the cached normal
#: deviate and three parameters.
_REALS: dict[str, Callable[..., float]] = {
    "exported": lambda f, bits, spare, a, b, c: _real(f, bits, a, b, c),
    "legacy_standard_normal": lambda f, bits, spare, a, b, c: _polar(bits, spare),
    "legacy_normal": lambda f, bits, spare, a, b, c: _normal(bits, spare, a, b),
    "legacy_lognormal": lambda f, bits, spare, a, b, c: math.exp(_normal(bits, spare, a, b)),
    "legacy_exponential": lambda f, bits, spare, a, b, c: a * _exponential(bits),
    "legacy_gamma": lambda f, bits, spare, a, b, c: b * _gamma(bits, spare, a),
    "legacy_beta": lambda f, bits, spare, a, b, c: _beta(bits, spare, a, b),
    "uniform": lambda f, bits, spare, a, b, c: a + b * _uniform(bits),
    "gauss": lambda f, bits, spare, a, b, c: a + _box_muller(bits, spare) * b,
    "normalvariate": lambda f, bits, spare, a, b, c: a + _ratio_of_uniforms(bits) * b,
    "lognormvariate": lambda f, bits, spare, a, b, c: math.exp(a + _ratio_of_uniforms(bits) * b),
    "expovariate": lambda f, bits, spare, a, b, c: _exponential(bits) / a,
}
#: The distributions of integers. Each takes NumPy's function, the bit generator, a cache, a float
#: and an integer.
_COUNTS: dict[str, Callable[..., int]] = {
    "exported": lambda f, bits, cache, p, n: _count(f, bits, p, n, cache),
    "legacy_binomial": lambda f, bits, cache, p, n: (
        _binomial_by_inversion(bits, n, p)
        if p <= 0.5
        else n - _binomial_by_inversion(bits, n, 1.0 - p)
    ),
    "below": lambda f, bits, cache, p, n: _below(bits, n),
}


@njit
def _bits_of(args: Record) -> int:
    return words(args.generator)[0] + args.bits


def reals(name: str) -> Kernel:
    draw = njit(_REALS[name])

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SAMPLE, block, 0)
        bits, spare = _bits_of(args), words(args.generator)[0] + args.spare
        a, b, c = pointer("float64", args.a), pointer("float64", args.b), pointer("float64", args.c)
        for i in range(args.count):
            pointer("float64", args.out)[i] = draw(
                args.function,
                bits,
                spare,
                a[i * args.a_step],
                b[i * args.b_step],
                c[i * args.c_step],
            )
        return 0

    return kernel


def counts(name: str) -> Kernel:
    draw = njit(_COUNTS[name])

    def kernel(block: int, begin: int, end: int) -> int:
        args, cache = row(SAMPLE, block, 0), stack_bytes(_BINOMIAL_BYTES)
        clear_bytes(cache, _BINOMIAL_BYTES)
        for i in range(args.count):
            p, n = pointer("float64", args.a)[i * args.a_step], words(args.b)[i * args.b_step]
            words(args.out)[i] = draw(args.function, _bits_of(args), cache, p, n)
        return 0

    return kernel


def fill(block: int, begin: int, end: int) -> int:
    """Draws a whole array with one of NumPy's fill functions."""
    args = row(SAMPLE, block, 0)
    call(args.function, _bits_of(args), args.count, args.out)
    return 0


def bounded(block: int, begin: int, end: int) -> int:
    """Draws integers from `a` to `a + b`, by masking if `c` is set and else by Lemire's method."""
    args = row(SAMPLE, block, 0)
    low, span, is_masked = words(args.a)[0], words(args.b)[0], words(args.c)[0]
    call(args.function, _bits_of(args), low, span, args.count, is_masked, args.out)
    return 0


@njit
def _at_most(args: Record, most: int) -> int:
    """Draws an integer from 0 to `most`, by the method that `c` selects.

    1 is NumPy's `random_interval`, 2 its `random_bounded_uint64`, and 0 that of Python's `random`.
    """
    if words(args.c)[0] == 1:
        return call(args.function, _bits_of(args), most)
    if words(args.c)[0] == 2:
        return call(args.function, _bits_of(args), 0, most, 0, 0)
    return _below(_bits_of(args), most + 1)


@njit
def _shuffle(args: Record, items: Pointer, first: int, count: int) -> None:
    for i in range(count - 1, first - 1, -1):
        j = _at_most(args, i)
        items[i], items[j] = items[j], items[i]


@njit
def _counted(address: int, count: int) -> Pointer:
    for i in range(count):
        words(address)[i] = i
    return words(address)


@njit
def _insert(table: Pointer, size: int, number: int) -> bool:
    """Adds a non-negative number to a hash set, and returns whether it was new."""
    slot = number % size
    while table[slot] and table[slot] != number + 1:
        slot = (slot + 1) % size
    is_new, table[slot] = not table[slot], number + 1
    return is_new


def permutation(block: int, begin: int, end: int) -> int:
    args = row(SAMPLE, block, 0)
    _shuffle(args, _counted(args.out, args.count), 1, args.count)
    return 0


def subset(block: int, begin: int, end: int) -> int:
    """Draws distinct integers below `a`: from a pool of all if `b` is set, else with a hash set."""
    args = row(SAMPLE, block, 0)
    out, count, total = words(args.out), args.count, words(args.a)[0]
    is_numpys = words(args.c)[0] != 0
    if words(args.b)[0]:
        pool = _counted(args.scratch, total)
        if is_numpys:
            _shuffle(args, pool, max(total - count, 1), total)
        for i in range(count):
            j = total - count + i if is_numpys else _at_most(args, total - i - 1)
            out[i] = pool[j]
            if not is_numpys:
                pool[j] = pool[total - i - 1]
        return 0
    table, size = words(args.scratch), 2 * count + 1
    clear_bytes(args.scratch, size * WORD)
    for i in range(count):
        most = total - count + i if is_numpys else total - 1
        out[i] = _at_most(args, most)
        while not _insert(table, size, out[i]):  # NumPy's is Floyd's algorithm.
            out[i] = most if is_numpys else _at_most(args, most)
    if is_numpys:
        _shuffle(args, out, 1, count)
    return 0
