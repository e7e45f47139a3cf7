"""Lowers a loop's body a second time, as statements of one kernel. Its state stays in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self, cast

import numpy as np

from ...base.device_names import CPU
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.builders.fusions import fused, identity
from ...graph.contents import ReadHost
from ...graph.ir import Graph, Node
from ...graph.layout import Layout
from ...graph.ops.control import Assert, Cond, Control, Loop, Tiles
from ...graph.ops.user import Collect, UserCall
from ...graph.passes.dependences import Independence, independence_of
from ...graph.passes.fusion.costs import is_real
from ...graph.shapes import Check, Message, Shapes
from ...graph.symbolic import INT_MAX, INT_MIN, Int, Shape, Sym, Symbol
from ..codegen import numbers
from ..codegen.nests import LOOP_OPS
from ..codegen.statements import BranchStep, Compute, Read, Repeat, Require
from ..codegen.sweeps import sweep_tasks
from ..codegen.whole_loops import STACK_BYTES, loop_task
from ..targets.interface import select_kernel
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.program import LoweredProgram
from ..tasks.steps import Step, Task
from .context import WholeLoop
from .control import elements_of
from .emitter import Emitter, lowers
from .fusions import lower_fusion
from .lowering import Lowering
from .scope import LoweringScope
from .writer import StepWriter, copy_thunk

# A body of more nodes takes long to compile, and its tasks' overhead is seldom what matters.
_MOST_NODES = 2000
_MOST_INLINED_SUMS = 16
_COPIED = "each trip copies an array that it changes"


def whole_loop(
    outer: LoweringScope,
    node: Node,
    most: Int,
    state: Sequence[BufferSlice],
    captured: Sequence[BufferSlice],
) -> WholeLoop | None:
    """Returns the tasks for all trips of a started loop, or None if it cannot be one kernel."""
    assert isinstance(node.op, Loop)
    given, nodes = [*state, *captured], _all_nodes(node)
    if len(nodes) > _MOST_NODES or not all(map(_can_inline, nodes)):
        return None
    if any(x.device != CPU for x in given):
        return None
    graph = Graph(Shapes(outer.graph.shapes), location=node.location)
    lowering = _Inlining(graph, replace(outer.context, embeds=False), LoweredProgram())
    found = independence_of(node, most)
    shared = [x for n, x in enumerate(state) if found.holds != 0 and n not in found.private]
    own = [lowering.writer.copy(x, "") if _fits_stack(x) and x not in shared else x for x in given]
    loop = lowering.repeat(node.op, most, own[: len(state)], own[len(state) :], found)
    for copy, target in zip(own, state, strict=False):
        if copy is not target:
            lowering.writer.copy(copy, "", target)
    steps, threads, example = lowering.statements(), outer.context.threads, graph.shapes.example
    task = loop_task(steps, given, state, threads, example)
    title = (
        f"in order, since {found.reason or _COPIED}" if loop.is_independent == 0 else "on threads"
    )
    copies = {copy.buffer: x.buffer for copy, x in zip(own, given, strict=True) if copy is not x}
    if sweeps := _in_tiles(outer, loop, copies, state):
        task.blocks *= 1 - sweeps[-1].active
        return WholeLoop(
            [task, *sweeps], sym.either(task.active, sweeps[-1].active), "in time tiles"
        )
    return WholeLoop([task], task.active, title) if task.blocks != 0 else None


@lowers(Tiles)
def lower_tiles(emitter: Emitter, op: Tiles, *operands: BufferSlice) -> BufferSlice:
    """Lowers `Tiles` to one kernel, whose threads each take whole tiles through the body."""
    [body], out, context = op.bodies, emitter.new_result(), emitter.context
    lowering = _Inlining(body, replace(context, embeds=False), LoweredProgram())
    lowering.liveness.pin(x.buffer for x in operands)
    lowering.lower_nodes(operands)
    tile = lowering.liveness.slice_of(*body.outputs)
    lowering.writer.copy(tile, "", out.with_layout(op.region.layout(out.layout)))
    loop = Repeat(
        most=op.count, index=op.index, steps=lowering.statements(), goes_on=1, is_independent=1
    )
    task = loop_task(
        [loop], [*operands, out], [out], context.threads, emitter.example, is_forced=True
    )
    task.name, task.reads = op.name, [*operands, *_constants_of(loop)]
    task.blocks *= sym.less(0, out.count)
    emitter.emit(task)
    return out


def _constants_of(loop: Repeat) -> list[BufferSlice]:
    return [x for step in loop.steps for x in step.reads if x.buffer.data is not None]


def _in_tiles(
    outer: LoweringScope,
    loop: Repeat,
    copies: Mapping[Buffer, Buffer],
    state: Sequence[BufferSlice],
) -> list[Task]:
    """Returns time-tiled tasks, which read the original buffers instead of their `copies`."""
    if copies.keys() & _written(loop.steps):
        return []
    steps = [
        replace(x, reads=[replace(y, buffer=copies.get(y.buffer, y.buffer)) for y in x.reads])
        for x in loop.steps
    ]
    threads, example = outer.context.threads, outer.graph.shapes.example
    return sweep_tasks(replace(loop, steps=steps), state, threads, example)


def _all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        inner = step.sides if isinstance(step, BranchStep) else [getattr(step, "steps", ())]
        yield from (x for side in inner for x in _all_steps(side))


def _written(steps: Sequence[Step]) -> set[Buffer]:
    return {x.buffer for step in _all_steps(steps) for x in step.writes}


def _stays_in_place(steps: Sequence[Step], state: Collection[Buffer], index: Sym) -> bool:
    """Whether each step uses only a part of the state that its trip selects, and copies no more."""
    scope, changed = numbers.InnerNumbers(), _written(steps).intersection(state)
    scope.declare(index)
    used = (x for step in _all_steps(steps) for x in (*step.reads, *step.writes))
    return all(scope.is_inner(x.offset) for x in used if x.buffer in changed)


def _all_nodes(node: Node) -> list[Node]:
    bodies = node.op.bodies if isinstance(node.op, Control) else ()
    return [node, *(x for body in bodies for inner in body.nodes for x in _all_nodes(inner))]


def _can_inline(node: Node) -> bool:
    changes_size = isinstance(node.op, Control) and bool(node.op.sizes)
    is_foreign = isinstance(node.op, UserCall | Collect | ops.DeviceCopy)
    return (node.device or CPU) == CPU and not (changes_size or is_foreign)


def _fits_stack(x: BufferSlice) -> bool:
    is_known = x.buffer.data is not None or x.buffer.numbers is not None
    return isinstance(x.size, int) and x.size <= STACK_BYTES and not is_known


class _InlineWriter(StepWriter):
    """Writes copies as formulas, and adds no size checks: the kernel's bounds replace them."""

    def copy(
        self, source: BufferSlice, reason: str, target: BufferSlice | None = None
    ) -> BufferSlice:
        target = target or BufferSlice.new(source.type)
        width = target.dtype.itemsize
        if width not in (1, 2, 4, 8, 16):
            self.emit(copy_thunk(source, target, reason))
            return target
        is_plain = target.dtype in (np.float32, np.float64)
        dtype = target.dtype if is_plain else np.dtype(f"u{min(width, 8)}")
        read, write = (x.as_parts(dtype) for x in (source.broadcast_to(target.shape), target))
        self.emit(Compute(formula=identity(write.type).formula, reads=[read], writes=[write]))
        return target

    def check_size(self, shape: Shape) -> None:
        pass


class _Inlining(Lowering):
    _WRITER = _InlineWriter

    def statements(self) -> list[Step]:
        """The steps so far, with each check as early as its symbols allow."""
        steps, after = self.program.sections[0].steps, defaultdict[Sym | None, list[Step]](list)
        reads = {step.symbol for step in steps if isinstance(step, Read)}
        for check in self.graph.shapes.checks.values():
            latest = check.condition.latest
            after[latest if latest in reads else None].append(Require(check=check))
        result = after[None]
        for step in steps:
            result += [step, *after[step.symbol]] if isinstance(step, Read) else [step]
        return result

    def repeat(
        self,
        op: Loop,
        most: Int,
        state: Sequence[BufferSlice],
        captured: Sequence[BufferSlice],
        found: Independence,
    ) -> Repeat:
        [body] = op.bodies
        updates = zip(state, body.outputs[1:], strict=True)
        inner = self.nested(body, [*state, *captured], {x.buffer for x in captured}, updates)
        goes_on = inner._number(inner.liveness.slice_of(body.outputs[0]))
        inner.aliasing.write_back()
        index = Symbol(0, INT_MAX) if op.index is None else op.index
        loop = Repeat(most=most, index=index, steps=inner.statements(), goes_on=goes_on)
        shared = {x.buffer for n, x in enumerate(state) if n not in found.private}
        if found.holds != 0 and _stays_in_place(loop.steps, shared, index):
            loop.is_independent = found.holds
        self.writer.emit(loop)
        return loop

    def _for_body(self, body: Graph) -> Self:
        return type(self)(body, self.context, LoweredProgram())

    def _compute(self, node: Node, operands: list[BufferSlice]) -> Sequence[BufferSlice]:
        op = node.op
        if isinstance(op, LOOP_OPS) or _is_look_up(node):
            select_kernel(node, CPU)
            return lower_fusion(self, node, operands, self._emit_loop)
        if isinstance(op, ops.MatMul) and _is_tiny(node):
            return [self._product(op, node, *operands)]
        match op:
            case Loop():
                most, start, count = (
                    self._number(operands[0]),
                    self._number(operands[1]),
                    len(op.types),
                )
                inputs = self.aliasing.writable(operands[2:], range(count))
                most = sym.select(start, most, 0)
                self.repeat(op, most, inputs[:count], inputs[count:], independence_of(node, most))
                return inputs[:count]
            case Cond():
                return self._branch(node, op, *operands)
            case ReadHost():
                for symbol, x in zip(op.symbols, elements_of(self.graph, *operands), strict=True):
                    self.writer.emit(Read(symbol=symbol, reads=[x]))
                return []
            case Assert():
                self.writer.emit(Read(symbol=(holds := Symbol(0, 1)), reads=operands))
                message = Message.of(f"{node.location}: {op.message}")
                self.writer.emit(Require(check=Check(holds, message, op.error)))
                return []
        return super()._compute(node, operands)

    def _emit_loop(
        self, op: ops.Fused, reads: Sequence[BufferSlice], writes: Sequence[BufferSlice]
    ) -> None:
        self.writer.emit(Compute(formula=op.formula, reads=reads, writes=writes))

    def _branch(
        self, node: Node, op: Cond, flag: BufferSlice, *operands: BufferSlice
    ) -> list[BufferSlice]:
        condition, sides = self._number(flag), []
        origins = {n: p for n, p in op.origins.items() if operands[p].type == node.outputs[n].type}
        inputs = self.aliasing.writable(operands, list(origins.values()))
        results = [
            inputs[origins[n]] if n in origins else BufferSlice.new(value.type)
            for n, value in enumerate(node.outputs)
        ]
        borrowed = {x.buffer for x in inputs if not self.aliasing.may_overwrite(x.buffer)}
        borrowed -= {x.buffer for x in results}
        for body in op.bodies:
            inner = self.nested(body, inputs, borrowed, zip(results, body.outputs, strict=True))
            inner.aliasing.write_back()
            sides.append(inner.statements())
        self.writer.emit(BranchStep(condition=condition, sides=sides))
        return results

    def _product(
        self, op: ops.MatMul, node: Node, a: BufferSlice, b: BufferSlice, *others: BufferSlice
    ) -> BufferSlice:
        """Lowers a tiny matmul as a sum of products along a new last axis."""
        out = BufferSlice.new(node.output.type)
        *batch, rows, columns = out.shape
        shape = *batch, rows, columns, a.shape[-1]
        *a_batch, a_down, a_across = a.layout.broadcast_to((*batch, rows, shape[-1])).strides
        *b_batch, b_down, b_across = b.layout.broadcast_to((*batch, b.shape[-2], columns)).strides
        reads = [
            a.with_layout(Layout(shape, (*a_batch, a_down, 0, a_across), a.layout.offset)),
            b.with_layout(Layout(shape, (*b_batch, 0, b_across, b_down), b.layout.offset)),
        ]
        body = Graph(self.graph.shapes)
        factors = [body.add_input("", x.dtype, shape) for x in reads]
        terms = body.add(ops.Elementwise("multiply"), *factors)
        body.add(ops.Reduce("add", (len(shape) - 1,)), terms)
        fusion, _ = fused(body, body.nodes)
        assert isinstance(fusion, ops.Fused)
        sums = out.with_layout(Layout.dense((*out.shape, 1)))
        self._emit_loop(fusion, reads, [sums])
        if op.epilogue:
            self._emit_loop(
                op.epilogue, [*others[: op.position], out, *others[op.position :]], [out]
            )
        return out

    def _number(self, x: BufferSlice) -> Int:
        """Returns the one integer or boolean in `x` as a symbolic number."""
        buffer, offset = x.buffer, x.layout.offset
        if buffer.data is not None and buffer.data.size == 1:
            return int(buffer.data.item())
        if buffer.numbers is not None and isinstance(offset, int):
            return cast(Int, buffer.numbers[offset])
        symbol = Symbol(0, 1) if x.dtype == bool else Symbol(INT_MIN, INT_MAX)
        self.writer.emit(Read(symbol=symbol, reads=[x]))
        return symbol


def _is_look_up(node: Node) -> bool:
    """Whether `node` gathers or scatters one number, which takes less time than a call."""
    is_indexed = isinstance(node.op, ops.Gather | ops.Scatter) and is_real(node.output)
    return is_indexed and node.inputs[0].rank == 1 and node.inputs[1].size == 1


def _is_tiny(node: Node) -> bool:
    """Whether a call of the tuned matmul kernel would take longer than this matmul."""
    size = node.output.size
    return isinstance(size, int) and size <= _MOST_INLINED_SUMS
