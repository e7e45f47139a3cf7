"""Bodies of the CUDA kernels that move bytes.

A body takes its block's number, the count of blocks, its thread's number in the block and the count
of those, so any grid will do. `device` compiles a helper.
"""

from __future__ import annotations

from collections.abc import Callable

from ...base.abi import WORD
from ..compiler.aliases import Compiled, DeviceJit, GpuPrimitives, Record
from ..layouts.arguments import TILE_BYTES

Body = Callable[..., None]


def _span_copy(simd: GpuPrimitives, device: DeviceJit) -> Compiled:
    @device
    def copy(target: int, source: int, size: int, thread: int, threads: int) -> None:
        """Copies bytes with 128-bit stores at any alignment, by shifting a misaligned source."""
        head = -target & 15
        skew = (source + head) & 15
        # Shifting reads the whole words on both sides, which must lie inside the source.
        if skew > head:
            head += 16
        spare = 16 - skew if skew else 0
        wide = (size - head - spare) >> 4 if size >= head + spare else 0
        if head > size:
            head = size
        for index in range(thread, wide, threads):
            at = source + head + 16 * index - skew
            low, high = simd.load_wide(at)
            if skew:
                third, fourth = simd.load_wide(at + 16)
                if skew >= 8:
                    low, high, third = high, third, fourth
                bits = (skew & 7) * 8
                low, high = simd.funnel(low, high, bits), simd.funnel(high, third, bits)
            simd.store_wide(low, high, target + head + 16 * index)
        for index in range(thread, size - 16 * wide, threads):
            offset = index if index < head else index + 16 * wide
            simd.store("uint8", simd.load("uint8", source + offset), target + offset)

    return copy


def element_move(simd: GpuPrimitives, device: DeviceJit) -> Compiled:
    @device
    def move(target: int, source: int, width: int) -> None:
        misalignment = target | source | width
        if misalignment & 7 == 0:
            for offset in range(0, width, 8):
                simd.store("int64", simd.load("int64", source + offset), target + offset)
        elif misalignment & 3 == 0:
            for offset in range(0, width, 4):
                simd.store("int32", simd.load("int32", source + offset), target + offset)
        elif misalignment & 1 == 0:
            for offset in range(0, width, 2):
                simd.store("int16", simd.load("int16", source + offset), target + offset)
        else:
            for offset in range(width):
                simd.store("uint8", simd.load("uint8", source + offset), target + offset)

    return move


def copy(simd: GpuPrimitives, device: DeviceJit) -> Body:
    """Returns the body of contiguous and strided copies. A fill is a copy with source stride 0."""
    span, move = _span_copy(simd, device), element_move(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, axes: tuple[int, ...]
    ) -> None:
        thread, threads, width = block * lanes + lane, blocks * lanes, args.width
        if axes[-3] == args.count and axes[-2] == width and axes[-1] == width:
            if args.target != args.source:
                span(args.target, args.source, args.count * width, thread, threads)
            return
        for index in range(thread, args.count, threads):
            source, target, rest = args.source, args.target, index
            for axis in range(len(axes) - 3, 0, -3):
                source += rest % axes[axis] * axes[axis + 1]
                target += rest % axes[axis] * axes[axis + 2]
                rest //= axes[axis]
            move(target + rest * axes[2], source + rest * axes[1], width)

    return body


def ranges(simd: GpuPrimitives, device: DeviceJit) -> Body:
    """Returns the body that copies many byte ranges.

    Thread blocks take tiles, not ranges, so skewed sizes still keep every block busy.
    """
    span = _span_copy(simd, device)

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        column = args.count * WORD
        for tile in range(block, args.tiles, blocks):
            # The last range that starts at or before this tile. Those before it may be empty.
            low, high = 0, args.count
            while high - low > 1:
                middle = (low + high) >> 1
                if simd.load("int64", args.table + 3 * column + middle * WORD) <= tile:
                    low = middle
                else:
                    high = middle
            entry = args.table + low * WORD
            start = (tile - simd.load("int64", entry + 3 * column)) * TILE_BYTES
            rest = simd.load("int64", entry + 2 * column) - start
            target = args.target + simd.load("int64", entry) + start
            source = args.source + simd.load("int64", entry + column) + start
            span(target, source, rest if rest < TILE_BYTES else TILE_BYTES, lane, lanes)

    return body


def clean(simd: GpuPrimitives, device: DeviceJit) -> Body:
    """Returns the body that zeroes ranges.

    Only a range in the caller's `out=` can be misaligned.
    """

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, ranges: tuple[int, ...]
    ) -> None:
        thread, threads = block * lanes + lane, blocks * lanes
        for number in range(args.count):
            address, size = ranges[2 * number], ranges[2 * number + 1]
            wide = size >> 4 if address & 15 == 0 else 0
            for index in range(thread, wide, threads):
                simd.store_wide(0, 0, address + 16 * index)
            for offset in range(16 * wide + thread, size, threads):
                simd.store("uint8", 0, address + offset)

    return body
