"""Vectorisation: the rewrite that gives each lane of a vector one trip of a loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Call, Expression, Linear, LoadLanes, Operand, Variable
from ..loop_ir.rewriter import Rewriter
from ..loop_ir.statements import (
    Body,
    Builder,
    For,
    Let,
    Set,
    Stmt,
    StoreLanes,
    UpdateTotal,
    While,
    statements_in,
)
from .nests import NEAR_STEPS

#: A loop of at most this many trips is unrolled, so that its elements can stay in registers.
UNROLLED = 4
# From this many vectors, aligning the stores is worth one extra vector.
_LEAST_ALIGNED = 8


class Widener(Rewriter):
    """Rewrites one trip of a loop as the `lanes` trips from `counter` on, or the first `count`.

    Without a count, each stride between lanes must be its address's likely one. What is the same in
    all lanes keeps one. `starts` replaces the part of an address that the loop does not change.
    """

    def __init__(
        self,
        counter: Variable,
        lanes: int,
        count: Operand | None = None,
        totals: Mapping[Variable, Variable] | None = None,
        starts: Mapping[Linear, Expression] | None = None,
    ) -> None:
        super().__init__(totals or {})
        self.counter, self.lanes, self.count, self._starts = counter, lanes, count, starts or {}

    def body(self, statements: Body) -> Body:
        wide: Body = []
        for statement in super().body(statements):
            pair = _interleaved(wide[-1], statement) if wide else None
            wide[len(wide) - bool(pair) :] = [pair or statement]
        return wide

    def let(self, variable: Variable, value: Operand) -> Stmt:
        if variable.is_mutable and variable.type.is_element:
            assert isinstance(value, Expression)
            value = ir.widened(value, self.lanes)
        return super().let(variable, value)

    def call(self, x: Call) -> Operand:
        first = super().call(x)
        if x.function != "simd.number" or not isinstance(index := x.arguments[1], Linear):
            return first
        assert isinstance(first, Expression)
        step = index.stride_of(self.counter)
        return first if step == 0 else ir.apply("add", first, ir.cast(self._ramp(step), x.type))

    def load(self, x: LoadLanes) -> Expression:
        address, stride, offsets = self._place(x.address)
        type_ = ir.Type(x.type.name, self.lanes)
        if offsets is not None:
            return Call("simd.read_at", (type_.name, address, offsets), type_)
        return (
            LoadLanes(address, x.type)
            if stride == 0
            else LoadLanes(address, type_, stride, self.count)
        )

    def store(self, s: StoreLanes) -> Stmt:
        (address, stride, offsets), value = self._place(s.address), self.expression(s.value)
        if stride == 0 and offsets is None and _lookups(s.address):
            offsets = self._ramp(0)
        if stride == 0 and offsets is None:
            return StoreLanes(address, value, function=s.function)
        return StoreLanes(
            address, ir.widened(value, self.lanes), stride, self.count, s.function, offsets
        )

    def _ramp(self, step: Operand) -> Expression:
        ramp = Call("simd.ramp", (self.lanes,), ir.Type("int64", self.lanes))
        return ramp if step == 1 else ir.apply("multiply", ramp, ir.number(self.expression(step)))

    def _place(self, given: Operand) -> tuple[Operand, Operand, Expression | None]:
        """The first lane's address, the stride between lanes, and the lanes' offsets from data."""
        assert isinstance(given, Linear)
        address: Linear = self.expression(given)
        stride = address.stride_of(self.counter)
        if given in self._starts:
            address = Linear(self._starts[given], ((self.counter, stride),), ir.ADDRESS)
        for index, step in address.steps:
            if isinstance(index, Expression) and index.type.lanes > 1:
                offsets = ir.apply("multiply", index, ir.number(step))
                offsets = offsets if stride == 0 else ir.apply("add", offsets, self._ramp(stride))
                return address.without(index), 0, offsets
        is_known = isinstance(stride, int) or self.count is not None
        return address, stride if is_known else given.likely_stride, None


class _MaskedWidener(Widener):
    """A widener whose lanes past the count leave the loop's totals unchanged."""

    def accumulate(self, s: UpdateTotal) -> Stmt:
        wide = super().accumulate(s)
        assert isinstance(wide, UpdateTotal) and self.count is not None
        blended = Call("simd.blend", (self.count, wide.combined, wide.total), wide.total.type)
        return Set(wide.total, blended)


@dataclass(frozen=True)
class Vectorizer:
    """Emits a loop in vectors of each of `widths` where its elements are near, and then the rest.

    If it `is_masked`, vectors of the one width take elements at any stride, and also the rest.
    """

    builder: Builder
    widths: Sequence[int]
    is_masked: bool = False
    #: Whether a trip may be made twice, since it reads nothing that any trip writes.
    may_repeat: bool = False

    def sweep(self, loop: For, totals: Mapping[int, Mapping[Variable, Variable]] = {}) -> None:
        """Emits `loop` in vectors. For each width, `totals` maps outer totals to vector ones."""
        builder, counter, stop = self.builder, loop.counter, loop.stop
        if is_short(loop):
            builder.emit(*unrolled(loop))
            return
        if self.is_masked:
            [lanes] = self.widths
            kind = _MaskedWidener if totals else Widener
            body = kind(counter, lanes, stop - counter, totals.get(lanes)).body(loop.body)
            builder.emit(replace(loop, body=body, step=lanes))
            return
        if (found := _tests_of_density(loop)) is None:
            builder.emit(loop)
            return
        start, (tests, spread) = builder.let(loop.start, "start", is_mutable=True), found
        with builder.when(ir.every(stop - start >= self.widths[-1], *tests)):
            starts = {x: self._spread(x, type_, counter) for x, type_ in spread.items()}
            for lanes in self.widths:
                body = Widener(counter, lanes, None, totals.get(lanes), starts).body(loop.body)
                if self.may_repeat and not totals:
                    self._overlapping(loop, body, lanes)
                    builder.set(start, stop)
                else:
                    end = builder.let(stop - (stop - start) % lanes, "end")
                    builder.emit(For(counter, start, end, body, lanes), Set(start, end))
        builder.emit(replace(loop, start=start))

    def _overlapping(self, loop: For, body: Body, lanes: int) -> None:
        """Emits vectors with aligned stores. The first and last overlap their neighbours."""
        builder, start = self.builder, loop.start
        early: Operand = 0
        store = next((x for x in loop.body if isinstance(x, StoreLanes)), None)
        if store and isinstance(address := store.address, Linear):
            width = store.value.type.itemsize
            first = address.without(loop.counter) + start * width
            if address.likely_stride == width:
                is_long = loop.stop - start >= _LEAST_ALIGNED * lanes
                early = (first & lanes * width - 1) // width * is_long
        last = builder.let(loop.stop - lanes, "last")
        at = builder.let(start - early, "at", is_mutable=True)
        with builder.aside() as stretch:
            first = builder.let(ir.minimum(ir.maximum(at, start), last), "first")
            length = builder.let(ir.select(ir.equal(first, at), last - at & -lanes, 0) + lanes, "n")
            builder.emit(
                For(loop.counter, first, first + length, body, lanes), Set(at, at + length)
            )
        builder.emit(While(at < loop.stop, stretch))

    def partial_totals(self, totals: Mapping[Variable, str]) -> dict[int, dict[Variable, Variable]]:
        def start(total: Variable, lanes: int) -> Variable:
            value = ir.neutral(totals[total], ir.Type(total.type.name, lanes))
            return self.builder.let(value, "total", is_mutable=True)

        return {n: {total: start(total, n) for total in totals} for n in self.widths if totals}

    def _spread(self, address: Linear, type_: ir.Type, counter: Variable) -> Variable:
        """Returns an address from which even a broadcast operand can be read as a vector."""
        arguments = type_.name, self.widths[0], address.without(counter), address.stride_of(counter)
        return self.builder.let(Call("simd.spread", arguments, ir.ADDRESS), "row")


def is_short(loop: For) -> bool:
    return loop.start == 0 and isinstance(loop.stop, int) and loop.stop <= UNROLLED


def unrolled(loop: For) -> Body:
    """Returns the trips of `loop` unrolled if it is short, or else the loop itself."""
    if not is_short(loop):
        return [loop]
    assert isinstance(loop.stop, int)
    return [x for trip in range(loop.stop) for x in Rewriter({loop.counter: trip}).body(loop.body)]


def _interleaved(a: Stmt, b: Stmt) -> StoreLanes | None:
    """Merges two stores that alternate in memory, as complex parts do, or returns None."""
    if not (
        isinstance(a, StoreLanes) and isinstance(b, StoreLanes) and a.value.type == b.value.type
    ):
        return None
    (dtype, lanes), width = a.value.type, a.value.type.itemsize
    if not (a.stride == b.stride == 2 * width and a.count is None and not a.function):
        return None
    assert isinstance(a.address, Linear) and isinstance(b.address, Linear)
    base = b.address.base
    is_next = isinstance(base, Call) and (base.function, *base.arguments) == (
        "+",
        a.address.base,
        width,
    )
    if not (is_next and a.address.steps == b.address.steps):
        return None
    return StoreLanes(
        a.address, Call("simd.zipped", (a.value, b.value), ir.Type(dtype, 2 * lanes)), width
    )


def _lookups(address: Operand) -> bool:
    return isinstance(address, Linear) and any(ir.type_of(i).is_element for i, _ in address.steps)


def _accesses(body: Body, is_nested: bool = False) -> Iterator[tuple[Linear, ir.Type, bool]]:
    """Yields each address with its type, and whether it may be read ahead of the loop."""
    for statement in body:
        if isinstance(statement, StoreLanes) and isinstance(statement.address, Linear):
            yield statement.address, statement.value.type, False
        elif isinstance(statement, Let) and isinstance(load := statement.value, LoadLanes):
            assert isinstance(load.address, Linear)
            yield load.address, load.type, not (is_nested or _lookups(load.address))
        for inner in statement.bodies:
            yield from _accesses(inner, True)


def _tests_of_density(loop: For) -> tuple[list[Operand], dict[Linear, ir.Type]] | None:
    """Returns the tests that allow vector loads and stores, and the operands to spread.

    Returns None if the tests are unlikely to hold.
    """
    tests, spread, inside = [], {}, list(statements_in(loop.body))
    changing = {x.counter for x in (loop, *inside) if isinstance(x, For)}
    changing |= {x.variable for x in inside if isinstance(x, Let)}
    for address, type_, is_early in _accesses(loop.body):
        stride, width = address.stride_of(loop.counter), type_.itemsize
        if isinstance(stride, int):
            if stride and stride / width not in NEAR_STEPS:
                return None
        elif not changing.isdisjoint(ir.walk(stride)):
            return None
        elif is_early and address.likely_stride == width:
            spread[address] = type_
            tests.append(ir.equal(stride & ~width, 0))
        else:
            tests.append(ir.equal(stride, address.likely_stride))
    return tests, spread
