"""The time loop of a recurrent layer: register tiles over packed weights, then the cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..compiler import simd
from ..compiler.aliases import Compiled, Kernel, Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import move_bytes, row, words
from ..compiler.simd import LANES
from ..layouts.arguments import PANEL_VECTORS
from ..layouts.sequential import RECURRENCE
from .cells import Activations, Cell, cell_of
from .tiles import TILE_ROWS, VECTOR_BYTES, tile_product

_PANEL_BYTES = PANEL_VECTORS * VECTOR_BYTES


def recurrence(
    dtype: str,
    kind: str,
    gates: int,
    activations: Sequence[Activations],
    clip: float | None,
    alternative: bool,
) -> Kernel:
    """Returns the kernel of an RNN, GRU or LSTM layer. `activations` has an item per direction."""
    cells = [cell_of(kind, dtype, chosen, clip, alternative) for chosen in activations]
    first = _time_loop(dtype, gates, cells[0])
    is_uniform = cells[0] is cells[-1]
    other = first if is_uniform else _time_loop(dtype, gates, cells[-1])

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(RECURRENCE, block, 0)
        for index in range(begin, end):
            direction, top = index % args.directions, index // args.directions * TILE_ROWS
            rows = min(TILE_ROWS, args.batch - top)
            for number in range(top, top + rows):
                length = words(args.lengths + number * args.lengths_per_row)[0]
                if not 0 <= length <= args.steps:
                    args.culprit = length
                    return 1
            if is_uniform or direction == 0:
                first(args, direction, top, rows)
            else:
                other(args, direction, top, rows)
        return 0

    return kernel


def _time_loop(dtype: str, gates: int, cell: Cell) -> Compiled:
    size = np.dtype(dtype).itemsize
    multiply, has_two_phases = _panel_products(dtype), cell.second is not None
    first, second = cell.first, cell.second or cell.first

    @njit
    def run(args: Record, direction: int, top: int, rows: int) -> None:
        units, panels = args.units, args.panels
        line, wide = units * size, panels * _PANEL_BYTES
        start = (direction * args.batch + top) * line
        hidden, memory = args.hidden + start, args.cell + start
        move_bytes(hidden, args.first_hidden + start, rows * line)
        move_bytes(memory, args.first_cell + start, rows * line)
        weights = args.weights + direction * units * wide
        extras = args.extras + direction * args.extras_per_direction
        tiles = (args.batch + TILE_ROWS - 1) // TILE_ROWS
        products = args.scratch + (direction * tiles * TILE_ROWS + top) * 2 * wide
        spare = products + TILE_ROWS * wide
        # The last gate of a cell with two phases waits for the second.
        early = (2 * line + _PANEL_BYTES - 1) // _PANEL_BYTES if has_two_phases else panels
        for count in range(args.steps):
            step = args.steps - 1 - count if args.backward >> direction & 1 else count
            out = args.out + step * args.out_per_step + direction * args.out_per_direction
            for phase in range(1 + has_two_phases):
                if phase == 0:
                    source, down, left, right = hidden, line, 0, early
                else:
                    source, down, left, right = spare, wide, 2 * line // _PANEL_BYTES, panels
                multiply(products, wide, source, down, rows, weights, units, left, right)
                for i in range(rows):
                    number, state = top + i, hidden + i * line
                    target = out + number * args.out_per_row
                    if step >= words(args.lengths + number * args.lengths_per_row)[0]:
                        for at in range(0, units, LANES):
                            simd.store(simd.filled(dtype, 0), target + at * size, size, units - at)
                        continue
                    position = (step * args.batch + number) * args.directions + direction
                    x, h = args.projected + position * gates * line, products + i * wide
                    operands = units, x, h, extras, state, memory + i * line, spare + i * wide
                    if has_two_phases and phase == 1:
                        second(*operands)
                    else:
                        first(*operands)
                    move_bytes(target, state, line)

    return run


def _panel_products(dtype: str) -> Compiled:
    size, half_rows = np.dtype(dtype).itemsize, TILE_ROWS // 2
    whole, half, single = (tile_product(dtype, n, PANEL_VECTORS) for n in (TILE_ROWS, half_rows, 1))

    @njit
    def multiply(
        c: int, c_down: int, a: int, down: int, rows: int, b: int, depth: int, left: int, right: int
    ) -> None:
        """Multiplies a tile's rows by panels `left` to `right` of a packed matrix."""
        for number in range(left, right):
            target, panel = c + number * _PANEL_BYTES, b + number * depth * _PANEL_BYTES
            operands = target, c_down, a, down, size, rows, panel, _PANEL_BYTES, depth, False, c, 0
            if rows > half_rows:
                whole(*operands)
            elif rows > 1:
                half(*operands)
            else:
                single(*operands)

    return multiply
