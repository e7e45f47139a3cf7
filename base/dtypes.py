"""Kinds of dtypes that NumPy has no word for: strings, narrow floats and low-bit types."""

import numpy as np

#: Strings, as a call gives them.
STRINGS = np.dtype(object)

#: A string inside a graph: its position in a vocabulary. No kernel computes with a record.
STRING_CODE = np.dtype([("string", np.int64)])


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether `dtype` only stores floats, which are computed in float32."""
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


# The bits of each low-bit type, by its name in ml_dtypes, which gives each element a byte.
_LOW_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
    **{f"float8_{name}": 8 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}


def is_low_bit(dtype: np.dtype) -> bool:
    """Whether `dtype` is a float of at most 8 bits or an integer of fewer, which kernels only move.

    Its `kind` is no guide: that is "f" for one of them and "V" for the rest.
    """
    return dtype.type.__name__ in _LOW_BITS


def is_low_bit_integer(dtype: np.dtype) -> bool:
    return is_low_bit(dtype) and "int" in dtype.type.__name__


def is_low_bit_float(dtype: np.dtype) -> bool:
    return is_low_bit(dtype) and not is_low_bit_integer(dtype)


def bits_of(dtype: np.dtype) -> int:
    """Returns the bits of an element as ONNX stores it."""
    return _LOW_BITS.get(dtype.type.__name__, 8 * dtype.itemsize)


def for_npy(array: np.ndarray) -> np.ndarray:
    """Returns `array` with low-bit elements as bare bytes, which NumPy can load again."""
    return array.view("V1") if is_low_bit(array.dtype) else array


def is_storable(dtype: np.dtype) -> bool:
    """Whether kernels can move `dtype`, as they can dates, records and low-bit types too."""
    is_record = bool(dtype.names) and not dtype.hasobject
    return dtype.kind in "biufcmM" or is_record or is_narrow_float(dtype) or is_low_bit(dtype)
