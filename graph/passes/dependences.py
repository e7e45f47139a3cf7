"""Finds the loops whose trips are independent, so that threads can share them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.abi import Opcode
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import pairs_of, scalar_of
from ..contents import ReadHost, known_contents
from ..ir import Graph, Node, Value, constant
from ..ops import heaps
from ..ops.control import Assert, Cond, Control, Loop
from ..ops.ufuncs import UfuncCall
from ..symbolic import Int, Sym


class Independence(NamedTuple):
    """The condition under which a loop's trips are independent, or the reason why they are not."""

    holds: Int
    reason: str = ""
    #: The positions of the state that no trip reads, so that only the last trip's value counts.
    private: tuple[int, ...] = ()


def count_trips(graph: Graph) -> bool:
    """Replaces a loop's counter, such as the length of a growing list, by the loop's index.

    The list then gets its room ahead of the loop, so that no trip moves it.
    """
    nodes, graph.nodes, counted = graph.nodes, [], dict[Value, Value]()
    for node in nodes:
        node.inputs = tuple(counted.get(value, value) for value in node.inputs)
        graph.location = node.location
        if isinstance(node.op, Loop) and node.op.index is not None and makes_all_trips(node):
            counted |= _count_trips(graph, node, node.op, node.op.index)
        graph.nodes.append(node)
    graph.substitute(counted)
    return bool(counted)


def _count_trips(graph: Graph, node: Node, op: Loop, index: Sym) -> Iterator[tuple[Value, Value]]:
    [body], most = op.bodies, known_contents(graph, node.inputs[0])
    outside = {x.value: value for x, value in zip(body.inputs, node.inputs[2:], strict=True)}
    for given, result, last in zip(body.inputs, body.outputs[1:], node.outputs, strict=False):
        counter = given.value
        is_counter = any(x is counter and scalar_of(by) == 1 for x, by in pairs_of(result, "add"))
        if most is None or not is_counter or (counter.dtype, counter.shape) != (np.int64, ()):
            continue
        if (first := known_contents(graph, outside[counter])) is None:
            continue
        final = build.scalars(graph, [first.item() + sym.maximum(most.item(), 0)])
        for store in body.nodes:
            if isinstance(store.op, heaps.Store) and store.inputs[1:-1] == (counter,):
                handle, unit = outside.get(store.inputs[0]), store.op.unit
                if handle and isinstance(handle.op, heaps.OpenHeap) and _is_invariant(unit, index):
                    graph.add_node(store.op, handle, final, constant(np.empty(0)))
                    store.op = replace(store.op, is_reserved=True)
        rest, body.nodes = body.nodes, []
        position = build.scalars(body, [first.item() + index])
        body.nodes += rest
        body.substitute({counter: position})
        yield last, final


def independence_of(node: Node, most: Int) -> Independence:
    """Analyses whether the `most` trips of a loop are independent. Its body must be rewritten."""
    op = node.op
    assert isinstance(op, Loop)
    [body], private, holds = op.bodies, [], list[Int]()
    if not makes_all_trips(node, may_start=True) or op.index is None:
        return Independence(0, "it may end early")
    if culprit := _first_effect(node, body, op.index):
        return Independence(0, f"{culprit.op.name} at {culprit.location} must keep its order")
    uses = body.use_counts()
    for position, (given, result) in enumerate(zip(body.inputs, body.outputs[1:], strict=False)):
        if result is given.value:
            continue
        if not uses[given.value] and not result.rank:
            private.append(position)
            continue
        regions: list[ops.Slice] = []
        if _versions(body, {given.value}, regions) != [1 + position]:
            what = "an array" if result.rank else "a number"
            return Independence(0, f"each trip needs {what} from the one before")
        apart = (_are_apart(regions, axis, op.index, most) for axis in range(result.rank))
        if (condition := sym.either(*apart)) == 0:
            return Independence(0, "a trip may use elements that another writes")
        holds.append(condition)
    return Independence(sym.every(*holds), "", tuple(private))


def makes_all_trips(node: Node, may_start: bool = False) -> bool:
    """Whether a loop never ends early. With `may_start`, its start condition is ignored."""
    assert isinstance(node.op, Loop)
    [body], start = node.op.bodies, node.inputs[1]
    starts = may_start or (start.data is not None and bool(start.data))
    goes_on = body.outputs[0].data
    return starts and goes_on is not None and bool(goes_on) and not node.op.sizes


def _nodes_in(body: Graph) -> Iterator[Node]:
    for node in body.nodes:
        yield node
        for inner in node.op.bodies if isinstance(node.op, Control) else ():
            yield from _nodes_in(inner)


def _first_effect(loop: Node, body: Graph, index: Sym) -> Node | None:
    """Returns the first node of a loop's body whose side effect forces the trips into order.

    Trips may read lists, or each append its own item to a list whose room is reserved.
    """
    outside = {x.value: value for x, value in zip(body.inputs, loop.inputs[2:], strict=True)}
    stores = [node for node in _nodes_in(body) if isinstance(node.op, heaps.Store)]
    stored = {node.inputs[0] for node in stores}
    for node in _nodes_in(body):
        match op := node.op:
            case heaps.Store():
                is_free = op.is_reserved and node in body.nodes and len(stored) == len(stores)
            case heaps.Load():
                handle = outside.get(node.inputs[0])
                is_own = handle is not None and isinstance(handle.op, heaps.OpenHeap)
                is_free = not stores or (is_own and node.inputs[0] not in stored)
            case UfuncCall():
                is_free = op.deterministic or bool(op.sizes)
            case _:
                is_free = op.deterministic or isinstance(op, Control | Assert | ReadHost | ops.Copy)
        if not is_free:
            return node
    return None


def _versions(body: Graph, versions: set[Value], regions: list[ops.Slice]) -> list[int] | None:
    """Follows an array through its updates, adding what is read or written to `regions`.

    Returns the positions of the outputs that are versions of it, or None if a node uses all of it.
    """
    for node in body.nodes:
        used, op = [n for n, x in enumerate(node.inputs) if x in versions], node.op
        change = op.change if isinstance(op, ops.Assign) else op
        if isinstance(op, ops.Slice) and used:
            regions.append(op)
        elif isinstance(change, ops.Update) and used == [0]:
            regions.append(change.region)
            versions.add(node.output)
        elif isinstance(op, Control) and used:
            if (results := _through_bodies(node, op, used, regions)) is None:
                return None
            versions.update(node.outputs[n] for n in results)
        elif used:
            return None
    return [n for n, value in enumerate(body.outputs) if value in versions]


def _through_bodies(
    node: Node, op: Control, used: Sequence[int], regions: list[ops.Slice]
) -> list[int] | None:
    first = len(node.inputs) - len(op.bodies[0].inputs)
    if used[0] < first:
        return None
    found = [_versions(x, {x.inputs[n - first].value for n in used}, regions) for x in op.bodies]
    if isinstance(op, Cond):
        return found[0] if found[0] == found[1] else None
    state = [n - first for n in used if n - first < len(op.types)]
    return state if found[0] == [n + 1 for n in state] else None


def _are_apart(regions: Sequence[ops.Slice], axis: int, index: Sym, most: Int) -> Int:
    """Returns the condition that all `regions` lie at one position on `axis`, unique to a trip."""
    starts = {region.starts[axis] if region.shape[axis] == 1 else None for region in regions}
    if len(starts) != 1 or not isinstance(start := starts.pop(), Sym):
        return 0
    # An index that may count from the end.
    may_wrap = isinstance(start, sym.Application) and start.opcode is Opcode.SELECT
    test, _, plain = start.operands if may_wrap else (0, 0, start)
    if not isinstance(plain, Sym) or (may_wrap and test != sym.less(plain, 0)):
        return 0
    step = (
        plain.terms.get((index,), 0) if isinstance(plain, sym.Polynomial) else int(plain is index)
    )
    if not step or not _is_invariant(first := plain - step * index, index):
        return 0
    ends = first, first + step * (most - 1)
    return sym.every(*(sym.at_most(0, end) for end in ends)) if may_wrap else 1


def _is_invariant(number: Int, index: Sym) -> bool:
    """Whether `number` is known before the loop of `index` starts."""
    latest = number.latest if isinstance(number, Sym) else None
    return latest is None or latest.serial < index.serial
