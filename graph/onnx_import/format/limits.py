"""What a model may ask for. Each limit is far above real models, and is checked early."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ....errors import UnsupportedError
from ...ir import Graph

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

MOST_RANK = 32
#: The depth of subgraphs. A loop's body is converted a few times for each loop around it.
MOST_NESTING = 8
MOST_CALL_DEPTH = 32
#: A model's nodes, with each call of a function counted as its body.
MOST_NODES = 250_000
#: The graph's nodes for one variant, and the tensors in a sequence.
MOST_CONVERTED, MOST_ITEMS = 1_000_000, 10_000
# The graph's nodes for one node of the model, and the extra for each of its inputs and outputs.
_MOST_PER_NODE, _MOST_PER_PORT = 25_000, 20
#: The size of a tensor that the file does not hold element by element.
MOST_SPARSE_BYTES = 1 << 31


def require_at_most(location: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(f"{location}: expected at most {limit:,} {what}, got {count:,}")


@contextlib.contextmanager
def bounded_expansion(graph: Graph, ports: int) -> Iterator[None]:
    """Stops a converter whose work grows with an attribute or a rank. Bodies count apart."""
    outer, before = graph.most_added, graph.added
    graph.most_added = before + _MOST_PER_NODE + _MOST_PER_PORT * ports
    try:
        yield
    finally:
        graph.most_added = outer + graph.added - before


def require_bounded(model: ModelProto, name: str) -> None:
    """Refuses a model with too many nodes, or whose subgraphs or calls nest too deeply.

    It measures each function once, however often nested calls would inline it.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    #: By function: its nodes, and how deep its subgraphs and its calls go.
    measured: dict[tuple[str, str, str], tuple[int, int, int]] = {}

    def measure(nodes: Iterable[NodeProto], nesting: int, calls: int) -> tuple[int, int, int]:
        require_at_most(name, nesting, MOST_NESTING, "levels of subgraphs")
        require_at_most(name, calls, MOST_CALL_DEPTH, "levels of function calls")
        total = deepest = longest = 0
        for node in nodes:
            total += 1
            for graph in (item.g for item in node.attribute if item.type == item.GRAPH):
                count, levels, chain = measure(graph.node, nesting + 1, calls)
                total, deepest, longest = (
                    total + count,
                    max(deepest, levels + 1),
                    max(longest, chain),
                )
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = 0, 0, 0  # The reader refuses a function that calls itself.
                    measured[key] = measure(functions[key].node, nesting, calls + 1)
                count, levels, chain = measured[key]
                total, deepest, longest = (
                    total + count,
                    max(deepest, levels),
                    max(longest, chain + 1),
                )
            require_at_most(name, total, MOST_NODES, "nodes")
        require_at_most(name, deepest, MOST_NESTING, "levels of subgraphs")
        require_at_most(name, longest, MOST_CALL_DEPTH, "levels of function calls")
        return total, deepest, longest

    measure(model.graph.node, 0, 0)
