"""ONNX Runtime's LSTM with weights in bytes.

The hidden state is quantised anew at each step, by the range of the whole batch. The kernel for
recurrent layers takes each sequence through all steps alone, so this is a loop in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ... import ops
from ...builders import build, control
from ...builders.terms import Term
from ...ir import Value, constant
from ...ops.sequential import Activation
from ...symbolic import Int
from ..operators.checks import ranked_input, shaped_input, within
from ..operators.conversion import OperatorCall, converts, only_result
from ..operators.recurrent import recurrence_of
from .operands import byte_input
from .quantized_products import dynamic_product

#: The activations that are also operators.
_OPERATORS = {
    name.lower(): name
    for name in (
        *("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"),
        *("Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"),
    )
}


@converts("com.microsoft::DynamicQuantizeLSTM")
def _quantized_lstm(call: OperatorCall) -> list[Term]:
    op = recurrence_of(call, "LSTM")
    for position in range(3):
        ranked_input(call, position, 3)
    directions = [_Direction(call, op, number).outputs() for number in range(len(op.backward))]
    return [
        _stacked(parts, axis)
        for axis, parts in zip((1, 0, 0), zip(*directions, strict=True), strict=True)
    ]


def _stacked(parts: Sequence[Term], axis: int) -> Term:
    first, *rest = (x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts)
    return first.join(axis, *rest)


class _Direction:
    def __init__(self, call: OperatorCall, op: ops.Recurrence, number: int) -> None:
        self._call, self._op, self._number = call, op, number
        self._units = call[2].shape[1]
        steps, batch, _ = call[0].shape
        self._lengths = (
            within(shaped_input(call, 4, batch), steps + 1)
            if call.optional(4)
            else Term.number(call.graph, steps, np.int64).expand(batch)
        )

    def outputs(self) -> list[Term]:
        """Returns each step's hidden state, and then the last hidden state and the last cell."""
        call, graph, units, x = self._call, self._call.graph, self._units, self._call.term(0)
        steps, batch, _ = x.shape
        if call.optional(4):  # Steps that no sequence has do not count for the range.
            longest = self._lengths.reduce("maximum", [0])
            x = (Term.positions(graph, steps, 0, 3) < longest).choose(x, 0)
        projected = dynamic_product(call, self._ordered(x), *self._weights(1, 8))
        if call.optional(3):
            biases = self._own(3, 8 * units).reshape(2, 4 * units)
            projected = projected + (biases.entry(0, 0) + biases.entry(0, 1))
        recurrent, lengths = self._weights(2, 10), self._lengths.reshape(batch, 1)

        def trip(state: Sequence[Value]) -> tuple[Value, list[Value]]:
            step, hidden, cell, rows = map(x.like, state)
            is_active = step < lengths
            # A sequence that has ended counts for the range just once more.
            read = (step <= lengths).choose(hidden, 0) if call.optional(4) else hidden
            gates = projected.take(step, 0) + dynamic_product(call, read, *recurrent)
            new_hidden, new_cell = self._cell(gates, cell)
            rows = rows.then(ops.Scatter(0), step, is_active.choose(new_hidden, 0))
            hidden, cell = is_active.choose(new_hidden, hidden), is_active.choose(new_cell, cell)
            return control.TRUE, [term.value for term in (step + 1, hidden, cell, rows)]

        zero = x.like(0)
        initial = (
            self._own(position, batch, units)
            if call.optional(position)
            else zero.expand(batch, units)
            for position in (5, 6)
        )
        state = [
            constant(0, np.int64),
            *(s.value for s in (*initial, zero.expand(steps, batch, units))),
        ]
        results = control.loop(graph, build.scalars(graph, [steps]), control.TRUE, state, trip)
        _, hidden, cell, rows = map(x.like, results)
        return [self._ordered(rows), *((lengths > 0).choose(last, 0) for last in (hidden, cell))]

    def _own(self, position: int, *shape: Int) -> Term:
        """Returns this direction's part of an input."""
        whole = shaped_input(self._call, position, len(self._op.backward), *shape)
        return whole.entry(0, self._number)

    def _weights(self, position: int, scale_position: int) -> tuple[Term, Term, Term]:
        """Returns quantised weights with their scale and zero point, which may be per column."""
        depth, width = byte_input(self._call, position).shape[1], 4 * self._units
        columns = (width,) if self._call[scale_position].rank == 2 else ()
        scale, zero = (self._own(scale_position + offset, *columns) for offset in (0, 1))
        return self._own(position, depth, width), scale, zero

    def _ordered(self, x: Term) -> Term:
        """Reverses each sequence of `x` in time if this direction runs backward."""
        if not self._op.backward[self._number]:
            return x
        return only_result(self._call.with_inputs(x.value, self._lengths.value), "ReverseSequence")

    def _cell(self, gates: Term, cell: Term) -> tuple[Term, Term]:
        """Returns the next hidden state and cell."""
        units, clip = self._units, self._op.clip
        gate, candidate, squash = self._op.activations[self._number]

        def activated(function: Activation, number: int, peeped: Term | None = None) -> Term:
            x = gates.narrow(1, number * units, units)
            if peeped and self._call.optional(7):
                x = x + self._own(7, 3 * units).narrow(0, number * units, units) * peeped
            return self._apply(function, x if clip is None else x.clip(-clip, clip))

        taken = activated(gate, 0, cell)
        kept = 1 - taken if self._op.alternative else activated(gate, 2, cell)
        cell = kept * cell + taken * activated(candidate, 3)
        return activated(gate, 1, cell) * self._apply(squash, cell), cell

    def _apply(self, function: Activation, x: Term) -> Term:
        if function.name not in _OPERATORS:
            raise self._call.unsupported(f"the activation {function.name}")
        call = self._call.with_inputs(x.value)
        attributes = dict(zip(("alpha", "beta"), function.parameters, strict=False))
        call = replace(call, node=replace(call.node, attributes=attributes))
        return only_result(call, _OPERATORS[function.name])
