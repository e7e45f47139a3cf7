"""The rewrite that cuts a loop where a choice changes, so that no trip has to test it.

Pads, rolls and concatenations are such choices between addresses.
"""

from __future__ import annotations

from collections.abc import Callable

from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Call, Linear
from ..loop_ir.rewriter import Rewriter
from ..loop_ir.statements import Builder, For, While, expressions_in


def cut_at_joins(builder: Builder, loop: For, emit: Callable[[For], None]) -> None:
    """Splits `loop` where a choice changes, and has `emit` write the loop over one segment.

    The index that a choice tests must move by at most 1 on each trip.
    """
    tests = {
        x: index
        for x in expressions_in(loop.body)
        if isinstance(x, Call) and x.function == "<"
        if isinstance(index := x.arguments[0], Linear) and index.stride_of(loop.counter) != 0
    }
    if not tests:
        emit(loop)
        return
    start = builder.let(loop.start, "first", is_mutable=True)
    with builder.aside() as body:
        stop, flags = builder.let(loop.stop, "last", is_mutable=True), {}
        for test, index in tests.items():
            step = index.stride_of(loop.counter)
            value = builder.let(index.without(loop.counter) + start * step, "n")
            flags[test] = is_first = builder.let(value < 0, "is_first")
            is_nearing = ir.select(is_first, ir.infix(">", step, 0), ir.infix("<", step, 0))
            change = start + ir.select(is_first, 0 - value, value + 1)
            builder.set(stop, ir.select(is_nearing, ir.minimum(stop, change), stop))
        emit(For(loop.counter, start, stop, Rewriter(flags).body(loop.body)))
        builder.set(start, stop)
    builder.emit(While(start < loop.stop, body))
