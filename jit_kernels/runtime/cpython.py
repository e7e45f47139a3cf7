"""The parts of CPython's and NumPy 2's C interfaces that the entry point reads and calls."""

from __future__ import annotations

import numpy as np
from llvmlite import ir
from numba import types

from ..compiler.intrinsics import I64, c_function, call_named, primitive

# The size of an object's header depends on how Python was built. The type is its last word.
_HEAD = [(f"header{i}", "i8") for i in range(object.__basicsize__ // 8 - 1)] + [("type", "i8")]

OBJECT = np.dtype(_HEAD, align=True)
#: Where the value lies in a `float`, a `complex` or a NumPy scalar.
VALUE_OFFSET = OBJECT.itemsize
CELL = np.dtype([*_HEAD, ("held", "i8")], align=True)
LIST = np.dtype([*_HEAD, ("length", "i8"), ("objects", "i8")], align=True)
ARRAY = np.dtype(
    [
        *_HEAD,
        ("address", "i8"),
        ("rank", "i4"),
        ("sizes", "i8"),
        ("steps", "i8"),
        ("owner", "i8"),
        ("descriptor", "i8"),
        ("bits", "i4"),
    ],
    align=True,
)
DESCRIPTOR = np.dtype(
    [
        *_HEAD,
        ("scalar_type", "i8"),
        ("kind", "u1"),
        ("letter", "u1"),
        ("byte_order", "u1"),
        ("number", "i4"),
        ("bits", "u8"),
        ("width", "i8"),
    ],
    align=True,
)
C_CONTIGUOUS, F_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x2, 0x100, 0x400
BIG_ENDIAN = ord(">")

incref = c_function("Py_IncRef", 1)
decref = c_function("Py_DecRef", 1)
tuple_new = c_function("PyTuple_New", 1)
tuple_size = c_function("PyTuple_Size", 1)
tuple_item = c_function("PyTuple_GetItem", 2)
tuple_give = c_function("PyTuple_SetItem", 3, types.int32)
list_new = c_function("PyList_New", 1)
list_give = c_function("PyList_SetItem", 3, types.int32)
list_append = c_function("PyList_Append", 2, types.int32)
list_size = c_function("PyList_Size", 1)
new_bool = c_function("PyBool_FromLong", 1)
new_int = c_function("PyLong_FromLongLong", 1)
as_int = c_function("PyLong_AsLongLong", 1)
item = c_function("PyObject_GetItem", 2)
call_vector = c_function("PyObject_Vectorcall", 4)
capsule_new = c_function("PyCapsule_New", 3)
capsule_pointer = c_function("PyCapsule_GetPointer", 2)
capsule_context = c_function("PyCapsule_GetContext", 1)
capsule_set_context = c_function("PyCapsule_SetContext", 2, types.int32)
error_matches = c_function("PyErr_ExceptionMatches", 1, types.int32)
int_value = c_function("PyLong_AsLongLongAndOverflow", 2)
dict_item = c_function("PyDict_GetItem", 2)
call_with = c_function("PyObject_CallOneArg", 2)
is_true = c_function("PyObject_IsTrue", 1, types.int32)
release_gil = c_function("PyEval_SaveThread", 0)
restore_gil = c_function("PyEval_RestoreThread", 1)
has_error = c_function("PyErr_Occurred", 0)
clear_error = c_function("PyErr_Clear", 0)
fetch_error = c_function("PyErr_Fetch", 3)
restore_error = c_function("PyErr_Restore", 3)
check_signals = c_function("PyErr_CheckSignals", 0, types.int32)
take_gil = c_function("PyGILState_Ensure", 0, types.int32)
return_gil = c_function("PyGILState_Release", 1)


@primitive(types.int64)
def new_float(builder: ir.IRBuilder) -> ir.Value:
    return call_named(builder, "PyFloat_FromDouble", I64, ir.DoubleType()(0))
