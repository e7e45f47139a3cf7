"""ONNX's file format: the protobuf messages, and the tensors in and beside them.

Protobuf is imported where it is used, since a start from the cache does without it.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ....base.dtypes import bits_of, is_low_bit, is_narrow_float
from ....base.messages import describe
from ....errors import ModelError, UnsupportedError
from .limits import MOST_RANK, MOST_SPARSE_BYTES, require_at_most
from .packing import packed_size, unpack

if TYPE_CHECKING:
    from onnx import ModelProto, SparseTensorProto, TensorProto

# By TensorProto.DataType: the dtype, and the field for data that is not raw.
_TYPES = {
    1: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    10: ("float16", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
    14: ("complex64", "float_data"),
    15: ("complex128", "double_data"),
    16: ("bfloat16", "int32_data"),
    17: ("float8_e4m3fn", "int32_data"),
    18: ("float8_e4m3fnuz", "int32_data"),
    19: ("float8_e5m2", "int32_data"),
    20: ("float8_e5m2fnuz", "int32_data"),
    21: ("uint4", "int32_data"),
    22: ("int4", "int32_data"),
    23: ("float4_e2m1fn", "int32_data"),
    24: ("float8_e8m0fnu", "int32_data"),
    25: ("uint2", "int32_data"),
    26: ("int2", "int32_data"),
    27: ("float6_e2m3fn", "int32_data"),
    28: ("float6_e3m2fn", "int32_data"),
}
# The types from this code on come from `ml_dtypes`, since NumPy lacks them.
_FIRST_OF_ML_DTYPES = 16
# Enough to show the first line of a Git LFS pointer.
_SHOWN_BYTES = 42


class Files(Protocol):
    """A model and its external data, and a place for its tensors."""

    name: str

    @property
    def contents(self) -> Any:
        """The model, as bytes or as a `ModelProto`."""

    def read_external(self, file: str, offset: int, size: int, location: str) -> np.ndarray:
        """Returns immutable bytes of an external file. Raises `ValueError` if it is too short."""

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Returns the elements of `array`, stored where they take the least memory."""


@functools.cache
def model_class() -> type[ModelProto]:
    """Returns `onnx.ModelProto`, from the one file of the package that defines it.

    `import onnx` would also import `ml_dtypes`, which takes a third of a typical cold load.
    """
    package = importlib.util.find_spec("onnx")
    if not (package and package.origin):
        raise UnsupportedError("loading a model needs the onnx extra: thunkline[onnx]")
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))["ModelProto"]


def parse_model(source: object, name: str) -> ModelProto:
    """Returns the `ModelProto` that `source` is, or that its bytes encode."""
    kind = model_class()
    from google.protobuf.message import DecodeError

    if isinstance(source, bytes | bytearray | memoryview):
        contents, proto = memoryview(source).cast("B"), kind()
        try:
            proto.ParseFromString(contents)
        except (DecodeError, ValueError) as error:
            raise _not_a_model(name, "it cannot be parsed", contents) from error
        if not proto.graph.output:
            raise _not_a_model(name, "it has no graph with outputs", contents)
        return proto
    if not isinstance(source, kind):
        raise ModelError(
            f"load: expected a path, bytes or a ModelProto, got {type(source).__name__}"
        )
    if not source.graph.output:
        raise ModelError(f"{name}: expected an ONNX model, but it has no graph with outputs")
    return source


def _not_a_model(name: str, problem: str, contents: memoryview) -> ModelError:
    """Returns the error for a file that is no model. Its first bytes show what it is instead."""
    if not contents:
        return ModelError(f"{name}: expected an ONNX model, but it is empty")
    return ModelError(
        f"{name}: expected an ONNX model, but {problem}. Its {len(contents):,} bytes begin with "
        f"{bytes(contents[:_SHOWN_BYTES])!r}. "
        "If it is cut short or a web page, download it again. If it is a Git LFS pointer, run "
        "`git lfs pull`. If it is an archive, unpack it. If it is ONNX as text, convert it with "
        "onnx.load and onnx.save. If it has another format, such as .ort, export it as .onnx."
    )


def messages_in(model: ModelProto, kind: str) -> Iterator[Any]:
    """Yields the messages of one kind, such as "NodeProto", at any depth of a model."""
    stack = [model]
    while stack:
        if type(message := stack.pop()).__name__ == kind:
            yield message
        if type(message).__name__ != "TensorProto":
            for field, value in message.ListFields():
                if field.message_type:
                    stack += [value] if hasattr(value, "ListFields") else value


def dtype_of(code: int, location: str) -> np.dtype:
    if code not in _TYPES:
        from onnx import TensorProto

        names = {number: name for name, number in TensorProto.DataType.items()}
        raise UnsupportedError(
            f"{location}: tensors of type {names.get(code, code)} are not supported"
        )
    name = _TYPES[code][0]
    if code >= _FIRST_OF_ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def code_of(dtype: np.dtype) -> int:
    return next(code for code, (name, _) in _TYPES.items() if name == dtype.name)


def read_tensor(tensor: TensorProto, files: Files) -> np.ndarray:
    location, shape = f'tensor "{tensor.name}"', tuple(tensor.dims)
    dtype = dtype_of(tensor.data_type, location)
    require_at_most(location, len(shape), MOST_RANK, "axes")
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == tensor.EXTERNAL:
            flat = _read_external(tensor, dtype, files, location)
        elif tensor.HasField("raw_data"):
            flat = unpack(np.frombuffer(tensor.raw_data, np.uint8), dtype, math.prod(shape))
        else:
            flat = _read_field(tensor, dtype)
        return files.keep(np.require(flat, dtype, ["ALIGNED"]).reshape(shape))
    except (OverflowError, ValueError) as error:
        raise ModelError(
            f"{location}: expected data for {describe(dtype, shape)}, but: {error}"
        ) from error


def read_sparse_tensor(sparse: SparseTensorProto, files: Files) -> np.ndarray:
    values, indices = read_tensor(sparse.values, files), read_tensor(sparse.indices, files)
    size = math.prod(sparse.dims) * values.itemsize
    require_at_most(f'sparse tensor "{sparse.values.name}"', size, MOST_SPARSE_BYTES, "bytes")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        # An index is a position in the flattened tensor, or a row of coordinates.
        (dense if indices.ndim == 2 else dense.reshape(-1))[tuple(np.atleast_2d(indices.T))] = (
            values
        )
    except (IndexError, ValueError) as error:
        raise ModelError(f'sparse tensor "{sparse.values.name}": {error}') from error
    return dense


def _read_field(tensor: TensorProto, dtype: np.dtype) -> np.ndarray:
    numbers = getattr(tensor, _TYPES[tensor.data_type][1])
    if not is_low_bit(dtype):
        # A narrow float is stored as its bits, and a complex number as two parts.
        stored = np.uint16 if is_narrow_float(dtype) else np.empty(0, dtype).real.dtype
        return np.array(numbers, stored).view(dtype)
    # Each number is a byte of the raw data, which some writers take as signed.
    data = np.array(numbers, np.int32)
    low, high = (0, 63) if bits_of(dtype) == 6 else (-128, 255)
    if data.min(initial=0) < low or data.max(initial=0) > high:
        raise ValueError(f"int32_data has a number outside {low} to {high}")
    codes = data.astype(np.uint8)
    # But elements of 6 bits have a number each.
    return (
        codes.view(dtype) if bits_of(dtype) == 6 else unpack(codes, dtype, math.prod(tensor.dims))
    )


def _read_external(tensor: TensorProto, dtype: np.dtype, files: Files, location: str) -> np.ndarray:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    file, offset = fields.get("location", ""), int(fields.get("offset", 0))
    count = math.prod(tensor.dims)
    size = packed_size(count, dtype)
    if 0 < (length := int(fields.get("length", 0))) < size:
        raise ValueError(f"its length is {length:,} bytes, and not {size:,}")
    data = files.read_external(file, offset, size, location)
    return unpack(data, dtype, count)
