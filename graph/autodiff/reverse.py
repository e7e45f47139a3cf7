"""Reverse mode: adds the nodes that carry cotangents from a function's results to its arguments."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build, control
from ..builders.control import TRUE
from ..builders.rewriting import numbers_in
from ..contents import ReadHost, number_contents
from ..ir import Graph, Node, Value, constant
from ..ops.control import Control, Loop
from ..ops.derivatives import Mark
from ..ops.heaps import Load, Store
from ..ops.ufuncs import UfuncCall
from ..symbolic import Int
from ..tracing.promotion import cast
from ..tracing.recorder import graph, recorder
from . import rules
from .activity import Activity, Recording, new_heap, recording
from .bodies import (
    NodeCopier,
    aside,
    bodies_of,
    extend,
    index_as,
    inputs_of,
    operands_of,
    rebuilding,
    results_of,
    state_count,
    within,
)
from .checkpoints import Budget, count_checkpoints, is_repeatable, split
from .cotangents import Cotangents, PlainView
from .linear import of_last_writes
from .memory import BodyMemory, ForwardMemory, earlier, earliest
from .rules import OpCall, arrays, fitted, key_of, no_rule, plus, summed_to, values, zeros
from .tapes import Ranges, Tapes

#: A cotangent for each of some values. None stands for zeros.
Seeds = Sequence[Value | None]
#: Values, each with a cotangent.
_Pairs = Sequence[tuple[Value, Value | None]]


def pull_back(function: Recording, seeds: Seeds) -> list[Value | None]:
    """Returns the cotangents of a recorded function's variables, given those of its results."""
    return _pulled(function, seeds, [None] * len(function.variables), Budget.whole(), {})


def pull_back_through(
    compute: Callable[..., object], point: Sequence[Value | None], seeds: Seeds
) -> Seeds:
    """Records `compute` at `point` and returns its `pull_back`. None in `point` is skipped."""
    with recording() as function:
        operands = [x and function.variable(x) for x in point]
        function.results = values(compute(*arrays(operands)))
    found = iter(pull_back(function, seeds))
    return [x and next(found) for x in point]


def _pulled(
    function: Recording, seeds: Seeds, sums: Seeds, budget: Budget, ranges: Ranges
) -> list[Value | None]:
    """Runs `pull_back` within `budget`, adding the variables' cotangents to `sums`."""
    pairs = [(x, seed) for x, seed in zip(function.results, seeds, strict=False) if x and seed]
    activity = Activity(function.nodes, function.variables, (x for x, _ in pairs))
    sweep = _ReverseSweep(activity, function.home, budget, ranges)
    with recorder().setting(depth=1):
        sweep.prepare(function.nodes)
        return sweep.run(function.nodes, [*zip(function.variables, sums, strict=True)], pairs)


class _Crossing(NamedTuple):
    """The cotangents that the backward form of a branch or a loop starts with, by position."""

    #: The cotangents of its results.
    seeds: dict[int, Value | None]
    #: For the inputs of its bodies that are active, what their cotangents are added to.
    sums: dict[int, Value | None]


class _ReverseSweep:
    """Visits the nodes of a function, or of one of its bodies, from the last to the first."""

    def __init__(
        self, activity: Activity, home: list[Node], budget: Budget, ranges: Ranges
    ) -> None:
        self._activity, self._home, self._budget, self._ranges = activity, home, budget, ranges
        #: By heap, one of the same layout for the cotangents of its elements.
        self._shadows = {heap: new_heap() for heap in activity.heaps}
        #: The trips of each loop: a number, or else the result that counts them.
        self._trips: dict[Node, Int | Value] = {}
        self._cotangents, self._memory = Cotangents(), ForwardMemory()
        self._tapes: Tapes | None = None
        #: Whether backward bodies begin by running their forward bodies again.
        self._repeats = False

    def prepare(self, nodes: Sequence[Node]) -> None:
        """Has each loop count its trips, and each store clear a place for its cotangent."""
        involved = list(filter(self._activity.involves, nodes))
        loops = [x for x in involved if any(isinstance(y.op, Loop) for y in within([x]))]
        self._budget = self._budget.shared(len(loops))
        for node in involved:
            with aside() as region:
                self._prepare(node)
            if region.nodes:
                at = self._home.index(node)
                self._home[at:at] = region.nodes

    def _prepare(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Store) and (shadow := self._shadows.get(self._activity.heap_of(node))):
            graph().add_node(op, shadow, *node.inputs[1:-1], zeros(node.inputs[-1]))
        for body in bodies_of(node):
            with rebuilding(body) as nodes:
                for inner in nodes:
                    self._prepare(inner)
                    body.nodes.append(inner)
        if isinstance(op, Control):
            extend(node, [[] for _ in op.bodies])
        if isinstance(op, Loop):
            self._trips[node] = self._counted(node)

    def _counted(self, node: Node) -> Int | Value:
        op = node.op
        assert isinstance(op, Loop)
        if op.index is None:
            node.op = replace(op, index=graph().shapes.new_index(sym.INT_MAX))
        [body] = op.bodies
        most, start = (number_contents(graph(), self._activity.origin(x)) for x in node.inputs[:2])
        if most is not None and start is not None and control.settled(graph(), body.outputs[0]):
            return sym.select(start.item(), sym.maximum(most.item(), 0), 0)
        with graph().region(body):
            count = build.apply(graph(), "add", given := Value(np.dtype(np.int64), ()), 1)
        return extend(node, [[count]], [given.type], [constant(0, np.int64)], [given])[0]

    def run(
        self,
        nodes: Sequence[Node],
        sums: _Pairs,
        seeds: _Pairs,
    ) -> list[Value | None]:
        """Returns the cotangents of the values in `sums`, each added to its starting sum."""
        for value, cotangent in (*sums, *seeds):
            self._add(value, cotangent and fitted(cotangent, value.shape))
        for node in reversed(nodes):
            with graph().at(node.location):
                self._memory.undo(node)
                if self._activity.involves(node) or any(map(self._memory.is_undone, node.outputs)):
                    self._visit(node)
        pairs = ((self._cotangents.take(value), start) for value, start in sums)
        return [found or start for found, start in pairs]

    def _add(self, value: Value, cotangent: Value | None) -> None:
        if cotangent is not None and value in self._activity:
            self._cotangents.add(value, cast(summed_to(cotangent, value.shape), value.dtype))

    def _visit(self, node: Node) -> None:
        op, cotangents = node.op, self._cotangents
        if isinstance(op, Control):
            return self._control(node)
        if isinstance(op, PlainView):
            return cotangents.pass_through(node)
        if isinstance(op, Store):
            return self._store(node, op)
        seeds = list(map(cotangents.take, node.outputs))
        if (seed := next(filter(None, seeds), None)) is None:
            return None
        match op:
            case Load():
                shadow, *place = self._place(node, node.inputs[1:])
                total = plus(graph().add(op, shadow, *place), seed)
                graph().add_node(Store(op.unit, op.is_checked), shadow, *place, total)
            case ops.Gather():
                indices = self._memory.recall(node.inputs[1])
                cotangents.add_gathered(node.inputs[0], seed, op.axis, indices)
            case ops.Update():
                if node.inputs[0] in self._activity:
                    cotangents.add_outside(node.inputs[0], seed, op.region)
                self._add(node.inputs[1], graph().add(op.region, seed))
            case ops.Scatter(function=None | "add"):
                self._scatter(node, op, seed)
            case ops.Concat():
                start: Int = 0
                for x in node.inputs:
                    part = build.narrow(graph(), seed, op.axis, start, x.shape[op.axis])
                    self._add(x, fitted(part, x.shape))
                    start = sym.running_total(start, x.shape[op.axis])
            case _:
                self._by_rule(node, seeds)
        return None

    def _place(self, node: Node, position: Sequence[Value]) -> list[Value]:
        """The operands that say where the cotangents of a heap's elements are."""
        return [self._shadows[self._activity.heap_of(node)], *map(self._memory.recall, position)]

    def _store(self, node: Node, op: Store) -> None:
        place, data = self._place(node, node.inputs[1:-1]), node.inputs[-1]
        self._add(data, graph().add(Load(op.unit, op.is_checked, data.type), *place))
        graph().add_node(op, *place, zeros(data))

    def _scatter(self, node: Node, op: ops.Scatter, seed: Value) -> None:
        data, given, new = node.inputs
        indices = self._memory.recall(given)
        if new in self._activity:
            rows = graph().add(ops.Gather(op.axis), seed, indices)
            may_repeat = not (op.function or given.size == 1 or rules.selects_by_mask(node))
            self._add(new, of_last_writes(rows, op.axis, indices, data) if may_repeat else rows)
        if not op.function:
            seed = graph().add(ops.Scatter(op.axis), seed, indices, constant(0, seed.dtype))
        self._add(data, seed)

    def _by_rule(self, node: Node, seeds: Seeds) -> None:
        """Applies the derivative rule of `node`, and recalls the forward values that it reads."""
        count = node.op.sources if isinstance(node.op, Mark) else len(node.inputs)
        wanted = [n for n, x in enumerate(node.inputs[:count]) if x in self._activity]
        with aside() as region:
            pairs = zip(wanted, self._transposed(node, wanted, seeds), strict=True)
        found = {position: x for position, x in pairs if x}
        # The linear nodes that a rule was transposed through are dropped, also those that may fail.
        needed, kept = set(found.values()), []
        for added in reversed(region.nodes):
            has_effects = added.op.has_effects and not isinstance(added.op, UfuncCall)
            if has_effects or not needed.isdisjoint(added.outputs):
                needed.update(added.inputs)
                kept.append(added)
        for added in reversed(kept):
            added.inputs = tuple(map(self._memory.recall, added.inputs))
            graph().nodes.append(added)
        for position, cotangent in found.items():
            self._add(node.inputs[position], self._memory.recall(cotangent))

    def _transposed(self, node: Node, wanted: Sequence[int], seeds: Seeds) -> Seeds:
        op, key = node.op, key_of(node)
        if isinstance(op, Mark) and callable(op.rule):
            return rules.by_users_rule(node, wanted, seeds)
        if wanted and all((key, n) in rules.TRANSPOSES for n in wanted):
            call = OpCall.of(node, node.outputs[0] in self._activity.masked)
            return values([rules.TRANSPOSES[key, n](call, *arrays(seeds[:1])) for n in wanted])
        point = [x if n in wanted else None for n, x in enumerate(node.inputs)]
        if key in rules.TANGENTS:
            rule = functools.partial(rules.tangents_by_rule, node)
            found = pull_back_through(rule, [x and zeros(x) for x in point], seeds)
        elif key in rules.EXPANSIONS:
            found = pull_back_through(functools.partial(rules.expanded, node), point, seeds)
        else:
            raise no_rule(node)
        return [found[n] for n in wanted]

    def _control(self, node: Node) -> None:
        take, count, operands = self._cotangents.take, state_count(node), operands_of(node)
        inputs = zip(*map(inputs_of, bodies_of(node)), strict=True)
        active = [n for n, sides in enumerate(inputs) if any(x in self._activity for x in sides)]
        carried = active[: sum(n < count for n in active)] if count else range(len(node.outputs))
        seeds = {n: take(node.outputs[n]) for n in carried}
        sums = {n: take(operands[n]) if n >= count else None for n in active}
        back = self._outermost if self._tapes is None else self._backward
        for position, cotangent in zip(active, back(node, _Crossing(seeds, sums)), strict=True):
            operand = operands[position]
            self._add(operand, cotangent and fitted(cotangent, operand.shape))

    def _outermost(self, node: Node, crossing: _Crossing) -> Seeds:
        """Adds the backward form of an outermost branch or loop, with tapes or checkpoints."""
        trips, sweep = self._trips.get(node, 1), self
        tapes, region = self._attempt(node, crossing)
        if tapes.entries and is_repeatable([node]):
            if isinstance(trips, Value):
                return self._after_counting(node, crossing, trips)
            most = tapes.most(trips, {})
            count = None if most is None else count_checkpoints(node, most, tapes, self._budget)
            if most is not None and count is not None:
                sweep = self._with_checkpoints(node, trips, most, count)
                tapes, region = sweep._attempt(node, crossing)
        region.substitute(tapes.install(self._home, recorder().memory_limit))
        graph().nodes += region.nodes
        return region.outputs

    def _attempt(self, node: Node, crossing: _Crossing) -> tuple[Tapes, Graph]:
        """Builds the backward form, again and again while it finds more arrays to undo."""
        tapes, sweep, undone = Tapes(node, self._ranges), copy.copy(self), -1
        sweep._tapes = tapes
        while undone < (undone := len(tapes.undone)):
            tapes.entries.clear()
            with aside() as region:
                region.outputs = list(sweep._backward(node, crossing))
        return tapes, region

    def _after_counting(self, node: Node, crossing: _Crossing, counter: Value) -> Seeds:
        """Differentiates a loop that may end early by running it again, with its trips known."""
        operands, most = list(operands_of(node)), build.scalars(graph(), [self._read(counter)])
        with recording() as function:
            for position in crossing.sums:
                operands[position] = function.variable(operands[position])
            graph().nodes.append(again := NodeCopier().node(node))
            again.inputs, bodies_of(again)[0].outputs[0] = (most, TRUE, *operands), TRUE
            function.results = [again.outputs[position] for position in crossing.seeds]
        seeds, sums = (list(x.values()) for x in crossing)
        return _pulled(function, seeds, sums, self._budget, self._ranges)

    def _with_checkpoints(self, node: Node, trips: Int, most: Int, count: Int) -> _ReverseSweep:
        """Returns a sweep that tapes only the state at the start of each of `count` segments."""
        sweep, activity = copy.copy(self), self._activity
        state = sum(x.size * x.dtype.itemsize for x in node.outputs[: state_count(node)])
        sweep._budget, sweep._repeats = self._budget.less(count * state), True
        if count != most:
            length = sym.maximum(sym.ceil_divide(most, count), 1)
            sweep._trips = {node: split(node, trips, length, self._home)}
            ends = ([x for x in side if x in activity] for side in (node.inputs, node.outputs))
            sweep._activity = Activity([node], *ends)
        return sweep

    def _read(self, counter: Value) -> Int:
        trips = graph().shapes.new_data_dependent()
        graph().add_node(ReadHost((trips,)), self._memory.recall(counter))
        return trips

    def _backward(self, node: Node, crossing: _Crossing) -> Sequence[Value]:
        """Adds the backward form of a branch or a loop. Returns the cotangents of its `sums`."""
        op, memory, tapes, operands = node.op, self._memory, self._tapes, operands_of(node)
        assert tapes is not None
        ends = enumerate(node.outputs)
        undone = {n: memory.recall(x) for n, x in ends if x in tapes.undone or memory.is_undone(x)}
        if isinstance(op, Loop):
            results = self._backward_loop(node, crossing, undone)
        else:
            condition, sides = memory.recall(node.inputs[0]), []
            for body in bodies_of(node):
                with graph().region() as side:
                    side.outputs = self._backward_body(node, body, crossing, undone, {})
                sides.append(side)
            results = control.branch(graph(), condition, *sides)
        for position, array in zip(undone, results[len(crossing.sums) :], strict=True):
            if memory.is_undone(end := node.outputs[position]) and (before := earlier(end)):
                memory.arrive(before, array)
        pairs = zip(results, crossing.sums, strict=False)
        return [fitted(x, operands[position].shape) for x, position in pairs]

    def _backward_loop(
        self, node: Node, crossing: _Crossing, undone: dict[int, Value]
    ) -> Sequence[Value]:
        op, operands, trips = node.op, operands_of(node), self._trips[node]
        assert isinstance(op, Loop) and op.index is not None
        trips = self._read(trips) if isinstance(trips, Value) else trips
        index = graph().shapes.new_like(op.index)
        backwards = index_as(op.index, trips - 1, -index)
        state = [x or zeros(node.outputs[n]) for n, x in crossing.seeds.items()]
        captured = list(crossing.sums)[len(state) :]
        state += [crossing.sums[n] or zeros(operands[n]) for n in captured]

        def trip(given: Sequence[Value]) -> tuple[Value, list[Value]]:
            rest = iter(given)
            seeds = {position: next(rest) for position in crossing.seeds}
            sums = dict.fromkeys(seeds) | {position: next(rest) for position in captured}
            current = {position: next(rest) for position in undone}
            inner = _Crossing({**seeds}, sums)
            results = self._backward_body(node, op.bodies[0], inner, current, backwards)
            # The plan's checker tries made-up indices, and must not take one beyond the last trip.
            if index in numbers_in(Graph(nodes=graph().nodes)):
                graph().require(sym.less(index, trips), "a backward trip has no forward one")
            return TRUE, results

        most = build.scalars(graph(), [trips])
        return control.loop(graph(), most, TRUE, [*state, *undone.values()], trip, index)

    def _backward_body(
        self,
        node: Node,
        body: Graph,
        crossing: _Crossing,
        undone: dict[int, Value],
        numbers: Mapping[sym.Sym, sym.Number],
    ) -> list[Value]:
        """Adds a backward body. Returns the cotangents of `sums`, then the `undone` arrays.

        Those arrays are as they were at the start of the forward body. The backward body is made
        with the forward body's symbols, and then copied under new ones.
        """
        assert self._tapes is not None
        inputs, results, trips = inputs_of(body), results_of(node, body), self._trips.get(node, 1)
        with graph().region() as region:
            sweep = copy.copy(self)
            memory = BodyMemory(self._tapes, self._memory, node, body, trips, not self._repeats)
            sweep._cotangents, sweep._memory = Cotangents(), memory
            for position, array in undone.items():
                memory.arrive(results[position], array)
            sums = [(inputs[n], x) for n, x in crossing.sums.items()]
            seeds = [(results[n], x) for n, x in crossing.seeds.items()]
            if self._repeats:
                found = sweep._repeated(body, sums, seeds)
            else:
                found = sweep.run(body.nodes, sums, seeds)
            region.outputs = [x or zeros(value) for x, (value, _) in zip(found, sums, strict=True)]
            region.outputs += [memory.recall(earliest(results[n])) for n in undone]
            memory.define_symbols(region)
        return NodeCopier(numbers=numbers).inline(region)

    def _repeated(self, body: Graph, sums: _Pairs, seeds: _Pairs) -> Seeds:
        """Runs a body again from its inputs, and differentiates that as a function of its own."""
        given = {x: self._memory.recall(x) for x in inputs_of(body)}
        with recording() as function:
            copier = NodeCopier(given | {x: function.variable(given[x]) for x, _ in sums})
            copier.inline(body)
            function.results = [copier.value(x) for x, _ in seeds]
        trips = self._memory.trips.items()
        ranges = {**self._ranges, **{x: (0, count - 1) for x, count in trips if count is not None}}
        return _pulled(function, [x for _, x in seeds], [x for _, x in sums], self._budget, ranges)
