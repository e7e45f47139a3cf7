"""The entry point of a warm call: a Python built-in function, compiled by Numba."""

from __future__ import annotations

from ...base.abi import (
    ARGUMENT,
    FRAME,
    INSTANCE,
    PARAMETER,
    PLAN,
    RUNTIME,
    SECTION_STATE,
    UNOPENED,
    WORD,
    Allocation,
    Form,
    MemoryOrder,
    Request,
    Status,
)
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, field, row, stack_bytes, words
from . import cpython as py
from .inspection import accept, needs_validation, read_host_values, watches_hold
from .patching import REGISTERS

_SHAPE_BYTES = 64 * WORD  # NumPy's highest rank


def enter(self: int, argv: int, argc: int) -> int:
    """Implements `enter(inputs, out, signature)`, bound to the array that holds its frame.

    Returns the result. If there is more to do it returns a list instead, which holds the result
    if tasks have started, and the frame's status says what. A second item, None, says that the run
    is done, and that the result is the list of the first.
    """
    frame_at = row(py.ARRAY, self, 0).address
    frame = row(FRAME, frame_at, 0)
    runtime = row(RUNTIME, frame.runtime, 0)
    inputs, out, signature = words(argv)[0], words(argv)[1], words(argv)[2]
    request, frame.request, frame.section = frame.request, 0, 0

    # The first plan that takes the arguments and passes its guards.
    frame.status, frame.instance = Status.NEED_VARIANT.value, frame.instances
    while frame.instance:
        instance = row(INSTANCE, frame.instance, 0)
        plan = row(PLAN, instance.plan, 0)
        applies = plan.signature == signature
        if applies and not watches_hold(plan):
            answer = py.call_with(plan.precondition, inputs)
            if not answer:
                return 0
            applies = py.is_true(answer) != 0
            py.decref(answer)
        if applies:
            frame.status = _bind(frame_at, inputs, out, request)
            if frame.status != Status.NEED_VARIANT:
                break
        frame.instance = instance.next
    if frame.status != Status.DONE:
        return py.list_new(0)

    if request & Request.BIND_ONLY.value:
        return py.list_new(0)

    instance = row(INSTANCE, frame.instance, 0)
    plan = row(PLAN, instance.plan, 0)
    result = out
    py.incref(result)
    frame.position, frame.lacks_result = UNOPENED, out == runtime.none
    frame.status = Status.NEED_RESULT.value
    # An output whose size depends on data is allocated on a second turn, before the last section.
    is_sized = not plan.is_data_dependent
    while frame.status == Status.NEED_RESULT:
        if frame.lacks_result and is_sized:
            py.decref(result)
            result, frame.lacks_result = _new_result(runtime, instance, inputs), False
            if not result and not plan.is_data_dependent:
                return 0
            if not result:  # Python tries again, and cleans up if it fails too.
                py.clear_error()
                result, frame.lacks_result = runtime.none, True
                py.incref(result)
                break
        thread = py.release_gil()
        frame.status = call(runtime.replay, frame_at)
        py.restore_gil(thread)
        if py.has_error():
            frame.status = Status.RAISED.value
            py.fetch_error(
                field(frame, "error_type"), field(frame, "error"), field(frame, "traceback")
            )
        if request & Request.LEAVE_RESULT.value:
            break
        is_sized = True

    is_done = frame.status == Status.DONE and (out == runtime.none or not plan.is_data_dependent)
    if is_done and plan.form < Form.NESTED.value:
        return result
    is_list = is_done and plan.form == Form.LIST and out == runtime.none
    pending = py.list_new(1 + is_list)
    if pending:
        py.list_give(pending, 0, result)
    if pending and is_list:
        py.incref(runtime.none)
        py.list_give(pending, 1, runtime.none)
    return pending


@njit
def _bind(frame_at: int, inputs: int, out: int, request: int) -> int:
    """Takes the arguments into the frame's instance and binds it. Returns a `Status`."""
    frame = row(FRAME, frame_at, 0)
    runtime, instance = row(RUNTIME, frame.runtime, 0), row(INSTANCE, frame.instance, 0)
    plan = row(PLAN, instance.plan, 0)
    first, count = plan.input_count, plan.input_count + plan.output_count
    if py.tuple_size(inputs) != first:
        return Status.NEED_VARIANT.value

    # `out=` is blamed only after the guards, since another variant may have other outputs.
    is_tuple = plan.form == Form.TUPLE or request & Request.FLAT_OUT.value != 0
    if is_tuple:
        is_sized = row(py.OBJECT, out, 0).type == runtime.tuple_type
        mirrors = is_sized and py.tuple_size(out) == plan.output_count
    else:
        mirrors = plan.form == Form.ARRAY
    mirrors &= out != runtime.none
    for index in range(count):
        parameter, argument = (
            row(PARAMETER, plan.parameters, index),
            row(ARGUMENT, instance.arguments, index),
        )
        item = 0
        if index < first:
            item = py.tuple_item(inputs, index)
        elif mirrors:
            item = py.tuple_item(out, index - first) if is_tuple else out
        alias = parameter.alias
        key = words(instance.variables + parameter.key * WORD)
        if not item or (alias >= 0 and item == py.tuple_item(inputs, alias)):
            argument.array, argument.low, argument.high = 0, 0, 0
            for word in range(1 + 2 * parameter.rank):
                key[word] = 0 if word <= parameter.rank else -1
            if alias >= 0:  # The output is the updated input itself, so it lies as that does.
                source = instance.variables + row(PARAMETER, plan.parameters, alias).key * WORD
                for word in range(1 + parameter.rank):
                    key[word] = words(source)[word]
                bases = words(instance.bases + Allocation.ARGUMENTS.value * WORD)
                bases[index] = bases[alias]
        elif not accept(runtime, instance, index, item):
            if index < first:
                return Status.NEED_VARIANT.value
            mirrors = False
        elif argument.high and not row(py.ARRAY, item, 0).address:
            frame.detail = index
            return Status.NULL_ADDRESS.value

    doubtful = needs_validation(instance)
    read_host_values(instance)
    status = call(runtime.bind, frame_at)
    if status != Status.DONE and status != Status.NEED_MEMORY:
        return status
    if out != runtime.none and not mirrors:
        return Status.BAD_OUT.value
    registers = words(row(SECTION_STATE, instance.sections, 0).bind + REGISTERS)
    for index in range(first, count):
        parameter, item = (
            row(PARAMETER, plan.parameters, index),
            row(ARGUMENT, instance.arguments, index).array,
        )
        for axis in range(parameter.rank if item else 0):
            size = words(parameter.sizes)[axis]
            if size >= 0 and words(row(py.ARRAY, item, 0).sizes)[axis] != registers[size]:
                return Status.BAD_OUT.value
    if doubtful and not request & Request.VALIDATED.value:
        return Status.NEED_VALIDATION.value
    return Status.DONE.value if request & Request.BIND_ONLY.value else status


@njit
def _new_result(runtime: Record, instance: Record, inputs: int) -> int:
    """Allocates the outputs. Returns a new reference, or 0 with Python's error set."""
    plan = row(PLAN, instance.plan, 0)
    if plan.form == Form.NONE:
        py.incref(runtime.none)
        return runtime.none
    result = 0
    if plan.form != Form.ARRAY:
        result = py.tuple_new(plan.output_count)
        if not result:
            return 0
    state = row(
        SECTION_STATE, instance.sections, plan.section_count - 1 if plan.is_data_dependent else 0
    )
    registers, shape = words(state.bind + REGISTERS), stack_bytes(_SHAPE_BYTES)
    for position in range(plan.output_count):
        index = plan.input_count + position
        parameter = row(PARAMETER, plan.parameters, index)
        if parameter.alias >= 0:
            array = py.tuple_item(inputs, parameter.alias)
            py.incref(array)
        elif parameter.number_type:  # The run fills in its value, before Python can see it.
            if parameter.number_type == runtime.float_type:
                array = py.new_float()
            else:
                array = call(runtime.new_scalar, shape, parameter.dtype, 0)
            if not array:
                py.decref(result)
                return 0
            words(instance.bases)[Allocation.ARGUMENTS.value + index] = array + py.VALUE_OFFSET
        else:
            sizes = words(parameter.final_sizes if plan.is_data_dependent else parameter.sizes)
            for axis in range(parameter.rank):
                words(shape)[axis] = registers[sizes[axis]]
            py.incref(parameter.dtype)  # PyArray_NewFromDescr takes it.
            array = call(
                runtime.new_array,
                runtime.array_type,
                parameter.dtype,
                parameter.rank,
                shape,
                0,
                0,
                py.F_CONTIGUOUS if parameter.order == MemoryOrder.FORTRAN else 0,
                0,
            )
            if not array:
                py.decref(result)
                return 0
            words(instance.bases)[Allocation.ARGUMENTS.value + index] = row(
                py.ARRAY, array, 0
            ).address
        if plan.form == Form.ARRAY:
            return array
        py.tuple_give(result, position, array)
    return result
