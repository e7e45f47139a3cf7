"""The steps of ONNX's optimisers, in the domain ai.onnx.preview.training.

Each takes the rate and the number of steps so far, and then lists: the tensors, their gradients
and each kind of state. It gives the new tensors and each kind of new state.
"""

from __future__ import annotations

from collections.abc import Callable

from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts

_Step = Callable[..., tuple[Term, ...]]


def _optimizer(name: str, states: int) -> Callable[[_Step], _Step]:
    """Registers a step of one tensor, which gets the gradient with its penalty added."""

    def register(step: _Step) -> _Step:
        @converts(f"ai.onnx.preview.training::{name}")
        def convert(call: OperatorCall) -> list[Term]:
            rate, steps, *lists = map(call.term, range(len(call.node.inputs)))
            count, rest = divmod(len(lists), 2 + states)
            call.graph.require(int(count and not rest), f"expected {2 + states} equal lists")
            penalty, results = call.attribute("norm_coefficient", 0.0), []
            for x, gradient, *state in (lists[first::count] for first in range(count)):
                scalars = rate.cast(x.dtype), steps.cast(x.dtype)
                results.append(step(call, *scalars, x, gradient + penalty * x, *state))
            return [term for kind in zip(*results, strict=True) for term in kind]

        return step

    return register


@_optimizer("Adagrad", states=1)
def _adagrad(
    call: OperatorCall, rate: Term, steps: Term, x: Term, gradient: Term, squares: Term
) -> tuple[Term, ...]:
    rate = rate / (1 + steps * call.attribute("decay_factor", 0.0))
    squares = squares + gradient * gradient
    return x - rate * gradient / (squares.apply("sqrt") + call.attribute("epsilon", 1e-6)), squares


@_optimizer("Adam", states=2)
def _adam(
    call: OperatorCall, rate: Term, steps: Term, x: Term, gradient: Term, mean: Term, squares: Term
) -> tuple[Term, ...]:
    alpha, beta = call.attribute("alpha", 0.9), call.attribute("beta", 0.999)
    mean = alpha * mean + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient * gradient
    first, second = (1 - x.like(decay).apply("power", steps) for decay in (alpha, beta))
    rate = (steps > 0).choose(rate * second.apply("sqrt") / first, rate)
    x = x - rate * mean / (squares.apply("sqrt") + call.attribute("epsilon", 1e-6))
    return x * (1 - call.attribute("norm_coefficient_post", 0.0)), mean, squares


@_optimizer("Momentum", states=1)
def _momentum(
    call: OperatorCall, rate: Term, steps: Term, x: Term, gradient: Term, velocity: Term
) -> tuple[Term, ...]:
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    velocity = alpha * velocity + (steps > 0).choose(x.like(beta), 1) * gradient
    is_nesterov = call.choice("mode", "standard", "nesterov") == "nesterov"
    return x - rate * (gradient + alpha * velocity if is_nesterov else velocity), velocity
