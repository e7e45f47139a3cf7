"""The body of the CUDA kernel for running totals. A team of threads shares each part of a line."""

from __future__ import annotations

import numpy as np

from ...base.abi import WORD
from ..compiler.aliases import DeviceJit, GpuPrimitives, Record
from ..layouts.gpu import SCAN_RUN
from .cooperative import exchanger, reducer
from .memcpy import Body


def scan(
    simd: GpuPrimitives, device: DeviceJit, dtype: str, function: str, exclusive: bool
) -> Body:
    size, apply = np.dtype(dtype).itemsize, getattr(simd, function)
    exchange, across = exchanger(simd, device), reducer(simd, device, function)

    @device
    def team_scan(total: float, lane: int, gap: int, team: int) -> tuple[float, float]:
        """Returns the exclusive prefix of this thread within its team, and the team's total."""
        before, bit = simd.neutral(dtype, function), gap
        while bit < gap * team:
            low, high = exchange(total, lane, bit)
            if lane & bit:
                before = apply(low, before)
            total, bit = apply(low, high), bit << 1
        return before, total

    @device
    def write(args: Record, origin: int, start: int, end: int, running: float) -> float:
        for position in range(start, end):
            offset, before = origin + position * args.step, running
            running = simd.cast(dtype, apply(running, simd.load(dtype, args.x + offset)))
            simd.store(dtype, before if exclusive else running, args.out + offset)
        return running

    def body(
        block: int, blocks: int, lane: int, lanes: int, args: Record, unused: tuple[int, ...]
    ) -> None:
        team, width = args.team, lanes // args.team
        member, slot, gap = lane % team, lane // team, 1
        if args.inner > 1:
            member, slot, gap = lane // width, lane % width, width
        for unit in range(block, args.groups * args.parts, blocks):
            part, line = unit // args.groups, unit % args.groups * width + slot
            origin = (line // args.inner * args.length * args.inner + line % args.inner) * size
            origin, totals = origin + args.first, args.totals + line * args.parts * WORD
            start, stop = part * args.part_length, (part + 1) * args.part_length
            is_live = line < args.lines
            end = (stop if stop < args.length else args.length) if is_live else 0

            carry = simd.neutral(dtype, function)
            if args.writes:
                for earlier in range(member, part if is_live else 0, team):
                    carry = apply(carry, simd.load(dtype, totals + earlier * WORD))
                carry = across(carry, lane, gap, team)
            if args.writes and team == 1:
                write(args, origin, start, end, carry)
                continue
            for chunk in range(start, stop, team * SCAN_RUN):
                first, total = chunk + member * SCAN_RUN, simd.neutral(dtype, function)
                last = first + SCAN_RUN if first + SCAN_RUN < end else end
                for position in range(first, last):
                    total = apply(total, simd.load(dtype, args.x + origin + position * args.step))
                if args.writes:
                    before, total = team_scan(total, lane, gap, team)
                    write(args, origin, first, last, apply(carry, before))
                carry = apply(carry, total)
            if not args.writes:
                carry = across(carry, lane, gap, team)
                if is_live and member == 0:
                    simd.store(dtype, carry, totals + part * WORD)

    return body
