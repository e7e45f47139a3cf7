"""Scalars whose type depends on the path that a run takes, such as a sum that starts as `0`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...base.members import Holder
from ..builders import build
from ..ir import Value, constant
from .kinds import holds_exactly
from .operands import as_tensor
from .promotion import HugeInteger, cast, converted, speculate
from .recorder import graph, recorder, users_line
from .tensor import NUMBER_DTYPES, Tensor

#: The types that can be mixed. A tag is a position here.
TYPES: tuple[type, ...] = (
    *(bool, int, float, complex, np.bool, np.int8, np.int16, np.int32, np.int64),
    *(np.uint8, np.uint16, np.uint32, np.float32, np.float64, np.complex64, np.complex128),
)
#: Floats hold every integer up to this magnitude.
MOST_EXACT = 2**53


class MixedForm(NamedTuple):
    """The types that a mixed scalar may have, and a dtype that holds its value for each."""

    types: frozenset[type]
    dtype: np.dtype

    def parts(self, item: object) -> list[Tensor]:
        """Returns the value and the type's tag of a scalar that has one of the types."""
        value = _stored(item)
        if not holds_exactly(value.value, self.dtype):
            require_exact(value.value)
        tag = item.tag if type(item) is Mixed else tag_for(value.plain_type)
        return [Tensor.of(converted(Tensor.of(value.value), self.dtype)), tag]


@dataclass(eq=False, repr=False)
class Mixed(Holder):
    """A stand-in for a scalar of one of several `types`. `numpy_api` gives it operators."""

    types: frozenset[type]
    value: Any
    tag: Any

    __hash__ = None  # type: ignore[assignment]

    def held(self) -> Iterable[object]:
        return self.value, self.tag

    @property
    def is_integer(self) -> bool:
        return all(np.dtype(kind).kind in "iu" for kind in self.types)

    def is_any_of(self, types: Iterable[type]) -> Any:
        """Returns a traced boolean: whether the scalar has one of `types` in this run."""
        flag = as_tensor(np.False_)
        for kind in sorted(self.types.intersection(types), key=TYPES.index):
            flag = flag | (self.tag == TYPES.index(kind))
        return flag

    def as_array(self) -> Tensor:
        return self.beside(())

    def beside(self, others: Sequence[Any]) -> Tensor:
        """Returns the scalar with one type, for use with operands of the dtypes `others`."""
        dtypes = {np.result_type(kind(0), *others) for kind in self.types}
        if len(dtypes) > 1:
            return self.assumed()
        is_weak = np.result_type(self.value.dtype, *others) not in dtypes
        return Tensor.of(self.value.value, is_number=is_weak)

    def as_index(self) -> Tensor:
        """Returns the scalar as an integer, for an index or a size.

        Python refuses a float there, so a run in which it is one is left to Python.
        """
        if self.is_integer:
            return self.value
        if not (integers := {kind for kind in self.types if np.dtype(kind).kind in "iu"}):
            return self.assumed()
        with recorder().call("a scalar"):
            problem = "it is used as an integer, but is not one in this call; give it one type"
            speculate(self.is_any_of(integers).value, problem)
            return Tensor.of(cast(self.value.value, np.int64), is_number=True)

    def assumed(self) -> Tensor:
        """Returns the scalar as its widest type.

        A run in which it has another is left to Python.
        """
        kind = max(self.types, key=_width)
        with recorder().call("a scalar"):
            names = " or ".join(sorted(kind.__name__ for kind in self.types))
            problem = f"it is {names} as the data decide, and that matters here; give it one type"
            speculate(self.is_any_of([kind]).value, problem)
            value = cast(self.value.value, np.dtype(kind))
        recorder().assumptions[users_line()] = f"a variable is {names} as the data decide"
        return Tensor.of(value, is_number=kind in NUMBER_DTYPES)


def tag_for(kind: type) -> Tensor:
    return Tensor.of(constant(TYPES.index(kind), np.int64))


def types_of(item: object) -> frozenset[type]:
    return item.types if type(item) is Mixed else frozenset([as_tensor(item).plain_type])


def form_of(item: object) -> MixedForm | None:
    return MixedForm(item.types, item.value.dtype) if type(item) is Mixed else None


def common_form(a: object, b: object) -> MixedForm | None:
    """Returns the form of a scalar that is `a` or `b`, or None if they agree or cannot mix."""
    types, values = types_of(a) | types_of(b), [_stored(a), _stored(b)]
    if len(types) < 2 or not types <= set(TYPES) or any(type(x) is HugeInteger for x in values):
        return None
    dtypes = [x.dtype for x in values]
    kinds = {np.dtype(kind).kind for kind in types}
    widest = np.dtype(complex if "c" in kinds else float if "f" in kinds else np.int64)
    # A narrow accumulator that starts as a constant need not be converted on each trip.
    narrow = (
        dtype
        for dtype in sorted(dtypes, key=lambda dtype: dtype.itemsize)
        if dtype.kind == widest.kind and all(holds_exactly(x.storage.value, dtype) for x in values)
    )
    return MixedForm(types, next(narrow, widest))


def with_one_type(items: Sequence[Any]) -> list[Any]:
    """Returns the operands of a NumPy function, with one type given to each mixed scalar."""
    tensors = (x for x in items if isinstance(x, Tensor | np.ndarray | np.generic))
    others = [x.dtype for x in tensors if not getattr(x, "is_number", False)]
    return [x.beside(others) if type(x) is Mixed else x for x in items]


def require_exact(integer: Value) -> None:
    """Leaves the call to Python if an integer is too large to become a float unrounded."""
    with recorder().call("an integer"):
        size = build.apply(graph(), "absolute", cast(integer, np.float64))
        problem = "it meets a float, which cannot hold it exactly"
        speculate(build.apply(graph(), "less", size, float(MOST_EXACT)), problem)


def retyped(value: np.ndarray, tag: np.ndarray) -> Any:
    """Returns the real scalar for the value and the tag that a run has computed."""
    kind, number = TYPES[tag.item()], value.item()
    return kind(number if np.dtype(kind).kind == "c" else number.real)


def _stored(item: object) -> Tensor:
    return item.value if type(item) is Mixed else as_tensor(item)


def _width(kind: type) -> tuple[int, bool, int]:
    return "buifc".index(np.dtype(kind).kind), kind not in NUMBER_DTYPES, np.dtype(kind).itemsize
