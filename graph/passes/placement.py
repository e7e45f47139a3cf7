"""Device placement: gives each node a device, and inserts the fewest copies between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...base.device_names import CPU
from ...errors import UnsupportedError
from .. import ops
from ..contents import ReadHost
from ..ir import Graph, Node, Op, Value
from ..ops.control import Assert
from ..ops.user import Collect, UserCall
from .cleanup import remove_dead_nodes


@dataclass(frozen=True)
class Machine:
    """The devices that placement may use, and which kernels they have."""

    default: str
    #: Where a CUDA kernel runs if nothing else says.
    gpu: str
    outputs: Sequence[str]
    has_kernel: Callable[[Node, str], bool]
    #: Whether to refuse a node that would run on the CPU for lack of a kernel.
    strict: bool = False


def place(graph: Graph, machine: Machine) -> bool:
    before = _outline(graph)
    _assign(graph, machine)
    _Router(graph).route(machine.outputs)
    remove_dead_nodes(graph)
    return _outline(graph) != before


def _outline(graph: Graph) -> list[object]:
    return [(node, node.device, node.inputs) for node in graph.nodes] + [graph.results]


def _computes(node: Node) -> bool:
    return not isinstance(node.op, ops.View | ops.Scalars | ops.OnDevice | ops.DeviceCopy)


def _producer(value: Value) -> Node | None:
    """The node that computes or copies the memory behind `value`."""
    while isinstance(value.op, ops.View | ops.OnDevice):
        [value] = value.operands
    return value.node


def _assign(graph: Graph, machine: Machine) -> None:
    """Gives each node a device.

    By priority: the one asked for, that of a copied operand, that of all readers, the default.
    """
    chosen = {node: node.device for node in graph.nodes if node.device and _computes(node)}
    for node in graph.nodes:
        op = node.op
        asked = op.device if isinstance(op, ops.OnDevice) else getattr(op, "source", None)
        if asked and (producer := _producer(node.inputs[0])):
            chosen.setdefault(producer, asked)

    copied: dict[Node | None, str] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.DeviceCopy):
            copied[node] = node.op.device
        elif node not in chosen and _computes(node):
            sources = (copied.get(_producer(value)) for value in node.inputs)
            if device := next(filter(None, sources), None):
                copied[node] = chosen[node] = device

    readers: defaultdict[Node | None, set[str]] = defaultdict(set)
    wanted = dict(zip(graph.outputs, machine.outputs, strict=False))
    for value in graph.results:
        # What only moves its arrays goes straight to where they are wanted.
        is_moved = isinstance(value.op, Collect) and value in wanted
        readers[_producer(value)].add(wanted[value] if is_moved else machine.default)
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.View | ops.OnDevice | ops.Scalars):
            continue
        shared = next(iter(readers[node])) if len(readers[node]) == 1 else machine.default
        device = chosen.get(node, shared) if _computes(node) else machine.default
        for value in node.inputs:
            readers[_producer(value)].add(CPU if isinstance(node.op, Collect) else device)
        if _computes(node):
            node.device = _with_kernel(node, device, machine)


def _with_kernel(node: Node, device: str, machine: Machine) -> str:
    other = machine.gpu if device == CPU else CPU
    if machine.has_kernel(node, device) or not machine.has_kernel(node, other):
        return device
    # Users' own code for the host was never meant for a GPU, and a number is not worth a launch.
    is_meant = isinstance(node.op, UserCall | ReadHost | Assert)
    if other == CPU and machine.strict and not is_meant:
        problem = f"{node.op.name} has no kernel on {device}, and strict=True refuses the CPU"
        raise UnsupportedError(f"{node.location}: {problem}; ask for the CPU with tl.on_device")
    if other == CPU:
        node.location += f", on the CPU for lack of a kernel on {device}"
    return other


class _Router:
    """Rebuilds the graph with the copies that its readers need, and no others.

    Every copy starts from the original, so a chain collapses and a round trip cancels.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._originals: dict[Value, Value] = {}
        #: None for constants and sizes, which lowering puts wherever they are read.
        self._devices: dict[Value, str | None] = {s.value: s.device for s in graph.inputs}
        self._copies: dict[tuple[Value, str], Value] = {}
        #: How many elements the slices of each value have together, in the call being compiled.
        self._sliced = Counter[Value]()

    def route(self, output_devices: Sequence[str]) -> None:
        graph = self._graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if isinstance(node.op, ops.Slice):
                self._sliced[node.inputs[0]] += graph.shapes.example(node.output.size)
        for node in nodes:
            self._route(node)
        graph.location = "the outputs"
        graph.outputs = list(map(self._bring, graph.outputs, output_devices))
        graph.updates = {
            i: self._bring(v, graph.inputs[i].device) for i, v in graph.updates.items()
        }

    def _route(self, node: Node) -> None:
        self._graph.location, op = node.location, node.op
        # A view of a copy stays one if an earlier placement made it.
        if not (isinstance(op, ops.View) and node.device):
            node.inputs = tuple(self._originals.get(value, value) for value in node.inputs)
        if isinstance(op, ops.OnDevice | ops.DeviceCopy):
            [source] = node.inputs
            self._originals[node.output] = source
            if isinstance(op, ops.OnDevice) or self._devices.get(source) in (None, op.device):
                return
            node.device = op.device
            if self._copies.setdefault((source, op.device), node.output) is not node.output:
                return
        elif isinstance(op, ops.View):
            node.device = self._devices.get(node.inputs[0])
        elif node.device:
            hosted = op.host_operands(node)
            wanted = (CPU if i in hosted else node.device for i in range(len(node.inputs)))
            node.inputs = tuple(map(self._bring, node.inputs, wanted))
        self._devices |= dict.fromkeys(node.outputs, node.device)
        self._graph.nodes.append(node)

    def _bring(self, value: Value, device: str) -> Value:
        value, views = self._originals.get(value, value), []
        # A view is taken on arrival, so that all views share one copy. But slices may be less to
        # move, unless the whole is there already.
        while self._is_elsewhere(value, device) and isinstance(value.op, ops.View):
            [whole] = value.operands
            is_less = self._sliced[whole] < self._graph.shapes.example(whole.size)
            if isinstance(value.op, ops.Slice) and is_less and (whole, device) not in self._copies:
                break
            views.append(value)
            value = self._originals.get(value.operands[0], value.operands[0])
        if self._is_elsewhere(value, device):
            self._add_copy(value, ops.DeviceCopy(device), value, device)
        arrived = self._copies.get((value, device), value)
        for view in reversed(views):
            assert view.op is not None
            arrived = self._add_copy(view, view.op, arrived, device)
        return arrived

    def _is_elsewhere(self, value: Value, device: str) -> bool:
        return (
            self._devices.get(value) not in (None, device) and (value, device) not in self._copies
        )

    def _add_copy(self, original: Value, op: Op, operand: Value, device: str) -> Value:
        node = self._graph.add_node(op, operand)
        node.device = self._devices[node.output] = device
        self._copies[original, device] = node.output
        return node.output
