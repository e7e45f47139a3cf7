"""Names for the values of compiled code, for use in annotations.

Numba infers these types itself, and Python's type system cannot spell most of them. The names are
for the reader.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

#: A row of a table from `intrinsics.row`, whose attributes are its columns.
Record: TypeAlias = Any
#: Raw memory from `intrinsics.pointer` or `words`, which indexes like an array with no bounds.
Pointer: TypeAlias = Any
#: A value of the Numba type `simd.Vector`.
SimdVector: TypeAlias = Any
#: A function that only compiled code can call: an intrinsic, or a result of `compiling.njit`.
Compiled: TypeAlias = Any
#: A task's entry point, `kernel(block, begin, end)`, which returns a status.
Kernel: TypeAlias = Callable[[int, int, int], int]

#: What a CUDA kernel gets as `simd`: the module `primitives`, or a `simulated.Primitives`.
GpuPrimitives: TypeAlias = Any
#: What a CUDA kernel gets as `device`: the decorator that makes a device function.
DeviceJit: TypeAlias = Callable[[Callable[..., Any]], Compiled]
#: A CUDA kernel's array in shared memory or in registers.
LocalArray: TypeAlias = Any
