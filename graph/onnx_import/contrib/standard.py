"""The standard operators as steps of a fused one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...builders.terms import Term
from ..operators.conversion import OperatorCall, only_result

# The latest in which Resize, Clip and GroupNormalization changed what they compute.
_OPSET = 21


def standard(call: OperatorCall, operator: str, *inputs: Term | None, **attributes: Any) -> Term:
    """The result of a node of `operator`, which has nothing of `call` but its location."""
    call = call.with_inputs(*(x.value if x else None for x in inputs))
    node = replace(call.node, attributes=attributes, outputs=call.node.outputs[:1])
    return only_result(replace(call, node=node, opset=_OPSET), operator)
