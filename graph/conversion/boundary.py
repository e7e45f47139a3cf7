"""How a call's arguments become leaves, and how results and changes get back to the caller."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Container
from types import ModuleType
from typing import Any

import numpy as np

from ...descriptors import Descriptor
from ...members import MISSING, Holder, contents, has_attributes
from ...tree import Branch, Changed, Flattener, Static, Tree, Wrapped
from .. import ops
from ..calls.generators import TracedGenerator, handle_of, is_generator
from ..symbolic import INT_MAX, INT_MIN, wrap
from ..tracing.operands import current
from ..tracing.promotion import HugeInteger
from ..tracing.recorder import graph, refusal
from ..tracing.tensor import NUMBER_DTYPES, STAND_IN_MARK, Tensor
from .access import use
from .context import context
from .iterables import Range
from .matrices import Matrix
from .variables import read

#: A variant is compiled for each value of these.
_CONSTANTS = enum.Enum, np.dtype, range, frozenset, bytes, ModuleType, type(...)
_EXPORTS = "__array__", "__dlpack__", "__cuda_array_interface__"


class _Unread:
    """Marks an attribute that no trace has read, and that a call therefore leaves out."""


UNREAD = Static(_Unread)


class Arguments(Flattener):
    """Of a plain object, only the `attributes` that traces read count, unless that is None."""

    def __init__(self, attributes: Container[str] | None) -> None:
        super().__init__()
        self._attributes = attributes
        #: Whether any value will do, as it does inside an object.
        self.is_lenient = False

    def tree(self, item: Any) -> Tree:
        if type(item) is np.ndarray and item.dtype.kind not in "mMV":
            self.met.append(item)
            self.leaves.append(item)
            return None
        is_lenient = self.is_lenient
        self.is_lenient |= has_attributes(item)
        try:
            return super().tree(item)
        finally:
            self.is_lenient = is_lenient

    def members(self, item: Any) -> dict[Any, Any] | None:
        is_object = has_attributes(item) and not _is_array(item)
        if not (is_object or isinstance(item, list | dict)):
            return None
        self.recognise_last()
        members = contents(item) or {}
        if not is_object or self._attributes is None or dataclasses.is_dataclass(item):
            return members
        return {name: x if name in self._attributes else UNREAD for name, x in members.items()}

    def leaf(self, item: Any) -> Tree:
        if isinstance(item, _CONSTANTS) or callable(item) or isinstance(item, str):
            return Static(item)
        if type(item) is int and not INT_MIN <= item <= INT_MAX:
            return self._wrapped(wrap(item), _as_unsigned) if 0 < item < 2**64 else Static(item)
        if is_generator(item):
            return self._wrapped(handle_of(item), TracedGenerator, type(item))
        if isinstance(item, np.matrix):
            return self._wrapped(item.A, Matrix)
        if isinstance(item, np.generic | complex):
            array, is_number = np.asarray(item), not isinstance(item, np.generic)
            return self._wrapped(array, _as_scalar, is_number, array.dtype)
        if isinstance(item, np.ndarray) and item.dtype.kind in "mMV":
            # Compiled code tells dtypes apart by kind and width, which is too little for these.
            return self._wrapped(item, _as_it_is, item.dtype)
        if self.is_lenient and not (_is_array(item) or isinstance(item, int | float)):
            return Static(item)
        return super().leaf(item)

    def _wrapped(self, leaf: Any, function: Any, *arguments: Any) -> Wrapped:
        self.leaves.append(leaf)
        return Wrapped(function, None, arguments)


def _is_array(item: Any) -> bool:
    return isinstance(item, Descriptor) or any(
        hasattr(type(item), name) or name in getattr(item, "__dict__", ()) for name in _EXPORTS
    )


def _as_it_is(tensor: Tensor, dtype: np.dtype) -> Tensor:
    return tensor


def _as_scalar(tensor: Tensor, is_number: bool, dtype: np.dtype) -> Tensor:
    return Tensor.of(tensor.value, is_number=is_number)


def _as_unsigned(bits: Tensor) -> Tensor:
    return Tensor.of(graph().add(ops.Bitcast(np.dtype(np.uint64)), bits.value), is_number=True)


class Results(Flattener):
    #: Whether numbers and scalars keep their types, as they must where the caller stores them.
    keeps_types = False

    def tree(self, item: Any) -> Tree:
        item = read(item)
        if id(item) in context().outer:
            use(item)
        if type(item) is str and STAND_IN_MARK in item:
            raise refusal("a string made of traced values cannot be returned; return the values")
        return super().tree(item)

    def members(self, item: Any) -> dict[Any, Any] | None:
        return contents(item) if has_attributes(item) else super().members(item)

    def leaf(self, item: Any) -> Tree:
        if isinstance(item, Range):
            return Static(range(item.start, item.stop, item.step))
        if isinstance(item, HugeInteger):
            item = item.exact
        is_huge = type(item) is int and not INT_MIN <= item < 2**64
        is_plain = self.keeps_types and (
            type(item) in NUMBER_DTYPES or isinstance(item, np.generic)
        )
        if is_huge or is_plain or item is MISSING or isinstance(item, (*_CONSTANTS, type)):
            return Static(item)
        if self.keeps_types and isinstance(item, Holder):
            self.recognise_last()
        if isinstance(item, Matrix | np.matrix):
            self.leaves.append(item.A)
            return Wrapped(np.asmatrix)
        tree = super().leaf(item)
        if self.keeps_types and isinstance(item, Tensor) and item.is_scalar:
            return Wrapped(
                operator.methodcaller("item") if item.is_number else operator.itemgetter(())
            )
        return tree


def flatten_results(
    returned: Any, met: list[Any], before: dict[int, dict[Any, Any]], leaves: list[Any]
) -> Tree:
    """`met` are the stand-ins for the arguments, and `before` what those held, by their numbers."""
    changes = []
    for number, members in before.items():
        holder, now = met[number], contents(met[number]) or {}
        differing = {
            key: now.get(key, MISSING)
            for key in members | now
            if current(now.get(key, MISSING)) is not members.get(key, MISSING)
        }
        if differing or list(now) != list(members):
            changes.append((holder, now if isinstance(holder, list | dict) else differing))
    plain = Results(leaves)
    objects = {id(met[number]) for number in before if has_attributes(met[number])}
    if not changes and not _reaches(returned, objects):
        return plain.tree(returned)
    plain.met, plain.numbers = [*met, None], {id(met[number]): number for number in before}
    result = plain.tree(returned)
    plain.keeps_types = True
    plain.numbers |= {
        id(item): number for number, item in enumerate(met) if isinstance(item, Holder)
    }
    structure = Branch(tuple, (0, 1), (result, plain.tree(changes)))
    flat = Branch(tuple, tuple(range(len(leaves))), (None,) * len(leaves))
    return Branch(Changed, (0, 1), (Static(structure), flat))


def _reaches(item: Any, objects: set[int]) -> bool:
    parts = (
        item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else ()
    )
    return id(item) in objects or any(_reaches(part, objects) for part in parts)
