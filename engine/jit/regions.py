"""A region: code that runs as one native call where it can, and otherwise declines to run."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns as clock
from typing import Any, NamedTuple

import numpy as np

from ...base import tree
from ...base.abi import Status
from ...base.device_names import CPU
from ...base.tree import Static, Tree, TreeBranch
from ...descriptors import Guess, Port
from ...errors import (
    InputError,
    InternalError,
    KernelError,
    ThunklineError,
    TraceError,
    UnsupportedError,
    also,
)
from ...graph.conversion.context import PythonRecorder, Subject, TooLongError
from ...graph.conversion.guards import Fetch
from ...graph.conversion.results import Finish
from ...graph.conversion.trace import Trace
from ...graph.ir import Value
from ...graph.tracing.recorder import NeedsPythonError, RaisedError
from ..api.executable import Executable, error_state
from ..api.frontends import Arguments
from ..api.plans import MOST_VARIANTS
from ..api.results import as_target
from ..native import loader
from ..plan.signature import CallSignature
from ..runtime import validation
from ..runtime.frames import Frame
from ..variants import Options, Variant
from .drawing import drawing
from .graph_digests import content_of
from .races import Race

# A region stops tracing after this many graph breaks, or variants for arguments of known types.
_MOST_BREAKS, _MOST_REPEATS = 4, 8
# The first errors may be those of bad arguments, and say nothing of later calls.
_FORGIVEN_ERRORS = 8
# A run that needs Python after all is time lost. A region retires once its failures outnumber its
# successes by more than this.
_FORGIVEN_FAILURES = 2
# In nanoseconds: entering a region and leaving it, and each of its inputs and outputs.
_CROSSING_TIME, _OPERAND_TIME = 1_500, 120
_MISS: Any = object()
TOO_LITTLE = "it is too little work to pay for a native call"
CHURN = "its values keep changing in ways that need a new compilation"
SLOWER = "it was timed, and its arguments and results cost more than native code saves"

#: The last of NumPy's error states that was found to ignore floating-point errors, or to warn.
_LENIENT_STATE: list[object] = [None]


def raises_float_errors() -> bool:
    """Whether `np.errstate` asks for more than a warning, which only NumPy itself can give."""
    if (state := error_state()) is not _LENIENT_STATE[0]:
        if not {"raise", "call", "log"}.isdisjoint(np.geterr().values()):
            return True
        _LENIENT_STATE[0] = state
    return False


class Declined(NamedTuple):
    """A region's answer that it has done nothing, so that Python must run the code."""

    reason: str
    #: What tracing or running the code has raised.
    error: Exception | None = None
    #: Whether parts of the code may still be native; if not, the last statement that this covers.
    may_split: bool = True
    last: int | None = None
    #: Whether the user should be warned, and whether the error is that of a run.
    is_loud: bool = False
    is_failure: bool = False
    #: The statement at which tracing has failed, if that is known.
    error_at: int | None = None


@dataclass
class RegionEntry:
    """A way into a region, for the calls that pass the guards of one trace."""

    fetch: Fetch
    finish: Finish | None
    structure: Tree
    signature: CallSignature
    #: The structure of the result.
    visible: Tree
    saved: tuple[int, ...]
    is_repeatable: bool
    generators: tuple[int, ...]
    has_loop: bool
    is_on_device: bool
    #: The number of the last statement that the entry runs.
    last: int | None
    #: The nanoseconds that Python would take for its operations, and that crossing into it takes.
    gain: float
    cost: float
    #: Why Python last had to take over a run.
    last_failure: str | None = None
    #: The runs that have ended natively, less those that have met values which need Python.
    credit: int = 0


class Traced(NamedTuple):
    """A trace of a region, with the number of the last statement that it covers."""

    trace: Trace
    last: int | None = None
    #: Stands for the static arguments, each value of which may have variants of its own.
    static: Hashable = None


class _MissError(Exception):
    """No plan of the region takes the inputs."""


class _NotCompiledError(Exception):
    """The compiler has refused a traced graph. The `__cause__` says why."""


@dataclass
class RegionFrontend:
    """Hands the compiler the graph that a call has just traced, if the call needs a new plan."""

    name: str
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    initializers: tuple[Port, ...] = ()
    #: By thread and by the identity of the call's inputs.
    pending: dict[tuple[int, int], Variant] = field(default_factory=dict)

    def arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
        return args[0]

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        if (variant := self.pending.pop((threading.get_ident(), id(leaves)), None)) is None:
            raise _MissError
        return variant

    def guesses(self) -> tuple[Guess, ...]:
        return ()

    def close(self) -> None:
        self.pending.clear()


class Region(Executable):
    """Code that is traced and compiled on demand, and declines the calls that need Python.

    Subclasses say what is traced. A call passes `roots` and `named`, the objects from which guards
    start.
    """

    _frontend: RegionFrontend
    #: The nanoseconds that a caller spends on having a region at all.
    _handicap = 0.0

    def __init__(self, name: str, options: Options, subject: Subject) -> None:
        super().__init__(RegionFrontend(name), options)
        self._subject = subject
        #: The entries for plain calls, and those for calls with `out=`, each newest first.
        self._entries: tuple[list[RegionEntry], list[RegionEntry]] = [], []
        self._by_identity: dict[Hashable, RegionEntry] = {}
        self._breaks: list[tuple[Fetch, Declined]] = []
        #: The answer to every call that no entry takes, once the region has stopped tracing.
        self._last_word: Declined | None = None
        self._types_seen: set[Hashable] = set()
        self._repeats = self._errors = 0
        self._race: Race | None = None
        #: The nanoseconds of a native call, if a race has measured them.
        self._native_time = 0.0
        #: Whether some plan has no guard that Python must check, and whether Python can repeat a
        #: failed run of every such plan.
        self._has_flat, self._flat_is_repeatable = False, True

    @property
    def is_native(self) -> bool:
        """Whether the region has an entry for some call."""
        return bool(self._by_identity)

    def attempt(
        self,
        roots: Sequence[Any],
        named: Any,
        out: Any = None,
        stream: Any = None,
        is_timed: bool = False,
    ) -> Any:
        """Runs the code natively and returns its result, or returns a `Declined`."""
        if (race := self._race) and not is_timed and out is stream is None:
            return self._raced(race, roots, named)
        for entry in self._entries[out is not None]:
            found = entry.fetch(roots, named)
            if found and (result := self._run(entry, found, out, stream)) is not _MISS:
                return result
        for recognises, declined in self._breaks:
            if recognises(roots, named):
                return declined
        if self._last_word and (out is stream is None or self._last_word.may_split):
            return self._last_word
        with self._tidied():
            return self._first_run(roots, named, out, stream)

    def _raced(self, race: Race, roots: Sequence[Any], named: Any) -> Any:
        """Makes one timed call for a race, natively or in Python, and acts on the outcome."""
        entries, plans = self._entries[False], self._plans.loaded
        plain = self._in_python(roots, named) if race.to_beat else None
        start = clock()
        result = plain() if plain else self.attempt(roots, named, is_timed=True)
        time = clock() - start
        has_traced = self._plans.loaded is not plans or self._entries[False] is not entries
        if type(result) is Declined or has_traced:
            return result
        if (has_won := (race.after_python if plain else race.after_region)(time)) is not None:
            self._race, self._native_time = None, race.usual_inside
            if not has_won and entries:
                self._retire(Declined(SLOWER, may_split=False, last=entries[0].last))
        return result

    def _in_python(self, roots: Sequence[Any], named: Any) -> Callable[[], Any] | None:
        """Returns a function that runs the code as written, or None if no entry takes this call."""
        raise NotImplementedError

    def _retire(self, declined: Declined) -> None:
        """Leaves all calls to Python, except those with `out=`."""
        self._last_word, self._race, self._breaks = declined, None, []
        self._entries, self._by_identity = ([], self._entries[True]), {}
        self._report(declined)

    def _recogniser_of(self, declined: Declined) -> Fetch | None:
        """Returns a test for the calls that will get this `Declined` again, or None."""
        if declined is self._last_word and not self._by_identity:
            return operator.is_not  # A call's roots are never its keywords, so all pass.
        return next((test for test, known in self._breaks if known is declined), None)

    @contextlib.contextmanager
    def _tidied(self) -> Iterator[None]:
        """Collects a trace's garbage after the block, if that has compiled a plan.

        The compiler cannot, since the trace outlives the compiling of its graph.
        """
        plans = self._plans.loaded
        yield
        if self._plans.loaded and self._plans.loaded is not plans:
            self._plans.tidy()

    def _trace(
        self, recorders: list[PythonRecorder], roots: Sequence[Any], named: Any, by_value: bool
    ) -> Traced:
        """Traces the code. Each recorder that it uses is appended to `recorders`."""
        raise NotImplementedError

    def _pays(self, entry: RegionEntry, trace: Trace) -> bool:
        return entry.gain > entry.cost

    def _report(self, outcome: Traced | Declined) -> None:
        """Is told of each trace that will run, and of each new reason to decline."""

    def _first_run(self, roots: Sequence[Any], named: Any, out: Any, stream: Any) -> Any:
        """Traces, compiles and runs a call that no entry takes.

        Returns its result or a `Declined`.
        """
        recorders: list[PythonRecorder] = []
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            try:
                traced = self._trace(recorders, roots, named, out is not None)
            except (InternalError, MemoryError):
                raise
            except Exception as error:
                return self._after_break(error, recorders[-1])
            entry = self._entry_for(traced)
            if declined := self._objection(traced, entry, out is not None or stream is not None):
                return self._remember(declined, recorders[-1])
        if not (found := entry.fetch(roots, named)):
            return Declined(
                "its values changed while it was traced", may_split=False, last=entry.last
            )
        self._admit(traced, entry, out is not None)
        try:
            with self._compiling(traced.trace, found[0]):
                result = self._run(entry, found, out, stream)
        except _NotCompiledError as failure:
            assert isinstance(failure.__cause__, Exception)
            if entry.is_on_device:
                raise failure.__cause__ from failure.__cause__.__cause__
            return self._after_break(failure.__cause__, recorders[-1])
        if result is _MISS:
            return Declined(
                "its values changed while it was compiled", may_split=False, last=entry.last
            )
        return result

    def _entry_for(self, traced: Traced) -> RegionEntry:
        trace = traced.trace
        graph, structure = trace.graph, None if trace.key is None else Static(trace.key)
        return self._by_identity.get(trace.identity) or RegionEntry(
            trace.fetch,
            trace.finish,
            structure,
            self._signatures.intern(structure),
            trace.visible,
            trace.saved,
            trace.is_repeatable,
            trace.generators,
            trace.savings.has_loop,
            any(source.device != CPU for source in graph.inputs),
            traced.last,
            trace.savings.time,
            _CROSSING_TIME * (1 + 2 * trace.converts)
            + _OPERAND_TIME * (len(graph.inputs) + len(graph.outputs))
            + trace.saving_time,
        )

    def _is_placed(self, entry: RegionEntry, trace: Trace) -> bool:
        """Whether the user has asked for a device or a kernel, so that the region must run
        natively.
        """
        is_asked = self._options.device not in (None, CPU)
        return is_asked or entry.is_on_device or trace.savings.has_kernel

    def _is_worthwhile(self, entry: RegionEntry, trace: Trace) -> bool:
        return self._is_placed(entry, trace) or entry.has_loop or self._pays(entry, trace)

    def _is_doubtful(self, entry: RegionEntry, trace: Trace) -> bool:
        """Whether only timing can tell that the region is faster than Python."""
        if self._subject.is_strict or self._is_placed(entry, trace) or trace.key is None:
            return False
        is_formula = trace.savings.is_on_arrays and not (entry.has_loop or trace.converts)
        is_formula &= not entry.saved
        return not (is_formula and (self._subject.is_whole or entry.gain > 2 * entry.cost))

    def _objection(self, traced: Traced, entry: RegionEntry, is_wanted: bool) -> Declined | None:
        """Returns why Python would do better than compiling a trace, or None.

        `is_wanted` says that the call has `out=` or `stream=`.
        """
        trace = traced.trace
        if self._subject.is_strict:
            return None
        if is_wanted and self._last_word and not self._last_word.may_split:
            return None
        if not (is_wanted or self._is_worthwhile(entry, trace)):
            return Declined(TOO_LITTLE, None, False, entry.last)
        values = (source.value for source in trace.graph.inputs)
        types = frozenset((value.dtype, value.rank) for value in values), traced.static
        self._repeats += types in self._types_seen
        self._types_seen.add(types)
        if self._repeats > _MOST_REPEATS:
            self._last_word = Declined(CHURN, is_loud=True)
        return self._last_word

    def _admit(self, traced: Traced, entry: RegionEntry, by_value: bool) -> None:
        """Puts an entry first among the region's, and starts a race if its gain is in doubt."""
        trace = traced.trace
        with loader.COMPILE_LOCK:
            self._by_identity[trace.identity] = entry
            while len(self._by_identity) > MOST_VARIANTS:
                del self._by_identity[next(iter(self._by_identity))]
            kept = set(map(id, self._by_identity.values())) - {id(entry)}
            plain, with_out = (
                [entry]
                * (mode == by_value or trace.suits_any_call or any(x is entry for x in entries))
                + [other for other in entries if id(other) in kept]
                for mode, entries in enumerate(self._entries)
            )
            self._entries = plain, with_out
            if trace.key is None:
                self._flat_is_repeatable &= entry.is_repeatable or entry.is_on_device
                self._has_flat = True
            if self._is_doubtful(entry, trace) and not by_value:
                self._race = self._race or Race(entry.gain, self._handicap)
            elif entry.is_on_device:
                self._race = None
        self._report(traced)

    @contextlib.contextmanager
    def _compiling(self, trace: Trace, leaves: tuple[Any, ...]) -> Iterator[None]:
        """Offers the trace's graph to the compiler, in case no plan takes the inputs `leaves`."""
        graph, frontend = trace.graph, self._frontend
        names = output_names(trace.structure)
        frontend.inputs = _ports([x.name for x in graph.inputs], [x.value for x in graph.inputs])
        frontend.outputs = _ports(output_names(trace.visible), graph.outputs)
        if trace.finish:
            names = output_names(trace.visible)[: len(graph.outputs)]
            names += [f"stored {number}" for number in range(len(graph.outputs) - len(names))]
        key = threading.get_ident(), id(leaves)
        frontend.pending[key] = Variant(
            lambda: graph, lambda: content_of(graph, names), trace.structure, names, trace.watches
        )
        try:
            yield
        finally:
            frontend.pending.pop(key, None)

    def _add_plan(self, frame: Frame, *arguments: Any) -> bool:
        try:
            return super()._add_plan(frame, *arguments)
        except (UnsupportedError, KernelError) as error:
            if self._subject.is_strict:
                raise
            raise _NotCompiledError from error

    @contextlib.contextmanager
    def _compile_errors(self) -> Iterator[None]:
        """Raises the compiler's own error, for a report, which has no Python to fall back on."""
        try:
            yield
        except _NotCompiledError as failure:
            assert failure.__cause__ is not None
            raise failure.__cause__ from failure.__cause__.__cause__

    def _after_break(self, error: Exception, recorder: PythonRecorder) -> Declined:
        """Returns the `Declined` for a tracing error, or raises it if Python may not take over."""
        is_python_error = isinstance(error, InputError) and not isinstance(error, NeedsPythonError)
        is_on_device = any(source.device != CPU for source in recorder.graph.inputs)
        is_accepted = is_python_error or getattr(error, "is_allowed", False)
        is_refused = self._subject.is_strict and not is_accepted
        if self._subject.is_op or is_refused or (is_python_error and is_on_device):
            refusal = refused(error)
            if is_refused and not self._subject.is_op and isinstance(error, TraceError):
                refusal.add_note(
                    "Rewrite that line, or move it out of the function that must be native."
                )
            raise refusal
        has_arrays = any(source.value.rank for source in recorder.graph.inputs)
        is_loud = isinstance(error, TraceError | UnsupportedError) and has_arrays
        # The frames of a trace hold the user's objects.
        kept = type(error)(str(error)) if isinstance(error, InputError | TraceError) else None
        if isinstance(error, TraceError) and not has_arrays:
            kept = None  # It is all Python's, and passes through as it is.
        is_loud = not getattr(error, "is_quiet", not is_loud)
        error_at = getattr(error, "statement", None)
        declined = Declined(describe(error), kept, is_loud=is_loud, error_at=error_at)
        self._errors += is_python_error
        if isinstance(error, TooLongError) and error.is_quiet:
            self._last_word = declined._replace(may_split=False)
            return self._remember(self._last_word, recorder)
        if is_python_error and self._errors <= _FORGIVEN_ERRORS:
            return declined._replace(may_split=not self._subject.is_whole)
        return self._remember(declined, recorder)

    def _remember(self, declined: Declined, recorder: PythonRecorder) -> Declined:
        """Notes a reason to decline, so that like calls are not traced again, and returns it."""
        if len(self._breaks) >= _MOST_BREAKS and not self._subject.is_strict:
            self._breaks, self._last_word = [], declined
        elif declined is not self._last_word:
            self._breaks = [(recorder.guards.recogniser(), declined), *self._breaks[:MOST_VARIANTS]]
        self._report(declined)
        return declined

    def _run(
        self, entry: RegionEntry, found: Any, out: Any, stream: Any, is_lent: bool = False
    ) -> Any:
        """Makes the native call.

        Returns the result, a `Declined`, or `_MISS` if no plan takes it.
        """
        leaves, kept = found
        if entry.generators and not is_lent:
            run = functools.partial(self._run, entry, found, out, stream, True)
            return drawing([kept[i] for i in entry.generators], run, _is_undone)
        is_plain = out is None and stream is None and not entry.is_on_device
        saved = [(leaves[i], leaves[i].copy("K")) for i in entry.saved] if entry.saved else ()
        frames = self._frames
        try:
            frame = frames.pop()
        except IndexError:
            frame = self._new_frame()
        start = clock() if (race := self._race) else 0
        try:
            result = frame.enter(leaves, None, entry.signature) if is_plain else []
            if type(result) is list:
                if result:
                    result = self._complete(frame, leaves, result)
                else:
                    given, target = (
                        Arguments(entry.structure, leaves),
                        None if entry.finish else out,
                    )
                    with self._blamed_for_memory():
                        result = self._call(frame, self._enter, (given,), {}, target, stream)
        except _MissError:
            return _MISS
        except BaseException as error:
            frame.abandon()
            is_repeatable = entry.is_repeatable and (entry.structure or self._flat_is_repeatable)
            if entry.is_on_device or not self._can_redo(frame, error, leaves, bool(is_repeatable)):
                raise
            for array, elements in saved:
                if array.flags.writeable:
                    array[...] = elements
            if isinstance(error, NeedsPythonError) or frame.status is Status.NEED_VALIDATION:
                entry.last_failure, entry.credit = f"for some values, {error}", entry.credit - 1
            declined = self._after_failure(error, entry.has_loop, entry.last)
            if entry.credit < -_FORGIVEN_FAILURES and len(self._by_identity) == 1:
                self._retire(declined._replace(error=None, reason=str(entry.last_failure)))
            return declined
        finally:
            frames.append(frame)
        entry.credit += 1
        if race:
            race.inside = clock() - start
        if entry.finish is None:
            return result
        return (
            entry.finish(result, kept) if out is None else deliver(entry.finish(result, kept), out)
        )

    def _can_redo(
        self, frame: Frame, error: BaseException, leaves: Any, is_repeatable: bool
    ) -> bool:
        """Whether Python can take over a call that has failed, as though it had never begun."""
        if self._subject.is_op or not isinstance(error, InputError | UnsupportedError):
            return False
        if str(error).startswith("out="):
            return False
        is_unforeseen = isinstance(error, NeedsPythonError | UnsupportedError)
        if frame.status is Status.NEED_VALIDATION:
            try:
                validation.validate_writes(frame.instance.plan, leaves, ())
            except InputError:
                return not self._subject.is_strict
            return False
        if frame.status not in (Status.CHECK_FAILED, Status.TASK_FAILED):
            return False
        is_early = (
            frame.status is Status.CHECK_FAILED and frame.section is frame.instance.sections[0]
        )
        return (is_early or is_repeatable) and not (is_unforeseen and self._subject.is_strict)

    def _after_failure(self, error: BaseException, has_loop: bool, last: int | None) -> Declined:
        """Returns the `Declined` for a run that has failed.

        A loop that ended in a `raise` may be split, to run natively as far as that statement.
        """
        assert isinstance(error, Exception)
        may_split = has_loop and isinstance(error, RaisedError)
        is_loud = isinstance(error, NeedsPythonError) or "overlaps" in str(error)
        return Declined(describe(error), error, may_split, last, is_loud, is_failure=True)


def _is_undone(result: object) -> bool:
    return result is _MISS or type(result) is Declined


def describe(error: Exception) -> str:
    """Returns an error of tracing or running as the reason that `explain` shows."""
    is_ours = isinstance(error, InputError | TraceError | UnsupportedError | KernelError)
    return str(error) if is_ours else f"tracing raised {type(error).__name__}: {error}"


def refused(error: Exception) -> Exception:
    """Returns an error of tracing as Thunkline's own, for a caller who allows only native code."""
    if isinstance(error, ThunklineError):
        return error
    if isinstance(error.__cause__, ThunklineError):  # NumPy wraps what `__float__` raises.
        return error.__cause__
    made = also(TraceError, type(error))(describe(error))
    made.__cause__ = error
    return made


def deliver(result: object, out: Any) -> Any:
    """Copies a result into `out=`, where no native call could write it there."""
    results: list[Any] = []
    targets = tree.leaves_like(tree.flatten(result, results), out) or []
    arrays, targets = list(map(np.asarray, results)), list(map(as_target, targets))
    ours, theirs = (
        [(x.dtype, x.shape) if isinstance(x, np.ndarray) else None for x in side]
        for side in (arrays, targets)
    )
    if ours != theirs or not all(target.flags.writeable for target in targets):
        raise InputError(
            "out=: expected writable arrays with the structure and types of the result"
        )
    for target, array in zip(targets, [array.copy() for array in arrays], strict=True):
        target[...] = array
    return out


def output_names(result: Tree) -> list[str]:
    if not (isinstance(result, TreeBranch) and result.kind is dict):
        return list(tree.paths(result, "output"))
    pairs = zip(result.children, result.keys, strict=True)
    return [path for child, key in pairs for path in tree.paths(child, str(key))]


def _ports(names: Sequence[str], values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(
        Port(name, value.dtype, tuple(n if isinstance(n, int) else None for n in value.shape))
        for name, value in zip(names, values, strict=False)
    )
