"""Tapes: where forward trips leave values for the backward ones, and how large those are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...base.abi import Opcode
from ...errors import OutOfMemoryError
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..ir import Graph, Node, Value, constant
from ..ops.control import Assert, Loop
from ..ops.derivatives import Empty
from ..ops.heaps import Load, Store
from ..shapes import TensorType
from ..symbolic import Int, Shape, Sym
from ..tracing.recorder import graph
from .activity import new_heap
from .bodies import (
    aside,
    bodies_of,
    extend,
    rebuilding,
    symbols_of,
    within,
)
from .rules import reshaped

# A remainder or a comparison may as well count with all of its range.
_NARROW_RANGE = 64
_WORD, _ZERO = TensorType(np.dtype(np.int64), ()), constant(0, np.int64)
#: The least and the greatest value of each index.
Ranges = Mapping[Sym, tuple[Int, Int]]


def extent(number: Int, ranges: Ranges, unknown: set[Sym]) -> tuple[Int, Int] | None:
    """Returns the bounds of `number` while indices run over `ranges`, or None if unknown."""
    known: dict[Sym, Any] = dict(ranges) | dict.fromkeys(unknown)
    moving = set(known)
    for part in sym.in_dependency_order(number, known):
        ends: list[Any] = [known[x] if isinstance(x, Sym) else (x, x) for x in part.operands]
        if moving.isdisjoint(part.operands):
            known[part] = part, part
        else:
            known[part] = None if None in ends else _extent(part, ends, known)
            moving.add(part)
    return known[number] if isinstance(number, Sym) else (number, number)


def _extent(part: Sym, ends: list[tuple[Int, Int]], known: Mapping[Sym, Any]) -> Any:
    def times(a: Any, b: Any) -> Any:
        corners = dict.fromkeys(x * y for x in a for y in b)
        return functools.reduce(sym.minimum, corners), functools.reduce(sym.maximum, corners)

    if isinstance(part, sym.Polynomial):
        terms = (functools.reduce(times, map(known.get, x), (n, n)) for x, n in part.terms.items())
        return tuple(map(sum, zip(*terms, strict=True)))
    if isinstance(part, sym.Broadcast):
        return 0, functools.reduce(sym.maximum, (high for _, high in ends))
    assert isinstance(part, sym.Application)
    (a, b), (c, d) = ends[-2:] if len(ends) > 1 else ends * 2
    match part.opcode:
        case Opcode.MINIMUM:
            return sym.minimum(a, c), sym.minimum(b, d)
        case Opcode.MAXIMUM:
            return sym.maximum(a, c), sym.maximum(b, d)
        case Opcode.SELECT:
            return sym.minimum(a, c), sym.maximum(b, d)
        case Opcode.ADD:
            return a + c, b + d
        case Opcode.FLOOR_DIVIDE if c == d and sym.bounds(c)[0] > 0:
            return a // c, b // c
    return sym.bounds(part) if part.high - part.low <= _NARROW_RANGE else None


class Site(NamedTuple):
    """A place in the innermost of some nested `bodies`: ahead of the node at `position`."""

    bodies: tuple[Graph, ...]
    #: By the index of each enclosing loop: the most trips that it makes, if that is known.
    trips: Mapping[Sym, Int | None]
    position: int


@dataclass(eq=False)
class _Tape:
    """The record of what `compute` gives each time that a run passes `site`.

    Where the trips and the sizes have bounds it is an array, with an axis for each loop. Otherwise
    it is a stack: one heap of elements, and one that holds their number.
    """

    site: Site
    compute: Callable[[], Value]
    type: TensorType
    #: Placeholders that the backward trips read, until `Tapes.install` replaces them.
    stores: tuple[Value, ...]

    @property
    def is_array(self) -> bool:
        return len(self.stores) == 1

    @property
    def _entry(self) -> ops.Slice:
        indices, sizes = tuple(self.site.trips), self.type.shape
        starts: Shape = indices + (0,) * len(sizes)
        shape: Shape = (1,) * len(indices) + sizes
        return ops.Slice(starts, (1,) * len(shape), shape)

    def read(self) -> Value:
        if self.is_array:
            return reshaped(graph().add(self._entry, *self.stores), self.type.shape)
        heap, counter = self.stores
        top = _move(counter, -sym.product(self.type.shape))[1]
        return graph().add(Load(self.type.dtype.itemsize, False, self.type), heap, top)

    def written(self, array: Value) -> Value:
        entry = self._entry
        return graph().add(ops.Update(entry), array, reshaped(self.compute(), entry.shape))

    def push(self, heaps: Sequence[Value], limit: int | None) -> None:
        (heap, counter), value, unit = heaps, self.compute(), self.type.dtype.itemsize
        top, end = _move(counter, value.size)
        if limit is not None:
            fits = build.apply(graph(), "less_equal", end, limit // unit)
            problem = (
                "the values that this loop saves for the gradient would exceed memory_limit; "
                "raise the limit, or make fewer iterations"
            )
            graph().add_node(Assert(problem, OutOfMemoryError), fits)
        graph().add_node(Store(unit, False), heap, top, value)


def _count(counter: Value) -> Value:
    return graph().add(Load(_WORD.dtype.itemsize, False, _WORD), counter, _ZERO)


def _set(counter: Value, count: Value) -> None:
    graph().add_node(Store(_WORD.dtype.itemsize, False), counter, _ZERO, count)


def _move(counter: Value, step: Int) -> tuple[Value, Value]:
    """Adds `step` to the size of a stack. Returns the size before and after."""
    before = _count(counter)
    _set(counter, after := build.apply(graph(), "add", before, build.scalars(graph(), [step])))
    return before, after


class Tapes:
    """The tapes of one outermost branch or loop, and of all that is nested in it."""

    def __init__(self, root: Node, ranges: Ranges) -> None:
        self._root, self.ranges = root, ranges
        self._unknown: set[Sym] = {x for node in within([root]) for x in symbols_of(node)}
        self.entries: dict[Hashable, _Tape] = {}
        #: The results of branches and loops whose writes are undone.
        self.undone: set[Value] = set()

    @property
    def array_bytes(self) -> Int:
        arrays = (tape.stores[0] for tape in self.entries.values() if tape.is_array)
        return sum(x.size * x.dtype.itemsize for x in arrays)

    @property
    def has_stacks(self) -> bool:
        return not all(tape.is_array for tape in self.entries.values())

    def most(self, size: Int | Value, trips: Mapping[Sym, Int | None]) -> Int | None:
        """Returns an upper bound of `size` inside loops of at most `trips`, or None."""
        ranges = {x: (0, count - 1) for x, count in trips.items() if count is not None}
        unknown = self._unknown | (trips.keys() - ranges.keys())
        ends = None if isinstance(size, Value) else extent(size, {**self.ranges, **ranges}, unknown)
        return ends and sym.clamp(ends[1], 0, sym.SIZE_LIMIT)

    def read(
        self, key: Hashable, site: Site, type_: TensorType, compute: Callable[[], Value]
    ) -> Value:
        """Returns, in a backward trip, what `compute` gave at `site` in the forward trip."""
        if (key := (site.bodies[-1], key)) not in self.entries:
            sizes = (self.most(size, site.trips) for size in type_.shape)
            shape: tuple[Any, ...] = (*site.trips.values(), *sizes)
            types = [_WORD] * 2 if None in shape else [TensorType(type_.dtype, shape)]
            stores = tuple(Value(x.dtype, x.shape) for x in types)
            self.entries[key] = _Tape(site, compute, type_, stores)
        return self.entries[key].read()

    def install(self, home: list[Node], limit: int | None) -> dict[Value, Value]:
        """Makes the forward trips fill the tapes. Returns the value for each placeholder."""
        tapes, made = self.entries.values(), dict[Value, Value]()
        made |= {x: new_heap() for tape in tapes if not tape.is_array for x in tape.stores}
        counters = [made[tape.stores[1]] for tape in tapes if not tape.is_array]
        writes = defaultdict(list)
        for tape in tapes:
            writes[tape.site.bodies[-1], tape.site.position].append(tape)

        def thread(node: Node, arrays: dict[_Tape, Value]) -> dict[_Tape, Value]:
            """Threads the tapes that a branch or a loop writes through it, as extra state."""
            if not (
                inside := [x for body in bodies_of(node) for x in tapes if body in x.site.bodies]
            ):
                return {}
            own, is_loop, lasts = [x for x in inside if x.is_array], isinstance(node.op, Loop), []
            firsts = [arrays[tape] for tape in own]
            inputs = [Value(x.dtype, x.shape) for x in firsts] if is_loop else firsts
            for body in bodies_of(node):
                current = dict(zip(own, inputs, strict=True))
                with rebuilding(body) as nodes:
                    for position, inner in enumerate([*nodes, None]):
                        for tape in writes[body, position]:
                            if tape.is_array:
                                current[tape] = tape.written(current[tape])
                            else:
                                tape.push([made[x] for x in tape.stores], limit)
                        if inner:
                            current |= thread(inner, current)
                            body.nodes.append(inner)
                lasts.append(list(current.values()))
            state = (firsts, inputs) if is_loop else ()
            results = extend(node, lasts, [x.type for x in firsts], *state)
            return dict(zip(own, results, strict=True))

        with aside() as region:
            for counter in counters:
                _set(counter, _ZERO)
            blanks = {x: graph().add(Empty(x.stores[0].type)) for x in tapes if x.is_array}
            made |= {x.stores[0]: array for x, array in thread(self._root, blanks).items()}
            region.nodes.append(self._root)
            counts = list(map(_count, counters))
        at = home.index(self._root)
        home[at : at + 1] = region.nodes
        # The backward trips may run many times, as they do for a Jacobian.
        for counter, count in zip(counters, counts, strict=True):
            _set(counter, count)
        return made
