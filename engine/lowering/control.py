"""Lowers the ops that end a section: reads of computed numbers, branches and loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ...abi import Move
from ...graph import symbolic as sym
from ...graph.contents import ReadHost
from ...graph.ir import CPU
from ...graph.layout import Layout
from ...graph.ops.control import Cond, Loop
from ...graph.symbolic import INT_MAX, INT_MIN, Symbol
from ..devices.registry import ANY_DEVICE, kernel_for
from ..tasks.buffers import Buffer, BufferSlice, arena_of
from ..tasks.program import Section
from .lowering import Lowering


@kernel_for(ReadHost, device="cpu")
def lower_read(lowering: Lowering, node: Any, x: BufferSlice) -> list[BufferSlice]:
    layout, shape = x.layout, tuple(map(lowering.graph.shapes.example, x.shape))
    for symbol, index in zip(node.op.symbols, np.ndindex(shape), strict=True):
        offset = layout.offset + sum(
            i * step for i, step in zip(index, layout.strides, strict=True)
        )
        lowering.program.move(Move.READ, symbol, x.with_layout(Layout((), (), offset)))
    lowering.open_section(Section(f"after {node.location}"), node.op.symbols)
    return []


@kernel_for(Cond, device=ANY_DEVICE)
def lower_cond(
    lowering: Lowering, node: Any, condition: BufferSlice, *operands: BufferSlice
) -> list[BufferSlice]:
    program, results = lowering.program, _new_results(lowering, node)
    inputs = list(map(lowering.kept, operands))
    # Only one branch runs, so it may have what dies here.
    lent = {x.buffer for x in inputs if not lowering.may_overwrite(x)}
    branches = [Section(f"{node.location}, if {word}") for word in ("true", "false")]
    after = Section(f"after {node.location}")
    _jump_unless(lowering, condition, branches[1])
    lowering.open_section(branches[0])
    for body, following in zip(node.op.bodies, (branches[1], after), strict=True):
        inner = lowering.nested(body, inputs, lent)
        _hand_over(inner, list(map(inner.slice_of, body.outputs)), results, node.op.sizes, lent)
        program.move(Move.JUMP, source=after)
        inner.finish()
        program.sections.append(following)
    lowering.define(node.op.sizes)
    return results


@kernel_for(Loop, device=ANY_DEVICE)
def lower_loop(
    lowering: Lowering, node: Any, most: BufferSlice, start: BufferSlice, *operands: BufferSlice
) -> list[BufferSlice]:
    program, [body], state = lowering.program, node.op.bodies, _new_results(lowering, node)
    initial, captured = operands[: len(state)], list(map(lowering.kept, operands[len(state) :]))
    lent = {x.buffer for x in captured}
    needed = {x.buffer for x in initial if not lowering.may_overwrite(x)}
    first, after = Section(f"{node.location}, each trip"), Section(f"after {node.location}")
    remaining = Symbol(INT_MIN, INT_MAX)
    _hand_over(lowering, initial, state, node.op.sizes, lent | needed)
    program.move(Move.READ, remaining, most)
    program.move(Move.JUMP_UNLESS, remaining, after)
    _jump_unless(lowering, start, after)
    lowering.open_section(first)

    inner = lowering.nested(body, [*state, *captured], lent)
    goes_on, *results = map(inner.slice_of, body.outputs)
    _hand_over(inner, results, state, node.op.sizes, lent)
    program.move(Move.JUMP, source=first)
    program.move(Move.COUNT_DOWN, remaining)
    program.move(Move.JUMP_UNLESS, remaining, after)
    _jump_unless(inner, inner.on_device(goes_on, CPU), after)
    inner.finish()
    program.sections.append(after)
    lowering.define(node.op.sizes)
    return state


def _new_results(lowering: Lowering, node: Any) -> list[BufferSlice]:
    """Places for the node's results, which get their memory by swaps alone."""
    results = [BufferSlice.new(value.type, node.device) for value in node.outputs]
    for result in results:
        result.buffer.memory_space = arena_of(node.device)
        result.buffer.allocation = allocation = lowering.program.new_persistent(
            result.buffer.memory_space
        )
        lowering.program.swapped[allocation] = result.size
    return results


def _jump_unless(lowering: Lowering, condition: BufferSlice, section: Section) -> None:
    if condition.buffer.data is None or not condition.buffer.data.all():
        lowering.program.move(Move.READ, flag := Symbol(0, 1), condition)
        lowering.program.move(Move.JUMP_UNLESS, flag, section)


def _hand_over(
    lowering: Lowering,
    sources: Sequence[BufferSlice],
    targets: Sequence[BufferSlice],
    sizes: Collection[sym.Sym],
    spared: Collection[Buffer],
) -> None:
    """Makes `targets` hold `sources` after this section. Only what is not free to go is copied."""
    program = lowering.program
    # By the cell that each source is in: the one that it must come to.
    goals: dict[Any, Any] = {}
    for source, target in zip(sources, targets, strict=True):
        for size, now in zip(target.shape, source.shape, strict=True):
            if size in sizes and size != now:
                program.move(Move.SET, size, now)
        own = lowering.on_device(source, target.device)
        buffer = own.buffer
        is_free = buffer not in spared and buffer.allocation not in goals
        if not (is_free and lowering.is_movable(own)):
            own = lowering.copy(own, "a state or result needs memory of its own")
        began, wanted = lowering.kept(own).buffer.allocation, target.buffer.allocation
        goals[began] = wanted
    persistent = {allocation: allocation for allocation in goals}
    for began, wanted in goals.items():
        if (here := persistent[began]) != wanted:
            program.move(Move.SWAP, wanted, here)
            persistent = {
                key: here if allocation == wanted else allocation
                for key, allocation in persistent.items()
            }
            persistent[began] = wanted
