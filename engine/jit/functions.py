"""The executable of a Python function: one region if it can be, and otherwise a driver."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from time import perf_counter_ns as clock
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...base import tree
from ...base.libraries import is_library, package_of
from ...base.tree import Static
from ...descriptors import Port
from ...errors import InputError, ThunklineError, TraceError, UnsupportedError, also
from ...graph.conversion.context import Hook, PythonRecorder, Subject
from ...graph.conversion.guards import Fetch
from ...graph.conversion.trace import Trace, new_recorder, trace, whole_call
from ...graph.tracing.active import RECORDERS, is_tracing
from ...graph.tracing.recorder import GraphBreakError, NeedsPythonError, RaisedError, recorder
from ...pickles import PublicCall
from ..api.executable import Executable, error_state
from ..api.frontends import Arguments, in_order
from ..native import loader
from ..native.forks import new_lock
from ..runtime.frames import Frame
from ..runtime.instances import PlanInstance
from ..variants import Options
from . import checking, services
from .drawing import drawing
from .regions import (
    CHURN,
    SLOWER,
    TOO_LITTLE,
    Declined,
    Region,
    RegionEntry,
    Traced,
    deliver,
    describe,
    output_names,
    raises_float_errors,
    refused,
)
from .sites import SplitProgram

if TYPE_CHECKING:
    from ..reports.explanation import Explanation
    from ..reports.profile import Profile
    from ..runtime.footprint import Footprint

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_CALL_OPTIONS = "out", "stream"
# A NumPy error state that no call has, so each comes to Python until a plan needs no guards.
_NO_STATE = object()
# A call in Python takes this many more frames of the recursion limit, which matters only beyond a
# shallow depth.
_OWN_FRAMES, _SHALLOW = 6, 4
_MUCH_LONGER, _LONG_CALL = 16, 10_000_000
_LIMIT_LOCK = new_lock()
_FLOAT_ERRORS = Declined("np.errstate asks for floating-point errors")


def signature_of(function: Any) -> inspect.Signature:
    if isinstance(function, JitFunction):
        return function._signature
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return _ANY_ARGUMENTS


def new_function(function: Any, static: Iterable[str | int], options: Options) -> JitFunction:
    """Returns the executable of `tl.jit` for any callable."""
    if not callable(function):
        raise InputError(f"jit: expected a function, got {type(function).__name__}")
    signature = signature_of(function)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    owned = {name for name in _CALL_OPTIONS if takes_any or name in signature.parameters}
    if not owned or services.is_op(function):
        return JitFunction(function, signature, static, options)
    made = _FunctionWithOut(function, signature, static, options)
    made._owned = owned
    return made


class JitFunction(Region):
    """The executable of a Python function.

    A call runs as one region if it can. Otherwise it runs in Python, as a driver whose sites have
    regions of their own.
    """

    #: The options of a call that are parameters of the function's own.
    _owned: Set[str] = frozenset()

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        static: Iterable[str | int],
        options: Options,
    ) -> None:
        name, is_op = (
            getattr(function, "__name__", type(function).__name__),
            services.is_op(function),
        )
        subject = Subject(services, options.strict or is_op, True, is_op, options.memory_limit)
        super().__init__(name, options, subject)
        self._plain_function, self._signature = function, signature
        self._error_state = _NO_STATE
        #: How many calls are running in Python, on any thread.
        self._depth = 0
        #: The nanoseconds of a call after a region had lost a race.
        self._usual_time = 0
        #: Recognises calls in which no part of the function has proved to be native.
        self._is_plain: Fetch | None = None
        parameters = signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._by_position = set(self._positional)
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known: dict[str | int, str] = dict(enumerate(self._positional)) | {
            name: name for name in names
        }
        if unknown := [item for item in static if item not in known]:
            raise InputError(
                f"{self._frontend.name}: static= expected some of {names}, got {unknown}"
            )
        self._static = {known[item] for item in static}
        self._frontend.inputs = tuple(Port(n, None, None) for n in names if n not in self._static)
        parts, serials = self._siblings, itertools.count()
        self._program = SplitProgram(
            function, options, lambda part: parts.update({next(serials): part})
        )

    def _call_in_python(self, inputs: Any, named: Any, out: Any, stream: Any) -> Any:
        if RECORDERS and is_tracing():
            return self._inline(inputs, named, out)
        is_plain = self._is_plain
        if (
            is_plain
            and out is stream is None
            and self._depth < _SHALLOW
            and is_plain(inputs, named)
        ):
            self._depth += 1
            try:
                if self._program.has_loser:
                    return self._timed(self._plain_function, inputs, named)
                return self._plain_function(*inputs, **named)
            finally:
                self._depth -= 1
        if raises_float_errors() and not self._subject.is_op:
            result: Any = _FLOAT_ERRORS
        elif type(result := self.attempt(inputs, named, out, stream)) is not Declined:
            if self._has_flat:
                self._error_state = error_state()
            return result
        return self._interpret(result, inputs, named, out, stream)

    def close(self) -> None:
        self._is_plain = None
        super().close()

    def _second_try(self, frame: Frame, error: BaseException, inputs: Any) -> Any:
        """Returns a function that repeats a failed native call in Python, or None."""
        if not self._can_redo(frame, error, inputs, self._flat_is_repeatable):
            return None
        declined = self._after_failure(error, len(frame.instance.sections) > 1, None)
        return functools.partial(self._interpret, declined)

    def _interpret(self, declined: Declined, inputs: Any, named: Any, out: Any, stream: Any) -> Any:
        """Runs a call that the region has declined, as a driver or as the plain function."""
        function = self._plain_function
        if self._closed or stream is not None:
            self._require_open()
            raise UnsupportedError(f"stream=: the call is not one region, since {declined.reason}")
        if declined.may_split:
            self._program.has_raised |= declined.is_failure
            function = self._program.split(function)
        self._depth += 1
        try:
            if declined.error is None and not declined.is_loud and self._depth <= _SHALLOW:
                result = self._timed(function, inputs, named)
            else:
                with _more_frames():
                    result = self._watched(function, declined, inputs, named)
        finally:
            self._depth -= 1
            if (refusals := self._program.refusals) and threading.get_ident() in refusals:
                raise refusals.pop(threading.get_ident())
        if function is self._plain_function and isinstance(declined.error, GraphBreakError | None):
            self._is_plain = self._recogniser_of(declined)
        return result if out is None else deliver(result, out)

    def _timed(self, function: Any, inputs: Any, named: Any) -> Any:
        """Calls `function`, and times it if a region has lost a race.

        Regions that have lost on little work get another chance once a call takes much longer.
        """
        if not self._program.has_loser:
            return function(*inputs, **named)
        start, result = clock(), function(*inputs, **named)
        time, usual = clock() - start, self._usual_time
        if usual and time > max(_MUCH_LONGER * usual, _LONG_CALL):
            self._last_word = self._is_plain = None
            self._types_seen.clear()
            self._program.drivers, self._program.has_loser, usual = {}, False, 0
        self._usual_time = usual or time
        return result

    def _in_python(self, roots: Sequence[Any], named: Any) -> Callable[[], Any] | None:
        is_taken = any(entry.fetch(roots, named) for entry in self._entries[False])
        return functools.partial(self._plain_function, *roots, **named) if is_taken else None

    def _report(self, outcome: Traced | Declined) -> None:
        self._program.has_loser |= isinstance(outcome, Declined) and outcome.reason == SLOWER

    def _watched(self, function: Any, declined: Declined, inputs: Any, named: Any) -> Any:
        """Calls `function`, and warns if its numerical work runs in Python.

        An error that the trace or the run has foreseen is raised as Thunkline's error too.
        """
        try:
            result = self._timed(function, inputs, named)
        except Exception as error:
            if not _is_foreseen(error, declined):
                raise
            kind = InputError if isinstance(declined.error, InputError) else TraceError
            made = also(kind, type(error))(f"{error} ({declined.reason})")
            vars(made).update(vars(error))
            raise made from error
        has_no_site = function is self._plain_function or declined.reason == CHURN
        if has_no_site and (code := getattr(self._plain_function, "__code__", None)):
            self._program.warn(declined, code.co_filename, code.co_firstlineno)
        return result

    def _trace(
        self, recorders: list[PythonRecorder], roots: Sequence[Any], named: Any, by_value: bool
    ) -> Traced:
        recorders.append(active := new_recorder(self._subject))
        if self._subject.is_strict:
            self._bound(roots, named)

        def program() -> Any:
            return whole_call(self._plain_function, roots, named, self._name, self._static)

        given = dict(zip(self._positional, roots, strict=False)) | named
        static = Static(tuple(given[name] for name in sorted(self._static & given.keys())))
        return Traced(trace(active, program, None if named else len(roots), by_value), None, static)

    def _pays(self, entry: RegionEntry, trace: Trace) -> bool:
        """Whether a whole call is worth compiling.

        It costs little more than one call of NumPy, and less if it needs no guards.
        """
        is_flat = trace.key is None and bool(trace.graph.inputs)
        return (
            is_flat
            or (trace.savings.is_on_arrays and not entry.generators)
            or super()._pays(entry, trace)
        )

    def _name(self, position: int) -> str:
        names = self._positional
        return names[position] if position < len(names) else f"argument {position}"

    def _bound(self, args: Sequence[Any], named: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **named)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise also(InputError, TypeError)(f"{self._frontend.name}({names}): {error}") from None

    def _inline(self, args: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        """Traces the function into the trace of its caller."""
        if out is not None:
            raise UnsupportedError("out=: a traced call cannot take it; assign the result")
        self._require_open()
        return recorder().adapt(self._plain_function)(*args, **named)

    def _public_call(self) -> PublicCall:
        return PublicCall("jit", (self._plain_function,), {"static": sorted(self._static)})

    def _run_by_name(self, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        if feeds.keys() == self._by_position:
            args, named = [feeds[name] for name in self._positional], {}
        else:
            bound = self._bound((), feeds)
            args, named = list(bound.args), bound.kwargs
        if out is not None:
            known = (x.visible for x in self._entries[True] if x.fetch(tuple(args), named))
            [structure] = [*itertools.islice(known, 1)] or [
                self._traced(args, named, by_value=True).trace.visible
            ]
            out = tree.unflatten(structure, iter(in_order(out, output_names(structure))))
        if named:
            result = self._call_in_python(tuple(args), named, out, stream)
        else:
            result = Executable.__call__(self, *args, out=out, stream=stream)
        if type(result) is np.ndarray:
            return {"output": result}
        leaves: list[Any] = []
        return dict(zip(output_names(tree.flatten(result, leaves)), leaves, strict=True))

    def _traced(
        self, args: Sequence[Any], named: Mapping[str, Any], by_value: bool = False
    ) -> Traced:
        """Returns the trace of a call, or raises if it is not one region."""
        self._bound(args, named)
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            try:
                return self._trace([], tuple(args), dict(named), by_value)
            except MemoryError:
                raise
            except Exception as error:
                refusal = refused(error)
                if isinstance(error, TraceError):
                    refusal.add_note(
                        "This needs a function that is native as a whole; see `explain`."
                    )
                raise refusal from error.__cause__

    @contextlib.contextmanager
    def _prepared(
        self, args: Sequence[Any], named: Mapping[str, Any], by_value: bool = False
    ) -> Iterator[tuple[Arguments, RegionEntry, Any]]:
        """Traces a call as one region, and yields its inputs, entry and kept objects."""
        traced = self._traced(args, named, by_value)
        entry = self._entry_for(traced)
        leaves, kept = entry.fetch(tuple(args), dict(named))
        if self._last_word and not (self._last_word.may_split or by_value):
            entry.last_failure = self._last_word.reason
        elif self._subject.is_strict or self._is_worthwhile(entry, traced.trace):
            self._admit(traced, entry, by_value)
        else:
            entry.last_failure = TOO_LITTLE
        with self._compiling(traced.trace, leaves), self._compile_errors():
            yield Arguments(entry.structure, leaves), entry, kept

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> PlanInstance:
        if args and type(args[0]) is Arguments:
            return super()._bind(args, named)
        with self._prepared(args, named) as (given, *_):
            return super()._bind((given,), {})

    def compile(self, /, *inputs: Any, **named: Any) -> None:
        """Compiles for the dtypes and ranks of some arguments, and fills the cache. Nothing runs.

        A function that is not one region compiles each of its regions when a call reaches it.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call. A `tl.desc(shape, dtype)` can take the place of an array.

        Raises
        ------
        TraceError
            With `strict=True`, if some line needs Python.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> f.compile(tl.desc(100, np.float32))
        """
        try:
            with self._tidied():
                self._bind(inputs, named)
        except TraceError as error:
            if self._subject.is_strict and not getattr(error, "is_allowed", False):
                raise

    def explain(self, /, *inputs: Any, **named: Any) -> Explanation:
        """Reports which lines are native, why the others are not, and the tasks. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call. A `tl.desc(shape, dtype)` can take the place of an array.

        Returns
        -------
        Explanation
            Print it to see the source with each line marked.

        Raises
        ------
        TraceError
            With `strict=True`, if some line needs Python.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> "tanh" in str(f.explain(np.ones(100)))
        True
        """
        from .explaining import with_source

        try:
            with self._prepared(inputs, named) as (given, entry, _):
                report = super().explain(given)
                reason = self._why_not(entry)
        except (TraceError, RaisedError, UnsupportedError) as error:
            if self._subject.is_strict and not getattr(error, "is_allowed", False):
                raise
            report, reason = None, describe(error)
        call = self._bound(inputs, named)
        return with_source(
            report, self._frontend.name, self._plain_function, call, self._program, reason
        )

    def _why_not(self, entry: RegionEntry) -> str | None:
        """Returns why a call that can be traced as a whole runs in Python all the same, or None."""
        if raises_float_errors():
            return _FLOAT_ERRORS.reason
        if self._last_word and self._last_word.reason == CHURN:
            return CHURN
        return entry.last_failure

    def memory(self, /, *inputs: Any, **named: Any) -> Footprint:
        """Reports the bytes that a call needs on each device. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call. A `tl.desc(shape, dtype)` can take the place of an array.

        Returns
        -------
        Footprint
            Print it to see the bytes by device.

        Raises
        ------
        TraceError
            If the function is not one native region.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> footprint = f.memory(tl.desc(1_000_000, np.float32))
        """
        with self._prepared(inputs, named) as (given, *_):
            return super().memory(given)

    def dot(self, /, *inputs: Any, after: str | None = None, **named: Any) -> str:
        """Returns the graph of a call in Graphviz's DOT language. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call. A `tl.desc(shape, dtype)` can take the place of an array.
        after : str, optional
            The pass after which to show the graph, or "import". By default, after all passes.

        Returns
        -------
        str

        Raises
        ------
        TraceError
            If the function is not one native region.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> f.dot(np.ones(100), after="import").startswith("digraph")
        True
        """
        with self._prepared(inputs, named) as (given, *_):
            return super().dot(given, after=after)

    def profile(
        self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Profile:
        """Makes one call, and times each of its tasks.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call.
        out, stream : optional
            As for a call.

        Returns
        -------
        Profile
            Print it to see the times. Its `result` is what the call returned.

        Raises
        ------
        TraceError
            If the function is not one native region.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> f.profile(np.zeros(100)).result
        np.float64(0.0)
        """
        if is_tracing():
            raise UnsupportedError("profile: a traced call cannot be timed")
        with self._prepared(inputs, named, out is not None) as (given, entry, kept):
            run = functools.partial(
                self._profile, (given,), {}, None if entry.finish else out, stream
            )
            report = drawing([kept[i] for i in entry.generators], run, lambda report: False)
        if entry.finish:
            result = entry.finish(report.result, kept)
            report.result = result if out is None else deliver(result, out)
        return report

    def check(self, /, *inputs: Any, **named: Any) -> None:
        """Runs the plain function and a compiled one, and compares them.

        Both run on copies of the arguments and of the outer variables that the function names.
        The results are compared, and so are those copies afterwards.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call.

        Raises
        ------
        MismatchError
            If the two differ by more than rounding, or the plain function raises.

        Examples
        --------
        >>> f = tl.jit(lambda x: np.tanh(x).sum())
        >>> f.check(np.arange(100.0))
        """
        given = {self._name(position): item for position, item in enumerate(inputs)} | named

        def compiled(function: Any) -> Executable:
            return new_function(function, self._static, self._options)

        checking.check(self._frontend.name, self._plain_function, compiled, given, len(inputs))


class _FunctionWithOut(JitFunction):
    """The executable of a function that has a parameter `out` or `stream` of its own."""

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if self._owned.isdisjoint(named):
            return super().__call__(*inputs, **named)
        out, stream = (
            None if name in self._owned else named.pop(name, None) for name in _CALL_OPTIONS
        )
        return self._call_in_python(inputs, named, out, stream)


class NativeFunction(JitFunction):
    """The executable of a function that only a trace can run, such as a gradient.

    There is no plain function, so Python takes over no call.
    """

    __name__: str
    _made_by: PublicCall | None

    def _call_in_python(self, inputs: Any, named: Any, out: Any, stream: Any) -> Any:
        if RECORDERS and is_tracing():
            return self._inline(inputs, named, out)
        try:
            result = self.attempt(inputs, named, out, stream)
        except NeedsPythonError as error:
            self._refuse(error)
        if type(result) is Declined:
            # The region remembers its error, which must not gather the frames of later calls.
            raise type(result.error or TraceError())(result.reason)
        self._error_state = None if self._has_flat else self._error_state
        return result

    def _second_try(self, frame: Frame, error: BaseException, inputs: Any) -> Any:
        return (lambda *call: self._refuse(error)) if isinstance(error, NeedsPythonError) else None

    def _refuse(self, error: NeedsPythonError) -> NoReturn:
        """Raises the graph break for values that `tl.jit` would have left to Python."""
        message = f"{self.__name__} must be native, and these values need Python: {error}"
        raise also(TraceError, type(error))(message) from None

    def _can_redo(self, *failure: object) -> bool:
        return False

    def _public_call(self) -> PublicCall:
        assert self._made_by is not None
        return self._made_by

    def check(self, /, *inputs: Any, **named: Any) -> None:
        """Raises `UnsupportedError`, since there is no plain function to compare with."""
        raise UnsupportedError(f"check: {self.__name__} has no plain function to compare with")


class _NativeFunctionWithOut(NativeFunction, _FunctionWithOut):
    """A native function that has a parameter `out` or `stream` of its own."""


def new_native_function(
    name: str,
    function: Callable[..., Any],
    signature: inspect.Signature,
    static: Iterable[str | int],
    options: Options,
    call: PublicCall | None = None,
) -> NativeFunction:
    """Returns a `NativeFunction`. `call` is the public call that a pickle of it holds."""
    owned = signature.parameters.keys() & _CALL_OPTIONS
    made = (_NativeFunctionWithOut if owned else NativeFunction)(
        Hook(function), signature, static, options
    )
    made.__name__ = made._frontend.name = name
    made._subject.is_strict, made._made_by, made._owned = True, call, owned
    return made


@contextlib.contextmanager
def _more_frames() -> Iterator[None]:
    """Raises the recursion limit, so that a decorated function recurses as deep as a plain one."""
    with _LIMIT_LOCK:
        sys.setrecursionlimit(sys.getrecursionlimit() + _OWN_FRAMES)
    try:
        yield
    finally:
        with _LIMIT_LOCK:
            sys.setrecursionlimit(sys.getrecursionlimit() - _OWN_FRAMES)


def _is_foreseen(error: Exception, declined: Declined) -> bool:
    """Whether NumPy or an operator has raised `error` where the trace or the run failed too."""
    if isinstance(declined.error, GraphBreakError | RaisedError | None):
        return False
    if isinstance(error, ThunklineError) or package_of(type(error).__module__) not in (
        "builtins",
        "numpy",
    ):
        return False
    steps = [
        (frame.f_code, line, last)
        for (frame, line), last in zip(
            traceback.walk_tb(error.__traceback__), _offsets(error), strict=True
        )
        if not is_library(frame.f_globals.get("__name__"))
    ]
    if not steps:
        return isinstance(declined.error, InputError)
    code, line, last = steps[-1]
    if dis.opname[code.co_code[last]] in ("RAISE_VARARGS", "RERAISE"):
        return False
    return declined.is_failure or f"{os.path.basename(code.co_filename)}:{line}:" in declined.reason


def _offsets(error: BaseException) -> Iterator[int]:
    step = error.__traceback__
    while step:
        yield step.tb_lasti
        step = step.tb_next
