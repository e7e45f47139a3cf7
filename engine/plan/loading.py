"""Gives a plan its addresses in this process, and makes the rows that compiled code reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ...base import abi
from ...base.abi import Form, new_row, record
from ...base.tree import Static, Tree, TreeBranch
from ..native import loader, routines
from ..native.loader import Code
from .plan import Plan, PlanParameter, PlanSection, Target
from .signature import CallSignature

ENTER = routines.built_in("runtime.entry", "enter")
BIND = routines.built_in("runtime.binding", "bind")
REPLAY = routines.built_in("runtime.replay", "replay")
#: Moves and releases the arrays of a summary.
COLLECT = routines.built_in("runtime.control", "collect")


class Precondition(Protocol):
    """The Python values from outside that a plan needs to be as they were."""

    def rows(self) -> Sequence[tuple[int, int, int]]:
        """Returns the `abi.WATCH` rows that compiled code checks."""

    def __call__(self, inputs: Sequence[Any]) -> bool:
        """Whether the plan still holds for `inputs`, although a watch has failed."""


class Tables:
    """Keeps arrays alive for compiled code, which knows only their addresses."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def of(self, rows: Sequence[Any]) -> int:
        return self.keep(np.array(rows, np.int64))


class LoadedPlan:
    """A plan for the calls of one signature. Immutable, and shared by all frames.

    `result` is the structure of the outputs. A plan that this process has compiled has a
    `blueprint` for the reports, at which the runtime never looks.
    """

    def __init__(
        self,
        plan: Plan,
        signature: CallSignature,
        result: Tree,
        precondition: Precondition | None,
        blueprint: Any = None,
    ) -> None:
        self.plan, self.signature, self.result, self.blueprint = plan, signature, result, blueprint
        self.is_data_dependent = plan.is_data_dependent
        self._precondition, self._tables = precondition, Tables()
        loader.load([*_codes(plan), ENTER, BIND, REPLAY])
        self.sections = list(map(self._section_row, plan.sections))
        watched = precondition.rows() if precondition else []
        self.row = new_row(
            abi.PLAN,
            signature=id(signature),
            watches=self._tables.of(watched),
            watch_count=len(watched),
            precondition=id(precondition),
            form=_form(result),
            input_count=len(plan.inputs),
            output_count=len(plan.outputs),
            parameters=self._tables.of(list(map(self._parameter_row, plan.parameters))),
            reads=plan.reads.ctypes.data,
            read_count=len(plan.reads),
            is_data_dependent=self.is_data_dependent,
            section_count=len(plan.sections),
            gpu_count=len(plan.devices),
        )

    def _section_row(self, section: PlanSection) -> np.ndarray:
        tables = dict(section.tables)
        code, tasks = tables["code"], tables["tasks"] = (
            tables["code"].copy(),
            tables["tasks"].copy(),
        )
        registers = [relocation.register for relocation in section.relocations]
        addresses = [address_of(relocation.target) for relocation in section.relocations]
        code["a"][registers] += np.array(addresses, np.int64)
        tasks["function"] = [address_of(kernel) if kernel else 0 for kernel in section.kernels]
        return new_row(
            abi.SECTION,
            flows_at=section.flows_at,
            **{name: self._tables.keep(table) for name, table in tables.items()},
            **{count: len(tables[name]) for name, count in _COUNTS.items()},
        )

    def _parameter_row(self, parameter: PlanParameter) -> list[int]:
        return record(
            abi.PARAMETER,
            number_type=id(parameter.number_type) if parameter.number_type else 0,
            dtype=id(parameter.dtype),
            kind=ord(parameter.dtype.kind),
            itemsize=parameter.dtype.itemsize,
            rank=len(parameter.shape),
            written=parameter.written,
            order=parameter.order,
            key=parameter.key,
            sizes=self._tables.of(parameter.sizes),
            final_sizes=self._tables.of(parameter.final_sizes),
            padded=-1 in parameter.sizes[1:],
            alias=-1 if parameter.alias is None else parameter.alias,
        )


# The column of `abi.SECTION` that has the length of each table.
_COUNTS = {
    "keys": "key_count",
    "code": "code_size",
    "flows": "flow_count",
    "arenas": "arena_count",
    "buffers": "buffer_count",
    "persistent": "persistent_count",
    "words": "word_count",
    "slots": "slot_count",
    "tasks": "task_count",
}


def address_of(target: Target) -> int:
    if isinstance(target, np.ndarray):
        return target.ctypes.data
    return loader.address_of(target) if isinstance(target, Code) else target()


def _codes(plan: Plan) -> Iterator[Code]:
    for section in plan.sections:
        targets = (*section.kernels, *(relocation.target for relocation in section.relocations))
        yield from (target for target in targets if isinstance(target, Code))


def _form(result: Tree) -> Form:
    if result is None:
        return Form.ARRAY
    if result == Static(None):
        return Form.NONE
    if isinstance(result, TreeBranch) and result.kind in (tuple, list) and not any(result.children):
        return Form.TUPLE if result.kind is tuple else Form.LIST
    return Form.NESTED
