"""Records the nodes of a function, and finds those between its arguments and its results."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..contents import ReadHost
from ..ir import Node, Value
from ..ops.control import Control, Loop
from ..ops.derivatives import Mark
from ..ops.heaps import HeapAccess, Load, Store
from ..ops.user import Collect, UserCall
from ..passes.cleanup import merge_common_nodes
from ..passes.updates import compose_updates
from ..tracing.recorder import graph, recorder
from .bodies import bodies_of, inputs_of, operands_of, reached, results_of, state_count, within
from .cleanup import tidy
from .rules import STEPS, is_inexact, key_of, not_differentiable, selects_by_mask


class Recording:
    """The recorded `nodes` of a function that computes `results` from `variables`.

    `home` is the list of the graph's nodes that they lie in.
    """

    def __init__(self) -> None:
        self.home = graph().nodes
        self.nodes: list[Node] = []
        self.variables: list[Value] = []
        self.results: list[Value] = []

    def variable(self, value: Value) -> Value:
        """Returns `value` marked as a variable. Its other uses add nothing to the derivative."""
        self.variables.append(graph().add(Mark(1), value, value))
        return self.variables[-1]


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Records the nodes that the `with` block adds, as a function to differentiate."""
    made, trace = Recording(), recorder()
    trace.tidy, start = tidy, graph().add_node(Mark(0))
    with trace.setting(is_differentiating=True):
        yield made
    marks = {variable.node for variable in made.variables}
    made.nodes = [x for x in made.home[made.home.index(start) + 1 :] if x not in marks]
    for body in [body for node in within(made.nodes) for body in bodies_of(node)]:
        merge_common_nodes(body)
        compose_updates(body)


def new_heap() -> Value:
    """Opens a heap at the start of the graph, so that even existing nodes may use it."""
    handle, nodes = recorder().new_heap(), recorder().scopes[0].nodes
    nodes.insert(0, nodes.pop())
    return handle


class Activity:
    """Activity analysis: the values that depend on a variable and that a result depends on.

    A heap counts as one value, which its handle stands for.
    """

    def __init__(
        self, nodes: Sequence[Node], variables: Iterable[Value], results: Iterable[Value]
    ) -> None:
        self._readers: defaultdict[Value | sym.Sym, list[Value | sym.Sym]] = defaultdict(list)
        self._sources: defaultdict[Value | sym.Sym, list[Value | sym.Sym]] = defaultdict(list)
        self._outer: dict[Value, Value] = {}
        every = list(within(nodes))
        for node in every:
            self._connect(node)
        varied = reached(variables, self._readers)
        self._active = varied & reached(results, self._sources)
        for node in every:
            if isinstance(node.op, ops.Bitcast) and node.inputs[0] in varied and not _is_pair(node):
                what = f"a view of {node.inputs[0].dtype} as {node.output.dtype}"
                raise not_differentiable(node, what)
        self.heaps = {
            self.heap_of(x): None for x in every if isinstance(x.op, Load) and x.output in self
        }
        choices = (x for x in every if x.op == ops.Elementwise("where") or selects_by_mask(x))
        #: The values from which `np.where` or a mask may drop elements.
        self.masked = reached((x for node in choices for x in _inexact(node.inputs)), self._sources)
        self._require_own_heaps(every)

    def __contains__(self, value: object) -> bool:
        return value in self._active

    def origin(self, value: Value) -> Value:
        """Returns the outer value if a body has captured it as `value`, or else `value`."""
        return self._outer.get(value, value)

    def heap_of(self, node: Node) -> Value:
        return self.origin(node.inputs[0])

    def involves(self, node: Node) -> bool:
        """Whether a derivative passes through the node."""
        return any(
            self.heap_of(x) in self
            if isinstance(x.op, Store)
            else any(y in self for y in _inexact(x.outputs))
            for x in within([node])
        )

    def _link(self, sources: Iterable[Value | sym.Sym], targets: Sequence[Value | sym.Sym]) -> None:
        for source in sources:
            self._readers[source] += targets
            for target in targets:
                self._sources[target].append(source)

    def _connect(self, node: Node) -> None:
        inputs, outputs = _inexact(node.inputs), _inexact(node.outputs)
        match op := node.op:
            case Control():
                self._connect_bodies(node, op)
            case Store():
                self._link(inputs, [self.heap_of(node)])
            case Load():
                self._link([self.heap_of(node)], outputs)
            case ReadHost():
                self._link(inputs, op.symbols)
            case ops.Scalars():
                parts: set[sym.Sym] = set()
                for number in filter(sym.is_float, op.numbers):
                    parts.update(sym.in_dependency_order(number, parts))
                self._link(parts, outputs)
            case Mark():
                self._link(_inexact(node.inputs[: op.sources]), outputs)
            case UserCall() if op.allocated:
                self._link(inputs, [*outputs, node.outputs[-1 - len(op.updated)]])
            case Collect():
                self._link(node.inputs, outputs)
            case _ if key_of(node) not in STEPS:
                self._link(inputs, outputs)

    def _connect_bodies(self, node: Node, op: Control) -> None:
        count = state_count(node)
        for body in op.bodies:
            inputs = inputs_of(body)
            pairs = list(zip(operands_of(node), inputs, strict=True))
            self._outer |= {inner: self.origin(outer) for outer, inner in pairs[count:]}
            if isinstance(op, Loop):
                pairs += zip(results_of(node, body), inputs, strict=False)
            pairs += zip(inputs[:count] or results_of(node, body), node.outputs, strict=True)
            for source, target in pairs:
                self._link(_inexact([source]), [target])

    def _require_own_heaps(self, every: Sequence[Node]) -> None:
        """Refuses a list that is also filled outside the function: those items have no tape."""
        if not self.heaps:
            return
        own = set(every)
        outer = (x for scope in recorder().scopes for x in scope.nodes if x not in own)
        for node in outer:
            if isinstance(node.op, HeapAccess | Control) and self.heaps.keys() & set(node.inputs):
                if node.outputs and isinstance(node.op, Load):
                    continue
                what = "a list that is also filled outside the function"
                raise not_differentiable(node, what, "build the list inside the function")


def _inexact(values: Iterable[Value]) -> list[Value]:
    return [x for x in values if x.data is None and is_inexact(x.dtype)]


def _is_pair(node: Node) -> bool:
    """Whether a bitcast only splits complex numbers into their parts, or joins those."""
    dtypes = node.inputs[0].dtype, node.output.dtype
    return all(x.kind in "fc" for x in dtypes) and len({np.finfo(x).dtype for x in dtypes}) == 1
