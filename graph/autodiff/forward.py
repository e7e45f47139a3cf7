"""Forward mode: puts the nodes that compute tangents beside those of a function."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..ir import Node, Value
from ..ops.control import Control
from ..ops.derivatives import Mark
from ..ops.heaps import HeapAccess, Store
from ..tracing.recorder import graph, recorder
from . import rules
from .activity import Activity, Recording, new_heap, recording
from .bodies import bodies_of, extend, inputs_of, operands_of, rebuilding, results_of, state_count
from .reverse import Seeds, pull_back_through
from .rules import arrays, is_inexact, key_of, no_rule, plus, shaped_like, values, zeros


def push_forward(function: Recording, seeds: Seeds) -> list[Value | None]:
    """Returns the tangents of a just-recorded function's results. None stands for zeros."""
    tangents = {x: seed for x, seed in zip(function.variables, seeds, strict=True) if seed}
    activity = Activity(function.nodes, tangents, filter(None, function.results))
    # The tangents may have been computed after the function, from values that are not its own.
    own = set(function.nodes)
    function.home[:] = [node for node in function.home if node not in own]
    with recorder().setting(depth=1):
        _ForwardSweep(activity, tangents).run(function.nodes)
    return list(map(tangents.get, function.results))


class _ForwardSweep:
    def __init__(self, activity: Activity, tangents: dict[Value, Value]) -> None:
        self._activity, self._tangents = activity, tangents
        #: By heap, one of the same layout for the tangents of its elements.
        self._shadows = {heap: new_heap() for heap in activity.heaps}

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            is_wanted = self._activity.involves(node)
            with graph().at(node.location):
                if is_wanted and isinstance(node.op, Control):
                    self._control(node)
                graph().nodes.append(node)
                if is_wanted and not isinstance(node.op, Control):
                    pairs = zip(node.outputs, self._of_results(node), strict=False)
                    self._tangents |= {x: shaped_like(found, x) for x, found in pairs if found}

    def _of(self, value: Value) -> Value:
        return self._tangents.get(value) or zeros(value)

    def _control(self, node: Node) -> None:
        """Extends a branch or a loop to compute its tangents as extra results."""
        count, operands, lasts = state_count(node), operands_of(node), []
        ends = inputs_of(bodies_of(node)[0])[:count] or node.outputs
        carried = [n for n, x in enumerate(ends) if x in self._activity]
        firsts = [self._of(operands[n]) for n in carried] if count else []
        inputs = [Value(ends[n].dtype, ends[n].shape) for n in carried] if count else []
        self._tangents |= zip((ends[n] for n in carried), inputs, strict=False)
        for body in bodies_of(node):
            captured = list(zip(inputs_of(body), operands, strict=True))[count:]
            self._tangents |= {x: self._tangents[y] for x, y in captured if y in self._tangents}
            with rebuilding(body) as nodes:
                self.run(nodes)
                lasts.append([self._of(results_of(node, body)[n]) for n in carried])
        types = [node.outputs[n].type for n in carried]
        added = extend(node, lasts, types, firsts, inputs)
        self._tangents |= zip((node.outputs[n] for n in carried), added, strict=True)

    def _of_results(self, node: Node) -> Seeds:
        op, key = node.op, key_of(node)
        if isinstance(op, HeapAccess):
            operands = [self._shadows[self._activity.heap_of(node)], *node.inputs[1:]]
            if isinstance(op, Store):
                operands[-1] = self._of(operands[-1])
            return graph().add_node(op, *operands).outputs
        count = op.sources if isinstance(op, Mark) else len(node.inputs)
        given = [self._tangents.get(x) if n < count else None for n, x in enumerate(node.inputs)]
        wanted = [n for n, x in enumerate(given) if x]
        if not wanted and any(x in self._activity and is_inexact(x.dtype) for x in node.inputs):
            return ()
        if isinstance(op, Mark) and callable(op.rule):
            # A user's `vjp=` is the transpose of the tangent rule, so transposing it gives that
            # rule.
            def transposed(*seeds: object) -> Seeds:
                return rules.by_users_rule(node, wanted, values(seeds))

            point = [zeros(x) if is_inexact(x.dtype) else None for x in node.outputs]
            return pull_back_through(transposed, point, [given[n] for n in wanted])
        if key in rules.TANGENTS:
            return rules.tangents_by_rule(node, *arrays(given))
        if wanted and all((key, n) in rules.TERMS for n in wanted):
            call = rules.OpCall.of(node)
            terms = values([rules.TERMS[key, n](call, *arrays([given[n]])) for n in wanted])
            return [functools.reduce(plus, terms)]
        if key not in rules.EXPANSIONS:
            raise no_rule(node)
        with recording() as function:
            point = [given[n] and function.variable(x) for n, x in enumerate(node.inputs)]
            function.results = rules.expanded(node, *arrays(point))
        return push_forward(function, [given[n] for n in wanted])
