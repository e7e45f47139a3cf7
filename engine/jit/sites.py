"""The functions that run as drivers, in Python, and the sites at which they enter their regions."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ...base.libraries import is_library, is_pure_python, package_of
from ...base.members import Member
from ...errors import PythonTaskWarning, TraceError, UnsupportedError
from ...graph.conversion import known
from ...graph.conversion.context import PythonRecorder, Subject
from ...graph.conversion.trace import Trace, new_recorder, statements, trace
from ...graph.syntax.driver import IS_ON, SITES, Point, Role, driver_code, points_of
from ...graph.syntax.names import bound_by
from ...graph.syntax.outline import ITEMS, SKIPPED, TRIPS, Outline, RegionCode
from ...graph.syntax.source import definition_of
from ...graph.tracing.recorder import RaisedError
from ..native import loader
from ..variants import Options
from . import services
from .regions import SLOWER, Declined, Region, RegionEntry, Traced, raises_float_errors

# A site that has run nothing natively in this many visits is turned off, as are all sites of such a
# function.
_PATIENCE = 32
# In nanoseconds: a site's share of what a driver costs, and what a native loop saves a trip at
# most, since its statements could be regions of their own.
_DRIVER_TIME, _MOST_TRIP_GAIN = 2_000, 10_000


class SplitProgram:
    """The functions that one executable has split into regions, and what they share."""

    def __init__(self, function: Any, options: Options, adopt: Callable[[Region], None]) -> None:
        self.options, self.adopt = options, adopt
        self._package = package_of(getattr(function, "__module__", None))
        self.drivers: dict[tuple[int, int], FunctionDriver] = {}
        #: Whether a `raise` has ended a native loop, which must therefore stop short of one.
        self.has_raised = False
        #: By thread, the error of a site under `strict=True`. The caller gets it even if the
        #: program catches it.
        self.refusals: dict[int, Exception] = {}
        #: Whether a region has lost a race, which it might win on more work.
        self.has_loser = False
        self._has_warned = False

    def split(self, callee: Any, site: _Callee | None = None) -> Any:
        """Returns a callable that runs `callee` as a driver, or `callee` if it has no regions."""
        kind = type(callee)
        if kind is FunctionType:
            driver = self.driver_for(callee)
            if site and driver is not site.driver:
                site.driver.note_use(site.position, bool(driver.useful))
            return driver.bound_to(callee)
        if kind is MethodType:
            function = self.split(callee.__func__, site)
            return callee if function is callee.__func__ else MethodType(function, callee.__self__)
        if kind is functools.partial and (made := self.split(callee.func, site)) is not callee.func:
            return functools.partial(made, *callee.args, **callee.keywords)
        method = inspect.getattr_static(kind, "__call__", None) if kind.__dictoffset__ else None
        if type(method) is FunctionType and (function := self.split(method, site)) is not method:
            return MethodType(function, callee)
        return callee

    def driver_for(self, function: FunctionType) -> FunctionDriver:
        if driver := self.drivers.get(key := (id(function.__code__), id(function.__globals__))):
            return driver
        module = function.__globals__.get("__name__")
        is_users = not is_library(module) or package_of(module) == self._package
        is_split = known.is_convertible(function) and (is_users or _is_numerical(function))
        with loader.COMPILE_LOCK:
            driver = FunctionDriver(self, function, is_split)
            return self.drivers.setdefault(key, driver)

    def warn(self, declined: Declined, filename: str, line: int) -> None:
        """Warns that numerical work runs in Python, at most once for the executable."""
        if declined.is_loud and not self._has_warned:
            self._has_warned = True
            message = f"this runs in Python, since {declined.reason}. explain() shows each line."
            warnings.warn_explicit(message, PythonTaskWarning, filename, line)


class FunctionDriver:
    """One function's code with sites in it. Sites that never get a region are dropped in time."""

    def __init__(self, program: SplitProgram, function: FunctionType, is_split: bool) -> None:
        self.program, self.code, self.namespace = program, function.__code__, function.__globals__
        node = definition_of(self.code, self.namespace) if is_split else None
        self.outline = Outline(node, self.code) if node else None
        #: By the number of a statement: why it is Python's, or None if it is native.
        self.marks: dict[int, str | None] = {}
        #: By the number of a statement of Python's: the expressions in it that are native.
        self.formulas: dict[int, dict[str, None]] = {}
        #: The positions of the sites that have a region, or call a function that has one.
        self.useful: set[int] = set()
        #: The positions of the sites that have been reached, and left their code to Python.
        self.missed: set[int] = set()
        self._calls = 0
        self._points = points_of(self.outline, self.namespace) if self.outline else []
        self.is_on = [True] * len(self._points)
        sites = [_SITES[x.role](self, position, x) for position, x in enumerate(self._points)]
        self._cells = {SITES: CellType(sites), IS_ON: CellType(self.is_on)}
        #: Makes the driver for a function of this code. None while it is out of date.
        self._bind: Callable[[FunctionType], FunctionType] | None = None

    def note_use(self, position: int, is_useful: bool) -> None:
        (self.useful.add if is_useful else self.useful.discard)(position)

    def turn_off(self, *positions: int) -> None:
        for position in positions:
            if self.is_on[position]:
                self.is_on[position], self._bind = False, None

    def bound_to(self, function: FunctionType) -> FunctionType:
        """Returns the driver bound to the closure of `function`, or `function` if no site is on."""
        if self._bind is not _itself and not self.useful:
            self._calls += 1
            if self._calls >= _PATIENCE and not self.program.options.strict:
                self.turn_off(*range(len(self.is_on)))
        return (self._bind or self._compile())(function)

    def _compile(self) -> Callable[[FunctionType], FunctionType]:
        if not (self.outline and any(self.is_on)):
            self._bind = _itself
            return _itself
        code, free = driver_code(self.outline, self._points, self.is_on), self.code.co_freevars
        own = [self._cells.get(name) for name in code.co_freevars]
        places = [free.index(name) if name in free else -1 for name in code.co_freevars]

        def bind(function: FunctionType) -> FunctionType:
            cells: Any = own
            if closure := function.__closure__:
                cells = [cell or closure[place] for cell, place in zip(own, places, strict=True)]
            made = FunctionType(
                code, function.__globals__, None, function.__defaults__, tuple(cells)
            )
            made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
            return made

        self._bind = bind
        return bind


def _is_numerical(function: FunctionType) -> bool:
    """Whether a library's function is in a package of pure Python, in a module that uses NumPy."""
    names = function.__globals__
    imported = (x for x in list(names.values()) if type(x) in (ModuleType, type(np.sum), np.ufunc))
    has_numpy = any(type(x) is not ModuleType or x is np for x in imported)
    return has_numpy and is_pure_python(package_of(names.get("__name__")))


def _itself(function: FunctionType) -> FunctionType:
    return function


class _Callee:
    """The site of a call, which replaces the callee by its driver."""

    def __init__(self, driver: FunctionDriver, position: int, point: Point) -> None:
        self.driver, self.position, self._misses = driver, position, 0

    def __call__(self, callee: object) -> Any:
        split = self.driver.program.split(callee, self)
        self._misses = self._misses + 1 if split is callee else 0
        (self.driver.missed.add if self._misses else self.driver.missed.discard)(self.position)
        if self._misses == _PATIENCE:
            self.driver.turn_off(self.position)
        return split


class _Site:
    """A place in a driver that has a region. The region is made when the site is first reached."""

    def __init__(self, driver: FunctionDriver, position: int, point: Point) -> None:
        assert driver.outline is not None
        self.driver, self.outline, self.number = driver, driver.outline, point.number
        self._position, self._point, self._misses = position, point, 0.0
        self._skipped = self.outline.variables.index(SKIPPED)

    @functools.cached_property
    def _region(self) -> _SiteRegion:
        self.driver.program.adopt(region := _SiteRegion(self))
        return region

    def _attempt(self, cells: Sequence[CellType]) -> int | None:
        """Tries the region. Returns where Python goes on, or None if Python must run the code.

        After a region that has failed or does not pay, the sites among its statements do not try.
        """
        if skipped := cells[self._skipped].cell_contents:
            owner, last = skipped
            if owner < self._position and self.number <= last:
                self._missed()
                return None
            if self._position <= owner:
                cells[self._skipped].cell_contents = None
        if raises_float_errors():
            return None
        program = self.driver.program
        try:
            outcome = self._region.attempt(cells, None)
        except (TraceError, UnsupportedError) as error:
            program.refusals[threading.get_ident()] = error
            raise
        if type(outcome) is not Declined:
            self._misses -= self._region.worth
            return outcome
        if (
            isinstance(outcome.error, RaisedError)
            and outcome.may_split
            and self._region.checks_raises
        ):
            program.has_raised = True
            del self._region
            return self._attempt(cells)
        if not outcome.may_split:
            cells[self._skipped].cell_contents = self._position, outcome.last or self.number
            if outcome.error:
                self.report(outcome)
        self._missed()
        return None

    def _missed(self) -> None:
        """Counts a visit that ran nothing natively.

        Enough of those show that the function is hot, so all its sites without a region are turned
        off.
        """
        driver, self._misses = self.driver, self._misses + 1
        driver.missed.add(self._position)
        if self._misses >= _PATIENCE and not driver.program.options.strict:
            driver.note_use(self._position, False)
            driver.turn_off(*driver.missed - driver.useful)

    def plain_code(self, last: int) -> CodeType | None:
        """Returns the code, without hooks, of the region that ends at statement `last`, or None."""
        return None

    def trace(self, attempt: Callable[[RegionCode], Trace]) -> Traced:
        """Returns the trace of the longest code that can be native.

        `attempt` traces a candidate.
        """
        raise NotImplementedError

    def report(self, outcome: Traced | Declined) -> None:
        """Marks the statements for `explain`."""
        driver, first = self.driver, self.number
        if isinstance(outcome, Traced):
            driver.marks |= dict.fromkeys(outcome.trace.reached)
            return
        driver.marks |= dict.fromkeys(range(first, (outcome.last or first) + 1), outcome.reason)
        line = self.outline.statements[first].lineno
        # A loop or branch that holds the cause is named by it, once Python has come that far.
        if outcome.last or self.outline.last[first] == first or outcome.error_at in (None, first):
            driver.program.warn(outcome, driver.code.co_filename, line)


class _Statements(_Site):
    """The site ahead of a statement, whose region runs on for as long as it can be native."""

    def __call__(self, cells: Sequence[CellType]) -> int:
        return self._attempt(cells) or self.number

    def plain_code(self, last: int) -> CodeType | None:
        return self.outline.plain([n for n in self.outline.rest_of_block(self.number) if n <= last])

    def trace(self, attempt: Callable[[RegionCode], Trace]) -> Traced:
        outline = self.outline
        numbers = outline.rest_of_block(self.number)
        while True:
            try:
                return Traced(attempt(outline.run_of(numbers)), outline.last[numbers[-1]])
            except MemoryError:
                raise
            except Exception as error:
                culprit = self._culprit(error, numbers)
                if not (
                    numbers := [number for number in numbers if outline.last[number] < culprit]
                ):
                    raise

    def _culprit(self, error: Exception, numbers: list[int]) -> int:
        """Returns the statement at which tracing failed, or whose value cannot leave a region."""
        if number := getattr(error, "statement", None):
            return number
        nodes = self.outline.statements
        binders = [n for n in numbers if getattr(error, "variable", None) in bound_by([nodes[n]])]
        return (binders or numbers)[-1]


class _Expression(_Site):
    """The site of an expression in a statement that runs in Python."""

    __call__ = _Site._attempt

    def plain_code(self, last: int) -> CodeType | None:
        return self.outline.plain(self._point.node)

    def trace(self, attempt: Callable[[RegionCode], Trace]) -> Traced:
        return Traced(attempt(self.outline.expression(self._point.node)), self.number)

    def report(self, outcome: Traced | Declined) -> None:
        if isinstance(outcome, Traced):
            self.driver.formulas.setdefault(self.number, {})[ast.unparse(self._point.node)] = None


class _LoopSite(_Site):
    """The site of a loop that is native except under an `if`, where Python finishes the trip."""

    #: How often the loop has handed a trip to Python, and the nanoseconds that it has saved in all.
    _handovers, _balance = 0, 0.0

    def __call__(self, cells: Sequence[CellType], items: object) -> Iterator[tuple[int, Any]]:
        is_while = isinstance(self._point.node, ast.While)
        if self.driver.is_on[self._position] and (is_while or _can_resume(items)):
            return self._trips(cells, items, is_while)
        self._missed()
        return _in_python(items, is_while)

    def _trips(
        self, cells: Sequence[CellType], items: Any, is_while: bool
    ) -> Iterator[tuple[int, Any]]:
        rest, count = (cells[self.outline.variables.index(name)] for name in (ITEMS, TRIPS))
        following = self.outline.last[self.number] + 1
        while self.driver.is_on[self._position]:
            rest.cell_contents = items
            if (code := self._attempt(cells)) is None:
                break
            if code == following:
                return
            trips = count.cell_contents
            items = None if is_while else items[trips:]
            self._weigh(trips)
            yield code, None
        yield from _in_python(items, is_while)

    def _weigh(self, trips: int) -> None:
        """Counts a handover after `trips` native trips, and turns the site off if it loses."""
        self._handovers += 1
        self._balance += trips * self._region.trip_gain - self._region.handover_cost
        if self._handovers >= _PATIENCE and self._balance < 0 and not self._region.is_strict:
            self.report(Declined("most of its trips need Python"))
            self.driver.note_use(self._position, False)
            self.driver.turn_off(self._position)

    def trace(self, attempt: Callable[[RegionCode], Trace]) -> Traced:
        outline, exits = self.outline, set[int]()
        while True:
            try:
                traced = attempt(outline.loop_of(self.number, exits))
            except MemoryError:
                raise
            except Exception as error:
                culprit = getattr(error, "statement", None) or self.number
                if (found := outline.side_exit(self.number, culprit)) is None or found in exits:
                    raise
                if self.driver.program.options.strict and not getattr(error, "is_allowed", False):
                    raise
                exits.add(found)
            else:
                self._exits = exits
                return Traced(traced, outline.last[self.number])

    def report(self, outcome: Traced | Declined) -> None:
        marks = self.driver.marks
        if isinstance(outcome, Declined):
            if outcome.error is None or not outcome.may_split:
                marks[self.number] = outcome.reason
            return
        left = {n for first in self._exits for n in self.outline.within(first, first)}
        marks |= dict.fromkeys(outcome.trace.reached - left)


def _can_resume(items: object) -> bool:
    return type(items) is range or (type(items) is np.ndarray and items.ndim > 0)


def _in_python(items: Any, is_while: bool) -> Iterator[tuple[int, Any]]:
    return zip(itertools.repeat(0), itertools.repeat(None) if is_while else items)


class _SiteRegion(Region):
    """The region of one site, whose roots are the cells of the driver's variables."""

    _handicap = _DRIVER_TIME

    def __init__(self, site: _Site) -> None:
        options = site.driver.program.options
        is_strict = options.strict and not isinstance(site, _Expression)
        name = f"{site.driver.code.co_name}, line {site.outline.statements[site.number].lineno}"
        super().__init__(
            name, options, Subject(services, is_strict, False, memory_limit=options.memory_limit)
        )
        self._site, self.checks_raises = site, not site.driver.program.has_raised
        self.is_strict, self.trip_gain, self.handover_cost = is_strict, 0.0, 0.0
        self._plain_code, self._gain = functools.cache(site.plain_code), 0.0

    @property
    def worth(self) -> float:
        """The number of visits without a native run that one native run makes up for."""
        return max(self._gain, 4 * self._native_time) / _DRIVER_TIME

    def _is_doubtful(self, entry: RegionEntry, trace: Trace) -> bool:
        return super()._is_doubtful(entry, trace) and bool(self._plain_code(entry.last))

    def _in_python(self, roots: Sequence[Any], named: Any) -> Callable[[], Any] | None:
        lasts = (entry.last for entry in self._entries[False] if entry.fetch(roots, named))
        if (last := next(lasts, None)) is None or (code := self._plain_code(last)) is None:
            return None
        cells = dict(zip(self._site.outline.variables, roots, strict=True))
        closure = tuple(map(cells.__getitem__, code.co_freevars))
        function = FunctionType(code, self._site.driver.namespace, None, None, closure)
        return functools.partial(_as_own, function, self._site.driver.code.co_freevars)

    def _trace(
        self, recorders: list[PythonRecorder], roots: Sequence[Any], named: Any, by_value: bool
    ) -> Traced:
        site = self._site

        def attempt(code: RegionCode) -> Trace:
            recorders.append(recorder := new_recorder(self._subject))
            recorder.checks_raises, names = self.checks_raises, site.outline.variables
            try:
                return trace(
                    recorder, lambda: statements(code, site.driver.namespace, roots, names)
                )
            except Exception as error:
                if member := getattr(error, "member", None):
                    owned = (
                        n for n, cell in zip(names, roots, strict=True) if Member(cell) == member
                    )
                    vars(error).update(
                        variable=next(owned, None), statement=recorder.written.get(member)
                    )
                raise

        traced = site.trace(attempt)
        entry = self._entry_for(traced)
        self._gain, self.handover_cost = entry.gain, entry.cost
        self.trip_gain = min(entry.gain, _MOST_TRIP_GAIN)
        return traced

    def _report(self, outcome: Traced | Declined) -> None:
        driver = self._site.driver
        driver.note_use(self._site._position, self.is_native)
        driver.program.has_loser |= isinstance(outcome, Declined) and outcome.reason == SLOWER
        self._site.report(outcome)


def _as_own(statements: FunctionType, free: Sequence[str]) -> Any:
    """Runs statements whose variables are all free, with the errors of their own function.

    Only those in `free` are free there, so reading another that is unbound raises
    `UnboundLocalError`.
    """
    try:
        return statements()
    except NameError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        code = statements.__code__
        if frame.f_code is code and error.name in {*code.co_freevars} - {*free}:
            message = str(error).replace("free", "local").removesuffix(" in enclosing scope")
            raise UnboundLocalError(message).with_traceback(error.__traceback__) from None
        raise


_SITES: dict[Role, Callable[[FunctionDriver, int, Point], Any]] = {
    Role.STATEMENTS: _Statements,
    Role.LOOP: _LoopSite,
    Role.EXPRESSION: _Expression,
    Role.CALLEE: _Callee,
}
