"""Writes a formula as scalar statements. Each device adds the loops around, and the vectors.

The statements depend on the ops, the dtypes, the number of loops and on which operands are constant
or dense along them. Sizes and other strides are arguments, so one kernel serves every layer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...errors import InputError
from ...graph import formulas, ops
from ...graph import symbolic as sym
from ...graph.formulas import (
    Axes,
    Checked,
    Choice,
    Element,
    Formula,
    Position,
    Reduction,
    ScalarTerm,
)
from ...graph.formulas import in_order as needed_for
from ...graph.shapes import Message
from ..loop_ir import expressions as ir
from ..loop_ir.expressions import Expression, Linear, LoadLanes, Operand, Variable
from ..loop_ir.statements import Body, Let, Set, StoreLanes, UpdateTotal
from ..plan.failures import Fault, MessageField
from ..tasks.axes import StridedAxis
from .kernels import KernelBuilder
from .nests import Form, Nest

# A value that costs this many cycles waits in the output between passes over a row.
_WORTH_STORING = 8
_UINT64, _FLOAT64 = ir.Type("uint64"), ir.Type("float64")


class NestLoop(NamedTuple):
    counter: Variable
    axis: StridedAxis
    size: Operand


class Pass(NamedTuple):
    """One sweep of `loops` over a row: its body, and the function of each total that it adds to."""

    loops: Sequence[NestLoop]
    body: Body
    totals: Mapping[Variable, str]


def cost_of(term: ScalarTerm) -> int:
    """Estimates the cycles per vector of `term`."""
    function = getattr(term, "function", "")
    return ops.FUNCTIONS[function].cost if function in ops.FUNCTIONS else 1


def outer_reductions(formula: Formula) -> list[Reduction]:
    return [x for x in formula.reductions if x.axes == frozenset(formula.parallel)]


def can_split(formula: Formula) -> bool:
    """Whether one pass makes all reductions of `formula`, and only their results are stored."""
    outer = outer_reductions(formula)
    if formula.parallel != formula.axes or len({frozenset(x.over) for x in outer}) != 1:
        return False
    return not set(outer).intersection(needed_for(x.operands[0] for x in outer))


def stash_of(formula: Formula) -> ScalarTerm | None:
    """Returns the term to keep in the output between passes, or None.

    That is the last costly one that both a reduction and the final pass need.
    """
    if formula.parallel == formula.axes or len(formula.stores) > 1:
        return None
    [(target, result, _)] = formula.stores
    reduced = set(needed_for(x.operands[0] for x in formula.reductions))
    shared = (x for x in needed_for([result], formula.reductions)[::-1] if x in reduced)
    fitting = (x for x in shared if (x.dtype, x.axes) == (target.dtype, target.axes))
    return next((x for x in fitting if cost_of(x) >= _WORTH_STORING), None)


class FormulaWriter:
    """Writes the scalar statements of a formula, each in the outermost loop that it can be in.

    `addresses` are those of the operands and then the results. `emit` adds a pass's loops. The
    statements use the counters of `rows` and `columns`, which the device must define.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        formula: Formula,
        nest: Nest,
        addresses: Sequence[Operand],
        emit: Callable[[Pass], None] = lambda _: None,
        stashes: bool = True,
    ) -> None:
        self._kernel, self._formula, self._nest, self._emit = kernel, formula, nest, emit
        results = addresses[-1 - max(store.target.array for store in formula.stores) :]
        self._bases = {x: addresses[x.array] for x in formula.elements}
        self._bases |= {x: results[x.array] for x, *_ in formula.stores}
        self._positions = {form: position for position, form in enumerate(nest.accesses)}
        self.rows = [self._loop("row", axis) for axis in nest.rows]
        self.columns = self._loop("column", nest.columns)
        self.passes = {
            over: [self._loop("i", axis) for axis in axes] for over, axes in nest.passes.items()
        }
        self._open: list[NestLoop] = [*self.rows, self.columns]
        self._bound: Axes = frozenset(formula.parallel)
        self._stash, self._is_stashed = stash_of(formula) if stashes else None, False
        self._numbers: dict[object, Operand] = {}
        # Numbers that must be computed go ahead of all loops, where any rewrite can use them.
        self._outside = kernel.body, kernel.names
        self._test = functools.cache(lambda index: self._linear(index) < 0)

    def hoist(self, late: Sequence[ScalarTerm] = ()) -> None:
        """Computes what no loop changes, unless it needs a reduction or one of the `late` terms."""
        names = self._kernel.names
        for term in self._formula.terms:
            is_ready = all(x in names for x in term.operands) and term not in late
            if is_ready and not term.axes and not isinstance(term, Reduction):
                self._define(term)

    def enter_row(self, row: Operand) -> None:
        """Defines the counters of `rows` from the number of a row."""
        kernel = self._kernel
        for loop in self.rows[:0:-1]:
            kernel.emit(Let(loop.counter, row % loop.size))
            row = kernel.let(row // loop.size, "row")
        kernel.emit(*(Let(loop.counter, row) for loop in self.rows[:1]))

    def check_indices(self) -> None:
        """Emits the bounds checks of one column's indices, and nothing else."""
        self.compute([term for term in self._formula.terms if isinstance(term, Checked)])

    def column(self) -> None:
        """Computes and stores all of one column of one row."""
        formula = self._formula
        roots = [x for store in formula.stores for x in (*store.target.operands, store.term)]
        self.compute(roots)
        if not (rest := frozenset(formula.axes) - self._bound):
            self._store_results()
            return
        with self._kernel.aside() as body, self.inside(rest):
            self._compute_in_pass(roots)
            self._store_results()
        self._emit(Pass(self.passes[rest], body, {}))

    def compute(self, roots: Sequence[ScalarTerm]) -> None:
        """Computes all that `roots` need, as far as the open loops allow."""
        names = self._kernel.names
        waiting = [term for term in needed_for(roots, names) if term.axes <= self._bound]
        while waiting:
            for term in waiting:
                if not isinstance(term, Reduction) and all(x in names for x in term.operands):
                    self._define(term)
            waiting = [term for term in waiting if term not in names]
            ready = [
                term
                for term in waiting
                if isinstance(term, Reduction)
                and not any(x.axes <= self._bound for x in needed_for(term.operands, names))
            ]
            if siblings := [x for x in ready if set(x.over) == set(ready[0].over)]:
                self.finish(siblings, self.reduce(siblings))
            waiting = [term for term in waiting if term not in names]

    def reduce(self, reductions: Sequence[Reduction]) -> list[Variable]:
        """Makes one pass for `reductions`, and returns their totals."""
        kernel, over = self._kernel, frozenset(reductions[0].over)
        totals = [kernel.let(neutral_of(x), "total", is_mutable=True) for x in reductions]
        with kernel.aside() as body, self.inside(over):
            self.accumulate(reductions, totals)
        functions = {total: x.function for total, x in zip(totals, reductions, strict=True)}
        self._emit(Pass(self.passes[over], body, functions))
        return totals

    def accumulate(self, reductions: Sequence[Reduction], totals: Sequence[Variable]) -> None:
        """Adds the terms of one trip of their pass."""
        self._compute_in_pass([x.operands[0] for x in reductions])
        for reduction, total in zip(reductions, totals, strict=True):
            term = self._kernel.names[reduction.operands[0]]
            self._kernel.emit(UpdateTotal(total, reduction.function, term))

    def finish(self, reductions: Sequence[Reduction], totals: Sequence[Expression]) -> None:
        """Defines the values of `reductions` from their `totals`, dividing for a mean."""
        for reduction, total in zip(reductions, totals, strict=True):
            if reduction.mean:
                over = frozenset(reduction.over)
                count = self._number(over, self._nest.trips(over), "terms")
                total = ir.apply("divide", total, ir.number(count, total.type))
            value = ir.cast(total, ir.element(reduction.dtype))
            self._kernel.names[reduction] = self._kernel.let(value)

    @contextlib.contextmanager
    def inside(self, over: Axes) -> Iterator[None]:
        """Lets the statements in the `with` block use the counters of the pass `over`."""
        outer = self._open, self._bound
        self._open, self._bound = [*self._open, *self.passes[over]], self._bound | over
        yield
        self._open, self._bound = outer

    def address(self, term: Element | Choice) -> Linear:
        if isinstance(term, Choice):
            test, (a, b) = self._test(term.test), map(self.address, term.sides)
            counters = dict.fromkeys(index for index, _ in (*a.steps, *b.steps))
            steps = tuple((i, ir.select(test, a.stride_of(i), b.stride_of(i))) for i in counters)
            return Linear(ir.select(test, a.base, b.base), steps, ir.ADDRESS, term.dtype.itemsize)
        place, lookup = self._linear(term), self._nest.accesses[term].lookup
        steps = tuple(
            (self._kernel.names[index], self._stride(term, index, lookup))
            for index in term.operands
        )
        likely = self._nest.likely_strides.get(term, term.dtype.itemsize)
        return Linear(self._bases[term] + place.base, steps + place.steps, ir.ADDRESS, likely)

    def _number(self, key: object, number: sym.Int, stem: str) -> Operand:
        if key not in self._numbers:
            with self._kernel.within(*self._outside):
                self._numbers[key] = self._kernel.number(number, stem)
        return self._numbers[key]

    def _loop(self, stem: str, axis: StridedAxis) -> NestLoop:
        return NestLoop(Variable(stem), axis, self._kernel.number(axis.size, "size"))

    def _linear(self, form: Form) -> Linear:
        position, offset = self._positions[form], self._nest.accesses[form].offset
        steps = tuple(
            (loop.counter, self._stride(form, loop.counter, stride))
            for loop in self._open
            if (stride := loop.axis.strides[position]) != 0
        )
        return Linear(self._stride(form, None, offset, "offset"), steps)

    def _stride(self, form: Form, index: object, stride: sym.Int, stem: str = "stride") -> Operand:
        """Returns `stride` as a literal if kernels are specialised on it, else as an argument."""
        unit = form.dtype.itemsize if isinstance(form, Element) else 1
        if isinstance(stride, int) and stride in (0, unit, self._nest.likely_strides.get(form)):
            return stride
        return self._number((form, index), stride, stem)

    def _compute_in_pass(self, roots: Sequence[ScalarTerm]) -> None:
        kernel, stash, target = self._kernel, self._stash, self._formula.stores[0].target
        is_needed = stash is not None and stash in needed_for(roots, kernel.names)
        if is_needed and self._is_stashed:
            kernel.names[stash] = kernel.let(
                LoadLanes(self.address(target), ir.element(target.dtype))
            )
        self.compute(roots)
        if is_needed and not self._is_stashed:
            kernel.emit(StoreLanes(self.address(target), kernel.names[stash]))
            self._is_stashed = True

    def _store_results(self) -> None:
        """Emits the stores. They follow all loads, since a result may alias any operand."""
        for target, term, function in self._formula.stores:
            value = self._kernel.names[term]
            self._kernel.emit(StoreLanes(self.address(target), value, function=function))

    def _define(self, term: ScalarTerm) -> None:
        kernel, type_ = self._kernel, ir.element(term.dtype)
        value: Expression
        is_cast = isinstance(term, formulas.Apply) and term.function == "cast"
        if is_cast and term.dtype.kind == "f" and isinstance(first := term.operands[0], Position):
            # Counting in float64 is exact, and few CPUs convert a vector of int64.
            value = ir.cast(ir.number(self._linear(first.index), _FLOAT64), type_)
        elif isinstance(term, formulas.Apply):
            value = ir.apply(term.function, *(kernel.names[x] for x in term.operands), to=type_)
        elif isinstance(term, Position):
            value = ir.number(self._linear(term.index))
        elif isinstance(term, Checked):
            value = self._checked(term, kernel.names[term.operands[0]])
        else:
            assert isinstance(term, Element | Choice)
            value = LoadLanes(self.address(term), type_)
        kernel.names[term] = kernel.let(value)

    def _checked(self, term: Checked, index: Expression) -> Expression:
        kernel, limit = self._kernel, self._number(term, term.size, "limit")
        size, is_negative = ir.number(limit), ir.apply("less", index, ir.number(0), to=ir.BOOL)
        wrapped = kernel.let(ir.apply("where", is_negative, ir.apply("add", index, size), index))
        ends = ir.cast(wrapped, _UINT64), ir.cast(size, _UINT64)
        is_inside = kernel.let(ir.apply("less", *ends, to=ir.BOOL))
        culprit = ir.joined("maximum", ir.apply("where", is_inside, ir.number(sym.INT_MIN), index))
        shown = MessageField(len(kernel.arguments)), MessageField(len(kernel.arguments) + 1)
        report: Body = [Set(kernel.append(0), ir.word(culprit)), Set(kernel.append(0), limit)]
        text = f"{Message.of(term.location).template}: index {{}} is out of range"
        fault = Fault(InputError, f"{text} for an axis of size {{}}", shown)
        kernel.check(ir.Call("simd.every", (is_inside,)), fault.exception, report)
        return wrapped


def neutral_of(reduction: Reduction) -> Expression:
    return ir.neutral(reduction.function, ir.element(reduction.sum_dtype))
