"""A compiled variant: its sections, and what compiled code must know of its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import abi
from ...abi import Form
from ...graph import symbolic as sym
from ...graph.conversion.watches import Watches
from ...graph.shapes import Evaluator, Shapes, Unknown
from ...graph.symbolic import Sym
from ...graph.tracing.tree import Branch, Static, Tree
from ..lowering.context import LoweringContext
from ..native import loader, routines
from ..schedule.scheduler import Parameter, Schedule
from ..tasks.blocks import Word, as_array, record
from .signature import CallSignature
from .tables import SectionTables, Tables

ENTER = routines.built_in("runtime.entry", "enter")
BIND = routines.built_in("runtime.binding", "bind")
REPLAY = routines.built_in("runtime.replay", "replay")
RUNTIME_ROUTINES = ENTER, BIND, REPLAY


class Plan:
    """Immutable once made, and shared by all frames."""

    def __init__(
        self,
        signature: CallSignature,
        shapes: Shapes,
        schedule: Schedule,
        result: Tree,
        context: LoweringContext,
        watches: Watches | None,
    ) -> None:
        self.signature, self.schedule, self.result = signature, schedule, result
        self.parameters, self.program = [*schedule.inputs, *schedule.outputs], schedule.program
        self.reads, self._watches = shapes.reads, watches
        watched = [record(abi.WATCH, **row._asdict()) for row in watches.rows()] if watches else []
        #: Why it serves only some sizes or numbers, if so.
        self.guards = tuple(dict.fromkeys(shapes.reasons.values()))
        self.sections = list(map(SectionTables, schedule.orders))
        needed = (code for section in self.sections for code in section.codes)
        loader.load([*needed, *RUNTIME_ROUTINES])
        devices = sorted({d for section in self.sections for d in section.accelerators})
        self.stream_device = context.stream_device or next(iter(devices), None)
        self.devices = sorted({*devices, *filter(None, [self.stream_device])})
        #: Whether the size of an output is known only in the last section.
        self.is_data_dependent = any(
            sym.is_data_dependent(*output.type.shape) for output in schedule.outputs
        )
        self._constants = context.constants
        self._tables = tables = Tables()
        parameters = list(map(self._parameter_row, self.parameters))
        reads = [
            record(
                abi.HOST_READ,
                argument=read.argument,
                index=read.index,
                key=self.program.variable(read.symbol),
            )
            for read in self.reads
        ]
        for section in self.sections:
            section.seal(self.program)
        row = record(
            abi.PLAN,
            signature=id(signature),
            watches=tables.of(watched),
            watch_count=len(watched),
            precondition=id(watches),
            form=_form(result),
            input_count=len(schedule.inputs),
            output_count=len(schedule.outputs),
            parameters=tables.of(parameters),
            reads=tables.of(reads),
            read_count=len(reads),
            is_data_dependent=self.is_data_dependent,
            section_count=len(self.sections),
            gpu_count=len(self.devices),
        )
        self.row = as_array(row).view(abi.PLAN)

    def _parameter_row(self, parameter: Parameter) -> list[Word]:
        dtype, shape = parameter.type.dtype, parameter.type.shape
        sizes = shape if parameter in self.schedule.outputs else ()
        first, last = self.sections[0].register, self.sections[-1].register
        return record(
            abi.PARAMETER,
            number_type=id(parameter.number_type) if parameter.number_type else 0,
            dtype=id(dtype),
            kind=ord(dtype.kind),
            itemsize=dtype.itemsize,
            rank=len(shape),
            written=parameter.written,
            order=parameter.order.value,
            key=self.program.variable(parameter.staged),
            sizes=self._tables.of(
                [-1 if sym.is_data_dependent(size) else first(size) for size in sizes]
            ),
            final_sizes=self._tables.of(list(map(last, sizes))),
            padded=sym.is_data_dependent(*sizes[1:]),
            alias=-1 if parameter.alias is None else parameter.alias,
        )


def evaluator(words: Mapping[Sym, int]) -> Evaluator:
    """Gives numbers their values, for messages and reports, from the bits of some symbols."""
    values: dict[Sym, Any] = {
        symbol: float(np.int64(word).view(np.float64)) if symbol.is_float else word
        for symbol, word in words.items()
    }

    def evaluate(number: sym.Number) -> Any:
        try:
            return sym.evaluate(number, values)
        except KeyError:
            return Unknown()

    return evaluate


def _form(result: Tree) -> Form:
    if result is None:
        return Form.ARRAY
    if result == Static(None):
        return Form.NONE
    if isinstance(result, Branch) and result.kind is tuple and not any(result.children):
        return Form.TUPLE
    return Form.NESTED
