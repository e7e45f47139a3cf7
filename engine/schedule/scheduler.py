"""Turns a placed graph into ordered steps: lowering, staging, the execute graph and streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...base.abi import Allocation, MemoryOrder
from ...base.device_names import CPU, arena_of
from ...graph import symbolic as sym
from ...graph.contents import ReadHost
from ...graph.ir import Graph, Value
from ...graph.ops.control import Cond, Loop
from ...graph.passes.log import PassLog
from ...graph.shapes import Check, Message, TensorType
from ...graph.symbolic import INT_MAX, INT_MIN, SIZE_LIMIT, Int, Sym, Symbol
from ..lowering.context import LoweringContext
from ..lowering.lowering import Lowering
from ..lowering.probes import POISON
from ..lowering.writer import copy_thunk
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.commands import Segment, Transfer
from ..tasks.program import LoweredProgram, LoweredSection
from ..tasks.steps import Step, Synchronize, Upload
from . import execute_graph
from .copy_flows import run_pass
from .execute_graph import ExecuteGraph
from .streams import Timeline


class ScheduledParameter:
    """An input or output of a variant: an array or a number of the caller's.

    Kernels use an array where it is unless the call `staged` it; then they use a buffer in the
    arena, and a copy thunk follows the caller's `strides`. Both are variables.
    """

    def __init__(
        self, index: int, role: str, name: str, value: Value, device: str, order: MemoryOrder
    ) -> None:
        self._axes = slice(None, None, -1 if order is MemoryOrder.FORTRAN else 1)
        type_ = TensorType(value.dtype, value.shape[self._axes])
        self.name, self.type, self.device, self.order = name, type_, device, order
        self.label = f'{role} "{name}"'
        self.number_type: type | None = None
        self.written = role == "output"
        #: Set on an output that is an updated input: that input's position.
        self.alias: int | None = None
        self.staged = Symbol(0, 1)
        self.strides = tuple(Symbol(INT_MIN, INT_MAX) for _ in type_.shape)
        #: The sizes of the array that the caller passed. Without `out=`, an output's are -1.
        self.sizes = tuple(
            size if role == "input" and isinstance(size, Sym) else Symbol(-1, SIZE_LIMIT)
            for size in type_.shape
        )
        #: Where the array lies while it is staged.
        self.stage = arena_of(device)
        self._own = Allocation.ARGUMENTS.value + index

    @property
    def allocation(self) -> Int:
        is_number = self.number_type and not self.written
        return self._own if is_number else sym.select(self.staged, self.stage, self._own)

    @property
    def variables(self) -> tuple[Sym, ...]:
        return self.staged, *self.strides, *self.sizes

    def guards(self) -> Iterator[Check]:
        """Yields the guards on an input's sizes. If one fails, Python reports what is expected."""
        for given, fixed in zip(self.sizes, self.type.shape, strict=True):
            if isinstance(condition := sym.equal(given, fixed), Sym):
                yield Check(condition, None)

    def room_checks(self) -> Iterator[Check]:
        """Yields the checks that `out=` has room along each axis whose size depends on data."""
        needed, came = (Message.of_type(self.type.dtype, x) for x in (self.type.shape, self.sizes))
        template = "out= for {} is too small: expected room for {}, got {}"
        message = Message(template, (Message.of(self.label), needed, came))
        for room, size in zip(self.sizes, self.type.shape, strict=True):
            fits = sym.either(sym.less(room, 0), sym.at_most(size, room))
            if sym.is_data_dependent(size) and isinstance(fits, Sym):
                yield Check(fits, message)

    def staging(self, stage: BufferSlice, inwards: bool) -> Step:
        own = BufferSlice(
            Buffer(stage.buffer.size, self._own, self.device), stage.dtype, stage.layout
        )
        source, target = (own, stage) if inwards else (stage, own)
        theirs = self.strides[self._axes]
        strides = (theirs, stage.strides) if inwards else (stage.strides, theirs)
        reason = "strided, misaligned or overlapping"
        step = copy_thunk(source, target, reason, only_if=self.staged, strides=strides)
        step.location = self.label
        return step


@dataclass(frozen=True)
class SectionSchedule:
    """A section's steps as they are submitted."""

    section: LoweredSection
    steps: Sequence[Step]
    lifetimes: dict[Buffer, range]
    #: The execute graph before and after `SplitMixedLaunchMemory`.
    mixed: ExecuteGraph
    split: ExecuteGraph

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    def flat_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.commands if isinstance(step, Segment) else [step]


@dataclass(frozen=True)
class Schedule:
    inputs: Sequence[ScheduledParameter]
    outputs: Sequence[ScheduledParameter]
    program: LoweredProgram
    orders: Sequence[SectionSchedule]
    passes: PassLog

    def listed_steps(self) -> Iterator[Step]:
        """The steps of all sections. Reports number them in this order."""
        return (step for order in self.orders for step in order.flat_steps())


def schedule(
    graph: Graph, outputs: Sequence[tuple[str, str]], context: LoweringContext
) -> Schedule:
    """Lowers and schedules `graph`. `outputs` are the name and the device of each output."""
    program = LoweredProgram(len(graph.inputs) + len(outputs))
    inputs, slices = _inputs(graph, program)
    results = []
    for index, (value, (name, device)) in enumerate(zip(graph.outputs, outputs, strict=True)):
        order = MemoryOrder.FORTRAN if index in graph.fortran_outputs else MemoryOrder.ANY
        results.append(
            ScheduledParameter(len(inputs) + index, "output", name, value, device, order)
        )
        results[-1].number_type = graph.scalar_outputs.get(index)
    for index, position in graph.aliases.items():
        results[index].alias = position
    for symbol in (symbol for parameter in (*inputs, *results) for symbol in parameter.variables):
        program.variable(symbol)

    lowering = Lowering(graph, context, program)
    slices += lowering.run(slices, [(result.device, result.allocation) for result in results])
    pairs = list(zip([*inputs, *results], slices, strict=True))
    given = [slice_.buffer for slice_ in slices[: len(inputs)]]
    sections, first, last = program.sections, program.sections[0], program.sections[-1]
    for section in sections:
        if section.moves:
            section.steps.append(program.control_task(section))
    used = {slice_.buffer for s in sections for step in s.steps for slice_ in step.reads}
    if context.debug:
        aliases = (slice_.buffer for parameter, slice_ in pairs if parameter.alias is not None)
        _poison(lowering, {*given, *aliases})
    first.steps[:0] = [
        parameter.staging(slice_, inwards=True)
        for parameter, slice_ in pairs[: len(inputs)]
        if not parameter.number_type and (parameter.written or slice_.buffer in used)
    ]
    delivering: set[str] = set()
    for position, (parameter, slice_) in enumerate(pairs):
        if parameter.written:
            last.steps.append(step := parameter.staging(slice_, inwards=False))
            # Only an output may overlap an input, and a device's later ones follow its first.
            if position >= len(inputs) and step.device not in delivering:
                step.aliases = [buffer for buffer in given if buffer.device == step.device]
                delivering.add(step.device)
    first.checks += (guard for parameter in inputs for guard in parameter.guards())
    lowering.finish()
    last.checks += (check for result in results for check in result.room_checks())

    has_results_there = any(p.written and p.device == context.stream_device for p, _ in pairs)
    running_on = context.stream_device if has_results_there else None
    orders = _orders(sections, given, running_on, context.passes)
    return Schedule(inputs, results, program, orders, context.passes)


def _inputs(
    graph: Graph, program: LoweredProgram
) -> tuple[list[ScheduledParameter], list[BufferSlice]]:
    has_sections = any(isinstance(node.op, Cond | Loop | ReadHost) for node in graph.nodes)
    inputs, slices = [], []
    for index, source in enumerate(graph.inputs):
        parameter = ScheduledParameter(
            index, "input", source.name, source.value, source.device, source.order
        )
        parameter.written = index in graph.updates
        if source.strides:
            parameter.staged, parameter.strides = source.strides[0], source.strides[1:]
        inputs.append(parameter)
        slices.append(slice_ := BufferSlice.new(source.value.type, parameter.device))
        if isinstance(source.example, int | float | complex | np.generic):
            parameter.number_type = type(source.example)
        elif has_sections:
            parameter.stage = program.new_persistent(parameter.stage)
            program.sections[0].persistent[parameter.stage] = parameter.staged * slice_.size
        slice_.buffer.allocation = parameter.allocation
    return inputs, slices


def _orders(
    sections: Sequence[LoweredSection], given: list[Buffer], running_on: str | None, log: PassLog
) -> list[SectionSchedule]:
    """Schedules each section. The call returns without waiting for the GPU `running_on`."""
    gpus = {step.device for section in sections for step in section.steps} - {CPU}
    orders = []
    left_running: set[str] = set()
    for section in sections:
        split = execute_graph.build(section.steps, given)
        log.run(name := "FuseCopyFlows", partial(run_pass, split, name))
        mixed = ExecuteGraph(split.nodes)
        log.run(name := "SplitMixedLaunchMemory", partial(run_pass, split, name))
        devices = {step.device for step in section.steps} - {CPU}
        if section is sections[-1]:
            timeline = Timeline(split, running_on)
            for device in left_running - devices - {running_on}:
                timeline.steps.append(Synchronize(name="wait", device=device, waiter=CPU))
        else:
            # A lone GPU's stream orders the sections, unless a transfer is using the host's memory.
            lone = next(iter(gpus)) if len(gpus) == 1 else None
            timeline = Timeline(split, lone)
            left_running |= devices & {lone}
            if lone and (shares := timeline.shares_host_memory()) != 0:
                timeline.steps.append(
                    Synchronize(name="wait", device=lone, waiter=CPU, only_if=shares)
                )
        for step in section.steps:
            step.node = None  # The node would keep the graph alive, and all replaced weights.
        orders.append(SectionSchedule(section, timeline.steps, timeline.lifetimes(), mixed, split))
    return orders


def _poison(lowering: Lowering, spared: set[Buffer]) -> None:
    """Fills each buffer but the `spared` with NaN before its first write, so stale reads show."""
    seen = set(spared)
    for section in lowering.program.sections:
        steps, section.steps = section.steps, []
        for step in steps:
            for buffer in (slice_.buffer.root for slice_ in step.writes):
                is_new = buffer not in seen and buffer.allocation != Allocation.SUMMARIES
                is_new &= buffer.memory_space is None or buffer.allocation in section.persistent
                if is_new and not isinstance(step, Transfer | Upload):
                    poison = lowering.transfers.on_device(
                        BufferSlice.of_array(POISON), buffer.device
                    )
                    fill = copy_thunk(poison, BufferSlice.of_bytes(buffer, buffer.size), "poison")
                    fill.location = step.location
                    section.steps.append(fill)
                seen.add(buffer)
            section.steps.append(step)
