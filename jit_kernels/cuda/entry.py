"""The entry point of a warm call with device arrays: a Python built-in, compiled by Numba.

It puts NumPy stand-ins in place of the arrays, and enters `runtime/entry.py` with those.
"""

from __future__ import annotations

from ...base.abi import (
    FRAME,
    INSTANCE,
    PARAMETER,
    PLAN,
    RUNTIME,
    SECTION_STATE,
    WORD,
    Form,
    Request,
    Status,
    columns,
)
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, clear_bytes, row, stack_bytes, words
from ..layouts.nvidia import CU_STREAM_LEGACY
from ..layouts.submission import DISPATCH, GPU, LANE, LANES, NO_OUT, ON_HOST, ONE_OUT
from ..runtime import cpython as py
from ..runtime.patching import REGISTERS
from . import lanes
from .interfaces import MAKE, OWNS_STREAMS, set_error_aside, stand_in
from .submission import pop, push

_take, _order, _hold = njit(lanes.take), njit(lanes.order), njit(lanes.hold)

_MOST_ARRAYS = 1024
#: The state of one call. It owns the Python objects in the columns from `held` on.
_CALL = columns(
    *("dispatch", "runtime", "lane", "chosen", "streams", "stream_count", "like", "library"),
    *("ordinal", "held", "key", "inputs", "out", "route", "result"),
)
_CALL_BYTES, _STREAM_BYTES = _CALL.itemsize, _MOST_ARRAYS * WORD
_ARGV_BYTES = 5 * WORD
_SIGNATURE, _LANES = 0, 1  # Of a route.


def enter(self: int, argv: int, argc: int) -> int:
    """Implements `enter(inputs, out, stream)`.

    Returns the result, or a list if Python must make the call.
    """
    call_at = stack_bytes(_CALL_BYTES)
    clear_bytes(call_at, _CALL_BYTES)
    this = row(_CALL, call_at, 0)
    this.dispatch, this.streams = row(py.ARRAY, self, 0).address, stack_bytes(_STREAM_BYTES)
    dispatch = row(DISPATCH, this.dispatch, 0)
    this.runtime, inputs, out = dispatch.runtime, words(argv)[0], words(argv)[1]

    is_done = False
    if _read_arguments(this, inputs, out, words(argv)[2]):
        lanes_at = row(py.ARRAY, py.tuple_item(this.route, _LANES), 0).address
        if not push(dispatch.driver, row(LANES, lanes_at, 0).context):
            stream = this.chosen or words(this.streams)[0] or CU_STREAM_LEGACY
            this.lane = _take(lanes_at, stream)
            if this.lane > 0:
                is_done = _run(this, inputs, out)
                row(LANE, this.lane, 0).is_taken = False
            error = set_error_aside()
            pop(dispatch.driver)
            py.restore_error(*error)
    elif py.has_error() and py.error_matches(dispatch.exception):
        py.clear_error()  # Python reads the arguments again, and says what is wrong.

    result = this.result if is_done else 0
    for owned in (this.held, this.key, this.inputs, this.out, this.route, this.result - result):
        py.decref(owned)
    return result if is_done or py.has_error() else py.list_new(0)


@njit
def _read_arguments(this: Record, inputs: int, out: int, stream: int) -> bool:
    """Makes the stand-ins and finds the route for their devices. Returns whether there is one."""
    runtime, dispatch = row(RUNTIME, this.runtime, 0), row(DISPATCH, this.dispatch, 0)
    is_tuple = row(py.OBJECT, out, 0).type == runtime.tuple_type
    form = py.tuple_size(out) if is_tuple else NO_OUT if out == runtime.none else ONE_OUT
    first, targets = py.tuple_size(inputs), 0 if form == NO_OUT else abs(form)
    if first + targets > _MOST_ARRAYS:
        return False
    this.held, this.key = py.list_new(0), py.tuple_new(1 + first + targets)
    this.inputs, this.out = py.tuple_new(first), py.tuple_new(targets)
    if not (this.held and this.key and this.inputs and this.out):
        return False
    py.tuple_give(this.key, 0, py.new_int(form))
    for index in range(first + targets):
        if index < first:
            item, into, position = py.tuple_item(inputs, index), this.inputs, index
        else:
            position = index - first
            item, into = py.tuple_item(out, position) if is_tuple else out, this.out
        array, ordinal = _read(this, item)
        if not array:
            return False
        py.tuple_give(into, position, array)
        py.tuple_give(this.key, 1 + index, py.new_int(ordinal))
    if stream != runtime.none:
        handle = py.call_with(dispatch.stream_handle, stream)
        this.chosen = py.as_int(handle) if handle else 0
        py.decref(handle)
    this.route = 0 if py.has_error() else py.item(dispatch.routes, this.key)
    return this.route != 0 and this.route != runtime.none


@njit
def _read(this: Record, item: int) -> tuple[int, int]:
    """Returns a new reference to the item or its stand-in (0 on failure), and its GPU's ordinal."""
    runtime, dispatch = row(RUNTIME, this.runtime, 0), row(DISPATCH, this.dispatch, 0)
    library = py.item(dispatch.libraries, row(py.OBJECT, item, 0).type)
    py.decref(library)  # The table keeps it.
    if not library or this.stream_count == _MOST_ARRAYS:
        return 0, 0
    if library == runtime.none:
        py.incref(item)
        return item, ON_HOST
    array, ordinal, stream = stand_in(runtime, dispatch, library, item)
    if not array or py.list_append(this.held, item):
        py.decref(array)
        return 0, 0
    if not this.like:
        this.like, this.library, this.ordinal = item, library, ordinal
    words(this.streams)[this.stream_count] = stream
    this.stream_count += 1
    return array, ordinal


@njit
def _run(this: Record, inputs: int, out: int) -> bool:
    """Submits the call. Returns False if it has failed, or has started nothing."""
    runtime, lane = row(RUNTIME, this.runtime, 0), row(LANE, this.lane, 0)
    frame = row(FRAME, row(py.ARRAY, lane.frame, 0).address, 0)
    py.decref(_enter_frame(this, runtime.none, Request.BIND_ONLY.value | Request.VALIDATED.value))
    if frame.status != Status.DONE or py.has_error():
        return False
    instance, given = row(INSTANCE, frame.instance, 0), this.stream_count
    plan = row(PLAN, instance.plan, 0)
    if plan.is_data_dependent or plan.form == Form.NESTED or plan.gpu_count > 1:
        return False
    if out == runtime.none:
        if not _new_result(this, instance, inputs):
            return False
    elif plan.form == Form.NONE or (plan.form == Form.TUPLE) != (
        row(py.OBJECT, out, 0).type == runtime.tuple_type
    ):
        return False
    else:
        py.incref(out)
        this.result = out
    if _order(lane.gpu, this.streams, this.stream_count, 1):
        return False

    outcome = _enter_frame(this, this.out, Request.FLAT_OUT.value)
    has_started = outcome != 0 and (outcome == this.out or py.list_size(outcome) > 0)
    py.decref(outcome)
    if not has_started or (frame.status != Status.DONE and not _finish(lane, 0)):
        return False
    # With `stream=`, only the streams that the engine has made for its own arrays wait.
    owns = py.tuple_item(this.library, OWNS_STREAMS) == row(DISPATCH, this.dispatch, 0).true
    skipped = 0 if not this.chosen else given if owns else this.stream_count
    status = _order(lane.gpu, this.streams + skipped * WORD, this.stream_count - skipped, 0)
    status = status or _hold(this.lane, this.held)
    return not status or _finish(lane, status)


@njit
def _enter_frame(this: Record, out: int, request: int) -> int:
    frame, argv = row(LANE, this.lane, 0).frame, stack_bytes(_ARGV_BYTES)
    row(FRAME, row(py.ARRAY, frame, 0).address, 0).request = request
    words(argv)[0], words(argv)[1] = this.inputs, out
    words(argv)[2] = py.tuple_item(this.route, _SIGNATURE)
    return call(row(RUNTIME, this.runtime, 0).enter, frame, argv, 3)


@njit
def _finish(lane: Record, status: int) -> bool:
    """Lets Python replay to the end, or raise the error for `status`.

    Returns False if it raised.
    """
    number = py.new_int(status)
    answer = py.call_with(lane.finish, number) if number else 0
    py.decref(number)
    py.decref(answer)
    return answer != 0


@njit
def _new_result(this: Record, instance: Record, inputs: int) -> bool:
    """Allocates the outputs with the first device array's library. Their stand-ins become `out`."""
    plan = row(PLAN, instance.plan, 0)
    py.decref(this.out)
    this.out, this.result = py.tuple_new(plan.output_count), py.tuple_new(plan.output_count)
    if not (this.out and this.result):
        return False
    for position in range(plan.output_count):
        parameter = row(PARAMETER, plan.parameters, plan.input_count + position)
        if parameter.alias >= 0:
            item = py.tuple_item(inputs, parameter.alias)
            array = py.tuple_item(this.inputs, parameter.alias)
            py.incref(item)
            py.incref(array)
        else:
            item = _new_array(this, instance, parameter)
            array = _read(this, item)[0] if item else 0
        py.tuple_give(this.result, position, item)
        py.tuple_give(this.out, position, array)
        if not array:
            return False
    if plan.form != Form.TUPLE:
        results = this.result
        is_array = plan.form == Form.ARRAY
        this.result = py.tuple_item(results, 0) if is_array else row(RUNTIME, this.runtime, 0).none
        py.incref(this.result)
        py.decref(results)
    return True


@njit
def _new_array(this: Record, instance: Record, parameter: Record) -> int:
    registers = words(row(SECTION_STATE, instance.sections, 0).bind + REGISTERS)
    shape = py.tuple_new(parameter.rank)
    for axis in range(parameter.rank if shape else 0):
        py.tuple_give(shape, axis, py.new_int(registers[words(parameter.sizes)[axis]]))
    ordinal = py.new_int(this.ordinal)
    stream = py.new_int(row(GPU, row(LANE, this.lane, 0).gpu, 0).stream)
    argv, made = stack_bytes(_ARGV_BYTES), 0
    for index, argument in enumerate((this.like, shape, parameter.dtype, ordinal, stream)):
        words(argv)[index] = argument
    if not py.has_error():
        made = py.call_vector(py.tuple_item(this.library, MAKE), argv, 5, 0)
    for owned in (shape, ordinal, stream):
        py.decref(owned)
    return made
