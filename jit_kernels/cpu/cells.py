"""One step of each recurrent cell for one sequence, given the products with its weights.

A cell is two phases. `first` follows the product of the hidden state. Only a GRU that resets before
its product needs the `second`, which follows the product of what `first` left in `spare`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Compiled, SimdVector
from ..compiler.compiling import njit
from ..compiler.lanes import SimdValue
from ..compiler.simd import LANES
from ..compiler.transcendental import exp, expm1, log1p, sigmoid, tanh

_ACTIVATIONS: dict[str, Callable[..., SimdValue]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": lambda x: x.at_least(0),
    "affine": SimdValue.times_plus,
    "leakyrelu": lambda x, alpha: (x < 0).choose(x * alpha, x),
    "thresholdedrelu": lambda x, alpha: (x < alpha).choose(0, x),
    "scaledtanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: x.times_plus(alpha, beta).at_least(0).at_most(1),
    "elu": lambda x, alpha: (x < 0).choose(expm1(x) * alpha, x),
    "softsign": lambda x: x / (abs(x) + 1),
    "softplus": lambda x: x.at_least(0) + log1p(exp(-abs(x))),
}

Activations = Sequence[tuple[str, Sequence[float]]]


class Cell(NamedTuple):
    """The compiled phases of one time step of a recurrent cell.

    A phase takes the count of units, and the addresses of the projected input, the hidden state's
    product, the bias or peepholes, the hidden state, the cell state and scratch memory.
    """

    first: Compiled
    second: Compiled | None = None


@functools.cache
def cell_of(
    kind: str, dtype: str, activations: Activations, clip: float | None, alternative: bool
) -> Cell:
    def activation(position: int, x: SimdValue) -> SimdValue:
        name, parameters = activations[position]
        # The third activation is applied to an LSTM's cell state, which `clip` leaves alone.
        if clip is not None and position < 2:
            x = x.at_least(-clip).at_most(clip)
        return _ACTIVATIONS[name](x, *parameters)

    functions = [functools.partial(activation, position) for position in range(len(activations))]
    makers: dict[str, Callable[..., Cell]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
    return makers[kind](dtype, alternative, *functions)


@functools.cache
def _accessors(dtype: str) -> tuple[Compiled, Compiled, Compiled]:
    """Returns compiled `load`, `total` and `store` for the vector at unit `at` of a gate.

    A state is addressed as gate 0.
    """
    size = np.dtype(dtype).itemsize

    @njit
    def load(address: int, gate: int, at: int, units: int) -> SimdVector:
        return simd.load(dtype, address + (gate * units + at) * size, size, units - at)

    @njit
    def total(a: int, b: int, gate: int, at: int, units: int) -> SimdVector:
        return simd.add(load(a, gate, at, units), load(b, gate, at, units))

    @njit
    def store(vector: SimdVector, address: int, at: int, units: int) -> None:
        simd.store(vector, address + at * size, size, units - at)

    return load, total, store


def _rnn(dtype: str, unused: bool, f: Callable[[SimdValue], SimdValue]) -> Cell:
    _, total, store = _accessors(dtype)
    activate = simd.lifted(lambda x: f(x))

    @njit
    def step(units: int, x: int, h: int, extras: int, hidden: int, cell: int, spare: int) -> None:
        for at in range(0, units, LANES):
            store(activate(total(x, h, 0, at, units)), hidden, at, units)

    return Cell(step)


def _gru(
    dtype: str,
    resets_late: bool,
    f: Callable[[SimdValue], SimdValue],
    g: Callable[[SimdValue], SimdValue],
) -> Cell:
    load, total, store = _accessors(dtype)
    gated = simd.lifted(lambda reset, x: f(reset) * x)

    @simd.lifted
    def blend(update: SimdValue, candidate: SimdValue, old: SimdValue) -> SimdValue:
        kept = f(update)
        return kept.times_plus(old, (1 - kept) * g(candidate))

    @njit
    def reset(units: int, x: int, h: int, bias: int, hidden: int, cell: int, spare: int) -> None:
        for at in range(0, units, LANES):
            store(gated(total(x, h, 1, at, units), load(hidden, 0, at, units)), spare, at, units)
            # The second product may overwrite the end of the first, so the update gate waits here.
            store(total(x, h, 0, at, units), spare, units + at, 2 * units)

    @njit
    def finish(units: int, x: int, h: int, bias: int, hidden: int, cell: int, spare: int) -> None:
        for at in range(0, units, LANES):
            share = simd.add(load(h, 2, at, units), load(bias, 0, at, units))
            if resets_late:
                update, share = total(x, h, 0, at, units), gated(total(x, h, 1, at, units), share)
            else:
                update = load(spare, 1, at, units)
            candidate = simd.add(load(x, 2, at, units), share)
            store(blend(update, candidate, load(hidden, 0, at, units)), hidden, at, units)

    return Cell(finish) if resets_late else Cell(reset, finish)


def _lstm(
    dtype: str,
    is_coupled: bool,
    f: Callable[[SimdValue], SimdValue],
    g: Callable[[SimdValue], SimdValue],
    squash: Callable[[SimdValue], SimdValue],
) -> Cell:
    load, total, store = _accessors(dtype)
    reveal = simd.lifted(lambda output, cell: f(output) * squash(cell))

    @simd.lifted
    def remember(
        take: SimdValue, forget: SimdValue, candidate: SimdValue, old: SimdValue
    ) -> SimdValue:
        taken = f(take)
        return taken.times_plus(g(candidate), (1 - taken if is_coupled else f(forget)) * old)

    @njit
    def step(units: int, x: int, h: int, peep: int, hidden: int, cell: int, spare: int) -> None:
        for at in range(0, units, LANES):
            old = load(cell, 0, at, units)
            take = simd.multiply_add(load(peep, 0, at, units), old, total(x, h, 0, at, units))
            forget = simd.multiply_add(load(peep, 2, at, units), old, total(x, h, 2, at, units))
            new = remember(take, forget, total(x, h, 3, at, units), old)
            output = simd.multiply_add(load(peep, 1, at, units), new, total(x, h, 1, at, units))
            store(new, cell, at, units)
            store(reveal(output, new), hidden, at, units)

    return Cell(step)
