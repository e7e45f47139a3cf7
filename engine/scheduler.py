"""Puts a graph's tasks between the copies that stage the caller's arrays, and derives lifetimes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..abi import Allocation
from ..graph import symbolic as sym
from ..graph.ir import Graph
from ..graph.layout import Layout
from ..graph.shapes import TensorType
from ..graph.symbolic import INT_MAX, INT_MIN, Int, Symbol
from .lowering import Lowering, Target
from .tasks import Buffer, Slice, Task
from .thunks import copy_thunk

# NaN as a float, and -1 as an integer.
_POISON = np.array(0xFF, np.uint8)


class Parameter:
    """An array or number of the caller's.

    Kernels use an array where it is unless the call `staged` it; then they use a buffer in the
    arena, and a copy thunk follows the caller's `strides`. Both are part of the bind key.
    """

    def __init__(self, index: int, role: str, name: str, type_: TensorType) -> None:
        self.name, self.type = name, type_
        self.label = f'{role} "{name}"'
        self.number_type: type | None = None
        self.written = role == "output"
        #: Of an output: the position of the updated input that it is.
        self.alias: int | None = None
        self.staged = Symbol(0, 1)
        self.strides = tuple(Symbol(INT_MIN, INT_MAX) for _ in type_.shape)
        self._own = Allocation.ARGUMENTS.value + index

    @property
    def allocation(self) -> Int:
        return (
            self._own
            if self.number_type
            else sym.select(self.staged, Allocation.ARENA.value, self._own)
        )

    def staging(self, stage: Slice, inwards: bool) -> Task:
        own = Slice(Buffer(stage.buffer.size, self._own), stage.dtype, stage.layout)
        ends, strides = (own, stage), (self.strides, stage.strides)
        if not inwards:
            ends, strides = ends[::-1], strides[::-1]  # type: ignore[assignment]
        reason = "strided, misaligned or overlapping"
        task = copy_thunk(*ends, reason, only_if=self.staged, strides=strides)
        task.place = self.label
        return task


@dataclass(frozen=True)
class Schedule:
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    tasks: Sequence[Task]

    def lifetimes(self) -> dict[Buffer, range]:
        """For each buffer that is not a constant, the tasks from its first use to its last."""
        lives: dict[Buffer, range] = {}
        for position, task in enumerate(self.tasks):
            for buffer in (slice_.buffer for slice_ in (*task.reads, *task.writes)):
                if buffer.data is None:
                    start = lives[buffer].start if buffer in lives else position
                    lives[buffer] = range(start, position + 1)
        return lives


def schedule(graph: Graph, output_names: Sequence[str], target: Target) -> Schedule:
    inputs, places = [], []
    for index, source in enumerate(graph.inputs):
        parameter = Parameter(index, "input", source.name, source.value.type)
        parameter.written = index in graph.updates
        if type(source.example) in (bool, int, float):
            parameter.number_type = type(source.example)
        inputs.append(parameter)
        places.append(Slice.new(parameter.type))
        places[-1].buffer.allocation = parameter.allocation
    outputs = [
        Parameter(index, "output", name, value.type)
        for index, (name, value) in enumerate(
            zip(output_names, graph.outputs, strict=True), len(inputs)
        )
    ]
    for index, position in graph.aliases.items():
        outputs[index].alias = position

    lowering = Lowering(graph, target)
    results = lowering.run(places, [parameter.allocation for parameter in outputs])
    used = {slice_.buffer for task in lowering.tasks for slice_ in task.reads}
    pairs = list(zip([*inputs, *outputs], [*places, *results], strict=True))
    before = [
        parameter.staging(place, inwards=True)
        for parameter, place in pairs[: len(inputs)]
        if not parameter.number_type and (parameter.written or place.buffer in used)
    ]
    after = [
        parameter.staging(place, inwards=False) for parameter, place in pairs if parameter.written
    ]
    given = {*(place.buffer for place in places), *(results[i].buffer for i in graph.aliases)}
    tasks = _poisoned(lowering.tasks, given) if target.debug else lowering.tasks
    return Schedule(inputs, outputs, [*before, *tasks, *after])


def _poisoned(tasks: Sequence[Task], spared: set[Buffer]) -> list[Task]:
    """Fills each other buffer before its first write, so that reading stale bytes shows."""
    result, seen = [], set(spared)
    for task in tasks:
        for buffer in (slice_.buffer for slice_ in task.writes):
            if buffer not in seen:
                seen.add(buffer)
                whole = Slice(buffer, _POISON.dtype, Layout.dense((buffer.size,)))
                result.append(copy_thunk(Slice.of_array(_POISON), whole, "poison"))
                result[-1].place = task.place
        result.append(task)
    return result
