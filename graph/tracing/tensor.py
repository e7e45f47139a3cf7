"""The stand-in for an array during a trace. `numpy_api/methods.py` gives it NumPy's methods."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import ops
from ..builders import build, control
from ..contents import number_contents
from ..ir import Value
from ..libraries import is_own
from ..shapes import describe
from ..symbolic import Int, Shape, Sym, is_data_dependent
from .memory_order import settle_reshapes
from .recorder import Scope, escaped, graph, recorder, refusal
from .snapshot import Holder
from .storage import (
    Elements,
    MaybeView,
    Overlap,
    Step,
    Storage,
    read_step,
    read_through,
    write_through,
)

NUMBER_DTYPES = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}
NUMBER_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
#: How the text of a stand-in begins.
STAND_IN_MARK = "<traced "


class Tensor(Holder):
    """An array, a NumPy scalar or a Python number whose value comes at run time."""

    #: Set if it is a Python integer on some paths, and on others a NumPy one of this dtype.
    ambiguous: np.dtype | None = None

    def __init__(
        self,
        storage: Storage,
        views: tuple[Step, ...] = (),
        *,
        is_scalar: bool = False,
        is_number: bool = False,
        scope: Scope | None = None,
    ) -> None:
        self._elements = Elements(storage, views)
        #: Scalars are immutable. Python numbers also take the dtype of the arrays they meet.
        self.is_scalar, self.is_number = is_scalar or is_number, is_number
        self.scope = self._versions_scope = scope or recorder().scopes[-1]
        self._versions = [storage.value]

    @staticmethod
    def of(value: Value, *, is_number: bool = False) -> Tensor:
        """A new result. As in NumPy, one without axes is a scalar."""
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
        """The contents at this point of the program."""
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
        """A view that shares this array's storage. That of a scalar is a new array."""
        result = read_step(step, self.value)
        if self.is_scalar:
            return Tensor(Storage(result), is_scalar=not result.rank and not self.is_number)
        tensor = Tensor(self.storage, (*self.elements.views, step))
        tensor._versions = [*self._versions, result]
        return tensor

    def reshaped(self, shape: Shape, needs_contiguous: bool = False) -> Tensor:
        """A view, or a copy where NumPy would make one."""
        value = graph().add(ops.Reshape(shape), self.value)
        step = MaybeView(self.elements, value, needs_contiguous, recorder().scopes[-1])
        self.storage.reshapes.append(weakref.ref(step))
        return self.derive(step)

    def become(self, view: Tensor) -> None:
        """For what changes an array object itself, as setting its shape does."""
        self._elements, self._versions = view.elements, [view.storage.value]

    def check_writable(self) -> None:
        settle_reshapes(self.storage)
        storage, views = self.elements
        if storage.frozen:
            raise refusal(storage.frozen)
        if self.is_scalar or any(isinstance(view, ops.Expand) for view in views):
            raise refusal("expected an array to write to, got a scalar or a read-only view")

    def write(self, new: Value) -> None:
        """Replaces the contents, in the storage and so in every other view of it."""
        self.check_writable()
        new = build.expand(graph(), new, self.value.shape)
        storage, views = self.elements
        storage.replace(write_through(views, self._versions, new))
        _spread(storage, control.TRUE, [storage])

    def held(self) -> Iterable[Any]:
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
        """That of the object which plain Python would have here."""
        if self.is_number:
            return NUMBER_TYPES[self.dtype.kind]
        return self.dtype.type if self.is_scalar else np.ndarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` tells users' code what it would without the trace, and ours the truth."""
        return type(self) if is_own(sys._getframe(1).f_globals.get("__name__")) else self.plain_type

    def __repr__(self) -> str:
        sizes = [None if isinstance(size, Sym) else size for size in self._versions[-1].shape]
        return f"{STAND_IN_MARK}{describe(self.dtype, sizes)}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


def size_number(size: Int) -> Any:
    """A size as traced code sees it: an int, or a stand-in that behaves as one."""
    if isinstance(size, int):
        return size
    return Tensor.of(build.scalars(graph(), [size]), is_number=True)


def known_truth(flag: Value, reason: str) -> bool | None:
    """The value of a boolean that sizes and numbers alone decide. It guards the variant."""
    contents = number_contents(graph(), flag)
    if contents is None or is_data_dependent(contents.item()):
        return None
    return bool(graph().shapes.guard(contents.item(), reason))


def _spread(storage: Storage, flag: Value, path: list[Storage]) -> None:
    """Carries a write to the storages that, if `flag` is true, may be the same memory."""
    for overlap in list(storage.overlaps):
        other = overlap.whole if storage is overlap.part else overlap.part
        if other in path or not other.is_visible:
            continue
        known = known_truth(overlap.flag, overlap.reason.partition(";")[0])
        if known is False:
            continue
        both = flag if known else build.apply(graph(), "logical_and", flag, overlap.flag)
        settle_reshapes(other)
        if other.frozen:
            raise refusal(f"{other.frozen}. It may be one because of {overlap.reason}")
        if overlap.views is None or storage.lost:
            other.lose(storage.lost or overlap.reason)
        elif not other.lost:
            other.replace(_synchronised(overlap, other, both))
        _spread(other, both, [*path, other])


def _synchronised(overlap: Overlap, target: Storage, flag: Value) -> Value:
    assert overlap.views is not None
    with graph().region() as shared:
        versions = read_through(overlap.views, overlap.whole.value)
        if target is overlap.part:
            new = build.reshape(graph(), versions[-1], target.value.shape)
        else:
            part = build.reshape(graph(), overlap.part.value, versions[-1].shape)
            new = write_through(overlap.views, versions, part)
        shared.outputs = [new]
    with graph().region() as apart:
        apart.outputs = [target.value]
    return control.branch(graph(), flag, shared, apart)[0]
