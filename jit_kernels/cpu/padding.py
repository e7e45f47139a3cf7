"""The kernel that pads an image with zeros."""

from __future__ import annotations

from ..compiler.intrinsics import clear_bytes, move_bytes, row
from ..layouts.arguments import PAD, PAD_AXIS

_PAD_AXES = PAD.itemsize


def pad(block: int, begin: int, end: int) -> int:
    args = row(PAD, block, 0)
    last, width = row(PAD_AXIS, block + _PAD_AXES, args.rank - 1), args.width
    for line in range(begin * args.chunk, min(end * args.chunk, args.rows)):
        source, target = args.source, args.target + line * last.padded * width
        rest, count = line, last.size
        for position in range(args.rank - 2, -1, -1):
            axis = row(PAD_AXIS, block + _PAD_AXES, position)
            index, rest = rest % axis.padded - axis.before, rest // axis.padded
            source += index * axis.stride
            count = count if 0 <= index < axis.size else 0
        clear_bytes(target, last.before * width)
        target += last.before * width
        if last.stride == width:
            move_bytes(target, source, count * width)
        else:
            for column in range(count):
                move_bytes(target + column * width, source + column * last.stride, width)
        clear_bytes(target + count * width, (last.padded - last.before - count) * width)
    return 0
