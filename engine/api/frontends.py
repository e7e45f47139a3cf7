"""The interface of an executable's front end, and the conversion of arguments to arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...base.arrays import acts_as_array
from ...base.dtypes import is_storable
from ...base.members import Holder
from ...base.tree import Tree
from ...descriptors import Descriptor, Guess, Port
from ...errors import InputError
from ..devices.registry import device_argument
from ..variants import Variant


class Arguments(NamedTuple):
    """A call's arguments, taken apart into their structure and their arrays and numbers."""

    #: The `CallSignature.structure` of the call.
    structure: Tree
    leaves: tuple[Any, ...]


class Frontend(Protocol):
    """The source of an executable's graphs: a traced function or a loaded model."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: tuple[Port, ...]

    def arguments(self, args: Sequence[Any], named: Mapping[str, Any]) -> Arguments: ...

    def variant(self, structure: Tree, leaves: Sequence[Any]) -> Variant:
        """Returns the variant to compile for a call that no plan takes."""

    def guesses(self) -> tuple[Guess, ...]:
        """Returns inputs to compile for when the caller gives none, or () if none are known."""

    def close(self) -> None:
        """Releases the weights."""


_LAZY = "is_neg", "is_conj"


def is_masked(item: object) -> bool:
    """Whether `item` is a masked array. A plain array does not import `numpy.ma`, which is slow."""
    is_subclass = isinstance(item, np.ndarray) and type(item) is not np.ndarray
    return is_subclass and isinstance(item, np.ma.MaskedArray)


def as_array(item: Any) -> Any:
    """Returns an argument as a plain array in native byte order, or as a `DeviceArgument`.

    Descriptors and traced values are returned as they are.
    """
    if isinstance(item, Descriptor | Holder):
        return item
    # PyTorch may only flag a tensor as negated or conjugated, which no exchange format carries.
    is_lazy = any(getattr(item, test)() for test in _LAZY if hasattr(type(item), test))
    item = item.resolve_conj().resolve_neg() if is_lazy else item
    if found := device_argument(item):
        return found
    array, is_copy = _host_array(item)
    if array is None or not is_storable(array.dtype):
        came = type(item).__name__ if array is None else f"an array of {array.dtype}"
        raise InputError(f"expected an array of numbers or a number, got {came}")
    if not array.dtype.isnative:
        array, is_copy = array.astype(array.dtype.newbyteorder("=")), True
    if is_copy or is_lazy:
        array = array.view()
        array.flags.writeable = False  # An update would reach only this copy.
    return array


def _host_array(item: Any) -> tuple[np.ndarray | None, bool]:
    """Returns `item` as a NumPy array, or None if it is not one, and whether that is a copy."""
    if is_masked(item):
        raise InputError("expected an array, got a masked array; fill it first")
    if isinstance(item, np.ndarray) and not acts_as_array(item):
        raise InputError(f"a {type(item).__name__} has rules of its own; pass numpy.asarray of it")
    if isinstance(item, np.ndarray | np.generic):
        return np.asarray(item), False
    if hasattr(item, "__dlpack__"):
        try:
            return np.from_dlpack(item), False
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"expected an array of numbers, but: {error}") from error
    if not hasattr(item, "__array__"):
        return None, False
    array = np.asarray(item)
    return array, not np.may_share_memory(array, np.asarray(item))


def in_order(out: object, names: Sequence[str]) -> tuple[Any, ...]:
    """Returns the arrays of an `out=` dict in the order of `names`, which must be its keys."""
    if not isinstance(out, Mapping) or out.keys() != set(names):
        came = list(out) if isinstance(out, Mapping) else type(out).__name__
        raise InputError(f"out=: expected a dict of {list(names)}, got {came}")
    return tuple([out[name] for name in names])
