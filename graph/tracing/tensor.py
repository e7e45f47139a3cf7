"""The stand-in for an array during a trace. `numpy_api/methods.py` gives it NumPy's methods."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...base.libraries import is_own
from ...base.members import STAND_IN_MARK, Holder
from ...base.messages import describe
from .. import ops
from ..builders import build
from ..ir import Value
from ..symbolic import Int, Shape, Sym
from .memory_order import settle_reshapes
from .overlaps import spread
from .recorder import TraceScope, escaped, graph, recorder, refusal
from .storage import (
    Elements,
    MaybeView,
    Step,
    Storage,
    read_step,
    write_through,
)

NUMBER_DTYPES = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}
NUMBER_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


class Tensor(Holder):
    """The stand-in for an array, NumPy scalar or Python number that is computed at run time."""

    def __init__(
        self,
        storage: Storage,
        views: tuple[Step, ...] = (),
        *,
        is_scalar: bool = False,
        is_number: bool = False,
        scope: TraceScope | None = None,
    ) -> None:
        self._elements = Elements(storage, views)
        #: Scalars are immutable. Python numbers also take the dtype of the arrays they meet.
        self.is_scalar, self.is_number = is_scalar or is_number, is_number
        self.scope = self._versions_scope = scope or recorder().scopes[-1]
        self._versions = [storage.value]

    @staticmethod
    def of(value: Value, *, is_number: bool = False) -> Tensor:
        """Returns the stand-in for a new result. As in NumPy, one without axes is a scalar."""
        return Tensor(Storage(value), is_scalar=value.rank == 0, is_number=is_number)

    @property
    def elements(self) -> Elements:
        if (current := self._elements.current()) is not self._elements:
            self._elements, self._versions = current, [current.storage.value]
        return current

    @property
    def storage(self) -> Storage:
        return self.elements.storage

    @property
    def value(self) -> Value:
        """The graph's value for the contents at this point of the program."""
        scopes, (storage, views) = recorder().scopes, self.elements
        if self.scope not in scopes:
            raise escaped()
        if storage.lost:
            raise refusal(f"this array's contents are not known, because of {storage.lost}")
        if self._versions[0] is not storage.value or self._versions_scope not in scopes:
            self._versions = [storage.value]
        if len(self._versions) <= len(views):
            self._versions_scope = scopes[-1]
        for step in views[len(self._versions) - 1 :]:
            self._versions.append(read_step(step, self._versions[-1]))
        return self._versions[-1]

    def derive(self, step: Step) -> Tensor:
        """Returns a view that shares this array's storage. For a scalar it returns a new array."""
        result = read_step(step, self.value)
        if self.is_scalar:
            return Tensor(Storage(result), is_scalar=not result.rank and not self.is_number)
        tensor = Tensor(self.storage, (*self.elements.views, step))
        tensor._versions = [*self._versions, result]
        return tensor

    def reshaped(self, shape: Shape, needs_contiguous: bool = False) -> Tensor:
        """Returns a reshape: a view, or a copy where NumPy would make one."""
        value = graph().add(ops.Reshape(shape), self.value)
        step = MaybeView(self.elements, value, needs_contiguous, recorder().scopes[-1])
        self.storage.reshapes.append(weakref.ref(step))
        return self.derive(step)

    def become(self, view: Tensor) -> None:
        """Makes this very object another view, as an assignment to `.shape` does."""
        self._elements, self._versions = view.elements, [view.storage.value]

    def check_writable(self) -> None:
        settle_reshapes(self.storage)
        storage, views = self.elements
        if storage.frozen:
            raise refusal(storage.frozen)
        for copier in storage.holders() if recorder().lists else ():
            copier.note_write()
        if self.is_scalar or any(isinstance(view, ops.Expand) for view in views):
            raise refusal("expected an array to write to, got a scalar or a read-only view")

    def write(self, new: Value) -> None:
        """Replaces the contents, in the storage and so in every other view of it."""
        self.check_writable()
        new = build.expand(graph(), new, self.value.shape)
        storage, views = self.elements
        storage.replace(write_through(views, self._versions, new))
        spread(storage)

    def held(self) -> Iterable[object]:
        return [self.storage]

    @property
    def dtype(self) -> np.dtype:
        casts = (step.dtype for step in self.elements.views[::-1] if type(step) is ops.Bitcast)
        return next(casts, self.storage.value.dtype)

    @property
    def ndim(self) -> int:
        return 0 if self.is_scalar else self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_number, self.value.shape))

    @property
    def size(self) -> Any:
        return size_number(self.value.size)

    @property
    def plain_type(self) -> type:
        """The type of the object that plain Python would have here."""
        if self.is_number:
            return NUMBER_TYPES[self.dtype.kind]
        return self.dtype.type if self.is_scalar else np.ndarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The plain type for the user's code, so `isinstance` answers as it would without a trace.

        Thunkline's own modules get the real class.
        """
        return type(self) if is_own(sys._getframe(1).f_globals.get("__name__")) else self.plain_type

    def __repr__(self) -> str:
        sizes = [None if isinstance(size, Sym) else size for size in self._versions[-1].shape]
        return f"{STAND_IN_MARK}{describe(self.dtype, sizes)}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


def size_number(size: Int) -> Any:
    """Returns a size as traced code sees it: an int, or a stand-in that behaves as one."""
    if isinstance(size, int):
        return size
    return Tensor.of(build.scalars(graph(), [size]), is_number=True)
