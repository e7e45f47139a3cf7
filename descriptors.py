"""Arrays without their data: what models declare, and what the rules of kernels take and return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .base.dtypes import STRING_CODE, STRINGS
from .base.messages import describe
from .errors import InputError

#: A sequence's table has a row for each tensor: the offset of its elements, its rank, and after
#: these two its sizes, padded with zeros.
TABLE_HEAD = 2
# Where NumPy's name for a type, less its underscores, is not ONNX's.
_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
}


@dataclass(frozen=True, eq=False)
class Descriptor:
    """The shape and dtype of an array, without its data."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        count = 1
        for size in self.shape:
            count = count * size
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        return desc, (self.shape, self.dtype)

    def __repr__(self) -> str:
        return describe(self.dtype, [s if isinstance(s, int) else None for s in self.shape])


class Guess(Descriptor):
    """A descriptor of a model's input of which only the rank is known. Its sizes need not fit."""


@dataclass(frozen=True, eq=False)
class AtMost:
    """A size that a kernel reports when it runs, with its upper bound. `at_most` makes one."""

    bound: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return at_most, (self.bound,)


@dataclass(frozen=True)
class Tiling:
    """How a kernel's work is split into blocks, as its `tiling=` rule returns it.

    A rule may also return just the number of blocks. Each field may be a run-time number.

    Parameters
    ----------
    blocks : int
        The number of blocks, which threads share.
    key : int, default 0
        Selects one of the kernel's bodies.
    data : sequence of numbers, optional
        Scalars to pass to the kernel.
    clean : bool, default True
        Whether the arrays in the kernel's `zeroed=` are cleared before it runs.
    threads : int, default 128
        The size of a CUDA block.

    Examples
    --------
    >>> def by_rows(x):
    ...     return tl.Tiling(blocks=x.shape[0])
    >>> by_rows(tl.desc((8, 3), np.float32)).blocks
    8
    """

    blocks: Any
    key: Any = 0
    data: Sequence[Any] = ()
    clean: Any = True
    threads: Any = 128


def desc(shape: Any, dtype: Any) -> Descriptor:
    """Describes an array by its shape and dtype, without its data.

    A kernel's rules return descriptors. `explain`, `memory` and `compile` take them for arrays.

    Parameters
    ----------
    shape : int or sequence of int
        In a kernel's rule, a size may also be a run-time number or an `at_most`.
    dtype : dtype_like

    Returns
    -------
    Descriptor
        It has `shape`, `dtype`, `ndim` and `size`.

    Raises
    ------
    InputError
        If NumPy does not know `dtype`.

    Examples
    --------
    >>> tl.desc((2, 3), np.float32)
    float32[2,3]
    """
    try:
        return Descriptor(
            tuple(shape) if isinstance(shape, tuple | list) else (shape,), np.dtype(dtype)
        )
    except TypeError:
        raise InputError(f"desc: expected a NumPy dtype, got {dtype!r}") from None


def like(x: Any, dtype: Any = None) -> Descriptor:
    """Describes an array that has the shape of another.

    As a kernel's `outputs=` rule, it declares one output like the kernel's one input.

    Parameters
    ----------
    x : array_like or Descriptor
    dtype : dtype_like, optional
        By default, the dtype of `x`.

    Returns
    -------
    Descriptor

    Examples
    --------
    >>> tl.like(np.zeros((2, 3)), np.int32)
    int32[2,3]
    """
    x = x if hasattr(x, "dtype") else np.asarray(x)
    return desc(tuple(x.shape), x.dtype if dtype is None else dtype)


def at_most(bound: Any) -> AtMost:
    """Declares a size of a kernel's output that the kernel itself reports when it runs.

    Parameters
    ----------
    bound : int
        The largest that the size can be. It may be a run-time number.

    Returns
    -------
    AtMost
        A size for `desc`. Outputs that share this object share the size.

    Examples
    --------
    >>> def positives(x):
    ...     return tl.desc(tl.at_most(x.shape[0]), x.dtype)
    >>> positives(np.zeros(8))
    float64[?]
    """
    return AtMost(bound)


@dataclass(frozen=True)
class Port:
    """An input or an output, as `Executable.inputs` and `Executable.outputs` list them.

    For a sequence, an optional or a map, `dtype` and `shape` are those of the tensors in it.

    Attributes
    ----------
    name : str
    dtype : numpy.dtype or None
        `object` for strings, and None if it is not known.
    shape : tuple or None
        A size that may vary is a name or None. The shape is None if the rank is not known.

    Examples
    --------
    >>> double = tl.jit(lambda x: 2 * x)
    >>> [port.name for port in double.inputs]
    ['x']
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    #: "optional", "seq" or "map" for each container around the tensors, from the outside in.
    containers: tuple[str, ...] = field(default=(), repr=False)
    #: The dtype of a map's keys.
    key: np.dtype | None = field(default=None, repr=False)
    #: The model's own strings in the order of their codes, if any can pass through this port.
    vocabulary: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @property
    def type(self) -> str | None:
        """The type as ONNX Runtime spells it, such as "seq(tensor(float))", or None if unknown."""
        if self.dtype is None:
            return None
        text = f"tensor({_onnx_name(self.dtype)})"
        for container in reversed(self.containers):
            key = f"{_onnx_name(np.dtype(self.key))}," if container == "map" else ""
            text = f"{container}({key}{text})"
        return text

    @property
    def has_strings(self) -> bool:
        """Whether its elements or its keys are strings."""
        return STRINGS in (self.dtype, self.key)

    @property
    def is_numeric(self) -> bool:
        """Whether it is certain to be one tensor of numbers, which needs no encoding."""
        return not (self.containers or self.vocabulary or self.has_strings)

    @property
    def element(self) -> Port:
        """The port of what its outermost container holds."""
        return replace(self, containers=self.containers[1:])

    def parts(self, is_input: bool) -> list[Port]:
        """Returns the tensors of numbers and string codes that stand for this port in a graph."""
        if self.is_numeric:
            return [self]

        def part(suffix: str, dtype: np.dtype | None, shape: Any) -> Port:
            return Port(self.name + suffix, STRING_CODE if dtype == STRINGS else dtype, shape)

        match self.containers:
            case ["optional", *_]:
                return [part(".present", np.dtype(bool), ()), *self.element.parts(is_input)]
            case [*_, "map"]:
                return [part(".keys", self.key, (None,)), part(".values", self.dtype, (None,))]
            case ["seq"]:
                # An input has a bit for each rank that occurs, so that each set has a variant.
                ranks = [part(".ranks", np.dtype(np.int64), ())] if is_input else []
                table = part(".table", np.dtype(np.int64), (None, None))
                return [part(".elements", self.dtype, (None,)), table, *ranks]
        return [part("", self.dtype, self.shape)]

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of `shape` has the declared rank and fixed sizes."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b for a, b in pairs if isinstance(a, int))

    def __str__(self) -> str:
        if self.containers:
            return str(self.type)
        name = "string" if self.dtype in (object, STRING_CODE) else str(self.dtype)
        return name if self.shape is None else describe(name, self.shape)


def parts_of(ports: Sequence[Port], is_input: bool) -> list[Port]:
    return [part for port in ports for part in port.parts(is_input)]


def _onnx_name(dtype: np.dtype) -> str:
    return _ONNX_NAMES.get(dtype.name, dtype.name.replace("_", ""))
