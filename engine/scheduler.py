"""From a placed graph to ordered steps: lowering, staging, the execute graph and its streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..abi import Allocation
from ..graph import symbolic as sym
from ..graph.ir import Graph
from ..graph.shapes import TensorType
from ..graph.symbolic import INT_MAX, INT_MIN, Int, Symbol
from . import execute_graph
from .copy_flows import run_pass
from .execute_graph import ExecuteGraph
from .lowering import Lowering, Target
from .streams import Segment, Timeline
from .tasks import Buffer, Slice, Step, Transfer, Upload, arena_of
from .thunks import copy_thunk

# NaN as a float, and -1 as an integer.
_POISON = np.array(0xFF, np.uint8)


class Parameter:
    """An array or number of the caller's.

    Kernels use an array where it is unless the call `staged` it; then they use a buffer in the
    arena, and a copy thunk follows the caller's `strides`. Both are part of the bind key.
    """

    def __init__(self, index: int, role: str, name: str, type_: TensorType, device: str) -> None:
        self.name, self.type, self.device = name, type_, device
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
        if self.number_type:
            return self._own
        return sym.select(self.staged, arena_of(self.device), self._own)

    def staging(self, stage: Slice, inwards: bool) -> Step:
        own = Slice(Buffer(stage.buffer.size, self._own, self.device), stage.dtype, stage.layout)
        source, target = (own, stage) if inwards else (stage, own)
        strides = (self.strides, stage.strides) if inwards else (stage.strides, self.strides)
        reason = "strided, misaligned or overlapping"
        step = copy_thunk(source, target, reason, only_if=self.staged, strides=strides)
        step.place = self.label
        return step


@dataclass(frozen=True)
class Schedule:
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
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


def schedule(graph: Graph, outputs: Sequence[tuple[str, str]], target: Target) -> Schedule:
    """`outputs` are the name and device of each."""
    inputs, places = [], []
    for index, source in enumerate(graph.inputs):
        parameter = Parameter(index, "input", source.name, source.value.type, source.device)
        parameter.written = index in graph.updates
        if type(source.example) in (bool, int, float):
            parameter.number_type = type(source.example)
        inputs.append(parameter)
        places.append(Slice.new(parameter.type, parameter.device))
        places[-1].buffer.allocation = parameter.allocation
    results = [
        Parameter(len(inputs) + index, "output", name, graph.outputs[index].type, device)
        for index, (name, device) in enumerate(outputs)
    ]
    for index, position in graph.aliases.items():
        results[index].alias = position

    lowering = Lowering(graph, target)
    places += lowering.run(places, [(result.device, result.allocation) for result in results])
    pairs = list(zip([*inputs, *results], places, strict=True))
    given = [place.buffer for place in places[: len(inputs)]]
    used = {slice_.buffer for step in lowering.steps for slice_ in step.reads}
    before = [
        parameter.staging(place, inwards=True)
        for parameter, place in pairs[: len(inputs)]
        if not parameter.number_type and (parameter.written or place.buffer in used)
    ]
    after = [
        parameter.staging(place, inwards=False) for parameter, place in pairs if parameter.written
    ]
    for step in after:
        step.aliases = [buffer for buffer in given if buffer.device == step.device]
    spared = {*given, *(place.buffer for parameter, place in pairs if parameter.alias is not None)}
    steps = _poisoned(lowering, spared) if target.debug else lowering.steps

    split = execute_graph.build([*before, *steps, *after], given)
    run_pass(split, "FuseCopyFlows")
    mixed = ExecuteGraph(split.nodes)
    run_pass(split, "SplitMixedLaunchMemory")
    has_results_there = any(p.written and p.device == target.stream_device for p, _ in pairs)
    timeline = Timeline(split, target.stream_device if has_results_there else None)
    return Schedule(inputs, results, timeline.steps, timeline.lifetimes(), mixed, split)


def _poisoned(lowering: Lowering, spared: set[Buffer]) -> list[Step]:
    """Fills each other buffer before a kernel first writes it, so that stale reads show."""
    result, seen = [], set(spared)
    for step in lowering.steps:
        for buffer in (slice_.buffer for slice_ in step.writes):
            if buffer not in seen and not isinstance(step, Transfer | Upload):
                poison = lowering.on_device(Slice.of_array(_POISON), buffer.device)
                result.append(copy_thunk(poison, Slice.of_bytes(buffer, buffer.size), "poison"))
                result[-1].place = step.place
            seen.add(buffer)
        result.append(step)
    return result
