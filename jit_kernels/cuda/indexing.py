"""Bodies of the CUDA kernels that gather and scatter. A bad index is reported at the next wait."""

from __future__ import annotations

import numpy as np

from ...base.abi import WORD
from ..compiler.aliases import Compiled, DeviceJit, GpuPrimitives, Record
from .memcpy import Body, element_move

_WINNER = 4


def _index_reader(simd: GpuPrimitives, device: DeviceJit) -> Compiled:
    @device
    def index_at(args: Record, position: int) -> int:
        """Returns index `position` as non-negative, or reports it out of range and returns -1."""
        index = simd.load("int64", args.indices + position * WORD)
        if -args.limit <= index < args.limit:
            return index + args.limit if index < 0 else index
        simd.store("int64", index, args.fault + WORD)
        simd.store("int64", args.limit, args.fault + 2 * WORD)
        simd.store("int64", args.location, args.fault)
        return -1

    return index_at


def gather(simd: GpuPrimitives, device: DeviceJit, width: int) -> Body:
    move, index_at = element_move(simd, device), _index_reader(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        # With nothing to move, the indices are still checked.
        moves = args.outer * args.count * args.units
        units = args.units if moves else 1
        for number in range(block * lanes + lane, moves if moves else args.count, blocks * lanes):
            row, unit = number // units, number % units
            index = index_at(args, row % args.count)
            if moves and index >= 0:
                entry = row // args.count * args.limit + index
                move(args.rows + number * width, args.table + (entry * units + unit) * width, width)

    return body


def check(simd: GpuPrimitives, device: DeviceJit) -> Body:
    """Returns the body of a scatter's first launch, which checks the indices.

    For each row of the table it also records one position that writes it, as the winner so far.
    """
    index_at = _index_reader(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        for position in range(block * lanes + lane, args.count, blocks * lanes):
            index = index_at(args, position)
            if index < 0:
                simd.store("int64", 1, args.alarm)
            elif args.winners:
                simd.store("int32", position, args.winners + index * _WINNER)

    return body


def claim(simd: GpuPrimitives, device: DeviceJit) -> Body:
    """Returns the body that makes the last position with each index the one whose write wins."""
    index_at = _index_reader(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        count = 0 if simd.load("int64", args.alarm) else args.count
        for position in range(block * lanes + lane, count, blocks * lanes):
            winner = simd.cell("int32", args.winners + index_at(args, position) * _WINNER)
            simd.cuda.atomic.max(winner, 0, simd.cast("int32", position))

    return body


def _each_element(simd: GpuPrimitives, device: DeviceJit, width: int, apply: Compiled) -> Body:
    index_at = _index_reader(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        moves = 0 if simd.load("int64", args.alarm) else args.outer * args.count * args.units
        for number in range(block * lanes + lane, moves, blocks * lanes):
            row, unit = number // args.units, number % args.units
            position = row % args.count
            index = index_at(args, position)
            if not args.winners or simd.load("int32", args.winners + index * _WINNER) == position:
                entry = (row // args.count * args.limit + index) * args.units + unit
                apply(args.table + entry * width, args.rows + number * width, width)

    return body


def scatter(simd: GpuPrimitives, device: DeviceJit, width: int) -> Body:
    return _each_element(simd, device, width, element_move(simd, device))


def scatter_atomically(simd: GpuPrimitives, device: DeviceJit, dtype: str, function: str) -> Body:
    """Returns the body of a scatter by atomics, for order-free functions and 4 or 8 bytes."""
    combine, width = getattr(simd, function), np.dtype(dtype).itemsize
    bits = f"int{8 * width}"

    @device
    def add(target: int, source: int, width: int) -> None:
        simd.cuda.atomic.add(simd.cell(dtype, target), 0, simd.load(dtype, source))

    @device
    def swap(target: int, source: int, width: int) -> None:
        new, seen = simd.load(dtype, source), simd.load(bits, target)
        while True:
            result = simd.to_bits(combine(simd.from_bits(seen, new), new))
            found = simd.cuda.atomic.cas(simd.cell(bits, target), 0, seen, simd.cast(bits, result))
            if found == seen:
                return
            seen = found

    return _each_element(simd, device, width, add if function == "add" else swap)


def scatter_in_order(simd: GpuPrimitives, device: DeviceJit, dtype: str, function: str) -> Body:
    """Returns the body of a scatter without atomics, which applies the updates in order.

    Each element of the table has one owner thread, which goes through all the indices.
    """
    combine, width = getattr(simd, function), np.dtype(dtype).itemsize
    index_at = _index_reader(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        columns = 0 if simd.load("int64", args.alarm) else args.outer * args.units
        for number in range(block * lanes + lane, columns * args.owners, blocks * lanes):
            owner, column = number // columns, number % columns
            outer, unit = column // args.units, column % args.units
            for position in range(args.count):
                index = index_at(args, position)
                if index & (args.owners - 1) == owner:
                    target = args.table + ((outer * args.limit + index) * args.units + unit) * width
                    row = outer * args.count + position
                    source = args.rows + (row * args.units + unit) * width
                    result = combine(simd.load(dtype, target), simd.load(dtype, source))
                    simd.store(dtype, result, target)

    return body
