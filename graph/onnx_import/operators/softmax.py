"""ONNX's softmax and its relatives."""

from __future__ import annotations

from ... import ops
from ... import symbolic as sym
from ...builders import build
from ...builders.rewriting import operands_of, pairs_of
from ...builders.softmax import log_softmax, log_sum_exp_of_shifted
from ...builders.terms import Term
from .conversion import OperatorCall, converts


def _axes(call: OperatorCall) -> tuple[int, ...]:
    """Returns the axes to normalise over. Before opset 13, those are all from `axis` on."""
    return (call.axis(-1),) if call.opset >= 13 else tuple(range(call.axis(1), call[0].rank))


@converts("Softmax")
def _softmax(call: OperatorCall) -> Term:
    return call.term(0).then(ops.Softmax(_axes(call)))


@converts("LogSoftmax")
def _log_softmax(call: OperatorCall) -> Term:
    return log_softmax(call.term(0), _axes(call))


@converts("Log")
def _log(call: OperatorCall) -> Term:
    """Converts Log. Where it ends a spelled-out log-softmax, it is as accurate as LogSoftmax."""
    total = call.term(0)
    if isinstance(op := total.value.op, ops.Reduce) and op == ops.Reduce("add", op.axes):
        for shifted in operands_of(total.value.operands[0], "exp"):
            for x, peak in pairs_of(shifted, "subtract"):
                if (peak.op, peak.operands) == (ops.Reduce("maximum", op.axes), (x,)):
                    return log_sum_exp_of_shifted(total.like(shifted), op.axes)
    return total.apply("log")


@converts("Hardmax")
def _hardmax(call: OperatorCall) -> Term:
    graph, x, axes = call.graph, call.term(0), _axes(call)
    axis, size = axes[0], sym.product(x.shape[axis] for axis in axes)
    rows = x.reshape(*x.shape[:axis], size, *x.shape[axes[-1] + 1 :])
    first = build.find_extreme(graph, "maximum", rows.value, axis, keep=True)
    hot = Term.positions(graph, size, axis, rows.rank).apply("equal", first)
    return hot.cast(x.dtype).reshape(*x.shape)
