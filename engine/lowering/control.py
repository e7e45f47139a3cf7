"""Lowers the ops that end a section: reads of computed numbers, branches and loops."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from ...base.abi import Move
from ...base.device_names import CPU, arena_of
from ...graph.contents import ReadHost, known_contents
from ...graph.ir import Graph, Node
from ...graph.layout import Layout
from ...graph.ops.control import Cond, Loop
from ...graph.ops.derivatives import Empty
from ...graph.symbolic import INT_MAX, INT_MIN, Sym, Symbol
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.program import LoweredProgram, LoweredSection
from .scope import LoweringScope


def lower_read(scope: LoweringScope, node: Node, op: ReadHost, x: BufferSlice) -> list[BufferSlice]:
    for symbol, element in zip(op.symbols, elements_of(scope.graph, x), strict=True):
        scope.program.move(Move.READ, symbol, element)
    scope.sections.open(LoweredSection(f"after {node.location}"), op.symbols)
    return []


def elements_of(graph: Graph, x: BufferSlice) -> Iterator[BufferSlice]:
    layout = x.layout
    for index in np.ndindex(tuple(map(graph.shapes.example, x.shape))):
        steps = (i * stride for i, stride in zip(index, layout.strides, strict=True))
        yield x.with_layout(Layout((), (), layout.offset + sum(steps)))


def lower_cond(
    scope: LoweringScope, node: Node, op: Cond, condition: BufferSlice, *operands: BufferSlice
) -> list[BufferSlice]:
    program = scope.program
    inputs, kept = _in_arguments(scope, node, operands, op.origins)
    results = _new_results(program, node, kept)
    inputs = list(map(scope.sections.persist, inputs))
    # Only one branch runs, so it may have what dies here.
    borrowed = {x.buffer for x in inputs if not scope.aliasing.may_overwrite(x.buffer)}
    borrowed -= {x.buffer for x in kept.values()}
    branches = [LoweredSection(f"{node.location}, if {word}") for word in ("true", "false")]
    after = LoweredSection(f"after {node.location}")
    _jump_unless(program, condition, branches[1])
    scope.sections.open(branches[0])
    for body, following in zip(op.bodies, (branches[1], after), strict=True):
        updates = [(target, body.outputs[index]) for index, target in kept.items()]
        inner = scope.nested(body, inputs, borrowed, updates)
        made = list(map(inner.liveness.slice_of, body.outputs))
        _hand_over(inner, made, results, op.sizes, borrowed, kept.values())
        inner.aliasing.write_back()
        program.move(Move.JUMP, source=after)
        inner.finish()
        program.sections.append(following)
    scope.sections.define(op.sizes)
    return results


def lower_loop(
    scope: LoweringScope,
    node: Node,
    op: Loop,
    most: BufferSlice,
    start: BufferSlice,
    *operands: BufferSlice,
) -> list[BufferSlice]:
    program, [body], count = scope.program, op.bodies, len(op.types)
    inputs, kept = _in_arguments(scope, node, operands, {n: n for n in range(count)})
    initial, state = inputs[:count], _new_results(program, node, kept)
    captured = list(map(scope.sections.persist, inputs[count:]))
    borrowed = {x.buffer for x in captured}
    needed = {x.buffer for x in initial if not scope.aliasing.may_overwrite(x.buffer)}
    first, after = (
        LoweredSection(f"{node.location}, each trip"),
        LoweredSection(f"after {node.location}"),
    )
    trips, shapes = known_contents(scope.graph, node.inputs[0]), scope.graph.shapes
    example = 1 if trips is None else shapes.example(trips.item())
    remaining = shapes.new_variable(example, INT_MIN, INT_MAX)
    _hand_over(scope, initial, state, op.sizes, borrowed | needed, kept.values())
    program.move(Move.READ, remaining, most)
    if op.index is not None:
        program.move(Move.SET, op.index, 0)
    program.move(Move.JUMP_UNLESS, remaining, after)
    _jump_unless(program, start, after)

    whole_loop = scope.context.whole_loop
    if whole := whole_loop and whole_loop(scope, node, remaining, state, captured):
        scope.sections.open(LoweredSection(f"{node.location}, all trips, {whole.manner}"))
        for task in whole.tasks:
            scope.writer.emit(task)
        if whole.is_chosen == 1:
            scope.sections.open(after)
            return state
        program.move(Move.SET, is_large := Symbol(0, 1), 1 - whole.is_chosen)
        program.move(Move.JUMP_UNLESS, is_large, after)
    scope.sections.open(first)

    updates = [(target, body.outputs[1 + index]) for index, target in kept.items()]
    inner = scope.nested(body, [*state, *captured], borrowed, updates)
    goes_on, *results = map(inner.liveness.slice_of, body.outputs)
    if inner.aliasing.is_updated(goes_on.buffer):
        goes_on = inner.writer.copy(goes_on, "it overlaps an updated input")
    _hand_over(inner, results, state, op.sizes, borrowed, kept.values())
    inner.aliasing.write_back()
    program.move(Move.JUMP, source=first)
    program.move(Move.ADD, remaining, -1)
    if op.index is not None:
        program.move(Move.ADD, op.index, 1)
    program.move(Move.JUMP_UNLESS, remaining, after)
    _jump_unless(program, inner.transfers.on_device(goes_on, CPU), after)
    inner.finish()
    program.sections.append(after)
    scope.sections.define(op.sizes)
    return state


def _in_arguments(
    scope: LoweringScope, node: Node, operands: Sequence[BufferSlice], origins: Mapping[int, int]
) -> tuple[list[BufferSlice], dict[int, BufferSlice]]:
    """Returns the operands, and by position the results that are updated in place.

    Those stay in an updated argument or a tape. `origins` gives the operand that each result is a
    later version of.
    """
    aliasing, inputs, kept = scope.aliasing, list(operands), {}
    given = node.inputs[len(node.inputs) - len(operands) :]
    for index, position in origins.items():
        x = inputs[position]
        is_same = x.type == node.outputs[index].type and x.device == node.device
        if is_same and x.fills_buffer and (x.buffer.is_scratch or aliasing.is_updated(x.buffer)):
            inputs = aliasing.writable(inputs, [position])
            if not inputs[position].buffer.is_scratch or aliasing.is_updated(
                inputs[position].buffer
            ):
                kept[index] = inputs[position]
            elif isinstance(given[position].op, Empty):
                # Swaps would make a second buffer as large.
                kept[index] = inputs[position] = tape = scope.sections.persist(inputs[position])
                scope.program.swapped[cast(int, tape.buffer.allocation)] = tape.size
    return inputs, kept


def _new_results(
    program: LoweredProgram, node: Node, kept: Mapping[int, BufferSlice]
) -> list[BufferSlice]:
    """Returns the slices of a branch's or loop's results.

    Those that are not `kept` are persistent buffers, which get their memory by swaps alone.
    """
    results = []
    for index, value in enumerate(node.outputs):
        results.append(result := kept.get(index) or BufferSlice.new(value.type, node.device or CPU))
        if index not in kept:
            result.buffer.memory_space = space = arena_of(result.device)
            result.buffer.allocation = allocation = program.new_persistent(space)
            program.swapped[allocation] = result.size
    return results


def _jump_unless(program: LoweredProgram, condition: BufferSlice, section: LoweredSection) -> None:
    if condition.buffer.data is None or not condition.buffer.data.all():
        program.move(Move.READ, flag := Symbol(0, 1), condition)
        program.move(Move.JUMP_UNLESS, flag, section)


def _hand_over(
    scope: LoweringScope,
    sources: Sequence[BufferSlice],
    targets: Sequence[BufferSlice],
    sizes: Collection[Sym],
    spared: Collection[Buffer],
    kept: Collection[BufferSlice],
) -> None:
    """Makes `targets` hold `sources` after this section, except those `kept` in place.

    Buffers are swapped where they can move, and copied otherwise.
    """
    program = scope.program
    # From the allocation that each source is in, to the one that it must come to.
    goals: dict[int, int] = {}
    for source, target in zip(sources, targets, strict=True):
        if target in kept:
            continue
        for size, now in zip(target.shape, source.shape, strict=True):
            if size in sizes and size != now:
                program.move(Move.SET, size, now)
        own = scope.transfers.on_device(source, target.device)
        if own.buffer in spared or own.buffer.allocation in goals or not own.is_movable:
            own = scope.writer.copy(own, "a state or result needs memory of its own")
        began, wanted = scope.sections.persist(own).buffer.allocation, target.buffer.allocation
        assert isinstance(began, int) and isinstance(wanted, int)
        goals[began] = wanted
    # A swap displaces another source, so this follows where each is now.
    current = {began: began for began in goals}
    for began, wanted in goals.items():
        if (here := current[began]) != wanted:
            program.move(Move.SWAP, wanted, here)
            current = {key: here if now == wanted else now for key, now in current.items()}
            current[began] = wanted
