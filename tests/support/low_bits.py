"""The types of ml_dtypes that ONNX has, and how to compare arrays of them."""

import ml_dtypes
import numpy as np
from onnx import helper

from support.graphs import peer_session

#: The first that has all of them but the floats of 6 bits, which ONNX Runtime lacks.
OPSET, _IR_VERSION = 25, 13


def _dtypes(names):
    return [np.dtype(getattr(ml_dtypes, name)) for name in names.split()]


INTEGERS = _dtypes("int4 uint4 int2 uint2")
FLOAT8 = _dtypes("float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz")
FLOATS = FLOAT8 + _dtypes("float4_e2m1fn float6_e2m3fn float6_e3m2fn")
INT4, UINT4, E4M3, E5M2, E8M0 = _dtypes("int4 uint4 float8_e4m3fn float8_e5m2 float8_e8m0fnu")
TYPES = [*INTEGERS, *FLOATS, E8M0]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def some(dtype, *shape, seed=0):
    """Finite elements of a dtype of one byte, each as likely as any other."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    drawn = np.random.default_rng([seed, *shape]).choice(values[np.isfinite(values)], shape)
    return np.asarray(drawn).astype(dtype)


def assert_identical(actual, expected):
    """Equal dtypes, shapes and values, down to the sign of a zero."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def peer_results(model, feeds):
    model.ir_version = _IR_VERSION
    return peer_session(model).run(None, feeds)
