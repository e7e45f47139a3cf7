"""Turns a graph's nodes into tasks over buffers, in place wherever an operand is dead."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...abi import Allocation, Opcode, Stream
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import CPU, Graph, Node, Value
from ...graph.layout import Layout
from ...graph.shapes import TensorType
from ...graph.symbolic import Int, Shape, Sym
from ..devices import registry
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.program import Program, Section
from ..tasks.steps import Step, Transfer, Upload
from .concatenations import Concatenations
from .constants import Constants
from .thunks import copy_thunk, lies_within_buffer

# A concatenation's whole result is alive from when its first part is written. So a part goes
# straight there only if it is made at most this many nodes before, for each part.
_NEAR = 4

#: May emit tasks before those of a node, given its operands. Returns what takes its results after.
Probe = Callable[["Lowering", Node, Sequence[BufferSlice]], Callable[[Sequence[BufferSlice]], None]]


@dataclass(frozen=True)
class LoweringOptions:
    debug: bool
    constants: Constants
    #: The GPU that the caller's stream belongs to.
    stream_device: str | None = None
    probes: Sequence[Probe] = ()
    #: Whether results are searched for NaN, which stale bytes must then not hold.
    checks_finite: bool = False
    #: Whether parts of a concatenation may be written straight into its result.
    embeds: bool = False


class Lowering:
    """The state that kernels' lowering functions work on."""

    def __init__(self, graph: Graph, target: LoweringOptions, program: Program) -> None:
        self.graph, self.target, self.program = graph, target, program
        #: Of users' kernels, which often stand many times in one graph.
        self.fingerprints: dict[object, tuple[str, bool]] = {}
        self._slices: dict[Value, BufferSlice] = {}
        self._moved: dict[tuple[BufferSlice, str], BufferSlice] = {}
        self._uploads: set[Buffer] = set()
        self._position = 0
        self._first = program.sections[-1]
        #: The section from which on each late symbol of this graph has its value.
        self._defined: dict[Sym | None, Section] = {}
        #: The values that the present section has made.
        self._fresh: list[Value] = []
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self._last_use: dict[Value, float] = {}
        self._needed_until: defaultdict[Buffer, float] = defaultdict(float)
        #: The buffers of updated inputs, with the version that each must hold in the end.
        self._homes: dict[Buffer, Value] = {}
        self._checked_shapes = {source.value.shape for source in graph.inputs}
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        #: The position of the node that made each buffer.
        self._births: dict[Buffer, int] = {}
        self.concatenations = Concatenations()
        for position, node in enumerate(graph.nodes):
            for value in node.inputs:
                self._readers[value].append(node)
                self._last_use[value] = position
        self._last_use |= dict.fromkeys(graph.results, math.inf)

    def run(
        self, inputs: Sequence[BufferSlice], allocations: Sequence[tuple[str, Int]]
    ) -> list[BufferSlice]:
        """Lowers the graph. Returns the outputs' slices, each the whole of a given allocation."""
        graph = self.graph
        self._homes = {inputs[position].buffer: v for position, v in graph.updates.items()}
        self._lower_nodes(inputs)
        with graph.at("the outputs"):
            # Outputs may be older versions of what the updates overwrite, so they go first. But
            # one that is an updated input may have that input's memory, so it goes last.
            outputs = {
                index: self._deliver(self.slice_of(value), *allocations[index])
                for index, value in enumerate(graph.outputs)
                if index not in graph.aliases
            }
            self._write_back({inputs[position]: v for position, v in graph.updates.items()})
            for index, position in graph.aliases.items():
                outputs[index] = self._deliver(inputs[position], *allocations[index])
        return [outputs[index] for index in range(len(outputs))]

    def nested(
        self, body: Graph, inputs: Sequence[BufferSlice], lent: Iterable[Buffer]
    ) -> Lowering:
        """Lowers a branch or a loop's body, which must leave the buffers `lent` as they are."""
        inner = Lowering(body, self.target, self.program)
        inner.fingerprints = self.fingerprints
        inner._needed_until |= dict.fromkeys(lent, math.inf)
        inner._lower_nodes(inputs)
        body.location = self.graph.location
        return inner

    def finish(self) -> None:
        """Gives each check to the first section that can make it."""
        for check in self.graph.shapes.checks.values():
            self._defined.get(check.condition.latest, self._first).checks.append(check)

    def open_section(self, section: Section, symbols: Collection[Sym] = ()) -> None:
        """Ends the present section, with what later nodes need of it in cells."""
        for value in self._fresh:
            if self._last_use.get(value, 0) > self._position:
                self._bind(value, self.kept(self._slices[value]), is_fresh=False)
        self._fresh.clear()
        self._moved.clear()
        self.program.sections.append(section)
        self.define(symbols)

    def define(self, symbols: Collection[Sym]) -> None:
        self._defined |= dict.fromkeys(symbols, self.program.sections[-1])

    def kept(self, source: BufferSlice) -> BufferSlice:
        """`source`, where it outlasts the present section."""
        buffer = source.buffer
        if buffer in self._uploads:  # It lies in its segment's parcel.
            whole = BufferSlice.of_bytes(buffer, buffer.size)
            if (whole, buffer.device) not in self._moved:
                self._moved[whole, buffer.device] = self.copy(whole, "it outlasts its section")
            source = replace(source, buffer=self._moved[whole, buffer.device].buffer)
            self._needed_until[source.buffer] = self._needed_until[buffer]
            buffer = source.buffer
        if buffer.memory_space is None and (
            buffer.is_scratch or buffer.allocation == Allocation.PINNED
        ):
            self.program.keep(buffer)
        return source

    def is_movable(self, source: BufferSlice) -> bool:
        """Whether `source` is all of a buffer that may be given another place."""
        return (
            source.buffer.is_scratch and source.fills_buffer and source.buffer not in self._uploads
        )

    def may_overwrite(self, operand: BufferSlice) -> bool:
        return operand.buffer.is_scratch and self._is_dying(operand)

    def lower(self, node: Node) -> Sequence[BufferSlice]:
        for value in node.outputs:
            self._check_size(value.shape)
        operands = list(map(self.slice_of, node.inputs))
        if isinstance(node.op, ops.Scalars):
            numbers, type_ = node.op.numbers, node.output.type
            buffer = Buffer(
                len(numbers) * type_.dtype.itemsize, Allocation.TABLE.value, numbers=numbers
            )
            results = [BufferSlice(buffer, type_.dtype, Layout.dense(type_.shape))]
        elif isinstance(node.op, ops.View):
            results = [self._view(node.op, *operands)]
        elif isinstance(node.op, ops.DeviceCopy):
            is_input = node.inputs[0].node is None
            results = [self._transfer(operands[0], node.op.device, always=not is_input)]
        else:
            device, hosted = node.device or CPU, node.op.host_operands(node)
            kernel = registry.select(node, device)
            for position, operand in enumerate(operands):
                if kernel.format(position) is registry.Format.DENSE:
                    operand = self._dense(operand, f"{node.op.name} takes dense arrays")
                operands[position] = self.on_device(operand, CPU if position in hosted else device)
            watchers = [probe(self, node, operands) for probe in self.target.probes]
            made = kernel.lower(self, node, *operands)
            results = [made] if isinstance(made, BufferSlice) else made
            for watcher in watchers:
                watcher(results)
        for value, result in zip(node.outputs, results, strict=True):
            self._bind(value, result)
        return results

    def emit(self, step: Step) -> None:
        step.location = self.graph.location
        self.program.sections[-1].steps.append(step)

    def is_read(self, value: Value) -> bool:
        return value in self._last_use

    def on_device(self, source: BufferSlice, device: str) -> BufferSlice:
        """For what placement leaves: constants and sizes, which belong to no device."""
        buffer = source.buffer
        if buffer.device == device:
            return source
        if buffer.data is not None and device == CPU:
            return replace(source, buffer=BufferSlice.of_array(buffer.data).buffer)
        if buffer.data is not None:
            address = self.target.constants.address_on(device, buffer.data)
            return replace(source, buffer=replace(buffer, device=device, address=address))
        if (source, device) not in self._moved:
            self._moved[source, device] = self._transfer(source, device, always=True)
            self._needed_until[self._moved[source, device].buffer] = math.inf
        return self._moved[source, device]

    def copy(
        self, source: BufferSlice, reason: str, target: BufferSlice | None = None
    ) -> BufferSlice:
        """Emits a copy thunk, by default to a new buffer."""
        target = target or BufferSlice.new(source.type, source.device)
        inside = sym.every(lies_within_buffer(source), lies_within_buffer(target))
        self.graph.require(inside, "a copy would pass the end of its buffer")
        self.emit(copy_thunk(source, target, reason))
        return target

    def writable(
        self, operands: Sequence[BufferSlice], positions: Sequence[int]
    ) -> list[BufferSlice]:
        """`operands`, where those at `positions` are dense and may be overwritten."""
        result = list(operands)
        for position in positions:
            chosen = result[position]
            is_own = chosen.buffer.is_scratch or chosen.buffer in self._homes
            if not (is_own and self._is_dying(chosen) and chosen.layout.is_dense):
                result[position] = self.copy(chosen, "a new array to update")
                continue
            for other, operand in enumerate(result):
                if other != position and operand.buffer is chosen.buffer:
                    result[other] = self.copy(operand, "it overlaps an updated array")
        return result

    def reusing(self, operands: Sequence[BufferSlice], value: Value) -> BufferSlice:
        """A place for an elementwise result: that of an operand which dies here, or a new one."""
        fresh = BufferSlice.new(value.type, operands[0].device)
        for operand in operands:
            buffer = operand.buffer
            if (
                (buffer.is_scratch or self._homes.get(buffer) is value)
                and buffer not in self._uploads
                and self._is_dying(operand)
                and operand.fills_buffer
                and (operand.shape, operand.dtype.itemsize) == (fresh.shape, fresh.dtype.itemsize)
                and all(other == operand for other in operands if other.buffer is buffer)
            ):
                return BufferSlice(buffer, fresh.dtype, fresh.layout)
        return fresh

    def part_for(self, value: Value, device: str) -> BufferSlice | None:
        """For a kernel that writes at any strides: its result's place in a concatenation."""
        readers = self._readers[value]
        if len(readers) != 1 or self._last_use[value] == math.inf:
            return None
        [reader] = readers
        if not isinstance(reader.op, ops.Concat) or (reader.device or CPU) != device:
            return None
        if sym.is_data_dependent(*reader.output.shape) or not self._is_near(self._position, reader):
            return None
        self._check_size(reader.output.shape)
        return self.concatenations.of(reader).region_of[value]

    def embed(self, part: BufferSlice, region: BufferSlice, node: Any) -> bool:
        """Moves a buffer that has been written into a dense region of another, if that is safe."""
        buffer, whole = part.buffer, region.buffer
        is_dense = sym.product(node.output.shape[: node.op.axis]) == 1
        is_free = self.is_movable(part) and self._is_dying(part) and is_dense
        is_free &= (
            buffer.memory_space is None and whole.memory_space is None and buffer is not whole
        )
        if not (is_free and self._is_near(self._births.get(buffer, -math.inf), node)):
            return False
        self.concatenations.embed(buffer, region)
        return True

    def _is_near(self, position: float, concatenation: Node) -> bool:
        distance = self._positions.get(concatenation, 0) - position
        return self.target.embeds and distance <= _NEAR * len(concatenation.inputs)

    def as_read(self, value: Value) -> BufferSlice:
        """A new place with dense rows, whose other axes are in the order that its reader wants."""
        readers = self._readers[value]
        op = readers[0].op if len(readers) == 1 else None
        if not isinstance(op, ops.Transpose) or op.order[-1] != value.rank - 1:
            return BufferSlice.new(value.type)
        stored = BufferSlice.new(TensorType(value.dtype, op.permute(value.shape)))
        return stored.with_layout(op.inverse.layout(stored.layout))

    def slice_of(self, value: Value) -> BufferSlice:
        if value not in self._slices:
            assert value.data is not None
            self._slices[value] = BufferSlice.of_array(value.data)
        return self._slices[value]

    def _transfer(self, source: BufferSlice, device: str, always: bool) -> BufferSlice:
        """The host's end of a transfer is pinned memory, so that the GPU can reach it later."""
        target, reason = BufferSlice.new(source.type, device), f"{source.device} to {device}"
        if source.device == CPU:
            staging = BufferSlice.new(source.type)
            staging.buffer.allocation = Allocation.PINNED.value
            self.copy(source, "into pinned memory", staging)
            step: Step = Upload(
                source=staging, target=target, always=always, device=device, reads=[staging]
            )
            self._uploads.add(target.buffer)
        else:
            source = self._dense(source, "a transfer takes a dense array")
            step = Transfer(name="peer copy", source=source, target=target, reads=[source])
            step.device, step.stream = device, Stream.UPLOAD
            if device == CPU:
                target.buffer.allocation = Allocation.PINNED.value
                step.name, step.device, step.stream = "download", source.device, Stream.DOWNLOAD
        step.writes, step.reason = [target], reason
        self.emit(step)
        return target

    def _lower_nodes(self, inputs: Sequence[BufferSlice]) -> None:
        graph = self.graph
        for source, slice_ in zip(graph.inputs, inputs, strict=True):
            self._bind(source.value, slice_)
        for self._position, node in enumerate(graph.nodes):
            with graph.at(node.location, node.inputs):
                self.lower(node)
        self._position = len(graph.nodes)

    def _bind(self, value: Value, slice_: BufferSlice, is_fresh: bool = True) -> None:
        self._slices[value] = slice_
        self._births.setdefault(slice_.buffer, self._position)
        self._fresh += [value] * is_fresh
        until = max(self._needed_until[slice_.buffer], self._last_use.get(value, 0))
        self._needed_until[slice_.buffer] = until

    def _is_dying(self, operand: BufferSlice) -> bool:
        return self._needed_until[operand.buffer] <= self._position

    def _view(self, op: ops.View, source: BufferSlice) -> BufferSlice:
        if (layout := op.layout(source.layout)) is None:
            return self._view(op, self._dense(source, "a reshape that strides cannot express"))
        result = source.with_layout(layout)
        if isinstance(op, ops.Reshape) and source.fills_buffer:
            source.buffer.equal_sizes.add(result.count * result.dtype.itemsize)
        return result

    def _dense(self, operand: BufferSlice, reason: str) -> BufferSlice:
        if operand.layout.is_dense:
            return operand
        data = operand.buffer.data
        if (
            data is not None
            and operand.device == CPU
            and operand
            == BufferSlice(operand.buffer, data.dtype, BufferSlice.of_array(data).layout)
        ):
            return BufferSlice.of_array(np.ascontiguousarray(data))
        return self.copy(operand, reason)

    def _check_size(self, shape: Shape) -> None:
        """The shape program's integers wrap, so this multiplies floats."""
        if shape in self._checked_shapes:
            return
        self._checked_shapes.add(shape)
        count: sym.Number = 1.0
        for size in shape:
            count = sym.apply(
                Opcode.FLOAT_MULTIPLY, count, sym.apply(Opcode.TO_FLOAT, sym.maximum(size, 1))
            )
        # Room for the widest element, and for a sum of many buffers.
        fits = sym.apply(Opcode.FLOAT_LESS, count, float(sym.SIZE_LIMIT >> 8))
        self.graph.require(fits, "a result of {:.3g} elements is too large", count)

    def _deliver(self, result: BufferSlice, device: str, allocation: Int) -> BufferSlice:
        result = self.on_device(result, device)
        if not self.is_movable(result) or result.buffer.memory_space is not None:
            result = self.copy(result, "an output needs memory of its own")
        result.buffer.allocation = allocation
        return result

    def _write_back(self, updates: dict[BufferSlice, Value]) -> None:
        pending = {}
        for home, value in updates.items():
            source = self.on_device(self.slice_of(value), home.device)
            if source.buffer is home.buffer and source.fills_buffer:
                continue
            overwritten = source.buffer in self._homes
            pending[home] = (
                self.copy(source, "it overlaps an updated input") if overwritten else source
            )
        for home, source in pending.items():
            self.copy(source, "an update reaches the caller's array", home)
