"""Traces a function into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...device_names import CPU
from ...errors import ThunklineError, TraceError, also
from ...members import MISSING, Member, contents
from ...tree import Branch, Static, Tree, nodes, unflatten
from ..ir import Graph
from ..ops.control import Control
from ..ops.user import UserCall
from ..tracing.active import Restart, recording
from ..tracing.integers import UNROLLS
from ..tracing.operands import CAPTURED, as_tensor
from ..tracing.recorder import UncertainError
from ..tracing.storage import Storage
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from .boundary import UNREAD, flatten_results
from .calling import call
from .context import Lessons, PythonRecorder, Subject


class Trace(NamedTuple):
    graph: Graph
    result: Tree
    recorder: PythonRecorder


def trace(
    subject: Subject, lessons: Lessons, structure: Tree, leaves: Sequence[Any], names: Sequence[str]
) -> Trace:
    """Runs the function on stand-ins for the leaves of its arguments, and of `lessons.variables`.

    Raises `Restart` if the call must be taken apart anew.
    """
    try:
        return _settled(subject, lessons, structure, leaves, names)
    except UncertainError as error:
        if UNROLLS in subject.facts:
            raise
        subject.facts[UNROLLS] = str(error)
        try:
            return _settled(subject, lessons, structure, leaves, names)
        except ThunklineError:
            del subject.facts[UNROLLS]
            raise error from None


def _settled(
    subject: Subject, lessons: Lessons, structure: Tree, leaves: Sequence[Any], names: Sequence[str]
) -> Trace:
    # A function that fills a cache changes what it has read, but only the first time.
    for _ in range(2):
        recorder = PythonRecorder(subject, lessons)
        try:
            with recording(recorder):
                result = _record(recorder, structure, leaves, names)
        except Restart:
            for member, value in recorder.overwritten.items():
                member.set(value)
            raise
        if recorder.watches():
            lessons.watches, lessons.doubts = recorder.watches, []
            return Trace(recorder.graph, result, recorder)
    raise TraceError(
        f"{_name(subject)} changes a container from outside that it also reads, on every call; "
        "pass that as an argument"
    )


def _record(
    recorder: PythonRecorder, structure: Tree, leaves: Sequence[Any], names: Sequence[str]
) -> Tree:
    graph, subject, met = recorder.graph, recorder.subject, list[Any]()
    inputs = [_stand_in(graph, name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    args, kwargs, recorder.variables = unflatten(structure, iter(inputs), met)
    before = _prepare(recorder, structure, met)
    recorder.roots.append((args, kwargs, recorder.variables))
    try:
        returned = _run(recorder, args, kwargs)
    except ThunklineError:
        raise
    except Exception as error:
        raise _failure(subject, error) from error
    results: list[Any] = []
    result = flatten_results(returned, met, before, results)
    graph.outputs = [as_tensor(item).value for item in results]
    if lost := next((tensor.storage.lost for tensor in inputs if tensor.storage.lost), ""):
        raise UncertainError(f"an argument's contents would not be known, because of {lost}")
    graph.updates = {
        position: tensor.storage.value
        for position, tensor in enumerate(inputs)
        if tensor.storage.value is not graph.inputs[position].value
    }
    updated = {id(inputs[position]): position for position in graph.updates}
    graph.aliases = {i: updated[id(item)] for i, item in enumerate(results) if id(item) in updated}
    return result


def _prepare(recorder: PythonRecorder, structure: Any, met: list[Any]) -> dict[int, dict[Any, Any]]:
    """Returns what each container among the arguments holds, by its number in `met`."""
    before = {}
    for number, node in enumerate(nodes(structure)):
        item = met[number]
        if isinstance(node, Static):
            recorder.mark_outer(item)
        elif isinstance(node, Branch) and not isinstance(item, tuple):
            unread = tuple(
                k for k, child in zip(node.keys, node.children, strict=True) if child is UNREAD
            )
            for name in unread:
                Member(item, name).set(MISSING)
            recorder.unread[id(item)] = unread
            if item is not met[0][1]:
                before[number] = contents(item) or {}
    for item in recorder.variables:
        if isinstance(item, Tensor):
            item.storage.frozen = CAPTURED
    return before


def _run(recorder: PythonRecorder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What code without hooks does to state outside would happen only once, so it is undone."""
    function = recorder.mark_outer(recorder.subject.function)
    returned = call(function, *args, **kwargs)
    for array, elements in recorder.arrays.values():
        if array.tobytes() != elements.tobytes():
            array[...] = elements
            raise TraceError(f"{_name(recorder.subject)}: {CAPTURED}")
    return returned


def _stand_in(graph: Graph, name: str, leaf: Any) -> Tensor:
    if type(leaf) in NUMBER_DTYPES:
        return Tensor.of(graph.add_input(name, NUMBER_DTYPES[type(leaf)], (), leaf), is_number=True)
    shape = tuple(map(graph.shapes.new_size, leaf.shape))
    example = leaf if isinstance(leaf, np.ndarray) else None
    dtype = leaf.dtype if leaf.dtype.names else np.dtype(leaf.dtype.name)
    value = graph.add_input(name, dtype, shape, example, getattr(leaf, "device", CPU))
    array: Any = getattr(leaf, "stand_in", example)
    is_direct = array is None or (array.flags.c_contiguous and array.flags.aligned)
    position = len(graph.inputs) - 1
    return Tensor(Storage(value, argument=(position, None if is_direct else array.strides)))


def _name(subject: Subject) -> str:
    return getattr(subject.function, "__name__", "the function")


def _failure(subject: Subject, error: Exception) -> ThunklineError:
    # NumPy wraps what `__float__` raises.
    if isinstance(error.__cause__, ThunklineError):
        return error.__cause__
    if type(error).__module__.startswith("numba"):
        return TraceError(
            f"{_name(subject)} calls a Numba function that fails, or that gets traced arrays in "
            f"code that is not converted; wrap it in tl.kernel: {error}"
        )
    message = f"tracing {_name(subject)} raised {type(error).__name__}: {error}"
    return also(TraceError, type(error))(message)


def is_repeatable(graph: Graph) -> bool:
    """Whether a call that has failed half-way has left nothing behind."""
    ops = [node.op for node in graph.nodes]
    bodies = (body for op in ops if isinstance(op, Control) for body in op.bodies)
    has_effects = any(isinstance(op, UserCall) and op.is_needed for op in ops)
    return not graph.updates and not has_effects and all(map(is_repeatable, bodies))
