"""ONNX's recurrent layers: one matrix product for all the steps' inputs, then the steps."""

from __future__ import annotations

import numpy as np

from ... import ops
from ...builders.terms import Term
from ...ir import Value
from .conversion import OperatorCall, converts

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
#: The defaults of each activation's alpha and beta, as far as it has them.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@converts(*_USUAL)
def _recurrent_layer(call: OperatorCall) -> list[Term]:
    op, graph = recurrence_of(call, call.node.operator), call.graph
    x, weights, recurrent = map(call.term, range(3))
    is_batch_first = call.attribute("layout", 0)

    def time_first(term: Term) -> Term:
        return term.transpose(1, 0, 2) if is_batch_first else term

    steps, batch, _ = (x := time_first(x)).shape
    directions, units, zero = len(op.backward), recurrent.shape[2], x.like(0)
    width = op.gates * units
    projected = x @ weights.reshape(directions * width, weights.shape[2]).transpose(1, 0)
    extras = call.optional_term(7) or zero.expand(directions, op.extra_gates * units)
    if biases := call.optional_term(3):
        outer, inner = (biases.reshape(directions, 2, width).entry(1, half) for half in range(2))
        if op.cell == "GRU":  # The reset gate may scale the candidate's inner bias.
            extras = inner.narrow(1, 2 * units, units)
            inner = inner.narrow(1, 0, 2 * units).pad(1, 0, units)
        projected = projected + (outer + inner).reshape(directions * width)
    lengths = call.optional_term(4) or Term.number(graph, steps, np.int64).expand(batch)
    states = (
        time_first(given) if given else zero.expand(directions, batch, units)
        for given in map(call.optional_term, (5, 6) if op.cell == "LSTM" else (5,))
    )
    operands = (
        projected.reshape(steps, batch, directions, width),
        recurrent.transpose(0, 2, 1),
        extras,
        lengths.cast(np.int64),
        *states,
    )
    results: tuple[Value, ...] = graph.add_node(op, *(term.value for term in operands)).outputs
    hidden, *finals = map(x.like, results)
    return [hidden.transpose(2, 0, 1, 3) if is_batch_first else hidden, *map(time_first, finals)]


def recurrence_of(call: OperatorCall, cell: str) -> ops.Recurrence:
    backward = _BACKWARD[call.choice("direction", *_BACKWARD)]
    each, count = len(_USUAL[cell]), len(_USUAL[cell]) * len(backward)
    names = call.attribute("activations", _USUAL[cell] * 2)
    call.graph.require(int(len(names) >= count), f"expected {count} activations, got {len(names)}")
    # Each activation takes the next alpha and beta only if it has a use for them.
    given = [iter(call.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]
    functions = []
    for name in names[:count]:
        if (defaults := _PARAMETERS.get(name.lower())) is None:
            raise call.unsupported(f"the activation {name}")
        functions.append(ops.Activation(name.lower(), tuple(map(next, given, defaults))))
    return ops.Recurrence(
        cell,
        backward,
        tuple(tuple(functions[start : start + each]) for start in range(0, count, each)),
        call.attribute("clip", None),
        bool(call.attribute("linear_before_reset", 0) or call.attribute("input_forget", 0)),
    )
