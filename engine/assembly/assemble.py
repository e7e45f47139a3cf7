"""Assembles a schedule into a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...base import abi
from ...base.abi import record
from ...graph.shapes import Shapes
from ...graph.symbolic import Sym, is_data_dependent
from ..lowering.context import LoweringContext
from ..plan.plan import Plan, PlanParameter
from ..schedule import scheduler
from ..schedule.scheduler import Schedule
from ..tasks.assembler import FaultWriter
from .blueprint import Blueprint
from .spans import settle
from .tables import SectionTables, table


def assemble(
    shapes: Shapes, schedule: Schedule, context: LoweringContext
) -> tuple[Plan, Blueprint]:
    program, sections = schedule.program, list(map(SectionTables, schedule.orders))
    assert isinstance(context.threads, Sym)
    formulas = FaultWriter(program.variables)

    def parameter(given: scheduler.ScheduledParameter, is_output: bool) -> PlanParameter:
        shape, first, last = given.type.shape, sections[0].register, sections[-1].register
        sizes = shape if is_output else ()
        return PlanParameter(
            name=given.name,
            label=given.label,
            device=given.device,
            dtype=given.type.dtype,
            shape=tuple(None if is_data_dependent(n) else formulas.register(n) for n in shape),
            number_type=given.number_type,
            written=given.written,
            order=given.order.value,
            key=program.variable(given.staged),
            sizes=[-1 if is_data_dependent(size) else first(size) for size in sizes],
            final_sizes=list(map(last, sizes)),
            alias=given.alias,
        )

    inputs = [parameter(given, is_output=False) for given in schedule.inputs]
    outputs = [parameter(given, is_output=True) for given in schedule.outputs]
    reads = [
        record(abi.HOST_READ, argument=x.argument, index=x.index, key=program.variable(x.symbol))
        for x in shapes.reads
    ]
    for section in sections:
        section.seal(program)
    spans = settle(buffer for section in sections for buffer in section.constants)
    gpus = sorted({device for section in sections for device in section.accelerators})
    stream_device = context.stream_device or next(iter(gpus), None)
    tasks = (task for section in sections for task in section.tasks)
    owners: Sequence[object] = [task.owner for task in tasks if task.owner is not None]
    plan = Plan(
        inputs=inputs,
        outputs=outputs,
        sections=[section.section(spans, formulas) for section in sections],
        reads=table(reads, abi.HOST_READ),
        threads=program.variable(context.threads),
        variable_count=len(program.variables),
        persistent=program.persistent,
        swapped={
            allocation: formulas.register(size)
            for allocation, size in program.swapped.items()
            if not is_data_dependent(size)
        },
        formulas=formulas.finish(),
        summaries=program.summaries,
        weights=_weight_bytes(schedule),
        devices=sorted({*gpus, *filter(None, [stream_device])}),
        stream_device=stream_device,
        owners=[*owners, context.constants] if stream_device else owners,
    )
    return plan, Blueprint(schedule, sections, tuple(dict.fromkeys(shapes.reasons.values())))


def _weight_bytes(schedule: Schedule) -> dict[str, int]:
    constants = {
        (x.device, *np.lib.array_utils.byte_bounds(x.buffer.data))
        for step in schedule.listed_steps()
        for x in step.reads
        if x.buffer.data is not None
    }
    totals: Counter[str] = Counter()
    for device, low, high in constants:
        totals[device] += high - low
    return dict(totals)
