"""Traces a whole call, or a region of a function's statements, into a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from ...base.device_names import CPU
from ...base.members import MISSING, Member
from ...base.tree import Tree
from ..ir import Graph
from ..ops.heaps import CloseHeap
from ..syntax.jumps import RESULT
from ..syntax.outline import RegionCode
from ..tracing import hazards
from ..tracing.active import recording
from ..tracing.recorder import graph_break, refusal
from . import hooks
from .calling import call, twin_of
from .context import Hook, PythonRecorder, Subject, context
from .guards import Fetch, Origin, Source, Watches
from .importing import stand_in_for
from .results import Finish, ResultWriter

#: Runs some code on stand-ins, and gives its result.
Program = Callable[[], Any]
# In nanoseconds: copying a byte, and a copy that matters.
_COPY_TIME, _LEAST_COPY_TIME = 0.1, 10_000


class Trace(NamedTuple):
    """The result of tracing: a graph, and the Python functions that run before and after it."""

    graph: Graph
    #: Takes a call's roots and keywords, and gives the graph's inputs and what `finish` needs.
    fetch: Fetch
    #: Makes the result of the outputs, unless the native call gives it with this `structure`.
    finish: Finish | None
    structure: Tree
    watches: Watches
    #: Equal for traces whose plans can stand in for each other. None if a plan needs nothing but
    #: the call's arguments, so that compiled code can take the call with no help.
    key: Hashable
    is_repeatable: bool
    #: The positions of the random generators that the graph draws from, among what `fetch` keeps.
    generators: tuple[int, ...]
    #: The number of lists and generators, each of which takes time to hand over.
    converts: int
    #: The inputs to copy before a run, so that Python can take over from the start if it fails.
    saved: tuple[int, ...]
    #: The nanoseconds that those copies take.
    saving_time: float
    savings: hazards.Savings
    #: Equal for traces whose `fetch` and `finish` do the same.
    identity: Hashable
    #: Whether the trace serves calls both with `out=` and without.
    suits_any_call: bool
    #: The structure of the result, whose leaves are the first outputs.
    visible: Tree
    #: The numbers of the statements that were traced, for a region of a driver.
    reached: set[int]


def new_recorder(subject: Subject) -> PythonRecorder:
    return PythonRecorder(subject, hooks)


def trace(
    recorder: PythonRecorder, program: Program, count: int | None = None, by_value: bool = False
) -> Trace:
    """Runs `program` on stand-ins, and returns its graph with the guards and the results.

    `count` is the number of a whole call's arguments, if all are positional. `by_value` is for a
    call with `out=`.
    """
    graph, guards, subject = recorder.graph, recorder.guards, recorder.subject
    with recording(recorder), np.errstate(all="ignore"):
        returned, recorder.has_ended = program(), True
        is_on_device = any(source.device != CPU for source in graph.inputs)
        (results := ResultWriter(by_value, is_on_device)).write(returned)
        graph.outputs = results.outputs
        for heap in recorder.heaps:
            graph.add_node(CloseHeap(), heap)
        for position, storage in recorder.inputs.items():
            if storage.lost:
                raise refusal(f"an argument's contents would not be known: {storage.lost}")
            if storage.value is not graph.inputs[position].value:
                graph.updates[position] = storage.value
        if graph.updates and recorder.has_copied_arrays:
            raise refusal("it writes to an array that a list of arrays may hold")
        recorder.tidy(graph)
        hazards.keep_failing_nodes(graph)
        is_repeatable = hazards.is_repeatable(graph, subject.engine.draws)
        if recorder.relies_on_python and not (is_repeatable or subject.is_strict):
            raise graph_break(
                "it has side effects, so Python could not repeat it if a check failed"
            )
        if recorder.has_try and (is_on_device or not is_repeatable):
            raise graph_break(
                "a try statement around side effects or GPU work runs only in Python",
                is_allowed=True,
            )
        if recorder.generators and hazards.calls_python(graph):
            raise graph_break("it both draws random numbers and calls a host task", is_allowed=True)
    generators = tuple(results.keep(source.code) for source, _ in recorder.generators.values())
    is_repeatable &= not (is_on_device or subject.is_op)
    saved = hazards.inputs_to_save(graph) if is_repeatable else ()
    savings = hazards.savings_of(graph)
    saving_time = _saving_time(recorder, saved, savings)
    is_plain = not (
        results.finish or saved or (recorder.foreign_types and recorder.uses_numpys_methods)
    )
    # The calls without `out=` must not get a plan that gives arrays for numbers and views.
    is_flat = count is not None and guards.takes_just(count) and is_plain and results.suits_any_call
    key = guards.key, results.key, results.structure, tuple(results.kept), saved, is_repeatable
    return Trace(
        graph,
        guards.fetcher(list(results.kept)),
        results.finish,
        results.structure,
        guards.watches,
        None if is_flat else key,
        is_repeatable,
        generators,
        len(generators) + results.lists + recorder.copied_lists,
        saved,
        saving_time,
        savings,
        (key, guards.input_key),
        results.suits_any_call,
        results.visible,
        recorder.reached,
    )


def _saving_time(recorder: PythonRecorder, saved: Sequence[int], savings: hazards.Savings) -> float:
    """Returns the nanoseconds that copying the `saved` inputs takes in each call.

    It breaks the graph for a small write to a large array, which Python does faster than the copy.
    """
    graph = recorder.graph
    values = {position: graph.inputs[position].value for position in saved}
    sizes = {i: graph.shapes.example(x.size) * x.dtype.itemsize for i, x in values.items()}
    time = _COPY_TIME * sum(sizes.values())
    is_optional = not (recorder.subject.is_strict or savings.has_loop or savings.has_kernel)
    if is_optional and time > max(savings.time / 2, _LEAST_COPY_TIME):
        largest = max(sizes, key=sizes.__getitem__)
        error = graph_break(f"it would have to copy {graph.inputs[largest].name} to undo a failure")
        vars(error)["statement"] = recorder.inputs[largest].first_write
        raise error
    return time


def whole_call(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name_of: Callable[[int], str],
    static: Container[str],
) -> Any:
    """Traces a call of `function`, and returns its result. The guards' roots are its arguments."""
    guards = context().guards
    guards.check(f"len(roots) == {len(args)}", is_native=True)
    if kwargs:
        guards.check(f"tuple(named) == {guards.constant(tuple(kwargs))}")
    else:
        guards.check("not named", is_native=True)

    def source(code: str, name: str) -> Source:
        origin = Origin.STATIC if name in static else Origin.ARGUMENT
        return Source(guards.bind(code), name, origin, is_direct=True)

    sources = [source(f"roots[{position}]", name_of(position)) for position in range(len(args))]
    given = list(map(stand_in_for, args, sources))
    named = {
        name: stand_in_for(item, source(f"named[{guards.constant(name)}]", name))
        for name, item in kwargs.items()
    }
    is_fixed = inspect.isfunction(function) or type(function) is Hook or context().subject.is_op
    holder = Member((function,), 0)
    callee = (
        function if is_fixed else stand_in_for(function, Source("", "self", Origin.OUTER, holder))
    )
    return call(callee, *given, **named)


def statements(
    region: RegionCode, namespace: dict[str, Any], cells: Sequence[CellType], names: Sequence[str]
) -> Any:
    """Traces a region of a driver, and returns where Python goes on.

    The guards' roots are `cells`, those of the variables `names`.
    """
    recorder, own = context(), {}
    members = {name: Member(cell) for name, cell in zip(names, cells, strict=True)}
    for name in sorted({*region.code.co_freevars, *region.released} & members.keys()):
        holder = Source(f"roots[{names.index(name)}]", name, Origin.ARGUMENT, is_own=True)
        own[name] = recorder.cell(members[name], holder, name)
    if RESULT in own:
        Member(own[RESULT]).set(MISSING)
    code = twin_of(region.code, namespace, own)()
    for name, cell in own.items():
        if name not in region.outputs or (name == RESULT and Member(cell).get() is MISSING):
            start = recorder.log[members[name]].start
            cell.cell_contents = None if name in region.released else start
    return code
