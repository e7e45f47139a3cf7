"""ONNX's branches and loops."""

from __future__ import annotations

from ..contents import integers
from ..ir import Value
from .conversion import Call, converts


@converts("If")
def _if(call: Call) -> list[Value]:
    [condition] = integers(call.graph, call[0], "the condition")
    return call.subgraph("then_branch" if call.graph.shapes.guard(condition) else "else_branch")
