"""The standard operators as steps of a fused one."""

from __future__ import annotations

from dataclasses import replace

from ...builders.terms import Term
from ..operators.conversion import OperatorCall, only_result

# The latest opset in which Resize, Clip or GroupNormalization changed what it computes.
_OPSET = 21


def standard(call: OperatorCall, operator: str, *inputs: Term | None, **attributes: object) -> Term:
    """Adds a standard `operator` at the location of `call`, and returns its one result."""
    call = call.with_inputs(*(x.value if x else None for x in inputs))
    node = replace(call.node, attributes=attributes, outputs=call.node.outputs[:1])
    return only_result(replace(call, node=node, opset=_OPSET), operator)
