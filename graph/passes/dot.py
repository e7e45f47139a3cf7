"""Prints a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from ...base.messages import describe
from ..ir import Graph, Value
from ..ops.control import Control


def as_dot(graph: Graph) -> str:
    """Returns `graph` in DOT, at the sizes of the call being compiled. Bodies are clusters."""
    lines = ["digraph {", '  node [shape=box, fontname="sans-serif"];', *_lines(graph, "n"), "}"]
    return "\n".join(lines) + "\n"


def _quoted(*lines: str) -> str:
    """Returns a DOT string of `lines`, fully escaped, since names come from models."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    plain = ("".join(c if c.isprintable() else " " for c in line) for line in lines if line)
    return '"' + "\\n".join(line.translate(escapes) for line in plain) + '"'


def _lines(graph: Graph, prefix: str) -> Iterator[str]:
    names: dict[Value, str] = {}

    def edge(value: Value, target: str) -> Iterator[str]:
        if value not in names:
            names[value] = f"{prefix}c{len(names)}"
            text = str(value.data) if value.rank == 0 else "constant"
            yield f"  {names[value]} [shape=plaintext, label={_quoted(text)}];"
        type_ = describe(value.dtype, list(map(graph.shapes.known, value.shape)))
        yield f"  {names[value]} -> {target} [label={_quoted(type_)}];"

    for number, source in enumerate(graph.inputs):
        names[source.value] = name = f"{prefix}i{number}"
        yield f"  {name} [shape=ellipse, label={_quoted(source.name or f'input {number}')}];"
    for number, node in enumerate(graph.nodes):
        name = f"{prefix}{number}"
        yield f"  {name} [label={_quoted(node.op.name, node.location, node.device or '')}];"
        for value in node.inputs:
            yield from edge(value, name)
        names |= dict.fromkeys(node.outputs, name)
        for side, body in enumerate(node.op.bodies if isinstance(node.op, Control) else ()):
            yield f"  subgraph cluster_{name}_{side} {{"
            yield f"    label={_quoted(f'body {side} of {node.location}')};"
            yield from (f"  {line}" for line in _lines(body, f"{name}_{side}_"))
            yield "  }"
    for number, value in enumerate(graph.results):
        yield f"  {prefix}o{number} [shape=ellipse, label={_quoted(f'result {number}')}];"
        yield from edge(value, f"{prefix}o{number}")
