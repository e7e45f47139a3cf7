"""Walks a graph, and hands each node to its kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.abi import Allocation
from ...base.device_names import CPU
from ...graph import ops
from ...graph.contents import ReadHost
from ...graph.ir import Node
from ...graph.layout import Layout
from ...graph.ops.control import Cond, Loop
from ...graph.symbolic import Int
from ..targets.interface import find_kernel, select_kernel
from ..targets.kernels import Format
from ..tasks.buffers import Buffer, BufferSlice
from . import control
from .emitter import Emitter
from .scope import LoweringScope

# These need no kernel: they are made of copy thunks and control tasks.
_Structural = ops.Concat | Cond | Loop | ReadHost


def has_kernel(node: Node, device: str) -> bool:
    if isinstance(node.op, _Structural):
        return device == CPU or not isinstance(node.op, ReadHost)
    return find_kernel(node, device) is not None


class Lowering(LoweringScope):
    def run(
        self, inputs: Sequence[BufferSlice], targets: Sequence[tuple[str, Int]]
    ) -> list[BufferSlice]:
        """Lowers the graph, and returns its outputs' slices.

        `targets` are the device and the allocation of each output.
        """
        graph, aliasing = self.graph, self.aliasing
        aliasing.expect((inputs[position], value) for position, value in graph.updates.items())
        self.lower_nodes(inputs)
        with graph.at("the outputs"):
            # Outputs may be older versions of what the updates overwrite, so they go first. But
            # one that is an updated input may have that input's memory, so it goes last.
            outputs = {
                index: aliasing.deliver(self.liveness.slice_of(value), *targets[index])
                for index, value in enumerate(graph.outputs)
                if index not in graph.aliases
            }
            aliasing.write_back()
            for index, position in graph.aliases.items():
                outputs[index] = aliasing.deliver(inputs[position], *targets[index])
        return [outputs[index] for index in range(len(outputs))]

    def lower(self, node: Node) -> Sequence[BufferSlice]:
        for value in node.outputs:
            self.writer.check_size(value.shape)
        operands = list(map(self.liveness.slice_of, node.inputs))
        results: Sequence[BufferSlice]
        match node.op:
            case ops.Scalars(numbers=numbers):
                dtype, shape = node.output.dtype, node.output.shape
                size = len(numbers) * dtype.itemsize
                buffer = Buffer(size, Allocation.TABLE.value, numbers=numbers)
                results = [BufferSlice(buffer, dtype, Layout.dense(shape))]
            case ops.View():
                results = [self.view(node.op, *operands)]
            case ops.DeviceCopy(device=device):
                is_input = node.inputs[0].node is None
                results = [self.transfers.transfer(operands[0], device, always=not is_input)]
            case _:
                results = self._compute(node, operands)
        for value, result in zip(node.outputs, results, strict=True):
            self.liveness.assign(value, result)
        return results

    def lower_nodes(self, inputs: Sequence[BufferSlice]) -> None:
        graph, liveness = self.graph, self.liveness
        for source, slice_ in zip(graph.inputs, inputs, strict=True):
            liveness.assign(source.value, slice_)
        for liveness.position, node in enumerate(graph.nodes):
            with graph.at(node.location, node.inputs):
                self.lower(node)
        liveness.position = len(graph.nodes)

    def view(self, op: ops.View, source: BufferSlice) -> BufferSlice:
        if (layout := op.layout(source.layout)) is None:
            dense = self.writer.dense(source, "a reshape that strides cannot express")
            return self.view(op, dense)
        result = source.with_layout(layout)
        if isinstance(op, ops.Reshape) and source.fills_buffer:
            source.buffer.equal_sizes.add(result.size)
        return result

    def _compute(self, node: Node, operands: list[BufferSlice]) -> Sequence[BufferSlice]:
        emitter, hosted = Emitter(self, node), node.op.host_operands(node)
        is_structural = isinstance(node.op, _Structural)
        kernel = None if is_structural else select_kernel(node, emitter.device)
        for position, operand in enumerate(operands):
            if kernel and kernel.format(position) is Format.DENSE:
                operand = self.writer.dense(operand, f"{node.op.name} takes dense arrays")
            device = CPU if position in hosted else emitter.device
            operands[position] = self.transfers.on_device(operand, device)
        afterwards = [probe(emitter, node.op, operands) for probe in self.context.probes]
        made = (
            kernel.lower(emitter, node.op, *operands)
            if kernel
            else self._lower_structural(node, operands)
        )
        results = [made] if isinstance(made, BufferSlice) else made
        for finish_probe in afterwards:
            finish_probe(results)
        return results

    def _lower_structural(
        self, node: Node, operands: Sequence[BufferSlice]
    ) -> Sequence[BufferSlice]:
        match node.op:
            case Cond():
                return control.lower_cond(self, node, node.op, *operands)
            case Loop():
                return control.lower_loop(self, node, node.op, *operands)
            case ReadHost():
                return control.lower_read(self, node, node.op, *operands)
        assert isinstance(node.op, ops.Concat)
        return [self.concatenations.lower(node, node.op, operands)]
